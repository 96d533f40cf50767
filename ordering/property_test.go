package ordering_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/history"
	"github.com/relay/relay/ordering"
)

// world is a source, a sink and a store around a window, with every choice drawn from a seed.
type world struct {
	t      *testing.T
	random *rand.Rand
	limits ordering.Limits
	items  []ordering.Item

	window  *ordering.Window
	read    int
	open    []*ordering.Call
	history ordering.History
	stored  ordering.Checkpoint

	acknowledged map[relay.Mark]bool
	log          []history.Delivery
	// unclean allows lost replies and crashes, the only excuses for a repeat.
	unclean bool
}

const batchEvents = 5

func newWorld(t *testing.T, seed uint64) *world {
	random := rand.New(rand.NewPCG(seed, 0))
	w := &world{t: t, random: random, acknowledged: map[relay.Mark]bool{}, unclean: seed%2 == 0, stored: ordering.Checkpoint{Position: "0"}}
	w.limits = ordering.Limits{
		Call:  relay.CallLimits{Events: 1 + random.IntN(8), Bytes: 50 + random.IntN(300), Serial: random.IntN(2) == 0},
		Calls: 1 + random.IntN(5), Bytes: 3000 + random.IntN(40_000), Settled: 1 + random.IntN(40),
		Backoff: ordering.Backoff{Base: time.Second, Max: time.Minute, LaneMax: time.Minute},
	}
	aggregates, lanes := 1+random.IntN(12), 1+random.IntN(4)
	for i := range 150 {
		aggregate := random.IntN(aggregates)
		lane := aggregate % lanes
		if random.IntN(8) == 0 {
			lane = random.IntN(lanes) // As a topic named after the event's type would.
		}
		event := &relay.Event{
			ID: strconv.Itoa(i), AggregateID: strconv.Itoa(aggregate), Sequence: fmt.Sprintf("%04d", i),
			Payload: make([]byte, random.IntN(100)), Mark: relay.Mark{Minor: uint64(i)}, Barrier: seed%3 == 0 && random.IntN(20) == 0,
		}
		w.items = append(w.items, ordering.Item{Event: event, Aggregate: uint64(aggregate), Lane: relay.Lane{Partition: int32(lane)}})
	}
	w.restart()
	return w
}

func (w *world) restart() {
	w.window, w.open = ordering.New(w.limits, w.stored, nil, &w.history), nil
	w.read, _ = strconv.Atoi(string(w.stored.Position))
}

func (w *world) readBatch() {
	if !w.window.HasRoom(batchEvents * 450) {
		return
	}
	for end := min(len(w.items), w.read+w.random.IntN(batchEvents+1)); w.read < end; w.read++ {
		w.window.Add(w.items[w.read])
	}
	w.window.EndBatch(relay.Position(strconv.Itoa(w.read)), w.read == len(w.items))
	if w.window.Bytes() > w.limits.Bytes {
		w.t.Fatalf("%d bytes buffered, limit %d", w.window.Bytes(), w.limits.Bytes)
	}
}

func (w *world) startCall() {
	call := w.window.Next(time.Time{}, []int{math.MaxInt, math.MaxInt, 1, 2}[w.random.IntN(4)])
	if call == nil {
		return
	}
	bytes := 0
	for i, event := range call.Events {
		bytes += event.Size()
		sameAggregate := func(other *relay.Event) bool { return other.AggregateID == event.AggregateID }
		if slices.ContainsFunc(w.open, func(other *ordering.Call) bool { return slices.ContainsFunc(other.Events, sameAggregate) }) {
			w.t.Fatalf("aggregate %s is in two calls", event.AggregateID)
		}
		if !w.limits.Call.Serial && slices.ContainsFunc(call.Events[:i], sameAggregate) {
			w.t.Fatalf("aggregate %s is twice in one call", event.AggregateID)
		}
		for _, earlier := range w.items[:event.Mark.Minor] {
			if (event.Barrier || earlier.Event.Barrier) && !w.acknowledged[earlier.Event.Mark] {
				w.t.Fatalf("event %s passed a barrier before %s was delivered", event.ID, earlier.Event.ID)
			}
		}
		if w.items[event.Mark.Minor].Lane != call.Lane {
			w.t.Fatalf("event %s is in the wrong lane", event.ID)
		}
	}
	w.open = append(w.open, call)
	if len(w.open) > w.limits.Calls || len(call.Events) > w.limits.Call.Events || bytes > w.limits.Call.Bytes && len(call.Events) > 1 {
		w.t.Fatalf("%d calls open, the last with %d events and %d bytes; limits %+v", len(w.open), len(call.Events), bytes, w.limits)
	}
}

func takeAny[T any](random *rand.Rand, list *[]T) T {
	at := random.IntN(len(*list))
	taken := (*list)[at]
	*list = slices.Delete(*list, at, at+1)
	return taken
}

// answerCall plays the worst sink that the limits allow.
func (w *world) answerCall(faulty bool) {
	call := takeAny(w.random, &w.open)
	results := make([]relay.Result, len(call.Events))
	replyLost := faulty && w.unclean && w.random.IntN(6) == 0
	for i, event := range call.Events {
		if faulty && w.random.IntN(6) == 0 {
			if w.random.IntN(15) == 0 {
				results[i].Outcome = relay.Rejected
			}
			if w.limits.Call.Serial {
				break
			}
			continue
		}
		w.log = append(w.log, history.Delivery{ID: event.ID, Aggregate: event.AggregateID, Sequence: event.Sequence})
		if !replyLost {
			results[i].Outcome, w.acknowledged[event.Mark] = relay.Accepted, true
		}
	}
	w.window.Settle(time.Time{}, call, results, w.random.Float64())
	refuseAll(w.window)
}

func (w *world) save() {
	w.stored = w.window.Checkpoint()
	passed, _ := strconv.Atoi(string(w.stored.Position))
	claimed := slices.Clone(w.stored.Settled)
	for _, item := range w.items[:passed] {
		claimed = append(claimed, item.Event.Mark)
	}
	for _, mark := range claimed {
		if !w.acknowledged[mark] {
			w.t.Fatalf("checkpoint %v passes event %d, which was never acknowledged", w.stored, mark.Minor)
		}
	}
}

func (w *world) stopCleanly() {
	for len(w.open) > 0 {
		w.answerCall(true)
	}
	w.save()
	w.restart()
}

func (w *world) step(faulty bool) {
	switch choice := w.random.IntN(100); {
	case choice < 25:
		w.readBatch()
	case choice < 55:
		w.startCall()
	case choice < 80 && len(w.open) > 0:
		w.answerCall(faulty)
	case choice < 85:
		if retry, found := w.window.NextLaneRetry(); found {
			w.window.Resume(retry)
		}
	case choice < 90:
		if retry, found := w.window.NextEventRetry(); found {
			w.window.Resume(retry)
		}
	case choice < 98 || !faulty:
		w.save()
	case choice == 98 && w.unclean:
		// Some of the open calls reach the sink before the process dies.
		for range w.random.IntN(len(w.open) + 1) {
			w.answerCall(true)
		}
		w.restart()
	default:
		w.stopCleanly()
	}
}

func TestRandomInterleavings(t *testing.T) {
	for seed := range uint64(1500) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			w := newWorld(t, seed)
			for range 600 {
				w.step(true)
			}
			w.stopCleanly()
			for steps := 0; string(w.stored.Position) != strconv.Itoa(len(w.items)); steps++ {
				if w.step(false); steps > 20_000 {
					t.Fatalf("stuck at %v with no faults", w.stored)
				}
			}
			var committed []history.Event
			for i, item := range w.items {
				committed = append(committed, history.Event{ID: item.Event.ID, Aggregate: item.Event.AggregateID, Version: int64(i)})
			}
			report := history.Check(committed, w.log)
			if report.Err() != nil || !w.unclean && report.Repeated > 0 {
				t.Fatal(report)
			}
			if !w.window.Idle() || w.window.Bytes() != 0 || len(w.stored.Settled) != 0 {
				t.Fatalf("at the end: idle %v, %d bytes, checkpoint %v", w.window.Idle(), w.window.Bytes(), w.stored)
			}
		})
	}
}
