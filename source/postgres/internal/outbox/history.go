package outbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// pg_upgrade gives a cluster a new system identifier and keeps its transaction ids. To recognise that,
// relay keeps two rows in relay.horizons, named "@history DATABASE FIRST 1" and "@history DATABASE FIRST 2".
// DATABASE is the database that wrote them, as "system identifier/OID", and FIRST is the one in which the history began.
//
// Row 1 stores the id of the transaction that wrote it, which equals its xmin only in the same history.
// Row 2 is written in a subtransaction. A restore or a subscription writes both rows with one xmin,
// so it cannot pass the test even if it happens to use the stored id.

const presentDatabaseSQL = `concat_ws('/', (SELECT system_identifier FROM pg_control_system()), (SELECT oid FROM pg_database WHERE datname = current_database()))`

// firstDatabaseSQL finds the database in which the history of database $1 began.
const firstDatabaseSQL = `
	SELECT coalesce((
		SELECT split_part(one.origin, ' ', 3)
		FROM relay.horizons one JOIN relay.horizons two ON two.origin = left(one.origin, -1) || '2'
		WHERE one.origin LIKE '@history % 1' AND (split_part(one.origin, ' ', 2) = $1
			OR one.xmin = one.txid::xid AND NOT one.xmin = two.xmin AND NOT starts_with(one.origin, '@history ' || split_part($1, '/', 1) || '/'))
		ORDER BY split_part(one.origin, ' ', 2) = $1 DESC LIMIT 1), $1)`

// readableSQL is the condition that relay's table of that name exists and that the user may read it.
// Unlike to_regclass, it does not fail for a user who may not use the schema.
func readableSQL(table string) string {
	return `EXISTS (SELECT FROM pg_class WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'relay') AND relname = '` + table + `'
		AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT'))`
}

// RecordHistory stores the evidence by which Origin stays the same after pg_upgrade. A running route repeats it,
// so that a clone which subscribes to relay's own tables loses that evidence.
func (t Table) RecordHistory(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	const upsert = `INSERT INTO relay.horizons (origin, txid) VALUES ($1, pg_current_xact_id()) ON CONFLICT (origin) DO UPDATE SET txid = excluded.txid`
	name := "@history " + t.database + " " + t.firstDatabase + " "
	return db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(upsert, name+"1")
		batch.Queue(`DELETE FROM relay.horizons WHERE starts_with(origin, '@history ') AND NOT starts_with(origin, $1)`, name)
		batch.Queue("SAVEPOINT second_row")
		batch.Queue(upsert, name+"2")
	})
}
