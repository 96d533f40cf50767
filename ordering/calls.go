package ordering

import (
	"slices"
	"time"

	"github.com/relay/relay"
)

// Call is one attempt that the caller must make and then pass to Settle.
type Call struct {
	Lane   relay.Lane
	Events []*relay.Event
	// Failing is set if the call is likely to fail, because its events have failed before or its lane has.
	Failing bool
	// Untried is set if the first of its events has not failed before, and LaneWasDown if it tests a lane that is down.
	Untried, LaneWasDown bool

	lane    *lane
	indexes []uint64
	number  uint64
	from    source
}

// source says where in a lane a call's events come from.
type source uint8

const (
	oldestEvents source = iota
	// newestEvents are the least likely to share a fault with the oldest, which often come from one transaction or one bug.
	newestEvents
	failedEvents
)

// turns is the order in which a lane's failing calls take their events.
var turns = [...]source{newestEvents, failedEvents, newestEvents, oldestEvents}

// Next returns a call of at most so many events that may start now, or nil. Lanes take turns.
func (w *Window) Next(now time.Time, events int) *Call {
	if w.calls >= w.limits.Calls {
		return nil
	}
	return w.next(now, events, false)
}

// NextFresh is Next for a call that tests the sink. It prefers events and lanes that have not failed.
func (w *Window) NextFresh(now time.Time, events int) *Call { return w.next(now, events, true) }

func (w *Window) next(now time.Time, events int, preferFresh bool) *Call {
	for {
		kind, at, found := w.pick(preferFresh)
		if !found {
			return nil
		}
		l := w.leaveLine(kind, at)
		call := w.cut(now, l, w.chooseSource(l, kind), min(events, w.limits.Call.Events))
		if len(call.Events) > 0 {
			call.Failing = kind == failing
			w.open(now, call)
		}
		w.schedule(l)
		if len(call.Events) > 0 {
			return call
		}
	}
}

func (w *Window) chooseSource(l *lane, kind class) source {
	if kind == fresh {
		if l.newestFirst {
			return newestEvents
		}
		return oldestEvents
	}
	// Only a lane that is not serial has one event of each aggregate in its queue, and so may send them in any order.
	usable := [...]bool{
		oldestEvents: len(l.queue) > 0 && (l.down || l.newestFirst),
		newestEvents: len(l.queue) > 1 && l.down && !w.limits.Call.Serial,
		failedEvents: len(l.retries) > 0,
	}
	for {
		next := turns[l.turn]
		l.turn = (l.turn + 1) % len(turns)
		if usable[next] {
			return next
		}
	}
}

func (w *Window) open(now time.Time, call *Call) {
	l := call.lane
	w.history.calls++
	call.number = w.history.calls
	call.Untried = !w.at(call.indexes[0]).failed
	call.LaneWasDown = l.down
	l.usedAt = now
	l.downCall = l.downCall || l.down
	if w.limits.Call.Serial {
		l.serialCall = call
	}
	*l.destinationCalls++
	w.calls++
	if call.Untried {
		w.untriedCalls++
	}
	w.freshCallsInRow++
	if call.Failing {
		l.retriedAt = now
		w.failingCalls++
		w.freshCallsInRow = 0
	}
}

func (w *Window) close(call *Call) {
	l := call.lane
	l.serialCall = nil
	l.downCall = l.downCall && !call.LaneWasDown
	*l.destinationCalls--
	w.calls--
	if call.Untried {
		w.untriedCalls--
	}
	if call.Failing {
		w.failingCalls--
	}
}

// cut takes as many events from a lane as one call may hold.
func (w *Window) cut(now time.Time, l *lane, from source, most int) *Call {
	if from == oldestEvents {
		return w.cutFrom(now, l, &l.queue, from, most)
	}
	if from == failedEvents {
		return w.cutFrom(now, l, &l.retries, from, most)
	}
	if l.down {
		most = 1
	}
	start := max(0, len(l.queue)-most)
	newest := slices.Clone(l.queue[start:])
	l.queue = l.queue[:start]
	call := w.cutFrom(now, l, &newest, from, most)
	l.queue = append(l.queue, newest...)
	return call
}

// cutFrom takes the events from the front of a list.
func (w *Window) cutFrom(now time.Time, l *lane, list *[]uint64, from source, most int) *Call {
	most = min(most, len(*list))
	call := &Call{Lane: l.key, Events: make([]*relay.Event, 0, most), lane: l, indexes: make([]uint64, 0, most), from: from}
	// The blocked events have to wait for an unresolved action of their aggregate. Only a serial lane's queue has any.
	var blocked []uint64
	blockedAggregates := map[uint64]bool{}
	bytes := 0
	for ; len(*list) > 0 && len(call.Events) < most; *list = (*list)[1:] {
		index := (*list)[0]
		next := w.at(index)
		if w.isCutOff(index) {
			w.abandon(next)
			continue
		}
		held := w.isHeld(index)
		deadline := w.passedDeadline(next, now)
		// Several events of an aggregate may expire together. Any other event waits for the actions before it.
		if blockedAggregates[next.aggregate] || (held || deadline.IsZero()) && w.unresolved[next.aggregate] > 0 {
			blockedAggregates[next.aggregate] = true
			blocked = append(blocked, index)
			continue
		}
		if held {
			w.queueAction(index, Action{Kind: Park})
			continue
		}
		if !deadline.IsZero() {
			// An aggregate's actions come in order, so this one waits for the results of the aggregate's events in this call.
			if slices.ContainsFunc(call.indexes, func(sent uint64) bool { return w.at(sent).aggregate == next.aggregate }) {
				break
			}
			w.queueAction(index, Action{Kind: Expire, Deadline: deadline})
			continue
		}
		bytes += next.size
		alone := next.failed && w.failures[index].count >= failuresToIsolate
		if len(call.Events) > 0 && (bytes > w.limits.Call.Bytes || alone) {
			break
		}
		call.Events = append(call.Events, next.event)
		call.indexes = append(call.indexes, index)
		if alone {
			most = 1
		}
	}
	if blocked != nil {
		*list = append(blocked, *list...)
		w.recall(l, blockedAggregates)
	}
	return call
}
