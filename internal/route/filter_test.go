package route_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

func TestFilterKeeps(t *testing.T) {
	filter := route.Filter{
		AggregateTypes: []string{"flight"}, EventTypes: []string{"Booked", "Changed"},
		Headers: []route.HeaderCondition{{Name: "region", Values: []string{"eu", "uk"}}},
	}
	region := func(value string) []relay.Header {
		return []relay.Header{{Name: "x", Value: "eu"}, {Name: "region", Value: value}}
	}
	defect := errors.New("too large")
	for name, test := range map[string]struct {
		event relay.Event
		kept  bool
	}{
		"all met":                 {relay.Event{AggregateType: "flight", Type: "Changed", Headers: region("uk")}, true},
		"another aggregate type":  {relay.Event{AggregateType: "Flight", Type: "Booked", Headers: region("eu")}, false},
		"another event type":      {relay.Event{AggregateType: "flight", Type: "Book", Headers: region("eu")}, false},
		"an empty event type":     {relay.Event{AggregateType: "flight", Headers: region("eu")}, false},
		"another value":           {relay.Event{AggregateType: "flight", Type: "Booked", Headers: region("us")}, false},
		"no header":               {relay.Event{AggregateType: "flight", Type: "Booked"}, false},
		"a stub that may meet it": {relay.Event{AggregateType: "flight", Fault: &relay.Fault{Err: defect}}, true},
		"a stub that cannot":      {relay.Event{AggregateType: "hotel", Fault: &relay.Fault{Err: defect}}, false},
	} {
		if filter.Keeps(&test.event) != test.kept || !(route.Filter{}).Keeps(&test.event) {
			t.Errorf("%s: kept should be %t", name, test.kept)
		}
		if allocations := testing.AllocsPerRun(10, func() { filter.Keeps(&test.event) }); allocations > 0 {
			t.Errorf("%s: %v allocations", name, allocations)
		}
	}
}

var onlyWanted = route.Filter{Headers: []route.HeaderCondition{{Name: "wanted", Values: []string{"yes"}}}}

// commitWith is commit for events with a header.
func (w *world) commitWith(name, value string, names ...string) {
	w.with(func() {
		for _, id := range names {
			w.events = append(w.events, &relay.Event{
				ID: id, AggregateID: id[:1], Time: time.Now(), Mark: relay.Mark{Minor: uint64(len(w.events))}, Headers: []relay.Header{{Name: name, Value: value}},
			})
		}
		w.wakeReaders()
	})
}

func TestFilteredEventsMoveTheCheckpoint(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.config.Filter = onlyWanted
		w.commit("a1")
		w.commitWith("wanted", "yes", "a2")
		i := w.start("a")
		pass(time.Second)
		w.commit("a3", "b1")
		pass(2 * time.Second)
		w.expectSent("a2")
		w.with(func() {
			if filtered := i.metric("relay_events_filtered_total"); w.stored.Position != "4" || filtered != 3 {
				w.t.Errorf("at %s with %v filtered", w.stored.Position, filtered)
			}
		})
	})
}

func TestWiderFilterDoesNotSendAnEventAfterItsSuccessor(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.config.Filter, w.onEvent, w.limits.Events = onlyWanted, failing("b1", errDown), 1
		w.commitWith("wanted", "yes", "b1")
		w.commit("a1")
		w.commitWith("wanted", "yes", "a2")
		first := w.start("a")
		pass(time.Second)
		first.stop()
		w.config.Filter, w.onEvent = route.Filter{}, nil
		w.commit("a3")
		w.start("b")
		pass(time.Second)
		w.expectSent("a2 a3 b1")
	})
}

func TestFilterAppliesToParkedEvents(t *testing.T) {
	onEachSink(t, func(w *world) {
		w.onEvent = failing("a1", errPoison)
		w.commit("a1")
		w.commitWith("wanted", "yes", "a2")
		w.commit("a3")
		first := w.start("a")
		pass(time.Second)
		first.stop()
		w.expectParked("a1 a2 a3")
		w.config.Filter = onlyWanted
		second := w.start("b")
		pass(2 * time.Second)
		w.expectSent("a2")
		if w.expectParked(""); second.metric("relay_events_filtered_total") != 2 {
			w.t.Error("they were not counted")
		}
	})
}

func TestFilteredEventsAreNoProofThatTheSinkIsWell(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.Filter, w.config.MaxAttempts = onlyWanted, 3
		w.onCall = func(context.Context, []*relay.Event) error { return errDown }
		w.commitWith("wanted", "yes", "a1")
		for n := range 105_000 {
			w.commit(fmt.Sprint("b", n))
		}
		i := w.start("a")
		pass(30 * time.Second)
		i.expectMetrics(map[string]float64{"relay_parked_events": 0})
		w.with(func() { w.onCall = nil })
		pass(40 * time.Second)
		w.expectSent("a1")
	})
}
