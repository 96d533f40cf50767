package outbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/relay/relay"
)

// Envelope is what another tool's relay does to a row, beyond picking its columns.
type Envelope int

const (
	// NoEnvelope sends the payload as it is.
	NoEnvelope Envelope = iota
	// Watermill unwraps the message that its forwarder's publisher put in the payload.
	Watermill
	// Eventuate wraps the payload and the headers, as its consumers expect.
	Eventuate
)

// watermillIDHeader is where Watermill's subscribers look for a message's UUID.
const watermillIDHeader = "_watermill_message_uuid"

func (l *Layout) convert(row *Row) error {
	switch l.envelope {
	case Watermill:
		return l.unwrapWatermill(row)
	case Eventuate:
		return wrapEventuate(row)
	default:
		return nil
	}
}

func (l *Layout) unwrapWatermill(row *Row) error {
	var wrapped struct {
		Topic    string          `json:"destination_topic"`
		UUID     string          `json:"uuid"`
		Payload  []byte          `json:"payload"`
		Metadata json.RawMessage `json:"metadata"`
	}
	// The decoder's own error could quote the payload.
	if json.Unmarshal(row.Payload, &wrapped) != nil || wrapped.Topic == "" {
		return errors.New("its payload is not the JSON envelope of Watermill's forwarder, with a destination_topic and a payload in base64")
	}
	if wrapped.UUID != "" {
		row.ID = []byte(wrapped.UUID)
	}
	if l.topicIsType {
		row.AggregateType = []byte(wrapped.Topic)
	}
	row.Payload, row.Headers, row.HeadersUnread = wrapped.Payload, wrapped.Metadata, false
	return nil
}

func wrapEventuate(row *Row) error {
	headers, err := row.parseHeaders()
	if err != nil {
		return err
	}
	wrapped := struct {
		Payload string            `json:"payload"`
		Headers map[string]string `json:"headers"`
	}{string(row.Payload), make(map[string]string, len(headers))}
	for _, header := range headers {
		wrapped.Headers[header.Name] = header.Value
	}
	if row.Payload, err = json.Marshal(wrapped); err != nil {
		return fmt.Errorf("it cannot be wrapped for Eventuate: %w", err)
	}
	return nil
}

// addTraceContext reads what Java's Properties.store wrote. It escapes only punctuation in these two values.
func addTraceContext(event *relay.Event, properties string) {
	for line := range strings.Lines(properties) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), "="); value != "" && (name == "traceparent" || name == "tracestate") {
			setHeader(event, name, strings.ReplaceAll(value, `\`, ""))
		}
	}
}
