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

// confirmation is what a writer needs to show that its bus existed while it was putting events.
type confirmation struct {
	// created is the bus's time of creation, as Connect saw it.
	created time.Time
	// puts counts the replies to PutEvents.
	puts atomic.Int64

	// lock guards the fields below. It is a channel so that a caller can stop waiting for it.
	lock chan struct{}
	// confirmed is how many puts came before the last successful check, and next is the earliest time for another.
	confirmed int64
	next      time.Time
}

// confirm is the feature Confirm. PutEvents accepts and drops events for a bus that does not exist,
// so events are safe only once the same bus has been described after they were put.
func (b *bus) confirm(ctx context.Context) error {
	c := &b.confirmation
	name := b.sink.Bus.Name
	// The default bus cannot be deleted.
	if b.sink.SkipBusCheck || name == "default" || strings.HasSuffix(name, ":event-bus/default") {
		return nil
	}
	wanted := c.puts.Load()
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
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
	created, err := b.creationTime(ctx)
	if err != nil {
		return err
	}
	if !created.Equal(c.created) {
		return relay.Broken.Wrap(fmt.Errorf("bus %s was deleted and created again, so the latest events are sent again", name))
	}
	c.confirmed = covered
	return nil
}
