package delivery

import (
	"time"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/ordering"
)

// WindowBackoff returns the waits for a sender's window. A lane that is down is tested as often as an open breaker tests the sink.
func (s Settings) WindowBackoff() ordering.Backoff {
	waits := ordering.Backoff{Base: s.Backoff.Base, Max: s.Backoff.Max, LaneMax: s.Backoff.Max, QuickPauses: 2 * s.Breaker.MinCalls}
	if s.Breaker.OpenFor > 0 {
		waits.LaneMax = min(waits.Max, s.Breaker.OpenFor)
	}
	return waits
}

// jitter draws a number from 0 to 1.
func jitter() float64 { return backoff.Jitter(time.Second).Seconds() }

// resumeRetries ends the waits that are due, and returns when the next will be, or zero.
func (s *Sender) resumeRetries(now time.Time) (wakeAt time.Time) {
	if s.Window.RetriesHeld() {
		return time.Time{} // The budget would be spent on a retry that may never start.
	}
	if s.Admission.BreakerClosed() {
		// Lanes and events take turns at the budget. A lane holds up events that have not failed, so it must not wait behind all others.
		first, second := s.Window.NextLaneRetry, s.Window.NextEventRetry
		if s.Admission.lastRetryWasOfLane {
			first, second = second, first
		}
		wakeAt = s.resumeDue(now, first)
		return Earliest(wakeAt, s.resumeDue(now, second))
	}
	// The breaker sets the pace. A wait is ended only to give it a probe.
	allowed, at := s.Admission.breaker.Allows(now)
	for allowed && !s.Window.Waiting() {
		retry, found := s.Window.NextLaneRetry()
		if !found {
			retry, found = s.Window.NextEventRetry()
		}
		if !found {
			break
		}
		s.Window.Resume(retry)
	}
	if allowed {
		return time.Time{}
	}
	return at
}

func (s *Sender) resumeDue(now time.Time, next func() (ordering.Retry, bool)) (wakeAt time.Time) {
	for {
		retry, found := next()
		if !found || now.Before(retry.Due) {
			return retry.Due
		}
		if !retry.Quick {
			if allowed, at := s.Admission.admitRetry(now, retry.Throttled); !allowed {
				return at
			}
		}
		s.Admission.lastRetryWasOfLane = retry.OfLane
		s.Window.Resume(retry)
	}
}

// prepareNextProbe follows the start of a breaker's probe. It gives the events that have failed their turn among the later ones.
func (s *Sender) prepareNextProbe() {
	if retry, found := s.Window.NextEventRetry(); found {
		s.Window.Resume(retry)
	}
}
