package testbed

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/internal/testkit/history"
)

// Message is an event as a consumer decodes it by following docs/sinks.md.
// The decoders share no code with the encoders that they check.
type Message struct {
	// Headers has relay's own, including aggregate_id, and the writer's.
	Headers map[string]string
	// Body is nil for a NULL payload.
	Body []byte
}

// Deliveries is what the history checker needs of messages.
func Deliveries(messages []Message) []history.Delivery {
	deliveries := make([]history.Delivery, len(messages))
	for i, message := range messages {
		deliveries[i] = message.Delivery()
	}
	return deliveries
}

// Delivery is what the history checker needs of the message.
func (m Message) Delivery() history.Delivery {
	return history.Delivery{ID: m.Headers["id"], Aggregate: m.Headers["aggregate_id"], Sequence: m.Headers["sequence"]}
}

// KafkaMessage lets the last header of a name win, as most consumers do.
func KafkaMessage(record *kgo.Record) Message {
	message := Message{Headers: map[string]string{"aggregate_id": string(record.Key)}, Body: record.Value}
	for _, header := range record.Headers {
		message.Headers[header.Key] = string(header.Value)
	}
	return message
}

// SQSMessage undoes the encoding of the body and the packing of attributes.
func SQSMessage(body string, attributes map[string]string) (message Message, err error) {
	message = Message{Headers: maps.Clone(attributes), Body: []byte(body)}
	delete(message.Headers, "encoding")
	delete(message.Headers, "headers")
	switch attributes["encoding"] {
	case "null":
		message.Body = nil
	case "empty":
		message.Body = []byte{}
	case "base64":
		message.Body, err = base64.StdEncoding.DecodeString(body)
	}
	if packed, found := attributes["headers"]; found && err == nil {
		err = json.Unmarshal([]byte(packed), &message.Headers)
	}
	return message, err
}

// EnvelopeMessages decodes whole lines of `format: envelope`.
func EnvelopeMessages(lines string) ([]Message, error) {
	var messages []Message
	for line := range strings.Lines(lines) {
		if !strings.HasSuffix(line, "\n") {
			break
		}
		var envelope struct {
			ID, Time, Sequence string
			AggregateType      string `json:"aggregate_type"`
			AggregateID        string `json:"aggregate_id"`
			EventType          string `json:"event_type"`
			Headers            map[string]string
			Payload            json.RawMessage
			PayloadBase64      []byte `json:"payload_base64"`
		}
		if err := json.Unmarshal([]byte(line), &envelope); err != nil || envelope.Headers == nil {
			return nil, fmt.Errorf("not an envelope: %q", line)
		}
		message := Message{Headers: envelope.Headers, Body: envelope.PayloadBase64}
		if envelope.Payload != nil && string(envelope.Payload) != "null" {
			message.Body = envelope.Payload
		}
		maps.Copy(message.Headers, map[string]string{
			"id": envelope.ID, "aggregate_type": envelope.AggregateType, "aggregate_id": envelope.AggregateID,
			"event_type": envelope.EventType, "time": envelope.Time, "sequence": envelope.Sequence,
		})
		messages = append(messages, message)
	}
	return messages, nil
}
