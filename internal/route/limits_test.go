package route_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/testkit"
)

const delivered = "relay_events_delivered_total"

// commitApart adds events that each have an aggregate to themselves.
func (w *world) commitApart(count int) {
	w.with(func() {
		for range count {
			id := fmt.Sprint("e", len(w.events))
			w.events = append(w.events, &relay.Event{ID: id, AggregateID: id, Time: time.Now(), Mark: relay.Mark{Minor: uint64(len(w.events))}})
		}
		w.wakeReaders()
	})
}

func taking(delay time.Duration) func(context.Context, []*relay.Event) error {
	return func(context.Context, []*relay.Event) error { time.Sleep(delay); return nil }
}

// rise is how much a metric goes up in each second of a period.
func (i *instance) rise(period time.Duration, name string, label ...string) float64 {
	before := i.metric(name, label...)
	pass(period)
	return (i.metric(name, label...) - before) / period.Seconds()
}

func TestRateLimit(t *testing.T) {
	for _, rate := range []int{3, 500} {
		onEachSink(t, func(w *world) {
			w.config.Rate = rate
			w.commitMany(30 * rate)
			i := w.start("a")
			pass(time.Second)
			if got := i.rise(20*time.Second, delivered); got > 1.02*float64(rate) || got < 0.95*float64(rate) || i.metric("relay_limit_hits_total", "rate") == 0 {
				w.t.Errorf("%.1f events a second, want %d", got, rate)
			}
		})
	}
}

func TestObservedLimitsHoldNothingBack(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Observe, w.config.Rate, w.onCall = true, 1, taking(time.Second)
		w.commitApart(100)
		i := w.startOn(newHost("a", 10))
		pass(1500 * time.Millisecond)
		got := fmt.Sprint(i.metric(delivered), i.metric("relay_limit_hits_total", "in_flight"), i.metric("relay_limit_hits_total", "global"), i.metric("relay_limit_hits_total", "rate"))
		if got != "100 96 90 99" {
			t.Errorf("delivered, and would have been held by each limit: %s", got)
		}
	})
}

func TestTuningAppliesInPlace(t *testing.T) {
	simulate(t, func(w *world) {
		w.onCall = taking(time.Second)
		w.commitApart(1000)
		i := w.start("a")
		pass(time.Second)
		tuning := w.config.Tuning
		tuning.InFlight = 20
		i.Tune(tuning)
		pass(2 * time.Second)
		if w.with(func() {}); i.metric("relay_in_flight") != 20 || w.opens != 1 {
			t.Errorf("%.0f calls, %d sessions", i.metric("relay_in_flight"), w.opens)
		}
	})
}

func TestHangingRouteCannotTakeAnothersReserve(t *testing.T) {
	simulate(t, func(hung *world) {
		host, healthy := newHost("a", 10), newWorld(hung.t, "p/healthy")
		hung.config.InFlight, hung.config.Timeout, hung.onEvent = 100, time.Hour, hanging
		healthy.config.InFlight, healthy.config.Reserved, healthy.onCall = 100, 3, taking(time.Second)
		waiting, working := hung.startOn(host), healthy.startOn(host)
		hung.commitApart(100)
		pass(time.Second)
		healthy.commitApart(1000)
		if rate := working.rise(100*time.Second, delivered); waiting.metric("relay_in_flight") != 7 || rate < 2.9 || rate > 3 || host.Pool.Usage().Waiting != 2 {
			t.Errorf("%.0f calls hang, and %.1f a second succeed", waiting.metric("relay_in_flight"), rate)
		}
	})
}

// Each sink throttles above 200 calls a second, in a way of its own.
func TestThrottledSinkIsMetAtItsRate(t *testing.T) {
	const limit = 200
	bucket := func(burst float64) func(*world) bool {
		tokens, last := burst, time.Now()
		return func(*world) bool {
			tokens, last = min(burst, tokens+limit*time.Since(last).Seconds()), time.Now()
			if tokens < 1 {
				return false
			}
			tokens--
			return true
		}
	}
	for name, newGate := range map[string]func() func(*world) bool{
		"a second's burst": func() func(*world) bool { return bucket(limit) },
		"a small burst":    func() func(*world) bool { return bucket(5) },
		"by the clock's seconds": func() func(*world) bool {
			counts := map[int64]int{}
			return func(*world) bool {
				second := time.Now().Add(370 * time.Millisecond).Unix()
				counts[second]++
				return counts[second] <= limit
			}
		},
	} {
		for _, latency := range []time.Duration{time.Millisecond, 40 * time.Millisecond} {
			t.Run(fmt.Sprint(name, "/", latency), func(t *testing.T) {
				simulate(t, func(w *world) {
					admits := newGate()
					w.config.InFlight, w.onCall = 16, func(context.Context, []*relay.Event) (err error) {
						w.with(func() {
							if !admits(w) {
								err = relay.Throttled.Wrap(errDown)
							}
						})
						time.Sleep(latency)
						return err
					}
					w.commitApart(40 * limit)
					i := w.start("a")
					pass(5 * time.Second)
					rate := i.rise(25*time.Second, delivered)
					throttled := i.metric("relay_calls_total", "throttled")
					if share := throttled / (throttled + i.metric(delivered)); rate < 0.85*limit || share > 0.08 || i.metric("relay_breaker_transitions_total", "open") > 0 {
						t.Errorf("%.0f calls a second, and %.1f%% throttled since the start", rate, 100*share)
					}
					w.with(func() { w.onCall = nil })
					if pass(30 * time.Second); i.metric("relay_pace_calls_per_second") != 0 {
						t.Error("the pace outlasted the throttling")
					}
				})
			})
		}
	}
}

func TestRandomFailuresDoNotBringARouteToACrawl(t *testing.T) {
	for _, outcome := range []relay.Outcome{relay.Retry, relay.Throttled} {
		simulate(t, func(w *world) {
			random := rand.New(rand.NewPCG(1, 1))
			w.config.InFlight, w.limits.Events, w.onCall = 16, 10, taking(2*time.Millisecond)
			w.onEvent = func(context.Context, *relay.Event) (err error) {
				w.with(func() {
					if random.IntN(4) == 0 {
						err = outcome.Wrap(errDown)
					}
				})
				return err
			}
			w.config.Backoff.Max = time.Second
			w.commitMany(5000)
			w.start("a")
			pass(time.Minute)
			w.audit()
		})
	}
}

func TestDeadSinkGetsAtMostTwoCallsASecondAndRecovers(t *testing.T) {
	for name, fault := range map[string]func(context.Context, *relay.Event) error{
		"failing": func(context.Context, *relay.Event) error { return errDown },
		"hanging": hanging,
	} {
		t.Run(name, func(t *testing.T) {
			onEachSink(t, func(w *world) {
				w.config.InFlight, w.onEvent = 16, fault
				w.commitMany(1000)
				i := w.start("a")
				pass(2 * time.Minute)
				if calls := i.rise(10*time.Minute, "relay_calls_total", "retry"); calls > 0.6 || calls == 0 || i.metric("relay_breaker_open") != 1 {
					w.t.Errorf("%.2f calls a second", calls)
				}
				w.with(func() { w.onEvent = nil })
				pass(15 * time.Second)
				if w.audit(); i.metric("relay_breaker_open") != 0 || i.metric("relay_breaker_transitions_total", "closed") != 1 {
					w.t.Error("the breaker did not close once")
				}
			})
		})
	}
}

func TestStuckLaneHoldsBackOnlyItsAggregates(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Serial, w.config.Timeout, w.config.Backoff.Max = true, time.Second, time.Second
		w.onEvent = func(ctx context.Context, event *relay.Event) error {
			if event.AggregateID == "a" {
				return hanging(ctx, event)
			}
			return nil
		}
		w.commit("a1", "b1")
		i := w.start("a")
		pass(5 * time.Minute)
		w.commit("b2")
		pass(20 * time.Millisecond)
		if w.expectSent("b1 b2"); i.metric("relay_breaker_transitions_total", "open") > 0 {
			t.Error("the breaker opened")
		}
	})
}

func TestPauseHoldsOnEveryInstanceUntilResumed(t *testing.T) {
	simulate(t, func(w *world) {
		first := w.start("a")
		pass(time.Second)
		second := w.start("b")
		testkit.Check(t, admin.RequestPause(w.t.Context(), w.config.Store))
		w.commit("a1")
		pass(time.Minute)
		if first.metric("relay_breaker_open") != 1 || second.metric("relay_breaker_open") != 1 ||
			first.metric("relay_oldest_pending_age_seconds")+second.metric("relay_oldest_pending_age_seconds") != 60 {
			t.Error("the metrics are wrong")
		}
		if err := w.newInstance("c").Drain(w.t.Context()); err == nil || !strings.Contains(err.Error(), "relay resume p/s") {
			t.Error(err)
		}
		first.stop()
		second.stop()
		third := w.start("d")
		pass(time.Minute)
		third.expectState(routestats.Paused, "")
		w.expectSent("")
		testkit.Check(t, admin.RequestResume(w.t.Context(), w.config.Store))
		pass(100 * time.Millisecond)
		if w.expectSent("a1"); third.metric("relay_breaker_open") != 0 {
			t.Error("the breaker is open")
		}
	})
}

func TestResumeClosesABreakerThatOpenedByItself(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Breaker.OpenFor, w.onCall = time.Hour, func(context.Context, []*relay.Event) error { return errors.New("503") }
		w.commitMany(100)
		w.start("a")
		pass(time.Minute)
		w.with(func() { w.onCall = nil })
		pass(time.Minute)
		w.expectSent("")
		testkit.Check(t, admin.RequestResume(w.t.Context(), w.config.Store))
		pass(time.Second)
		w.audit()
	})
}

func TestRoutesSpreadOverInstancesAndStayPut(t *testing.T) {
	simulate(t, func(base *world) {
		var worlds []*world
		for n := range 7 {
			worlds = append(worlds, newWorld(base.t, fmt.Sprint("p/", n)))
		}
		for _, holder := range []string{"a", "b", "c"} {
			host := newHost(holder, 256)
			for n, w := range worlds {
				w.startOn(host)
				w.commit(fmt.Sprint(holder, n))
			}
			pass(15 * time.Second)
		}
		census := func() (led map[string]int, sessions int) {
			led = map[string]int{}
			for _, w := range worlds {
				w.with(func() { led[w.lease.Holder], sessions = led[w.lease.Holder]+1, sessions+w.opens })
				if w.audit().Repeated > 0 {
					t.Error("a handover repeated an event")
				}
			}
			return led, sessions
		}
		led, before := census()
		pass(20 * time.Minute)
		if _, after := census(); min(led["a"], led["b"], led["c"]) != 2 || after != before {
			t.Errorf("led %v; %d handovers since", led, after-before)
		}
	})
}

func TestTakeoverTimes(t *testing.T) {
	simulate(t, func(w *world) {
		w.lease.Holder, w.expires = "dead", time.Now().Add(w.config.LeaseTTL)
		w.commit("a1")
		first := w.start("a")
		pass(3500 * time.Millisecond)
		w.expectSent("a1")
		w.start("b")
		pass(time.Second)
		first.stop()
		w.commit("a2")
		pass(300 * time.Millisecond)
		w.expectSent("a1 a2")
	})
}

func TestHotAggregatesShow(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Events, w.config.MaxAttempts, w.onEvent = 10, 1000, failing("s0", errDown)
		for n := range 500 {
			w.commit(fmt.Sprint("s", n), fmt.Sprint("h", n))
			w.commitApart(3)
		}
		i := w.start("a")
		pass(10 * time.Second)
		hot := i.Status().Hot
		if hot.Calls[0].AggregateID != "h" || hot.Retries[0].AggregateID != "s" || hot.Buffer[0].AggregateID != "s" || i.metric("relay_hot_aggregate_share", "buffer") != 1 {
			t.Errorf("%+v", hot)
		}
	})
}

func TestStuckTopicLeavesSlotsForAnother(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Serial, w.config.InFlight = true, 16
		w.onEvent = func(ctx context.Context, event *relay.Event) error {
			if event.Type == "stuck" {
				return hanging(ctx, event)
			}
			return nil
		}
		commit := func(topic string, count int) {
			w.commitApart(count)
			for _, event := range w.events[len(w.events)-count:] {
				event.Type = topic
			}
		}
		commit("healthy", 1)
		commit("stuck", 48)
		i := w.start("a")
		for n := range 10 {
			pass(17 * time.Second)
			commit("healthy", 1)
			if pass(20 * time.Millisecond); i.metric(delivered) != float64(n+2) {
				t.Fatalf("healthy event %d is waiting", n+2)
			}
		}
	})
}

func TestAbandonedProbeDoesNotHoldTheBreaker(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Timeout, w.onCall = time.Hour, func(context.Context, []*relay.Event) error { return errDown }
		w.commitMany(200)
		i := w.start("a")
		if pass(time.Minute); i.metric("relay_breaker_open") != 1 {
			t.Fatal("the breaker has not opened")
		}
		w.with(func() { w.onCall, w.onEvent = nil, hanging })
		pass(time.Minute)
		w.with(func() { w.onEvent = nil; w.lease.Epoch++ })
		if pass(2 * time.Minute); i.metric("relay_breaker_open") != 0 {
			t.Fatal("the breaker waits for a probe of the term before")
		}
		w.audit()
	})
}

func TestBreakerPacesConnecting(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Backoff.Max, w.onConnect = 200*time.Millisecond, func() error { return errDown }
		i := w.start("a")
		pass(5 * time.Second)
		if tries := i.rise(time.Minute, "relay_restarts_total"); tries > 0.6 || i.metric("relay_breaker_open") != 1 {
			t.Errorf("%.1f tries a second", tries)
		}
		w.with(func() { w.onConnect = nil })
		if pass(3 * time.Second); i.metric("relay_breaker_open") != 0 {
			t.Error("the breaker stayed open")
		}
	})
}
