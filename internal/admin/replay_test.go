package admin

import (
	"testing"

	"github.com/relay/relay/internal/testkit"
)

func TestReplayGetsAQuarterOfASinksLimitsAndAllOfATargets(t *testing.T) {
	const keys = `sinks: {s: {type: fake, topic: s, limits: {in_flight: 10, rate: 100}}, n: {type: fake, topic: n, replay: false}},
    targets: {t: {type: fake, topic: t, limits: {in_flight: 10, rate: 100}}}`
	simulate(t, keys, func(f *fixture) {
		pipeline := f.client.config.Pipelines[0]
		limits := func(request ReplayRequest) [2]int {
			request.Route = "p/s"
			tuning := testkit.Must(findReplayDestination(pipeline, request))(f).tuning
			return [2]int{tuning.InFlight, tuning.Rate}
		}
		expectEqual(f, limits(ReplayRequest{}), [2]int{3, 25})
		expectEqual(f, limits(ReplayRequest{Into: "t"}), [2]int{10, 100})
		expectEqual(f, limits(ReplayRequest{InFlight: 50, Rate: 7}), [2]int{50, 7})
		for into, want := range map[string]string{"n": "`replay: false`", "x": "it has t, s, n"} {
			_, err := findReplayDestination(pipeline, ReplayRequest{Route: "p/s", Into: into})
			f.expectError(err, want)
		}
	})
}

// The name is stored, so a later release must find the replays of an earlier one.
func TestReplaysNameIgnoresLimitsOrderAndRenames(t *testing.T) {
	first := ReplayRequest{Route: "p/s", From: "2h", To: "checkpoint", Into: "u", Only: Selection{AggregateIDs: []string{"b", "a"}}}
	renamed := ReplayRequest{Route: "p/s2", From: "2h", To: "checkpoint", Into: "u2", Only: Selection{AggregateIDs: []string{"a", "b"}}, Rate: 5}
	const want = "replay-6ed36949"
	expectEqual(t, replayName(first, "p/s", replayDestination{name: "p/u", liveKey: "p/u"}), want)
	expectEqual(t, replayName(renamed, "p/s", replayDestination{name: "p/u2", liveKey: "p/u"}), want)
}

func TestReplaySendsItsSelectionUpToTheCheckpointAndLeavesNothing(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1", "b1", "a2")
		f.checkpoint("p/s")
		before := f.record().Position
		f.commit("a3")
		request := ReplayRequest{Route: "p/s", From: "earliest", To: "checkpoint", Only: Selection{AggregateIDs: []string{"a"}}}
		expectEqual(f, testkit.Must(f.client.PreviewReplay(f.Context(), request))(f).Events, 2)
		expectEqual(f, f.sinks["s"].ids(), "")
		expectEqual(f, testkit.Must(f.client.Replay(f.Context(), request))(f).Events, 2)
		expectEqual(f, f.sinks["s"].ids(), "a1 a2")
		expectEqual(f, f.sinks["s"].events[0].Replay != "", true)
		expectEqual(f, f.record().Position, before)
		expectEqual(f, len(f.record().Notes), 0)
	})
}

func TestReplayWithParkedEventsIsPreviewedAndResumed(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.commit("a1", "b1", "a2")
		f.checkpoint("p/s")
		f.sinks["s"].rejects = "a1"
		request := ReplayRequest{Route: "p/s", From: "earliest", To: "checkpoint"}
		result, err := f.client.Replay(f.Context(), request)
		f.expectError(err, "2 events were rejected or wait behind one")
		jobs := testkit.Must(f.client.ListCheckpoints(f.Context()))(f)[0].Replays
		expectEqual(f, jobs[0].Command, "relay replay p/s --from earliest")

		preview := testkit.Must(f.client.PreviewReplay(f.Context(), request))(f)
		expectEqual(f, preview.Resumed && preview.Events == 2, true)

		for _, names := range [][]string{nil, {"p/s"}, {"p/s@" + result.Name}} {
			listed := testkit.Must(f.client.ListParked(f.Context(), names...))(f).Entries
			if len(listed) != 2 || listed[0].Route != "p/s@"+result.Name {
				f.Errorf("the list for %q is %v", names, listed)
			}
		}
		_, err = f.client.SkipParked(f.Context(), "p/s", "a1")
		f.expectError(err, "give the replay's name as the route, such as p/s@"+result.Name)

		testkit.Must(f.client.SkipParked(f.Context(), "p/s@"+result.Name, "a1"))(f)
		expectEqual(f, testkit.Must(f.client.Replay(f.Context(), request))(f).Resumed, true)
		expectEqual(f, f.sinks["s"].ids(), "a2 b1")
	})
}
