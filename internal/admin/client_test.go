package admin

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

const twoSinks = "sinks: {s: {type: fake, topic: s}, u: {type: fake, topic: u}}"

func isUsageError(err error) bool {
	_, is := errors.AsType[UsageError](err)
	return is
}

// park stores events as a leader would, and ends its term.
func (f *fixture) park(ids ...string) {
	store := f.source.Store("p/s")
	lease, record, err := store.Acquire(f.Context(), "a leader", time.Second)
	testkit.Check(f, err)
	write := relay.StoreWrite{Checkpoint: &record.Checkpoint}
	for _, id := range ids {
		record.LastParked++
		write.Park = append(write.Park, state.NewParked(record.LastParked, new(newEvent(id)), "too large", time.Now()))
	}
	testkit.Must(store.Renew(f.Context(), lease, write))(f)
	testkit.Check(f, store.Release(f.Context(), lease))
}

func TestAnUnknownRouteIsAUsageError(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		ctx := f.Context()
		_, statusErr := f.client.Status(ctx, time.Second, "p/x")
		_, skipErr := f.client.SkipParked(ctx, "", "a1")
		_, renameErr := f.client.PlanRename(ctx, "p/x", "p/y")
		teardown := f.client.PlanTeardown(ctx, "p/x")
		for i, err := range []error{
			statusErr, skipErr, renameErr, teardown.CheckKnown(), teardown.Apply(ctx), f.client.Pause(ctx, "p/s@replay-00000000"),
		} {
			if !isUsageError(err) {
				f.Errorf("call %d: %v", i, err)
			}
		}
	})
}

func TestInitCreatesNothingIfASourceFailsItsCheck(t *testing.T) {
	simulate(t, twoSinks, func(f *fixture) {
		f.source.checkErr = errors.New("no table; create it")
		f.sinks["s"].connectErr = errors.New("no broker; start it")
		f.sinks["u"].connectErr = f.sinks["s"].connectErr
		_, err := f.client.Init(f.Context())
		expectEqual(f, fmt.Sprint(err), "p: no table; create it\np/s, p/u: no broker; start it\nnothing was created")
		expectEqual(f, len(f.source.slots), 0)
	})
}

func TestInitGoesOnPastASinkThatIsDownButNotPastOneThatIsMisconfigured(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.sinks["s"].connectErr = relay.Misconfigured.Wrap(errors.New("wrong password"))
		created, err := f.client.Init(f.Context())
		f.expectError(err, "nothing was created in the database")
		expectEqual(f, len(created), 0)

		f.sinks["s"].connectErr = io.EOF
		created, err = f.client.Init(f.Context())
		f.expectError(err, "the database is ready, but not every sink is:\np/s: EOF")
		expectEqual(f, len(created), 1)
		expectEqual(f, created[0], CreatedObject{Object: relay.Object{Kind: "slot", Name: "p/s"}, Pipeline: "p"})

		f.sinks["s"].connectErr = nil
		expectEqual(f, len(testkit.Must(f.client.Init(f.Context()))(f)), 0)
	})
}

func TestDoctorWarnsOfTooManyReaders(t *testing.T) {
	simulate(t, twoSinks, func(f *fixture) {
		f.source.capacity = relay.Capacity{Resource: "the stream", Routes: 1, Advice: "it serves one; use fewer"}
		result := testkit.Must(f.client.Doctor(f.Context(), time.Second))(f)
		expectEqual(f, result.Findings[1].Message, "2 sinks read the stream, but it serves one")
		expectEqual(f, [2]int{result.Warnings, result.Failures}, [2]int{1, 0})
	})
}

func TestStatusShowsTheLagAndAPauseWithNoInstanceRunning(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		status := func() Status { return testkit.Must(f.client.Status(f.Context(), time.Second))(f)[0] }
		f.commit("a1")
		f.checkpoint("p/s")
		f.park("a1")
		time.Sleep(time.Hour)
		f.commit("b1")
		time.Sleep(time.Minute)
		expectEqual(f, *status().LagSeconds, 60)
		expectEqual(f, status().Parked, 1)
		testkit.Check(f, f.client.Pause(f.Context(), "p/s"))
		expectEqual(f, status().State, routestats.Paused)
		testkit.Check(f, f.client.Resume(f.Context(), "p/s"))
		expectEqual(f, status().State, routestats.Stopped)
	})
}

func TestSkipDropsOneEventAndAsksForARetry(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		f.park("a1", "a2")
		expectEqual(f, testkit.Must(f.client.SkipParked(f.Context(), "p/s", "a1"))(f).AggregateID, "a")
		expectEqual(f, f.record().Notes[state.Retry] != "", true)
		_, _, err := f.client.ShowParked(f.Context(), "a1")
		f.expectError(err, `no event "a1" is parked`)
		_, event, err := f.client.ShowParked(f.Context(), "a2")
		testkit.Check(f, err)
		expectEqual(f, string(event.Payload), "{}")

		f.configure("sinks: {s: {type: fake, topic: s, filter: {event_type: Other}}}")
		list := testkit.Must(f.client.ListParked(f.Context()))(f)
		expectEqual(f, [2]int{len(list.Entries), list.Filtered}, [2]int{0, 1})
	})
}

func TestSelectionOfParkedEvents(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		f.park("a1", "b1", "a2", "c1")
		selected := func(selection ParkedSelection) (ids string) {
			for _, each := range testkit.Must(f.client.SelectParked(f.Context(), "p/s", selection))(f).Entries {
				ids += each.ID + " "
			}
			return ids
		}
		expectEqual(f, selected(ParkedSelection{}), "a1 b1 a2 c1 ")
		expectEqual(f, selected(ParkedSelection{IDs: []string{"c1", "a1", "c1"}}), "a1 c1 ")
		expectEqual(f, selected(ParkedSelection{Selection: Selection{AggregateIDs: []string{"a", "c"}}}), "a1 a2 c1 ")
		expectEqual(f, selected(ParkedSelection{IDs: []string{"a2", "b1"}, Selection: Selection{AggregateIDs: []string{"a"}}}), "a2 ")
		_, err := f.client.SelectParked(f.Context(), "p/s", ParkedSelection{IDs: []string{"a1", "z9"}})
		f.expectError(err, `no event "z9" is parked`)
		_, err = f.client.SelectParked(f.Context(), "p/s", ParkedSelection{Selection: Selection{AggregateIDs: []string{strings.Repeat("a", 2000)}}})
		f.expectError(err, "more than 900 bytes")
	})
}

func TestPauseFailsIfTheLeaderDoesNotAnswer(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		_, _, err := f.source.Store("p/s").Acquire(f.Context(), "a frozen leader", time.Minute)
		testkit.Check(f, err)
		f.expectError(f.client.Pause(f.Context(), "p/s"), "has not confirmed it and may still be sending: a frozen leader did not answer")
		expectEqual(f, isPaused(f.record()), true)

		time.Sleep(time.Minute) // The leader may not send once its lease has expired.
		testkit.Check(f, f.client.Pause(f.Context(), "p/s"))
	})
}

func TestTailBeginsAtItsPointAndKeepsTheSelection(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1")
		f.checkpoint("p/s")
		f.commit("b1", "a2")
		request := TailRequest{Names: []string{"p"}, From: "checkpoint", Only: Selection{AggregateIDs: []string{"a"}}}
		err := f.client.Tail(f.Context(), request, func(events []*relay.Event) error {
			if len(events) == 0 {
				return nil
			}
			return errors.New("first: " + events[0].ID)
		})
		f.expectError(err, "first: a2")
	})
}

func TestResetCountsItsEffectAndIsLogged(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1")
		f.checkpoint("p/s")
		saved := f.record().Position
		testkit.Must(f.client.SaveCheckpoint(f.Context(), "p/s", "before", time.Hour))(f)
		f.commit("a2", "a3")
		f.checkpoint("p/s")
		f.commit("a4")
		for point, want := range map[string][2]int64{"earliest": {0, 3}, "before": {0, 2}, "latest": {1, 0}} {
			plan := testkit.Must(f.client.PlanReset(f.Context(), "p/s", point))(f)
			expectEqual(f, [2]int64{plan.Skips.Events, plan.Repeats.Events}, want)
			expectEqual(f, plan.Skips.Complete && plan.Repeats.Complete, true)
		}
		_, err := f.client.PlanReset(f.Context(), "p/s", "checkpoint")
		f.expectError(err, "the route is there already")
		expectEqual(f, f.record().Scope, "first")

		for range maxLoggedResets + 1 {
			testkit.Must(testkit.Must(f.client.PlanReset(f.Context(), "p/s", "before"))(f).Apply(f.Context()))(f)
			time.Sleep(time.Second)
		}
		expectEqual(f, f.record().Position, saved)
		resets := testkit.Must(f.client.ListCheckpoints(f.Context()))(f)[0].Resets
		expectEqual(f, len(resets), maxLoggedResets)
		expectEqual(f, resets[0].Finished && resets[0].To == "before", true)
	})
}

func TestSavepointsAreNamedWithCareAndExpire(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		for _, name := range []string{"latest", "2h", "replay-1", ".resets", ""} {
			_, err := f.client.SaveCheckpoint(f.Context(), "p/s", name, time.Hour)
			expectEqual(f, isUsageError(err), true)
		}
		expectEqual(f, testkit.Must(f.client.SaveCheckpoint(f.Context(), "p/s", "short", time.Minute))(f).Holds(), "about 7 rows")
		testkit.Must(f.client.SaveCheckpoint(f.Context(), "p/s", "long", time.Hour))(f)
		time.Sleep(2 * time.Minute)
		remaining := testkit.Must(ExpirePins(f.Context(), f.client.config.Routes()[0], slog.New(slog.DiscardHandler)))(f)
		expectEqual(f, len(remaining), 1)
		expectEqual(f, fmt.Sprint(f.source.slots), "[p/s@long]")
	})
}

func TestTeardownThatFailsKeepsTheParkedEventsAndCanBeFinished(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		testkit.Must(f.client.Init(f.Context()))(f)
		f.checkpoint("p/s")
		f.park("a1")
		testkit.Must(f.client.SaveCheckpoint(f.Context(), "p/s", "before", time.Hour))(f)

		f.source.teardownErr = io.EOF
		f.expectError(f.client.PlanTeardown(f.Context(), "p/s").Apply(f.Context()), "Run the same command again")
		f.source.teardownErr = nil
		plan := f.client.PlanTeardown(f.Context(), "p/s")
		expectEqual(f, fmt.Sprint(plan.Drops), "{true 1 0 [before] [] 0 [slot p/s slot p/s@before] 0}")
		testkit.Check(f, plan.Apply(f.Context()))
		expectEqual(f, f.client.PlanTeardown(f.Context(), "p/s").Drops.IsEmpty(), true)
	})
}

func TestRenameReplacesWhatTheNewNameHas(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		testkit.Must(f.client.Init(f.Context()))(f)
		f.checkpoint("p/s")
		f.park("a1")
		f.configure("sinks: {u: {type: fake, topic: u}}")
		f.checkpoint("p/u")
		plan := testkit.Must(f.client.PlanRename(f.Context(), "p/s", "p/u"))(f)
		expectEqual(f, plan.NewNameHasRun(), true)
		testkit.Check(f, plan.Apply(f.Context()))
		expectEqual(f, testkit.Must(f.client.ListParked(f.Context()))(f).Entries[0].Route, "p/u")
		expectEqual(f, testkit.Must(f.client.PlanRename(f.Context(), "p/s", "p/u"))(f).NewNameHasRun(), false)
	})
}

func TestVerifyExcusesAParkedEventAndOneSentAfterTheCheckpoint(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1", "b1", "c1")
		f.checkpoint("p/s")
		f.park("b1")
		f.commit("a2")
		f.sinks["s"].events = []*relay.Event{{ID: "a1"}, {ID: "a2"}, {ID: "invented"}}
		result := testkit.Must(f.client.Verify(f.Context(), "p/s", "", nil))(f)
		expectEqual(f, [4]int64{result.Expected, result.Parked, result.Missing, result.Extra}, [4]int64{3, 1, 1, 1})
		expectEqual(f, result.Samples.Missing[0].ID, "c1")
	})
}
