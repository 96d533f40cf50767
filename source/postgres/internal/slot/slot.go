// Package slot creates, finds, copies and drops the replication slots of routes.
package slot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Registry is the slots of one database, and the table relay.slots that says whose they are.
type Registry struct {
	Connection *pgdb.Config
	Timeout    time.Duration
}

// NewSession does not connect. The caller closes its DB.
func (r Registry) NewSession() pgquery.Session {
	return pgquery.Session{DB: pgdb.New(r.Connection), Timeout: r.Timeout}
}

var notNameChars = regexp.MustCompile(`[^a-z0-9]+`)

// Name is that of both the route's slot and its publication. It needs no quoting.
// Slots are named across the cluster, so the database is part of the hash.
func (r Registry) Name(route string) string {
	sum := sha256.Sum256([]byte(cmp.Or(r.Connection.Database, r.Connection.User) + "\x00" + route))
	return fmt.Sprintf("relay_%.44s_%x", notNameChars.ReplaceAllString(strings.ToLower(route), "_"), sum[:5])
}

// DeletesPublication names the second publication that the route of a partitioned outbox may have. A Name leaves room for the suffix.
func DeletesPublication(slot string) string { return slot + "_d" }

// PublicationExistsSQL reports whether there is a publication named $1.
const PublicationExistsSQL = "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1)"

// State is a row of pg_replication_slots.
type State struct {
	Name string
	// Exists is false for a slot of another database, too.
	Exists bool
	// Reader is the process that holds the slot, or 0.
	Reader    int32
	Confirmed position.LSN
	// Lost says why the slot can no longer be read, if it cannot.
	Lost string
	// Retained and Headroom are in bytes of WAL. Headroom is nil without max_slot_wal_keep_size.
	Retained int64
	Headroom *int64
}

// Read returns the slot's state now.
func Read(ctx context.Context, conn *pgx.Conn, name string) (State, error) {
	s := State{Name: name}
	err := conn.QueryRow(ctx, `
		SELECT true, coalesce(active_pid, 0), coalesce(confirmed_flush_lsn - '0/0', 0),
			CASE WHEN plugin <> 'pgoutput' THEN 'it was made for another plugin'
				WHEN wal_status = 'lost' OR to_jsonb(s)->>'invalidation_reason' IS NOT NULL
				THEN coalesce(nullif(to_jsonb(s)->>'invalidation_reason', 'wal_removed'), 'it held more WAL than max_slot_wal_keep_size allows')
				ELSE '' END,
			coalesce(pg_current_wal_lsn() - restart_lsn, 0), CASE WHEN wal_status = 'lost' THEN 0 ELSE safe_wal_size END
		FROM pg_replication_slots s WHERE slot_name = $1 AND database = current_database()`, name).
		Scan(&s.Exists, &s.Reader, (*uint64)(&s.Confirmed), &s.Lost, &s.Retained, &s.Headroom)
	if errors.Is(err, pgx.ErrNoRows) {
		return s, nil
	}
	return s, err
}

// Gap returns a gap if the slot cannot be read, and otherwise nil.
func (s State) Gap() error {
	switch {
	case !s.Exists:
		return relay.Gapf("replication slot %s does not exist: it was dropped, or lost in a failover", s.Name)
	case s.Lost != "":
		return relay.Gapf("replication slot %s was invalidated: %s", s.Name, s.Lost)
	}
	return nil
}

// GapAt is Gap, but also refuses a slot that is past the highest stored checkpoint. Postgres would silently start from the slot's position.
func (s State) GapAt(stored position.LSN) error {
	if err := s.Gap(); err != nil || s.Confirmed <= stored {
		return err
	}
	return relay.Gapf("the checkpoint is at %s, but replication slot %s has moved on to %s: it was recreated, or read by something else",
		stored, s.Name, s.Confirmed)
}

// AwaitFree returns the slot's state once nobody holds it.
func AwaitFree(ctx context.Context, conn *pgx.Conn, name string, patience time.Duration) (State, error) {
	deadline := time.Now().Add(patience)
	for {
		found, err := Read(ctx, conn, name)
		if err != nil || found.Reader == 0 {
			return found, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 25*time.Millisecond) {
			return found, found.inUseError()
		}
	}
}

func (s State) inUseError() error {
	return fmt.Errorf("slot %s is in use by the server's process %d; if that lasts, find its client in pg_stat_activity", s.Name, s.Reader)
}

// Drop does nothing if this database has no such slot.
func (r Registry) Drop(ctx context.Context, conn *pgx.Conn, name string) (existed bool, err error) {
	found, err := AwaitFree(ctx, conn, name, r.Timeout)
	if err == nil && found.Exists {
		_, err = conn.Exec(ctx, "SELECT pg_drop_replication_slot($1)", name)
	}
	return found.Exists, err
}

// WithReplication runs work on a replication connection that lasts no longer than the call.
func (r Registry) WithReplication(ctx context.Context, work func(context.Context, *pgconn.PgConn) error) error {
	db := pgdb.New(r.Connection.Replicating(r.Timeout))
	defer db.Close()
	return db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) error { return work(ctx, conn.PgConn()) })
}
