package publisher

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/internal/panics"
)

// callAPI makes one request to a subject of JetStream's API. It returns errMayNotUseAPI at once if the user may not publish there.
func callAPI[Reply any](ctx context.Context, w *writer, subject string, call func(context.Context) (Reply, error)) (Reply, error) {
	ctx, release := w.denials.watch(ctx, apiPrefix+subject)
	defer release()
	reply, err := call(ctx)
	return reply, causeOf(ctx, err)
}

func (w *writer) streamName(ctx context.Context, subject string) (string, error) {
	return callAPI(ctx, w, "STREAM.NAMES", func(ctx context.Context) (string, error) { return w.streams.StreamNameBySubject(ctx, subject) })
}

func (w *writer) readStream(ctx context.Context, name string) (jetstream.Stream, error) {
	return callAPI(ctx, w, "STREAM.INFO."+name, func(ctx context.Context) (jetstream.Stream, error) { return w.streams.Stream(ctx, name) })
}

// streamOf returns the stream that listens on a subject.
func (w *writer) streamOf(ctx context.Context, subject string) (jetstream.Stream, error) {
	name, err := w.streamName(ctx, subject)
	if err != nil {
		return nil, err
	}
	return w.readStream(ctx, name)
}

// withinDeadline returns when ctx ends even if work does not. The client ignores a deadline while it is stuck in a write.
func withinDeadline(ctx context.Context, work func() error) error {
	done := make(chan error, 1)
	go func() { done <- panics.Catch(work) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
