package format

import (
	"context"
	"unsafe"

	"github.com/relay/relay"
)

// Encoder turns events into messages. Its methods may be called concurrently.
//
// A sink reports an encoder's error unchanged, with relay.ResultOf. An error that is wrapped as relay.Rejected
// rejects that one event. Any other is an outage, such as a schema registry that does not answer, and the route retries.
type Encoder interface {
	// Encode returns the event's message.
	Encode(ctx context.Context, event *relay.Event) (Message, error)
	// EncodeInto is Encode for a sink that reuses memory. The next call with the same buffer overwrites
	// the message's Headers slice. The strings in that slice stay valid until the buffer is reset.
	EncodeInto(ctx context.Context, buffer *Buffer, event *relay.Event) (Message, error)
	// AppendKey appends the bytes by which to partition the event, for use in Lane. A null key appends nothing.
	AppendKey(ctx context.Context, key []byte, event *relay.Event) ([]byte, error)
}

// Message is an event in a format. Its parts may share the event's memory, so a sink must not change their bytes.
type Message struct {
	// Key is what AppendKey gives, or nil for a null key. Only the binding Kafka has one.
	Key []byte
	// Headers has the format's own and then the writer's, of which none passes for one of the former.
	// The sink must still fit names and values to its transport, apart from the attributes of a CloudEvent.
	Headers []relay.Header
	// Body is nil for a tombstone.
	Body []byte
	// ContentType is empty if the format does not say. In a CloudEvent it is also the header "content-type".
	ContentType string
}

const jsonType = "application/json"

// Buffer is memory for the headers of messages. The zero Buffer is ready for use, by one goroutine at a time.
type Buffer struct {
	headers []relay.Header // of the last message
	times   []byte         // of every message since the last Reset
}

// Reset makes the buffer's memory available again. No message that was encoded into it may be in use.
func (b *Buffer) Reset() {
	clear(b.headers[:cap(b.headers)])
	b.times = b.times[:0]
}

// rawEncoder sends the payload as the body, and the rest of the event as headers.
type rawEncoder struct{ binding Binding }

func (e rawEncoder) Encode(ctx context.Context, event *relay.Event) (Message, error) {
	return e.EncodeInto(ctx, new(Buffer), event)
}

func (e rawEncoder) EncodeInto(_ context.Context, buffer *Buffer, event *relay.Event) (Message, error) {
	event = Render(event)
	return Message{Key: aggregateKey(event, e.binding), Headers: buffer.standardHeaders(event, e.binding), Body: event.Payload}, nil
}

func (rawEncoder) AppendKey(_ context.Context, key []byte, event *relay.Event) ([]byte, error) {
	return append(key, event.AggregateID...), nil
}

// aggregateKey is the Message.Key of every format but Debezium's. An empty id is an empty key, not a null one.
func aggregateKey(event *relay.Event, binding Binding) []byte {
	switch {
	case binding != Kafka:
		return nil
	case event.AggregateID == "":
		return []byte{}
	}
	return unsafe.Slice(unsafe.StringData(event.AggregateID), len(event.AggregateID)) //nolint:gosec // Nobody changes a Message's bytes.
}
