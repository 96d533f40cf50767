package route_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

var errPoison = relay.Rejected.Wrap(errors.New("poison"))

// onEachSink runs a test on a sink that takes batches across aggregates, and on a serial one.
func onEachSink(t *testing.T, test func(*world)) {
	for _, serial := range []bool{false, true} {
		t.Run(fmt.Sprint("serial=", serial), func(t *testing.T) {
			simulate(t, func(w *world) {
				w.limits.Events, w.limits.Serial = 10, serial
				test(w)
			})
		})
	}
}

func (w *world) parkedIDs() (ids []string) {
	list := func(after uint64) ([]relay.ParkedEvent, error) {
		return w.config.Store.ListParked(w.t.Context(), after)
	}
	testkit.Check(w.t, route.EachParked(list, func(_ relay.ParkedEvent, summary state.Summary) { ids = append(ids, summary.ID) }))
	return ids
}

func (w *world) expectParked(want string) {
	w.t.Helper()
	if got := strings.Join(w.parkedIDs(), " "); got != want {
		w.t.Fatalf("parked [%.200s], want [%s]", got, want)
	}
}

func (w *world) retry() {
	testkit.Check(w.t, admin.RequestRetry(w.t.Context(), w.config.Store))
	pass(5 * time.Second)
}

// audit fails unless every event has been sent, in order.
func (w *world) audit() history.Report {
	w.t.Helper()
	report := w.history(nil)
	testkit.Check(w.t, report.Err())
	return report
}

// history judges all events but the excused.
func (w *world) history(excused map[string]bool) (report history.Report) {
	w.with(func() {
		var committed []history.Event
		var delivered []history.Delivery
		places := map[string]int{}
		for i, event := range w.events {
			if places[event.ID] = i; !excused[event.ID] {
				committed = append(committed, history.Event{ID: event.ID, Aggregate: event.AggregateID, Version: int64(i)})
			}
		}
		for _, id := range w.sent {
			if !excused[id] {
				delivered = append(delivered, history.Delivery{ID: id, Aggregate: id[:1], Sequence: fmt.Sprintf("%08d", places[id])})
			}
		}
		report = history.Check(committed, delivered)
	})
	return report
}

func TestRejectedEventParksOnlyItsAggregate(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.onEvent = failing("a2", errPoison)
		w.commit("a1", "a2", "c1", "a3", "c2")
		first := w.start("a")
		pass(time.Second)
		first.stop()
		second := w.start("b")
		w.commit("a4", "c3")
		pass(5 * time.Second)
		w.retry()
		w.expectSent("a1 c1 c2 c3")
		w.expectParked("a2 a3 a4")
		if second.expectState(routestats.Running, ""); second.metric("relay_parked_events") != 3 || second.metric("relay_oldest_pending_age_seconds") != 0 {
			w.t.Error("the metrics are wrong")
		}
		w.with(func() { w.onEvent = failing("a3", errPoison) })
		w.retry()
		w.expectParked("a3 a4")

		// The slow timer needs no operator.
		w.with(func() { w.onEvent = nil })
		pass(15 * time.Minute)
		if w.expectParked(""); w.audit().Repeated > 0 || second.metric("relay_parked_events") != 0 || second.metric("relay_parked_bytes") != 0 {
			w.t.Error("something was repeated or is left")
		}
	})
}

func TestSkipReleasesTheEventsBehind(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.commit("a1", "a2")
		w.events[0].Fault, w.events[0].Payload = &relay.Fault{Err: errDown}, []byte("raw")
		w.start("a")
		w.retry()
		w.expectParked("a1 a2")
		testkit.Check(w.t, w.config.Store.SkipParked(w.t.Context(), 1))
		w.retry()
		w.expectSent("a2")
		w.expectParked("")
	})
}

// skippedUnheard loses the reply to the first write that parks, and meanwhile skips its first event.
type skippedUnheard struct {
	relay.Store
	done bool
}

func (s *skippedUnheard) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	notes, err := s.Store.Renew(ctx, lease, write)
	if err != nil || s.done || len(write.Park) == 0 {
		return notes, err
	}
	s.done = true
	return nil, errors.Join(errDown, s.SkipParked(ctx, write.Park[0].Ordinal), admin.RequestRetry(ctx, s.Store))
}

func TestRepeatedWriteDoesNotUndoASkip(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Store = &skippedUnheard{Store: w.config.Store}
		w.commit("a1", "a2")
		w.events[0].Fault, w.events[0].Payload = &relay.Fault{Err: errDown}, []byte("raw")
		w.start("a")
		pass(5 * time.Second)
		w.expectSent("a2")
		w.expectParked("")
	})
}

func TestBusyAggregateGetsClearOfItsParkedEvents(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.onEvent = failing("a0", errPoison)
		w.onCall = func(context.Context, []*relay.Event) error { time.Sleep(3 * time.Millisecond); return nil }
		i := w.start("a")
		for n := range 4000 {
			w.commit(fmt.Sprint("a", n))
			if pass(5 * time.Millisecond); n == 700 {
				w.with(func() { w.onEvent, w.notes[state.Retry] = nil, "now" })
			}
		}
		if w.expectParked(""); i.metric("relay_parked_events") != 0 {
			w.t.Error("it is still parked")
		}
		pass(time.Second)
		w.audit()
	})
}

func TestWhatCannotBeParkedHalts(t *testing.T) {
	for reason, arrange := range map[string]func(*world){
		"raise parked.max_events": func(w *world) { w.config.Parked.Events = 1 },
		"and parked.max_bytes":    func(w *world) { w.config.Parked.Bytes = 200 },
		"has to wait for its":     func(w *world) { w.events[1].Barrier, w.events[1].AggregateID = true, "x" },
		"no copy":                 func(w *world) { w.events[1].SetFault(errDown) },
	} {
		simulate(t, func(w *world) {
			w.onEvent = failing("a1", errPoison)
			w.commit("a1", "a2", "a3")
			arrange(w)
			i := w.start("a")
			for range 100 {
				pass(time.Second)
				i.expectState(routestats.Halted, reason)
			}
			w.expectParked("a1")
			w.with(func() {
				w.onEvent, w.events[1] = nil, &relay.Event{ID: "a2", AggregateID: "a", Mark: relay.Mark{Minor: 1}, Barrier: w.events[1].Barrier}
			})
			pass(time.Minute)
			i.expectState(routestats.Running, "")
			w.audit()
		})
	}
}

func TestEventThatKeepsFailingAloneIsRejected(t *testing.T) {
	for name, arrange := range map[string]func(*world){
		"its entry": func(w *world) { w.onEvent = failing("a0", errDown) },
		"any call that it is in": func(w *world) {
			w.onCall = func(_ context.Context, events []*relay.Event) error {
				if slices.ContainsFunc(events, func(event *relay.Event) bool { return event.ID == "a0" }) {
					return errDown
				}
				return nil
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.limits.Events, w.config.MaxAttempts = 10, 5
				arrange(w)
				w.commitMany(10)
				i := w.start("a")
				for n := range 1200 {
					w.commit(fmt.Sprint("z", n))
					pass(100 * time.Millisecond)
				}
				if w.expectParked("a0"); i.metric("relay_events_delivered_total") != 1209 || i.metric("relay_breaker_transitions_total", "open") > 0 {
					t.Errorf("%.0f delivered", i.metric("relay_events_delivered_total"))
				}
			})
		})
	}
}

func TestOutageNeverParks(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.config.MaxAttempts = 2
		w.commitMany(100)
		i := w.start("a")
		pass(time.Second)
		w.with(func() { w.onEvent = func(context.Context, *relay.Event) error { return errDown } })
		w.commit("a101", "b101")
		for range 30 {
			if pass(time.Minute); i.Stats().Parked.Events > 0 {
				w.t.Fatal("something was parked")
			}
		}
		w.with(func() { w.onEvent = nil })
		pass(30 * time.Second)
		w.audit()
	})
}

func TestDeadLetters(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := newWorld(w.t, "target")
		var reason string
		target.onEvent = func(context.Context, *relay.Event) error { return errDown }
		w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Name: "rejects", Sink: modelSink{target}, Tuning: target.config.Tuning}
		w.onEvent = func(_ context.Context, event *relay.Event) error {
			if event.ID[1] == '1' {
				return errPoison
			}
			return nil
		}
		w.commit("a1", "a2", "b1", "c2")
		first := w.start("a")
		pass(time.Minute)
		if first.stop(); w.stored.Position != "0" {
			w.t.Fatal("the checkpoint passed an event that is nowhere")
		}

		// What the target rejects too is parked.
		target.onEvent = func(ctx context.Context, event *relay.Event) error {
			reason = fmt.Sprint(event.Headers)
			return failing("b1", errPoison)(ctx, event)
		}
		second := w.start("b")
		pass(time.Second)
		w.expectSent("a2 c2")
		target.expectSent("a1")
		if w.expectParked("b1"); reason != "[{dead_letter_reason poison} {dead_letter_route p/s}]" || second.metric("relay_dead_letters_total") != 1 {
			w.t.Errorf("headers %s", reason)
		}
	})
}

func TestDeadLettersKeepToTheTargetsRate(t *testing.T) {
	onEachSink(t, func(w *world) {
		target := newWorld(w.t, "target")
		tuning := target.config.Tuning
		tuning.Rate = 10
		w.config.OnReject = route.DeadLetter
		w.config.DeadLetter = &route.Target{Name: "rejects", Sink: modelSink{target}, Tuning: tuning}
		w.onEvent = func(context.Context, *relay.Event) error { return errPoison }
		for n := range 100 {
			w.commit(fmt.Sprint("a", n))
		}
		i := w.start("a")
		pass(5 * time.Second)
		if sent := i.metric("relay_dead_letters_total"); sent < 40 || sent > 60 {
			w.t.Errorf("%v dead letters in 5 s, at 10 a second", sent)
		}
		pass(6 * time.Second)
		if sent := i.metric("relay_dead_letters_total"); sent != 100 {
			w.t.Errorf("only %v of 100 dead letters were sent", sent)
		}
	})
}

func TestRouteGoesOnAfterReleasingAllThatItMayPark(t *testing.T) {
	simulate(t, func(w *world) {
		w.limits.Events, w.limits.Serial, w.config.Buffer, w.onEvent = 1000, true, 32<<20, failing("a0", errPoison)
		w.config.Parked.Events = 100_000
		for n := range 100_010 {
			w.commit(fmt.Sprint("a", n))
		}
		i := w.start("a")
		pass(5 * time.Second)
		i.expectState(routestats.Halted, "no room")
		w.with(func() { w.onEvent = nil })
		pass(10 * time.Second)
		i.expectState(routestats.Running, "")
		w.audit()
	})
}

func TestEventThatHasStalledItsRouteIsRejected(t *testing.T) {
	for name, restart := range map[string]bool{"at once": false, "after a restart": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.limits.Events, w.config.Buffer, w.onEvent = 500, 32<<20, failing("e0", errDown)
				w.commitApart(130_000)
				i := w.start("a")
				if pass(time.Second); restart {
					i.stop()
					w.start("b")
				}
				pass(15 * time.Second)
				w.expectParked("e0")
				w.with(func() {
					if len(w.sent) != 129_999 {
						t.Errorf("%d sent", len(w.sent))
					}
				})
			})
		})
	}
}

func TestFailingEventDoesNotKeepTheOnlySlot(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.InFlight, w.onEvent = 1, failing("a1", errDown)
		w.commit("a1", "b1")
		w.start("a")
		pass(2 * time.Second)
		w.expectSent("b1")
	})
}

func TestOutageMakesNoDeadLettersOfParkedEvents(t *testing.T) {
	simulate(t, func(w *world) {
		w.onEvent = failing("a1", errPoison)
		w.commit("a1", "a2", "a3")
		first := w.start("a")
		pass(time.Second)
		testkit.Check(w.t, w.config.Store.SkipParked(w.t.Context(), 2))
		if w.retry(); first.metric("relay_parked_events") != 2 {
			t.Error("a skipped event is still counted")
		}
		first.stop()
		target := newWorld(w.t, "target")
		w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Sink: modelSink{target}, Tuning: target.config.Tuning}
		w.onEvent = func(context.Context, *relay.Event) error { return errDown }
		w.start("b")
		pass(time.Minute)
		target.expectSent("")
		w.expectParked("a1 a3")
	})
}

// repairable is a source whose stubs can be read again, once whole is set.
type repairable struct {
	modelSource
	whole   *relay.Event
	reloads int
	// gate, if set, holds each reload until it is closed.
	gate chan struct{}
}

func (s *repairable) Features() relay.SourceFeatures { return relay.SourceFeatures{Fetch: s.fetch} }

func (s *repairable) fetch(_ context.Context, stub *relay.Event) (event *relay.Event, _ error) {
	if s.gate != nil {
		<-s.gate
	}
	s.with(func() {
		if event = stub; s.whole != nil {
			event, s.reloads = new(*s.whole), s.reloads+1
			event.ID, event.AggregateID = stub.ID, stub.AggregateID
		}
	})
	return event, nil
}

func (w *world) commitStubs(count int) *repairable {
	source := &repairable{modelSource: modelSource{w}}
	w.config.Source = source
	w.commitMany(count)
	for _, event := range w.events {
		event.Fault = &relay.Fault{Err: errDown, Ref: event.ID}
	}
	return source
}

func TestStubsAreReadAgainWithinTheBuffer(t *testing.T) {
	simulate(t, func(w *world) {
		source, answer := w.commitStubs(20), make(chan struct{})
		w.onEvent = func(context.Context, *relay.Event) error {
			<-answer
			return nil
		}
		w.start("a")
		pass(time.Second)
		w.with(func() { source.whole = &relay.Event{Payload: make([]byte, w.config.Buffer/2)} })
		if w.retry(); source.reloads != 1 {
			t.Errorf("%d events of half the buffer are in memory", source.reloads)
		}
		close(answer)
		pass(time.Second)
		w.expectParked("")
	})
}

func TestRepairedEventThatIsRejectedStaysAStub(t *testing.T) {
	simulate(t, func(w *world) {
		source := w.commitStubs(1)
		w.onEvent = failing("a0", errPoison)
		w.start("a")
		pass(time.Second)
		w.with(func() { source.whole = &relay.Event{Payload: []byte("large")} })
		w.retry()
		if parked := w.parked[1]; parked.Ref != "a0" || !strings.Contains(string(parked.Summary), "poison") || strings.Contains(string(parked.Body), "large") {
			t.Errorf("parked with the ref %q: %s %s", parked.Ref, parked.Summary, parked.Body)
		}
	})
}

func TestStubThatIsDeletedByHandIsDroppedAtTheNextRetry(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Parked.RetryEvery = 10 * time.Second
		w.commitStubs(2)
		w.start("a")
		pass(time.Second)
		w.with(func() { delete(w.parked, 1) })
		pass(3 * w.config.Parked.RetryEvery)
		w.with(func() {
			if len(w.committedStubs) != 1 || w.committedStubs[0].Ordinal != 2 {
				t.Errorf("the reader is told to keep %+v", w.committedStubs)
			}
		})
	})
}

func TestSlowReloadHoldsBackOnlyItsAggregate(t *testing.T) {
	simulate(t, func(w *world) {
		source := w.commitStubs(1)
		source.whole, source.gate = &relay.Event{}, make(chan struct{})
		open := sync.OnceFunc(func() { close(source.gate) })
		defer open()
		w.start("a")
		pass(time.Second)
		w.retry()
		for n := 1; n <= 4; n++ {
			w.commit(fmt.Sprint("a", n))
			w.with(func() { w.events[n].Payload = make([]byte, w.config.Buffer/8) })
			pass(time.Second)
		}
		w.commit("b5")
		pass(time.Second)
		w.expectSent("b5")
		open()
		pass(time.Second)
		w.expectParked("")
		w.audit()
	})
}
