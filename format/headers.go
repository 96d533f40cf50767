package format

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/relay/relay"
)

// The names of relay's own headers.
const (
	HeaderID            = "id"
	HeaderAggregateType = "aggregate_type"
	HeaderAggregateID   = "aggregate_id"
	HeaderEventType     = "event_type"
	HeaderTime          = "time"
	HeaderSequence      = "sequence"
	HeaderReplay        = "replay"
)

// Reserved reports whether a writer's header of this name would pass for one of relay's.
func Reserved(name string) bool {
	switch name {
	case HeaderID, HeaderAggregateType, HeaderAggregateID, HeaderEventType, HeaderTime, HeaderSequence, HeaderReplay:
		return true
	}
	return false
}

// standardHeaders returns relay's own headers and then the writer's, in the buffer's memory.
func (b *Buffer) standardHeaders(event *relay.Event, binding Binding) []relay.Header {
	if binding == NoHeaders {
		return nil
	}
	const ownHeaders = 8 // Seven of relay's, and one that Debezium's format may add.
	b.headers = slices.Grow(b.headers[:0], ownHeaders+len(event.Headers))
	headers := b.headers
	headers = append(headers,
		relay.Header{Name: HeaderID, Value: event.ID},
		relay.Header{Name: HeaderAggregateType, Value: event.AggregateType})
	if binding != Kafka {
		headers = append(headers, relay.Header{Name: HeaderAggregateID, Value: Text(event.AggregateID)})
	}
	headers = append(headers,
		relay.Header{Name: HeaderEventType, Value: event.Type},
		relay.Header{Name: HeaderTime, Value: b.timeText(event.Time)},
		relay.Header{Name: HeaderSequence, Value: event.Sequence})
	if event.Replay != "" {
		headers = append(headers, relay.Header{Name: HeaderReplay, Value: event.Replay})
	}
	for _, header := range event.Headers {
		if !Reserved(header.Name) {
			headers = append(headers, header)
		}
	}
	return headers
}

// timeText formats a time in the buffer's memory.
func (b *Buffer) timeText(t time.Time) string {
	start := len(b.times)
	b.times = AppendTime(slices.Grow(b.times, len(time.RFC3339Nano)), t)
	return unsafe.String(&b.times[start], len(b.times)-start) //nolint:gosec // The bytes stay as they are until Reset.
}

func headerValue(headers []relay.Header, name string) (value string, found bool) {
	for _, header := range headers {
		if header.Name == name {
			return header.Value, true
		}
	}
	return "", false
}

// MissingHeader says why no event of a shape has the header, or returns "" if one may have it.
func MissingHeader(shape relay.Shape, name string) string {
	_, occurs := shape.Headers[name]
	switch {
	case occurs:
		return ""
	case IsChangeHeader(name):
		return fmt.Sprintf("only changes in the format debezium have the header %q", name)
	case shape.Headers == nil:
		return ""
	case len(shape.Headers) == 0:
		return fmt.Sprintf("with %s, events have no headers, so none has %q", shape.Cause, name)
	}
	possible := strings.Join(slices.Sorted(maps.Keys(shape.Headers)), ", ")
	return fmt.Sprintf("with %s, no event has the header %q, only %s", shape.Cause, name, possible)
}
