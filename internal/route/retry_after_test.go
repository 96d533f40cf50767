package route_test

import (
	"context"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/testkit"
)

// comeBackIn is an error for which the model sink sets RetryAfter.
type comeBackIn time.Duration

func (comeBackIn) Error() string { return "come back later" }

// askOnce throttles the sink's next event.
func (w *world) askOnce(wait time.Duration) {
	w.onEvent = func(context.Context, *relay.Event) error {
		w.with(func() { w.onEvent = nil })
		return relay.Throttled.Wrap(comeBackIn(wait))
	}
}

func TestRetryAfterHoldsEveryCallOfTheRoute(t *testing.T) {
	for asked, waited := range map[time.Duration]time.Duration{2 * time.Minute: 2 * time.Minute, 100 * time.Hour: time.Hour} {
		simulate(t, func(w *world) {
			w.askOnce(asked)
			w.commit("a1")
			w.start("a")
			pass(time.Second)
			w.commit("b1")
			pass(waited - 2*time.Second)
			w.expectSent("")
			pass(5 * time.Second)
			w.expectSent("a1 b1")
		})
	}
}

func TestResumeEndsRetryAfter(t *testing.T) {
	simulate(t, func(w *world) {
		w.askOnce(time.Hour)
		w.commit("a1")
		w.start("a")
		pass(time.Second)
		testkit.Check(w.t, admin.RequestPause(w.t.Context(), w.config.Store))
		pass(5 * time.Second)
		w.expectSent("")
		testkit.Check(w.t, admin.RequestResume(w.t.Context(), w.config.Store))
		pass(5 * time.Second)
		w.expectSent("a1")
	})
}

func TestRetryAfterHoldsDeadLetters(t *testing.T) {
	simulate(t, func(w *world) {
		target := newWorld(w.t, "target")
		target.askOnce(time.Minute)
		w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Name: "rejects", Sink: modelSink{target}, Tuning: target.config.Tuning}
		w.onEvent = failing("a1", errPoison)
		w.commit("a1")
		w.start("a")
		pass(59 * time.Second)
		target.expectSent("")
		pass(2 * time.Second)
		target.expectSent("a1")
	})
}
