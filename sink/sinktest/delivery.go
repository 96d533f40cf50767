package sinktest

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/relay/relay"
)

// This file has the rules on calls to a working destination.

func testLimits(s *session) {
	if limits := s.connect().limits; limits.Events < 1 || limits.Bytes < 1 {
		s.fail("got %+v", limits)
	}
}

func testLanes(s *session) {
	events := newEvents("a", "b", "c", "d", "e", "f", "")
	lanes := map[string]relay.Lane{}
	for range 2 {
		w := s.connect()
		for _, event := range slices.Concat(events, events) {
			lane := w.lane(event)
			if earlier, known := lanes[event.ID]; known && lane != earlier {
				s.fail("event %s had the lane %+v, and then %+v", event.ID, earlier, lane)
			}
			lanes[event.ID] = lane
		}
		w.close()
		slices.Reverse(events)
	}
}

// plannedCall is the events of one call.
type plannedCall struct {
	lane   relay.Lane
	events []*relay.Event
	bytes  int
}

// planCalls returns the fullest calls that a route could have open at once, and the events that must wait for them.
func planCalls(events []*relay.Event, lanes map[string]relay.Lane, limits relay.CallLimits) (calls []*plannedCall, waiting []*relay.Event) {
	filling := map[relay.Lane]*plannedCall{}
	blocked := map[string]bool{}
	for _, event := range events {
		if blocked[event.AggregateID] {
			waiting = append(waiting, event)
			continue
		}
		lane := lanes[event.ID]
		call := filling[lane]
		if call == nil || len(call.events) >= limits.Events || call.bytes+event.Size() > limits.Bytes {
			// A Serial writer gets one call for each lane at a time.
			if len(calls) == concurrentCalls || call != nil && limits.Serial {
				blocked[event.AggregateID] = true
				waiting = append(waiting, event)
				continue
			}
			call = &plannedCall{lane: lane}
			filling[lane] = call
			calls = append(calls, call)
		}
		call.events = append(call.events, event)
		call.bytes += event.Size()
		// Any other writer gets one unsettled event of each aggregate.
		blocked[event.AggregateID] = !limits.Serial
	}
	return calls, waiting
}

func testOrder(s *session) {
	w := s.connect()
	events := newEvents(make([]string, cmp.Or(s.subject.Events, 3000))...)
	lanes := map[string]relay.Lane{}
	for i, event := range events {
		event.AggregateID = fmt.Sprint(i * i % 97)
		lanes[event.ID] = w.lane(event)
	}
	for waiting := events; len(waiting) > 0; {
		var calls []*plannedCall
		calls, waiting = planCalls(waiting, lanes, w.limits)
		open := make([]func() []relay.Result, len(calls))
		for i, call := range calls {
			open[i] = w.startCall(patience, call.lane, call.events)
		}
		for i, wait := range open {
			for at, result := range wait() {
				s.expectAccepted(calls[i].events[at], result)
			}
		}
	}
	w.checkpoint()
	s.expectEachOnceInOrder(events, s.read())
}

func (s *session) expectEachOnceInOrder(events []*relay.Event, messages []Message) {
	s.t.Helper()
	missing := map[string]*relay.Event{}
	for _, event := range events {
		missing[event.ID] = event
	}
	latest := map[string]*relay.Event{}
	for _, message := range messages {
		event := missing[message.Headers["id"]]
		if event == nil {
			s.fail("event %q arrived twice, or was never sent", message.Headers["id"])
			return
		}
		delete(missing, event.ID)
		if message.Headers["aggregate_id"] != event.AggregateID || message.Headers["sequence"] != event.Sequence {
			s.fail("event %s arrived with another event's headers: %q", event.ID, message.Headers)
		}
		if before := latest[event.AggregateID]; before != nil && before.Sequence > event.Sequence && !s.subject.Unordered {
			s.fail("event %s arrived after %s, a later one of the aggregate %q", event.ID, before.ID, event.AggregateID)
		}
		latest[event.AggregateID] = event
	}
	for _, event := range events {
		if missing[event.ID] != nil {
			s.fail("%d accepted events did not arrive, of which the first is %s", len(missing), event.ID)
		}
	}
}

// testRejection is the only test that may exceed Limits.Bytes. That limit counts bytes before
// encoding, so every writer must cope with a call that is larger than its destination takes.
func testRejection(s *session) {
	w := s.connect()
	events := newEvents("a", "b", "c", "d")
	if w.limits.Serial {
		events = newEvents("a", "a", "a", "a")
	}
	events[1].Payload = bytes.Repeat([]byte("x"), cmp.Or(s.subject.TooLarge, 8<<20))
	lane := w.lane(events[0])
	together := w.limits.Events >= len(events) && !slices.ContainsFunc(events, func(event *relay.Event) bool { return w.lane(event) != lane })

	want, stored := "[accepted rejected accepted accepted]", "e1 e3 e4"
	switch {
	case s.subject.TooLarge == 0:
		want, stored = "[accepted accepted accepted accepted]", "e1 e2 e3 e4"
	case w.limits.Serial && together:
		want, stored = "[accepted rejected retry retry]", "e1"
	}
	callSize := 1
	if together {
		callSize = len(events)
	}
	var results []relay.Result
	for call := range slices.Chunk(events, callSize) {
		results = append(results, w.call(patience, call...)...)
	}
	var outcomes []relay.Outcome
	for _, result := range results {
		outcomes = append(outcomes, result.Outcome)
	}
	if fmt.Sprintf("%v", outcomes) != want {
		s.fail("the second of four events has a payload of %d bytes; got %v, want %s; see Subject.TooLarge", len(events[1].Payload), results, want)
	}
	w.checkpoint()
	s.expectIDs(s.read(), stored)
}

func testRepeats(s *session) {
	// The second event is another row, whose writer reused an id.
	events := newEvents("a", "a")
	events[1].ID = events[0].ID
	for _, scope := range []string{"first", "first", "after-a-reset"} {
		s.options.Scope = scope
		w := s.connect()
		w.send(events...)
		w.checkpoint()
		w.close()
	}
	copies := map[string]int{}
	for _, message := range s.read() {
		copies[message.Headers["id"]+" "+message.Headers["sequence"]]++
	}
	for _, event := range events {
		got := copies[event.ID+" "+event.Sequence]
		if got < 2 || got > 3 || got == 3 && s.subject.Deduplicates {
			s.fail("two events with one id were each sent twice in one scope and once in another; "+
				"by id and sequence, the destination has %v", copies)
		}
	}
}
