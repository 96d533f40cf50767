package route_test

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

// These tests begin an outage of the whole sink in ways that look like the fault of some events, or of one lane.

// failThreeInFour makes most events fail beside a success, and returns once the sink has 70.
func (w *world) failThreeInFour(err error) *instance {
	calls := 0
	w.onEvent = func(context.Context, *relay.Event) (failure error) {
		time.Sleep(5 * time.Millisecond)
		w.with(func() {
			if calls++; calls%4 != 0 {
				failure = err
			}
		})
		return failure
	}
	w.commitTo("", "e", 100)
	i := w.start("a")
	for i.metric(delivered) < 70 {
		pass(5 * time.Millisecond)
	}
	return i
}

func TestOutageAfterPartialFailuresMakesNoDeadLetter(t *testing.T) {
	throttled := relay.Throttled.Wrap(errDown)
	for name, errs := range map[string][2]error{
		"429 then 403": {throttled, errForbidden}, "503 then 503": {errDown, errDown}, "403 then 403": {errForbidden, errForbidden},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.withDefaults()
				w.config.MaxAttempts = 60
				target := w.deadLetterInto()
				w.failThreeInFour(errs[0])
				w.failPrefix("", 0, errs[1])
				pass(40 * time.Minute)
				w.repair()
				pass(2 * time.Minute)
				target.expectSent("")
				w.expectAllInOrder()
			})
		})
	}
}

func TestOutageAfterThrottlingParksNothing(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		i := w.failThreeInFour(relay.Throttled.Wrap(errDown))
		w.failPrefix("", 0, errDown)
		pass(20 * time.Minute)
		if stats := i.Stats(); stats.Parked.Events > 0 || stats.Breaker == resilience.Closed {
			t.Errorf("%d events are parked, and the breaker is %s", stats.Parked.Events, stats.Breaker)
		}
	})
}

func TestOutageIsNotTheFaultOfAnEventThatFailedBefore(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		target := w.deadLetterInto()
		w.failPrefix("x", 0, errForbidden)
		w.commitTo("", "x", 1)
		w.commitTo("", "ok", 20)
		w.start("a")
		pass(500 * time.Millisecond)
		w.failPrefix("", 0, errForbidden)
		w.commitTo("other", "e", 20)
		pass(10 * time.Minute)
		target.expectSent("")
	})
}

func (i *instance) expectSinkBlamed(mostDeferred int) {
	i.t.Helper()
	if stats := i.Stats(); stats.Deferred.Events > mostDeferred || stats.Failing.Blame != routestats.BlameSink {
		i.t.Errorf("%d events are deferred, and it shows as %+v", stats.Deferred.Events, stats.Failing)
	}
}

func TestOutageIsTheSinksEvenIfCallsEndOutOfOrder(t *testing.T) {
	for seed := range uint64(8) {
		simulate(t, func(w *world) {
			w.withDefaults()
			w.config.Buffer, w.limits.Events = 400_000, 10
			random := rand.New(rand.NewPCG(seed, 0))
			var failure error
			w.onCall = func(context.Context, []*relay.Event) (err error) {
				var latency time.Duration
				w.with(func() { latency = 20*time.Millisecond + upTo(random, 60*time.Millisecond) })
				time.Sleep(latency)
				w.with(func() { err = failure })
				return err
			}
			w.commitTo("", "e", 8000)
			i := w.start("a")
			pass(time.Second)
			w.with(func() { failure = errDown })
			pass(2 * time.Minute)
			i.expectSinkBlamed(0)
		})
	}
}

func TestOutageIsTheSinksEvenIfTheLastSuccessWasOnAQuietLane(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		w.config.Buffer = 100_000
		w.commitTo("rare", "r", 1)
		i := w.start("a")
		pass(time.Second)
		w.failPrefix("", 0, errDown)
		w.commitTo("", "e", 20_000)
		pass(3 * time.Minute)
		i.expectSinkBlamed(5000)
	})
}

func TestBreakerOpensSoonAfterAnOutageBeginsUnderLightTraffic(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		w.commitTo("", "before", 100)
		i := w.start("a")
		pass(time.Second)
		w.failPrefix("", 0, errDown)
		w.commitTo("", "during", 4)
		if pass(3 * time.Second); i.Stats().Breaker == resilience.Closed {
			t.Error("the breaker is closed")
		}
	})
}

func TestThrottlingOfDeferredEventsIsCritical(t *testing.T) {
	simulate(t, func(w *world) {
		w.failPrefix("", 0, relay.Throttled.Wrap(errDown))
		w.commit("a1", "b2")
		i := w.start("a")
		pass(2 * time.Minute)
		for range 60 {
			if pass(time.Second); !health.Has(i.Problems(), health.Throttled) || i.Status().Reason == "" || i.Stats().Deferred.Events != 2 {
				t.Errorf("%+v, with the problems %+v", i.Status(), i.Problems())
				return
			}
		}
	})
}
