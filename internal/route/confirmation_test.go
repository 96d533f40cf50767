package route_test

import (
	"context"
	"testing"
	"time"

	"github.com/relay/relay"
)

// confirmingSink is the model sink with a relay.WriterFeatures.Confirm, which gives the answer of the world's hook.
type confirmingSink struct {
	modelSink
	onConfirm *func() error
}

type confirmingWriter struct {
	relay.Writer
	sink confirmingSink
}

func (s confirmingSink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	writer, err := s.modelSink.Connect(ctx, options)
	return confirmingWriter{writer, s}, err
}

func (w confirmingWriter) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Confirm: func(context.Context) error { return w.sink.hook(w.sink.onConfirm) }}
}

func TestCheckpointWaitsForTheSinksConfirmation(t *testing.T) {
	simulate(t, func(w *world) {
		onConfirm := func() error { return errDown }
		w.config.Sink = confirmingSink{modelSink{w}, &onConfirm}
		expectStored := func(want relay.Position) {
			t.Helper()
			w.with(func() {
				if w.stored.Position != want {
					t.Errorf("stored %s, want %s", w.stored.Position, want)
				}
			})
		}
		w.commit("a1")
		running := w.start("a")
		pass(10 * time.Second)
		w.expectSent("a1")
		expectStored("0")

		// The sink has lost the event, so a new writer sends it again.
		w.with(func() {
			onConfirm = func() error {
				w.with(func() { onConfirm = nil })
				return relay.Broken.Wrap(errDown)
			}
		})
		pass(10 * time.Second)
		w.expectSent("a1 a1")
		expectStored("1")

		w.commit("a2")
		pass(50 * time.Millisecond)
		running.stop()
		expectStored("2")
	})
}
