package route_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
)

// explosiveError panics the first time that it is printed, which the route does while the window is settling a call.
type explosiveError struct{ exploded *atomic.Bool }

func (e explosiveError) Error() string {
	if !e.exploded.Swap(true) {
		panic("a bug")
	}
	return "poison"
}

func TestPanicInTheWindowStoresNoCheckpoint(t *testing.T) {
	simulate(t, func(w *world) {
		var exploded atomic.Bool
		w.onEvent, w.limits.Events = failing("b1", relay.Rejected.Wrap(explosiveError{&exploded})), 10
		var reopenedAt []string
		w.onOpen = func() error {
			w.with(func() {
				if len(w.stored.Settled) > 0 {
					t.Errorf("stored %v as settled", w.stored.Settled)
				}
				reopenedAt = append(reopenedAt, string(w.stored.Position))
			})
			return nil
		}
		w.commit("a1", "b1", "c1")
		w.start("a")
		pass(2 * time.Second)
		w.expectParked("b1")
		w.with(func() {
			if len(reopenedAt) != 2 || reopenedAt[1] != "0" || w.stored.Position != "3" {
				t.Errorf("opened at %v, and ended at %s", reopenedAt, w.stored.Position)
			}
		})
	})
}

// closeCounter is a source that counts its open readers. Confirm always panics.
type closeCounter struct {
	relay.Source
	open atomic.Int32
}

type countedReader struct {
	relay.Reader
	source *closeCounter
}

func (c *closeCounter) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	reader, err := c.Source.Open(ctx, options)
	c.open.Add(1)
	return countedReader{reader, c}, err
}

func (countedReader) Commit(relay.Committed) { panic("a bug") }

func (r countedReader) Close() { r.source.open.Add(-1) }

func TestPanicInTheLastWriteStillClosesTheReader(t *testing.T) {
	simulate(t, func(w *world) {
		source := &closeCounter{Source: modelSource{w}}
		w.config.Source = source
		w.commit("a1")
		i := w.start("a")
		pass(10 * time.Second)
		if i.stop(); source.open.Load() != 0 {
			t.Errorf("%d readers were left open", source.open.Load())
		}
	})
}
