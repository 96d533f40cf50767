package route

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/routestats"
)

// switchPatience is how long reading waits for a switch while a call has failed and no event settles.
// After that the old source reads on, so that a stuck aggregate does not stop the others.
const switchPatience = 500 * time.Millisecond

// switchWait is a loop's wait for a moment at which its route can change source type.
type switchWait struct {
	// reader is nil unless a switch is under way.
	reader relay.Switcher
	// deadline is zero until a call fails during the wait. It moves whenever unsettled changes.
	deadline  time.Time
	unsettled int
}

// waitsToSwitch reports whether the next read must wait, and ends the loop once all events are settled.
// It must not be called during a read.
func (l *loop) waitsToSwitch(now time.Time) bool {
	wait := &l.switchWait
	if wait.reader == nil || !wait.reader.CanSwitch() {
		return false
	}
	unsettled := l.window.Unsettled()
	if unsettled == 0 && l.window.Idle() && !l.transaction.Open() && !l.deadLetters.Pending() && !l.parked.Retrying() {
		l.finish(ending{reason: switchDue})
		return true
	}
	if wait.deadline.IsZero() && !l.window.HasFailures() {
		return true // Nothing has failed, so the sink is only slow.
	}
	if wait.deadline.IsZero() || unsettled != wait.unsettled {
		wait.deadline = now.Add(switchPatience)
		wait.unsettled = unsettled
	}
	if now.Before(wait.deadline) {
		return true // The loop's ticker has it look again.
	}
	wait.deadline = time.Time{}
	return false
}

// relayAndSwitch is for a checkpoint of another source type. One loop runs until the switch, and another after it.
func (s *session) relayAndSwitch(ctx context.Context, parked *parking.Index, switcher relay.Switcher) ending {
	first := newLoop(s, parked)
	first.switchWait.reader = switcher
	if end := first.run(ctx); end.reason != switchDue {
		return end
	}
	if err := s.switchSource(ctx, switcher); err != nil {
		return endedBy(fmt.Errorf("cannot switch to the new source type: %w", err))
	}
	parked, err := s.openSource(ctx)
	if err != nil {
		return endedBy(err)
	}
	return newLoop(s, parked).run(ctx)
}

// switchSource stores the new type's position and the next generation in one write, and closes the old reader.
// Until that write the checkpoint is wholly the old type's, so a crash or another edit of the config needs no repair.
func (s *session) switchSource(ctx context.Context, switcher relay.Switcher) error {
	position, err := switcher.Switch(ctx)
	if err != nil {
		return err
	}
	// With progress delete or mark, the old reader removes its last rows only once they are stored as settled.
	if err := s.store(ctx, relay.StoreWrite{Checkpoint: new(s.lease.LastOffered())}); err != nil {
		return err
	}
	s.lease.Detach()
	next := s.stored
	next.Position = position
	next.Settled = nil
	next.Generation++
	if err := s.store(ctx, relay.StoreWrite{Checkpoint: &next}); err != nil {
		return err
	}
	s.closeReader()
	s.route.stats.Update(func(stats *routestats.Stats) { clear(stats.Gauges) })
	s.route.log.Info("switched to the new source type", "generation", next.Generation)
	return nil
}
