// Package sinktest checks that a relay.Sink keeps the contract that a route relies on.
//
// Call Run from a test. Give it a function that makes the sink with a new, empty destination,
// and a way to read back what that destination holds:
//
//	func TestConformance(t *testing.T) {
//		sinktest.Run(t, func(t *testing.T) sinktest.Subject {
//			queue := newQueue(t)
//			return sinktest.Subject{Sink: newSink(t, queue), Read: queue.ReadAll}
//		})
//	}
//
// Each rule is a subtest, and a failure quotes the rule that was broken. docs/guides/writing-a-sink.md has a complete example.
package sinktest

import (
	"slices"
	"testing"

	"github.com/relay/relay"
)

// Subject is a sink with an empty destination of its own. Only Sink and Read are required.
type Subject struct {
	// Sink must send the suite's events to one destination, in a format that carries all their fields.
	// The events have the aggregate type "flight".
	Sink relay.Sink
	// Read returns every message that a consumer of the destination would get, repeats included, in order within each
	// aggregate. The suite calls it at most once, after its last write, so Read may consume the messages.
	Read func() ([]Message, error)

	// Hang makes the destination stop answering until resume is called. Without it, the rules on outages are left out.
	Hang func() (resume func())
	// Discard makes the destination accept events and drop them from then on. It is for a writer that has Confirm.
	Discard func()
	// TooLarge is a payload size that the sink must reject. If it is 0, the sink must accept a payload of 8 MiB.
	TooLarge int

	// RetriesStoredOnce promises that an event is stored once if its call times out and the route retries it.
	RetriesStoredOnce bool
	// Deduplicates promises that the destination drops every repeat that has the same WriteOptions.Scope.
	Deduplicates bool
	// MayReject lets the sink reject a value that its destination cannot hold, such as a NUL byte. It must never alter one.
	MayReject bool
	// Unordered is for a destination that keeps no order.
	Unordered bool

	// Events is how many events the rule Order sends. The default is 3000. Lower it for a slow destination.
	Events int
	// Avoid leaves out the test values that contain one of these texts. It is for an emulator that mishandles them.
	Avoid []string
	// Skip names rules that an emulator cannot support, such as "Reread".
	Skip []string
}

// rule is one duty of a sink, and the test of it.
type rule struct {
	name      string
	statement string
	test      func(*session)
}

var rules = []rule{
	{"Limits", "Limits allows at least one event and one byte in a call", testLimits},
	{"Lanes", "an event has the same lane on every attempt, also with a new writer", testLanes},
	{"Fields", "a message has every field and header of its event, and no header replaces one of relay's fields", testFields},
	{"Replays", "only a replayed event has the header replay", testReplays},
	{"TraceContext", "traceparent and tracestate arrive even if the event has many headers", testTraceContext},
	{"Values", "payloads and headers arrive unchanged, and a NULL payload differs from an empty one", testValues},
	{"Order", "under concurrent calls at the writer's limits, each event arrives once, in its aggregate's order", testOrder},
	{"Rejection", "results are in input order; only the event at fault is rejected; a Serial writer stores none after it", testRejection},
	{"Repeats", "a repeat is accepted, and is dropped only if its scope, sequence and id are all the same", testRepeats},
	{"ExpiredContext", "a call whose context has ended blames no event, and the events can be sent again", testExpiredContext},
	{"Outage", "a call that gets no answer blames no event, and its events arrive in order after the outage", testOutage},
	{"Retries", "after a timeout, a writer stores the other events that come first, and takes a copy of a failed event for that event", testRetries},
	{"Close", "a closed writer blames no event and accepts none that it does not store, and the sink can connect again", testClose},
	{"CloseInOutage", "Close returns even if the destination does not answer, and a call that is open blames no event", testCloseInOutage},
	{"Transactor", "only committed events are visible, a new writer fences the old one, and Committed knows which is which", testTransactor},
	{"Confirm", "Confirm returns nil if, and only if, the destination has every accepted event", testConfirm},
	{"Reread", "Reread visits every stored message in order, consumes none, and stops at the visitor's error", testReread},
	{"Check", "Check reports no failure for a working destination, sends no event and fences no writer", testCheck},
	{"Compaction", "Compaction names the topic that Lane gives, and can read its policy", testCompaction},
}

// Rules that the suite checks on every call.
const (
	connectRule  = "Connect returns a writer if the destination works, and the writer outlives Connect's context"
	acceptRule   = "a working destination accepts an ordinary event"
	deadlineRule = "Publish returns by its context's deadline"
	resultsRule  = "Publish returns one result for each event, with an error unless the outcome is Accepted"
	readOnlyRule = "a sink does not change an event"
	panicRule    = "a writer does not panic"
)

// Run checks each rule in a subtest, with a subject of its own. It first connects one more subject to learn
// the sink's features, and leaves out the rules that do not apply. Run it with -race, since it makes concurrent calls.
func Run(t *testing.T, newSubject func(*testing.T) Subject) {
	t.Helper()
	// This subtest lets newSubject call t.Parallel.
	t.Run("Rules", func(t *testing.T) {
		probe := newSession(t, newSubject(t), connectRule)
		writer := probe.connect()
		writer.close()
		for _, rule := range rules {
			if !rule.appliesTo(probe.subject, writer.features) {
				t.Logf("the rule %s does not apply", rule.name)
				continue
			}
			t.Run(rule.name, func(t *testing.T) { rule.run(t, newSubject(t)) })
		}
	})
}

func (r rule) appliesTo(subject Subject, writer relay.WriterFeatures) bool {
	if slices.Contains(subject.Skip, r.name) {
		return false
	}
	switch r.name {
	case "Outage", "Retries", "CloseInOutage":
		return subject.Hang != nil
	case "Transactor":
		return writer.Transactor != nil
	case "Confirm":
		return writer.Confirm != nil && writer.Transactor == nil
	case "Reread":
		return writer.Reread != nil
	case "Check":
		return subject.Sink.Features().Check != nil
	case "Compaction":
		return subject.Sink.Features().Compaction != nil
	}
	return true
}

func (r rule) run(t testing.TB, subject Subject) { r.test(newSession(t, subject, r.statement)) }
