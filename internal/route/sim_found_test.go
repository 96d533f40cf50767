package route_test

import (
	"context"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// These are the bugs that the simulation has found, and their kin. A seed would stop showing them as the code changes.

// Until the target has it, a rejected event may yet be sent again, or be parked.
func TestNothingOvertakesAnEventOnItsWayToTheTarget(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := newWorld(w.t, "target")
		w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Sink: modelSink{target}, Tuning: target.config.Tuning}
		w.onEvent, target.onEvent = failing("a2", errPoison), failing("a2", errDown)
		w.commit("a1", "a2", "a3", "c1")
		first := w.start("a")
		pass(time.Second)
		w.commit("a4", "c2")
		pass(time.Second)
		w.expectSent("a1 c1 c2")
		first.stop()
		w.with(func() { w.onEvent = nil })
		w.start("b")
		pass(time.Second)
		w.audit()
	})
}

// An expired event may be sent after all, by a process with a longer ttl or a slower clock.
func TestNothingOvertakesAnExpiredEventOnItsWayToTheTarget(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := newWorld(w.t, "target")
		w.config.TTL, w.config.DeadLetter = time.Minute, &route.Target{Sink: modelSink{target}, Tuning: target.config.Tuning}
		target.onEvent = failing("a1", errDown)
		w.commit("a1", "a2")
		pass(time.Hour)
		w.commit("a3", "c1", "a4")
		first := w.start("a")
		pass(time.Second)
		w.expectSent("c1")
		first.stop()
		w.config.TTL = 0
		w.start("b")
		pass(time.Second)
		w.audit()
	})
}

// The events before a halt are still sent, and the halt must not make them wait for later ones.
func TestHaltBehindAnEventOnItsWayToTheTargetIsCleared(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := newWorld(w.t, "target")
		w.config.TTL, w.config.DeadLetter, w.config.OnReject = time.Minute, &route.Target{Sink: modelSink{target}, Tuning: target.config.Tuning}, route.Halt
		w.commit("a1")
		pass(time.Hour)
		w.commit("a2", "b1", "a3")
		w.events[2].SetFault(errPoison)
		w.start("a")
		pass(time.Second)
		w.expectSent("a2")
	})
}

// The retry's new reason must not bring back what an operator has skipped meanwhile.
func TestEventSkippedDuringItsRetryStaysSkipped(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.onEvent = failing("a1", errPoison)
		w.commit("a1", "a2", "a3")
		first := w.start("a")
		pass(time.Second)
		w.with(func() {
			w.notes[state.Retry] = "a1 is repaired"
			w.onEvent = func(_ context.Context, event *relay.Event) error {
				if event.ID != "a2" {
					return nil
				}
				w.with(func() { delete(w.parked, 2); w.notes[state.Retry] = "a2 is skipped" })
				return errPoison
			}
		})
		pass(time.Minute)
		first.stop()
		if w.expectSent("a1 a3"); len(w.parked) > 0 {
			t.Errorf("%d events are parked", len(w.parked))
		}
	})
}

// A lower rate makes the retry shorter than the call that failed.
func TestNothingLeftOutOfARetryOvertakesWhatItParks(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Events, w.limits.Serial, w.onEvent = 10, true, failing("a1", errDown)
		w.commit("a1", "a2", "a3")
		running := w.start("a")
		pass(time.Second)
		w.config.Rate = 10
		running.Tune(w.config.Tuning)
		pass(time.Second)
		w.with(func() { w.onEvent = failing("a1", errPoison) })
		pass(time.Minute)
		w.expectSent("")
	})
}

// Kafka's writer matches a retry to a send that timed out by position, so a2 would get c1's acknowledgement.
func TestTargetIsNotRetriedWithOtherEvents(t *testing.T) {
	simulate(t, func(w *world) {
		target, timedOut := newWorld(w.t, "target"), false
		target.limits.Events, target.limits.Serial = 10, true
		target.onConnect = func() error { timedOut = false; return nil }
		target.onCall = func(_ context.Context, events []*relay.Event) error {
			switch first := events[0].ID; {
			case first == "a2" && timedOut:
				t.Error("the retry of c1 begins with a2")
			case first == "c1" && !timedOut:
				timedOut = true
				return errDown
			case first == "c1":
				timedOut = false // This is the retry that the writer expects.
			}
			return nil
		}
		w.limits.Events, w.limits.Serial, w.oneDestination = 10, true, true
		w.config.TTL, w.config.DeadLetter = time.Minute, &route.Target{Sink: modelSink{target}, Tuning: target.config.Tuning}
		w.commit("a1", "a2", "c1")
		w.events[0].Type = "its own topic"
		pass(time.Hour)
		w.start("a")
		pass(time.Minute)
		target.expectSent("a1 a2 c1")
	})
}
