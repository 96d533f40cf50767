package engine

import (
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// SinkFunc is a relay.Sink that calls a function for each event.
//
// The events of one aggregate come one at a time and in order. Calls for different aggregates
// run concurrently, up to Limits.InFlight. An event can come again after a crash, with the same ID.
//
// The function returns nil once the event's effect is durable. After any other error, or a panic, relay tries the event again.
// To ask for something else, wrap the error in a relay.Outcome: relay.Rejected.Wrap(err) parks the event, for example.
//
// The function must return when ctx ends, and must not change the event.
type SinkFunc func(ctx context.Context, event *relay.Event) error

// Connect implements relay.Sink.
func (f SinkFunc) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	return funcWriter{handle: f}, nil
}

// Features implements relay.Sink.
func (SinkFunc) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

type funcWriter struct{ handle SinkFunc }

func (funcWriter) Limits() relay.CallLimits { return relay.CallLimits{Events: 1, Bytes: 1} }

func (funcWriter) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w funcWriter) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	for i, event := range events {
		err := panics.Catch(func() error { return w.handle(ctx, event) })
		results[i] = relay.ResultOf(err)
		// A panic usually means a broken writer. Here it counts as the event's own failure, so that other aggregates go on.
		if errors.Is(err, panics.ErrPanic) {
			results[i].Outcome = relay.Retry
		}
	}
	return results
}

func (funcWriter) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

func (funcWriter) Close() {}
