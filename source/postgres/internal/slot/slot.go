// Package slot creates, finds and drops the replication slots of routes.
package slot

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
)

// Registry is the slots of one database, and the table relay.slots that says whose they are.
type Registry struct {
	Connection *pgdb.Config
	Timeout    time.Duration
}

var notNameChars = regexp.MustCompile(`[^a-z0-9]+`)

// Name is for both the route's slot and its publication. It needs no quoting.
// Slots are named across the cluster, so the database is part of the hash.
func (r Registry) Name(route string) string {
	database := r.Connection.Database
	if database == "" {
		database = r.Connection.User
	}
	sum := sha256.Sum256([]byte(database + "\x00" + route))
	return fmt.Sprintf("relay_%.44s_%x", notNameChars.ReplaceAllString(strings.ToLower(route), "_"), sum[:5])
}

// DeletesPublication names the second publication that the route of a partitioned outbox may have. A Name leaves room for two more characters.
func DeletesPublication(slot string) string { return slot + "_d" }

// State is a row of pg_replication_slots.
type State struct {
	// Exists is false for a slot of another database, too.
	Exists bool
	// Reader is the process that holds the slot, or 0.
	Reader    int32
	Confirmed uint64
	// Lost says why the slot can no longer be read, if it cannot.
	Lost string
	// Retained and Headroom are in bytes of WAL. Headroom is nil without a cap.
	Retained int64
	Headroom *int64
}

// Read returns the slot's state now.
func Read(ctx context.Context, conn *pgx.Conn, name string) (State, error) {
	var state State
	err := conn.QueryRow(ctx, `
		SELECT true, coalesce(active_pid, 0), coalesce(confirmed_flush_lsn - '0/0', 0),
			CASE WHEN plugin <> 'pgoutput' THEN 'it was made for another plugin'
				WHEN wal_status = 'lost' OR to_jsonb(s)->>'invalidation_reason' IS NOT NULL
				THEN coalesce(nullif(to_jsonb(s)->>'invalidation_reason', 'wal_removed'), 'it held more WAL than max_slot_wal_keep_size allows')
				ELSE '' END,
			coalesce(pg_current_wal_lsn() - restart_lsn, 0), CASE WHEN wal_status = 'lost' THEN 0 ELSE safe_wal_size END
		FROM pg_replication_slots s WHERE slot_name = $1 AND database = current_database()`, name).
		Scan(&state.Exists, &state.Reader, &state.Confirmed, &state.Lost, &state.Retained, &state.Headroom)
	if errors.Is(err, pgx.ErrNoRows) {
		return State{}, nil
	}
	return state, err
}

// AwaitFree returns the slot's state once nobody holds it.
func AwaitFree(ctx context.Context, conn *pgx.Conn, name string, patience time.Duration) (State, error) {
	for deadline := time.Now().Add(patience); ; {
		state, err := Read(ctx, conn, name)
		if err != nil || state.Reader == 0 {
			return state, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 25*time.Millisecond) {
			return state, inUse(name, state)
		}
	}
}

func inUse(name string, state State) error {
	return fmt.Errorf("slot %s is in use by the server's process %d; if that lasts, find its client in pg_stat_activity", name, state.Reader)
}

// Drop does nothing if this database has no such slot.
func (r Registry) Drop(ctx context.Context, conn *pgx.Conn, name string) (existed bool, err error) {
	state, err := AwaitFree(ctx, conn, name, r.Timeout)
	if err == nil && state.Exists {
		_, err = conn.Exec(ctx, "SELECT pg_drop_replication_slot($1)", name)
	}
	return state.Exists, err
}

// Orphans describes relay's slots in this database that none of the routes owns and nobody is reading.
// It leaves out those of a route that another process is running, whose slot is idle while its sink is down.
func (r Registry) Orphans(ctx context.Context, routes []string) (orphans []string, err error) {
	db := pgdb.New(r.Connection)
	defer db.Close()
	err = db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		var name, owner, ownerName, retained string
		rows, _ := conn.Query(ctx, `
			SELECT slot_name::text, coalesce(route, ''), coalesce(`+pgdb.RouteNameSQL("slots.route")+`, ''), pg_size_pretty(coalesce(pg_current_wal_lsn() - restart_lsn, 0))
			FROM pg_replication_slots LEFT JOIN relay.slots ON slot = slot_name
			WHERE database = current_database() AND starts_with(slot_name, 'relay_') AND NOT active AND NOT EXISTS (
				SELECT FROM relay.routes running WHERE running.route = split_part(slots.route, '@', 1) AND expires_at > clock_timestamp())
			ORDER BY 1`) // ForEachRow returns the error.
		_, err := pgx.ForEachRow(rows, []any{&name, &owner, &ownerName, &retained}, func() error {
			if slices.ContainsFunc(routes, func(route string) bool {
				return route == owner || strings.HasPrefix(owner, route+"@") || r.Name(route) == name
			}) {
				return nil
			}
			cure := fmt.Sprintf("run SELECT pg_drop_replication_slot('%s')", name)
			if owner != "" {
				cure = fmt.Sprintf("see what `relay teardown %s` would drop", ownerName)
			}
			orphans = append(orphans, fmt.Sprintf(
				"no route in this config reads slot %s, which holds %s of WAL and will fill the disk; unless another config owns it, %s", name, retained, cure))
			return nil
		})
		return err
	})
	return orphans, err
}
