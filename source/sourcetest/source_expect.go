package sourcetest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/relay/relay"
)

func (s *sourceTest) expectJSONObject(position relay.Position) {
	s.Helper()
	var object map[string]json.RawMessage
	if json.Unmarshal([]byte(position), &object) != nil || object == nil {
		s.under("a position is a JSON object").Fatalf("the source returned the position %q", position)
	}
}

func (s *sourceTest) expectValidBatch(batch relay.Batch) {
	s.Helper()
	s.expectJSONObject(batch.Position)
	footprint := 0
	for _, event := range batch.Events {
		footprint += event.Footprint()
		if prefix := fmt.Sprintf("%08x-", generation); !strings.HasPrefix(event.Sequence, prefix) {
			s.under("a Sequence begins with ReadOptions.Generation, as AppendSequence writes it").
				Fatalf("event %s has the sequence %q, want one that begins with %q", event.ID, event.Sequence, prefix)
		}
		if event.Fault == nil && (event.ID == "" || event.Time.IsZero()) {
			s.under("every event has an ID and a Time").Fatalf("an event has the id %q and the time %s", event.ID, event.Time)
		}
	}
	if len(batch.Events) > 1 && footprint > batchBytes {
		s.under("the Footprint of a batch of several events is at most ReadOptions.BatchBytes").
			Fatalf("a batch of %d events takes %d bytes, and BatchBytes is %d", len(batch.Events), footprint, batchBytes)
	}
}

// committedOnly leaves out the events that no Commit caused.
func (s *sourceTest) committedOnly(events []*relay.Event) []*relay.Event {
	return slices.DeleteFunc(slices.Clone(events), func(event *relay.Event) bool { return s.committedID(event) == "" })
}

// expectEvents checks that got has each wanted event once, whole and in its aggregate's order, and no other.
func (s *sourceTest) expectEvents(got []*relay.Event, want []relay.Event) {
	s.Helper()
	got = s.committedOnly(got)
	// places has the index in want of each event in got.
	var places []int
	for _, event := range got {
		id := s.committedID(event)
		place := slices.IndexFunc(want, func(wanted relay.Event) bool { return wanted.ID == id })
		switch {
		case place < 0:
			s.Fatalf("the source returned event %s, which was never committed or lies before the position", id)
		case slices.Contains(places, place):
			s.Fatalf("the source returned event %s twice", id)
		}
		s.expectWhole(event, want[place])
		places = append(places, place)
	}
	for place, wanted := range want {
		if !slices.Contains(places, place) {
			s.Fatalf("the source did not return event %s, and returned %d of %d events", wanted.ID, len(got), len(want))
		}
	}
	for later := range got {
		for earlier := range later {
			s.expectDistinct(got[earlier], got[later])
			if want[places[earlier]].AggregateID == want[places[later]].AggregateID {
				s.expectInOrder(got[earlier], got[later], places[earlier] < places[later])
			}
		}
	}
}

func (s *sourceTest) expectWhole(got *relay.Event, want relay.Event) {
	s.Helper()
	t := s.under("a source returns an event as it was committed, and does not change it afterwards")
	switch {
	case got.Fault != nil:
		t.Fatalf("event %s is a stub: %v", want.ID, got.Err())
	case s.fixture.Identify != nil:
	case got.AggregateType != want.AggregateType || got.AggregateID != want.AggregateID || got.Type != want.Type:
		t.Fatalf("event %s has the aggregate %s %s and the type %s, want %s %s and %s",
			want.ID, got.AggregateType, got.AggregateID, got.Type, want.AggregateType, want.AggregateID, want.Type)
	case !sameJSON(got.Payload, want.Payload):
		t.Fatalf("event %s has the payload %.80q, want %.80q", want.ID, got.Payload, want.Payload)
	}
}

func (s *sourceTest) expectDistinct(a, b *relay.Event) {
	s.Helper()
	if a.Mark == b.Mark || a.ID == b.ID {
		s.under("no two events have the same ID or the same Mark").Fatalf("event %s has the mark %v, and event %s has %v", a.ID, a.Mark, b.ID, b.Mark)
	}
}

// expectInOrder takes two events of one aggregate in the order in which they were read.
func (s *sourceTest) expectInOrder(earlier, later *relay.Event, committedInThatOrder bool) {
	s.Helper()
	if !committedInThatOrder {
		s.under("an aggregate's events come in the order in which they were committed").
			Fatalf("event %s came before event %s", s.committedID(earlier), s.committedID(later))
	}
	if earlier.Sequence >= later.Sequence || len(earlier.Sequence) != len(later.Sequence) {
		s.under("the sequences of an aggregate's events have one width, and rise bytewise").
			Fatalf("event %s has the sequence %q after %q", later.ID, later.Sequence, earlier.Sequence)
	}
}

// expectSame compares two readings of the same events, both of which have passed expectEvents.
func (s *sourceTest) expectSame(first, second []*relay.Event, what string, part func(*relay.Event) string) {
	s.Helper()
	known := map[string]string{}
	for _, event := range s.committedOnly(first) {
		known[s.committedID(event)] = part(event)
	}
	for _, event := range s.committedOnly(second) {
		if id := s.committedID(event); part(event) != known[id] {
			s.Fatalf("event %s had the %s %s, and now has %s", id, what, known[id], part(event))
		}
	}
}

func idOf(event *relay.Event) string       { return event.ID }
func markOf(event *relay.Event) string     { return fmt.Sprint(event.Mark) }
func sequenceOf(event *relay.Event) string { return event.Sequence }

func sameJSON(a, b []byte) bool {
	var first, second any
	return json.Unmarshal(a, &first) == nil && json.Unmarshal(b, &second) == nil && reflect.DeepEqual(first, second)
}

// reverseKeys rewrites valid JSON with the keys of every object in reverse order, and with spaces as Postgres prints jsonb.
func reverseKeys(value []byte) []byte {
	decoder := json.NewDecoder(bytes.NewReader(value))
	opening, _ := decoder.Token() // No call on valid JSON fails.
	isObject := opening == json.Delim('{')
	if !isObject && opening != json.Delim('[') {
		return value
	}
	var members []string
	for decoder.More() {
		var label string
		if isObject {
			key, _ := decoder.Token()
			quoted, _ := json.Marshal(key)
			label = string(quoted) + ": "
		}
		var member json.RawMessage
		_ = decoder.Decode(&member)
		members = append(members, label+string(reverseKeys(member)))
	}
	if !isObject {
		return []byte("[" + strings.Join(members, ", ") + "]")
	}
	slices.Reverse(members)
	return []byte("{" + strings.Join(members, ", ") + "}")
}
