// Package poll follows an outbox table by the difference of two snapshots.
//
// A seq is drawn at insert but seen at commit, so "seq > last" loses rows, and
// sorting by txid reorders them. A window is instead the rows visible in a new
// snapshot and not in the old one, read in seq order. Every committed row falls
// in exactly one window, and a writer that locks its aggregate cannot put a
// later event in an earlier window.
package poll

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Source implements relay.Source.
type Source struct {
	outbox.Retention
	Interval time.Duration
	Limits   outbox.Limits
	// Slots finds what a route left behind when it read the WAL.
	Slots slot.Registry
}

// withTable runs work on a connection that lasts no longer than the call.
func (s *Source) withTable(ctx context.Context, work func(*pgdb.DB, outbox.Table) error) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	table, err := outbox.Inspect(ctx, db, s.Table, s.Limits.Timeout)
	if err != nil {
		return err
	}
	return work(db, table)
}

// Locate implements relay.Source.
func (s *Source) Locate(ctx context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Earliest && point != relay.Latest {
		return "", fmt.Errorf("unknown point %q; use earliest or latest", point)
	}
	at := cursor{Kind: cursorKind, Version: cursorVersion}
	err := s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		extent, err := table.Measure(ctx, db, s.Limits.Timeout)
		at.Origin, at.New, at.High, at.Floor = table.Origin, extent.Snapshot, extent.High, extent.Floor
		if point == relay.Latest {
			at.Old, at.New = at.New, ""
		}
		if err != nil {
			return err
		}
		c, err := newChecker(ctx, db, s.Limits.Timeout, table)
		if err != nil {
			return err
		}
		return c.begin(ctx, &at)
	})
	if err != nil {
		return "", err
	}
	return at.position(), nil
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parseCursor(at)
	wanted, endErr := parseCursor(end)
	return err == nil && endErr == nil && current.reached(wanted)
}

// SetupSQL creates the outbox and the schema "relay", and records the outbox's columns. It is safe to repeat.
func (s *Source) SetupSQL([]string) string {
	return s.Table.SetupSQL() + s.Table.RecordColumnsSQL()
}

// Setup does what SetupSQL does and registers the routes' holds. It returns advice for the operator.
func (s *Source) Setup(ctx context.Context, routes []string) (advice []string, err error) {
	if err := pgdb.Migrate(ctx, s.Connection, s.Table.SetupSQL()); err != nil {
		return nil, err
	}
	err = s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		if err := s.Refusal(table); err != nil {
			return err
		}
		triggers, err := s.setUpTriggers(ctx, db, table)
		if advice = slices.Concat(table.Advice, triggers); err != nil {
			return err
		}
		if err := db.Prepare(ctx, s.Limits.Timeout); err != nil {
			return err
		}
		if err := table.RecordHistory(ctx, db, s.Limits.Timeout); err != nil {
			return err
		}
		return db.Transact(ctx, s.Limits.Timeout, func(batch *pgx.Batch) { outbox.Registration{Init: true}.Queue(batch, table, routes) })
	})
	return advice, err
}

// Teardown releases what is kept for a route, and reports whether there was any.
func (s *Source) Teardown(ctx context.Context, route string) (bool, error) {
	dropped, err := s.Slots.Teardown(ctx, route)
	if err != nil {
		return false, err
	}
	held, err := s.Release(ctx, route)
	return held || dropped, err
}

// Orphans describes the slots that none of the routes owns.
func (s *Source) Orphans(ctx context.Context, routes []string) ([]string, error) {
	return s.Slots.Orphans(ctx, routes)
}

// Reload is part of the adapter's features.
func (s *Source) Reload(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	return outbox.Reload(ctx, s.Connection, s.Table, s.Limits, stub)
}
