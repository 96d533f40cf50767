package ordering

import "slices"

// aggregate exists while it has unsettled events. A released event is in a lane's queue, a call, a backoff
// or an Action. The later events wait, in a list that is linked through entry.next.
type aggregate struct {
	// lane has the released events. It is nil if no more may be released until those are settled.
	lane     *lane
	released int32
	waiting  int32
	// fromParked counts those of both kinds that are from the store.
	fromParked  int32
	first, last uint64 // the indexes at the ends of the list
}

// join appends an event to its aggregate.
func (w *Window) join(index uint64) {
	key := w.at(index).aggregate
	group := w.aggregates[key]
	if isParked(index) {
		group.fromParked++
	} else if group.fromParked > 0 && group.fromParked == group.released+group.waiting && w.isHeld(index) {
		// The event goes behind all stored ones, so it need not wait for the retry of the first few.
		group.released++
		w.aggregates[key] = group
		w.queueAction(index, Action{Kind: Park})
		return
	}
	if group.waiting == 0 {
		group.first = index
	} else {
		w.at(group.last).next = index
	}
	group.last = index
	group.waiting++
	w.release(key, group)
}

// release lets an aggregate's waiting events go on while that is safe, and stores the aggregate. It is safe if the
// aggregate has no released event, or if all that it has stay ahead of the next one in the queue of a serial lane.
func (w *Window) release(key uint64, group aggregate) {
	for group.waiting > 0 {
		index := group.first
		next := w.at(index)
		sendable := !next.refused && !w.isHeld(index)
		deferred := next.lane.deferring && !isParked(index) && !next.event.Barrier && !w.history.SinkIsDown()
		apart := next.failed && w.waitsApart(w.failures[index])
		queued := sendable && !deferred && !apart
		staysBehind := queued && w.limits.Call.Serial && group.lane == next.lane
		if group.released > 0 && !staysBehind {
			break
		}
		group.first = next.next
		group.waiting--
		group.released++
		group.lane = nil
		switch {
		case queued:
			group.lane = next.lane
			next.lane.queue = append(next.lane.queue, index)
			w.schedule(next.lane)
		case !sendable:
			w.reject(index, w.refusals[index])
		case deferred:
			w.deferEvent(index)
		default:
			w.continueBackoff(index)
		}
	}
	if group.released == 0 {
		delete(w.aggregates, key)
	} else {
		w.aggregates[key] = group
	}
}

// recall takes some aggregates' events out of a lane's queue, to wait until all before them are settled.
func (w *Window) recall(l *lane, aggregates map[uint64]bool) {
	for _, index := range slices.Backward(l.queue) {
		e := w.at(index)
		if !aggregates[e.aggregate] {
			continue
		}
		group := w.aggregates[e.aggregate]
		if group.waiting == 0 {
			group.last = index
		}
		e.next = group.first
		group.first = index
		group.lane = nil
		group.waiting++
		group.released--
		w.aggregates[e.aggregate] = group
	}
	l.queue = slices.DeleteFunc(l.queue, func(index uint64) bool { return aggregates[w.at(index).aggregate] })
}

// recallFollowers makes an event that is in no queue the last of its aggregate that is released.
func (w *Window) recallFollowers(index uint64) {
	e := w.at(index)
	group := w.aggregates[e.aggregate]
	group.lane = nil
	w.aggregates[e.aggregate] = group
	if group.released > 1 {
		w.recall(e.lane, map[uint64]bool{e.aggregate: true})
	}
}

// abandon stops counting a released event that will never be sent. Otherwise a recalled event would wait for it.
func (w *Window) abandon(e *entry) {
	group := w.aggregates[e.aggregate]
	group.released--
	w.aggregates[e.aggregate] = group
}
