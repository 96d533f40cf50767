package delivery

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

var confirmationBackoff = backoff.Policy{Base: 200 * time.Millisecond, Max: 5 * time.Second}

// Confirmation holds checkpoints back until the sink has confirmed the events that they pass; see relay.WriterFeatures.Confirm.
// A checkpoint that is never confirmed is never stored, so the next session sends those events again.
type Confirmation struct {
	confirm   func(context.Context) error
	warn      func(kind, message string)
	warnEvery rate.Sometimes

	held    []relay.StoreWrite
	failure error
}

// NewConfirmation returns nil for a writer whose checkpoints need no confirming.
func NewConfirmation(writer relay.Writer, warn func(kind, message string)) *Confirmation {
	features := writer.Features()
	if features.Confirm == nil || features.Transactor != nil {
		return nil
	}
	return &Confirmation{confirm: features.Confirm, warn: warn, warnEvery: rate.Sometimes{Interval: 10 * time.Second}}
}

// Hold keeps a write until Release.
func (c *Confirmation) Hold(write relay.StoreWrite) { c.held = append(c.held, write) }

// Holding reports whether any write is held.
func (c *Confirmation) Holding() bool { return len(c.held) > 0 }

// Failure is the error with which the sink has refused to confirm, or nil.
func (c *Confirmation) Failure() error { return c.failure }

// Ask asks the sink until it gives a definite answer, or the context ends. Any goroutine may call it.
func (c *Confirmation) Ask(ctx context.Context, timeout time.Duration) error {
	for failures := 1; ; failures++ {
		asking, cancel := context.WithTimeout(ctx, timeout)
		err := c.confirm(asking)
		cancel()
		if outcome := relay.ResultOf(err).Outcome; outcome != relay.Retry && outcome != relay.Throttled {
			return err
		}
		if ctx.Err() == nil && failures > 2 {
			c.warnEvery.Do(func() {
				c.warn("unconfirmed", fmt.Sprintf("the checkpoint waits until the sink can confirm that it has the events: %v", err))
			})
		}
		if !backoff.Sleep(ctx, confirmationBackoff.Delay(failures)) {
			return err
		}
	}
}

// Release takes the result of an Ask that began after the last Hold, and returns the writes that may be stored now.
func (c *Confirmation) Release(answer error) []relay.StoreWrite {
	c.failure = answer
	if answer != nil {
		return nil
	}
	confirmed := c.held
	c.held = nil
	return confirmed
}

// confirmEachCall is for a dead-letter target, whose accepted events are settled at once.
func confirmEachCall(writer relay.Writer) relay.Writer {
	if confirm := writer.Features().Confirm; confirm != nil {
		return confirmedWriter{writer, confirm}
	}
	return writer
}

type confirmedWriter struct {
	relay.Writer
	confirm func(context.Context) error
}

func (w confirmedWriter) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	results := w.Writer.Publish(ctx, lane, events)
	if err := w.confirm(ctx); err != nil {
		for i := range results {
			if results[i].Outcome == relay.Accepted {
				results[i] = relay.ResultOf(err)
			}
		}
	}
	return results
}
