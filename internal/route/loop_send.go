package route

import (
	"cmp"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// send starts the calls that may start. It returns when time alone will let more start, or zero.
func (l *loop) send(now time.Time) time.Time {
	for {
		if l.phase == stopping || l.transaction.Closing(now) || !l.lease.MaySend() {
			l.sender.Suspend(now)
			return time.Time{}
		}
		l.applyRetryGate(now)
		started, wakeAt := l.sender.Dispatch(l.calls, now, l.read.old)
		if started {
			l.transaction.Join(now)
			// If a retry succeeds, the events that it releases must not get the chance to undo it.
			if l.window.FailingCalls() > 0 {
				l.transaction.CloseNow(now)
			}
		}
		if !l.carryOutActions() {
			return wakeAt
		}
	}
}

// takeAnswer takes the end of a call to the sink.
func (l *loop) takeAnswer(answer delivery.Answer) {
	now := time.Now()
	broken := l.takeResults(now, answer)
	settled := l.sender.Settle(now, answer)
	l.carryOutActions()
	if settled.BreakerClosed {
		l.retryParked()
	}
	if settled.LaneRecovered {
		l.wakeStored(now)
	}
	switch {
	case broken != nil, settled.Failed > 0 && l.transaction.Sink != nil:
		l.endForFailure(now, settled, broken)
	case settled.Failed > 0:
		l.takeFailure(now, answer, settled)
	default:
		l.clearFailureIfOver()
	}
}

func (l *loop) clearFailureIfOver() {
	if l.showsFailure && l.phase == running && !l.window.HasFailures() && l.parked.Deferred().Events == 0 {
		l.showsFailure = false
		l.route.status.showRunning()
	}
}

// takeFailure takes a failed call after which the loop can go on.
func (l *loop) takeFailure(now time.Time, answer delivery.Answer, settled delivery.Settlement) {
	if settled.Failure.Outcome == relay.Misconfigured {
		l.takeRefusal(settled)
	} else if l.probe.forSink {
		l.endProbe() // The cause of the halt is gone, and the sink has another problem.
	}
	if settled.Failures > 0 && l.phase != stopping && l.end.reason != halted {
		l.showRetry(now, answer, settled)
	}
	if l.read.full && now.Sub(l.deferredAt) >= deferEvery {
		l.deferWaiting(now)
	}
}

// takeResults does what the sender leaves to its caller. It runs first, so that the window sees which events are no longer parked.
// It returns the error of a Broken result, if there is one.
func (l *loop) takeResults(now time.Time, answer delivery.Answer) (broken error) {
	mayBeLate := l.tuning.TTL > 0 || answer.HasHeaders
	accepted := 0
	for i, result := range answer.Results {
		switch result.Outcome {
		case relay.Accepted:
			accepted++
			l.parked.Release(answer.Events[i])
			if mayBeLate {
				l.showLateness(now, answer.Events[i])
			}
		case relay.Broken:
			broken = cmp.Or(broken, relay.Broken.Wrap(result.Err))
		case relay.Retry, relay.Throttled, relay.Rejected, relay.Misconfigured:
		}
	}
	if accepted > 0 {
		l.refusal = refusal{}
	}
	if l.transaction.Open() {
		l.transaction.CountAccepted(accepted)
	} else if accepted > 0 {
		l.progress.delivered = true
		l.countDelivered(accepted)
	}
	return broken
}

func (l *loop) countDelivered(events int) {
	l.route.stats.Update(func(s *routestats.Stats) { s.Delivered += float64(events) })
	if l.probe.forSink && events > 0 {
		l.endProbe()
	}
}

func (l *loop) showRetry(now time.Time, answer delivery.Answer, settled delivery.Settlement) {
	r := l.route
	r.stats.CallRetried(answer.Events, answer.Results, settled.Failed)
	if !l.probe.active {
		l.showsFailure = true
		r.status.set(routestats.Running, fmt.Sprint(settled.Failure.Err))
	}
	if r.status.due("retry", 5*time.Second) {
		r.log.Warn("the sink failed; retrying",
			"events", settled.Failed, "attempt", settled.Failures, "in", settled.Due.Sub(now).Round(time.Millisecond), "reason", settled.Failure.Err)
	}
}

// showLateness takes an event that the sink has accepted, and reports it if it had expired or has a deadline that cannot be read.
func (l *loop) showLateness(now time.Time, event *relay.Event) {
	r := l.route
	deadline, unreadable := ordering.Deadline(event, l.tuning.TTL)
	if unreadable {
		r.stats.Update(func(s *routestats.Stats) { s.Counts.Warnings[ordering.ExpiresAtHeader]++ })
		if r.status.due(ordering.ExpiresAtHeader, time.Minute) {
			r.log.Warn("ignored an expires_at header; write it in RFC 3339, like 2030-01-31T12:00:00Z", "id", state.Abridge(event.ID))
		}
	}
	if deadline.IsZero() || !now.After(deadline) {
		return
	}
	r.stats.Update(func(s *routestats.Stats) { s.Counts.Late++ })
	r.addRecentLate(now)
	if r.status.due("late", time.Minute) {
		cause := "it expired while it was being sent"
		if r.config.DeadLetter == nil {
			cause = "the sink has no target for expired events; name one in dead_letter"
		}
		r.log.Warn("delivered an event that had expired", "id", state.Abridge(event.ID), "reason", cause)
	}
}
