package route_test

import (
	"context"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// killedStore belongs to an instance that is killed after the first write of a reservation.
type killedStore struct {
	modelStore
	killed bool
}

func (s *killedStore) lastWrite(write func() error) error {
	if s.killed {
		return errDown
	}
	s.killed = true
	return write()
}

func (s *killedStore) Assign(ctx context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	return s.lastWrite(func() error { return s.modelStore.Assign(ctx, term, holder, ttl) })
}

func (s *killedStore) Note(ctx context.Context, topic relay.NoteKey, value string) error {
	if topic != state.Reserved {
		return s.modelStore.Note(ctx, topic, value)
	}
	return s.lastWrite(func() error { return s.modelStore.Note(ctx, topic, value) })
}

func TestKillDuringAReservationDoesNotDelayTheStandby(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Store, w.onConnect = &killedStore{modelStore: modelStore{w}}, func() error { return relay.Misconfigured.Wrap(errDown) }
		first := w.start("a")
		pass(100 * time.Millisecond)
		first.expectState(routestats.Halted, "")
		w.with(func() { w.config.Store, w.onConnect = modelStore{w}, nil })
		w.commit("a1")
		w.start("b")
		pass(time.Second)
		w.expectSent("a1")
	})
}
