package wal

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// reach is the last commit whose events a route was given. The stored checkpoint
// cannot show that a failover lost it, because that falls back with the database.
type reach struct {
	generation, timeline uint32
	commit               lsn
}

// checkHistory makes sure that the server's WAL is the one that the position and the route's last events came from.
func (r *reader) checkHistory(ctx context.Context, found server) error {
	switch {
	case found.walLevel != "logical":
		return found.refusal() // The server has given no position to compare.
	case r.at.Database != found.database:
		return relay.Gapf("the checkpoint belongs to cluster/database %s, but this is a different one, %s: it was restored or upgraded", r.at.Database, found.database)
	case r.at.Capture != r.source.Capture:
		return relay.Gapf("the checkpoint was made with capture %s, not %s", r.at.Capture, r.source.Capture)
	}
	if err := r.checkTimeline(ctx, found, r.at.Timeline, r.at.LSN, "the checkpoint is at"); err != nil {
		return err
	}
	r.at.Timeline = found.timeline
	stored, _ := r.source.furthest.Load(r.options.Route)
	if last, known := stored.(reach); known && last.generation == r.options.Generation {
		return r.checkTimeline(ctx, found, last.timeline, last.commit+1, "relay has sent events up to")
	}
	return nil
}

func (r *reader) checkTimeline(ctx context.Context, found server, timeline uint32, at lsn, what string) error {
	if timeline == found.timeline {
		if at > found.flushed {
			return relay.StickyGapf("%s %s, but the WAL ends at %s: the database was restored to an earlier time", what, at, found.flushed)
		}
		return nil
	}
	var forks map[uint32]uint64
	history := pgdb.New(r.source.Replicating(r.source.Timeout))
	defer history.Close()
	err := history.Do(ctx, r.source.Timeout, func(ctx context.Context, conn *pgx.Conn) (err error) {
		forks, err = replication.Forks(ctx, conn.PgConn(), found.timeline)
		return err
	})
	switch fork, descends := forks[timeline]; {
	case err != nil:
		return err
	case !descends:
		return relay.Gapf("%s %s on timeline %d, from which the server's timeline %d does not descend", what, at, timeline, found.timeline)
	case lsn(fork) < at:
		return relay.StickyGapf("%s %s on timeline %d, but the server's timeline %d forked from it at %s: a failover lost commits that consumers have seen", what, at, timeline, found.timeline, lsn(fork))
	}
	return nil
}

func slotGap(name string, state slot.State) error {
	switch {
	case !state.Exists:
		return relay.Gapf("replication slot %s does not exist: it was dropped, or lost in a failover", name)
	case state.Lost != "":
		return relay.Gapf("replication slot %s was invalidated: %s", name, state.Lost)
	}
	return nil
}

// checkSlot must know the highest position that has been stored. Postgres would
// silently start from the slot's position if that were later.
func checkSlot(name string, state slot.State, stored lsn) error {
	if err := slotGap(name, state); err != nil || lsn(state.Confirmed) <= stored {
		return err
	}
	return relay.Gapf("the checkpoint is at %s, but replication slot %s has moved on to %s: it was recreated, or read by something else", stored, name, lsn(state.Confirmed))
}

// explain names the errors of the stream that no retry can cure.
func explain(slotName string, err error) error {
	switch code := pgdb.Code(err); {
	case code == "42704" || code == "55000":
		return relay.Gapf("slot %s cannot be read: it is gone or invalidated, or it has changes that are older than its publication: %w", slotName, err)
	case code == "58P01":
		return relay.Gapf("slot %s needs WAL that was removed: %w", slotName, err)
	case pgdb.IsBadEncoding(err):
		return relay.Misconfigured.Wrap(fmt.Errorf("the WAL has text that cannot be sent as UTF-8: %w; repair the row, drop slot %s, and accept that gap", err, slotName))
	}
	return err
}
