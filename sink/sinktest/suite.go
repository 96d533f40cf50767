package sinktest

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
	"github.com/relay/relay/ordering"
)

// Subject is a sink with an empty destination of its own.
type Subject struct {
	Sink relay.Sink
	// Read returns all that has arrived, in order within each aggregate. It is called once.
	Read func() ([]testbed.Message, error)
	// Hang makes the destination stop answering, until the function that it returns is called.
	Hang func() (heal func())
	// TooLarge is a payload size that the destination refuses, or 0 if there is none.
	TooLarge int
	// NoEmoji spares an emulator that wrongly refuses them.
	NoEmoji bool
	// NoLongNumbers spares one that rounds them, and Slow one that takes a few dozen messages a second.
	NoLongNumbers, Slow bool
	// Repeats is set if the destination cannot drop a repeat.
	Repeats bool
}

// Run tests what the route relies on in every sink.
func Run(t *testing.T, newSubject func(*testing.T) Subject) {
	for name, test := range map[string]func(*testing.T, Subject){
		"CarriesEveryField":        carriesEveryField,
		"MarksOnlyReplays":         marksOnlyReplays,
		"CarriesTheTraceContext":   carriesTheTraceContext,
		"CarriesAwkwardValues":     carriesAwkwardValues,
		"KeepsOrderAtItsOwnLimits": keepsOrder,
		"RejectsOnlyTheLargeEvent": rejectsOnlyTheLargeEvent,
		"KeepsItsDeadlineAndHeals": keepsItsDeadline,
	} {
		t.Run(name, func(t *testing.T) { test(t, newSubject(t)) })
	}
}

func carriesEveryField(t *testing.T, s Subject) {
	event := Events("42")[0]
	event.Headers = []relay.Header{{Name: "tenant", Value: "acme"}, {Name: "id", Value: "forged"}, {Name: "sequence", Value: "forged"}}
	Connect(t, s.Sink).Expect("accepted", event)
	want := map[string]string{
		"id": "e1", "aggregate_type": "flight", "aggregate_id": "42", "event_type": "Booked",
		"time": "2026-03-01T10:34:56.78Z", "sequence": "000001", "tenant": "acme",
	}
	if got := testkit.Must(s.Read())(t); len(got) != 1 || !maps.Equal(got[0].Headers, want) || string(got[0].Body) != `{"n":1}` {
		t.Fatalf("got %q", got)
	}
}

func marksOnlyReplays(t *testing.T, s Subject) {
	events, driver := Events("1", "2"), Connect(t, s.Sink)
	events[0].Replay = "r1"
	for _, event := range events {
		event.Headers = []relay.Header{{Name: "replay", Value: "forged"}}
		driver.Expect("accepted", event)
	}
	marks := map[string]string{}
	for _, message := range testkit.Must(s.Read())(t) {
		marks[message.Headers["aggregate_id"]] = message.Headers["replay"]
	}
	if want := map[string]string{"1": "r1", "2": ""}; !maps.Equal(marks, want) {
		t.Fatalf("got %q, want %q", marks, want)
	}
}

func carriesAwkwardValues(t *testing.T, s Subject) {
	texts := []string{"", " ", "a key", strings.Repeat("k", 129), "é\u2028<&>\"\\", "\x1b[2J\x00\r\n\u009b", "\uffff\ufffe", "aws.x", "a..b", "headers", "encoding"}
	if !s.NoEmoji {
		texts = append(texts, "😀")
	}
	payloads := [][]byte{nil, {}, {0, 0xff, 0xfe}, []byte("plain\ntext"), []byte(`{"n":12345678901234567890.10,"s":"é<"}`), []byte("\"\xff\""), []byte("\uffff")}
	if s.NoLongNumbers {
		payloads[4] = []byte(`{"n":1,"s":"é<"}`)
	}
	events := Events(texts...)
	driver := Connect(t, s.Sink)
	for i, event := range events {
		event.Payload, event.Type = payloads[i%len(payloads)], texts[i]
		for n := range i {
			event.Headers = append(event.Headers, relay.Header{Name: fmt.Sprint("h", n), Value: texts[n]})
		}
		event.Headers = append(event.Headers, relay.Header{Name: texts[i], Value: "named"})
		driver.Expect("accepted", event)
	}
	messages := testkit.Must(s.Read())(t)
	for _, event := range events {
		at := slices.IndexFunc(messages, func(message testbed.Message) bool { return message.Headers["id"] == event.ID })
		if at < 0 {
			t.Fatalf("%s did not arrive", event.ID)
		}
		got := messages[at]
		if !bytes.Equal(got.Body, event.Payload) || (got.Body == nil) != (event.Payload == nil) {
			t.Errorf("payload %#v arrived as %#v", event.Payload, got.Body)
		}
		for _, header := range append(event.Headers, relay.Header{Name: "aggregate_id", Value: event.AggregateID}, relay.Header{Name: "event_type", Value: event.Type}) {
			if value, found := got.Headers[header.Name]; !found || value != header.Value {
				t.Errorf("%s: header %q=%q arrived as %q", event.ID, header.Name, header.Value, value)
			}
		}
	}
}

// keepsOrder sends the fullest concurrent calls that the writer's limits allow.
func keepsOrder(t *testing.T, s Subject) {
	driver := Connect(t, s.Sink)
	window := ordering.New(ordering.Limits{Call: driver.Limits(), Calls: 4}, ordering.Checkpoint{}, nil)
	var committed []history.Event
	count := 3000
	if s.Slow {
		count = 80
	}
	for i, event := range Events(make([]string, count)...) {
		event.AggregateID = fmt.Sprint(i * i % 97)
		committed = append(committed, history.Event{ID: event.ID, Aggregate: event.AggregateID, Version: int64(i)})
		window.Add(ordering.Item{Event: event, Aggregate: uint64(i * i % 97), Lane: testkit.Must(driver.Lane(t.Context(), event))(t)})
	}
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	for !window.Idle() {
		var calls []*ordering.Call
		for call := window.Next(math.MaxInt); call != nil; call = window.Next(math.MaxInt) {
			calls = append(calls, call)
		}
		results := make([][]relay.Result, len(calls))
		var calling sync.WaitGroup
		for i, call := range calls {
			calling.Go(func() { results[i] = driver.Publish(ctx, call.Lane, call.Events) })
		}
		calling.Wait()
		for i, call := range calls {
			if window.Settle(call, results[i]) != nil {
				t.Fatalf("a call failed: %v", results[i])
			}
		}
	}
	if report := history.Check(committed, testbed.Deliveries(testkit.Must(s.Read())(t))); report.Err() != nil || report.Repeated > 0 {
		t.Fatal(report)
	}
}

func rejectsOnlyTheLargeEvent(t *testing.T, s Subject) {
	driver := Connect(t, s.Sink)
	events, outcomes, arrived := Events("a", "b", "c"), "accepted rejected accepted", "e1 e3"
	if driver.Limits().Serial {
		events, outcomes, arrived = Events("a", "a", "a"), "accepted rejected retry", "e1"
	}
	size := s.TooLarge
	if size == 0 {
		size, outcomes, arrived = 8<<20, "accepted", "e1 e2 e3"
	}
	events[1].Payload = bytes.Repeat([]byte("x"), size)
	driver.Expect(outcomes, events...)
	messages := testkit.Must(s.Read())(t)
	slices.SortFunc(messages, func(a, b testbed.Message) int { return strings.Compare(a.Headers["id"], b.Headers["id"]) })
	if got := IDs(messages); got != arrived {
		t.Fatalf("%s arrived, want %s", got, arrived)
	}
}

func keepsItsDeadline(t *testing.T, s Subject) {
	driver, events := Connect(t, s.Sink), Events("a", "a", "a")
	if !driver.Limits().Serial {
		events = events[:2]
	}
	driver.Expect("accepted", events[0])
	recoverSink := s.Hang()
	driver.Timeout = 200 * time.Millisecond
	driver.Expect("retry", events[1:]...)
	driver.Expect("retry", events[1:]...)
	recoverSink()
	driver.Timeout = 5 * time.Second
	// A retry may be shorter than the call that failed.
	for _, event := range events[1:] {
		testkit.Eventually(t, "the retry is accepted", func() bool {
			outcome := driver.Call(event)[0].Outcome
			if outcome == relay.Broken {
				driver = Connect(t, s.Sink)
			}
			return outcome == relay.Accepted
		})
	}
	messages := testkit.Must(s.Read())(t)
	if s.Repeats {
		// An attempt that timed out may be stored at any time, so only first deliveries count.
		seen := map[string]int{}
		messages = slices.DeleteFunc(messages, func(message testbed.Message) bool {
			seen[message.Headers["id"]]++
			return seen[message.Headers["id"]] > 1
		})
	}
	if got := IDs(messages); got != "e1 e2 e3"[:3*len(events)-1] {
		t.Fatalf("%s arrived, want each event once", got)
	}
}
