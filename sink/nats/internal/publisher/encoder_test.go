package publisher

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/internal/encodertest"
)

// acceptingStream stores the body of every message.
type acceptingStream struct {
	jetstream.JetStream
	mutex  sync.Mutex
	bodies []string
}

func (s *acceptingStream) PublishMsg(_ context.Context, message *nats.Msg, _ ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.bodies = append(s.bodies, string(message.Data))
	return &jetstream.PubAck{Stream: "events", Sequence: uint64(len(s.bodies))}, nil
}

// stored is sorted, since the messages of one call are sent concurrently.
func (s *acceptingStream) stored() string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return strings.Join(slices.Sorted(slices.Values(s.bodies)), " ")
}

func TestEncoderErrors(t *testing.T) {
	encodertest.Run(t, func(t *testing.T, encoder format.Encoder) (relay.Writer, func() string) {
		stream := &acceptingStream{}
		sink := &Sink{Subject: testkit.Must(format.ParseTemplate("events"))(t)}
		w := &writer{sink: sink, encoder: encoder, streams: stream, fixed: true, subjects: map[string]string{}}
		w.acks = new(sequences).newWatch()
		w.interest.mayNotReadStreams.Store(true)
		return w, stream.stored
	})
}
