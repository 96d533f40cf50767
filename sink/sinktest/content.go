package sinktest

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// This file has the rules on what a message holds.

// roundTrip sends the events, and returns what the destination then holds.
func (s *session) roundTrip(events ...*relay.Event) []Message {
	s.t.Helper()
	w := s.connect()
	w.send(events...)
	w.checkpoint()
	messages := s.read()
	if len(messages) != len(events) {
		s.fail("%d events were accepted, and the destination has [%s]", len(events), idsOf(messages))
	}
	return messages
}

func testFields(s *session) {
	event := newEvents("42")[0]
	event.Headers = []relay.Header{{Name: "tenant", Value: "acme"}, {Name: "id", Value: "forged"}, {Name: "sequence", Value: "forged"}}
	want := map[string]string{
		"id": "e1", "aggregate_type": "flight", "aggregate_id": "42", "event_type": "Booked",
		"time": "2026-03-01T10:34:56.78Z", "sequence": "000001", "tenant": "acme",
	}
	got := s.roundTrip(event)[0]
	if !maps.Equal(got.Headers, want) {
		s.fail("got the headers %q, want %q", got.Headers, want)
	}
	if !bytes.Equal(got.Body, event.Payload) {
		s.fail("got the body %q, want %q", got.Body, event.Payload)
	}
}

func testReplays(s *session) {
	events := newEvents("1", "2")
	events[0].Replay = "r1"
	for _, event := range events {
		event.Headers = []relay.Header{{Name: "replay", Value: "forged"}}
	}
	got := map[string]string{}
	for _, message := range s.roundTrip(events...) {
		got[message.Headers["aggregate_id"]] = message.Headers["replay"]
	}
	if want := map[string]string{"1": "r1", "2": ""}; !maps.Equal(got, want) {
		s.fail("by aggregate, the header replay is %q, want %q", got, want)
	}
}

func testTraceContext(s *session) {
	const parent, state = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", "a=1,b=2"
	event := newEvents("42")[0]
	for n := range 12 {
		event.Headers = append(event.Headers, relay.Header{Name: fmt.Sprint("h", n), Value: "x"})
	}
	event.Headers = append(event.Headers, relay.Header{Name: "tracestate", Value: state}, relay.Header{Name: "traceparent", Value: parent})
	if got := s.roundTrip(event)[0].Headers; got["traceparent"] != parent || got["tracestate"] != state {
		s.fail("got the headers %q", got)
	}
}

// awkwardEvents have values that some transport refuses or alters. Each text is an aggregate id, a type, a header's name and a header's value.
func awkwardEvents(avoid []string) []*relay.Event {
	avoided := func(value string) bool {
		return slices.ContainsFunc(avoid, func(text string) bool { return strings.Contains(value, text) })
	}
	texts := slices.DeleteFunc([]string{
		"", " ", "a key", strings.Repeat("k", 129), "é\u2028<&>\"\\", "\x1b[2J\x00\r\n\u009b", "\uffff\ufffe",
		"aws.x", "a..b", "headers", "encoding", "😀",
	}, avoided)
	payloads := slices.DeleteFunc([][]byte{
		nil, {}, {0, 0xff, 0xfe}, []byte("plain\ntext"), []byte(`{"n":12345678901234567890.10,"s":"é<"}`), []byte(`{"n":1,"s":"é<"}`),
		[]byte("\"\xff\""), []byte("\uffff"),
	}, func(payload []byte) bool { return avoided(string(payload)) })

	events := newEvents(texts...)
	for i, event := range events {
		event.Type = texts[i]
		event.Payload = payloads[i%len(payloads)]
		for n := range i {
			event.Headers = append(event.Headers, relay.Header{Name: fmt.Sprint("h", n), Value: texts[n]})
		}
		event.Headers = append(event.Headers, relay.Header{Name: texts[i], Value: "named"})
	}
	return events
}

func testValues(s *session) {
	w := s.connect()
	var accepted []*relay.Event
	for _, event := range awkwardEvents(s.subject.Avoid) {
		lane, err := w.tryLane(event)
		result := relay.ResultOf(err)
		if err == nil {
			result = w.startCall(patience, lane, []*relay.Event{event})()[0]
		}
		switch {
		case result.Outcome == relay.Accepted:
			accepted = append(accepted, event)
		case result.Outcome != relay.Rejected || !s.subject.MayReject:
			s.fail("the event with the headers %q and the payload %q has the outcome %s: %v\n"+
				"If the destination cannot hold such a value, reject the event and set Subject.MayReject.",
				event.Headers, event.Payload, result.Outcome, result.Err)
		}
	}
	w.checkpoint()
	messages := s.read()
	if len(messages) != len(accepted) {
		s.fail("%d events were accepted, and the destination has [%s]", len(accepted), idsOf(messages))
	}
	for _, event := range accepted {
		at := slices.IndexFunc(messages, func(message Message) bool { return message.Headers["id"] == event.ID })
		if at < 0 {
			s.fail("event %s did not arrive", event.ID)
		}
		s.expectSameValues(event, messages[at])
	}
}

func (s *session) expectSameValues(event *relay.Event, got Message) {
	s.t.Helper()
	if !bytes.Equal(got.Body, event.Payload) || (got.Body == nil) != (event.Payload == nil) {
		s.fail("the payload %#v arrived as %#v", event.Payload, got.Body)
	}
	fields := []relay.Header{{Name: "aggregate_id", Value: event.AggregateID}, {Name: "event_type", Value: event.Type}}
	for _, header := range slices.Concat(fields, event.Headers) {
		value, found := got.Headers[header.Name]
		if !found {
			s.fail("the header %q=%q of event %s did not arrive", header.Name, header.Value, event.ID)
		}
		if value != header.Value {
			s.fail("the header %q=%q of event %s arrived as %q", header.Name, header.Value, event.ID, value)
		}
	}
}
