package slot

import (
	"context"
	"crypto/rand"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Copy makes a slot that starts where another now does, and returns that LSN.
// A temporary slot ends with the connection, which may be one for replication.
func Copy(ctx context.Context, conn *pgconn.PgConn, original, name string, temporary bool) (confirmed position.LSN, err error) {
	sql := fmt.Sprintf("SELECT lsn FROM pg_copy_logical_replication_slot('%s', '%s', %t)", Bare(original), Bare(name), temporary)
	results, err := conn.Exec(ctx, sql).ReadAll()
	if pgdb.Code(err) == "53400" {
		err = fmt.Errorf("a copy of slot %s needs a free one; drop a saved checkpoint, or raise max_replication_slots: %w", original, err)
	}
	if err != nil {
		return 0, err
	}
	err = confirmed.UnmarshalText(results[0].Rows[0][0])
	return confirmed, err
}

var notSlotChars = regexp.MustCompile(`[^a-z0-9_]`)

// Bare removes from a name the characters that no slot's name has, so that it needs no quoting.
func Bare(name string) string { return notSlotChars.ReplaceAllString(name, "") }

// TemporaryName is new each time.
func TemporaryName() string { return "relay_reading_" + strings.ToLower(rand.Text()) }

// Pin gives a holder a lasting copy of a route's slot, which Teardown drops. The copy is a failover slot if the original is one.
func (r Registry) Pin(ctx context.Context, original, holder string) error {
	db := pgdb.New(r.Connection)
	defer db.Close()
	name := r.Name(holder)
	var failover bool
	err := db.Do(ctx, 2*r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// The row comes first, so that the slot never looks like an orphan.
		_, err := conn.Exec(ctx, `
			INSERT INTO relay.slots (route, slot, lsn, plan) VALUES ($1, $2, '0/0', jsonb_build_object('copied_at', now()))
			ON CONFLICT DO NOTHING`, holder, name)
		if err != nil {
			return err
		}
		if _, err := Copy(ctx, conn.PgConn(), original, name, false); err != nil {
			return err
		}
		// The column is missing before Postgres 17.
		const failoverSQL = "SELECT EXISTS (SELECT FROM pg_replication_slots s WHERE slot_name = $1 AND to_jsonb(s)->>'failover' = 'true')"
		return conn.QueryRow(ctx, failoverSQL, original).Scan(&failover)
	})
	if err != nil || !failover {
		return err
	}
	return r.FollowFailovers(ctx, name)
}

// FollowFailovers makes a slot a failover slot, which a copy never is at first. It needs Postgres 17.
func (r Registry) FollowFailovers(ctx context.Context, name string) error {
	return r.WithReplication(ctx, func(ctx context.Context, conn *pgconn.PgConn) error {
		return conn.Exec(ctx, "ALTER_REPLICATION_SLOT "+Bare(name)+" (FAILOVER true)").Close()
	})
}

// A standby can synchronize a new slot only if it still has the catalog rows that the slot needs. It keeps those for
// the oldest slot that it has. So it must find a pin before its copy of the route's slot has moved past the pin.

// HasNewPinSQL reports whether a standby may not have found a pin of route $1 yet. An idle standby looks for new slots every 30 seconds.
const HasNewPinSQL = `
	SELECT EXISTS (SELECT FROM relay.slots
		WHERE starts_with(route, $1 || '@') AND (plan->>'copied_at')::timestamptz > now() - interval '1 minute')`

// UnsyncedPin is a failover slot that a standby does not have and can no longer synchronize.
type UnsyncedPin struct {
	// Holder is the pin's name in relay.slots, and Standby is the standby's physical slot.
	Holder, Slot, Standby string
}

// UnsyncedPinsSQL selects each UnsyncedPin of route $1, on the primary. With hot_standby_feedback, a physical slot
// has the oldest catalog_xmin of its standby's slots. If that is newer than a pin's, the standby does not have the pin.
const UnsyncedPinsSQL = `
	SELECT route, slot, standby.slot_name::text
	FROM relay.slots JOIN pg_replication_slots pin ON pin.slot_name = slot
		JOIN pg_replication_slots standby ON standby.slot_type = 'physical' AND age(standby.catalog_xmin) < age(pin.catalog_xmin)
	WHERE starts_with(route, $1 || '@') AND to_jsonb(pin)->>'failover' = 'true' AND standby.catalog_xmin IS NOT NULL
		AND pin.wal_status <> 'lost'
	ORDER BY 1, 3`
