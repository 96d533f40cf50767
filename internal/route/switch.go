package route

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
)

// switchPatience is how long reading waits for a switch while a call has failed and no event settles.
// After that the old source reads on, so a stuck aggregate does not stop the others.
const switchPatience = 500 * time.Millisecond

var errSwitchDue = errors.New("every event of the old source is settled")

// switchWait is a pump's wait for a moment at which its route can change source type.
type switchWait struct {
	// reader is nil unless a switch is under way.
	reader relay.Switcher
	// deadline is zero until a call fails during the wait. It moves whenever unsettled changes.
	deadline  time.Time
	unsettled int
}

// waitsToSwitch reports whether the next read must wait, and ends the pump once all events are settled.
// It must not be called during a read.
func (p *pump) waitsToSwitch(now time.Time) bool {
	wait := &p.switchWait
	if wait.reader == nil || !wait.reader.CanSwitch() {
		return false
	}
	unsettled := p.window.Unsettled()
	if unsettled == 0 && p.window.Idle() && !p.transaction.open && !p.lot.forwarding && !p.lot.retrying() {
		p.end(errSwitchDue)
		return true
	}
	if wait.deadline.IsZero() && len(p.rests) == 0 {
		return true // Nothing has failed, so the sink is only slow.
	}
	if wait.deadline.IsZero() || unsettled != wait.unsettled {
		wait.deadline, wait.unsettled = now.Add(switchPatience), unsettled
	}
	if now.Before(wait.deadline) {
		return true // The pump's ticker has it look again.
	}
	wait.deadline = time.Time{}
	return false
}

// deliver runs the session's pump. If the checkpoint is of another source type, a first pump runs until the switch.
func (s *session) deliver(ctx context.Context, writer relay.Writer, parked *lot) error {
	first := newPump(s, writer, parked)
	first.switchWait.reader = s.reader.Features().Switcher
	err := first.run(ctx)
	if !errors.Is(err, errSwitchDue) {
		return err
	}
	if err := s.switchSource(ctx, first.switchWait.reader); err != nil {
		return fmt.Errorf("cannot switch to the new source type: %w", err)
	}
	if err := s.openReader(ctx); err != nil {
		return err
	}
	if parked, err = s.loadLot(ctx); err != nil {
		return err
	}
	return newPump(s, writer, parked).run(ctx)
}

// switchSource stores the new type's position and the next generation in one write, and closes the old reader.
// Until that write the checkpoint is wholly the old type's, so a crash or another edit of the config needs no repair.
func (s *session) switchSource(ctx context.Context, reader relay.Switcher) error {
	position, err := reader.Switch(ctx)
	if err != nil {
		return err
	}
	// With progress delete or mark, the old reader removes its last rows only once they are stored as settled.
	next := s.keeper.lastOffered()
	if err := s.keeper.flush(ctx, relay.StoreWrite{Checkpoint: new(next)}); err != nil {
		return err
	}
	s.keeper.committer.Store(nil)
	next.Position, next.Settled, next.Generation = position, nil, next.Generation+1
	if err := s.keeper.flush(ctx, relay.StoreWrite{Checkpoint: &next}); err != nil {
		return err
	}
	s.stored = next
	s.closeReader()
	s.metrics.source.forgetGauges()
	s.log.Info("switched to the new source type", "generation", next.Generation)
	return nil
}
