package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// Unknown is the state of a route whose store cannot be read.
const Unknown routestats.State = "unknown"

// reportLife is well over the longest pause between a failing route's sessions.
const reportLife = 30 * time.Second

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
	// Conflict is set while the leader's config disagrees with a standby's, or with the one that the command was given.
	Conflict string `json:"conflict,omitempty"`
}

// Status takes no longer than its patience for the lag, beside the store's own limits.
func (t Timeline) Status(ctx context.Context, patience time.Duration) Status {
	record, err := t.load(ctx, t.Key)
	parked := 0
	if err == nil {
		parked, err = t.countParked(ctx, t.Key)
	}
	if err != nil {
		return Status{Route: t.Name, State: Unknown, Breaker: resilience.Closed, Reason: err.Error()}
	}
	status := t.StatusIn(record)
	status.Parked = parked

	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("the source did not answer within %s", patience))
	defer cancel()
	oldest, err := View{Timeline: t, Record: record}.OldestPending(ctx)
	if record.Gap != "" {
		err = record.StoredGap()
	}
	switch {
	case errors.Is(err, relay.ErrGap):
		status.State, status.Reason, status.LagError = routestats.Halted, route.WithHint(t.Config, err).Error(), "the route has a gap"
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

// StatusIn is what the record alone shows, so it has no lag and no parked count.
func (t Timeline) StatusIn(record relay.RouteRecord) Status {
	status := Status{Route: t.Name, Breaker: resilience.Closed}
	status.read(record)
	if record.Holder != "" {
		status.Conflict = cmp.Or(lease.ConflictWith(t.Key, t.Identity, record.Notes, record.Holder), lease.ConflictIn(record.Notes, record.Holder))
	}
	return status
}

func (s *Status) read(record relay.RouteRecord) {
	report := route.ReportIn(record.Notes)
	recent := !report.At.IsZero() && time.Since(report.At) < reportLife
	s.Leader, s.State = record.Holder, routestats.Running
	switch {
	case record.Holder != "" && report.Holder == record.Holder && report.State != routestats.Stopped:
		s.State, s.Reason, s.Breaker = report.State, report.Reason, report.Breaker
	case record.Holder != "":
		s.State = routestats.Starting
	case report.State == routestats.Reconnecting && recent:
		s.Leader, s.State, s.Reason, s.Breaker = report.Holder, report.State, report.Reason, report.Breaker
	case report.State == routestats.Halted:
		// Stopping relay does not cure a halt.
		s.State, s.Reason = report.State, report.Reason
	default:
		s.State = routestats.Stopped
	}
	if record.Notes[state.Breaker] == state.Paused {
		s.State, s.Breaker, s.Reason = routestats.Paused, resilience.Open, fmt.Sprintf("paused by an operator; run `relay resume %s`", s.Route)
	}
}
