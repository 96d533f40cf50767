package outbox

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unsafe"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/internal/wire"
)

// Row is an outbox row's columns as Postgres prints them. Nil is NULL.
type Row struct {
	ID, AggregateType, AggregateID, EventType, Payload, Headers []byte
	Time                                                        time.Time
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
		event.ID = dedupe.EventID(event.AggregateType, event.AggregateID, event.Type, string(wire.AppendTime(nil, r.Time)), string(r.Payload))
	}
	var err error
	if event.Headers, err = ParseHeaders(r.Headers); err != nil {
		return event, err
	}
	event.AllHeaders = true
	if r.AggregateType == nil || r.AggregateID == nil || r.EventType == nil {
		return event, errors.New("its aggregate_type, aggregate_id or event_type is NULL")
	}
	if year := r.Time.Year(); r.Time.IsZero() || year < 1 || year > 9999 {
		return event, errors.New("its created_at is NULL, infinite or outside the years 1 to 9999")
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
	short := func(text string) string { return strings.Clone(text[:min(len(text), wire.LongestKey)]) }
	stub := &relay.Event{
		ID: short(event.ID), AggregateType: short(event.AggregateType), AggregateID: short(event.AggregateID), Type: short(event.Type),
		Time: event.Time, Sequence: short(event.Sequence), Mark: event.Mark, Defect: defect, AllHeaders: event.AllHeaders, Origin: event.Origin,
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

// UnreadHeaders stands in for headers that were not loaded. It is no JSON, so it is not taken for a row that has none.
const UnreadHeaders = "?"

// headersError means that nothing is known of a row's headers.
type headersError struct{ error }

var (
	errHeadersShape = headersError{errors.New("its headers are not a JSON object")}
	errHeadersCount = headersError{fmt.Errorf("it has more than %d headers", wire.MostHeaders)}
	errHeadersDepth = headersError{fmt.Errorf("its headers are nested more than %d deep", wire.DeepestJSON)}
)

// ParseHeaders reads a JSON object, keeping its order. A string is taken as it
// is, a null is left out, and any other value becomes its JSON text.
func ParseHeaders(text []byte) ([]relay.Header, error) {
	if len(text) == 0 || string(text) == "null" {
		return nil, nil
	}
	if _, tooDeep := wire.Shallow(text); tooDeep {
		return nil, errHeadersDepth
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	if opening, err := decoder.Token(); err != nil || opening != json.Delim('{') {
		return nil, errHeadersShape
	}
	var headers []relay.Header
	for decoder.More() {
		key, err := decoder.Token()
		name, isName := key.(string)
		var value json.RawMessage
		if err != nil || !isName || decoder.Decode(&value) != nil {
			return nil, errHeadersShape
		}
		if string(value) == "null" || wire.IsChangeHeader(name) {
			continue
		}
		if len(headers) == wire.MostHeaders {
			return nil, errHeadersCount
		}
		header := relay.Header{Name: name}
		if value[0] != '"' || json.Unmarshal(value, &header.Value) != nil {
			header.Value = string(value)
		}
		headers = append(headers, header)
	}
	if _, err := decoder.Token(); err != nil {
		return nil, errHeadersShape
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return nil, errHeadersShape
	}
	return headers, nil
}
