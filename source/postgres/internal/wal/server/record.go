package server

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// SlotRecord is a row of relay.slots, which says whose a slot is and how it was made.
type SlotRecord struct {
	// Route is the key of a route, a saved checkpoint or a replay. Slot is empty if there is no row.
	Route, Slot string
	// LSN is where the slot began, and Snapshot sees the transactions that the slot never had.
	LSN      position.LSN
	Snapshot string
	// Publication is the OID of the publication that existed before the slot, or 0.
	Publication uint32
	// Plan has only Tables and PublicationRow if the printed script made the slot, and nothing if the first release's script did.
	Plan position.Plan
	// ParkedBefore is the ordinal of the last event that the route parked before it had this slot.
	ParkedBefore uint64
	// UnpublishedBefore follows the commit of every outbox row that was written during a gap in the publication.
	UnpublishedBefore position.LSN
}

const recordSQL = `
	SELECT route, slot, lsn - '0/0', coalesce(snapshot, pg_current_snapshot()::text), coalesce(publication, 0), coalesce(plan, '{}'),
		coalesce((plan->>'parked_before')::bigint, 0), coalesce((plan->>'unpublished_before')::pg_lsn - '0/0', 0)
	FROM relay.slots WHERE `

func scanRecord(row pgx.Row) (r SlotRecord, err error) {
	err = row.Scan(&r.Route, &r.Slot, (*uint64)(&r.LSN), &r.Snapshot, &r.Publication, &r.Plan,
		&r.ParkedBefore, (*uint64)(&r.UnpublishedBefore))
	if errors.Is(err, pgx.ErrNoRows) {
		return SlotRecord{}, nil
	}
	return r, err
}

// ReadRecord is Conn.Record for work that runs under WithRouteLock.
func ReadRecord(ctx context.Context, conn *pgx.Conn, route string) (SlotRecord, error) {
	return scanRecord(conn.QueryRow(ctx, recordSQL+"route = $1", route))
}

// Record returns the record of a route's slot, or the zero value.
func (c *Conn) Record(ctx context.Context, route string) (SlotRecord, error) {
	return c.findRecord(ctx, "route = $1", route)
}

// RecordOfSlot is Record by the slot's name.
func (c *Conn) RecordOfSlot(ctx context.Context, name string) (SlotRecord, error) {
	return c.findRecord(ctx, "slot = $1", name)
}

func (c *Conn) findRecord(ctx context.Context, condition, value string) (record SlotRecord, err error) {
	err = c.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		record, err = scanRecord(conn.QueryRow(ctx, recordSQL+condition, value))
		return err
	})
	return record, err
}

// Position returns what the record says of the slot's first position. The capture stands in if the record has none.
func (r SlotRecord) Position(capture config.Capture) position.Position {
	at := position.New()
	at.LSN = r.LSN
	at.Capture = cmp.Or(r.Plan.Capture, capture)
	at.Slot = r.Slot
	at.Publication = r.Publication
	at.PublicationRow = r.Plan.PublicationRow
	at.Tables = r.Plan.Tables
	at.Floor = r.Plan.Floor
	return at
}

// RouteLockKey is the argument list of the advisory lock on the slot of route $1. Every release must use the same number.
const RouteLockKey = "(1919249505, hashtext($1))"

// idleTimeoutSQL has the server drop the connection of a process that freezes. 0 ends the limit.
const idleTimeoutSQL = "SELECT set_config(name, $2, false) FROM pg_settings WHERE name = 'idle_session_timeout'"

// WithRouteLock runs work while no other process is changing the route's slot. Work must not call c, whose connection it is given.
func (c *Conn) WithRouteLock(ctx context.Context, route string, work func(context.Context, *pgx.Conn, SlotRecord) error) error {
	// An error drops the connection, and the lock with it.
	return c.DB.Do(ctx, (2+slot.CreationTime)*c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		maxIdle := max(c.Timeout*2/3, 2*time.Second)
		if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock"+RouteLockKey+";"+idleTimeoutSQL, route, maxIdle.Milliseconds()); err != nil {
			return err
		}
		record, err := ReadRecord(ctx, conn, route)
		if err != nil {
			return err
		}
		if err := work(ctx, conn, record); err != nil {
			return err
		}
		_, err = conn.Exec(ctx, "SELECT pg_advisory_unlock"+RouteLockKey+";"+idleTimeoutSQL, route, 0)
		return err
	})
}

// StoredPosition returns a route's checkpoint. Its Kind is empty unless the checkpoint is a readable position in the WAL.
func (c *Conn) StoredPosition(ctx context.Context, route string) (position.Position, error) {
	checkpoint, err := c.Slots.Checkpoint(ctx, route)
	at, _ := position.Parse(checkpoint.Position) // An error comes with the zero value.
	return at, err
}
