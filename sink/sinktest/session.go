package sinktest

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
)

const (
	// patience bounds each step that should succeed. It is long because only a failure reaches it.
	patience = 90 * time.Second
	// shortDeadline is for a call that should time out.
	shortDeadline = 200 * time.Millisecond
	// grace is how late a call may return on a busy machine.
	grace = 10 * time.Second
	// concurrentCalls is WriteOptions.Calls.
	concurrentCalls = 4
)

// session plays the part of a route for one rule. Only the test's goroutine may call a method that can fail the test.
type session struct {
	t         testing.TB
	subject   Subject
	statement string
	// options are those of the next writer.
	options relay.WriteOptions
}

func newSession(t testing.TB, subject Subject, statement string) *session {
	if subject.Sink == nil || subject.Read == nil {
		t.Fatalf("sinktest: a Subject needs a Sink and a Read")
	}
	// The name is random because a broker that tests share remembers transactional ids.
	route := "sinktest/" + strings.ToLower(rand.Text())
	options := relay.WriteOptions{Route: route, Scope: "scope", Calls: concurrentCalls, Timeout: 20 * time.Second, Warn: func(string, string) {}}
	return &session{t: t, subject: subject, statement: statement, options: options}
}

// newEvents makes the events e1, e2 and so on, one for each aggregate named.
func newEvents(aggregates ...string) []*relay.Event {
	events := make([]*relay.Event, len(aggregates))
	for i, aggregate := range aggregates {
		events[i] = &relay.Event{
			ID: fmt.Sprintf("e%d", i+1), AggregateType: "flight", AggregateID: aggregate, Type: "Booked",
			Time:     time.Date(2026, 3, 1, 12, 34, 56, 780_000_000, time.FixedZone("", 2*3600)),
			Sequence: fmt.Sprintf("%06d", i+1), Payload: fmt.Appendf(nil, `{"n":%d}`, i+1), Mark: relay.Mark{Minor: uint64(i + 1)},
		}
	}
	return events
}

// fail ends the test because the session's own rule is broken.
func (s *session) fail(format string, arguments ...any) {
	s.t.Helper()
	s.failRule(s.statement, format, arguments...)
}

func (s *session) failRule(statement, format string, arguments ...any) {
	s.t.Helper()
	s.t.Fatalf("broken rule: %s\n%s", statement, fmt.Sprintf(format, arguments...))
}

// start runs work on a goroutine of its own. The function that it returns waits for the work,
// and fails the test if the work panics or ignores its deadline.
func (s *session) start(statement, what string, timeout time.Duration, work func(context.Context)) (wait func()) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	panicked := make(chan string, 1)
	go func() {
		defer close(panicked)
		defer cancel()
		defer func() {
			if cause := recover(); cause != nil {
				panicked <- fmt.Sprintf("%v\n%s", cause, debug.Stack())
			}
		}()
		work(ctx)
	}()
	return func() {
		s.t.Helper()
		select {
		case stack := <-panicked:
			if stack != "" {
				s.failRule(panicRule, "%s panicked: %s", what, stack)
			}
		case <-time.After(timeout + grace):
			s.failRule(statement, "%s had %s, and has not returned %s after that", what, timeout, grace)
		}
	}
}

// try returns the error of a step that has the usual deadline.
func (s *session) try(what string, step func(context.Context) error) (err error) {
	s.t.Helper()
	s.start(s.statement, what, patience, func(ctx context.Context) { err = step(ctx) })()
	return err
}

// must is try for a step that should succeed.
func (s *session) must(what string, step func(context.Context) error) {
	s.t.Helper()
	if err := s.try(what, step); err != nil {
		s.fail("%s failed: %v", what, err)
	}
}

func (s *session) read() []Message {
	s.t.Helper()
	messages, err := s.subject.Read()
	if err != nil {
		s.t.Fatalf("sinktest: Subject.Read failed: %v", err)
	}
	return messages
}

// expectIDs compares the messages' ids with a list that has spaces between. Order counts only within an aggregate.
func (s *session) expectIDs(messages []Message, want string) {
	s.t.Helper()
	key := "aggregate_id"
	if s.subject.Unordered {
		key = "id"
	}
	slices.SortStableFunc(messages, func(a, b Message) int { return strings.Compare(a.Headers[key], b.Headers[key]) })
	if got := idsOf(messages); got != want {
		s.fail("the destination has [%s], want [%s]", got, want)
	}
}

// hang starts an outage, which lasts until resume is called or the test ends.
func (s *session) hang() (resume func()) {
	resume = sync.OnceFunc(s.subject.Hang())
	s.t.Cleanup(resume)
	return resume
}

// writer checks the rules that hold for every call.
type writer struct {
	session  *session
	inner    relay.Writer
	limits   relay.CallLimits
	features relay.WriterFeatures
	closed   bool
}

func (s *session) connect() *writer {
	s.t.Helper()
	return s.connectTo(s.subject.Sink)
}

func (s *session) connectTo(sink relay.Sink) *writer {
	s.t.Helper()
	var inner relay.Writer
	err := s.try("Connect", func(ctx context.Context) (err error) {
		inner, err = sink.Connect(ctx, s.options)
		return err
	})
	if err != nil || inner == nil {
		s.failRule(connectRule, "Connect returned %v, %v", inner, err)
	}
	w := &writer{session: s, inner: inner, limits: inner.Limits(), features: inner.Features()}
	s.t.Cleanup(w.close)
	return w
}

func (w *writer) close() {
	w.session.t.Helper()
	if !w.closed {
		w.closed = true
		w.session.start(w.session.statement, "Close", patience, func(context.Context) { w.inner.Close() })()
	}
}

func (w *writer) tryLane(event *relay.Event) (lane relay.Lane, err error) {
	w.session.t.Helper()
	err = w.session.try("Lane", func(ctx context.Context) (err error) {
		lane, err = w.inner.Lane(ctx, event)
		return err
	})
	return lane, err
}

func (w *writer) lane(event *relay.Event) relay.Lane {
	w.session.t.Helper()
	lane, err := w.tryLane(event)
	if err != nil {
		w.session.failRule(acceptRule, "Lane failed for event %s: %v", event.ID, err)
	}
	return lane
}

// startCall calls Publish on a goroutine of its own. The function that it returns waits for the results and checks their form.
func (w *writer) startCall(timeout time.Duration, lane relay.Lane, events []*relay.Event) (wait func() []relay.Result) {
	s := w.session
	before := make([]relay.Event, len(events))
	for i, event := range events {
		before[i] = *event
		before[i].Headers = slices.Clone(event.Headers)
		before[i].Payload = bytes.Clone(event.Payload)
	}
	var results []relay.Result
	finish := s.start(deadlineRule, "Publish", timeout, func(ctx context.Context) { results = w.inner.Publish(ctx, lane, events) })
	return func() []relay.Result {
		s.t.Helper()
		finish()
		if len(results) != len(events) {
			s.failRule(resultsRule, "got %d results for %d events", len(results), len(events))
		}
		for i, result := range results {
			if (result.Outcome == relay.Accepted) != (result.Err == nil) {
				s.failRule(resultsRule, "event %s has the outcome %s and the error %v", before[i].ID, result.Outcome, result.Err)
			}
			if !reflect.DeepEqual(*events[i], before[i]) {
				s.failRule(readOnlyRule, "Publish changed event %s, or the order of its slice", before[i].ID)
			}
		}
		return results
	}
}

// call makes one call, in the first event's lane.
func (w *writer) call(timeout time.Duration, events ...*relay.Event) []relay.Result {
	w.session.t.Helper()
	return w.startCall(timeout, w.lane(events[0]), events)()
}

// send makes a call for each event, and expects it to be accepted.
func (w *writer) send(events ...*relay.Event) {
	w.session.t.Helper()
	for _, event := range events {
		w.session.expectAccepted(event, w.call(patience, event)[0])
	}
}

func (s *session) expectAccepted(event *relay.Event, result relay.Result) {
	s.t.Helper()
	if result.Outcome != relay.Accepted {
		s.failRule(acceptRule, "event %s has the outcome %s: %v", event.ID, result.Outcome, result.Err)
	}
}

// commit does what a route does before it stores a checkpoint.
func (w *writer) commit(ctx context.Context) error {
	if transactor := w.features.Transactor; transactor != nil {
		if _, err := transactor.Prepare(ctx); err != nil {
			return err
		}
		return transactor.Commit(ctx)
	}
	if w.features.Confirm != nil {
		return w.features.Confirm(ctx)
	}
	return nil
}

// checkpoint makes sure that the accepted events are stored and visible.
func (w *writer) checkpoint() {
	w.session.t.Helper()
	w.session.must("committing or confirming the accepted events", w.commit)
}
