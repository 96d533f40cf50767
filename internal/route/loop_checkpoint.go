package route

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/lease"
)

// progress is what has changed since the loop last took a checkpoint.
type progress struct {
	// delivered makes the next checkpoint urgent. If the route has only moved, it waits for a renewal.
	delivered, moved bool
	// awaitingRemoval is that of the reader's features, and may be nil.
	awaitingRemoval func(before relay.Position) []relay.Mark
}

// takeWrite takes all that has changed. The caller must have it stored.
func (l *loop) takeWrite() relay.StoreWrite {
	settled := l.window.Checkpoint()
	checkpoint := l.session.stored
	checkpoint.Position = settled.Position
	checkpoint.Settled = settled.Settled
	checkpoint.Gap = storedGap(l.end.err)
	checkpoint.LastParked = l.parked.LastOrdinal()
	if l.progress.awaitingRemoval != nil {
		checkpoint.Settled = append(l.progress.awaitingRemoval(checkpoint.Position), checkpoint.Settled...)
		slices.SortFunc(checkpoint.Settled, relay.Mark.Compare)
	}
	write := l.parked.TakeChanges()
	write.Checkpoint = &checkpoint
	l.progress.delivered = false
	l.progress.moved = false
	return write
}

func (l *loop) checkpointIsUrgent() bool { return l.progress.delivered || l.parked.Changed() }

// offerCheckpoint has any progress stored. An open transaction's is left to its commit.
func (l *loop) offerCheckpoint() {
	urgent := l.checkpointIsUrgent()
	switch {
	case !urgent && !l.progress.moved, l.transaction.Open():
	case l.confirmation == nil:
		l.lease.Offer(l.takeWrite(), urgent)
	case !l.confirmation.Holding():
		// Another goroutine asks the sink, so that sending goes on meanwhile.
		l.confirmation.Hold(l.takeWrite())
		timeout := l.tuning.Timeout
		l.tasks.Go(func() error { return l.confirmation.Ask(l.calls, timeout) }, func(err error) {
			l.offerConfirmed(err, urgent)
			if err != nil {
				l.stop(endedBy(err))
			}
		})
	}
}

// offerConfirmed takes the sink's answer.
func (l *loop) offerConfirmed(answer error, urgent bool) {
	for _, write := range l.confirmation.Release(answer) {
		l.lease.Offer(write, urgent)
	}
}

// offerLastCheckpoint is for a loop that has ended. It returns an error if the sink does not confirm the last events.
func (l *loop) offerLastCheckpoint() error {
	switch {
	case l.transaction.Open():
		return nil
	case l.confirmation == nil:
		urgent := l.checkpointIsUrgent()
		l.lease.Offer(l.takeWrite(), urgent)
		return nil
	case l.confirmation.Failure() != nil:
		return l.confirmation.Failure()
	}
	l.confirmation.Hold(l.takeWrite())
	ctx, cancel := context.WithTimeout(context.Background(), lease.WriteTimeout)
	defer cancel()
	err := l.confirmation.Ask(ctx, l.tuning.Timeout)
	if err != nil {
		l.route.log.Warn("the sink did not confirm the last events, so they will be sent again", "reason", err)
	}
	l.offerConfirmed(err, true)
	return err
}

// commitIfDue commits the open transaction once no more calls will join it. Until then it returns when that will be.
func (l *loop) commitIfDue(now time.Time) (wakeAt time.Time) {
	if !l.transaction.AwaitsCommit() {
		return time.Time{}
	}
	nothingToSend := l.phase == stopping || l.phase == finishing && l.window.Idle()
	if !l.transaction.Closing(now) && !nothingToSend {
		return l.transaction.ClosesAt()
	}
	if l.window.Calls() == 0 {
		l.commit()
	}
	return time.Time{}
}

func (l *loop) commit() {
	l.transaction.BeginCommit()
	next := l.takeWrite()
	timeout := l.tuning.Timeout + lease.WriteTimeout
	l.tasks.Go(func() error {
		ctx, cancel := context.WithTimeout(l.calls, timeout)
		defer cancel()
		return l.transaction.Commit(ctx, l.lease, next)
	}, func(err error) {
		if err != nil {
			l.transaction.Abort()
			l.stop(endedBy(fmt.Errorf("cannot commit the transaction: %w", err)))
			return
		}
		l.lease.Offer(relay.StoreWrite{Checkpoint: next.Checkpoint, Unpark: next.Unpark}, true)
		l.countDelivered(l.transaction.EndCommit())
	})
}
