package ordering

import (
	"slices"
	"time"
)

// patience is how long an aggregate may fail before it counts against the buffer. Most failures are over sooner.
const patience = 2 * time.Second

// Scope says which aggregates Defer takes out of the window. Each scope includes those before it.
type Scope uint8

const (
	// ParkedRetries are the events from the store that could not be sent now, other than a Probe that will soon have its call.
	ParkedRetries Scope = iota
	// LongWaits have waited for Limits.LongWait. The caller does not ask for them while the sink is down.
	LongWaits
	// AllWaiting are all aggregates that wait for a retry or for their lane.
	AllWaiting
)

// Crowded reports that aggregates which wait take half of the buffer, or have let half of
// Limits.Settled go past them. An aggregate waits for a retry, for its lane, or for an unresolved action.
func (w *Window) Crowded(now time.Time) bool {
	if w.oldest < w.entries.end && 2*w.settled >= w.limits.Settled {
		if e := w.at(w.oldest); e.failed || w.unavailable(e.lane) || w.unresolved[e.aggregate] > 0 {
			return true
		}
	}
	return 2*w.bytes >= w.limits.Bytes && 2*w.waitingBytes(now) >= w.limits.Bytes
}

// waitingBytes takes time only for the events that wait, since a healthy backlog may fill the rest of the buffer.
func (w *Window) waitingBytes(now time.Time) int {
	bytes := w.unresolvedBytes
	waiting := map[uint64]bool{}
	for aggregate := range w.unresolved {
		waiting[aggregate] = true
	}
	count := func(index uint64) {
		bytes += w.at(index).footprint
		waiting[w.at(index).aggregate] = true
	}
	for index, f := range w.failures {
		if now.Sub(f.first) >= patience {
			count(index)
		}
	}
	for _, l := range w.lanes {
		if !w.unavailable(l) || now.Sub(l.failingSince) < patience {
			continue
		}
		for _, index := range l.queue {
			if !w.at(index).failed {
				count(index)
			}
		}
	}
	for key := range waiting {
		group := w.aggregates[key]
		for index, left := group.first, group.waiting; left > 0; index, left = w.at(index).next, left-1 {
			bytes += w.at(index).footprint
		}
	}
	return bytes
}

// Defer turns the first events of the waiting aggregates into actions. It leaves those that are in a call.
func (w *Window) Defer(now time.Time, scope Scope) {
	if w.cutoff != noCutoff {
		scope = ParkedRetries
	}
	// takesAll has the lanes whose events all go, whether or not they have failed.
	takesAll := map[*lane]bool{}
	lanes := w.sortedLanes(func(l *lane) bool { return w.unavailable(l) || len(l.retries) > 0 })
	for _, l := range lanes {
		blamed := w.history.laneIsBlamed(l.key, l.laneHistory)
		waitedLong := scope == LongWaits && blamed && now.Sub(l.failingSince) >= w.limits.LongWait
		takesAll[l] = w.unavailable(l) && (scope == AllWaiting || waitedLong)
		l.deferring = l.deferring || takesAll[l] && blamed && l.down
	}
	goes := func(index uint64) bool {
		e, f := w.at(index), w.failures[index]
		switch {
		case e.event.Barrier, e.probe && !w.IsBlocked(e.lane.key) && w.history.RetryAfter(e.lane.key.Destination).Before(now.Add(w.limits.LongWait)):
			return false
		case takesAll[e.lane]:
			return true
		case isParked(index):
			// An event that keeps failing comes back at its time, and then without the events behind it.
			hasFollowers := w.aggregates[e.aggregate].waiting > 0
			return w.unavailable(e.lane) || f != nil && f.count >= failuresToIsolate && (f.due.After(now) || hasFollowers)
		}
		return f != nil && (scope == AllWaiting || scope == LongWaits && now.Sub(f.first) >= w.longWaitOf(f, e.lane))
	}
	// An event that has a backoff of its own is the only one of its aggregate that is released.
	take := func(index uint64) bool {
		taken := goes(index)
		if taken {
			w.deferOrExpire(now, index)
		}
		return taken
	}
	for i := range w.backoffs {
		w.backoffs[i].indexes = slices.DeleteFunc(w.backoffs[i].indexes, take)
	}
	w.backoffs = slices.DeleteFunc(w.backoffs, func(b backoff) bool { return len(b.indexes) == 0 })
	for _, l := range lanes {
		l.retries = slices.DeleteFunc(l.retries, take)
		if takesAll[l] || w.unavailable(l) && w.fromParked.size() > 0 {
			w.deferQueue(now, l, goes)
		}
	}
}

func (w *Window) longWaitOf(f *failure, l *lane) time.Duration {
	if f.blamed() || w.history.laneIsBlamed(l.key, l.laneHistory) {
		return w.limits.LongWait
	}
	return w.limits.LoneWait
}

// deferQueue defers the first event that each aggregate has in a lane's queue, if that goes. The others then wait behind it.
func (w *Window) deferQueue(now time.Time, l *lane, goes func(index uint64) bool) {
	seen := map[uint64]bool{}
	if l.serialCall != nil {
		for _, index := range l.serialCall.indexes {
			seen[w.at(index).aggregate] = true
		}
	}
	deferred := map[uint64]bool{}
	l.queue = slices.DeleteFunc(l.queue, func(index uint64) bool {
		aggregate := w.at(index).aggregate
		first := !seen[aggregate] && w.unresolved[aggregate] == 0
		seen[aggregate] = true
		if !first || !goes(index) {
			return false
		}
		deferred[aggregate] = true
		w.deferOrExpire(now, index)
		return true
	})
	w.recall(l, deferred)
}

func (w *Window) deferOrExpire(now time.Time, index uint64) {
	if deadline := w.passedDeadline(w.at(index), now); !deadline.IsZero() {
		w.queueAction(index, Action{Kind: Expire, Deadline: deadline})
	} else {
		w.deferEvent(index)
	}
}

func (w *Window) deferEvent(index uint64) {
	l := w.at(index).lane
	action := Action{Kind: Defer, Reason: l.lastFailure.Err}
	if f := w.failures[index]; f != nil && !w.unavailable(l) {
		action.Reason = f.last.Err
		action.RetryAt = f.due
	}
	w.queueAction(index, action)
}
