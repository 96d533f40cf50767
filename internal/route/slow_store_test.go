package route_test

import (
	"context"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/testkit"
)

const (
	largePayload = 100_000
	// transferTime is what a slowStore takes for a largePayload.
	transferTime = 100 * time.Second
)

// slowStore is the store behind a link that carries a byte of a body each millisecond.
type slowStore struct{ relay.Store }

func transfer(ctx context.Context, events []relay.ParkedEvent) error {
	for _, parked := range events {
		if !backoff.Sleep(ctx, time.Duration(len(parked.Body))*transferTime/largePayload) {
			return ctx.Err()
		}
	}
	return nil
}

func (s slowStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	if err := transfer(ctx, write.Park); err != nil {
		return nil, err
	}
	return s.Store.Renew(ctx, lease, write)
}

func (s slowStore) ReadParked(ctx context.Context, ordinals []uint64) ([]relay.ParkedEvent, error) {
	found, _ := s.Store.ReadParked(ctx, ordinals)
	return found, transfer(ctx, found)
}

// rejectLargeEvent commits a1, b1 and c1, of which b1 is large and rejected.
func (w *world) rejectLargeEvent() {
	w.config.Store, w.onEvent = slowStore{w.config.Store}, failing("b1", errPoison)
	w.commit("a1", "b1", "c1")
	w.events[1].Payload = make([]byte, largePayload)
}

func TestLargeEventIsParkedAndReadBackInOneTerm(t *testing.T) {
	simulate(t, func(w *world) {
		w.rejectLargeEvent()
		leader := w.start("a")
		pass(time.Second)
		standby := w.start("b")
		pass(transferTime + 10*time.Second)
		w.expectParked("b1")
		w.with(func() { w.onEvent = nil })
		w.retry()
		pass(transferTime)
		w.expectSent("a1 b1 c1")
		w.expectParked("")
		leader.expectState(routestats.Running, "")
		standby.expectState(routestats.Standby, "")
		if w.lease.Epoch != 1 {
			w.t.Errorf("it took %d terms", w.lease.Epoch)
		}
	})
}

func TestRouteWithAFilterStartsBesideALargeParkedEvent(t *testing.T) {
	simulate(t, func(w *world) {
		w.rejectLargeEvent()
		first := w.start("a")
		pass(transferTime + 10*time.Second)
		first.stop()
		w.config.Filter = route.Filter{EventTypes: []string{w.events[0].Type}}
		w.commit("d1")
		w.start("b")
		pass(3 * transferTime)
		w.expectSent("a1 c1 d1")
		w.expectParked("b1")
	})
}

func TestPauseAndStopAreHeardWhileALargeEventIsParked(t *testing.T) {
	simulate(t, func(w *world) {
		w.rejectLargeEvent()
		leader := w.start("a")
		pass(5 * time.Second)
		testkit.Check(w.t, admin.RequestPause(w.t.Context(), w.config.Store))
		w.commit("d1")
		pass(5 * time.Second)
		w.expectSent("a1 c1")
		began := time.Now()
		if leader.stop(); time.Since(began) > 25*time.Second {
			w.t.Errorf("stopped after %s", time.Since(began))
		}
	})
}

func TestLargeEventIsParkedAlthoughTheTransactionTimesOut(t *testing.T) {
	simulate(t, func(w *world) {
		w.rejectLargeEvent()
		w.transactions = &modelTransactions{}
		w.start("a")
		pass(transferTime + 30*time.Second)
		w.expectParked("b1")
		w.expectSent("a1 c1")
	})
}
