package routestats

import (
	"math"
	"time"
)

// Patience is how long a route waits for its source or its store before that is a problem.
const Patience = 5 * time.Second

// DeferredWait is when the oldest deferred event began to wait. It applies while Deferred.Since is DeferredAt.
type DeferredWait struct{ DeferredAt, Since time.Time }

// SetOldestPending takes the oldest pending event's id and when it began to wait, or zero values if none is pending.
// An event that a new session reads again keeps the time that it had.
func (s *Stats) SetOldestPending(id string, since time.Time) {
	if id == "" || id != s.oldestID || s.OldestPending.IsZero() {
		s.OldestPending = since
	}
	s.oldestID = id
	s.HasRead = true
}

// SourceSilent reports whether the source has taken too long to return a batch.
func (s *Stats) SourceSilent(now time.Time) bool {
	return !s.Waits.Read.IsZero() && now.Sub(s.Waits.Read) >= Patience+s.IdleWait
}

// PendingSince is when the oldest event that is in memory or deferred began to wait, or zero.
func (s *Stats) PendingSince() time.Time {
	deferred := s.Deferred.Since
	if deferred.Equal(s.DeferredWait.DeferredAt) {
		deferred = s.DeferredWait.Since
	}
	if s.Deferred.Events > 0 && !deferred.IsZero() && (s.OldestPending.IsZero() || deferred.Before(s.OldestPending)) {
		return deferred
	}
	return s.OldestPending
}

// lag is NaN if the route knows of no pending event and cannot tell that there is none.
func (s *Stats) lag(now time.Time) float64 {
	if since := s.PendingSince(); !since.IsZero() {
		return max(0, now.Sub(since).Seconds())
	}
	known := false
	switch s.State {
	case Running, Paused:
		known = s.HasRead && !s.SourceSilent(now)
	case Standby:
		// The leader has the figure. A zero here leaves the maximum over all instances to the leader's.
		known = !s.Leading && s.LeaderKnowsLag && now.Sub(s.Waits.Store) < Patience
	default:
	}
	if known {
		return 0
	}
	return math.NaN()
}
