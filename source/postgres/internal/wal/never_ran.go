package wal

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// SlotOrigin is for a polling route with no checkpoint. If `relay init` made it a slot for this outbox, the route
// is owed every event since then. SlotOrigin returns the slot's first position if the slot can be read, and otherwise the
// cut at which the slot was made. It returns neither for a route with no such slot.
func (s *Source) SlotOrigin(ctx context.Context, route string, point relay.Point) (relay.Position, outbox.Cut, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	made, err := s.recordedBirth(ctx, db, route)
	// A user who only polls may have no privilege on relay.slots.
	if code := pgdb.Code(err); code == "42501" || code == "42P01" {
		return "", outbox.Cut{}, nil
	}
	if err != nil || made.slot == "" || made.plan.Capture != "" && made.plan.Capture != Outbox {
		return "", outbox.Cut{}, err
	}
	published, err := s.readPublication(ctx, db, made.slot)
	if err != nil {
		return "", outbox.Cut{}, err
	}
	if tables := made.plan.Tables; len(tables) > 0 && tables[0].OID != published.tables[0] && tables[0].Name != s.Tables[0].label() {
		return "", outbox.Cut{}, nil
	}
	first, err := s.Begin(ctx, route, point)
	if err == nil {
		_, _, err = s.slotStart(ctx, db, made)
	}
	if err != nil && !needsRepair(err) {
		return "", outbox.Cut{}, err
	}
	// The polling config's URL may name a pooler.
	if err == nil && s.tryReplicating(ctx) == nil {
		return first, outbox.Cut{}, nil
	}
	now, err := s.currentSnapshot(ctx, db)
	before, damaged := outbox.ParseSnapshot(made.snapshot)
	if err == nil && damaged == nil && !now.Covers(before) {
		// Only a commit raises the xmax of the server's snapshots to the slot's.
		if err = db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) { batch.Queue("SELECT pg_current_xact_id()") }); err == nil {
			now, err = s.currentSnapshot(ctx, db)
		}
	}
	if err = errors.Join(err, damaged, retire(ctx, db, s.Timeout, route)); err != nil {
		return "", outbox.Cut{}, err
	}
	cut := outbox.Cut{Old: made.snapshot, Floor: made.plan.Floor}
	// A snapshot that is ahead of the server's came from another cluster, so only the whole table is sure to have every event.
	if !now.Covers(before) {
		cut = outbox.Cut{New: now.String()}
	}
	return "", cut, nil
}
