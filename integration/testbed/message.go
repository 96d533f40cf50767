package testbed

import (
	"encoding/base64"
	"encoding/json"
	"maps"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/internal/testkit/history"
	"github.com/relay/relay/sink/sinktest"
)

// Message is an event as a consumer decodes it by following docs/reference/sinks.md.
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
		message, err := sinktest.DecodeEnvelope([]byte(line))
		if err != nil {
			return nil, err
		}
		messages = append(messages, Message(message))
	}
	return messages, nil
}
