package slot

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// A standby can synchronize a new slot only if it still has the catalog rows that the slot needs. It keeps those for
// the oldest slot that it has. So it must find a pin before its copy of the route's slot has moved past the pin.

// HasNewPin reports whether a standby may not have found one of the route's pins yet. An idle standby looks for new slots every 30 seconds.
func HasNewPin(ctx context.Context, conn *pgx.Conn, route string) (has bool, err error) {
	err = conn.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM relay.slots WHERE starts_with(route, $1 || '@') AND (plan->>'copied_at')::timestamptz > now() - interval '1 minute')`,
		route).Scan(&has)
	return has, err
}

// UnsyncedPin is a failover slot that a standby does not have and can no longer synchronize.
type UnsyncedPin struct {
	// Holder is the pin's name in relay.slots, and Standby is the standby's physical slot.
	Holder, Slot, Standby string
}

// UnsyncedPins asks the primary. With hot_standby_feedback, a physical slot has the oldest catalog_xmin of its standby's
// slots. If that is newer than a pin's, the standby does not have the pin.
func UnsyncedPins(ctx context.Context, conn *pgx.Conn, route string) ([]UnsyncedPin, error) {
	rows, _ := conn.Query(ctx, `
		SELECT route, slot, standby.slot_name::text
		FROM relay.slots JOIN pg_replication_slots pin ON pin.slot_name = slot
			JOIN pg_replication_slots standby ON standby.slot_type = 'physical' AND age(standby.catalog_xmin) < age(pin.catalog_xmin)
		WHERE starts_with(route, $1 || '@') AND to_jsonb(pin)->>'failover' = 'true' AND standby.catalog_xmin IS NOT NULL AND pin.wal_status <> 'lost'
		ORDER BY 1, 3`, route) // CollectRows returns the error.
	return pgx.CollectRows(rows, pgx.RowToStructByPos[UnsyncedPin])
}
