// Package retention deletes an outbox's delivered rows, and keeps the holds that say which routes read which table.
// It deletes a row only if the stored checkpoint of every route that holds the table has passed that row.
package retention

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/statesql"
)

// A route has one row in relay.holds under its own name, with the name of the table that it reads.
// It also has a row "ROUTE@.table-OID" for each table that a config has named for it, so that a hold
// outlasts a rename of the table. The column outbox of such a row is one of:
//
//   - 'current': the route reads this table.
//   - 'next', or the table's name: a config names this table, but the checkpoint belongs to another one.
//     The route holds all its rows. The name is left out if the route's own row has it.
//   - 'left': the checkpoint has moved from this table to another one. The row holds nothing.
const (
	holdOwnerSQL = `split_part(h.route, '@.table-', 1)`
	holdOIDSQL   = `split_part(h.route, '@.table-', 2)`
)

// HoldersSQL selects the routes that hold a table, given SQL expressions for its Name and Origin. Each row has
// the route, the checkpoint's columns of statesql.Checkpoints, and the name by which `relay teardown` ends this hold.
// A route holds a table that its checkpoint has left only if it was registered again.
func HoldersSQL(name, origin string) string {
	return fmt.Sprintf(`
		SELECT route, checkpoint_origin, checkpoint_snapshot, checkpoint_floor, CASE WHEN reads IS NOT TRUE THEN next ELSE route END AS hold
		FROM (
			SELECT %[3]s AS route, bool_or(%[4]s = '') AS registered, bool_or(%[4]s = '' AND outbox = %[1]s) AS named,
				min(%[4]s) FILTER (WHERE outbox = 'current') AS current,
				min(h.route) FILTER (WHERE %[4]s <> '' AND outbox NOT IN ('current', 'left') AND (%[4]s = %[2]s OR outbox = %[1]s)) AS next
			FROM relay.holds h GROUP BY 1
		) holds LEFT JOIN %[5]s USING (route),
			LATERAL (SELECT coalesce(checkpoint, current) = %[2]s
				OR named AND coalesce(checkpoint = current, checkpoint <> '', true) AS reads) reads
		WHERE registered AND (reads OR next IS NOT NULL)`,
		name+"::text", "split_part("+origin+"::text, '/', 3)", holdOwnerSQL, holdOIDSQL, statesql.Checkpoints)
}

// OtherHolderSQL is an expression for the hold on a table of any route but one, or NULL. It gives the name that `relay teardown` takes.
func OtherHolderSQL(name, origin, route string) string {
	return fmt.Sprintf("(SELECT min(%s) FROM (%s) holders WHERE route <> %s)",
		pgdb.RouteNameSQL("holders.hold"), HoldersSQL(name, origin), route)
}

// UnusedHoldsSQL selects the route, the hold and the table for each hold on a table that the route's checkpoint does not belong to.
const UnusedHoldsSQL = `
	SELECT route, hold, outbox FROM (SELECT ` + holdOwnerSQL + ` AS route, h.route AS hold, ` + holdOIDSQL + ` AS oid, outbox
		FROM relay.holds h) holds
	JOIN ` + statesql.Checkpoints + ` USING (route) WHERE oid <> '' AND outbox NOT IN ('current', 'left', 'next') AND oid <> checkpoint`

// Registration says how routes are registered as readers of a table.
type Registration struct {
	// Init also holds a table that the route has left. A daemon does not, since its config may be out of date.
	Init bool
	// Alone registers a route only if no other route holds the table.
	Alone bool
}

// registrationSteps run in order, each with the routes in "given".
var registrationSteps = []string{
	// Remove the rows that an earlier release's teardown left behind.
	`DELETE FROM relay.holds h USING given WHERE ` + holdOwnerSQL + ` = given.route
		AND NOT EXISTS (SELECT FROM relay.holds WHERE route = given.route)`,
	`INSERT INTO relay.holds SELECT route, name FROM given ON CONFLICT DO NOTHING`,
	// End the hold on a table that the checkpoint has left.
	`, moved AS (
		UPDATE relay.holds h SET outbox = 'left' FROM given
		WHERE ` + holdOwnerSQL + ` = given.route AND outbox = 'current' AND ` + holdOIDSQL + ` <> checkpoint RETURNING given.route, checkpoint
	)
	UPDATE relay.holds h SET outbox = coalesce((SELECT format('%I.%I', nspname, relname)
		FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
		WHERE c.oid = nullif(checkpoint, '')::oid), '') FROM moved WHERE h.route = moved.route`,
	`INSERT INTO relay.holds AS h SELECT route || '@.table-' || checkpoint, 'current' FROM given WHERE checkpoint <> ''
	ON CONFLICT (route) DO UPDATE SET outbox = 'current' WHERE h.outbox <> 'current'`,
	// Add the hold on the given table.
	`INSERT INTO relay.holds AS h SELECT route || '@.table-' || oid, CASE
		WHEN outbox <> name THEN name
		WHEN checkpoint IS NULL
			AND NOT EXISTS (SELECT FROM relay.holds h WHERE ` + holdOwnerSQL + ` = given.route AND outbox = 'current') THEN 'current'
		ELSE 'next' END
	FROM given JOIN relay.holds USING (route)
	ON CONFLICT (route) DO UPDATE SET outbox = excluded.outbox WHERE h.outbox NOT IN ('current', excluded.outbox) AND (h.outbox <> 'left' OR $4)`,
	// Record the present name of the table that the route reads, and remove the rows that a restore left with its former OID.
	`, reading AS (SELECT given.* FROM given JOIN relay.holds h ON h.route = given.route || '@.table-' || oid AND outbox = 'current'),
	renamed AS (UPDATE relay.holds h SET outbox = name FROM reading WHERE h.route = reading.route AND outbox <> name)
	DELETE FROM relay.holds h USING reading WHERE ` + holdOwnerSQL + ` = reading.route AND ` + holdOIDSQL + ` <> '' AND outbox = name`,
}

// queueHorizonLock makes pruning and the registering of holds take turns.
func queueHorizonLock(batch *pgx.Batch, table catalog.Table) {
	batch.Queue(`INSERT INTO relay.horizons AS h (origin) VALUES ($1) ON CONFLICT (origin) DO UPDATE SET txid = h.txid WHERE false`,
		table.Origin)
}

// Queue adds the routes' holds on the table, and ends no hold that a checkpoint still needs.
// Once it commits, no pruning is under way that could have missed them.
func (r Registration) Queue(batch *pgx.Batch, table catalog.Table, routes []string) {
	condition := "true"
	if r.Alone {
		condition = OtherHolderSQL("$2", "$3", "listed") + " IS NULL"
	}
	given := `WITH given AS MATERIALIZED (
		SELECT listed AS route, $2::text AS name, split_part($3::text, '/', 3) AS oid, $4::boolean AS init, checkpoint
		FROM unnest($1::text[]) listed LEFT JOIN ` + statesql.Checkpoints + ` ON route = listed WHERE ` + condition + `) `
	queueHorizonLock(batch, table)
	// Two configs may register one route on different tables at once. The key is arbitrary, and fixed for good.
	batch.Queue("SELECT pg_advisory_xact_lock(1919249506, 0), set_config('jit', 'off', true)")
	for _, step := range registrationSteps {
		batch.Queue(given+step, routes, table.Name, table.Origin, r.Init)
	}
	table.QueueColumnRecords(batch)
}

// Register runs Queue as a transaction of its own, and records the database's history.
func (r Registration) Register(ctx context.Context, table catalog.Table, routes []string) error {
	if err := table.Session.Transact(ctx, func(batch *pgx.Batch) { r.Queue(batch, table, routes) }); err != nil {
		return err
	}
	return table.RecordHistory(ctx)
}

// TryHoldsSQL changes nothing, and fails if the user may not register holds.
const TryHoldsSQL = `
	INSERT INTO relay.holds SELECT * FROM relay.holds WHERE false;
	INSERT INTO relay.horizons SELECT * FROM relay.horizons WHERE false;
`

// forgetColumnsSQL removes the column records of the tables that no route holds.
const forgetColumnsSQL = `
	DELETE FROM relay.horizons WHERE starts_with(origin, '@column ')
		AND NOT EXISTS (SELECT FROM relay.holds h WHERE ` + holdOIDSQL + ` = split_part(split_part(origin, ' ', 2), '/', 3))`

// Release ends all of a route's holds, or the one hold that has the name. It reports whether there was any.
func Release(ctx context.Context, session pgquery.Session, route string) (found bool, err error) {
	// Transact also writes to a server that is set to be read-only, if the caller asks for that.
	err = session.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`DELETE FROM relay.holds h WHERE $1 IN (h.route, `+holdOwnerSQL+`)`, route).Exec(func(tag pgconn.CommandTag) error {
			found = tag.RowsAffected() > 0
			return nil
		})
		batch.Queue(forgetColumnsSQL)
	})
	return found, err
}
