// Package resilience has the limits that keep a failing sink from harming other routes: a breaker, a retry budget,
// an adaptive limiter, a pacer and a shared pool of calls. All but Pool are for one goroutine, and are told the
// time instead of reading a clock.
package resilience

import "time"

// BreakerState is the position of a Breaker.
type BreakerState string

// A HalfOpen breaker has its one probe out.
const (
	Closed   BreakerState = "closed"
	Open     BreakerState = "open"
	HalfOpen BreakerState = "half_open"
)

// BreakerSettings say when a Breaker opens, and for how long.
type BreakerSettings struct {
	// MinCalls is how many calls the circuit breaker must have seen before it can open, at most 1,000. The breaker looks at up to
	// twice that many recent calls. The default is 10.
	MinCalls int `yaml:"min_calls"`
	// FailurePercent is the percentage of recent calls that must have failed for the circuit breaker to open. The default is 90.
	FailurePercent int `yaml:"failure_percent"`
	// OpenFor is how long an open circuit breaker waits before it tries one call. The default is 2s.
	OpenFor time.Duration `yaml:"open_for"`
}

// breakerMemory is how long a call stays in the window if no others push it out.
const breakerMemory = 2 * time.Minute

// Breaker stops calls to a sink whose latest ones have nearly all failed. Its
// window is counted in calls: failures come slowly, and in a window of time
// the successes before an outage would outnumber them. A breaker with zero Settings never opens.
type Breaker struct {
	Settings BreakerSettings
	// Changed is told of every transition.
	Changed func(to BreakerState)

	state  BreakerState
	period Ticket
	until  time.Time
	window []endedCall
}

type endedCall struct {
	at     time.Time
	failed bool
}

// Ticket ties a call to the state in which it began, so that a call that was
// already out can neither extend an opening nor pass for the probe.
type Ticket uint64

// Verdict is what a call says of the sink's health.
type Verdict uint8

// A call that failed through its own fault, or was throttled, is Inconclusive.
const (
	Inconclusive Verdict = iota
	Healthy
	Unhealthy
)

// State is Closed at first.
func (b *Breaker) State() BreakerState {
	if b.state == "" {
		return Closed
	}
	return b.state
}

// Allows reports whether a call may start. If not, it may at the time given, unless that is zero.
func (b *Breaker) Allows(now time.Time) (bool, time.Time) {
	if b.state == Open {
		return !now.Before(b.until), b.until
	}
	return b.state != HalfOpen, time.Time{}
}

// Begin is for a call that is allowed.
func (b *Breaker) Begin() Ticket {
	if b.state == Open {
		b.move(HalfOpen)
	}
	return b.period
}

// End takes the verdict of a call that has begun.
func (b *Breaker) End(now time.Time, ticket Ticket, verdict Verdict) {
	switch {
	case ticket != b.period:
	case b.state == HalfOpen && verdict == Unhealthy:
		b.open(now)
	case b.state == HalfOpen:
		b.Close()
	case verdict != Inconclusive && b.Settings.MinCalls > 0:
		b.record(now, verdict == Unhealthy)
		if verdict == Unhealthy && b.tooManyFailures() {
			b.open(now)
		}
	}
}

func (b *Breaker) record(now time.Time, failed bool) {
	b.window = append(b.window, endedCall{now, failed})
	for len(b.window) > 2*b.Settings.MinCalls || now.Sub(b.window[0].at) > breakerMemory {
		b.window = b.window[1:]
	}
}

func (b *Breaker) tooManyFailures() bool {
	if len(b.window) < b.Settings.MinCalls {
		return false
	}
	failures := 0
	for _, call := range b.window {
		if call.failed {
			failures++
		}
	}
	return 100*failures >= b.Settings.FailurePercent*len(b.window)
}

func (b *Breaker) open(now time.Time) {
	b.until = now.Add(b.Settings.OpenFor)
	b.move(Open)
}

// Abandon is for when the calls that are out will never be ended.
func (b *Breaker) Abandon(now time.Time) {
	if b.state == HalfOpen {
		b.open(now)
	}
}

// Close forgets every failure.
func (b *Breaker) Close() {
	b.window = nil
	if b.State() != Closed {
		b.move(Closed)
	}
}

func (b *Breaker) move(to BreakerState) {
	b.state = to
	b.period++
	b.Changed(to)
}
