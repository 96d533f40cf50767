package admin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
)

// countingTime keeps a large backlog from delaying the fix of an outage.
const countingTime = 10 * time.Second

var errEndUnknown = errors.New("the WAL cannot tell how far the route has got")

// EventCount counts the events that a reset would skip, or repeat.
type EventCount struct {
	Tally
	// Complete is false if there may be more, and Doubt then says why.
	Complete bool   `json:"complete"`
	Doubt    string `json:"doubt,omitempty"`
}

// countWithin counts for a reset to a point, for at most countingTime. A failure only makes the count incomplete.
func countWithin(ctx context.Context, to relay.Bound, count func(context.Context, relay.Bound, *Tally) error) EventCount {
	ctx, cancel := context.WithTimeoutCause(ctx, countingTime, fmt.Errorf("counting was given up after %s", countingTime))
	defer cancel()
	var result EventCount
	err := count(ctx, to, &result.Tally)
	switch {
	case err == nil:
		result.Complete = true
	case ctx.Err() != nil:
		result.Doubt = context.Cause(ctx).Error()
	default:
		result.Doubt = err.Error()
	}
	return result
}

// countSkipped counts the pending events between the checkpoint and a point.
func (r *storedRoute) countSkipped(ctx context.Context, to relay.Bound, tally *Tally) error {
	visit := func(batch relay.Batch) error {
		tally.add(withoutSettled(batch.Events, r.record.Settled))
		if batch.CaughtUp && to == latest {
			return errStopReading
		}
		return nil
	}
	if r.config.Source.Features().History == nil {
		return r.follow(ctx, atCheckpoint, visit)
	}
	return r.readBetween(ctx, atCheckpoint, to, visit)
}

// countRepeated counts the events between a point and the checkpoint.
func (r *storedRoute) countRepeated(ctx context.Context, from relay.Bound, tally *Tally) error {
	visit := func(batch relay.Batch) error {
		tally.add(batch.Events)
		return nil
	}
	if from != earliest {
		return r.readBetween(ctx, from, atCheckpoint, visit)
	}
	// A reset to the earliest point uses no savepoint.
	restarted := *r
	restarted.pins = nil
	restarted.rangesForReset = true
	if err := restarted.readBetween(ctx, from, atCheckpoint, visit); err != nil {
		return err
	}
	return restarted.countSettled(ctx, tally)
}

func (r *storedRoute) readBetween(ctx context.Context, from, to relay.Bound, visit func(relay.Batch) error) error {
	span, err := r.planRange(ctx, from, to)
	if err != nil {
		return err
	}
	if span.Overlong {
		return errEndUnknown
	}
	return r.readRange(ctx, span, visit)
}

// countSettled counts the events that the route has settled beyond its position.
func (r *storedRoute) countSettled(ctx context.Context, tally *Tally) error {
	left := len(r.record.Settled)
	if left == 0 {
		return nil
	}
	return r.follow(ctx, atCheckpoint, func(batch relay.Batch) error {
		settled := keepEvents(batch.Events, func(event *relay.Event) bool { return isSettled(event, r.record.Settled) })
		tally.add(settled)
		left -= len(settled)
		if left == 0 || batch.CaughtUp {
			return errStopReading
		}
		return nil
	})
}
