package sinktest

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
)

// This file has the rules on calls that cannot succeed.

// expectNoBlame fails the test for an outcome that would park an event or halt the route.
func (s *session) expectNoBlame(results []relay.Result) {
	s.t.Helper()
	for _, result := range results {
		if result.Outcome == relay.Rejected || result.Outcome == relay.Misconfigured {
			s.fail("got the outcome %s, want retry: %v", result.Outcome, result.Err)
		}
	}
}

// afterFailure returns the writer with which a route would go on after these results.
func (w *writer) afterFailure(results []relay.Result) *writer {
	w.session.t.Helper()
	for _, result := range results {
		if result.Outcome == relay.Broken || result.Outcome != relay.Accepted && w.features.Transactor != nil {
			w.close()
			return w.session.connect()
		}
	}
	return w
}

// retry sends each event until it is accepted. So a retry may be shorter than the call that failed, as a route's may be.
func (w *writer) retry(events []*relay.Event) {
	s := w.session
	s.t.Helper()
	giveUp := time.Now().Add(patience)
	for _, event := range events {
		for {
			results := w.call(5*time.Second, event)
			s.expectNoBlame(results)
			if results[0].Outcome == relay.Accepted {
				break
			}
			if time.Now().After(giveUp) {
				s.fail("event %s still has the outcome %s after %s: %v\nA writer that cannot recover must return Broken.",
					event.ID, results[0].Outcome, patience, results[0].Err)
			}
			time.Sleep(20 * time.Millisecond)
			w = w.afterFailure(results)
		}
		w.checkpoint()
	}
}

func testExpiredContext(s *session) {
	w := s.connect()
	events := newEvents("a")
	results := w.call(0, events...)
	s.expectNoBlame(results)
	if results[0].Outcome == relay.Accepted {
		w.checkpoint()
	} else {
		w.afterFailure(results).retry(events)
	}
	s.expectIDs(firstDeliveries(s.read()), "e1")
}

func testOutage(s *session) {
	w := s.connect()
	events, want := newEvents("a", "a"), "e1 e2"
	if w.limits.Serial && w.limits.Events >= 2 {
		events, want = newEvents("a", "a", "a"), "e1 e2 e3"
	}
	w.send(events[0])
	w.checkpoint()

	lane := w.lane(events[1])
	resume := s.hang()
	results := w.startCall(shortDeadline, lane, events[1:])()
	if results[0].Outcome == relay.Retry && w.features.Transactor == nil {
		s.expectNoBlame(results)
		results = w.startCall(shortDeadline, lane, events[1:])()
	}
	s.expectNoBlame(results)
	if results[0].Outcome == relay.Accepted {
		// A writer may accept an event into a buffer, if the route learns of the outage before it stores a checkpoint.
		var err error
		s.start(s.statement, "confirming the events", shortDeadline, func(ctx context.Context) { err = w.commit(ctx) })()
		if err == nil {
			s.fail("event %s was accepted although the destination did not answer", events[1].ID)
		}
		results[0].Outcome = relay.Broken
	}
	resume()
	w.afterFailure(results).retry(events[1:])

	s.expectIDs(w.readAfterRetries(), want)
}

// readAfterRetries leaves out repeats if the sink makes no promise about them. An attempt that timed out may be stored at any time.
func (w *writer) readAfterRetries() []Message {
	s := w.session
	s.t.Helper()
	if !s.subject.RetriesStoredOnce && !s.subject.Deduplicates && w.features.Transactor == nil {
		return firstDeliveries(s.read())
	}
	return s.read()
}

// testRetries follows a call that timed out with another aggregate's event, and then with copies of the call's events.
func testRetries(s *session) {
	w := s.connect()
	events := newEvents("a", "a", "a", "b")
	w.send(events[0])
	w.checkpoint()
	lane, other := w.lane(events[0]), events[3]
	for n := 0; n < 1000 && w.lane(other) != lane; n++ {
		other.AggregateID = fmt.Sprint("b", n)
	}
	failed := events[1:2]
	want := "e1 e2 e4"
	if w.limits.Serial && w.limits.Events >= 2 {
		failed, want = events[1:3], "e1 e2 e3 e4"
	}

	resume := s.hang()
	results := w.startCall(shortDeadline, lane, failed)()
	s.expectNoBlame(results)
	resume()
	retried := []*relay.Event{other}
	for i, event := range failed {
		if results[i].Outcome != relay.Accepted {
			// An event that comes back from the state store has no mark.
			stored := *event
			stored.Mark = relay.Mark{}
			retried = append(retried, &stored)
		}
	}
	w.afterFailure(results).retry(retried)
	s.expectIDs(w.readAfterRetries(), want)
}

func testClose(s *session) {
	w := s.connect()
	events := newEvents("a", "b", "c")
	w.send(events[0])
	w.checkpoint()
	lane := w.lane(events[1])
	w.close()
	results := w.startCall(time.Second, lane, events[1:2])()
	s.expectNoBlame(results)

	next := s.connect()
	// Accepted is final only for a writer that has nothing to commit or confirm.
	if results[0].Outcome != relay.Accepted || w.features.Transactor != nil || w.features.Confirm != nil {
		next.send(events[1])
	}
	next.send(events[2])
	next.checkpoint()
	s.expectIDs(firstDeliveries(s.read()), "e1 e2 e3")
}

func testCloseInOutage(s *session) {
	w := s.connect()
	events := newEvents("a", "a")
	w.send(events[0])
	lane := w.lane(events[1])
	s.hang()
	wait := w.startCall(time.Second, lane, events[1:])
	time.Sleep(shortDeadline)
	w.close()
	s.expectNoBlame(wait())
}
