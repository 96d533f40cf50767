package sinktest

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
)

// Message is an event as a consumer sees it, after undoing any escaping that the sink did for its transport.
type Message struct {
	// Headers has the event's own headers and relay's: id, aggregate_type, aggregate_id, event_type, time, sequence,
	// and replay on a replayed event. It has no others.
	Headers map[string]string
	// Body is the payload. It is nil for a NULL payload, and empty but not nil for an empty one.
	Body []byte
}

// DecodeEnvelope reads a body in the format "envelope". It shares no code with the encoder.
func DecodeEnvelope(body []byte) (Message, error) {
	var envelope struct {
		ID            string            `json:"id"`
		AggregateType string            `json:"aggregate_type"`
		AggregateID   string            `json:"aggregate_id"`
		EventType     string            `json:"event_type"`
		Time          string            `json:"time"`
		Sequence      string            `json:"sequence"`
		Headers       map[string]string `json:"headers"`
		Payload       json.RawMessage   `json:"payload"`
		PayloadBase64 []byte            `json:"payload_base64"`
	}
	if err := json.Unmarshal(body, &envelope); err != nil || envelope.Headers == nil {
		return Message{}, fmt.Errorf("not an envelope: %.200q", body)
	}
	message := Message{Headers: envelope.Headers, Body: envelope.PayloadBase64}
	if envelope.Payload != nil && string(envelope.Payload) != "null" {
		message.Body = envelope.Payload
	}
	maps.Copy(message.Headers, map[string]string{
		"id": envelope.ID, "aggregate_type": envelope.AggregateType, "aggregate_id": envelope.AggregateID,
		"event_type": envelope.EventType, "time": envelope.Time, "sequence": envelope.Sequence,
	})
	return message, nil
}

// idsOf lists the messages' ids, with spaces between.
func idsOf(messages []Message) string {
	ids := make([]string, len(messages))
	for i, message := range messages {
		ids[i] = message.Headers["id"]
	}
	return strings.Join(ids, " ")
}

// firstDeliveries leaves out the repeats.
func firstDeliveries(messages []Message) (first []Message) {
	seen := map[string]bool{}
	for _, message := range messages {
		if id := message.Headers["id"]; !seen[id] {
			seen[id] = true
			first = append(first, message)
		}
	}
	return first
}
