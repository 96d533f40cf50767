package route

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/routestats"
)

const (
	// A halted route is tried again after this long, and up to twice as long.
	haltedPause = 2 * time.Second
	// An attempt may list a whole backlog before it halts again, so the pause is at least this many times as long as that took.
	haltedPauseFactor  = 20
	longestHaltedPause = time.Minute
	// An attempt that has lasted this long starts the backoff afresh.
	longAttempt = time.Minute
)

// supervisor starts one attempt after another, each of which runs a session if the lease is free.
type supervisor struct {
	route *Route
	// failures counts the attempts in a row that have failed.
	failures int

	draining bool
	// until is where a drain ends, once that is known.
	until relay.Position
	// leaderRenewal is the leader's relay.RouteRecord.Renewal, as a drain last saw it.
	leaderRenewal string
}

func (s *supervisor) run(ctx context.Context) error {
	r := s.route
	defer func() { r.config.Store.Close() }() // The first attempt may replace the store.
	defer r.pool.Reserve(0)
	defer r.status.set(routestats.Stopped, "")
	defer r.candidate.Release()
	defer r.logProblems(ctx)()
	for {
		began := time.Now()
		r.status.beginAttempt(began)
		var end ending
		if err := panics.Catch(func() error { end = s.attempt(ctx); return nil }); err != nil {
			end = endedBy(err)
		}
		if end.reason == drained && s.draining {
			return nil
		}
		if ctx.Err() != nil {
			return s.interrupted(ctx)
		}
		pause, err := s.afterAttempt(ctx, end, time.Since(began))
		if err != nil && s.draining {
			return err
		}
		r.candidate.Reserve(ctx, pause)
		if !backoff.Sleep(ctx, pause) {
			return s.interrupted(ctx)
		}
	}
}

// attempt runs a session if the lease is free. Otherwise it fails with a *relay.LeaseHeldError.
func (s *supervisor) attempt(ctx context.Context) ending {
	if err := s.findState(ctx); err != nil {
		return endedBy(err)
	}
	if err := s.findEnd(ctx); err != nil {
		return endedBy(err)
	}
	writer, stored, err := s.route.candidate.Acquire(ctx)
	if held, isHeld := errors.AsType[*relay.LeaseHeldError](err); isHeld && s.until != "" {
		return s.checkLeaderProgress(ctx, held)
	}
	if err != nil {
		return endedBy(err)
	}
	return newSession(s, writer, stored).run(ctx)
}

// findState learns the key under which the route is stored, unless it is known.
func (s *supervisor) findState(ctx context.Context) error {
	r := s.route
	if r.config.Match == nil {
		return nil
	}
	match, err := r.config.Match(ctx)
	if err != nil {
		return err
	}
	r.config.applyMatch(match)
	r.candidate.Key = r.config.Key
	r.candidate.Store = r.config.Store
	return nil
}

// findEnd learns where a drain ends, unless that is known.
func (s *supervisor) findEnd(ctx context.Context) (err error) {
	if !s.draining || s.until != "" {
		return nil
	}
	s.until, err = s.route.config.Source.End(ctx)
	if err != nil && endedBy(err).reason == halted {
		// A source whose history has ended has no latest point. The route delivers the rest, and halts at the gap.
		if check, checkErr := CheckForGap(ctx, s.route.config); checkErr == nil && check.Gap != nil {
			return nil //nolint:nilerr // See above.
		}
	}
	return err
}

// checkLeaderProgress is a drain's attempt while another instance leads. Until that has done the drain's work, it fails with held.
func (s *supervisor) checkLeaderProgress(ctx context.Context, held *relay.LeaseHeldError) ending {
	config := &s.route.config
	stored, err := config.Store.Load(ctx)
	if err != nil {
		return endedBy(held)
	}
	conflict := lease.ConflictWith(config.Key, config.Identity, stored.Notes, held.Holder)
	// A lease that is not renewed belongs to a leader that was killed, and will be free in a moment.
	renewed := s.leaderRenewal != "" && s.leaderRenewal != stored.Renewal && stored.Holder != ""
	s.leaderRenewal = stored.Renewal
	switch {
	case conflict != "" && renewed:
		return endedBy(relay.Misconfigured.Wrap(errors.New(conflict)))
	case conflict == "" && config.Source.Reached(stored.Position, s.until):
		if deferred, err := hasDeferred(ctx, config.Store); err == nil && !deferred {
			return ending{reason: drained}
		}
	}
	return endedBy(held)
}

// afterAttempt shows how an attempt ended, and returns the pause before the next. A drain gives up if it returns an error.
func (s *supervisor) afterAttempt(ctx context.Context, end ending, lasted time.Duration) (time.Duration, error) {
	r := s.route
	if held, isHeld := errors.AsType[*relay.LeaseHeldError](end.err); isHeld {
		return lease.StandbyPause, s.standBy(ctx, held)
	}
	switch end.reason {
	case paused:
		return 0, s.pausedError()
	case resumed:
		return 0, nil
	case yielded:
		r.status.showYielded()
		return lease.YieldPause, nil
	case halted:
		err := WithHint(r.config, end.err)
		r.status.showHalted(err)
		pause := haltedPause + backoff.Jitter(haltedPause)
		return max(pause, min(haltedPauseFactor*r.status.timeToHaltAgain, longestHaltedPause)), err
	case drained:
		end.err = errors.New("the reader has reached its end") // Only the reader of a drain should have one.
	default:
	}
	if end.othersWork {
		// With no pause the lease stays here, where it is known what has failed.
		r.status.showReconnecting(end.err, 0)
		return 0, nil
	}
	if lasted > longAttempt {
		s.failures = 0
	}
	s.failures++
	tuning := r.tuning.Load()
	policy := backoff.Policy{Base: tuning.Backoff.Base, Max: min(tuning.Backoff.Max, lease.LongestRetryPause)}
	pause := policy.Delay(s.failures)
	if !r.admission.BreakerClosed() {
		pause = max(pause, min(tuning.Breaker.OpenFor, lease.LongestRetryPause))
	}
	r.status.showReconnecting(end.err, pause)
	return pause, nil
}

// standBy returns an error if the route is paused, since a drain would then wait for ever.
func (s *supervisor) standBy(ctx context.Context, held *relay.LeaseHeldError) error {
	r := s.route
	s.failures = 0
	r.notes.Store(&held.Notes)
	r.admission.CloseBreaker()
	isPaused := lease.ControlIn(held.Notes).Paused()
	r.status.showStandby(held, isPaused)
	r.status.showConflict(r.candidate.CheckLeader(ctx, held))
	if !s.draining {
		r.candidate.Bid(ctx, held.Notes)
	}
	if isPaused {
		return s.pausedError()
	}
	return nil
}

func (s *supervisor) pausedError() error {
	return fmt.Errorf("%s; run `relay resume %s`", pausedReason, s.route.config.Name)
}

// interrupted says why a drain did not finish.
func (s *supervisor) interrupted(ctx context.Context) error {
	r := s.route
	status := r.Status()
	reason := status.Reason
	switch delays := health.Delays(r.config.Name, r.Problems()); {
	case status.State == routestats.Standby && delays != "":
		reason += ", and the route has a problem: " + delays
	case reason == "":
		reason = delays
	}
	if reason != "" {
		return fmt.Errorf("%w; last: %s", context.Cause(ctx), reason)
	}
	return context.Cause(ctx)
}
