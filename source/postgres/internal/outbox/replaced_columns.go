package outbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// lostValuesSQL selects whether an unread row is older than the migration that replaced a column, and has no value in the new one.
// The default of a column that was added later is no value of the row's. The xmin of a row of pg_attribute is the last DDL on that column.
//
// Its arguments are the table, the new column as SQL and as a literal, the OID, the two column numbers, the condition on
// an unread row, and whether any value from before the migration shows that the column was copied.
const lostValuesSQL = `
	WITH migration AS (SELECT min(age(xmin)) AS ended, max(age(xmin)) FILTER (WHERE attnum = %[5]d) AS retired
			FROM pg_attribute WHERE attrelid = '%[4]d'::oid AND attnum IN (%[5]d, %[6]d)),
		rows AS NOT MATERIALIZED (SELECT age(source.xmin) AS age, %[7]s AS unread, %[2]s IS NULL OR coalesce(ARRAY[%[2]s]::text =
			(SELECT attmissingval::text FROM pg_attribute WHERE attrelid = source.tableoid AND attname = %[3]s), false) AS empty FROM %[1]s AS source)
	SELECT CASE WHEN ended >= 0 AND EXISTS (SELECT FROM rows WHERE unread AND age > ended AND empty)
		THEN NOT (%[8]t AND EXISTS (SELECT FROM rows WHERE age >= retired AND NOT empty)) ELSE false END FROM migration`

// UnseenSQL is the condition on the rows of a Pageable table that a snapshot does not see. An empty snapshot sees none.
func (t Table) UnseenSQL(snapshot string) string {
	if snapshot == "" {
		return "true"
	}
	return fmt.Sprintf("%[1]s >= pg_snapshot_xmin(%[2]s::pg_snapshot) AND NOT pg_visible_in_snapshot(%[1]s, %[2]s::pg_snapshot)", t.Column(TxID).SQL, Literal(snapshot))
}

// CheckReplacedColumns refuses a table in which a new column has replaced one that relay read, if the
// values of rows that are yet to be read were not copied into it. The SQL condition unread selects those rows.
func (t Table) CheckReplacedColumns(ctx context.Context, db *pgdb.DB, timeout time.Duration, unread string) error {
	for _, field := range t.Fields() {
		at := slices.IndexFunc(t.known, func(known Field) bool {
			return known.Key == field.Key && known.Number < field.Number && (known.Name == field.Name || t.numbered(known.Number).Name == "")
		})
		if at < 0 || !field.Sent || field.Accepted {
			continue
		}
		was, column, lost := t.known[at], t.named(field.Name), false
		// Many rows have no headers, so there an empty value is no sign of an incomplete copy.
		oftenEmpty := field.Key == Headers.String() || field.Setting() == ExtraHeaders
		err := db.Do(ctx, 4*timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, fmt.Sprintf(lostValuesSQL, t.Name, column.SQL, Literal(column.Name), t.oid, was.Number, field.Number, "("+unread+")", oftenEmpty)).Scan(&lost)
		})
		if err != nil {
			return err
		}
		if lost {
			return t.Refuse(fmt.Sprintf("has replaced its column %q with a new column %q, in which rows that are yet to be sent have no value; "+
				"copy their values into it with an UPDATE, or list %s in columns.accept_changes to send them as they are", was.Name, column.Name, field.Setting()))
		}
	}
	return nil
}
