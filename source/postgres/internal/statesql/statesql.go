// Package statesql has the SQL by which the outbox readers use the state store's tables, relay.routes and relay.parked.
//
// A reader learns what is committed and parked from its route. But pruning, holds and the removal triggers concern all
// routes of a table, including those of other processes, and must decide in the transaction that deletes the rows.
// So they read the stored checkpoints directly. That is safe because a Postgres source's Store is always a pgstore in the
// same database, and the engine uses no other store. A change to pgstore's tables needs a matching change here.
package statesql

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// Routes is the table of checkpoints and leases, for statements that lock it or copy its privileges.
const Routes = "relay.routes"

// Checkpoints stands for the stored checkpoints in a FROM clause. Its columns are:
//
//   - route.
//   - checkpoint: the OID, as text, of the table that the position belongs to. It is empty if the route reads
//     no outbox, and NULL if the position does not say.
//   - checkpoint_origin, checkpoint_snapshot and checkpoint_floor: the position's Origin, Old and Floor, as text; see rowset.Boundary.
//   - consuming: true while the route is running, and deletes or marks the rows that it has sent.
const Checkpoints = `(
	SELECT route, CASE WHEN position->>'capture' <> 'outbox' THEN ''
			ELSE coalesce(nullif(split_part(position->>'origin', '/', 3), ''), position#>>'{tables,0,oid}') END AS checkpoint,
		position->>'origin' AS checkpoint_origin, position->>'old' AS checkpoint_snapshot, position->>'floor' AS checkpoint_floor,
		position->>'progress' IS NOT NULL AND expires_at > clock_timestamp() AS consuming
	FROM relay.routes) stored`

// Readers lists the stored positions that would miss a removed row: those of polling routes, of their saved checkpoints,
// and of replays. No row with a txid below oldest is unread. A route that has stored a gap needs no more records,
// unless the gap is a removal: the reset that accepts it must name the later removals too.
// A row whose name has "@." is a record of the route's past, whose position never moves.
// A route that has not run yet has the position that `relay init` noted for it.
const Readers = `
      SELECT route, settled, expires_at, position, position->>'origin' AS origin, coalesce(pg_snapshot_xmin((position->>'old')::pg_snapshot), '0') AS oldest
      FROM (SELECT route, settled, expires_at, gap, coalesce(position, (notes->>'` + string(state.Earliest) + `')::jsonb) AS position FROM relay.routes) routes
      WHERE position->>'kind' IN ('postgres-poll', 'postgres-rows') AND strpos(route, '@.') = 0
        AND (gap = '' OR position->>'kind' = 'postgres-poll' AND starts_with(gap, '` + relay.RowsRemovedText + `'))`

// IsSaved is the condition that a row of Readers is a saved checkpoint, whose position never moves.
const IsSaved = `route LIKE '%@%' AND position->>'kind' = 'postgres-poll' AND expires_at < now() AND coalesce(length(settled), 0) <= 1`

// ShowsGap is the condition that record r of relay.removals lists a removed row that was written after a reader's position.
const ShowsGap = `r.operation <> 'INSERT' AND pg_snapshot_xmax(coalesce(position->>'new', position->>'old')::pg_snapshot) <= ANY (r.txids)
          AND pg_visible_in_snapshot(r.removed_by, (position->>'accepted')::pg_snapshot) IS NOT TRUE`

// CursorState reports whether a route is running on the table with this Origin, and whether any has stored this position.
func CursorState(ctx context.Context, session pgquery.Session, origin string, at relay.Position) (running, stored bool, err error) {
	err = session.QueryRow(ctx, `
		SELECT count(*) FILTER (WHERE expires_at > now() AND gap = '') > 0, count(*) FILTER (WHERE position = $2::text::jsonb) > 0
		FROM relay.routes WHERE position->>'origin' = $1 AND route NOT LIKE '%@%'`, origin, string(at)).Scan(&running, &stored)
	return running, stored, err
}

// Stubs stands for the parked stubs in a FROM clause. Its columns are route, body, key and version. The key is the value that
// the stub's Ref gives for the row's key, which is the seq in a Ref into the WAL. The version changes when the stub is rewritten.
const Stubs = `(
	SELECT route, body, concat_ws(' ', ordinal, xmin, route) AS version,
		CASE WHEN starts_with(ref, '` + string(stubref.Change) + `{') THEN substring(ref FROM '"seq":"([^"]*)"') ELSE ref END AS key
	FROM relay.parked WHERE ref IS NOT NULL) parked`

// LoadStubs returns the identities of those stubs that still have one of the versions, and the version of each.
// A stub that cannot be decoded has only its key.
func LoadStubs(ctx context.Context, session pgquery.Session, versions []string) (stubs []stubref.Identity, found []string, err error) {
	// Only the body's first line is needed.
	const sql = `SELECT version, key, substr(body, 1, position('\x0a'::bytea IN body)) FROM ` + Stubs + `
		WHERE version IN (SELECT unnest($1::text[]))`
	var version string
	var parked relay.ParkedEvent
	add := func() {
		identity := stubref.Identity{Key: parked.Ref}
		if stub, unreadable := state.Event(parked); unreadable == nil {
			identity = stubref.IdentityOf(stub)
		}
		stubs = append(stubs, identity)
		found = append(found, version)
	}
	err = session.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(sql, versions).Query(func(rows pgx.Rows) error {
			_, err := pgx.ForEachRow(rows, []any{&version, &parked.Ref, &parked.Body}, func() error {
				add()
				return nil
			})
			return err
		})
	})
	return stubs, found, err
}
