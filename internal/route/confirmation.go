package route

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

var confirmationBackoff = backoff.Policy{Base: 200 * time.Millisecond, Max: 5 * time.Second}

// confirmation holds checkpoints back until a relay.Confirmer has vouched for the events that they pass.
// A checkpoint that is never confirmed is never stored, so the next session sends those events again.
type confirmation struct {
	sink func(context.Context) error // nil for any other sink
	// waiting has the writes that have been taken from the window and not offered to the keeper.
	waiting []relay.StoreWrite
	failure error
}

func newConfirmation(writer relay.Writer) (c confirmation) {
	if features := writer.Features(); features.Transactor == nil {
		c.sink = features.Confirm
	}
	return c
}

// offerOnceConfirmed asks the sink on another goroutine, so sending and lease renewals go on meanwhile.
func (p *pump) offerOnceConfirmed(urgent bool) {
	c := &p.confirmation
	if p.calls.Err() != nil {
		c.waiting = append(c.waiting, p.nextWrite()) // The pump has stopped, so this is left to confirmLast.
		return
	}
	if len(c.waiting) > 0 {
		return
	}
	c.waiting = append(c.waiting, p.nextWrite())
	timeout := p.tuning.Timeout
	p.spawn(func() func() {
		err := p.confirm(p.calls, timeout)
		return func() {
			if c.failure = err; err != nil {
				p.stop(err)
			} else {
				p.offerWaiting(urgent)
			}
		}
	})
}

func (p *pump) offerWaiting(urgent bool) {
	for _, write := range p.confirmation.waiting {
		p.lot.offered(write.Park, p.keeper.offer(write, urgent))
	}
	p.confirmation.waiting = nil
}

// confirmLast has the checkpoint of a pump that has stopped confirmed, and offers it.
func (p *pump) confirmLast() error {
	if c := &p.confirmation; len(c.waiting) == 0 || c.failure != nil {
		return c.failure
	}
	ctx, cancel := context.WithTimeout(context.Background(), writeTimeout)
	defer cancel()
	if err := p.confirm(ctx, p.tuning.Timeout); err != nil {
		p.log.Warn("the sink did not confirm the last events, so they will be sent again", "reason", err)
		return err
	}
	p.offerWaiting(true)
	return nil
}

// confirm asks until the sink gives a definite answer, or the context ends.
func (p *pump) confirm(ctx context.Context, timeout time.Duration) error {
	for failures := 1; ; failures++ {
		asking, cancel := context.WithTimeout(ctx, timeout)
		err := p.confirmation.sink(asking)
		cancel()
		if outcome := relay.ResultOf(err).Outcome; outcome != relay.Retry && outcome != relay.Throttled {
			return err
		}
		if ctx.Err() == nil && failures > 2 && p.due("unconfirmed", 10*time.Second) {
			p.warn("unconfirmed", fmt.Sprintf("the checkpoint waits until the sink can confirm that it has the events: %v", err))
		}
		if !backoff.Sleep(ctx, confirmationBackoff.Delay(failures)) {
			return err
		}
	}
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
