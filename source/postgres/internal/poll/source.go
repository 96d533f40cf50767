// Package poll follows an outbox table by the difference of two snapshots.
//
// A seq is drawn at insert but seen at commit, so "seq > last" loses rows, and
// sorting by txid reorders them. A window is instead the rows visible in a new
// snapshot and not in the old one, read in seq order. Every committed row falls
// in exactly one window, and a writer that locks its aggregate cannot put a
// later event in an earlier window.
package poll

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pollsetup"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
)

// Source is the source "postgres-poll" with progress cursor.
type Source struct {
	Outbox *outbox.Outbox
	// Interval is the longest pause between two polls.
	Interval time.Duration
}

var (
	_ relay.Source    = (*Source)(nil)
	_ relay.History   = (*Source)(nil)
	_ relay.Retention = (*Source)(nil)
	_ relay.Removals  = (*Source)(nil)
)

// Features implements relay.Source.
func (s *Source) Features() relay.SourceFeatures {
	features := pollsetup.Steps{
		Outbox:              s.Outbox,
		ConnectionsPerRoute: 2, // the reader's and the store's
		CheckTable:          s.checkTable,
		SetUpTable:          s.setUpTable,
		Diagnose:            s.diagnose,
	}.Features()
	features.IdleWait = s.Interval
	features.History = s
	features.Retention = s
	features.Removals = s
	features.CheckReset = s.checkReset
	features.Fetch = s.Outbox.Fetch
	return features
}

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return s.Outbox.Store(route) }

// withChecker runs work on a connection that lasts no longer than the call.
func (s *Source) withChecker(ctx context.Context, work func(checker) error) error {
	return s.Outbox.WithCursorTable(ctx, func(table catalog.Table) error {
		c, err := newChecker(ctx, table)
		if err != nil {
			return err
		}
		return work(c)
	})
}

// Start implements relay.Source.
func (s *Source) Start(ctx context.Context, _ string, point relay.Point) (relay.Position, error) {
	if point != relay.Earliest && point != relay.Latest {
		return "", fmt.Errorf("unknown point %q; use earliest or latest", point)
	}
	var at cursor
	err := s.Outbox.WithCursorTable(ctx, func(table catalog.Table) error {
		extent, err := table.Measure(ctx)
		if err != nil {
			return err
		}
		at = cursor{Header: positions.New(Kind), Origin: table.Origin, High: extent.High, Floor: extent.Floor}
		if point == relay.Latest {
			at.Old = extent.Snapshot
		} else {
			at.New = extent.Snapshot
		}
		return at.complete(ctx, table)
	})
	if err != nil {
		return "", err
	}
	return at.position(), nil
}

// End implements relay.Source.
func (s *Source) End(ctx context.Context) (relay.Position, error) {
	return s.Start(ctx, "", relay.Latest)
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, wanted, valid := parseCursors(at, end)
	return valid && current.reached(wanted)
}

// BoundaryOf returns the boundary among the table's rows that a polling position stands for.
func BoundaryOf(position relay.Position) (rowset.Boundary, error) {
	at, err := parseCursor(position)
	return at.boundary(), err
}

// PositionAt returns the polling position at a boundary that another source type has found in the same table.
func (s *Source) PositionAt(ctx context.Context, boundary rowset.Boundary) (relay.Position, error) {
	latest, err := s.End(ctx)
	if err != nil {
		return "", err
	}
	at, err := parseCursor(latest)
	// These describe the table as of now, which is later than the boundary. The reader works them out again.
	at.Numbers = nil
	at.Partitions = nil
	if boundary.Old == "" {
		at.New = cmp.Or(boundary.New, at.Old)
		at.After = boundary.After
	}
	at.Old = boundary.Old
	at.Origin = cmp.Or(boundary.Origin, at.Origin)
	at.Floor = cmp.Or(boundary.Floor, at.Floor)
	return at.position(), err
}

// checkReset refuses a reset that would send rows out of order, or after which the route would halt again.
func (s *Source) checkReset(ctx context.Context, reset relay.Reset) error {
	return s.Outbox.WithCursorTable(ctx, func(table catalog.Table) (err error) {
		rows := serial.ResetRows{Table: table, Order: table.Seq(), Where: "true"}
		if rows.Order.Sequence == nil {
			return nil
		}
		at, damaged := parseCursor(reset.From)
		if damaged != nil || at.Origin != table.Origin {
			return rows.Check(ctx)
		}
		rows.High = at.High
		if reset.Gap != nil && reset.To != relay.Latest {
			if rows.Newer, err = (checker{table: table}).rowsSinceRestart(ctx, at); err != nil {
				return err
			}
		}
		return rows.Check(ctx)
	})
}
