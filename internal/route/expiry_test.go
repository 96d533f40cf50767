package route_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

func (w *world) expireInto(ttl time.Duration) *world {
	target := newWorld(w.t, "target")
	target.limits = w.limits
	w.config.TTL, w.config.DeadLetter = ttl, &route.Target{Name: "expired", Sink: modelSink{target}, Tuning: target.config.Tuning}
	return target
}

func in(duration time.Duration) string { return time.Now().Add(duration).Format(time.RFC3339Nano) }

func (i *instance) expectMetrics(want map[string]float64) {
	i.t.Helper()
	for name, value := range want {
		if got := i.metric(name); got != value {
			i.t.Errorf("%s is %v, want %v", name, got, value)
		}
	}
}

func TestExpiryTakesTheEarlierOfTTLAndHeader(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.expireInto(time.Hour)
		var reasons []string
		target.onEvent = func(_ context.Context, event *relay.Event) error {
			target.with(func() { reasons = append(reasons, event.ID+" "+event.Headers[0].Value) })
			return nil
		}
		w.commit("a1", "r1", "t1")
		w.events[1].Replay, w.events[2].Barrier = "again", true
		w.commitWith("expires_at", in(24*time.Hour), "b1")
		pass(2 * time.Hour)
		w.commit("a2")
		w.commitWith("expires_at", in(-time.Second), "a3")
		w.commitWith("expires_at", in(time.Minute), "a4")
		w.commitWith("expires_at", "tomorrow", "c1")
		i := w.start("a")
		pass(time.Second)
		w.expectSent("a2 a4 c1 r1 t1")
		target.expectSent("a1 a3 b1")
		i.expectMetrics(map[string]float64{"relay_events_expired_total": 3, "relay_events_late_total": 0})
		if i.metric("relay_sink_warnings_total", "expires_at") != 1 {
			w.t.Error("the unreadable header was not counted")
		}
		if i.stop(); w.stored.Position != "8" || !slices.Contains(reasons, "a1 expired at 2000-01-01T01:00:00Z") {
			w.t.Errorf("at %s, with the reasons %q", w.stored.Position, reasons)
		}
	})
}

func TestExpiredEventWithNoTargetIsDeliveredAndCounted(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.commitWith("expires_at", in(-time.Second), "a1")
		w.commit("a2")
		i := w.start("a")
		pass(time.Second)
		w.audit()
		i.expectMetrics(map[string]float64{"relay_events_expired_total": 0, "relay_events_late_total": 1})
	})
}

func TestExpiryOfEventsThatWaitOutAnOutage(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.expireInto(time.Minute)
		w.onCall = func(context.Context, []*relay.Event) error { return errDown }
		w.commit("a1")
		w.start("a")
		pass(time.Second)
		w.commit("a2")
		pass(2 * time.Minute)
		w.commit("a3")
		w.with(func() { w.onCall = nil })
		pass(40 * time.Second)
		w.expectSent("a3")
		target.expectSent("a1 a2")
	})
}

func TestExpiryReleasesAParkedAggregateAndLeavesRejectionsParked(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.expireInto(0)
		w.onEvent = failing("a1", errPoison)
		w.commitWith("expires_at", in(time.Minute), "a1")
		w.commit("a2")
		w.start("a")
		pass(time.Second)
		w.expectParked("a1 a2")
		pass(time.Minute)
		w.retry()
		w.expectParked("")
		w.expectSent("a2")
		target.expectSent("a1")
	})
}

func TestExpiredEventOutlivesAMisconfiguredTarget(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.expireInto(time.Minute)
		target.onEvent = failing("a1", relay.Misconfigured.Wrap(errors.New("no such topic")))
		w.commit("a1", "a2")
		pass(time.Hour)
		i := w.start("a")
		pass(time.Second)
		if failing := i.Stats().Target; failing.Name != "expired" || failing.Reason != "no such topic" {
			w.t.Errorf("the target shows as %+v", failing)
		}
		target.with(func() { target.onEvent = nil })
		pass(10 * time.Second)
		target.expectSent("a1 a2")
		i.expectState(routestats.Running, "")
	})
}

func TestExpiredBacklogGoesInBatches(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := w.expireInto(time.Minute)
		w.commitMany(5000)
		pass(time.Hour)
		i := w.start("a")
		pass(time.Second)
		i.expectMetrics(map[string]float64{"relay_events_expired_total": 5000})
		if i.stop(); target.calls > 1000 || w.calls > 0 {
			w.t.Errorf("%d calls to the target and %d to the sink", target.calls, w.calls)
		}
	})
}

func TestExpiryUnderRandomFaultsLosesNothing(t *testing.T) {
	for seed := range uint64(16) {
		simulate(t, func(w *world) {
			w.limits.Events, w.limits.Serial, w.config.Parked.RetryEvery = 5, seed%2 == 0, time.Second
			target, random, faulty := w.expireInto(0), rand.New(rand.NewPCG(seed, 0)), true
			target.limits.Serial = seed%4 < 2
			draw := func(n int) (drawn int) {
				w.with(func() { drawn = random.IntN(n) })
				return drawn
			}
			w.onEvent = func(context.Context, *relay.Event) (err error) {
				w.with(func() {
					if faults := []error{errDown, errDown, errPoison, relay.Broken.Wrap(errDown)}; faulty && random.IntN(6) == 0 {
						err = faults[random.IntN(len(faults))]
					}
				})
				return err
			}
			target.onEvent = w.onEvent
			i, lasting := w.start("a"), map[string]bool{}
			for n := range 200 {
				id, life := fmt.Sprintf("%c%03d", 'a'+draw(4), n), []time.Duration{-time.Second, 300 * time.Millisecond, time.Hour}[draw(3)]
				lasting[id] = life == time.Hour
				w.commitWith("expires_at", in(life), id)
				if pass(time.Duration(draw(30)) * time.Millisecond); draw(50) == 0 {
					i.stop()
					i = w.start("a")
				}
			}
			w.with(func() { faulty = false })
			pass(2 * time.Minute)
			i.stop()
			for id, lasts := range lasting {
				if sent, diverted := slices.Contains(w.sent, id), slices.Contains(target.sent, id); !sent && !diverted || lasts && diverted {
					w.t.Fatalf("seed %d: %s: sent %t, diverted %t", seed, id, sent, diverted)
				}
			}
			latest, seen := map[byte]string{}, map[string]bool{}
			for _, id := range w.sent {
				if !seen[id] && strings.Compare(id, latest[id[0]]) < 0 {
					w.t.Fatalf("seed %d: %s came after %s", seed, id, latest[id[0]])
				}
				seen[id], latest[id[0]] = true, max(id, latest[id[0]])
			}
		})
	}
}

func TestRejectionBehindAnExpiringParkedEventHoldsItsAggregate(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Serial = true
		target := w.expireInto(0)
		target.onEvent, w.onEvent = hanging, failing("a1", errPoison)
		w.commitWith("expires_at", in(time.Minute), "a1")
		w.start("a")
		pass(2 * time.Minute)
		w.with(func() { w.onEvent = failing("a2", errPoison) })
		w.retry()
		w.commit("a2", "a3")
		pass(time.Second)
		w.expectParked("a1")
		target.with(func() { target.onEvent = nil })
		pass(2 * time.Minute)
		w.expectSent("")
		w.expectParked("a2 a3")
	})
}

// That is how a column in extra_headers arrives.
func TestExpiryReadsATimeAsPostgresPrintsIt(t *testing.T) {
	simulate(t, func(w *world) {
		target := w.expireInto(0)
		w.commitWith("expires_at", "1999-12-31 23:59:59.5+00", "a1")
		w.commitWith("expires_at", "2000-01-01 05:44:00+05:45", "a2")
		w.commitWith("expires_at", "1999-12-31 23:30:00-01", "a3")
		w.start("a")
		pass(time.Second)
		target.expectSent("a1 a2")
		w.expectSent("a3")
	})
}
