package route_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

var errForbidden = relay.Misconfigured.Wrap(errors.New("403 Forbidden"))

// commitTo commits an event for each of so many aggregates, whose ids begin with a prefix. The type chooses the destination.
func (w *world) commitTo(eventType, prefix string, aggregates int) {
	w.commitEach(aggregates, func(n int) *relay.Event { return &relay.Event{AggregateID: fmt.Sprint(prefix, n), Type: eventType} })
}

// commitRun commits so many events of one aggregate.
func (w *world) commitRun(aggregate string, events, size int) {
	payload := make([]byte, size)
	w.commitEach(events, func(int) *relay.Event { return &relay.Event{AggregateID: aggregate, Payload: payload} })
}

func (w *world) commitEach(count int, next func(n int) *relay.Event) {
	w.with(func() {
		for n := range count {
			event := next(n)
			event.ID, event.Time, event.Mark.Minor = fmt.Sprint(event.AggregateID, "/", len(w.events)), time.Now(), uint64(len(w.events))
			w.events = append(w.events, event)
		}
		w.wakeReaders()
	})
}

// failPrefix fails the events whose ids begin with a prefix, after a delay. Any other call takes a millisecond.
func (w *world) failPrefix(prefix string, delay time.Duration, err error) {
	w.with(func() {
		w.onEvent = func(ctx context.Context, event *relay.Event) error {
			if !strings.HasPrefix(event.ID, prefix) {
				return nil
			}
			select {
			case <-time.After(delay):
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		w.onCall = func(context.Context, []*relay.Event) error {
			time.Sleep(time.Millisecond)
			return nil
		}
	})
}

func (w *world) repair() { w.with(func() { w.onEvent = nil }) }

func (w *world) expectCount(prefix string, want int) {
	w.t.Helper()
	var sent []string
	w.with(func() {
		sent = slices.DeleteFunc(slices.Clone(w.sent), func(id string) bool { return !strings.HasPrefix(id, prefix) })
	})
	if len(sent) != want {
		w.t.Fatalf("%d events of %q were sent, want %d", len(sent), prefix, want)
	}
}

// expectAllInOrder also makes sure that no event was sent twice, and that the store is empty.
func (w *world) expectAllInOrder() {
	w.t.Helper()
	w.with(func() {
		byAggregate := func(ids []string) map[string][]string {
			all := map[string][]string{}
			for _, id := range ids {
				aggregate, _, _ := strings.Cut(id, "/")
				all[aggregate] = append(all[aggregate], id)
			}
			return all
		}
		sent := byAggregate(w.sent)
		for aggregate, committed := range byAggregate(idsOf(w.events)) {
			if !slices.Equal(sent[aggregate], committed) {
				w.t.Errorf("%s had %d events, and %d were sent, or in another order", aggregate, len(committed), len(sent[aggregate]))
				return
			}
		}
		if len(w.parked) > 0 {
			w.t.Errorf("the store still has %d events", len(w.parked))
		}
	})
}

func (w *world) withDefaults() { w.config.InFlight, w.config.Buffer = 16, 32<<20 }

func (w *world) deadLetterInto() *world {
	target := newWorld(w.t, "target")
	w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Name: "rejects", Sink: modelSink{target}, Tuning: target.config.Tuning}
	return target
}

func TestEventsThatKeepFailingLetTheOthersThrough(t *testing.T) {
	for name, failure := range map[string]struct {
		delay  time.Duration
		err    error
		parked int
	}{
		"at once": {0, errDown, 20}, "at a gateway": {3 * time.Second, errDown, 20}, "with no answer": {time.Hour, nil, 20},
		"forbidden": {0, errForbidden, 20}, "throttled": {0, relay.Throttled.Wrap(errDown), 0},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.withDefaults()
				w.failPrefix("bad", failure.delay, failure.err)
				w.commitTo("", "bad", 20)
				w.commitTo("", "good", 1000)
				i := w.start("a")
				pass(min(failure.delay, w.config.Timeout) + 4*time.Second)
				w.expectCount("good", 1000)
				i.expectState(routestats.Running, "")

				pass(30 * time.Minute)
				if stats := i.Stats(); stats.Parked.Events != failure.parked || stats.Deferred.Events != 20-failure.parked {
					t.Errorf("%d events are parked, and %d deferred", stats.Parked.Events, stats.Deferred.Events)
				}
				w.repair()
				pass(16 * time.Minute)
				w.expectAllInOrder()
			})
		})
	}
}

func TestEventsThatHangLeaveSlotsForTheOthers(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		w.failPrefix("bad", time.Hour, nil)
		w.commitTo("", "bad", 100)
		w.start("a")
		// Each has to hang once before it is known to.
		for n := range 150 {
			w.commitTo("", fmt.Sprint("first", n, "-"), 1)
			pass(time.Second)
		}
		for n := range 20 {
			w.commitTo("", fmt.Sprint("later", n, "-"), 100)
			pass(time.Second)
			w.expectCount("later", 100*(n+1))
		}
	})
}

func TestForbiddenEventHaltsTheRouteOnlyUntilAnotherSucceeds(t *testing.T) {
	simulate(t, func(w *world) {
		w.failPrefix("bad", 0, errForbidden)
		w.commitRun("bad", 2, 0)
		i := w.start("a")
		pass(time.Minute)
		i.expectState(routestats.Halted, "403 Forbidden")
		w.commitTo("", "good", 1)
		pass(30 * time.Second)
		w.expectCount("good", 1)
		w.expectParked("bad/0 bad/1")
		i.expectState(routestats.Running, "")
	})
}

func TestWrongPasswordHaltsAndRejectsNothing(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.deadLetterInto()
		w.config.MaxAttempts = 2
		w.failPrefix("", 0, errForbidden)
		w.commitTo("", "good", 300)
		i := w.start("a")
		for range 300 {
			pass(2 * time.Second)
			i.expectState(routestats.Halted, "403 Forbidden")
		}
		w.repair()
		pass(20 * time.Second)
		w.expectAllInOrder()
		target.expectSent("")
	})
}

func TestFailingAggregateThatFillsTheBufferIsDeferred(t *testing.T) {
	for name, err := range map[string]error{"500": errDown, "403": errForbidden} {
		t.Run(name, func(t *testing.T) {
			onEachSink(t, func(w *world) {
				w.withDefaults()
				w.config.MaxAttempts = 1000
				w.failPrefix("hot/0", 0, err)
				w.commitRun("hot", 4000, 10_000)
				w.commitTo("", "good", 200)
				i := w.start("a")
				pass(6 * time.Second)
				w.expectCount("good", 200)
				if stats := i.Stats(); stats.Deferred.Events != 4000 || stats.Bulkhead.BufferBytes > 20_000 {
					t.Errorf("%+v, and the buffer has %d bytes", stats.Deferred, stats.Bulkhead.BufferBytes)
				}
				w.repair()
				pass(20 * time.Second)
				w.expectAllInOrder()
			})
		})
	}
}

func TestEventsBehindAParkedOneStopNothing(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		w.limits.Events, w.limits.Serial = 2000, true
		w.failPrefix("hot/0", 0, errPoison)
		w.commitRun("hot", 110_000, 0)
		w.commitTo("", "good", 200)
		i := w.start("a")
		pass(5 * time.Second)
		w.expectCount("good", 200)
		i.expectState(routestats.Running, "")
		w.repair()
		w.retry()
		pass(5 * time.Second)
		w.expectAllInOrder()
	})
}

func TestDeadTargetHoldsUpOnlyItsDeadLetters(t *testing.T) {
	for name, fail := range map[string]func(*world){
		"no connection": func(target *world) { target.onConnect = func() error { return errDown } },
		"no answer":     func(target *world) { target.onEvent = hanging },
		"forbidden":     func(target *world) { target.failPrefix("", 0, errForbidden) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.withDefaults()
				w.limits.Events = 1000
				target := w.deadLetterInto()
				fail(target)
				w.failPrefix("bad/0", 0, errPoison)
				w.commitRun("bad", 2, 0)
				w.commitTo("", "good", 140_000)
				i := w.start("a")
				pass(w.config.Timeout + 2*time.Second)
				w.expectCount("good", 140_000)
				if stats := i.Stats(); stats.Deferred.Events != 2 || stats.Target.Reason == "" {
					t.Errorf("%+v, and the target shows as %+v", stats.Deferred, stats.Target)
				}
				target.with(func() { target.onConnect, target.onEvent = nil, nil })
				pass(45 * time.Second)
				target.expectSent("bad/0")
				w.expectCount("bad", 1)
			})
		})
	}
}

func TestFailingDeadLetterDoesNotHoldUpTheOthers(t *testing.T) {
	simulate(t, func(w *world) {
		target := w.deadLetterInto()
		w.failPrefix("", 0, errPoison)
		target.failPrefix("a", 0, errDown)
		w.commit("a1")
		w.start("a")
		pass(5 * time.Second)
		w.commit("b1")
		pass(2 * time.Second)
		target.expectSent("b1")
	})
}

func TestTransactionsGoOnWithoutAFailingPartition(t *testing.T) {
	simulate(t, func(w *world) {
		w.withDefaults()
		w.transactions, w.limits.Serial, w.limits.Events = &modelTransactions{}, true, 1000
		// The first letter of an aggregate's id chooses its partition.
		w.failPrefix("a", time.Hour, nil)
		i := w.start("a")
		const seconds = 600
		late := 0
		for second := range seconds {
			w.commitTo("", "a", 10)
			w.commitTo("", "b", 10)
			if pass(time.Second); i.metric(delivered) < float64(10*(second+1)) {
				late++
			}
		}
		// Each try of the partition holds up the transaction until the call times out.
		if late > seconds/5 || i.Stats().Deferred.Events == 0 {
			t.Errorf("the healthy partition was behind for %d of %d seconds, with %+v", late, seconds, i.Stats().Deferred)
		}
		w.repair()
		pass(80 * time.Second)
		w.expectAllInOrder()
	})
}

func TestRetryAfterHoldsOnlyItsDestination(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Buffer = 20_000
		w.failPrefix("busy", 0, relay.Throttled.Wrap(comeBackIn(time.Hour)))
		w.commitTo("busy", "busy", 100)
		w.commitTo("healthy", "good", 500)
		i := w.start("a")
		pass(20 * time.Second)
		w.expectCount("good", 500)
		w.repair()
		w.commitTo("healthy", "later", 500)
		pass(time.Second)
		w.expectCount("later", 500)
		if failing := i.Stats().Failing; failing.Blame != routestats.BlameDestinations || time.Until(failing.Until) < 59*time.Minute {
			t.Errorf("it shows as %+v", failing)
		}
		pass(59 * time.Minute)
		w.expectCount("busy", 0)
		pass(2 * time.Minute)
		w.expectAllInOrder()
	})
}

func TestOutageOfTheWholeSinkLeavesTheBacklogInTheSource(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.deadLetterInto()
		w.config.Buffer, w.config.MaxAttempts = 40_000, 2
		w.commitTo("", "first", 10)
		i := w.start("a")
		pass(time.Second)
		w.failPrefix("", 0, errDown)
		w.commitEach(20_000, func(n int) *relay.Event { return &relay.Event{AggregateID: string(rune('a' + n%6))} })
		pass(time.Hour)
		// The route reads one more buffer at doubling intervals, in case only these aggregates fail.
		if stats := i.Stats(); stats.Parked.Events > 0 || stats.Deferred.Events > 4000 || stats.Failing.Blame != routestats.BlameSink {
			t.Errorf("%d events are parked and %d deferred, and it shows as %+v", stats.Parked.Events, stats.Deferred.Events, stats.Failing)
		}
		w.repair()
		pass(time.Minute)
		w.expectAllInOrder()
		target.expectSent("")
	})
}

func TestReadingWaitsAtTheLimitOfDeferredEvents(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Buffer, w.config.Parked.DeferredBytes, w.config.MaxAttempts = 40_000, 100_000, 1000
		w.failPrefix("hot/0", 0, errDown)
		w.commitRun("hot", 1000, 1000)
		i := w.start("a")
		pass(time.Minute)
		if deferred := i.Stats().Deferred; !deferred.Full || deferred.Bytes > 140_000 {
			t.Errorf("%+v", deferred)
		}
		w.repair()
		pass(time.Minute)
		w.expectAllInOrder()
	})
}

func TestBarrierWaitsForDeferredEvents(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.MaxAttempts = 1000
		w.failPrefix("a", 0, errDown)
		w.commit("a1", "b2")
		i := w.start("a")
		pass(2 * time.Minute)
		w.commitEach(1, func(int) *relay.Event { return &relay.Event{AggregateID: "truncate", Barrier: true} })
		w.commit("b3")
		pass(time.Minute)
		w.expectParked("a1")
		w.expectSent("b2")
		i.expectState(routestats.Running, "")
		w.repair()
		pass(time.Minute)
		w.with(func() {
			if got := strings.Join(w.sent, " "); got != "b2 a1 truncate/2 b3" {
				t.Error(got)
			}
		})
	})
}

func TestDeferredEventsOutliveARestartAndHoldUpADrain(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.MaxAttempts = 1000
		w.failPrefix("a", 0, errDown)
		w.commit("a1", "a2", "b3")
		first := w.start("a")
		pass(2 * time.Minute)
		w.expectParked("a1 a2")

		drained := make(chan error, 1)
		second := w.newInstance("b")
		go func() { drained <- second.Drain(w.t.Context()) }()
		pass(time.Minute)
		first.stop()
		if pass(time.Minute); len(drained) > 0 {
			w.t.Fatalf("the drain ended with %v", <-drained)
		}
		w.repair()
		if err := <-drained; err != nil {
			w.t.Error(err)
		}
		w.expectSent("a1 a2 b3")
	})
}

func TestRetryOfParkedEventsOutlastsABrokenWriter(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.onEvent = failing("a1", errPoison)
		w.commit("a1", "a2")
		w.start("a")
		pass(time.Second)
		w.with(func() {
			w.onEvent = func(context.Context, *relay.Event) error {
				w.repair()
				return relay.Broken.Wrap(errDown)
			}
		})
		w.retry()
		pass(5 * time.Second)
		w.expectSent("a1 a2")
	})
}

func TestLoneFailingEventIsNamedAndCanBeSkipped(t *testing.T) {
	for name, err := range map[string]error{"500": errDown, "403": errForbidden} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.onEvent = failing("a1", err)
				w.commit("a1", "a2")
				i := w.start("a")
				pass(90 * time.Second)
				if problems := i.Problems(); len(problems) == 0 || !strings.Contains(problems[0].Reason, `event "a1"`) {
					t.Errorf("the problems are %+v", problems)
				}
				w.expectParked("a1 a2")
				w.with(func() { delete(w.parked, 1) })
				w.retry()
				pass(10 * time.Second)
				w.expectSent("a2")
				if problems := i.Problems(); len(problems) > 0 {
					t.Errorf("the problems are %+v", problems)
				}
			})
		})
	}
}

func TestDestinationOfOneAggregateIsNamedAndDeferred(t *testing.T) {
	simulate(t, func(w *world) {
		w.failPrefix("slow", 0, errDown)
		w.onePartition = true
		w.commitEach(20, func(int) *relay.Event { return &relay.Event{AggregateID: "slow", Type: "/slow"} })
		i := w.start("a")
		for second := range 120 {
			w.commitTo("/fast", fmt.Sprint("good", second, "-"), 5)
			pass(time.Second)
			if failing := i.Stats().Failing; second > 70 && (fmt.Sprint(failing.Destinations) != "[/slow]" || failing.Events < 20) {
				t.Errorf("it shows as %+v", failing)
			}
		}
		if deferred := i.Stats().Deferred.Events; deferred != 20 {
			t.Errorf("%d events are deferred", deferred)
		}
	})
}

func TestBreakerClosesOnceAllEventsHaveExpired(t *testing.T) {
	simulate(t, func(w *world) {
		w.expireInto(5 * time.Second)
		w.failPrefix("", 0, errDown)
		w.commitTo("", "e", 100)
		i := w.start("a")
		pass(time.Minute)
		if stats := i.Stats(); stats.Counts.Expired != 100 || stats.Counts.BreakerTransitions["open"] == 0 || stats.Breaker != resilience.Closed {
			t.Errorf("%d have expired, and the breaker is %s after %v", stats.Counts.Expired, stats.Breaker, stats.Counts.BreakerTransitions)
		}
	})
}
