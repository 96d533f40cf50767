package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

// Unknown is the state of a route whose store cannot be read.
const Unknown = routestats.Unknown

const (
	// reportLifetime is well over the longest pause between a failing route's sessions.
	reportLifetime = 30 * time.Second
	// statusesAtOnce is low because reading the lag of a route on the WAL takes a replication slot.
	statusesAtOnce = 4
	// silentSourceTimeout bounds the wait for a source that does not answer the route's leader either.
	silentSourceTimeout = 2 * time.Second
)

// Status is a route as its store and its source show it, whether or not an instance is running.
type Status struct {
	Route string `json:"route"`
	// Leader is empty if no instance is at work on the route.
	Leader string           `json:"leader"`
	State  routestats.State `json:"state"`
	// LagSeconds is nil if relay cannot tell the lag, and LagError then says why.
	LagSeconds *float64                `json:"lag_seconds"`
	LagError   string                  `json:"lag_error,omitempty"`
	Breaker    resilience.BreakerState `json:"breaker"`
	Parked     int                     `json:"parked"`
	Deferred   int                     `json:"deferred"`
	Reason     string                  `json:"reason"`
	// Conflict is set while the leader's config disagrees with a standby's, or with the client's.
	Conflict string `json:"conflict,omitempty"`
	// Problems is empty only if the route is healthy. A health.Adviser makes their JSON.
	Problems []health.Problem `json:"-"`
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
	var stored storedEvents
	var err error
	if r.record, err = r.loadRecord(ctx, r.config.Key); err == nil {
		err = r.withStore(r.config.Key, func(store relay.Store) (err error) {
			stored, err = countStored(ctx, r.config, store, r.record)
			return err
		})
	}
	if err != nil {
		stats := routestats.Stats{Status: routestats.Status{State: Unknown, Reason: err.Error()}}
		return Status{Route: r.config.Name, State: Unknown, Breaker: resilience.Closed, Reason: stats.Reason, Problems: health.Find(stats, time.Now())}
	}

	if reported := currentHealth(r.record); reported != nil && health.Has(reported.Problems, health.SourceSilent) {
		lagTimeout = min(lagTimeout, silentSourceTimeout)
	}
	asking, cancel := context.WithTimeoutCause(ctx, lagTimeout, fmt.Errorf("the source did not answer within %s", lagTimeout))
	defer cancel()
	asked := time.Now()
	lag, err := r.measureLag(asking, stored.deferred)
	if asking.Err() != nil {
		// The leader may have reported the cause meanwhile.
		if record, err := r.loadRecord(ctx, r.config.Key); err == nil {
			r.record = record
		}
	}
	status := statusIn(r.config, r.record)
	status.Parked, status.Deferred = stored.parked.Events, stored.deferred.Events
	stats := statsOf(r.config, r.record, status, stored)
	switch {
	case errors.Is(err, relay.ErrGap):
		stats.Halt = route.WithHint(r.config, err)
		status.State, status.Reason = routestats.Halted, stats.Halt.Error()
		stats.State, stats.Reason = status.State, status.Reason
		stats.Reported = health.Without(stats.Reported, health.Gap, health.Halted)
		status.LagError = "the route has a gap"
	case err != nil && asking.Err() != nil:
		status.LagError = context.Cause(asking).Error()
		stats.Waits.Read = asked
	case err != nil:
		status.LagError = err.Error()
	default:
		stats.Lag = lag.seconds()
		status.LagSeconds = new(stats.Lag)
		if lag.unseen && time.Since(lag.since) > health.StalledAfter+stats.IdleWait {
			stats.Waits.Delivery = lag.since
		}
	}
	if reported := currentHealth(r.record); reported != nil && !lag.unseen {
		// The leader knows best whether it is behind, and whether the source answers it.
		stats.Lag, stats.Waits.Read = math.NaN(), time.Time{}
	}
	status.Problems = health.Find(stats, time.Now())
	return status
}

// WaitsForRetryAfter reports whether a route's leader waits as the sink asked. It is only for advice, so it reports false on an error.
func (c *Client) WaitsForRetryAfter(ctx context.Context, routeName string) bool {
	r, err := c.loadRoute(access.AcceptReadOnly(ctx), routeName)
	if err != nil {
		return false
	}
	reported := currentHealth(r.record)
	return reported != nil && health.HasRetryAfter(reported.Problems, time.Now())
}

// currentHealth is nil unless the route has a leader that has reported its problems.
func currentHealth(record relay.RouteRecord) *route.ReportedHealth {
	if report := route.ReportIn(record.Notes); record.Holder != "" && report.Holder == record.Holder && report.State != routestats.Stopped {
		return report.Health
	}
	return nil
}

// statsOf returns what health.Find needs of a route that another process runs, or that none does.
func statsOf(settings route.Config, record relay.RouteRecord, status Status, stored storedEvents) routestats.Stats {
	features := settings.Source.Features()
	stats := routestats.Stats{
		Status:   routestats.Status{State: status.State, Reason: status.Reason, Conflict: status.Conflict},
		Breaker:  status.Breaker,
		Parked:   stored.parked,
		Deferred: stored.deferred,
		Consumes: features.ConsumedBy != "", IdleWait: features.IdleWait, Expires: settings.TTL > 0 && settings.DeadLetter != nil,
	}
	reported := route.ReportIn(record.Notes).Problems()
	switch {
	case currentHealth(record) != nil:
		stats.Reported = health.Without(reported, health.Parked, health.Deferred)
		if status.State == routestats.Running {
			stats.Reason, stats.Breaker = "", resilience.Closed // The reported problems cover both.
		}
	case status.State == routestats.Halted, status.State == routestats.Reconnecting:
		stats.Reported = health.Without(reported, health.Parked, health.Deferred, health.DeadLetters, health.Expired, health.Late)
		fallthrough
	default:
		health.Inherit(&stats, reported)
	}
	if health.Has(stats.Reported, health.Gap) {
		stats.Halt = relay.ErrGap
	}
	if status.State == routestats.Starting && !health.Has(stats.Reported, health.Starting) {
		// The store does not say since when.
		stats.Reported = append(stats.Reported, health.Problem{Kind: health.Starting, Severity: health.SeverityOf(health.Starting)})
	}
	return stats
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
