package delivery

import (
	"context"
	"sync"

	"github.com/relay/relay/internal/panics"
)

// Tasks runs slow work off the loop's goroutine, and brings each result back to it.
type Tasks struct {
	finished  chan func()
	abandoned <-chan struct{}
	running   sync.WaitGroup
}

// NewTasks returns tasks whose results are dropped once the context has ended.
func NewTasks(ctx context.Context) *Tasks {
	return &Tasks{finished: make(chan func()), abandoned: ctx.Done()}
}

// Go runs work on another goroutine, and then has the loop call finish with its error. A panic becomes a Broken error.
func (t *Tasks) Go(work func() error, finish func(error)) {
	t.running.Go(func() {
		err := panics.Catch(work)
		select {
		case t.finished <- func() { finish(err) }:
		case <-t.abandoned:
		}
	})
}

// Finished has the functions that the loop must call.
func (t *Tasks) Finished() <-chan func() { return t.finished }

// Wait returns once no task is running. The context must have ended.
func (t *Tasks) Wait() { t.running.Wait() }
