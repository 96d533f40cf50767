package poll

import (
	"context"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// AcceptRemovals implements relay.Removals.
func (s *Source) AcceptRemovals(ctx context.Context, position relay.Position, settled []relay.Mark) (relay.Position, error) {
	at, err := parseCursor(position)
	if err != nil {
		return "", err
	}
	err = s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		c, err := newChecker(ctx, db, s.Limits.Timeout, table)
		if err != nil {
			return err
		}
		extent, err := table.Measure(ctx, db, s.Limits.Timeout)
		if err != nil {
			return err
		}
		at.Accepted, at.Partitions, at.Inherits = extent.Snapshot, c.storage.Partitions(nil), nil
		if at.Old == "" {
			if at.Partitions, err = c.storage.PartitionsToRead(ctx, db, s.Limits.Timeout, at.High); err != nil {
				return err
			}
		}
		if err := c.check(ctx, &at, outbox.Seqs(settled)); err != nil {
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
	err = s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		c, err := newChecker(ctx, db, s.Limits.Timeout, table)
		if err != nil {
			return err
		}
		unread := c.unreadAt(&at, outbox.Seqs(settled))
		if err := c.storage.CheckEach(ctx, db, s.Limits.Timeout, unread, collect); err != nil {
			return err
		}
		return collect(c.checkShortLived(ctx, &at, unread))
	})
	return gaps, err
}

// dropAccepted forgets Accepted once Old sees all that it does.
func (c *cursor) dropAccepted() {
	if c.Accepted == "" {
		return
	}
	old, oldErr := outbox.ParseSnapshot(c.Old)
	accepted, err := outbox.ParseSnapshot(c.Accepted)
	if oldErr == nil && err == nil && old.Covers(accepted) {
		c.Accepted = ""
	}
}
