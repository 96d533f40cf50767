package ordering

import (
	"slices"

	"github.com/relay/relay"
)

// lane exists while it has unsettled events.
type lane struct {
	key       relay.Lane
	queue     []uint64 // released events that are in no call
	open      *int     // its destination's calls
	unsettled int
	successes int32 // calls that delivered something
	scheduled bool  // listed in Window.fresh or Window.failing
	busy      bool  // serial only: a call is open or in backoff
	failed    bool  // serial only: the last call failed
}

// Call is one attempt that the caller must make and then pass to Settle.
type Call struct {
	Lane   relay.Lane
	Events []*relay.Event
	// Ailing is set if the last call of a serial lane failed.
	Ailing bool

	lane    *lane
	indexes []uint64
}

// Backoff is the part of a call that failed. Its events, and the later ones of
// their aggregates, stay unsent until the caller passes it to Resume.
type Backoff struct {
	// Failures is the most times that any of its events has failed.
	Failures int
	// Blamed is set if each of them has failed while others succeeded, so the sink may be well.
	Blamed bool

	lane      *lane
	indexes   []uint64
	keepsSlot bool
}

func (w *Window) lane(key relay.Lane) *lane {
	found := w.lanes[key]
	if found == nil {
		if w.destinations[key.Destination] == nil {
			w.destinations[key.Destination] = new(int)
		}
		found = &lane{key: key, open: w.destinations[key.Destination]}
		w.lanes[key] = found
	}
	return found
}

func (w *Window) schedule(l *lane) {
	if l.scheduled || l.busy || len(l.queue) == 0 {
		return
	}
	l.scheduled = true
	if l.failed {
		w.failing = append(w.failing, l)
	} else {
		w.fresh = append(w.fresh, l)
	}
}

// Calls is the number of open calls.
func (w *Window) Calls() int { return w.calls }

// Slots returns how many of the open calls are Ailing, and how many slots are kept by calls in backoff.
func (w *Window) Slots() (ailing, resting int) { return w.retrying, w.resting }

// Waiting reports whether there is a call to make, given a slot.
func (w *Window) Waiting() bool {
	list, _ := w.pick(true)
	return list != nil
}

// pick finds the lane whose turn it is, or returns nil. Failing lanes get at
// most half the slots, since each of their calls may hang until it times out.
// So does a destination that is one of several, since all its lanes may be about to.
func (w *Window) pick(preferFresh bool) (list *[]*lane, at int) {
	half := max(1, w.limits.Calls/2)
	several := len(w.destinations) > 2 || len(w.destinations) == 2 && w.destinations[""] == nil
	lists := [2]*[]*lane{&w.failing, &w.fresh}
	if preferFresh {
		lists[0], lists[1] = lists[1], lists[0]
	}
	for _, list := range lists {
		if list == &w.failing && w.retrying >= half {
			continue
		}
		if at := slices.IndexFunc(*list, func(l *lane) bool { return !several || *l.open < half }); at >= 0 {
			return list, at
		}
	}
	return nil, 0
}

// Next returns a call of at most so many events that may start now, or nil. Lanes take turns.
func (w *Window) Next(events int) *Call {
	if w.calls+w.resting >= w.limits.Calls {
		return nil
	}
	return w.next(events, false)
}

// Probe is Next for a call that tests the sink. It prefers a lane that has not
// failed, and takes a slot that a call in backoff is keeping.
func (w *Window) Probe(events int) *Call { return w.next(events, true) }

func (w *Window) next(events int, preferFresh bool) *Call {
	for list, at := w.pick(preferFresh); list != nil; list, at = w.pick(preferFresh) {
		l := (*list)[at]
		copy((*list)[1:], (*list)[:at])
		*list = (*list)[1:]
		// It stays marked as scheduled while events that are set aside release others into it.
		call := w.cut(l, min(events, w.limits.Call.Events))
		l.scheduled, l.busy = false, w.limits.Call.Serial && len(call.Events) > 0
		w.schedule(l)
		w.admit()
		if len(call.Events) == 0 {
			continue
		}
		*l.open++
		if w.calls++; call.Ailing {
			w.retrying++
		}
		return call
	}
	return nil
}

// cut takes as many events from the front of the queue as one call may hold.
func (w *Window) cut(l *lane, most int) *Call {
	most = min(most, len(l.queue))
	call := &Call{Lane: l.key, Events: make([]*relay.Event, 0, most), Ailing: l.failed, lane: l, indexes: make([]uint64, 0, most)}
	// passed are the events that have to wait for a forwarded one, and held are their aggregates.
	var passed []uint64
	held := map[uint64]bool{}
	for bytes := 0; len(l.queue) > 0 && len(call.Events) < most; l.queue = l.queue[1:] {
		index := l.queue[0]
		next := w.entries.at(index)
		// A retry takes in nothing new, which would be in doubt too, or be set aside ahead of those that are.
		if len(call.indexes) > 0 && !next.inDoubt && w.entries.at(call.indexes[0]).inDoubt {
			break
		}
		if index >= w.cutoff && !next.inDoubt {
			w.abandon(next)
			continue
		}
		if held[next.aggregate] {
			passed = append(passed, index)
			continue
		}
		if !next.inDoubt && w.holds(next.event) {
			if w.setAside(index, nil) {
				w.settle(index)
			}
			continue
		}
		if reason := w.diverts(next); reason != nil {
			// The siding gets an aggregate's events in order, so it waits for the fate of those in this call.
			if slices.ContainsFunc(call.indexes, func(sent uint64) bool { return w.entries.at(sent).aggregate == next.aggregate }) {
				break
			}
			if w.setAside(index, reason) {
				w.settle(index)
			}
			continue
		}
		if w.forwarded[next.aggregate] > 0 {
			held[next.aggregate], passed = true, append(passed, index)
			continue
		}
		if bytes += next.size; len(call.Events) > 0 && (bytes > w.limits.Call.Bytes || next.alone) {
			break
		}
		call.Events, call.indexes = append(call.Events, next.event), append(call.indexes, index)
		if next.failures == 0 {
			next.witnessed = l.successes
		}
		if next.alone {
			most = 1
		}
	}
	if passed != nil {
		l.queue = append(passed, l.queue...)
		w.recall(l, held)
	}
	return call
}

// Settle takes a call's results, one for each event, and returns what has to be
// tried again, or nil.
//
// A Rejected event goes to the siding. One that the siding refuses closes the
// window, as does a Misconfigured one: the events read before it are still sent,
// but neither it nor any later one is.
func (w *Window) Settle(call *Call, results []relay.Result) *Backoff {
	l, serial := call.lane, w.limits.Call.Serial
	*l.open--
	if w.calls--; call.Ailing {
		w.retrying--
	}
	delivered := slices.ContainsFunc(results, func(result relay.Result) bool { return result.Outcome == relay.Accepted })
	if delivered {
		l.successes++
	}
	backoff := &Backoff{Blamed: !serial, lane: l}
	requeued := false
	for i, index := range call.indexes {
		result, e := results[i], w.entries.at(index)
		if e.inDoubt = false; result.Outcome == relay.Retry && !serial {
			result = w.judge(index, result, delivered, len(results))
		}
		switch {
		case serial && len(backoff.indexes) > 0:
			e.inDoubt, backoff.indexes = w.entries.at(backoff.indexes[0]).inDoubt, append(backoff.indexes, index)
		case requeued:
		case result.Outcome == relay.Accepted:
			w.settle(index)
		case result.Outcome == relay.Rejected:
			if serial {
				w.clearDoubt(l)
				// The rest did nothing wrong, so they need no backoff.
				l.queue = slices.Insert(l.queue, 0, call.indexes[i+1:]...)
				requeued = true
			}
			if w.setAside(index, result.Err) {
				w.settle(index)
			}
		default:
			if result.Outcome == relay.Misconfigured {
				w.cutoff = min(w.cutoff, index)
				w.clearDoubt(l)
			}
			e.inDoubt, e.failures = serial && result.Outcome != relay.Misconfigured, e.failures+1
			backoff.Failures, backoff.Blamed = max(backoff.Failures, int(e.failures)), backoff.Blamed && e.strikes > 0
			backoff.indexes = append(backoff.indexes, index)
		}
	}
	w.admit()
	if l.failed = serial && len(backoff.indexes) > 0; len(backoff.indexes) == 0 {
		l.busy = false
		w.schedule(l)
		return nil
	}
	// All else waits for these, so they are judged without long pauses.
	if backoff.Blamed && w.stalled() {
		backoff.Failures = min(backoff.Failures, 3)
	}
	// A call that got nothing through keeps its slot, or an outage would be
	// met with the whole buffer at full speed. A serial lane is paced by busy.
	if backoff.keepsSlot = !serial && !backoff.Blamed && len(backoff.indexes) == len(call.indexes); backoff.keepsSlot {
		w.resting++
	}
	return backoff
}

// clearDoubt is for what a short retry left in the queue, once an event ahead of it is known not to have arrived.
func (w *Window) clearDoubt(l *lane) {
	for i := 0; i < len(l.queue) && w.entries.at(l.queue[i]).inDoubt; i++ {
		w.entries.at(l.queue[i]).inDoubt = false
	}
}

// Resume puts the events of a backoff at the front of their lane. One that goes
// alone is put at the back, or with a single slot nothing else would get a turn.
func (w *Window) Resume(backoff *Backoff) {
	if backoff.keepsSlot {
		w.resting--
	}
	l := backoff.lane
	if w.entries.at(backoff.indexes[0]).alone {
		l.queue = append(l.queue, backoff.indexes...)
	} else {
		l.queue = slices.Insert(l.queue, 0, backoff.indexes...)
	}
	l.busy = false
	w.schedule(l)
}
