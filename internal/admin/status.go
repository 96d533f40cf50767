package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

// Unknown is the state of a route whose store cannot be read.
const Unknown routestats.State = "unknown"

const (
	// reportLifetime is well over the longest pause between a failing route's sessions.
	reportLifetime = 30 * time.Second
	// statusesAtOnce is low because reading the lag of a route on the WAL takes a replication slot.
	statusesAtOnce = 4
)

// Status is a route as its store and its source show it, whether or not an instance is running.
type Status struct {
	Route string `json:"route"`
	// Leader is empty if no instance is at work on the route.
	Leader string           `json:"leader"`
	State  routestats.State `json:"state"`
	// LagSeconds is nil if the source could not be asked, and LagError then says why.
	LagSeconds *float64                `json:"lag_seconds"`
	LagError   string                  `json:"lag_error,omitempty"`
	Breaker    resilience.BreakerState `json:"breaker"`
	Parked     int                     `json:"parked"`
	Reason     string                  `json:"reason"`
	// Conflict is set while the leader's config disagrees with a standby's, or with the client's.
	Conflict string `json:"conflict,omitempty"`
}

// Status describes the named routes, or all routes if there are no names. It waits at most lagTimeout for each route's lag.
// A route whose store cannot be read is no error: its State is Unknown.
func (c *Client) Status(ctx context.Context, lagTimeout time.Duration, routeNames ...string) ([]Status, error) {
	ctx = access.AcceptReadOnly(ctx)
	routes, err := c.findRoutes(ctx, routeNames)
	if err != nil {
		return nil, err
	}
	statuses := make([]Status, len(routes))
	var group errgroup.Group
	group.SetLimit(statusesAtOnce)
	for i, r := range routes {
		group.Go(func() error {
			statuses[i] = r.status(ctx, lagTimeout)
			return nil
		})
	}
	return statuses, group.Wait()
}

func (r *storedRoute) status(ctx context.Context, lagTimeout time.Duration) Status {
	var parked int
	var err error
	if r.record, err = r.loadRecord(ctx, r.config.Key); err == nil {
		parked, err = r.countParked(ctx, r.config.Key)
	}
	if err != nil {
		return Status{Route: r.config.Name, State: Unknown, Breaker: resilience.Closed, Reason: err.Error()}
	}
	status := statusIn(r.config, r.record)
	status.Parked = parked

	ctx, cancel := context.WithTimeoutCause(ctx, lagTimeout, fmt.Errorf("the source did not answer within %s", lagTimeout))
	defer cancel()
	oldest, err := r.oldestPending(ctx)
	switch {
	case errors.Is(err, relay.ErrGap):
		status.State = routestats.Halted
		status.Reason = route.WithHint(r.config, err).Error()
		status.LagError = "the route has a gap"
	case err != nil && ctx.Err() != nil:
		status.LagError = context.Cause(ctx).Error()
	case err != nil:
		status.LagError = err.Error()
	case oldest.IsZero():
		status.LagSeconds = new(0.0)
	default:
		status.LagSeconds = new(max(0, time.Since(oldest).Round(time.Millisecond).Seconds()))
	}
	return status
}

// statusIn returns what the record alone shows, so it has no lag and no parked count.
func statusIn(settings route.Config, record relay.RouteRecord) Status {
	report := route.ReportIn(record.Notes)
	led := record.Holder != ""
	recent := !report.At.IsZero() && time.Since(report.At) < reportLifetime
	status := Status{Leader: record.Holder, State: routestats.Stopped, Breaker: resilience.Closed}
	switch {
	case led && report.Holder == record.Holder && report.State != routestats.Stopped,
		!led && report.State == routestats.Reconnecting && recent:
		status = Status{Leader: report.Holder, State: report.State, Breaker: report.Breaker, Reason: report.Reason}
	case led:
		status.State = routestats.Starting
	case report.State == routestats.Halted:
		// Stopping relay does not fix what halted the route.
		status.State = routestats.Halted
		status.Reason = report.Reason
	}
	status.Route = settings.Name
	if isPaused(record) {
		status.State = routestats.Paused
		status.Breaker = resilience.Open
		status.Reason = fmt.Sprintf("paused by an operator; run `relay resume %s`", settings.Name)
	}
	if led {
		withClient := lease.ConflictWith(settings.Key, settings.Identity, record.Notes, record.Holder)
		status.Conflict = cmp.Or(withClient, lease.ConflictIn(record.Notes, record.Holder))
	}
	return status
}

// oldestPending asks the source for the time of the oldest event that is neither delivered nor parked. It is zero if there is none.
func (r *storedRoute) oldestPending(ctx context.Context) (oldest time.Time, err error) {
	if gap := r.record.StoredGap(); gap != nil {
		return oldest, gap
	}
	passed := r.config.Source.Features().Passed
	err = r.follow(ctx, atCheckpoint, func(batch relay.Batch) error {
		for _, event := range withoutSettled(batch.Events, r.record.Settled) {
			if !event.Time.IsZero() && (oldest.IsZero() || event.Time.Before(oldest)) {
				oldest = event.Time
			}
		}
		if batch.CaughtUp || !oldest.IsZero() && (passed == nil || passed(batch.Position, oldest)) {
			return errStopReading
		}
		return nil
	})
	if !oldest.IsZero() && ctx.Err() != nil {
		err = nil // Other shards may have an older event, but this one is not far off.
	}
	return oldest, err
}
