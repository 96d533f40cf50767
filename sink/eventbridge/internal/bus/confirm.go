package bus

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/backoff"
)

// ConfirmEvery is the pause between two confirmations.
const ConfirmEvery = time.Second

// confirmation is what a writer needs to show that its bus existed while it was putting events.
type confirmation struct {
	// created is the bus's time of creation, as Connect saw it.
	created time.Time
	// puts counts the replies to PutEvents.
	puts atomic.Int64

	// turn is a lock on the rest, for which a caller can stop waiting.
	turn      chan struct{}
	confirmed int64
	next      time.Time
}

// Confirm implements relay.Confirmer. PutEvents accepts and drops events for a bus that does not exist,
// so events are safe only once the same bus has been described after they were put.
func (w *writer) Confirm(ctx context.Context) error {
	c := &w.confirmation
	// The default bus cannot be deleted.
	if w.Unchecked || w.Name == "default" || strings.HasSuffix(w.Name, ":event-bus/default") {
		return nil
	}
	wanted := c.puts.Load()
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.confirmed >= wanted {
		return nil
	}
	pause := time.Until(c.next)
	if deadline, bounded := ctx.Deadline(); bounded {
		pause = min(pause, time.Until(deadline)/2)
	}
	if pause > 0 && !backoff.Sleep(ctx, pause) {
		return ctx.Err()
	}
	c.next = time.Now().Add(awsx.ConfirmEvery)
	covered := c.puts.Load()
	created, err := w.describe(ctx)
	if err != nil {
		return err
	}
	if !created.Equal(c.created) {
		return relay.Broken.Wrap(fmt.Errorf("bus %s was deleted and created again, so the latest events are sent again", w.Name))
	}
	c.confirmed = covered
	return nil
}
