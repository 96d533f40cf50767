package ordering_test

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/ordering"
)

// script drives a window. An event is named by its aggregate's letter and its number, like "a1".
type script struct {
	*ordering.Window
	t *testing.T
}

func newScript(t *testing.T, serial bool, calls, events int) script {
	limits := ordering.Limits{Call: relay.CallLimits{Events: events, Bytes: 1 << 20, Serial: serial}, Calls: calls, Bytes: 1 << 20, Settled: 3}
	return script{ordering.New(limits, ordering.Checkpoint{Position: "0"}, nil, &ordering.History{}), t}
}

// add puts each event in a batch of its own, whose position is its number.
func (s script) add(lane int32, names ...string) {
	for _, name := range names {
		number, _ := strconv.ParseUint(name[1:], 10, 64)
		s.Add(ordering.Item{Event: &relay.Event{ID: name, Mark: relay.Mark{Minor: number}}, Aggregate: uint64(name[0]), Lane: relay.Lane{Partition: lane}})
		s.EndBatch(relay.Position(name[1:]), false)
	}
}

func (s script) expect(names string) *ordering.Call {
	s.t.Helper()
	call := s.Next(time.Time{}, math.MaxInt)
	var got []string
	if call != nil {
		for _, event := range call.Events {
			got = append(got, event.ID)
		}
	}
	if strings.Join(got, " ") != names {
		s.t.Fatalf("next call is %v, want [%s]", got, names)
	}
	return call
}

func (s script) settle(call *ordering.Call, outcomes ...relay.Outcome) {
	results := make([]relay.Result, len(call.Events))
	for i := range results {
		results[i].Outcome = outcomes[min(i, len(outcomes)-1)]
	}
	s.Settle(time.Time{}, call, results, 0)
	refuseAll(s.Window)
}

// resumeAll ends every wait that follows a failure.
func (s script) resumeAll() {
	for _, next := range []func() (ordering.Retry, bool){s.NextLaneRetry, s.NextEventRetry} {
		for retry, found := next(); found; retry, found = next() {
			s.Resume(retry)
		}
	}
}

// refuseAll plays a route that halts at a rejected event.
func refuseAll(window *ordering.Window) {
	for action, found := window.NextAction(); found; action, found = window.NextAction() {
		window.Refuse(action)
	}
}

func (s script) expectCheckpoint(want string) {
	s.t.Helper()
	if got := fmt.Sprint(s.Checkpoint()); got != want {
		s.t.Fatalf("checkpoint is %s, want %s", got, want)
	}
}

func TestCallsAreFilledAcrossAggregates(t *testing.T) {
	s := newScript(t, false, 4, 3)
	s.add(0, "a1", "a2", "b3", "c4", "d5")
	first := s.expect("a1 b3 c4")
	s.expect("d5")
	s.expect("")
	s.settle(first, relay.Accepted)
	s.expect("a2")
}

func TestSerialLaneTakesARunAndOneCall(t *testing.T) {
	s := newScript(t, true, 4, 3)
	s.add(0, "a1", "a2", "b3", "a4")
	s.add(1, "a5")
	first := s.expect("a1 a2 b3")
	s.expect("")
	s.settle(first, relay.Accepted, relay.Retry, relay.Accepted)
	s.expect("")
	s.resumeAll()
	s.settle(s.expect("a2 b3 a4"), relay.Accepted)
	s.expect("a5")
}

func TestCheckpointStaysBehindAnUnsettledEvent(t *testing.T) {
	s := newScript(t, false, 8, 1)
	s.add(0, "a1", "b2", "c3", "d4")
	stuck := s.expect("a1")
	s.settle(s.expect("b2"), relay.Accepted)
	s.settle(s.expect("c3"), relay.Accepted)
	s.expectCheckpoint("{0 [{0 2} {0 3}]}")
	if !s.HasRoom(1) {
		t.Fatal("reading waits before the settled set is full")
	}
	s.settle(s.expect("d4"), relay.Accepted)
	if s.HasRoom(1) {
		t.Fatal("reading goes on with the settled set full")
	}
	s.settle(stuck, relay.Accepted)
	s.expectCheckpoint("{4 []}")
}

func TestRejectionStopsAtTheEvent(t *testing.T) {
	s := newScript(t, false, 2, 1)
	s.add(0, "a1", "a2", "b3", "b4", "c5")
	earlier := s.expect("a1")
	s.settle(s.expect("b3"), relay.Rejected)
	s.expect("")
	s.settle(earlier, relay.Accepted)
	s.settle(s.expect("a2"), relay.Accepted)
	s.expect("")
	if !s.Idle() || s.HasRoom(1) || s.Oldest().ID != "b3" {
		t.Fatalf("idle %v, room %v, oldest %s", s.Idle(), s.HasRoom(1), s.Oldest().ID)
	}
	s.expectCheckpoint("{2 []}")
}

func TestStuckLanesLeaveSlotsForOthers(t *testing.T) {
	s := newScript(t, true, 4, 1)
	for lane, name := range []string{"a1", "b2", "c3", "d4"} {
		s.add(int32(lane), name)
		s.settle(s.expect(name), relay.Retry)
	}
	s.resumeAll()
	s.expect("a1")
	s.expect("b2")
	s.expect("")
	s.add(9, "e5")
	s.expect("e5")
}

func TestMarksOfDeletedEventsAreForgotten(t *testing.T) {
	inherited := []relay.Mark{{Minor: 7}}
	window := ordering.New(ordering.Limits{}, ordering.Checkpoint{Settled: inherited}, nil, &ordering.History{})
	window.EndBatch("1", false)
	if got := window.Checkpoint().Settled; !slices.Equal(got, inherited) {
		t.Fatalf("before catching up: %v", got)
	}
	window.EndBatch("2", true)
	if got := window.Checkpoint().Settled; len(got) > 0 {
		t.Fatalf("after catching up: %v", got)
	}
}
