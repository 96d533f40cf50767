package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/state"
)

const (
	// skippedPerCall bounds one call of a relay.BulkSkipper.
	skippedPerCall = 5000
	// confirmTimeout is for confirming the records of a skip that was interrupted.
	confirmTimeout = 10 * time.Second

	waitsForEarlier = "it waits for an earlier event of its aggregate"
)

// SkipPlan is a selection among the stored events of one route or one replay.
type SkipPlan struct {
	ParkedTotals
	// Entries has the first events, as many as a log of records keeps.
	Entries  []ParkedEvent
	Unlisted Unlisted

	route *storedRoute
	// firsts has the ordinal of each aggregate's first selected event, and rest the others.
	firsts, rest []uint64
}

// SelectParked changes nothing. It returns an error if no event has one of the ids.
func (c *Client) SelectParked(ctx context.Context, routeName string, selection ParkedSelection) (*SkipPlan, error) {
	ctx = access.AcceptReadOnly(ctx)
	picker, err := selection.newPicker()
	if err != nil {
		return nil, err
	}
	r, err := c.findRouteOrReplay(ctx, routeName)
	if err != nil {
		return nil, err
	}
	plan := &SkipPlan{route: r, Entries: []ParkedEvent{}}
	if err := r.pickParked(ctx, picker, &plan.Unlisted, plan.add); err != nil {
		return nil, err
	}
	err = picker.check()
	if _, notParked := errors.AsType[notParkedError](err); notParked {
		// The advice is optional, so an error in finding the replays is not reported.
		if replays, _ := r.unfinishedReplays(ctx); len(replays) > 0 {
			return nil, fmt.Errorf("%w; for an event of a replay, give the replay's name as the route, such as %s", err, replays[0].config.Name)
		}
	}
	return plan, err
}

func (p *SkipPlan) add(event ParkedEvent) error {
	if p.Add(event) {
		p.firsts = append(p.firsts, event.ordinal)
	} else {
		p.rest = append(p.rest, event.ordinal)
	}
	if len(p.Entries) < droplog.Kept {
		p.Entries = append(p.Entries, event)
	}
	return nil
}

// SkipParked drops a parked event for good, and then lets its aggregate's later events go on.
func (c *Client) SkipParked(ctx context.Context, routeName, id string) (ParkedEvent, error) {
	plan, err := c.SelectParked(ctx, routeName, ParkedSelection{IDs: []string{id}})
	if err != nil {
		return ParkedEvent{}, err
	}
	_, err = plan.Apply(ctx, "")
	return plan.Entries[0], err
}

// Apply drops the selected events for good, and lets their aggregates' later events go on. The comment goes into their records.
// It returns how many it has dropped, which leaves out any that the route has sent since the plan was made.
func (p *SkipPlan) Apply(ctx context.Context, comment string) (skipped int, err error) {
	ctx = access.AcceptReadOnly(ctx)
	r := p.route
	err = r.withStore(r.config.Key, func(store relay.Store) error {
		// Removing a note that does not exist shows whether this user may write the note that releases the later events.
		if err := store.Note(ctx, "skip", ""); err != nil {
			return err
		}
		logStore, closeLog := state.Beside(store, droplog.Skips.Key(r.config.Key), r.config.Source.Store)
		defer closeLog()
		skip, err := droplog.NewWriter(logStore).BeginSkip(ctx, p.records(comment), p.Events > len(p.Entries))
		if err != nil {
			return fmt.Errorf("cannot record the skip, so nothing was skipped: %w", err)
		}
		removed, unsure, err := p.remove(ctx, store)
		skipped = len(removed)
		confirming := ctx
		if err != nil {
			var cancel context.CancelFunc
			confirming, cancel = context.WithTimeout(context.WithoutCancel(ctx), confirmTimeout)
			defer cancel()
		}
		if err := skip.Confirm(confirming, removed, unsure); err != nil {
			r.log.Warn("the skip's records stay unconfirmed, so `relay explain` cannot be sure of these events", "reason", err)
		}
		if err != nil && skipped > 0 {
			return fmt.Errorf("only %d of %d events were dropped: %w; skip the others again", skipped, p.Events, err)
		}
		if err != nil {
			return err
		}
		if err := RequestRetry(ctx, store); err != nil {
			return fmt.Errorf("the skip is done, but the later events still wait: %w; run `relay parked retry %s` to finish", err, r.config.Name)
		}
		return nil
	})
	return skipped, err
}

func (p *SkipPlan) records(comment string) []droplog.Record {
	shared := droplog.Record{
		Kind: droplog.Skipped, By: operator(), At: time.Now().UTC(), Comment: state.Abridge(comment), Config: p.route.config.ColumnsID(),
	}
	records := make([]droplog.Record, len(p.Entries))
	for i, event := range p.Entries {
		record := shared
		record.ID, record.EventType, record.Ordinal = event.ID, event.EventType, event.ordinal
		record.AggregateType, record.AggregateID = event.AggregateType, event.AggregateID
		record.Reason = cmp.Or(event.Reason, "it waited for an earlier event of its aggregate")
		records[i] = record
	}
	return records
}

// remove returns the events that it has removed. After an error, it may also have removed any of those that are unsure.
// Each aggregate's first event goes last. Otherwise a running route could send a selected event as soon as the one before it is gone.
func (p *SkipPlan) remove(ctx context.Context, store relay.Store) (removed, unsure []uint64, err error) {
	perCall := 1
	skip := func(ctx context.Context, ordinals []uint64) ([]uint64, error) {
		if err := store.SkipParked(ctx, ordinals[0]); err != nil {
			return nil, err
		}
		return ordinals, nil
	}
	if bulk, can := store.(relay.BulkSkipper); can {
		perCall, skip = skippedPerCall, bulk.SkipManyParked
	}
	for _, ordinals := range [][]uint64{p.rest, p.firsts} {
		for _, some := range slices.Backward(slices.Collect(slices.Chunk(ordinals, perCall))) {
			gone, err := skip(ctx, some)
			removed = append(removed, gone...)
			if err != nil {
				return removed, some, err
			}
		}
	}
	return removed, nil, nil
}
