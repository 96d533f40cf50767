package catalog

import (
	"context"
	"fmt"
	"path"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
)

const presentDatabaseSQL = `concat_ws('/', (SELECT system_identifier FROM pg_control_system()), ` +
	`(SELECT oid FROM pg_database WHERE datname = current_database()))`

// firstDatabaseSQL finds the database in which the history of database $1 began.
const firstDatabaseSQL = `
	SELECT coalesce((
		SELECT split_part(one.origin, ' ', 3)
		FROM relay.horizons one JOIN relay.horizons two ON two.origin = left(one.origin, -1) || '2'
		WHERE one.origin LIKE '@history % 1' AND (split_part(one.origin, ' ', 2) = $1
			OR one.xmin = one.txid::xid AND NOT one.xmin = two.xmin AND NOT starts_with(one.origin, '@history ' || split_part($1, '/', 1) || '/'))
		ORDER BY split_part(one.origin, ' ', 2) = $1 DESC LIMIT 1), $1)`

// ReadableSQL is the condition that relay's table of that name exists and that the user may read it.
// Unlike to_regclass, it does not fail for a user who may not use the schema.
func ReadableSQL(table string) string {
	return `EXISTS (SELECT FROM pg_class WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'relay')
		AND relname = '` + table + `'
		AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT'))`
}

func (t *Table) loadOrigin(ctx context.Context) error {
	t.firstDatabase = t.database
	if t.HasState {
		if err := t.Session.QueryRow(ctx, firstDatabaseSQL, t.database).Scan(&t.firstDatabase); err != nil {
			return err
		}
	}
	t.Origin = fmt.Sprintf("%s/%d", t.firstDatabase, t.oid)
	return nil
}

// RecordHistory stores the evidence by which Origin stays the same after pg_upgrade. A running route repeats it,
// so that a clone which subscribes to relay's own tables loses that evidence.
func (t Table) RecordHistory(ctx context.Context) error {
	const upsert = `INSERT INTO relay.horizons (origin, txid) VALUES ($1, pg_current_xact_id())
		ON CONFLICT (origin) DO UPDATE SET txid = excluded.txid`
	name := "@history " + t.database + " " + t.firstDatabase + " "
	return t.Session.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(upsert, name+"1")
		batch.Queue(`DELETE FROM relay.horizons WHERE starts_with(origin, '@history ') AND NOT starts_with(origin, $1)`, name)
		batch.Queue("SAVEPOINT second_row")
		batch.Queue(upsert, name+"2")
	})
}

// OldTableAdvice follows the gap of a route whose config names another table than its checkpoint does.
const OldTableAdvice = "if the old table still exists, name it in the config again and the route carries on; " +
	"to move the route, drain the old table first, because a reset gives up its unsent events"

// OtherOrigin is the gap of a checkpoint that was made on another table.
func (t Table) OtherOrigin(origin string) error {
	if path.Dir(origin) != path.Dir(t.Origin) {
		return relay.Gapf("the checkpoint belongs to cluster/database/table %s, but %s is %s: "+
			"the database was restored from a dump or copied row by row", origin, t.Name, t.Origin)
	}
	return relay.Gapf("the checkpoint belongs to the table with OID %s, not to %s: "+
		"the config names another table, or the table was replaced; %s", path.Base(origin), t.Name, OldTableAdvice)
}
