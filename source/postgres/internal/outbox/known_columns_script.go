package outbox

import (
	"fmt"
	"strings"
)

// recordColumnsSQL takes the table's name, the database in which its history began, and a row of VALUES for each field.
// It finds a column as findColumn does. It adds nothing to a table that has records, since that could hide a swap of two columns.
const recordColumnsSQL = `-- Record the columns that relay reads, so that a route notices if one is renamed or dropped before its first start.
INSERT INTO relay.horizons (origin, txid)
SELECT prefix || jsonb_build_object('key', key, 'configured', configured, 'number', attnum, 'name', attname)::text, pg_current_xact_id()
FROM (SELECT %[2]s AS database, to_regclass(%[1]s)::oid AS id) present,
  LATERAL (SELECT '@column ' || (%[3]s) || '/' || id::text || ' ' AS prefix) named,
  (VALUES
    %[4]s) fields (key, configured, wanted),
  LATERAL (SELECT attnum, attname, count(*) OVER () AS matches FROM pg_attribute
    WHERE attrelid = id AND attnum > 0 AND NOT attisdropped AND lower(attname) = lower(wanted::name)) found
WHERE (attname = wanted OR matches = 1) AND octet_length(key || configured) < 1000
  AND NOT EXISTS (SELECT FROM relay.horizons WHERE starts_with(origin, prefix))
ON CONFLICT DO NOTHING;
`

// RecordColumnsSQL is Table.RecordColumns for the script of `relay init --print`. It does nothing if the table does not exist yet.
func (s Spec) RecordColumnsSQL() string {
	var rows []string
	for _, field := range s.Fields(s.Fit("", nil)) {
		rows = append(rows, fmt.Sprintf("(%s, %s, %s)", Literal(field.Key), Literal(field.Configured), Literal(field.Default)))
	}
	firstDatabase := strings.ReplaceAll(firstDatabaseSQL, "$1", "present.database")
	return fmt.Sprintf(recordColumnsSQL, Literal(s.Name.SQL()), presentDatabaseSQL, firstDatabase, strings.Join(rows, ",\n    "))
}
