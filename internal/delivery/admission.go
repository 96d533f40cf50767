package delivery

import (
	"log/slog"
	"math"
	"time"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/ordering"
)

// Settings are the limits on the calls to one sink.
type Settings struct {
	InFlight int
	// Rate is in events per second. Zero is no limit.
	Rate int
	// Observe counts what the limits on calls and rate would hold back, and lets it through, up to ObservedInFlight calls.
	Observe          bool
	ObservedInFlight int
	Timeout          time.Duration
	Backoff          backoff.Policy
	Breaker          resilience.BreakerSettings
}

// limit is a key of routestats.Counts.LimitHits.
type limit string

const (
	limitInFlight limit = "in_flight"
	limitAdaptive limit = "adaptive"
	limitGlobal   limit = "global"
	limitRate     limit = "rate"
	limitBuffer   limit = "buffer"
	limitRetries  limit = "retry_budget"
)

// Admission decides when a call may start. It outlasts its senders, so that
// reconnecting forgets nothing of the sink's health. One sender uses it at a time.
type Admission struct {
	settings Settings
	stats    *routestats.Recorder
	member   *resilience.Member
	// inPoolQueue is set while the member waits for a slot of the pool.
	inPoolQueue bool

	breaker    resilience.Breaker
	budget     resilience.Budget
	limiter    resilience.Limiter
	rate, pace resilience.Pacer
	// blocking has the limits that are holding something back. Each counts as one hit for as long as it does.
	blocking map[limit]bool

	// resting has, in order, when each slot is free again that a throttled call has left. They slow the route until it has a pace.
	resting            []time.Time
	rests              int
	lastRetryWasOfLane bool
	// lastThrottled is the destination of the last call that was throttled.
	lastThrottled string
	// lastFailure is the error of the last call, or attempt to connect, that failed.
	lastFailure error
	// unreachable is set if the last attempt to connect failed.
	unreachable bool
}

// NewAdmission returns an admission whose calls count against a pool. The caller must call Tune before any call starts.
func NewAdmission(member *resilience.Member, stats *routestats.Recorder, log *slog.Logger) *Admission {
	a := &Admission{stats: stats, member: member, blocking: map[limit]bool{}}
	stats.Update(func(s *routestats.Stats) {
		for _, which := range []limit{limitInFlight, limitAdaptive, limitGlobal, limitRate, limitBuffer, limitRetries} {
			s.Counts.LimitHits[string(which)] = 0
		}
	})
	from := resilience.Closed
	a.breaker.Changed = func(to resilience.BreakerState) {
		stats.Update(func(s *routestats.Stats) {
			s.Breaker = to
			s.Counts.BreakerTransitions[string(to)]++
		})
		// An open breaker goes through half open and back for each probe, which is not worth a line.
		switch {
		case to == resilience.Open && from == resilience.Closed:
			log.Warn("the circuit breaker has opened, so the sink gets one call at a time", "to", to, "reason", a.lastFailure)
		case to == resilience.Closed:
			log.Info("the circuit breaker has closed", "to", to)
		}
		from = to
	}
	return a
}

// Tune applies to the calls that start from now on.
func (a *Admission) Tune(settings Settings) {
	a.settings = settings
	a.breaker.Settings = settings.Breaker
}

// BreakerClosed reports whether the sink is taken to be healthy.
func (a *Admission) BreakerClosed() bool { return a.breaker.State() == resilience.Closed }

// CloseBreaker forgets the sink's failures.
func (a *Admission) CloseBreaker() { a.breaker.Close() }

// SetBufferFull counts the times that the route's buffer keeps it from reading.
func (a *Admission) SetBufferFull(full bool) { a.setBlocking(limitBuffer, full) }

func (a *Admission) setBlocking(which limit, blocking bool) {
	if blocking == a.blocking[which] {
		return
	}
	a.blocking[which] = blocking
	if blocking {
		a.countHit(which)
	}
}

func (a *Admission) countHit(which limit) {
	a.stats.Update(func(s *routestats.Stats) { s.Counts.LimitHits[string(which)]++ })
}

func (a *Admission) tick(now time.Time) { a.limiter.Tick(now, a.settings.InFlight) }

// permit lets one call start. It must be passed to release, whether or not a call starts.
type permit struct {
	// events is the most that the call may hold.
	events int
	// probe is set for the call that tests an open breaker, and pooled if the call has a slot of the pool.
	probe, pooled bool
	// overRate is set if the call exceeds a rate that is only observed.
	overRate bool

	// begin sets these.
	ticket      resilience.Ticket
	concurrency int
}

// admit reports whether a call may start. If not, and time alone will change that, it says when.
func (a *Admission) admit(now time.Time, window *ordering.Window, background bool) (granted permit, allowed bool, at time.Time) {
	granted, allowed, at = a.checkOwnLimits(now, window)
	if !allowed {
		a.withdraw()
		return permit{}, false, at
	}
	granted.pooled = a.member.Acquire(background)
	if !granted.pooled && !a.inPoolQueue {
		a.countHit(limitGlobal)
	}
	a.inPoolQueue = !granted.pooled
	if a.settings.Observe {
		a.withdraw()
	}
	return granted, granted.pooled || a.settings.Observe, time.Time{}
}

// checkOwnLimits is admit for every limit but the pool.
func (a *Admission) checkOwnLimits(now time.Time, window *ordering.Window) (granted permit, allowed bool, at time.Time) {
	if allowed, at := a.breaker.Allows(now); !allowed {
		return permit{}, false, at
	}
	settings := &a.settings
	granted = permit{events: math.MaxInt, probe: a.breaker.State() == resilience.Open}
	if settings.Rate > 0 && !settings.Observe {
		granted.events = max(1, settings.Rate/10)
	}
	open := window.Calls()
	failing := window.FailingCalls()
	inPace, paceAt := a.pace.Allows(now)
	inRate, rateAt := a.rate.Allows(now)
	for len(a.resting) > 0 && !now.Before(a.resting[0]) {
		a.resting = a.resting[1:]
	}
	if len(a.resting) > 0 && open+len(a.resting) >= settings.InFlight && a.limiter.Pace() == 0 {
		inPace, paceAt = false, a.resting[0]
	}
	full := open >= settings.InFlight
	slowed := !full && (open-failing >= a.limiter.Calls(settings.InFlight) || !inPace)
	a.setBlocking(limitInFlight, full)
	a.setBlocking(limitAdaptive, slowed)
	a.setBlocking(limitRate, !inRate)
	granted.overRate = !inRate
	switch {
	case settings.Observe:
		clear(a.blocking) // Each call is one more that would have waited.
		return granted, open < settings.ObservedInFlight, time.Time{}
	case !inPace:
		return permit{}, false, paceAt
	case !inRate:
		return permit{}, false, rateAt
	}
	return granted, !full && !slowed, time.Time{}
}

// admitRetry reports whether a failed call may be resumed, and otherwise when it may.
func (a *Admission) admitRetry(now time.Time, throttled bool) (allowed bool, at time.Time) {
	// A pace that was set for throttling already bounds these retries, and the budget would hide the sink's true rate.
	if throttled && a.limiter.Pace() != 0 && !a.settings.Observe {
		return true, time.Time{}
	}
	allowed, at = a.budget.Spend(now)
	a.setBlocking(limitRetries, !allowed)
	return allowed, at
}

// withdraw is for when the sender has no use for a slot of the pool.
func (a *Admission) withdraw() {
	if a.inPoolQueue {
		a.inPoolQueue = false
		a.member.Withdraw()
	}
}

// release gives back a permit's slot of the pool. Any goroutine may call it.
func (a *Admission) release(granted permit) {
	if granted.pooled {
		a.member.Release()
	}
}

// begin charges a call of so many events to the limits.
func (a *Admission) begin(now time.Time, granted *permit, events, concurrency int) {
	granted.ticket = a.breaker.Begin()
	granted.concurrency = concurrency
	if !granted.overRate {
		a.rate.Pay(now, events, float64(a.settings.Rate))
	}
	if inPace, _ := a.pace.Allows(now); inPace {
		a.pace.Pay(now, 1, a.limiter.Pace())
	}
}
