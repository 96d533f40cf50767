package route_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

var errDown = errors.New("it is down")

func TestHungSinkFillsOnlyItsLimits(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Buffer, w.onEvent = 40_000, hanging
		w.commitMany(5000)
		i := w.start("a")
		pass(time.Minute)
		w.with(func() {
			if buffered := i.metric("relay_buffer_bytes"); w.mostOpen != 4 || w.read > 125 || buffered < 30_000 || buffered > 40_000 {
				t.Errorf("%d calls at once, %d events read, %.0f bytes buffered", w.mostOpen, w.read, buffered)
			}
			if w.calls < 8 || i.metric("relay_oldest_pending_age_seconds") != 60 {
				t.Errorf("%d calls timed out; the oldest event is %.0f s old", w.calls, i.metric("relay_oldest_pending_age_seconds"))
			}
			w.onEvent = nil
		})
		pass(time.Minute)
		if delivered, age := i.metric("relay_events_delivered_total"), i.metric("relay_oldest_pending_age_seconds"); delivered != 5000 || age != 0 {
			t.Errorf("%.0f delivered, and the oldest is %.0f s old", delivered, age)
		}
	})
}

func TestOutagesAreRetriedAtACappedPace(t *testing.T) {
	for name, fail := range map[string]func(*world) *int{
		"sink": func(w *world) *int {
			w.onEvent = func(context.Context, *relay.Event) error { return relay.Throttled.Wrap(errDown) }
			return &w.calls
		},
		"connecting": func(w *world) *int { w.onConnect = func() error { return errDown }; return &w.opens },
		"source": func(w *world) *int {
			w.onNext = func() error { return fmt.Errorf("read: %w", io.EOF) }
			return &w.opens
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.commitMany(1000)
				attempts := fail(w)
				i := w.start("a")
				pass(time.Hour)
				w.with(func() {
					if *attempts < 500 || *attempts > 2000 || i.metric("relay_halted") != 0 {
						t.Errorf("%d attempts in an hour; status %+v", *attempts, i.Status())
					}
					w.onEvent, w.onConnect, w.onNext = nil, nil, nil
				})
				pass(31 * time.Second)
				if i.expectState(routestats.Running, ""); i.metric("relay_events_delivered_total") != 1000 || i.Status().Reason != "" {
					t.Errorf("%.0f delivered after the outage; status %+v", i.metric("relay_events_delivered_total"), i.Status())
				}
			})
		})
	}
}

func TestLagShowsWhileTheSinkCannotConnect(t *testing.T) {
	simulate(t, func(w *world) {
		w.onConnect = func() error { return errDown }
		i := w.start("a")
		pass(time.Minute)
		w.commit("a1")
		pass(time.Minute)
		if i.expectState(routestats.Reconnecting, "it is down"); i.metric("relay_oldest_pending_age_seconds") != 60 {
			t.Errorf("age %.0f", i.metric("relay_oldest_pending_age_seconds"))
		}
	})
}

func TestStuckEventHoldsThePositionButRepeatsNothing(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = failing("a1", errDown)
		w.commit("a1", "b1", "a2", "c1")
		first := w.start("a")
		pass(time.Second)
		w.with(func() {
			if w.stored.Position != "0" || len(w.stored.Settled) != 2 {
				t.Errorf("stored %+v", w.stored)
			}
		})
		first.stop()
		w.with(func() { w.onEvent = nil })
		w.start("b")
		pass(time.Second)
		w.expectSent("a1 a2 b1 c1")
	})
}

func TestStopFinishesCallsInFlightAndStartsNoMore(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = func(context.Context, *relay.Event) error { time.Sleep(5 * time.Second); return nil }
		w.commit("a1", "a2")
		i := w.start("a")
		pass(time.Second)
		i.stop()
		if w.expectSent("a1"); len(w.stored.Settled) != 1 || !w.expires.IsZero() {
			t.Errorf("stored %+v; the lease expires at %s", w.stored, w.expires)
		}
	})
}

func TestStopDoesNotWaitForACallThatNeverEnds(t *testing.T) {
	simulate(t, func(w *world) {
		never := make(chan struct{})
		defer close(never)
		w.onEvent = func(context.Context, *relay.Event) error { <-never; return errDown }
		w.commit("a1")
		i := w.start("a")
		pass(time.Second)
		began := time.Now()
		if i.stop(); time.Since(began) > 20*time.Second || w.stored.Position != "0" || len(w.stored.Settled) > 0 {
			t.Errorf("stopped after %s at %+v", time.Since(began), w.stored)
		}
	})
}

func TestRejectedEventHaltsUntilItIsRepaired(t *testing.T) {
	for name, poison := range map[string]func(*world, error){
		"by the sink": func(w *world, err error) {
			if w.onEvent = nil; err != nil {
				w.onEvent = failing("a2", relay.Rejected.Wrap(err))
			}
		},
		"by the source": func(w *world, err error) {
			repaired := *w.events[2]
			repaired.Fault, w.events[2] = &relay.Fault{Err: err}, &repaired
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.config.OnReject = route.Halt
				w.commit("a1", "b1", "a2", "a3")
				poison(w, errors.New("too large"))
				i := w.start("a")
				for range 600 {
					pass(100 * time.Millisecond)
					i.expectState(routestats.Halted, `event "a2" of "" "a" was rejected: too large`)
				}
				w.expectSent("a1 b1")
				w.with(func() {
					if w.opens > 31 || i.metric("relay_oldest_pending_age_seconds") != 60 {
						t.Errorf("%d attempts in a minute; age %.0f", w.opens, i.metric("relay_oldest_pending_age_seconds"))
					}
					poison(w, nil)
				})
				pass(5 * time.Second)
				i.expectState(routestats.Running, "")
				w.expectSent("a1 a2 a3 b1")
			})
		})
	}
}

func TestMisconfigurationHealsWithoutARestart(t *testing.T) {
	simulate(t, func(w *world) {
		w.onConnect = func() error { return relay.Misconfigured.Wrap(errors.New("no such queue")) }
		i := w.start("a")
		pass(time.Minute)
		i.expectState(routestats.Halted, "no such queue")
		w.with(func() { w.onConnect = nil })
		pass(5 * time.Second)
		i.expectState(routestats.Running, "")
	})
}

func panicOnce() func() error {
	var once sync.Once
	return func() error {
		once.Do(func() { panic("a bug") })
		return nil
	}
}

func TestPanicCostsOneSession(t *testing.T) {
	for _, where := range []string{"open", "next", "connect", "publish", "store"} {
		t.Run(where, func(t *testing.T) {
			simulate(t, func(w *world) {
				hook := panicOnce()
				if where == "publish" {
					w.onEvent = func(context.Context, *relay.Event) error { return hook() }
				} else {
					*map[string]*func() error{"open": &w.onOpen, "next": &w.onNext, "connect": &w.onConnect, "store": &w.onRenew}[where] = hook
				}
				w.commit("a1", "a2")
				i := w.start("a")
				pass(time.Second)
				if w.expectSent("a1 a2"); i.metric("relay_restarts_total") != 1 {
					t.Errorf("%.0f restarts", i.metric("relay_restarts_total"))
				}
			})
		})
	}
}

func TestSendingStopsBeforeTheLeaseCanExpire(t *testing.T) {
	simulate(t, func(w *world) {
		w.start("a")
		pass(time.Second)
		thaw := make(chan struct{})
		var expires time.Time
		w.with(func() { w.onRenew, expires = func() error { <-thaw; return nil }, w.expires })
		pass(time.Until(expires) - 100*time.Millisecond)
		w.commit("a1")
		pass(time.Second)
		w.expectSent("")

		// Nobody took over, so the same term goes on.
		close(thaw)
		pass(time.Second)
		w.expectSent("a1")
	})
}

func TestStandbyTakesOverFromADeposedLeader(t *testing.T) {
	simulate(t, func(w *world) {
		a := w.start("a")
		pass(time.Second)
		b := w.start("b")
		w.commit("a1")
		pass(time.Minute)
		b.expectState(routestats.Standby, "held by a")

		w.with(func() { w.lease.Holder = "b" })
		pass(2 * time.Second)
		w.commit("a2")
		pass(time.Second)
		a.expectState(routestats.Standby, "held by b")
		if w.expectSent("a1 a2"); a.metric("relay_leader") != 0 || b.metric("relay_leader") != 1 {
			t.Error("relay_leader is wrong")
		}
	})
}

func TestIdleRouteWritesOnlyToRenew(t *testing.T) {
	simulate(t, func(w *world) {
		i := w.start("a")
		pass(time.Minute)
		if i.stop(); w.saves > 85 {
			t.Errorf("%d writes in an idle minute", w.saves)
		}
	})
}

func TestLatestIsResolvedOnceEvenIfTheSinkIsDown(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Start, w.onConnect = relay.Latest, func() error { return errDown }
		w.commit("a1")
		w.start("a")
		pass(time.Second)
		w.commit("a2")
		w.with(func() { w.onConnect = nil })
		pass(time.Minute)
		w.expectSent("a2")
	})
}

func TestDrain(t *testing.T) {
	t.Run("waits for a dead holder's lease", func(t *testing.T) {
		simulate(t, func(w *world) {
			w.lease.Holder, w.expires = "dead", time.Now().Add(3*time.Second)
			w.commit("a1", "a2")
			if err := w.newInstance("a").Drain(w.t.Context()); err != nil || w.stored.Position != "2" {
				t.Errorf("%v at %+v", err, w.stored)
			}
		})
	})
	t.Run("waits for a live holder to get there", func(t *testing.T) {
		simulate(t, func(w *world) {
			w.onEvent = func(context.Context, *relay.Event) error { time.Sleep(5 * time.Second); return nil }
			w.start("leader")
			pass(time.Second)
			w.commit("a1", "a2")
			if err := w.newInstance("a").Drain(w.t.Context()); err != nil {
				t.Error(err)
			}
			w.expectSent("a1 a2")
		})
	})
	t.Run("is not done without a checkpoint", func(t *testing.T) {
		simulate(t, func(w *world) {
			w.stored.Position, w.onRenew = "0", func() error { return errDown }
			w.commit("a1")
			ctx, cancel := context.WithTimeout(w.t.Context(), time.Minute)
			defer cancel()
			if err := w.newInstance("a").Drain(ctx); !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		})
	})
	t.Run("does not take a broken connection for the end", func(t *testing.T) {
		simulate(t, func(w *world) {
			w.onNext = func() error {
				w.with(func() { w.onNext = nil })
				return fmt.Errorf("read: %w", io.EOF)
			}
			w.commit("a1")
			if err := w.newInstance("a").Drain(w.t.Context()); err != nil {
				t.Error(err)
			}
			w.expectSent("a1")
		})
	})
}

func TestResetChangesTheScopeAndOnlyAGapRaisesTheGeneration(t *testing.T) {
	simulate(t, func(w *world) {
		w.commit("a1")
		i := w.start("a")
		reset := func() (scopeChanged bool, generation uint32) {
			pass(5 * time.Second)
			before, _ := w.config.Store.Load(w.t.Context())
			plan, err := route.CheckForGap(w.t.Context(), w.config)
			if err != nil || admin.ResetCheckpoint(w.t.Context(), w.config, plan, relay.Earliest) != nil {
				t.Fatal(err)
			}
			after, _ := w.config.Store.Load(w.t.Context())
			return before.Scope != after.Scope, after.Generation
		}
		if changed, generation := reset(); !changed || generation != 1 {
			t.Errorf("scope changed: %v, generation %d", changed, generation)
		}
		pass(5 * time.Second)
		w.expectSent("a1 a1")

		w.with(func() { w.onOpen, w.lease.Epoch = func() error { return relay.ErrGap }, 99 })
		if changed, generation := reset(); !changed || generation <= 1 {
			t.Errorf("past a gap: scope changed: %v, generation %d", changed, generation)
		}
		i.expectState(routestats.Halted, "relay checkpoint reset p/s")
	})
}

func TestOnlyAResetClearsAStickyGap(t *testing.T) {
	for gap, sent := range map[error]string{relay.Gapf("it fell back"): "a1", relay.StickyGapf("it fell back"): ""} {
		simulate(t, func(w *world) {
			w.onOpen = func() error { return gap }
			w.commit("a1")
			first := w.start("a")
			pass(time.Second)
			first.stop()
			w.with(func() { w.onOpen = nil })
			second := w.start("b")
			pass(time.Minute)
			if w.expectSent(sent); sent != "" {
				return
			}
			second.expectState(routestats.Halted, "gap: it fell back. To accept it")
			plan, err := route.CheckForGap(w.t.Context(), w.config)
			if err != nil || plan.Gap == nil || admin.ResetCheckpoint(w.t.Context(), w.config, plan, relay.Earliest) != nil {
				t.Fatal(err, plan.Gap)
			}
			pass(5 * time.Second)
			w.expectSent("a1")
		})
	}
}

func TestCostlyHaltIsRetriedRarely(t *testing.T) {
	simulate(t, func(w *world) {
		w.onOpen = func() error { time.Sleep(2 * time.Second); return relay.Misconfigured.Wrap(errDown) }
		i := w.start("a")
		pass(10 * time.Minute)
		if i.stop(); w.opens > 16 {
			t.Errorf("%d attempts", w.opens)
		}
	})
}

func TestStopIsPromptEvenIfTheStoreHangs(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Timeout, w.onEvent = time.Hour, hanging
		w.commit("a1")
		i := w.start("a")
		pass(time.Second)
		w.with(func() { w.storeHangs = true })
		began := time.Now()
		if i.stop(); time.Since(began) > 25*time.Second {
			t.Errorf("stopped after %s", time.Since(began))
		}
	})
}
