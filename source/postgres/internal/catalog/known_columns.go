package catalog

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// The config names an outbox's columns, and most of them are optional. So after a migration, a table can still fit the
// config and yet give events without a payload or with the wrong one. To notice that, relay stores the number of each
// column that it reads, in a row of relay.horizons named "@column ORIGIN JSON". The JSON is an outboxrow.Field. The rows belong
// to the table and not to a route, so they are there from `relay init` on, and they outlast a reset or a change of source type.

// Fields lists what the config reads from the table's columns today.
func (t Table) Fields() []outboxrow.Field {
	fields := t.mapping.Fields(t.Layout)
	for i := range fields {
		fields[i].Number = t.Named(fields[i].Name).Number
	}
	return fields
}

func (t Table) recordPrefix() string { return "@column " + t.Origin + " " }

// loadKnownColumns reads the table's records, latest first.
func (t *Table) loadKnownColumns(ctx context.Context) error {
	if !t.HasState {
		return nil
	}
	return t.Session.QueryRow(ctx, `
		SELECT coalesce(jsonb_agg(substr(origin, length($1) + 1)::jsonb ORDER BY txid DESC), '[]')
		FROM relay.horizons WHERE starts_with(origin, $1)`, t.recordPrefix()).Scan(&t.known)
}

// newRecords returns the names of the rows that relay.horizons lacks for today's columns.
func (t Table) newRecords() (names []string) {
	// The index on relay.horizons takes no longer name. Only a very long header can exceed it.
	const longest = 2000
	if t.MappingProblem() != "" {
		return nil
	}
	for _, field := range t.Fields() {
		record := outboxrow.Field{Key: field.Key, Configured: field.Configured, Number: field.Number, Name: field.Name}
		text, _ := json.Marshal(record) // Strings and numbers always encode.
		if field.Number != 0 && len(text) < longest && !slices.Contains(t.known, record) {
			names = append(names, t.recordPrefix()+string(text))
		}
	}
	return names
}

// QueueColumnRecords adds the work of RecordColumns to a transaction.
func (t Table) QueueColumnRecords(batch *pgx.Batch) {
	if names := t.newRecords(); len(names) > 0 {
		batch.Queue("INSERT INTO relay.horizons (origin, txid) SELECT unnest($1::text[]), pg_current_xact_id() ON CONFLICT DO NOTHING", names)
	}
}

// RecordColumns stores the columns that are read today. Registering a route does that too.
func (t Table) RecordColumns(ctx context.Context) error {
	if len(t.newRecords()) == 0 {
		return nil
	}
	return t.Session.Transact(ctx, t.QueueColumnRecords)
}

// recordColumnsSQL takes the table's name, the database in which its history began, and a row of VALUES for each field.
// It finds a column as a layout does. It adds nothing to a table that has records, since that could hide a swap of two columns.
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
	for _, field := range s.Mapping.Fields(s.Mapping.Fit("", nil)) {
		rows = append(rows, fmt.Sprintf("(%s, %s, %s)",
			pgquery.Literal(field.Key), pgquery.Literal(field.Configured), pgquery.Literal(field.Default)))
	}
	firstDatabase := strings.ReplaceAll(firstDatabaseSQL, "$1", "present.database")
	return fmt.Sprintf(recordColumnsSQL, pgquery.Literal(s.Name.SQL()), presentDatabaseSQL, firstDatabase, strings.Join(rows, ",\n    "))
}

// changedColumn says why the config no longer finds a column that it used to find, or is "".
func (t Table) changedColumn() string {
	var reasons []string
	for _, field := range t.Fields() {
		earlier := slices.DeleteFunc(slices.Clone(t.known), func(known outboxrow.Field) bool {
			return known.Key != field.Key || known.Configured != field.Configured
		})
		sameColumn := func(known outboxrow.Field) bool { return known.Number == field.Number }
		if !field.Sent || field.Accepted || len(earlier) == 0 || slices.ContainsFunc(earlier, sameColumn) {
			continue
		}
		was := earlier[0]
		switch now := t.numbered(was.Number).Name; {
		case field.Number == 0:
			reasons = append(reasons, outboxrow.MissingColumn(was, now))
		case now != "":
			confirm := fmt.Sprintf("list %s in columns.accept_changes", field.Setting())
			if field.Configured == "" {
				confirm = fmt.Sprintf("set it to %q", field.Name)
			}
			reasons = append(reasons, fmt.Sprintf("has renamed its column %[1]q to %[2]q, and another column is now called %[3]q; "+
				"set columns.%[4]s to %[2]q if the application still writes to the renamed column, and otherwise %[5]s",
				was.Name, now, field.Name, field.Setting(), confirm))
		}
	}
	return strings.Join(reasons, ". It also ")
}

// IsRenamed reports whether relay has read the column under another name.
func (t Table) IsRenamed(earlier string, column Column) bool {
	return column.Number != 0 && slices.ContainsFunc(t.known, func(known outboxrow.Field) bool {
		return known.Name == earlier && known.Number == column.Number
	})
}

// SameColumnsSQL selects whether the mapping would still find the columns that it has found. A statement names its
// columns, so it goes on working when another column takes one of those names, and it misses an optional column that is added.
func (t Table) SameColumnsSQL() string {
	same, added := "false", "false"
	count := map[int16]bool{}
	for _, field := range t.Fields() {
		switch {
		case !field.Sent:
		case field.Number == 0:
			added += " OR attname = " + pgquery.Literal(field.Default)
		default:
			count[field.Number] = true
			same += fmt.Sprintf(" OR attnum = %d AND attname = %s", field.Number, pgquery.Literal(field.Name))
		}
	}
	return fmt.Sprintf("SELECT count(*) FILTER (WHERE %s) = %d AND count(*) FILTER (WHERE %s) = 0 "+
		"FROM pg_attribute WHERE attrelid = '%d'::oid AND attnum > 0", same, len(count), added, t.oid)
}

// lostValuesSQL selects whether an unread row is older than the migration that replaced a column, and has no value in the new one.
// The default of a column that was added later is no value of the row's. The xmin of a row of pg_attribute is the last DDL on that column.
//
// Its arguments are the table, the new column as SQL and as a literal, the OID, the two column numbers, the condition on
// an unread row, and whether any value from before the migration shows that the column was copied.
const lostValuesSQL = `
	WITH migration AS (SELECT min(age(xmin)) AS ended, max(age(xmin)) FILTER (WHERE attnum = %[5]d) AS retired
			FROM pg_attribute WHERE attrelid = '%[4]d'::oid AND attnum IN (%[5]d, %[6]d)),
		rows AS NOT MATERIALIZED (SELECT age(source.xmin) AS age, %[7]s AS unread, %[2]s IS NULL OR coalesce(ARRAY[%[2]s]::text =
			(SELECT attmissingval::text FROM pg_attribute WHERE attrelid = source.tableoid AND attname = %[3]s), false) AS empty
			FROM %[1]s AS source)
	SELECT CASE WHEN ended >= 0 AND EXISTS (SELECT FROM rows WHERE unread AND age > ended AND empty)
		THEN NOT (%[8]t AND EXISTS (SELECT FROM rows WHERE age >= retired AND NOT empty)) ELSE false END FROM migration`

// CheckReplacedColumns refuses a table in which a new column has replaced one that relay read, if the
// values of rows that are yet to be read were not copied into it. The SQL condition unread selects those rows.
func (t Table) CheckReplacedColumns(ctx context.Context, unread string) error {
	session := t.Session
	session.Timeout *= 4
	for _, field := range t.Fields() {
		at := slices.IndexFunc(t.known, func(known outboxrow.Field) bool {
			return known.Key == field.Key && known.Number < field.Number && (known.Name == field.Name || t.numbered(known.Number).Name == "")
		})
		if at < 0 || !field.Sent || field.Accepted {
			continue
		}
		was := t.known[at]
		column := t.Named(field.Name)
		// Many rows have no headers, so there an empty value is no sign of an incomplete copy.
		oftenEmpty := field.Key == outboxrow.Headers.String() || field.Setting() == outboxrow.ExtraHeaders
		sql := fmt.Sprintf(lostValuesSQL,
			t.Name, column.SQL, pgquery.Literal(column.Name), t.oid, was.Number, field.Number, "("+unread+")", oftenEmpty)
		var lost bool
		if err := session.QueryRow(ctx, sql).Scan(&lost); err != nil {
			return err
		}
		if lost {
			return t.Refuse(fmt.Sprintf("has replaced its column %q with a new column %q, in which rows that are yet to be sent have no value; "+
				"copy their values into it with an UPDATE, or list %s in columns.accept_changes to send them as they are",
				was.Name, column.Name, field.Setting()))
		}
	}
	return nil
}
