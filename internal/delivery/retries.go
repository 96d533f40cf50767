package delivery

import (
	"slices"
	"time"

	"github.com/relay/relay/ordering"
)

// pendingRetry is a failed call that waits for its time.
type pendingRetry struct {
	backoff   *ordering.Backoff
	due       time.Time
	throttled bool
}

// retryQueue is ordered by time.
type retryQueue []pendingRetry

func (q *retryQueue) push(retry pendingRetry) {
	at, _ := slices.BinarySearchFunc(*q, retry.due, func(r pendingRetry, due time.Time) int { return r.due.Compare(due) })
	*q = slices.Insert(*q, at, retry)
}

func (q *retryQueue) pop() *ordering.Backoff {
	first := (*q)[0]
	*q = (*q)[1:]
	return first.backoff
}

// Retrying reports whether any failed call waits for its time.
func (s *Sender) Retrying() bool { return len(s.retries) > 0 }

// RetryNow ends the wait of every failed call. It is for when there is reason to think that the sink is healthy again.
func (s *Sender) RetryNow() {
	for i := range s.retries {
		s.retries[i].due = time.Time{}
	}
}

// resumeRetries hands the failed calls that are due back to the window, and returns when the next will be, or zero.
func (s *Sender) resumeRetries(now time.Time) (wakeAt time.Time) {
	if !s.Admission.BreakerClosed() {
		// The breaker sets the pace. A failed call is resumed only to serve as its probe.
		allowed, at := s.Admission.breaker.Allows(now)
		if !allowed {
			return at
		}
		if s.Retrying() && !s.Window.Waiting() {
			s.Window.Resume(s.retries.pop())
		}
		return time.Time{}
	}
	for s.Retrying() {
		first := s.retries[0]
		if now.Before(first.due) {
			return first.due
		}
		if allowed, at := s.Admission.admitRetry(now, first.throttled); !allowed {
			return at
		}
		s.Window.Resume(s.retries.pop())
	}
	return time.Time{}
}
