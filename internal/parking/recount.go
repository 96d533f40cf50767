package parking

import (
	"maps"
	"slices"
)

// Recount finds the events that an operator has skipped. The caller passes it each stored event, on any one goroutine.
type Recount struct {
	// Last is the highest ordinal that matters.
	Last    uint64
	tallies map[string]*tally
}

// tally compares a queue with the store, from above an ordinal up to Recount.Last. The events up to that one may be in the window.
type tally struct {
	queue *queue
	above uint64
	// events and bytes start at what the queue has, and fall by what the store has.
	events, bytes int
	found         []entry
}

// ExpectSkips makes the next load a recount, because an operator may have removed events from the store.
func (x *Index) ExpectSkips() { x.mayHaveSkips = len(x.queues) > 0 }

func (x *Index) newRecount() *Recount {
	r := &Recount{Last: x.lastStored(), tallies: make(map[string]*tally, len(x.queues))}
	for key, q := range x.queues {
		r.tallies[key] = &tally{queue: q, above: q.firstOrdinal() - 1, events: q.events, bytes: q.bytes}
	}
	for _, retried := range x.retries {
		t := r.tallies[retried.queue.key]
		t.above = max(t.above, retried.ordinal)
	}
	leaveOut := func(t *tally, size int) {
		t.events--
		t.bytes -= size
	}
	for _, t := range r.tallies {
		for _, e := range t.queue.listed {
			if e.ordinal <= t.above {
				leaveOut(t, int(e.size))
			}
		}
	}
	for _, event := range x.unstored {
		if t := r.tallies[event.queue.key]; t != nil && event.parked.Ordinal > t.above {
			leaveOut(t, len(event.parked.Body))
		}
	}
	return r
}

// Add takes the store's next event.
func (r *Recount) Add(event Listed) {
	t := r.tallies[event.aggregate]
	if t == nil || event.ordinal <= t.above || event.ordinal > r.Last {
		return
	}
	t.events--
	t.bytes -= int(event.size)
	if len(t.found) < listedAtRest {
		t.found = append(t.found, event.entry)
	}
}

// FinishRecount forgets the events that the store did not have.
func (x *Index) FinishRecount() {
	r := x.load.Recount
	x.load = nil
	x.restartScan()
	maps.DeleteFunc(r.tallies, func(_ string, t *tally) bool { return t.events <= 0 })
	for _, key := range slices.Sorted(maps.Keys(r.tallies)) {
		t := r.tallies[key]
		q := t.queue
		// A retry that has failed meanwhile may have left the queue with fewer listed. A scan then finds the rest.
		if q.listedTo >= t.above {
			x.relist(t, r.Last)
		}
		x.shrink(q, t.events, t.bytes)
	}
}

// relist replaces the events that the queue lists above the tally's start.
func (x *Index) relist(t *tally, last uint64) {
	q := t.queue
	first := q.firstOrdinal()
	kept := slices.DeleteFunc(slices.Clone(q.listed), func(e entry) bool { return e.ordinal > t.above })
	x.setListed(q, append(kept, t.found...))
	q.listedTo = max(last, t.above)
	if len(t.found) == listedAtRest {
		q.listedTo = t.found[listedAtRest-1].ordinal
	}
	if q.firstOrdinal() != first {
		q.forgetFirst()
	}
}
