package admin

import (
	"context"
	"errors"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/routestats"
)

const (
	// An event's own time is taken for true if it is this close to the leader's figure, which may be a few seconds old.
	lagTolerance = 10 * time.Second
	// Within leaderAnswersIn, a working leader either settles an event that it has read or reports that it is behind.
	leaderAnswersIn = 4 * time.Second
	lookAgainAfter  = 500 * time.Millisecond
)

var errUndated = errors.New("the oldest pending event has no time, or one in the future, and no leader reports how long it has waited")

// measuredLag is how long a route's oldest pending event has waited.
type measuredLag struct {
	// since is zero if no event is pending, or if the leader keeps up.
	since time.Time
	// unseen is set if the route has a leader that has neither settled the event nor reported it.
	unseen bool
}

func (l measuredLag) seconds() float64 {
	if l.since.IsZero() {
		return 0
	}
	return max(0, time.Since(l.since).Round(time.Millisecond).Seconds())
}

// measureLag includes the deferred events. It may load the route's record again.
func (r *storedRoute) measureLag(ctx context.Context, deferred routestats.Deferred) (measuredLag, error) {
	lag, err := r.sourceLag(ctx)
	if err != nil || deferred.Events == 0 {
		return lag, err
	}
	since := deferred.Since
	// The leader also knows how long the events had waited before it deferred them.
	if reported := currentHealth(r.record); reported != nil && !reported.PendingSince.IsZero() {
		since = reported.PendingSince
	}
	if lag.since.IsZero() || since.Before(lag.since) {
		lag.since = since
	}
	return lag, nil
}

// sourceLag goes by the time of the source's oldest pending event. An application may
// write any time into an event, so the leader's figure applies where the two disagree.
func (r *storedRoute) sourceLag(ctx context.Context) (measuredLag, error) {
	began := time.Now()
	first, err := r.oldestPending(ctx)
	if err != nil || first == nil {
		return measuredLag{}, err
	}
	dated := !first.Time.IsZero() && first.Time.Before(began)
	lag := measuredLag{since: first.Time}
	for {
		reported := currentHealth(r.record)
		if reported == nil || reported.LagUnknown {
			break
		}
		leaders := reported.PendingSince
		if leaders.IsZero() {
			leaders = began
		}
		if dated && first.Time.Sub(leaders).Abs() <= lagTolerance {
			break
		}
		if !reported.PendingSince.IsZero() {
			return measuredLag{since: leaders}, nil
		}
		if time.Since(began) > leaderAnswersIn {
			lag.unseen = true
			break
		}
		settled, err := r.lookAgain(ctx, first)
		if settled {
			return measuredLag{}, nil
		}
		if err != nil {
			break
		}
	}
	if !dated {
		return measuredLag{}, errUndated
	}
	return lag, nil
}

// lookAgain waits a moment, loads the record, and reports whether the route has settled an event since.
func (r *storedRoute) lookAgain(ctx context.Context, event *relay.Event) (settled bool, err error) {
	if !backoff.Sleep(ctx, lookAgainAfter) {
		return false, context.Cause(ctx)
	}
	record, err := r.loadRecord(ctx, r.config.Key)
	if err != nil {
		return false, err
	}
	r.record = record
	oldest, err := r.oldestPending(ctx)
	return err == nil && (oldest == nil || oldest.ID != event.ID), err
}

// oldestPending asks the source for the oldest event that is neither delivered nor stored. It is nil if there is none.
func (r *storedRoute) oldestPending(ctx context.Context) (oldest *relay.Event, err error) {
	if gap := r.record.StoredGap(); gap != nil {
		return nil, gap
	}
	began := time.Now()
	passed := r.config.Source.Features().Passed
	err = r.follow(ctx, atCheckpoint, func(batch relay.Batch) error {
		for _, event := range withoutSettled(batch.Events, r.record.Settled) {
			// Where the source knows the commit time, that replaces a time that cannot be true.
			if !batch.NotBefore.IsZero() && (event.Time.Before(batch.NotBefore) || !event.Time.Before(began)) {
				corrected := *event
				corrected.Time = batch.NotBefore
				event = &corrected
			}
			if oldest == nil || !event.Time.IsZero() && (oldest.Time.IsZero() || event.Time.Before(oldest.Time)) {
				oldest = event
			}
		}
		if batch.CaughtUp || oldest != nil && (passed == nil || passed(batch.Position, oldest.Time)) {
			return errStopReading
		}
		return nil
	})
	if oldest != nil && ctx.Err() != nil {
		err = nil // Other shards may have an older event, but this one is not far off.
	}
	return oldest, err
}
