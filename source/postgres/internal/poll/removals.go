package poll

import (
	"context"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/rowset"
)

// AcceptRemovals implements relay.Removals.
func (s *Source) AcceptRemovals(ctx context.Context, position relay.Position, settled []relay.Mark) (relay.Position, error) {
	at, err := parseCursor(position)
	if err != nil {
		return "", err
	}
	err = s.withChecker(ctx, func(c checker) error {
		extent, err := c.table.Measure(ctx)
		if err != nil {
			return err
		}
		at.Accepted = extent.Snapshot
		at.Inherits = nil
		if err := at.setPartitions(ctx, c.storage); err != nil {
			return err
		}
		if err := c.check(ctx, &at, rowset.Seqs(settled)); err != nil {
			return fmt.Errorf("the route cannot carry on from its checkpoint: %w", err)
		}
		return nil
	})
	return at.position(), err
}

// ListRemovals implements relay.Removals.
func (s *Source) ListRemovals(ctx context.Context, position relay.Position, settled []relay.Mark) (gaps []error, err error) {
	at, err := parseCursor(position)
	if err != nil {
		return nil, err
	}
	collect := func(err error) error {
		if !relay.GapOf(err).RowsRemoved {
			return err
		}
		gaps = append(gaps, err)
		return nil
	}
	err = s.withChecker(ctx, func(c checker) error {
		unread := c.unreadAt(&at, rowset.Seqs(settled))
		if err := c.storage.CheckEach(ctx, unread, collect); err != nil {
			return err
		}
		return collect(c.checkShortLived(ctx, &at, unread))
	})
	return gaps, err
}

// RemovedSince implements relay.Removals.
func (s *Source) RemovedSince(ctx context.Context, position relay.Position) (bool, error) {
	at, err := parseCursor(position)
	if err != nil {
		return false, err
	}
	err = s.withChecker(ctx, func(c checker) error {
		if at.Origin != c.table.Origin {
			return nil
		}
		if err := c.storage.Check(ctx, at.unread(nil)); err != nil {
			return err
		}
		return c.checkShortLived(ctx, &at, at.unread(nil))
	})
	if relay.GapOf(err).RowsRemoved {
		return true, nil
	}
	return false, err
}

// SameTable implements relay.Removals.
func (*Source) SameTable(a, b relay.Position) bool {
	first, second, valid := parseCursors(a, b)
	return valid && first.Origin == second.Origin
}

// SameTriggers implements relay.Removals.
func (*Source) SameTriggers(a, b relay.Position) bool {
	first, second, valid := parseCursors(a, b)
	return valid && slices.EqualFunc(first.Partitions, second.Partitions, func(a, b removals.Partition) bool {
		return a.OID == b.OID && a.Watched == b.Watched && a.InsertsSince == b.InsertsSince
	})
}

// Earliest implements relay.Removals.
func (s *Source) Earliest(ctx context.Context) (relay.Position, error) {
	return s.Start(ctx, "", relay.Earliest)
}
