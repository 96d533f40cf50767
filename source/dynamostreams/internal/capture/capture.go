// Package capture turns DynamoDB's records into events. It does no I/O.
package capture

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

// Mode is a value of the key "capture".
type Mode string

// The modes; docs/reference/dynamodb.md describes them.
const (
	Attribute Mode = "attribute"
	Outbox    Mode = "outbox"
	Changes   Mode = "changes"
)

// Capture says which events a table's records hold.
type Capture struct {
	Mode  Mode
	Table string
	// Attribute holds an item's events, in the mode of that name.
	Attribute string
	// Untyped is for the mode Outbox. The zero value is Detect.
	Untyped Untyped
}

// Events returns a record's events, without marks. They share no memory with the record.
func (c Capture) Events(record *Record, generation uint32) []*relay.Event {
	if c.isOfAnotherTable(record) {
		return nil
	}
	b := builder{capture: c, record: record, values: converter{doubled: record.Origin == FromKinesis, err: record.err}}
	b.key = b.keyText()
	switch {
	case b.values.err != nil:
		b.add(b.newEvent(), false, func() []byte { return c.recordCopy(record) })
	case c.Mode == Changes:
		b.addChange()
	case c.Mode == Attribute:
		b.addNewEntries()
	case record.action == "insert" && !c.ignores(record):
		b.addEntry(record.after, func() []byte { return record.after.only(entryAttributes) })
	}
	for i, event := range b.events {
		event.Sequence = record.sequence(generation, i)
	}
	return b.events
}

// sequence is like relay.AppendSequence, with room for a longer number. It is the same for each copy of a change that Kinesis holds.
func (r *Record) sequence(generation uint32, index int) string {
	const prefix = len("00000001-1-")
	const zeros = "0000000000000000000000000000000000000000" // SequenceDigits of them
	phase := relay.PhaseStream
	var number string
	switch r.Origin {
	case FromScan:
		phase = relay.PhaseBackfill
	case FromKinesis:
		number = fmt.Sprint(r.Time.UnixMicro())
	case FromStreams:
		number = r.Sequence
	}
	short := relay.AppendSequence(make([]byte, 0, relay.SequenceSize), generation, phase, 0, uint32(index))
	return string(short[:prefix]) + zeros[len(number):] + number + string(short[len(short)-4:])
}

// Identity is equal for two records of one change, wherever they were read.
func (r *Record) Identity() string {
	if r.identity != "" {
		return r.identity
	}
	c := converter{doubled: r.Origin == FromKinesis}
	content := c.appendImage(nil, r.keys)
	content = c.appendImage(content, r.before)
	content = c.appendImage(content, r.after)
	if c.err != nil || r.err != nil {
		content = r.raw
	}
	when := r.Time.UnixMicro()
	if r.Origin == FromScan {
		when = r.Scan
	}
	r.identity = dedupe.EventID("dynamodb", r.action, fmt.Sprint(when), string(content))
	return r.identity
}

// builder makes the events of one record.
type builder struct {
	capture Capture
	values  converter
	record  *Record
	key     string
	events  []*relay.Event
}

// keyText is a lone partition key's text, or a JSON object if there is a sort key too.
func (b *builder) keyText() string {
	var only JSON
	for _, value := range b.record.keys.Members() {
		if only != nil {
			return string(b.values.appendMap(nil, b.record.keys, 0))
		}
		only = value
	}
	text, _ := b.values.text(only)
	return text
}

func (b *builder) newEvent() *relay.Event {
	event := &relay.Event{AggregateType: b.capture.Table, AggregateID: b.key, Time: b.record.Time}
	if event.Time.IsZero() {
		event.Time = time.Now().UTC()
	}
	return event
}

// add appends an event. If a value has failed to convert since the last event, it makes a stub, whose payload is the result of copied.
func (b *builder) add(event *relay.Event, allHeaders bool, copied func() []byte) {
	switch {
	case event.ID != "":
	case b.record.Origin == FromStreams:
		event.ID = dedupe.EventID("dynamodb", b.capture.Table, b.key, b.record.Sequence, b.record.eventID.Text(), fmt.Sprint(len(b.events)))
	default:
		event.ID = dedupe.EventID(b.capture.Table, b.record.Identity(), fmt.Sprint(len(b.events)))
	}
	if b.values.err != nil {
		where := fmt.Sprintf("record %.200s of table %s", b.record.Sequence, b.capture.Table)
		// An event that names its own aggregate does not carry the item's key.
		if event.AggregateID == b.key {
			where += fmt.Sprintf(", key %.200q", b.key)
		}
		event.Payload = copied()
		event.Fault = &relay.Fault{Err: fmt.Errorf("%s: %w", where, b.values.err), AllHeaders: allHeaders}
		b.values.err = nil
	}
	b.events = append(b.events, event)
}

func (b *builder) addChange() {
	event := b.newEvent()
	event.Type = b.record.action
	payload := append(make([]byte, 0, len(b.record.before)+len(b.record.after)+24), `{"before":`...)
	payload = append(b.values.appendImage(payload, b.record.before), `,"after":`...)
	event.Payload = append(b.values.appendImage(payload, b.record.after), '}')
	if b.record.expired {
		event.Headers = []relay.Header{{Name: "ttl", Value: "true"}}
	}
	b.add(event, true, func() []byte { return b.capture.recordCopy(b.record) })
}

// entries lists the attribute's one value, or its elements if it is a list.
func (c Capture) entries(image JSON) []JSON {
	attribute := image.Get(c.Attribute)
	switch kind, value := typed(attribute); {
	case attribute == nil, string(kind) == "NULL":
		return nil
	case string(kind) == "L" && value.is('['):
		return slices.Collect(value.Elements())
	}
	return []JSON{attribute}
}

// entryName identifies an entry by its id. An entry with none is identified by its content, so that it is rejected only once.
func (b *builder) entryName(entry JSON) (name string, hasID bool) {
	scratch := converter{doubled: b.values.doubled}
	if id, _ := scratch.text(entry.Get("M").Get("id")); id != "" {
		return "i" + id, true
	}
	return "c" + string(scratch.appendValue(nil, entry, 0)), false
}

func (b *builder) addNewEntries() {
	entries := b.capture.entries(b.record.after)
	if len(entries) == 0 {
		return
	}
	old := map[string]bool{}
	for _, entry := range b.capture.entries(b.record.before) {
		name, _ := b.entryName(entry)
		old[name] = true
	}
	for _, entry := range entries {
		name, hasID := b.entryName(entry)
		if old[name] {
			continue
		}
		if !hasID {
			b.values.failf("its attribute %q must be a map, or a list of maps, each with an id", b.capture.Attribute)
		}
		b.addEntry(entry.Get("M"), func() []byte { return entryCopy(entry) })
	}
}

// addEntry reads a map that has the outbox's column names.
func (b *builder) addEntry(columns JSON, copied func() []byte) {
	event := b.newEvent()
	allHeaders := columns.is('{')
	set := func(field *string, value JSON) {
		if text, present := b.values.text(value); present {
			*field = text
		}
	}
	for name, value := range columns.Members() {
		switch string(name.Bytes()) {
		case "id":
			set(&event.ID, value)
		case "aggregate_type":
			set(&event.AggregateType, value)
		case "aggregate_id":
			set(&event.AggregateID, value)
		case "event_type":
			set(&event.Type, value)
		case "payload":
			event.Payload = b.values.payload(value)
		case "headers":
			event.Headers = b.headers(value)
			allHeaders = b.values.err == nil
		case "created_at":
			if written, err := time.Parse(time.RFC3339Nano, value.Get("S").Text()); err == nil && written.Year() > 1 && written.UTC().Year() <= 9999 {
				event.Time = written
			}
		}
	}
	if event.Type == "" {
		b.values.failf("its event has no event_type")
	}
	b.add(event, allHeaders, copied)
}

func (b *builder) headers(attribute JSON) []relay.Header {
	kind, values := typed(attribute)
	if string(kind) != "M" && string(kind) != "NULL" {
		b.values.failf("its event's headers are not a map")
	}
	var headers []relay.Header
	for name, value := range values.Members() {
		if len(headers) == relay.MaxHeaders {
			b.values.failf("its event has more than %d headers", relay.MaxHeaders)
			return nil
		}
		if text, present := b.values.text(value); present && !format.IsChangeHeader(name.Text()) {
			headers = append(headers, relay.Header{Name: name.Text(), Value: text})
		}
	}
	slices.SortFunc(headers, func(x, y relay.Header) int { return strings.Compare(x.Name, y.Name) })
	return headers
}

// CompareSequences orders two sequence numbers, which are too long for an integer.
func CompareSequences(a, b string) int {
	a, b = strings.TrimLeft(a, "0"), strings.TrimLeft(b, "0")
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}
