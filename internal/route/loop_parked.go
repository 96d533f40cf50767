package route

import (
	"context"
	"errors"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

func (l *loop) nextParkedRetry() time.Time {
	r := l.route
	return resilience.NextTick(r.parkedRetriedAt, l.tuning.Parked.RetryEvery, r.host.Name+r.config.Name)
}

// retryParked gives every parked aggregate another try.
func (l *loop) retryParked() {
	l.route.parkedRetriedAt = time.Now()
	l.route.appliedRetry = l.control.Retry
	l.parked.RetryParked()
	l.wakeStored(time.Now())
}

// loadParked starts the next read of the parked events that are due for a retry.
func (l *loop) loadParked() {
	l.parked.ForgetStored(l.lease.StoredLastParked())
	// A route that halts still delivers what it has read, and a barrier among that may wait for deferred events.
	if l.phase == stopping || l.end.reason == halted && (l.window.Idle() || l.parked.Deferred().Events == 0) {
		return
	}
	switch load := l.parked.NextLoad(l.window, l.session.batchBytes); {
	case load == nil:
	case load.Recount != nil:
		l.recountParked(load.Recount)
	case load.Page != nil:
		l.listParked(load.Page)
	default:
		l.loadForRetry(load)
	}
	l.window.HoldsChanged()
	l.carryOutActions()
}

// recountParked finds the events that an operator has skipped.
func (l *loop) recountParked(recount *parking.Recount) {
	l.tasks.Go(func() error {
		return l.session.eachParked(l.work, recount.Last, func(parked relay.ParkedEvent, summary state.Summary) {
			recount.Add(parking.NewListed(parked, summary))
		})
	}, func(err error) {
		if err != nil {
			l.failLoad(err)
			return
		}
		l.parked.FinishRecount()
	})
}

// listParked finds the next events of the aggregates that are being retried.
func (l *loop) listParked(page *parking.Page) {
	var listed []parking.Listed
	l.tasks.Go(func() error {
		found, err := l.lease.ListParked(l.work, page.After)
		for _, parked := range found {
			summary, err := state.Describe(parked)
			if err != nil {
				return err
			}
			listed = append(listed, parking.NewListed(parked, summary))
		}
		return err
	}, func(err error) {
		if err != nil {
			l.failLoad(err)
			return
		}
		l.parked.FinishPage(listed)
	})
}

func (l *loop) loadForRetry(load *parking.Load) {
	var loaded map[uint64]parking.Loaded
	l.tasks.Go(func() error {
		found, err := l.lease.ReadParked(l.work, load.Ordinals)
		if err != nil {
			return err
		}
		loaded, err = l.route.config.prepareRetry(l.work, l.prefetcher.placer, append(found, load.InMemory...))
		return err
	}, func(err error) {
		if err != nil {
			l.failLoad(err)
			return
		}
		l.parked.FinishLoad()
		if len(loaded) < len(load.Ordinals)+len(load.InMemory) {
			l.lease.RecheckStubs() // The store no longer has some event, so the source need not keep it either.
		}
		for _, portion := range load.Portions {
			for _, item := range l.parked.Retry(portion, loaded, l.window) {
				l.window.Add(item)
				l.carryOutActions()
			}
		}
		l.wakeStored(time.Now())
	})
}

func (l *loop) failLoad(err error) {
	l.parked.FinishLoad()
	l.stop(endedBy(err))
}

// prepareRetry fetches the events of stubs from the source again, applies the present config to all, and finds their lanes.
func (c *Config) prepareRetry(ctx context.Context, placer *delivery.Placer, parked []relay.ParkedEvent) (map[uint64]parking.Loaded, error) {
	fetch := c.Source.Features().Fetch
	events := make([]*relay.Event, len(parked))
	stubs := make([]*relay.Event, len(parked))
	for i := range parked {
		event, err := state.Event(parked[i])
		if err == nil && fetch != nil && event.Ref() != "" {
			stubs[i] = new(*event)
			event, err = fetch(ctx, event)
		}
		if err != nil {
			return nil, err
		}
		events[i] = event
	}
	screened, err := c.Screen(ctx, events)
	if err != nil {
		return nil, err
	}
	all := make(map[uint64]parking.Loaded, len(parked))
	for i, event := range screened {
		summary, err := state.Describe(parked[i])
		if err != nil {
			return nil, err
		}
		loaded := parking.Loaded{
			Deferred: summary.Deferred != nil, StoredAt: summary.ParkedAt,
			Stub: stubs[i], Filtered: event == nil, Redacted: event != nil && event != events[i],
		}
		if loaded.Filtered {
			loaded.Item = ordering.Item{Event: events[i], Refusal: errors.New("the filter does not keep it")}
		} else if loaded.Item, err = placer.Place(ctx, event); err != nil {
			return nil, err
		}
		// Redacting may have taken the key out, but the event keeps its place in its aggregate.
		loaded.Item.Aggregate = placer.Aggregate(events[i])
		all[parked[i].Ordinal] = loaded
	}
	return all, nil
}
