package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

const withTarget = "targets: {dead: {type: fake, topic: dead}}, sinks: {s: {type: fake, topic: s, on_reject: dead_letter, dead_letter: dead}}"

// drain runs the route until it has passed all events, or for a minute.
func (f *fixture) drain() error {
	ctx, cancel := context.WithTimeout(f.Context(), time.Minute)
	defer cancel()
	r := testkit.Must(f.client.loadRoute(ctx, "p/s"))(f)
	host := &route.Host{Holder: "new", Pool: resilience.NewPool(8)}
	return route.New(r.config, host, slog.New(slog.DiscardHandler), nil).Drain(ctx)
}

// explain takes how long the sink may be read back.
func (f *fixture) explain(id string, sinkTimeout time.Duration) RouteFate {
	f.Helper()
	return testkit.Must(f.client.Explain(f.Context(), ExplainRequest{ID: id, Limit: 10, SinkTimeout: sinkTimeout}))(f).Events[0].Routes[0]
}

func (f *fixture) expectFate(id string, fate Fate, reason string) {
	f.Helper()
	if got := f.explain(id, 0); got.Fate != fate || !strings.Contains(got.Reason, reason) {
		f.Fatalf("%s: got %+v, want %s with %q", id, got, fate, reason)
	}
}

// store does what a leader would. An id that ends in ! is deferred.
func (f *fixture) store(ids ...string) {
	store := f.source.Store("p/s")
	lease, record, err := store.Acquire(f.Context(), "a leader", time.Second)
	testkit.Check(f, err)
	write := relay.StoreWrite{Checkpoint: &record.Checkpoint}
	for _, id := range ids {
		record.LastParked++
		id, deferred := strings.CutSuffix(id, "!")
		event := state.NewParked(record.LastParked, new(newEvent(id)), "", time.Now())
		if deferred {
			event = state.NewDeferred(record.LastParked, new(newEvent(id)), state.Wait{Reason: "status 503"}, time.Now())
		}
		write.Park = append(write.Park, event)
	}
	testkit.Must(store.Renew(f.Context(), lease, write))(f)
	testkit.Check(f, store.Release(f.Context(), lease))
}

// faultyStore fails the calls for which fault returns an error.
type faultyStore struct {
	relay.Store
	fault func(call string) error
}

func (s faultyStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	if err := s.fault("Renew"); err != nil {
		return nil, err
	}
	return s.Store.Renew(ctx, lease, write)
}

func (s faultyStore) SkipParked(ctx context.Context, ordinal uint64) error {
	if err := s.fault("SkipParked"); err != nil {
		return err
	}
	return s.Store.SkipParked(ctx, ordinal)
}

func (s *fakeSource) Store(key string) relay.Store {
	return faultyStore{s.MemorySource.Store(key), func(call string) error {
		if key+" "+call == s.failing {
			return errors.New("the store is down")
		}
		return nil
	}}
}

func TestNoCheckpointPassesADeadLetterBeforeItsRecord(t *testing.T) {
	simulate(t, withTarget, func(f *fixture) {
		f.sinks["s"].rejects = "a1"
		f.commit("a1", "b1")
		f.source.failing = droplog.Letters.Key("p/s") + " Renew"
		f.expectError(f.drain(), "")
		expectEqual(f, strings.HasPrefix(f.sinks["dead"].ids(), "a1"), true)
		f.expectFate("a1", FatePending, "")

		f.source.failing = ""
		testkit.Check(f, f.drain())
		got := f.explain("a1", time.Second)
		expectEqual(f, fmt.Sprint(got.Fate, " ", got.Target, " ", got.By, " ", got.Reason), "dead_lettered dead new short write")
		f.expectFate("b1", FateDelivered, "")
		// A renewal returns the notes. Only the leader's report may quote a dead letter there.
		notes := f.record().Notes
		delete(notes, state.Report)
		expectEqual(f, strings.Contains(fmt.Sprint(notes), "short write"), false)
	})
}

func TestNothingIsSkippedWithoutARecord(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		f.park("a1")
		f.source.failing = droplog.Skips.Key("p/s") + " Renew"
		_, err := f.client.SkipParked(f.Context(), "p/s", "a1")
		f.expectError(err, "nothing was skipped")
		f.expectFate("a1", FateParked, "too large")
	})
}

func TestASkipThatFailedIsNotShownAsOne(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.sinks["s"].rejects = "a1"
		f.commit("a1")
		testkit.Check(f, f.drain())
		f.source.failing = "p/s SkipParked"
		_, err := f.client.SkipParked(f.Context(), "p/s", "a1")
		f.expectError(err, "the store is down")
		f.expectFate("a1", FateParked, "short write")

		f.sinks["s"].rejects = ""
		testkit.Check(f, f.drain())
		f.expectFate("a1", FateUnknown, "that command did not finish")
		expectEqual(f, f.explain("a1", time.Second).Fate, FateDelivered)
	})
}

func TestExplainDoesNotGuessWhereRecordsMayBeAbsent(t *testing.T) {
	simulate(t, withTarget, func(f *fixture) {
		commit := func(id string) {
			time.Sleep(time.Minute)
			event := newEvent(id)
			event.Time = time.Now()
			f.source.Append(event)
			time.Sleep(time.Minute)
		}
		// These checkpoints are those of a release without records.
		commit("a1")
		f.checkpoint("p/s")
		f.expectFate("a1", FateUnknown, "keeps no records")
		testkit.Check(f, f.drain())
		commit("a2")
		testkit.Check(f, f.drain())
		f.expectFate("a1", FateUnknown, "complete only from")
		f.expectFate("a2", FateDelivered, "")
		audit := testkit.Must(f.client.Verify(f.Context(), "p/s", "", nil))(f)
		expectEqual(f, audit.Missing == 1 && strings.Contains(fmt.Sprint(audit.Caveats), "complete only from"), true)

		commit("a3")
		f.checkpoint("p/s")
		testkit.Check(f, f.drain())
		f.expectFate("a3", FateUnknown, "complete only from")

		commit("a4")
		testkit.Check(f, f.drain())
		f.expectFate("a4", FateDelivered, "")
		log := droplog.NewWriter(f.source.Store(droplog.Skips.Key("p/s")))
		testkit.Must(log.BeginSkip(f.Context(), []droplog.Record{{ID: "z", At: time.Now()}}, true))(f)
		f.expectFate("a4", FateUnknown, "has dropped some")
	})
}

func TestAnEventThatTheSinkLacksIsNotDelivered(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1")
		testkit.Check(f, f.drain())
		f.sinks["s"].events = nil
		expectEqual(f, f.explain("a1", time.Second).Fate, FateUnknown)
	})
}

func TestASettledEventIsNotPending(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		testkit.Check(f, f.drain())
		f.commit("a1", "b1")
		checkpoint := f.record().Checkpoint
		r := testkit.Must(f.client.loadRoute(f.Context(), "p/s"))(f)
		testkit.Check(f, r.readRange(f.Context(), testkit.Must(r.planRange(f.Context(), earliest, latest))(f), func(batch relay.Batch) error {
			checkpoint.Settled = []relay.Mark{batch.Events[0].Mark}
			return nil
		}))
		testkit.Check(f, r.setCheckpoint(f.Context(), "p/s", checkpoint))
		f.expectFate("a1", FatePending, "")
		f.expectFate("b1", FateDelivered, "")
	})
}

func TestDeferredEventsAreKeptApartFromParkedOnes(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1", "a2", "b1", "b2")
		f.checkpoint("p/s")
		// An aggregate's first event decides for all.
		f.store("a1!", "b1", "a2", "b2!")
		list := testkit.Must(f.client.ListParked(f.Context()))(f)
		expectEqual(f, fmt.Sprint(len(list.Entries), list.Entries[1].ID, list.Deferred), "2b22")
		f.expectFate("a1", FateDeferred, "status 503")
		f.expectFate("a2", FateDeferred, "waits for an earlier")
		f.expectFate("b2", FateParked, "")
		shown, _, err := f.client.ShowParked(f.Context(), "a2")
		expectEqual(f, err == nil && shown.Deferred, true)
		audit := testkit.Must(f.client.Verify(f.Context(), "p/s", "", nil))(f)
		expectEqual(f, [3]int64{audit.Missing, audit.Parked, audit.Deferred}, [3]int64{0, 2, 2})
		drops := f.client.PlanTeardown(f.Context(), "p/s").Drops
		expectEqual(f, [2]int{drops.Parked, drops.Deferred}, [2]int{2, 2})

		_, err = f.client.SkipParked(f.Context(), "p/s", "a1")
		f.expectError(err, "add --deferred")
		skip := func(selection ParkedSelection) int {
			return testkit.Must(testkit.Must(f.client.SelectParked(f.Context(), "p/s", selection))(f).Apply(f.Context(), ""))(f)
		}
		expectEqual(f, skip(ParkedSelection{}), 2)
		f.expectFate("a1", FateDeferred, "")
		expectEqual(f, skip(ParkedSelection{Deferred: true}), 2)
		f.expectFate("a1", FateSkipped, "status 503")
	})
}

func TestAPendingEventHasTheRoutesProblemsAsItsReason(t *testing.T) {
	for _, hasCheckpoint := range []bool{false, true} {
		simulate(t, oneSink, func(f *fixture) {
			if hasCheckpoint {
				f.checkpoint("p/s")
			}
			f.commit("a1")
			f.leadAndReport(`"problems":[{"kind":"breaker_open","severity":"critical","reason":"status 500"},` +
				`{"kind":"target_failing","severity":"critical","subject":"dlq"},{"kind":"wal_retained","severity":"warning"}]`)
			f.expectFate("a1", FatePending, "the sink is failing: status 500")
			f.expectFate("a1", FatePending, "the dead-letter target dlq is failing")
			expectEqual(f, strings.Contains(f.explain("a1", 0).Reason, "WAL"), false)
		})
	}
}

func TestAPendingEventHasTheCauseOfAHaltAsItsReason(t *testing.T) {
	simulate(t, "sinks: {s: {type: fake, topic: s, on_reject: halt}}", func(f *fixture) {
		f.sinks["s"].rejects = "a1"
		f.commit("a1")
		f.expectError(f.drain(), "short write")
		f.expectFate("a1", FatePending, "short write")
	})
}

func TestAWaitNamesTheDeadLetterTargetOnce(t *testing.T) {
	expectEqual(t, waitText(&state.Wait{Target: true, Reason: "dead-letter target dlq: 401"}), "it waits for the dead-letter target dlq: 401")
}

func TestARetryAfterWaitIsReportedUntilItEnds(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		until := moment(time.Now().Add(time.Minute))
		f.leadAndReport(`"problems":[{"kind":"throttled","severity":"critical","cause":"retry_after","until":"` + until + `"}]`)
		expectEqual(f, f.client.WaitsForRetryAfter(f.Context(), "p/s"), true)
		time.Sleep(time.Minute)
		expectEqual(f, f.client.WaitsForRetryAfter(f.Context(), "p/s"), false)
	})
}
