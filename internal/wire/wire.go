// Package wire turns events into the bytes and headers that consumers see.
package wire

import (
	"bytes"
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
)

// The names of relay's own headers.
const (
	ID            = "id"
	AggregateType = "aggregate_type"
	AggregateID   = "aggregate_id"
	EventType     = "event_type"
	Time          = "time"
	Sequence      = "sequence"
	Replay        = "replay"
)

// Reserved reports whether a writer's header of this name would pass for one of relay's.
func Reserved(name string) bool {
	switch name {
	case ID, AggregateType, AggregateID, EventType, Time, Sequence, Replay:
		return true
	}
	return false
}

// AppendTime appends t in RFC 3339 and UTC.
func AppendTime(buffer []byte, t time.Time) []byte {
	return t.UTC().AppendFormat(buffer, time.RFC3339Nano)
}

func envelopeBody(event *relay.Event) []byte {
	body := envelope{
		ID:            event.ID,
		AggregateType: event.AggregateType,
		AggregateID:   Text(event.AggregateID),
		EventType:     event.Type,
		Time:          string(AppendTime(nil, event.Time)),
		Sequence:      event.Sequence,
		Headers:       make(map[string]string, len(event.Headers)),
	}
	for _, header := range event.Headers {
		if header.Name != Replay {
			body.Headers[header.Name] = header.Value
		}
	}
	if event.Replay != "" {
		body.Headers[Replay] = event.Replay
	}
	switch {
	case event.Payload == nil:
		body.Payload = json.RawMessage("null")
	case isJSON(event.Payload):
		body.Payload = event.Payload
	default:
		body.PayloadBase64 = event.Payload
	}
	return JSON(body)
}

func isJSON(payload []byte) bool {
	_, tooDeep := Shallow(payload)
	return !tooDeep && utf8.Valid(payload) && json.Valid(payload)
}

type envelope struct {
	ID            string            `json:"id"`
	AggregateType string            `json:"aggregate_type"`
	AggregateID   string            `json:"aggregate_id"`
	EventType     string            `json:"event_type"`
	Time          string            `json:"time"`
	Sequence      string            `json:"sequence"`
	Headers       map[string]string `json:"headers"`
	Payload       json.RawMessage   `json:"payload,omitzero"`
	PayloadBase64 []byte            `json:"payload_base64,omitzero"`
}

// JSON encodes a value on one line. Characters that a terminal would obey or
// that SQS refuses are escaped, and every other one is left as it is.
func JSON[T envelope | map[string]string | map[string]json.RawMessage | string](value T) []byte {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		panic(err) // Strings and checked JSON always encode.
	}
	return EscapeJSON(bytes.TrimSuffix(buffer.Bytes(), []byte("\n")))
}

// EscapeJSON escapes the characters that JSON's encoders leave, but that a terminal would obey or SQS refuse.
func EscapeJSON(text []byte) []byte {
	if !bytes.ContainsFunc(text, needsEscape) {
		return text
	}
	escaped := make([]byte, 0, len(text)+16)
	for _, char := range string(text) {
		if needsEscape(char) {
			escaped = fmt.Appendf(escaped, `\u%04x`, char)
		} else {
			escaped = utf8.AppendRune(escaped, char)
		}
	}
	return escaped
}

// needsEscape matches only characters that JSON allows nowhere but in strings.
func needsEscape(char rune) bool {
	return char >= 0x7f && (char <= 0x9f || char == 0xfffe || char == 0xffff)
}
