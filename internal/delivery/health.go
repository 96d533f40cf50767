package delivery

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/ordering"
)

const (
	// longestRetryAfter keeps one wrong reply from stopping a route for days.
	longestRetryAfter = time.Hour
	// laneMemory is how long a lane's last success counts.
	laneMemory = 10 * time.Minute
)

// end learns about the sink's health from a call. The backoff is what the window made of its results.
func (a *Admission) end(now time.Time, answer Answer, backoff *ordering.Backoff) {
	var accepted, throttled, failed float64
	for _, result := range answer.Results {
		if wait := min(result.RetryAfter, longestRetryAfter); wait > 0 && wait > a.quietUntil.Sub(now) {
			a.quietUntil = now.Add(wait)
		}
		switch result.Outcome {
		case relay.Accepted:
			accepted++
		case relay.Throttled:
			throttled++
		case relay.Retry, relay.Broken:
			failed++
		case relay.Rejected, relay.Misconfigured:
		}
	}
	verdict := resilience.Inconclusive
	switch {
	case accepted > 0:
		verdict = resilience.Healthy
		a.budget.Earn()
		a.laneSucceededAt[answer.call.Lane] = now
	case failed > 0 && answer.permit.probe:
		verdict = resilience.Unhealthy
	case failed > 0 && throttled == 0 && backoff != nil && !backoff.Blamed:
		a.laneSucceededAt[answer.call.Lane] = time.Time{}
		// If only some lanes among many fail, they are at fault and the sink is not.
		if a.failsEverywhere() {
			verdict = resilience.Unhealthy
		}
	}
	a.breaker.End(now, answer.permit.ticket, verdict)

	events := float64(len(answer.Results))
	sample := resilience.Sample{Accepted: accepted / events, Throttled: throttled / events, Concurrency: answer.permit.concurrency}
	if answer.timedOut && verdict == resilience.Unhealthy && !answer.call.Failing {
		sample.TimedOut = failed / events
	}
	a.limiter.Record(sample)
}

// failsEverywhere reports whether most lanes are failing, and some lane of every destination.
func (a *Admission) failsEverywhere() bool {
	failingLanes := 0
	destinations := map[string]bool{}
	failingDestinations := map[string]bool{}
	for lane, succeededAt := range a.laneSucceededAt {
		destinations[lane.Destination] = true
		if succeededAt.IsZero() {
			failingLanes++
			failingDestinations[lane.Destination] = true
		}
	}
	return 2*failingLanes > len(a.laneSucceededAt) && len(failingDestinations) == len(destinations)
}

// ForgetIdleLanes keeps lanes that succeeded long ago from hiding an outage.
func (a *Admission) ForgetIdleLanes(now time.Time) {
	maps.DeleteFunc(a.laneSucceededAt, func(_ relay.Lane, succeededAt time.Time) bool {
		return !succeededAt.IsZero() && now.Sub(succeededAt) > laneMemory
	})
}

// Connected takes the result of an attempt to connect. A failure counts as a failed call, but the breaker does not pace the attempts.
func (a *Admission) Connected(now time.Time, err error) {
	switch {
	case err == nil && a.unreachable:
		a.breaker.Close()
	case err != nil && !resilience.NeedsOperator(err) && !errors.Is(err, context.Canceled) && a.BreakerClosed():
		a.breaker.End(now, a.breaker.Begin(), resilience.Unhealthy)
	}
	a.unreachable = err != nil
}
