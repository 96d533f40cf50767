package format

import (
	"context"
	"encoding/json"

	"github.com/relay/relay"
)

// envelopeEncoder sends the whole event as a JSON object, with the same key and headers as rawEncoder.
type envelopeEncoder struct{ binding Binding }

func (e envelopeEncoder) Encode(ctx context.Context, event *relay.Event) (Message, error) {
	return e.EncodeInto(ctx, new(Buffer), event)
}

func (e envelopeEncoder) EncodeInto(_ context.Context, buffer *Buffer, event *relay.Event) (Message, error) {
	event = Render(event)
	return Message{
		Key:         aggregateKey(event, e.binding),
		Headers:     buffer.standardHeaders(event, e.binding),
		Body:        Envelope(event),
		ContentType: jsonType,
	}, nil
}

func (envelopeEncoder) AppendKey(_ context.Context, key []byte, event *relay.Event) ([]byte, error) {
	return append(key, event.AggregateID...), nil
}

// Envelope returns an event's body in the format "envelope": a JSON object on one line.
func Envelope(event *relay.Event) []byte {
	event = Render(event)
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
		if header.Name != HeaderReplay {
			body.Headers[header.Name] = header.Value
		}
	}
	if event.Replay != "" {
		body.Headers[HeaderReplay] = event.Replay
	}
	switch {
	case event.Payload == nil:
		body.Payload = json.RawMessage("null")
	case isJSON(event.Payload):
		body.Payload = event.Payload
	default:
		body.PayloadBase64 = event.Payload
	}
	return marshal(body)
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
