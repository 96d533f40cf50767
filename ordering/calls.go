package ordering

import (
	"slices"
	"time"

	"github.com/relay/relay"
)

// lane exists while it has unsettled events.
type lane struct {
	key              relay.Lane
	queue            []uint64 // released events that are in no call
	destinationCalls *int
	unsettled        int
	successes        int32 // calls that delivered something
	scheduled        bool  // listed in Window.healthyLanes or Window.failingLanes
	busy             bool  // serial only: a call is open or in backoff
	failed           bool  // serial only: the last call failed
}

// Call is one attempt that the caller must make and then pass to Settle.
type Call struct {
	Lane   relay.Lane
	Events []*relay.Event
	// Failing is set if the lane is serial and its last call failed.
	Failing bool

	lane    *lane
	indexes []uint64
}

func (w *Window) lane(key relay.Lane) *lane {
	found := w.lanes[key]
	if found == nil {
		if w.destinations[key.Destination] == nil {
			w.destinations[key.Destination] = new(int)
		}
		found = &lane{key: key, destinationCalls: w.destinations[key.Destination]}
		w.lanes[key] = found
	}
	return found
}

// schedule puts a lane in line for a call, if it can start one.
func (w *Window) schedule(l *lane) {
	if l.scheduled || l.busy || len(l.queue) == 0 {
		return
	}
	l.scheduled = true
	if l.failed {
		w.failingLanes = append(w.failingLanes, l)
	} else {
		w.healthyLanes = append(w.healthyLanes, l)
	}
}

// Calls is the number of open calls.
func (w *Window) Calls() int { return w.calls }

// Slots returns how many of the open calls are Failing, and how many slots are kept by calls in backoff.
func (w *Window) Slots() (failing, inBackoff int) { return w.failingCalls, w.slotsInBackoff }

// Waiting reports whether there is a call to make, given a slot.
func (w *Window) Waiting() bool {
	line, _ := w.pick(true)
	return line != nil
}

// pick finds the lane whose turn it is, or returns nil. Failing lanes get at most half the slots, since each of their
// calls may hang until it times out. So does a destination that is one of several, since all its lanes may be about to fail.
func (w *Window) pick(preferHealthy bool) (line *[]*lane, at int) {
	if len(w.actions) > 0 {
		return nil, 0
	}
	half := max(1, w.limits.Calls/2)
	several := len(w.destinations) > 2 || len(w.destinations) == 2 && w.destinations[""] == nil
	lines := [2]*[]*lane{&w.failingLanes, &w.healthyLanes}
	if preferHealthy {
		slices.Reverse(lines[:])
	}
	for _, line := range lines {
		if line == &w.failingLanes && w.failingCalls >= half {
			continue
		}
		if at := slices.IndexFunc(*line, func(l *lane) bool { return !several || *l.destinationCalls < half }); at >= 0 {
			return line, at
		}
	}
	return nil, 0
}

// Next returns a call of at most so many events that may start now, or nil. Lanes take turns.
func (w *Window) Next(now time.Time, events int) *Call {
	if w.calls+w.slotsInBackoff >= w.limits.Calls {
		return nil
	}
	return w.next(now, events, false)
}

// Probe is Next for a call that tests the sink. It prefers a lane that has not failed, and may take a slot that a call in backoff keeps.
func (w *Window) Probe(now time.Time, events int) *Call { return w.next(now, events, true) }

func (w *Window) next(now time.Time, events int, preferHealthy bool) *Call {
	for {
		line, at := w.pick(preferHealthy)
		if line == nil {
			return nil
		}
		l := (*line)[at]
		// The lane is nearly always the first, so the ones before it are the ones to move.
		copy((*line)[1:], (*line)[:at])
		*line = (*line)[1:]

		call := w.cut(now, l, min(events, w.limits.Call.Events))
		l.scheduled = false
		l.busy = w.limits.Call.Serial && len(call.Events) > 0
		w.schedule(l)
		if len(call.Events) == 0 {
			continue
		}
		*l.destinationCalls++
		w.calls++
		if call.Failing {
			w.failingCalls++
		}
		return call
	}
}

// cut takes as many events from the front of a lane's queue as one call may hold.
func (w *Window) cut(now time.Time, l *lane, most int) *Call {
	most = min(most, len(l.queue))
	call := &Call{Lane: l.key, Events: make([]*relay.Event, 0, most), Failing: l.failed, lane: l, indexes: make([]uint64, 0, most)}
	// The blocked events have to wait for an unresolved action of their aggregate.
	var blocked []uint64
	blockedAggregates := map[uint64]bool{}
	bytes := 0
	for ; len(l.queue) > 0 && len(call.Events) < most; l.queue = l.queue[1:] {
		index := l.queue[0]
		next := w.entries.at(index)
		// A retry takes in no new event. That would be in doubt too, or get an action ahead of those that are.
		if len(call.indexes) > 0 && !next.inDoubt && w.entries.at(call.indexes[0]).inDoubt {
			break
		}
		if index >= w.cutoff && !next.inDoubt {
			w.abandon(next)
			continue
		}
		if blockedAggregates[next.aggregate] {
			blocked = append(blocked, index)
			continue
		}
		if !next.inDoubt && w.isHeld(index) {
			w.queueAction(index, Action{Kind: Park})
			continue
		}
		if deadline := w.passedDeadline(next, now); !deadline.IsZero() {
			// An aggregate's actions come in order, so this one waits for the results of the aggregate's events in this call.
			if slices.ContainsFunc(call.indexes, func(sent uint64) bool { return w.entries.at(sent).aggregate == next.aggregate }) {
				break
			}
			w.queueAction(index, Action{Kind: Expire, Deadline: deadline})
			continue
		}
		if w.unresolved[next.aggregate] > 0 {
			blockedAggregates[next.aggregate] = true
			blocked = append(blocked, index)
			continue
		}
		bytes += next.size
		if len(call.Events) > 0 && (bytes > w.limits.Call.Bytes || next.alone) {
			break
		}
		call.Events = append(call.Events, next.event)
		call.indexes = append(call.indexes, index)
		if next.failures == 0 {
			next.laneSuccessesSeen = l.successes
		}
		if next.alone {
			most = 1
		}
	}
	if blocked != nil {
		l.queue = append(blocked, l.queue...)
		w.recall(l, blockedAggregates)
	}
	return call
}
