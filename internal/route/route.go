// Package route carries events from one reader of a source to one sink.
//
// A route is a series of sessions. Each takes the lease, opens the source at
// the stored checkpoint, connects the sink and relays until something ends it.
// Whatever that was, the cure is the same: a new session, after a pause.
package route

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

const (
	standbyPause = 200 * time.Millisecond
	// longestReconnectPause keeps a long outage from delaying its own recovery.
	longestReconnectPause = 5 * time.Second
	// A halted route is tried again after this long, and up to twice as long.
	haltedPause = 2 * time.Second
	// An attempt may list a whole backlog before it halts again, so the pause is
	// also this many times its length, up to the longest.
	haltedRest, longestHaltedPause = 20, time.Minute
)

// Route is a Config at work.
type Route struct {
	// config's Tuning is only the first one; see tuned.
	config   Config
	tuned    atomic.Pointer[Tuning]
	host     *Host
	log      *slog.Logger
	metrics  *routeMetrics
	governor *governor
	hot      hotSpots
	uploads  uploads
	notes    atomic.Pointer[relay.Notes]
	draining bool
	// ended is the term of the last session, while this instance may still have its lease.
	ended *relay.Lease
	// triedReservation is the last Reserved note that this instance has acted on.
	triedReservation string
	// rival is nil unless this instance stands by for a leader with another config.
	rival *rival
	// lastRenewal is the leader's, as a drain last saw it.
	lastRenewal string

	// probeBegan is set while an attempt tests whether a halt is cured, and
	// probeCost is how long it took to find that it was not.
	probeBegan time.Time
	probeCost  time.Duration
	// lastRetry is when the parked events were last retried, and heededRetry the note that was then in force.
	lastRetry   time.Time
	heededRetry string

	// haltedBy is the cause of the last halt, and leader who last held the lease against this instance.
	haltedBy atomic.Pointer[error]
	leader   atomic.Pointer[string]

	mutex  sync.Mutex
	status routestats.Status
	logged map[string]time.Time // when each kind of recurring message was last logged
}

// New returns a route that has not started.
func New(config Config, host *Host, log *slog.Logger, registerer prometheus.Registerer) *Route {
	r := &Route{
		config:  config,
		host:    host,
		log:     log.With("route", config.Name),
		metrics: newMetrics(config.Name, registerer),
		status:  routestats.Status{Route: config.Name, State: routestats.Starting},
		logged:  map[string]time.Time{},
	}
	r.governor = newGovernor(host.Pool, r.metrics, r.log)
	r.Tune(config.Tuning)
	return r
}

// Tune takes effect within a moment, and interrupts nothing. Any goroutine may call it.
func (r *Route) Tune(tuning Tuning) {
	r.tuned.Store(&tuning)
	r.governor.member.Reserve(tuning.Reserved)
	r.metrics.showTuning(tuning)
}

// Run relays until ctx ends, then finishes the calls in flight and checkpoints.
func (r *Route) Run(ctx context.Context) {
	panics.Restart(ctx, r.log, "route", func() {
		r.Tune(*r.tuned.Load())     // After a panic, this takes the route's reserved calls again.
		_ = r.supervise(ctx, false) // Without draining, only ctx ends it.
	})
}

// Drain relays all that has been committed so far, or waits for the leader to.
// It returns nil once that is checkpointed, and gives up if the route halts.
func (r *Route) Drain(ctx context.Context) error {
	return panics.Catch(func() error { return r.supervise(ctx, true) })
}

func (r *Route) supervise(ctx context.Context, draining bool) error {
	r.draining = draining
	defer func() { r.config.Store.Close() }()
	defer r.governor.member.Reserve(0)
	defer r.setStatus(routestats.Stopped, "")
	defer r.release()
	var until relay.Position
	for failures := 0; ; {
		began := time.Now()
		if r.probeBegan, r.probeCost = (time.Time{}), 0; r.Status().State == routestats.Halted {
			r.probeBegan = began
		}
		err := panics.Catch(func() (err error) {
			if err := r.findState(ctx); err != nil {
				return err
			}
			if draining && until == "" {
				// A source whose history has ended has no latest point. The route delivers the rest, and halts at the gap.
				if until, err = r.config.Source.End(ctx); err != nil && (!isHalt(err) || !r.hasGap(ctx)) {
					return err
				}
			}
			return r.attempt(ctx, until)
		})
		pause := standbyPause
		held, isStandby := errors.AsType[*relay.LeaseHeldError](err)
		switch {
		case err == nil && draining:
			return nil
		case ctx.Err() != nil:
			return r.interrupted(ctx)
		case isStandby:
			failures = 0
			r.notes.Store(&held.Notes)
			r.becomeStandby(held)
			r.checkLeader(ctx, held)
			if !draining {
				r.bid(ctx, held.Notes)
			} else if held.Notes[state.Breaker] == state.Paused {
				return WithHint(r.config, errPaused)
			}
		case errors.Is(err, errPaused) && draining:
			return WithHint(r.config, err)
		case errors.Is(err, errPaused), errors.Is(err, errResumed):
			pause = 0
		case errors.Is(err, errYielded):
			r.log.Info(err.Error())
			r.setStatus(routestats.Standby, err.Error())
			pause = standBack
		case isHalt(err):
			err = WithHint(r.config, err)
			r.halt(err)
			if draining {
				return err
			}
			pause = haltedPause + backoff.Policy{Base: haltedPause, Max: haltedPause}.Delay(1)
			pause = max(pause, min(haltedRest*r.probeCost, longestHaltedPause))
		default:
			if time.Since(began) > time.Minute {
				failures = 0
			}
			failures++
			reconnect := r.tuned.Load().Backoff
			reconnect.Max = min(reconnect.Max, longestReconnectPause)
			if pause = reconnect.Delay(failures); r.governor.breaker.State() != resilience.Closed {
				pause = max(pause, min(r.governor.breaker.Settings.OpenFor, longestReconnectPause))
			}
			r.reconnecting(err, pause)
		}
		if r.reserve(ctx, pause); !backoff.Sleep(ctx, pause) {
			return r.interrupted(ctx)
		}
	}
}

func (r *Route) hasGap(ctx context.Context) bool {
	check, err := CheckForGap(ctx, r.config)
	return err == nil && check.Gap != nil
}

// interrupted says why a drain did not finish.
func (r *Route) interrupted(ctx context.Context) error {
	if reason := r.Status().Reason; reason != "" {
		return fmt.Errorf("%w; last: %s", context.Cause(ctx), reason)
	}
	return context.Cause(ctx)
}

// attempt runs a session if the lease is free. It returns nil only on reaching until.
func (r *Route) attempt(ctx context.Context, until relay.Position) error {
	asked := time.Now()
	lease, record, err := r.acquire(ctx)
	if held, isHeld := errors.AsType[*relay.LeaseHeldError](err); isHeld && until != "" {
		return r.drainedByLeader(ctx, held, until)
	}
	if err != nil {
		return err
	}
	r.endRivalry(ctx)
	r.notes.Store(&record.Notes)
	s := &session{Route: r, keeper: newKeeper(r.config.Store, lease, record, asked, &r.uploads), stored: record.Checkpoint, until: until}
	s.batchBytes = min(r.tuned.Load().Buffer/4, largestBatch)
	defer s.closeReader() // After a panic too, or the reader would keep its slot from the next session.
	return s.run(ctx)
}

// drainedByLeader returns nil once the leader has done a drain's work, and until then the error that it is given.
func (r *Route) drainedByLeader(ctx context.Context, held *relay.LeaseHeldError, until relay.Position) error {
	stored, err := r.config.Store.Load(ctx)
	if err != nil {
		return held
	}
	conflict := ConflictWith(r.config, stored.Notes, held.Holder)
	// A lease that is not renewed belongs to a leader that was killed, and will be free in a moment.
	renewed := r.lastRenewal != "" && r.lastRenewal != stored.Renewal && stored.Holder != ""
	switch r.lastRenewal = stored.Renewal; {
	case conflict != "" && renewed:
		return relay.Misconfigured.Wrap(errors.New(conflict))
	case conflict == "" && r.config.Source.Reached(stored.Position, until):
		return nil
	}
	return held
}

// isHalt reports an error that only a person can cure.
func isHalt(err error) bool {
	outcome := relay.ResultOf(err).Outcome
	return errors.Is(err, relay.ErrGap) || outcome == relay.Rejected || outcome == relay.Misconfigured
}
