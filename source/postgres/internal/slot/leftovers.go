package slot

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// leftoversSQL leaves out a route whose checkpoint is still in the WAL, because the route needs its slot to finish the switch.
// It also leaves out a route with no checkpoint, which begins where its slot does.
var leftoversSQL = `
	SELECT ` + pgdb.RouteNameSQL("s.route") + `, slot, pg_size_pretty(coalesce(pg_current_wal_lsn() - restart_lsn, 0)),
		EXISTS (SELECT FROM relay.parked p WHERE p.route = s.route AND (starts_with(ref, 'wal:') OR starts_with(ref, 'row:'))),
		EXISTS (SELECT FROM relay.slots copy WHERE starts_with(copy.route, s.route || '@'))
	FROM relay.slots s JOIN pg_replication_slots ON slot_name = slot LEFT JOIN relay.routes USING (route)
	WHERE route = ANY ($1::text[]) AND database = current_database() AND NOT active AND position->>'kind' <> 'postgres-wal'
	ORDER BY route`

// Leftovers describes the slots of routes that poll. The routes are in use, so the advice removes only the slot.
// It is no method of Registry, because the WAL source embeds that and must not give this advice.
func Leftovers(ctx context.Context, r Registry, polling []string) (advice []string, err error) {
	db := pgdb.New(r.Connection)
	defer db.Close()
	err = db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		var route, name, retained string
		var parked, copied bool
		rows, _ := conn.Query(ctx, leftoversSQL, polling) // ForEachRow returns the error.
		_, err := pgx.ForEachRow(rows, []any{&route, &name, &retained, &parked, &copied}, func() error {
			problem := fmt.Sprintf("route %s polls and does not read its slot %s, which holds %s of WAL and will fill the disk", route, name, retained)
			if parked {
				advice = append(advice, problem+"; the slot may have the only copy of a parked event, so first send or skip what `relay parked list` shows")
				return nil
			}
			statements := fmt.Sprintf("SELECT pg_drop_replication_slot('%[1]s'); DELETE FROM relay.slots WHERE slot = '%[1]s'", Bare(name))
			if !copied { // A saved checkpoint or a replay needs the publication.
				statements += "; DROP PUBLICATION IF EXISTS " + Bare(name)
			}
			advice = append(advice, fmt.Sprintf("%s; unless the route is about to switch to postgres-wal, run `%s`", problem, statements))
			return nil
		})
		return err
	})
	return advice, err
}
