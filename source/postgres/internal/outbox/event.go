package outbox

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unsafe"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

// Row is an outbox row's columns, which a Conversion turns into an event's fields. Nil is NULL.
type Row struct {
	ID, AggregateType, AggregateID, EventType, Payload, Headers []byte
	// HeadersUnread is set if the headers were too large to load.
	HeadersUnread bool
	// Time is the row's own. If it is not usable, the event has the Fallback, or else the present time.
	Time, Fallback time.Time

	// zoneOffset is what was taken off a timestamp to get Time. A derived id must not depend on it.
	zoneOffset time.Duration
	// needsHeaders is set if they name the aggregate. Headers in no known form are then a defect.
	needsHeaders bool
}

// HasTime reports whether the row's own time is usable.
func (r *Row) HasTime() bool { return usableTime(r.Time) }

func (r *Row) parseHeaders() ([]relay.Header, error) {
	if r.HeadersUnread {
		return nil, errHeadersUnread
	}
	return parseHeaders(r.Headers, r.needsHeaders)
}

// ownAggregate is the aggregate id of an event whose key is NULL. An id that is a number could be another aggregate's key.
func ownAggregate(id string) string {
	if strings.Trim(id, "0123456789") == "" {
		return dedupe.EventID("no key", id)
	}
	return id
}

// Event copies the row into an event. With an error, the event is only good for a stub.
func (r *Row) Event(sequence []byte, mark relay.Mark) (*relay.Event, error) {
	// One allocation holds all the bytes; nothing writes to it afterwards.
	buffer := make([]byte, 0, len(r.ID)+len(r.AggregateType)+len(r.AggregateID)+len(r.EventType)+len(sequence)+len(r.Payload))
	keep := func(value []byte) string {
		buffer = append(buffer, value...)
		return unsafe.String(unsafe.SliceData(buffer[len(buffer)-len(value):]), len(value)) //nolint:gosec // See above.
	}
	event := &relay.Event{
		ID:            keep(r.ID),
		AggregateType: keep(r.AggregateType),
		AggregateID:   keep(r.AggregateID),
		Type:          keep(r.EventType),
		Sequence:      keep(sequence),
		Time:          r.Time,
		Mark:          mark,
	}
	if r.Payload != nil {
		event.Payload = buffer[len(buffer):cap(buffer)]
		copy(event.Payload, r.Payload)
	}
	if len(r.ID) == 0 {
		event.ID = dedupe.EventID(event.AggregateType, event.AggregateID, event.Type, string(format.AppendTime(nil, r.Time.Add(r.zoneOffset))), string(r.Payload))
	}
	if r.AggregateID == nil {
		event.AggregateID = ownAggregate(event.ID)
	}
	if !r.HasTime() {
		if event.Time = r.Fallback; event.Time.IsZero() {
			event.Time = time.Now().UTC()
		}
	}
	var err error
	if event.Headers, err = r.parseHeaders(); err != nil {
		return event, err
	}
	event.AllHeaders = true
	if r.AggregateType == nil || r.EventType == nil {
		return event, errors.New("its aggregate_type or event_type is NULL")
	}
	return event, nil
}

// TooLarge is the defect of an event past max_event_size.
func TooLarge(size, limit int) error {
	return fmt.Errorf("it has at least %d bytes and max_event_size is %d", size, limit)
}

// stubHeaderBytes bounds the headers that a stub keeps.
const stubHeaderBytes = 16 << 10

// Stub has no payload, and shares no memory with the event. It keeps as many headers as fit, for a filter to judge it by.
func Stub(event *relay.Event, defect error) *relay.Event {
	// An aggregate whose name is cut short is no longer held back, but all its events are rejected for that name.
	short := func(text string) string { return strings.Clone(text[:min(len(text), relay.MaxKeySize)]) }
	stub := &relay.Event{
		ID: short(event.ID), AggregateType: short(event.AggregateType), AggregateID: short(event.AggregateID), Type: short(event.Type),
		Time: event.Time, Sequence: short(event.Sequence), Mark: event.Mark, Fault: &relay.Fault{Err: defect}, AllHeaders: event.AllHeaders, Origin: event.Origin,
	}
	room := stubHeaderBytes
	for _, header := range event.Headers {
		size := len(header.Name) + len(header.Value)
		if size > min(room, stubHeaderBytes/4) {
			stub.AllHeaders = false
			continue
		}
		room -= size
		stub.Headers = append(stub.Headers, relay.Header{Name: strings.Clone(header.Name), Value: strings.Clone(header.Value)})
	}
	return stub
}
