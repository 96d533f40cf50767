package outboxrow

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
	"unsafe"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

// Row is the values of an outbox row. Nil is NULL.
type Row struct {
	ID, AggregateType, AggregateID, EventType, Payload, Headers []byte
	// HeadersUnread is set if the headers were too large to load.
	HeadersUnread bool
	// Time is the row's own. If it is not usable, the event has the Fallback, or else the present time.
	Time, Fallback time.Time

	// ZoneOffset is what was taken off a timestamp to get Time. A derived id must not depend on it.
	ZoneOffset time.Duration
	// needsHeaders is set if the headers name the aggregate. Headers in no known form are then an error.
	needsHeaders bool
}

// HasTime reports whether the row's own time is usable.
func (r *Row) HasTime() bool { return UsableTime(r.Time) }

func (r *Row) parseHeaders() ([]relay.Header, error) {
	if r.HeadersUnread {
		return nil, errHeadersUnread
	}
	return parseHeaders(r.Headers, r.needsHeaders)
}

// OwnAggregate is the aggregate id of an event whose key is NULL. An id that is a number could be another aggregate's key.
func OwnAggregate(id string) string {
	if strings.Trim(id, "0123456789") == "" {
		return dedupe.EventID("no key", id)
	}
	return id
}

// StandInID is the id of a stub whose own id could not be read.
func StandInID(aggregateType, aggregateID, eventType string, written time.Time) string {
	return dedupe.EventID(aggregateType, aggregateID, eventType, string(format.AppendTime(nil, written)), "")
}

// Decoded is the result of decoding a row.
type Decoded struct {
	// Event has as much as could be read. It may be sent only if Err is nil; otherwise the caller makes a Stub.
	Event *relay.Event
	Err   error
	// AllHeaders is set if Event has every header of the row.
	AllHeaders bool
}

// Decode copies the row into an event.
func (r *Row) Decode(sequence []byte, mark relay.Mark) Decoded {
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
		written := format.AppendTime(nil, r.Time.Add(r.ZoneOffset))
		event.ID = dedupe.EventID(event.AggregateType, event.AggregateID, event.Type, string(written), string(r.Payload))
	}
	if r.AggregateID == nil {
		event.AggregateID = OwnAggregate(event.ID)
	}
	if !r.HasTime() {
		event.Time = r.Fallback
	}
	if event.Time.IsZero() {
		event.Time = time.Now().UTC()
	}
	var err error
	if event.Headers, err = r.parseHeaders(); err != nil {
		return Decoded{Event: event, Err: err}
	}
	if r.AggregateType == nil || r.EventType == nil {
		err = errors.New("its aggregate_type or event_type is NULL")
	}
	return Decoded{Event: event, Err: err, AllHeaders: true}
}

// TooLarge is the error of an event that is larger than max_event_size.
func TooLarge(size, limit int) error {
	return fmt.Errorf("it has at least %d bytes and max_event_size is %d", size, limit)
}

// ErrNotUTF8 is the error of a row that has a character with no UTF-8 equivalent.
var ErrNotUTF8 = errors.New("its text cannot be read as UTF-8")

// DropInvalidText fails the event with ErrNotUTF8, and removes the text that is not UTF-8. The valid names
// stay, so that the stub holds back its own aggregate. With binaryKey, the aggregate's id may have any bytes.
func (d *Decoded) DropInvalidText(binaryKey bool) {
	event := d.Event
	for _, name := range [...]*string{&event.AggregateType, &event.AggregateID, &event.Type} {
		if !utf8.ValidString(*name) && (name != &event.AggregateID || !binaryKey) {
			*name = ""
		}
	}
	if !utf8.ValidString(event.ID) {
		event.ID = StandInID(event.AggregateType, event.AggregateID, event.Type, event.Time)
	}
	event.Headers = slices.DeleteFunc(event.Headers, func(header relay.Header) bool { return !utf8.ValidString(header.Value) })
	d.AllHeaders = false
	d.Err = ErrNotUTF8
}

// Shorten returns a copy of as much of a name as a stub keeps. An aggregate whose name
// is cut short is no longer held back, but all its events are rejected for that name.
func Shorten(name string) string { return strings.Clone(name[:min(len(name), relay.MaxKeySize)]) }

// Stub returns the event with Err as its fault. The stub has no payload, and shares no
// memory with the event. It keeps as many headers as fit, so that a filter can judge it.
func (d Decoded) Stub() *relay.Event {
	const maxHeaderBytes = 16 << 10
	event := d.Event
	stub := &relay.Event{
		ID: Shorten(event.ID), AggregateType: Shorten(event.AggregateType), AggregateID: Shorten(event.AggregateID), Type: Shorten(event.Type),
		Time: event.Time, Sequence: Shorten(event.Sequence), Mark: event.Mark, Origin: event.Origin,
		Fault: &relay.Fault{Err: d.Err, AllHeaders: d.AllHeaders},
	}
	room := maxHeaderBytes
	for _, header := range event.Headers {
		size := len(header.Name) + len(header.Value)
		if size > min(room, maxHeaderBytes/4) {
			stub.Fault.AllHeaders = false
			continue
		}
		room -= size
		stub.Headers = append(stub.Headers, relay.Header{Name: strings.Clone(header.Name), Value: strings.Clone(header.Value)})
	}
	return stub
}
