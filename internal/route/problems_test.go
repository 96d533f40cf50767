package route_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

const lagMetric = "relay_oldest_pending_age_seconds"

// pair is a route's leader and a standby, which must list the same problems.
type pair struct{ leader, standby *instance }

func (w *world) startPair() pair {
	leader := w.start("leader")
	pass(time.Second)
	return pair{leader, w.start("standby")}
}

// expectProblem looks for the texts in the problem's line and its advice, and returns both.
func (i *instance) expectProblem(kind string, texts ...string) string {
	i.t.Helper()
	for _, p := range i.Problems() {
		if p.Kind != kind {
			continue
		}
		shown := health.Line("p/s", p) + "\n" + health.Adviser{}.Describe("p/s", p).Advice
		for _, text := range texts {
			if !strings.Contains(shown, text) {
				i.t.Errorf("no %q in %q", text, shown)
			}
		}
		return shown
	}
	i.t.Fatalf("no %s among %+v", kind, i.Problems())
	return ""
}

func (p pair) expectProblem(kind string, texts ...string) string {
	p.leader.t.Helper()
	return p.leader.expectProblem(kind, texts...) + p.standby.expectProblem(kind, texts...)
}

func (p pair) expectHealthy() {
	p.leader.t.Helper()
	if problems := append(p.leader.Problems(), p.standby.Problems()...); len(problems) > 0 {
		p.leader.t.Fatalf("problems: %+v", problems)
	}
}

func (w *world) addTarget() *world {
	target := newWorld(w.t, "target")
	w.config.DeadLetter = &route.Target{Name: "rejects", Sink: modelSink{target}, Tuning: target.config.Tuning}
	return target
}

func everyEvent(err error) func(context.Context, *relay.Event) error {
	return func(context.Context, *relay.Event) error { return err }
}

// block makes a hook wait, until the function that it returns is called or the test ends.
func (w *world) block(hook *func() error) (release func()) {
	ctx, release := context.WithCancel(w.t.Context())
	w.with(func() {
		*hook = func() error {
			<-ctx.Done()
			return w.t.Context().Err()
		}
	})
	return release
}

func TestDeadLettersAreAProblemWithTheirCountAndReason(t *testing.T) {
	simulate(t, func(w *world) {
		w.addTarget()
		w.config.OnReject, w.onEvent = route.DeadLetter, everyEvent(errPoison)
		both := w.startPair()
		w.commitMany(30)
		pass(8 * time.Second)
		both.expectProblem(health.DeadLetters, "30 rejected events went to the dead-letter target rejects", "poison")
		w.commit("z1")
		pass(100 * time.Millisecond)
		both.leader.stop()
		pass(5 * time.Second)
		both.standby.expectProblem(health.DeadLetters, "31 rejected events")
		pass(5 * time.Minute)
		pair{both.standby, both.standby}.expectHealthy()
	})
}

func TestExpiryIsAProblemThatSaysWhereTheEventsWent(t *testing.T) {
	simulate(t, func(w *world) {
		w.addTarget()
		w.config.TTL, w.onEvent = 8*time.Second, everyEvent(errDown)
		both := w.startPair()
		w.commitMany(100)
		pass(7 * time.Second)
		if shown := both.expectProblem(health.BreakerOpen, "expire"); strings.Contains(shown, "Nothing is lost") {
			t.Error(shown)
		}
		pass(time.Minute)
		both.expectProblem(health.Expired, "100 events expired and went to the dead-letter target rejects")
	})
}

func TestExpiredEventsWithNoTargetAreListedAsLate(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.TTL = time.Second
		w.commit("a1", "b1")
		pass(time.Minute)
		both := w.startPair()
		pass(2 * time.Second)
		both.expectProblem(health.Late, "2 events expired and still went to the sink")
	})
}

func TestASourceThatDoesNotAnswerIsAProblemAndTheLagIsUnknown(t *testing.T) {
	simulate(t, func(w *world) {
		both := w.startPair()
		pass(time.Minute)
		both.expectHealthy()
		release := w.block(&w.onNext)
		w.commitMany(50)
		pass(7 * time.Second)
		both.expectProblem(health.SourceSilent)
		for _, each := range []*instance{both.leader, both.standby} {
			if lag, listed := each.metric(lagMetric), each.metric("relay_problem", health.SourceSilent); !math.IsNaN(lag) || listed != 1 {
				t.Errorf("the lag is %v, and relay_problem is %v", lag, listed)
			}
		}
		release()
		pass(2 * time.Second)
		both.expectHealthy()
		if lag := both.leader.metric(lagMetric) + both.standby.metric(lagMetric); lag != 0 {
			t.Errorf("the lag is %v", lag)
		}
	})
}

func TestACallThatHangsIsAProblemBeforeItFails(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Timeout, w.onEvent = time.Hour, hanging
		both := w.startPair()
		w.commit("a1")
		pass(12 * time.Second)
		both.expectProblem(health.Stalled, "nothing is being delivered", "no call has failed")
	})
}

func TestASlowSinkWithABacklogIsNotStalled(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = func(context.Context, *relay.Event) error {
			time.Sleep(4 * time.Second)
			return nil
		}
		both := w.startPair()
		w.commitMany(100)
		for range 50 {
			pass(time.Second)
			both.expectHealthy()
		}
	})
}

func TestARouteThatIsStuckStartingIsAProblem(t *testing.T) {
	simulate(t, func(w *world) {
		release := w.block(&w.onOpen)
		both := w.startPair()
		pass(6 * time.Second)
		both.expectProblem(health.Starting)
		release()
		pass(2 * time.Second)
		both.expectHealthy()

		testkit.Check(t, admin.RequestPause(w.t.Context(), w.config.Store))
		pass(2 * time.Second)
		both.expectProblem(health.Paused)
		release = w.block(&w.onOpen)
		testkit.Check(t, admin.RequestResume(w.t.Context(), w.config.Store))
		pass(7 * time.Second)
		both.expectProblem(health.Starting)

		both.standby.stop()
		release()
		both.leader.stop()
		both.leader.expectProblem(health.Stopped)
	})
}

func TestAStoreThatCannotBeWrittenIsAProblem(t *testing.T) {
	for _, hangs := range []bool{true, false} {
		simulate(t, func(w *world) {
			w.config.Backoff.Max = time.Millisecond // The leader then takes its own lease again before that expires.
			w.config.LeaseTTL = 2 * time.Second
			both := w.startPair()
			w.with(func() { w.storeHangs, w.onRenew = hangs, func() error { return errDown } })
			// An instance that has just taken over does deliver, until its own renewals fail.
			listedAt := map[*instance]time.Time{both.leader: time.Now(), both.standby: time.Now()}
			for range 600 {
				pass(100 * time.Millisecond)
				for each, last := range listedAt {
					if len(each.Problems()) > 0 {
						listedAt[each] = time.Now()
					} else if time.Since(last) > 8*time.Second {
						t.Fatalf("no problem for %s with the status %+v", time.Since(last), each.Status())
					}
				}
			}
			w.with(func() { w.storeHangs, w.onRenew = false, nil })
			pass(20 * time.Second)
			both.expectHealthy()
		})
	}
}

func TestTheLogHasAProblemOnceAndNoSingleFailure(t *testing.T) {
	simulate(t, func(w *world) {
		var log bytes.Buffer
		w.log = slog.NewTextHandler(&log, nil)
		i := w.start("a")
		// One call fails, and its retry takes long enough for the log to see the problem.
		w.with(func() {
			w.onEvent = func(context.Context, *relay.Event) error {
				w.with(func() {
					w.onEvent = func(context.Context, *relay.Event) error {
						time.Sleep(1500 * time.Millisecond)
						return nil
					}
				})
				return errDown
			}
		})
		w.commit("a1")
		pass(time.Minute)
		release := w.block(&w.onNext)
		pass(time.Minute)
		release()
		pass(time.Minute)
		i.stop()
		for text, want := range map[string]int{
			"msg=problem ": 1, "level=WARN msg=problem route=p/s kind=source_silent": 1, `msg="problem cleared" route=p/s kind=source_silent`: 1,
		} {
			if got := strings.Count(log.String(), text); got != want {
				t.Errorf("%d of %q in %s", got, text, &log)
			}
		}
	})
}

func TestLagGrowsForAnEventWithNoTimeOrOneInTheFuture(t *testing.T) {
	for _, offset := range []time.Duration{0, time.Hour} {
		simulate(t, func(w *world) {
			w.onEvent = hanging
			w.commit("a1")
			if w.events[0].Time = time.Now().Add(offset); offset == 0 {
				w.events[0].Time = time.Time{}
			}
			i := w.start("a")
			pass(30 * time.Second)
			// A new session reads the event again.
			w.with(func() { w.lease.Epoch++ })
			pass(40 * time.Second)
			if lag := i.metric(lagMetric); lag < 69 || lag > 70 || w.opens < 2 {
				t.Errorf("an offset of %s gives a lag of %v, after %d sessions", offset, lag, w.opens)
			}
		})
	}
}

func TestTheReportIsSmallAndSeldomWritten(t *testing.T) {
	simulate(t, func(w *world) {
		w.addTarget()
		w.config.OnReject = route.DeadLetter
		w.onEvent = everyEvent(relay.Rejected.Wrap(errors.New(strings.Repeat("long ", 1000))))
		w.start("a")
		versions := map[string]bool{}
		for range 600 {
			w.commit("a1")
			pass(100 * time.Millisecond)
			w.with(func() { versions[w.notes[state.Report]] = true })
		}
		for note := range versions {
			if len(note) > 700 {
				t.Fatalf("a report of %d bytes: %s", len(note), note)
			}
		}
		if len(versions) < 10 || len(versions) > 15 {
			t.Errorf("%d reports in a minute", len(versions))
		}
	})
}

func TestAReportOfTheFirstReleaseShowsItsProblem(t *testing.T) {
	const note = `{"holder":"old","state":"running","reason":"503","breaker":"open"}`
	simulate(t, func(w *world) {
		w.lease, w.expires, w.notes[state.Report] = relay.Lease{Holder: "old"}, time.Now().Add(time.Hour), note
		standby := w.start("new")
		pass(time.Second)
		standby.expectProblem(health.BreakerOpen, "503")
	})
}

func TestAFailingTargetIsAProblemWithItsError(t *testing.T) {
	simulate(t, func(w *world) {
		target := w.addTarget()
		w.config.OnReject, w.onEvent, target.onEvent = route.DeadLetter, failing("a1", errPoison), everyEvent(errDown)
		both := w.startPair()
		w.commit("a1", "a2", "b1")
		pass(5 * time.Second)
		for range 120 {
			both.expectProblem(health.TargetFailing, "the dead-letter target rejects is failing", errDown.Error())
			if problems := both.leader.Problems(); health.Has(problems, health.Lagging, health.Stalled) {
				t.Fatalf("%+v", problems)
			}
			pass(time.Second)
		}
		target.with(func() { target.onEvent = nil })
		pass(time.Minute)
		if problems := both.standby.Problems(); len(problems) != 1 || problems[0].Kind != health.DeadLetters {
			t.Errorf("%+v", problems)
		}
	})
}

func TestASinkThatThrottlesEveryCallIsACriticalProblem(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = everyEvent(relay.Throttled.Wrap(errors.New("429")))
		both := w.startPair()
		w.commitMany(100)
		pass(7 * time.Second)
		for range 300 {
			both.expectProblem(health.Throttled, "nothing is being delivered", "429", "relay resume p/s")
			pass(time.Second)
		}
	})
}

func TestRetryAfterIsAProblemThatSaysUntilWhenAndHowToEndIt(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = everyEvent(comeBackIn(10 * time.Minute))
		both := w.startPair()
		until := time.Now().Add(10 * time.Minute).UTC().Format(time.RFC3339)
		w.commitMany(100)
		pass(2 * time.Second)
		for range 100 {
			both.expectProblem(health.Throttled, "nothing is being delivered until "+until, "to end the wait, run `relay resume p/s`")
			pass(time.Second)
		}
		w.with(func() { w.onEvent = nil })
		testkit.Check(t, admin.RequestResume(w.t.Context(), w.config.Store))
		pass(time.Minute)
		both.expectHealthy()
	})
}

func TestDeferredEventsAreAProblemAndCountInTheLag(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Buffer = 20_000
		w.onEvent = func(_ context.Context, event *relay.Event) error {
			if event.AggregateID == "a" {
				return errDown
			}
			return nil
		}
		both := w.startPair()
		began := time.Now()
		for n := range 240 {
			w.commit(fmt.Sprint("a", n), fmt.Sprint("b", n))
			pass(250 * time.Millisecond)
			if lag, want := both.leader.metric(lagMetric), time.Since(began).Seconds(); lag < want-0.1 || lag > want+0.1 {
				t.Fatalf("the lag is %v after %v seconds", lag, want)
			}
		}
		both.expectProblem(health.Deferred, "events deferred", errDown.Error())
		if events, bytes := both.leader.metric("relay_deferred_events"), both.leader.metric("relay_deferred_bytes"); events < 100 || bytes < events {
			t.Errorf("%v events of %v bytes are deferred", events, bytes)
		}
		w.with(func() { w.onEvent = nil })
		pass(2 * time.Minute)
		if both.expectHealthy(); both.leader.metric(lagMetric) != 0 {
			t.Errorf("the lag is %v", both.leader.metric(lagMetric))
		}
	})
}

func TestARouteThatKeepsAbandoningTransactionsIsAlwaysAProblem(t *testing.T) {
	simulate(t, func(w *world) {
		w.transactions = &modelTransactions{}
		// Each session has its events accepted, and is fenced before it commits them.
		w.onEvent = func(context.Context, *relay.Event) error {
			w.with(func() { w.transactions.owner = nil })
			time.Sleep(3 * time.Second)
			return nil
		}
		i := w.start("a")
		w.commit("a1")
		pass(11 * time.Second)
		for range 600 {
			if pass(100 * time.Millisecond); len(i.Problems()) == 0 || i.metric(lagMetric) < 11 {
				t.Fatalf("a lag of %v and the problems %+v", i.metric(lagMetric), i.Problems())
			}
		}
		w.expectSent("")
	})
}

// blockedSource has readers that never get to look for events.
type blockedSource struct{ relay.Source }

type blockedReader struct{ relay.Reader }

func (s blockedSource) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	reader, err := s.Source.Open(ctx, options)
	return blockedReader{reader}, err
}

func (blockedReader) Next(ctx context.Context) (relay.Batch, error) {
	time.Sleep(100 * time.Millisecond)
	return relay.Batch{Position: "0", Blocked: true}, ctx.Err()
}

func TestAReaderThatStaysBlockedIsAProblem(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Source = blockedSource{w.config.Source}
		both := w.startPair()
		pass(6 * time.Second)
		both.expectProblem(health.SourceSilent)
	})
}

func TestADrainThatTimesOutGivesTheLeadersProblem(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.MaxAttempts = 1000
		w.failPrefix("a", 0, errDown)
		w.start("leader")
		w.commit("a1", "b1")
		pass(time.Minute)
		ctx, cancel := context.WithTimeout(w.t.Context(), 6*time.Second)
		defer cancel()
		err := w.newInstance("drain").Drain(ctx)
		if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), errDown.Error()) {
			t.Error(err)
		}
	})
}
