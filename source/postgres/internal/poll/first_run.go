package poll

import (
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// RemovedSince is part of the adapter's features.
func (s *Source) RemovedSince(ctx context.Context, position relay.Position) (bool, error) {
	at, err := parseCursor(position)
	if err != nil {
		return false, err
	}
	err = s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		if at.Origin != table.Origin {
			return nil
		}
		c, err := newChecker(ctx, db, s.Limits.Timeout, table)
		if err != nil {
			return err
		}
		if err := c.storage.Check(ctx, db, s.Limits.Timeout, at.unread(nil)); err != nil {
			return err
		}
		return c.checkShortLived(ctx, &at, at.unread(nil))
	})
	if relay.GapOf(err).RowsRemoved {
		return true, nil
	}
	return false, err
}

// SameTable is part of the adapter's features.
func (*Source) SameTable(a, b relay.Position) bool {
	first, err := parseCursor(a)
	second, secondErr := parseCursor(b)
	return err == nil && secondErr == nil && first.Origin == second.Origin
}

// SameTriggers is part of the adapter's features.
func (*Source) SameTriggers(a, b relay.Position) bool {
	first, err := parseCursor(a)
	second, secondErr := parseCursor(b)
	return err == nil && secondErr == nil && slices.EqualFunc(first.Partitions, second.Partitions, func(a, b outbox.Partition) bool {
		return a.OID == b.OID && a.Watched == b.Watched && a.InsertsSince == b.InsertsSince
	})
}

// Earliest implements relay.Removals.
func (s *Source) Earliest(ctx context.Context) (relay.Position, error) {
	return s.Locate(ctx, relay.Earliest)
}
