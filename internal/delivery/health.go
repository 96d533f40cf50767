package delivery

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/ordering"
)

// mostRestRounds bounds how often the rest of a throttled call's slot doubles.
const mostRestRounds = 3

// end learns about the sink's health from a call. The verdict is what the window made of its results.
func (a *Admission) end(now time.Time, answer Answer, verdict ordering.Verdict, severalDestinations bool) {
	var accepted, throttled, failed float64
	timedOut := answer.timedOut
	for _, result := range answer.Results {
		timedOut = timedOut || result.TimedOut
		switch result.Outcome {
		case relay.Accepted:
			accepted++
		case relay.Throttled:
			throttled++
		case relay.Retry, relay.Broken:
			if failed == 0 {
				a.lastFailure = result.Err
			}
			failed++
		case relay.Rejected, relay.Misconfigured:
		}
	}
	health := resilience.Inconclusive
	switch {
	case accepted > 0:
		health = resilience.Healthy
		a.budget.Earn()
	case failed > 0 && answer.permit.probe, failed > 0 && throttled == 0 && verdict.Failures > 0 && !verdict.Explained():
		health = resilience.Unhealthy
	}
	a.breaker.End(now, answer.permit.ticket, health)

	if throttled > 0 && accepted == 0 {
		if !a.throttlesSink(answer.call, verdict, severalDestinations) {
			return
		}
		a.restSlot(now)
	}
	events := float64(len(answer.Results))
	sample := resilience.Sample{Accepted: accepted / events, Throttled: throttled / events, Concurrency: answer.permit.concurrency}
	if timedOut && health == resilience.Unhealthy && !answer.call.Failing {
		sample.TimedOut = failed / events
	}
	a.limiter.Record(sample)
}

// restSlot keeps the slot of a throttled call unused for a moment, unless a pace limits the calls.
func (a *Admission) restSlot(now time.Time) {
	if a.limiter.Pace() != 0 {
		a.rests = 0
		return
	}
	a.rests++
	rounds := min(1+a.rests/a.settings.InFlight, mostRestRounds)
	a.resting = append(a.resting, now.Add(a.settings.Backoff.Delay(rounds)))
	slices.SortFunc(a.resting, time.Time.Compare)
}

// throttlesSink takes a call that was throttled, and reports whether the whole route should slow down for it.
// It should not for one event, or for one destination among several, since those have waits of their own.
func (a *Admission) throttlesSink(call *ordering.Call, verdict ordering.Verdict, severalDestinations bool) bool {
	const failuresOfItsOwn = 3
	if verdict.EventsBlamed && verdict.Failures >= failuresOfItsOwn || verdict.AskedToWait && call.Lane.Destination != "" {
		return false
	}
	if !severalDestinations {
		return true
	}
	if call.LaneWasDown && verdict.LaneBlamed {
		return false
	}
	another := a.lastThrottled != "" && a.lastThrottled != call.Lane.Destination
	a.lastThrottled = call.Lane.Destination
	return another
}

// Connected takes the result of an attempt to connect. A failure counts as a failed call, but the breaker does not pace the attempts.
func (a *Admission) Connected(now time.Time, err error) {
	switch {
	case err == nil && a.unreachable:
		a.breaker.Close()
	case err != nil && !resilience.NeedsOperator(err) && !errors.Is(err, context.Canceled) && a.BreakerClosed():
		a.lastFailure = err
		a.breaker.End(now, a.breaker.Begin(), resilience.Unhealthy)
	}
	a.unreachable = err != nil
}
