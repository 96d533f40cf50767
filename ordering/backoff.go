package ordering

import (
	"math"
	"slices"
	"time"

	"github.com/relay/relay"
)

// Backoff bounds the waits after failures. The longest wait starts at Base and doubles with each failure,
// up to Max for an event, and up to LaneMax for the next call of a lane that is down.
type Backoff struct {
	Base, Max, LaneMax time.Duration
	// QuickPauses is how many of a lane's first pauses stay at Base, unless the lane is serial or is blamed.
	// They let the caller's circuit breaker see enough calls to open soon.
	QuickPauses int
}

// backoff has events that failed in one call. They, and the later events of their aggregates, wait for Resume.
type backoff struct {
	due       time.Time
	lane      *lane
	indexes   []uint64
	throttled bool
}

func (w *Window) eventDelay(failures int, jitter float64) time.Duration {
	waits := w.limits.Backoff
	return time.Duration(jitter * min(float64(waits.Max), math.Ldexp(float64(waits.Base), failures-1)))
}

// nextPause returns how long a lane that is down waits for its next call.
func (w *Window) nextPause(l *lane, jitter float64) time.Duration {
	waits := w.limits.Backoff
	l.quick = l.quickPauses < waits.QuickPauses && !w.limits.Call.Serial && !w.history.laneIsBlamed(l.key, l.laneHistory) &&
		l.lastFailure.Outcome == relay.Retry
	if l.quick {
		l.quickPauses++
		return time.Duration(jitter * float64(waits.Base))
	}
	ceiling := math.Ldexp(float64(waits.Base), l.probes)
	l.probes++
	if ceiling >= float64(waits.LaneMax) {
		return waits.LaneMax
	}
	return time.Duration(jitter * ceiling)
}

// insertByTime keeps a list sorted, with equal times in the order of their arrival.
func insertByTime[T any](list []T, added T, timeOf func(T) time.Time) []T {
	at, _ := slices.BinarySearchFunc(list, timeOf(added), func(each T, due time.Time) int {
		if timeOf(each).After(due) {
			return 1
		}
		return -1
	})
	return slices.Insert(list, at, added)
}

func (w *Window) startBackoff(added backoff) {
	w.backoffs = insertByTime(w.backoffs, added, func(b backoff) time.Time { return b.due })
}

// continueBackoff takes an event that had failed before it was added to this window.
func (w *Window) continueBackoff(index uint64) {
	l, f := w.at(index).lane, w.failures[index]
	if w.at(index).probe && l.down {
		w.readyToRetry(l, index) // The lane's pause is its backoff.
		return
	}
	if !f.blamed() && l.succeeded > f.evidenceFrom && f.due.After(l.usedAt) {
		f.due = l.usedAt // It may have failed only because its lane was down.
	}
	w.startBackoff(backoff{due: f.due, lane: l, indexes: []uint64{index}})
}

// pause keeps a lane that is down from starting a call until Resume.
func (w *Window) pause(l *lane) {
	w.unpause(l)
	l.paused = true
	w.pausedLanes = insertByTime(w.pausedLanes, l, func(each *lane) time.Time { return each.pausedUntil })
}

func (w *Window) unpause(l *lane) {
	if l.paused {
		l.paused = false
		w.pausedLanes = slices.DeleteFunc(w.pausedLanes, func(each *lane) bool { return each == l })
	}
}

// Retry is a wait that follows a failed call.
type Retry struct {
	Due       time.Time
	Throttled bool
	// OfLane is set for the pause of a lane that is down. Any other wait is that of some events.
	OfLane bool
	// Quick is set for one of Backoff.QuickPauses.
	Quick bool
}

// NextLaneRetry returns the first pause of a lane that is down, or false if there is none.
func (w *Window) NextLaneRetry() (Retry, bool) {
	if len(w.pausedLanes) == 0 {
		return Retry{}, false
	}
	l := w.pausedLanes[0]
	return Retry{Due: l.pausedUntil, Throttled: l.lastFailure.Outcome == relay.Throttled, OfLane: true, Quick: l.quick}, true
}

// NextEventRetry returns the first backoff of events that have failed, or false if there is none.
func (w *Window) NextEventRetry() (Retry, bool) {
	if len(w.backoffs) == 0 {
		return Retry{}, false
	}
	return Retry{Due: w.backoffs[0].due, Throttled: w.backoffs[0].throttled}, true
}

// Resume ends the wait that one of those two has just returned, whether or not it is due.
func (w *Window) Resume(retry Retry) {
	if retry.OfLane {
		l := w.pausedLanes[0]
		w.unpause(l)
		w.schedule(l)
		return
	}
	first := w.backoffs[0]
	w.backoffs = w.backoffs[1:]
	for _, index := range first.indexes {
		w.readyToRetry(first.lane, index)
	}
}

// readyToRetry puts first the event that has waited the longest, in whichever window that was.
func (w *Window) readyToRetry(l *lane, index uint64) {
	l.retries = insertByTime(l.retries, index, func(each uint64) time.Time { return w.failures[each].due })
	w.schedule(l)
}

// RetryNow makes every wait due, apart from those that a destination has asked for.
func (w *Window) RetryNow() {
	for i := range w.backoffs {
		w.backoffs[i].due = time.Time{}
	}
	for _, l := range w.pausedLanes {
		l.pausedUntil = time.Time{}
	}
}

// retryUnblamedNow makes the waits due of the events that may have failed only because their lane was down.
func (w *Window) retryUnblamedNow(l *lane) {
	for i, b := range w.backoffs {
		if b.lane == l && !w.failures[b.indexes[0]].blamed() {
			w.backoffs[i].due = time.Time{}
		}
	}
	slices.SortStableFunc(w.backoffs, func(a, b backoff) int { return a.due.Compare(b.due) })
}

// EndRetryAfter ends each wait that a destination has asked for, if it is over by a time. It returns when to call it again, or zero.
func (w *Window) EndRetryAfter(by time.Time) (next time.Time) {
	h := w.history
	if !h.firstRetryAfter.IsZero() && !by.Before(h.firstRetryAfter) {
		h.endWaits(by)
		for _, l := range w.sortedLanes(func(*lane) bool { return true }) {
			w.schedule(l)
		}
	}
	return h.firstRetryAfter
}

// CancelRetryAfter ends all those waits now.
func (w *Window) CancelRetryAfter() { w.EndRetryAfter(w.history.LastRetryAfter()) }
