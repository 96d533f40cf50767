package route

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/ordering"
)

// limit is a value of the label "limit".
type limit string

const (
	limitInFlight limit = "in_flight"
	limitAdaptive limit = "adaptive"
	limitGlobal   limit = "global"
	limitRate     limit = "rate"
	limitBuffer   limit = "buffer"
	limitRetries  limit = "retry_budget"
)

// governor decides when a call may start. It outlasts sessions, so that
// reconnecting forgets nothing of the sink's health, and is used by one pump at a time.
type governor struct {
	metrics *routeMetrics
	member  *resilience.Member

	breaker    resilience.Breaker
	budget     resilience.Budget
	limiter    resilience.Limiter
	rate, pace resilience.Pacer
	// quietUntil is the end of the wait that the sink has asked for.
	quietUntil time.Time

	// lanes has when each lane's last call succeeded, and the zero time for the ailing ones.
	lanes map[relay.Lane]time.Time
	// blocking are the limits that are holding something back, each counted once for that.
	blocking    map[limit]bool
	queued      bool // in the pool's line
	unreachable bool
}

func newGovernor(pool *resilience.Pool, metrics *routeMetrics, log *slog.Logger) *governor {
	g := &governor{metrics: metrics, member: pool.Join(), lanes: map[relay.Lane]time.Time{}, blocking: map[limit]bool{}}
	g.breaker.Changed = func(to resilience.BreakerState) {
		metrics.transitions.WithLabelValues(string(to)).Inc()
		metrics.breakerOpen.Set(gaugeOf(to != resilience.Closed))
		metrics.halfOpen.Store(to == resilience.HalfOpen)
		level := slog.LevelInfo
		if to == resilience.Open {
			level = slog.LevelWarn
		}
		log.Log(context.Background(), level, "the breaker moved", "to", to)
	}
	return g
}

// block counts a limit's hit when it begins, and returns blocked.
func (g *governor) block(which limit, blocked bool) bool {
	if blocked != g.blocking[which] {
		if g.blocking[which] = blocked; blocked {
			g.metrics.hits.WithLabelValues(string(which)).Inc()
		}
	}
	return blocked
}

// permit lets one call start. It must be passed to begin, or to forgo.
type permit struct {
	events        int
	probe, pooled bool
	// late is set if the call is over a rate that is only observed.
	late bool

	ticket      resilience.Ticket
	concurrency int
}

// admit reports whether a call may start. If not, and time alone will change that, it says when.
func (g *governor) admit(now time.Time, t *Tuning, window *ordering.Window, old bool) (granted permit, allowed bool, at time.Time) {
	defer func() {
		if !allowed && !g.blocking[limitGlobal] {
			g.withdraw()
		}
	}()
	g.blocking[limitGlobal] = false
	if now.Before(g.quietUntil) {
		return permit{}, false, g.quietUntil
	}
	if allowed, at := g.breaker.Allows(now); !allowed {
		return permit{}, false, at
	}
	granted = permit{events: math.MaxInt, probe: g.breaker.State() == resilience.Open}
	if t.Rate > 0 && !t.Observe {
		granted.events = max(1, t.Rate/10)
	}
	open := window.Calls()
	ailing, resting := window.Slots()
	if granted.probe {
		resting = 0
	}
	paced, paceAt := g.pace.Allows(now)
	inRate, rateAt := g.rate.Allows(now)
	full := g.block(limitInFlight, open+resting >= t.InFlight)
	slowed := g.block(limitAdaptive, !full && (open-ailing >= g.limiter.Calls(t.InFlight) || !paced))
	granted.late = g.block(limitRate, !inRate)
	switch {
	case t.Observe:
		clear(g.blocking) // Each call is one more that would have waited.
		if open+resting >= MostInFlight {
			return permit{}, false, time.Time{}
		}
	case !paced:
		return permit{}, false, paceAt
	case !inRate:
		return permit{}, false, rateAt
	case full || slowed:
		return permit{}, false, time.Time{}
	}
	granted.pooled = g.member.Acquire(old)
	if g.blocking[limitGlobal] = !granted.pooled; !granted.pooled && !g.queued {
		g.metrics.hits.WithLabelValues(string(limitGlobal)).Inc()
	}
	if g.queued = !granted.pooled; t.Observe {
		g.withdraw()
	}
	return granted, granted.pooled || t.Observe, time.Time{}
}

// withdraw is for when the route has no use for a slot of the pool.
func (g *governor) withdraw() {
	if g.queued {
		g.queued = false
		g.member.Withdraw()
	}
}

func (g *governor) forgo(granted permit) {
	if granted.pooled {
		g.member.Release()
	}
}

func (g *governor) begin(now time.Time, t *Tuning, granted *permit, call *ordering.Call, concurrency int) {
	granted.ticket, granted.concurrency = g.breaker.Begin(), concurrency
	if !granted.late {
		g.rate.Pay(now, len(call.Events), float64(t.Rate))
	}
	if paced, _ := g.pace.Allows(now); paced {
		g.pace.Pay(now, 1, g.limiter.Pace())
	}
	g.metrics.concurrency.Observe(float64(concurrency))
}

// askedWait has a ceiling, so that one wrong reply cannot stop a route for days.
func askedWait(result relay.Result) time.Duration { return min(result.RetryAfter, time.Hour) }

// end learns from a call. The backoff is what the window made of its results.
func (g *governor) end(now time.Time, done answer, backoff *ordering.Backoff) {
	var accepted, throttled, retried float64
	for _, result := range done.results {
		if result.RetryAfter > 0 && askedWait(result) > g.quietUntil.Sub(now) {
			g.quietUntil = now.Add(askedWait(result))
		}
		switch result.Outcome {
		case relay.Accepted:
			accepted++
		case relay.Throttled:
			throttled++
		case relay.Retry, relay.Broken:
			retried++
		case relay.Rejected, relay.Misconfigured:
		}
	}
	verdict, events := resilience.Nothing, float64(len(done.results))
	switch {
	case accepted > 0:
		verdict = resilience.Healthy
		g.budget.Earn()
		g.lanes[done.call.Lane] = now
	case retried > 0 && done.permit.probe:
		verdict = resilience.Sick
	case retried > 0 && throttled == 0 && backoff != nil && !backoff.Blamed:
		// A failure of some lanes among many is theirs, and not the sink's.
		if g.lanes[done.call.Lane] = (time.Time{}); g.ailsEverywhere() {
			verdict = resilience.Sick
		}
	}
	g.breaker.End(now, done.permit.ticket, verdict)

	sample := resilience.Sample{Accepted: accepted / events, Throttled: throttled / events, Concurrency: done.permit.concurrency}
	if done.timedOut && verdict == resilience.Sick && !done.call.Ailing {
		sample.TimedOut = retried / events
	}
	g.limiter.Record(sample)
}

// ailsEverywhere reports whether most lanes are failing, and some of every destination.
func (g *governor) ailsEverywhere() bool {
	ailing, touched := 0, map[string]bool{}
	for lane, succeeded := range g.lanes {
		if touched[lane.Destination] = touched[lane.Destination] || succeeded.IsZero(); succeeded.IsZero() {
			ailing++
		}
	}
	return 2*ailing > len(g.lanes) && !slices.Contains(slices.Collect(maps.Values(touched)), false)
}

// forgetIdleLanes keeps the lanes of long ago from outvoting an outage.
func (g *governor) forgetIdleLanes(now time.Time) {
	for lane, succeeded := range g.lanes {
		if !succeeded.IsZero() && now.Sub(succeeded) > 10*time.Minute {
			delete(g.lanes, lane)
		}
	}
}

// connected counts an attempt to connect, whose pace the route sets by itself.
func (g *governor) connected(now time.Time, err error) {
	switch {
	case err == nil && g.unreachable:
		g.breaker.Close()
	case err != nil && !isHalt(err) && !errors.Is(err, context.Canceled) && g.breaker.State() == resilience.Closed:
		g.breaker.End(now, g.breaker.Begin(), resilience.Sick)
	}
	g.unreachable = err != nil
}
