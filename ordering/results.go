package ordering

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
)

const (
	// An event that has failed so often is sent alone, to show whether it is what fails its calls.
	// A serial lane then goes on with other aggregates, and a parked event goes back to the store.
	failuresToIsolate = 3
	// longestRetryAfter keeps one wrong reply from stopping a destination for days.
	longestRetryAfter = time.Hour
)

// Verdict is what a window makes of a call.
type Verdict struct {
	// Failures is the most times that any event has failed, of those that are to be sent again. It is zero if there are none.
	Failures int
	// Due is about when they will be.
	Due time.Time
	// EventsBlamed is set if each event that failed has done so while others in its lane succeeded.
	// LaneBlamed is set if the lane is failing while another has succeeded. With either, the sink may be healthy.
	EventsBlamed, LaneBlamed bool
	// AskedToWait is set if the destination has sent a RetryAfter.
	AskedToWait bool
	// LaneRecovered is set if the call has shown that a lane is no longer down.
	LaneRecovered bool
}

// Explained reports that the call's failures say nothing against the sink.
func (v Verdict) Explained() bool { return v.EventsBlamed || v.LaneBlamed }

// settlement is the state of one Settle.
type settlement struct {
	Verdict
	now    time.Time
	call   *Call
	jitter float64
	// delivered is set if the call has delivered any event.
	delivered bool
	// failure is the first result that was neither accepted nor rejected, or nil. again has the events that need a backoff.
	failure *relay.Result
	again   []uint64
}

// Settle takes a call's results, one for each event. A Rejected event becomes an Action, and any other that is not
// Accepted is sent again. The jitter is a random number from 0 to 1, which scales the wait before that.
func (w *Window) Settle(now time.Time, call *Call, results []relay.Result, jitter float64) Verdict {
	w.close(call)
	l := call.lane
	s := settlement{now: now, call: call, jitter: jitter, Verdict: Verdict{EventsBlamed: true}}
	if w.limits.Call.Serial {
		s.delivered = results[0].Outcome == relay.Accepted
	} else {
		s.delivered = slices.ContainsFunc(results, func(result relay.Result) bool { return result.Outcome == relay.Accepted })
	}
	if s.delivered {
		w.laneSucceeded(&s)
	}
	for i, index := range call.indexes {
		if results[i].Outcome == relay.Accepted {
			w.accept(index)
			continue
		}
		w.takeFailure(&s, index, &results[i])
		if w.limits.Call.Serial {
			// The rest did nothing wrong, so they keep their place.
			l.queue = slices.Insert(l.queue, 0, call.indexes[i+1:]...)
			break
		}
	}
	if s.failure != nil {
		w.laneFailed(&s)
		w.retryLater(&s)
	} else if l.down && !l.paused {
		l.quick = false
		l.pausedUntil = now // A rejection earns the lane no pause, and no place ahead of the other lanes.
	}
	w.admit()
	w.schedule(l)
	return s.Verdict
}

func (w *Window) laneSucceeded(s *settlement) {
	l := s.call.lane
	s.LaneRecovered = l.down
	switch {
	case s.call.from == newestEvents:
		l.newestFirst = true
	case s.call.from == oldestEvents, len(l.queue) == 0:
		l.newestFirst = false
	}
	w.history.recordSuccess(l.laneHistory, s.call.number)
	if s.LaneRecovered {
		w.unpause(l)
		w.retryUnblamedNow(l)
	}
}

func (w *Window) accept(index uint64) {
	if e := w.at(index); e.failed {
		w.history.Forget(e.event)
	}
	w.settle(index)
}

// takeFailure rejects an event, or lists it for another try.
func (w *Window) takeFailure(s *settlement, index uint64, result *relay.Result) {
	e := w.at(index)
	if result.Outcome == relay.Rejected {
		w.history.Forget(e.event)
		w.reject(index, result.Err)
		return
	}
	if result.RetryAfter > 0 {
		s.AskedToWait = true
		w.history.askToWait(s.call.Lane.Destination, s.now.Add(min(result.RetryAfter, longestRetryAfter)))
	}
	if !e.failed {
		e.failed = true
		w.failures[index] = w.history.newFailure(s.now, e.event, s.call.number)
	}
	f := w.failures[index]
	w.history.failed.add(e.event.AggregateType, e.event.AggregateID)
	w.judge(s, f, *result)
	s.EventsBlamed = s.EventsBlamed && f.blamed()
	if s.failure == nil {
		s.failure = result
	}
	if f.rejected && result.Outcome != relay.Throttled && (f.blamed() || s.delivered) {
		f.due = s.now
		w.reject(index, fmt.Errorf("it failed %d times while others succeeded: %w", w.limits.Attempts, result.Err))
		return
	}
	s.Failures = max(s.Failures, f.count)
	s.again = append(s.again, index)
}

// judge counts an event's failure, and decides whether it is the event's own. Throttling is never a reason to reject an event.
func (w *Window) judge(s *settlement, f *failure, result relay.Result) {
	l := s.call.lane
	sameAgain := f.count > 0 && f.last.Outcome == result.Outcome
	f.count++
	f.last = result
	alone := len(s.call.indexes) == 1
	othersSucceeded := s.delivered && !w.limits.Call.Serial || alone && l.succeeded > f.evidenceFrom
	if othersSucceeded {
		f.evidenceFrom = l.succeeded
	}
	// A call that fails in part is a common start of an outage.
	if othersSucceeded && (sameAgain || alone && f.count == 1) {
		f.blamedFor |= 1 << result.Outcome
	}
	if result.Outcome != relay.Throttled && (othersSucceeded || w.countsWhenIdle(f, l)) {
		f.own++
		f.rejected = f.rejected || w.limits.Attempts > 0 && f.own >= w.limits.Attempts
	}
}

// countsWhenIdle reports whether a failure is the event's own although no other event has succeeded since its last.
func (w *Window) countsWhenIdle(f *failure, l *lane) bool {
	if !f.blamed() || l.failingFrom != 0 || w.history.Unexplained() {
		return false
	}
	return w.limits.RejectWhenIdle || f.last.Outcome == relay.Misconfigured && len(w.history.failed) == 1
}

// laneFailed counts a failed call against its lane and the sink, unless its events explain it.
func (w *Window) laneFailed(s *settlement) {
	l := s.call.lane
	serial := w.limits.Call.Serial
	if s.EventsBlamed && !s.AskedToWait && !l.down || s.delivered && !serial {
		return
	}
	if l.failingFrom == 0 {
		l.failingFrom = w.history.calls
		l.failingSince = s.now
	}
	l.lastFailure = *s.failure
	if s.call.Untried || w.history.outlived(l.laneHistory) {
		l.newFailures++
	}
	if !w.history.outlived(l.laneHistory) && !s.EventsBlamed {
		w.suspect(s)
	}
	s.LaneBlamed = w.history.laneIsBlamed(l.key, l.laneHistory)
	// Most quotas are by the second. If the only lane paused within one, the caller would underestimate the rate that the sink takes.
	overQuota := s.failure.Outcome == relay.Throttled && !w.SeveralDestinations() && s.now.Sub(l.failingSince) < time.Second
	goesDown := !l.down && (serial && s.call.from != failedEvents || s.AskedToWait || l.newFailures >= callsToMarkDown && !overQuota)
	if goesDown {
		l.down = true
		l.newestFirst = false
		l.turn = 0
	}
	if goesDown || s.call.LaneWasDown {
		l.pausedUntil = s.now.Add(w.nextPause(l, s.jitter))
		w.pause(l)
	}
}

// suspect counts a failed call against the sink. A destination that asks for a wait counts once, however many events it has.
func (w *Window) suspect(s *settlement) {
	suspects := &w.history.suspects
	if len(*suspects) == 0 && len(s.again) > 0 {
		w.history.firstSuspect = strings.Clone(w.at(s.again[0]).event.ID)
	}
	if s.AskedToWait && s.call.Lane.Destination != "" {
		suspects.add("", s.call.Lane.Destination)
		return
	}
	for _, index := range s.call.indexes {
		if event := w.at(index).event; event != nil {
			suspects.add(event.AggregateType, event.AggregateID)
		}
	}
}

// retryLater gives each event that failed its place to wait.
func (w *Window) retryLater(s *settlement) {
	if len(s.again) == 0 {
		return
	}
	l := s.call.lane
	failures := s.Failures
	if s.failure.Outcome == relay.Misconfigured {
		failures = min(failures, failuresToIsolate) // Such a failure is not for lack of capacity.
	}
	due := s.now.Add(w.eventDelay(failures, s.jitter))
	s.Due = due
	if until := w.history.RetryAfter(l.key.Destination); until.After(due) {
		s.Due = until
	}
	waiting := s.again[:0]
	for _, index := range s.again {
		f := w.failures[index]
		f.due = due
		goesBack := isParked(index) && (l.down || f.count >= failuresToIsolate)
		if !goesBack && !w.waitsApart(f) {
			l.queue = slices.Insert(l.queue, 0, index)
			s.Due = l.pausedUntil
			continue
		}
		w.recallFollowers(index)
		if goesBack {
			w.deferEvent(index)
		} else {
			waiting = append(waiting, index)
		}
	}
	if len(waiting) > 0 {
		w.startBackoff(backoff{due: due, lane: l, indexes: waiting, throttled: s.failure.Outcome == relay.Throttled})
	}
}

// waitsApart reports that a failed event has a backoff of its own. A serial lane first retries the same call a few times.
func (w *Window) waitsApart(f *failure) bool {
	return !w.limits.Call.Serial || f.blamed() || f.count >= failuresToIsolate
}
