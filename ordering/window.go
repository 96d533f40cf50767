// Package ordering decides which events may be sent now and what may be
// checkpointed. It is a pure state machine: it has no I/O, clock or goroutine,
// and the same inputs give the same outputs.
//
// Events enter a [Window] in source order. An event is released to its lane's
// queue once no earlier event of its aggregate could be overtaken by it, and
// calls are cut from the front of those queues. The caller makes each call,
// reports the results, and hands a failed call back when its backoff is over.
package ordering

import (
	"math"
	"slices"

	"github.com/relay/relay"
)

// Limits bound a Window and the calls cut from it.
type Limits struct {
	Call relay.CallLimits
	// Calls is how many calls may be open at once.
	Calls int
	// Bytes bounds the total Footprint of the unsettled events.
	Bytes int
	// Settled is how many events may be settled beyond the checkpoint's
	// position before reading has to wait.
	Settled int
	// Attempts is how many times an event may fail on its own, while others in
	// its lane succeed, before it counts as rejected. Zero is any number.
	Attempts int
}

// Item is an event with its place in the order.
type Item struct {
	Event *relay.Event
	// Aggregate is equal for events that must stay in order. A hash will do:
	// a collision only orders two aggregates that did not need it.
	Aggregate uint64
	Lane      relay.Lane
	// Refusal rejects the event without a call, once its turn has come.
	Refusal error
	// Skip settles the event at once. The checkpoint still lists it, so that a later run
	// that would not skip it does not send it after its successors. Only Event is needed.
	Skip bool
	// Returned marks an event that comes back from the Siding, not from the source.
	Returned bool
}

// Window holds the events that have been read but not checkpointed.
// It is not safe for concurrent use.
type Window struct {
	limits Limits
	siding Siding

	entries    ring
	oldest     uint64 // index of the first unsettled entry, or entries.end
	cutoff     uint64 // no entry from this index on is sent
	admitted   uint64 // the entries from this index on wait for a barrier
	fence      uint64 // the index after the last barrier that was admitted
	boundaries []boundary
	position   relay.Position
	inherited  map[relay.Mark]struct{} // settled in an earlier run and not yet read again
	settled    int
	bytes      int
	unsettled  int
	starved    bool // HasRoom last said no
	refusals   map[uint64]error

	aggregates map[uint64]aggregate
	forwarded  map[uint64]int // by aggregate, the events that wait for Resolve
	lanes      map[relay.Lane]*lane
	// destinations has the open calls of every one that has been seen.
	destinations map[string]*int
	fresh        []*lane // lanes that can start a call, longest waiting first
	failing      []*lane // the same, for serial lanes whose last call failed
	calls        int
	retrying     int // calls of failing lanes
	resting      int // slots kept by calls in backoff
}

// aggregate exists while it has unsettled events.
type aggregate struct {
	lane     *lane // where the released events are
	released int32
	waiting  int32
	first    uint64 // the waiting events, linked through entry.next
	last     uint64
}

// New returns an empty window that resumes from a checkpoint. Without a
// siding, a rejected event closes it.
func New(limits Limits, from Checkpoint, siding Siding) *Window {
	w := &Window{
		limits:       limits,
		siding:       siding,
		refusals:     make(map[uint64]error),
		cutoff:       math.MaxUint64,
		position:     from.Position,
		inherited:    make(map[relay.Mark]struct{}, len(from.Settled)),
		aggregates:   make(map[uint64]aggregate),
		forwarded:    make(map[uint64]int),
		destinations: make(map[string]*int),
		lanes:        make(map[relay.Lane]*lane),
	}
	for _, mark := range from.Settled {
		w.inherited[mark] = struct{}{}
	}
	return w
}

// HasRoom reports whether a batch of the given footprint may be read.
func (w *Window) HasRoom(bytes int) bool {
	fits := w.bytes == 0 || w.bytes+bytes <= w.limits.Bytes
	w.starved = !fits || w.settled >= w.limits.Settled && w.unsettled > 0 || w.cutoff != math.MaxUint64
	return !w.starved
}

// SetLimits applies to what happens from now on. Limits.Call must stay the same.
func (w *Window) SetLimits(limits Limits) { w.limits = limits }

// Add takes the source's next event. One that an earlier run settled is not sent again.
func (w *Window) Add(item Item) {
	mark := item.Event.Mark
	if _, done := w.inherited[mark]; item.Skip || done && !item.Returned {
		delete(w.inherited, mark)
		w.entries.push(entry{mark: mark, skipped: item.Skip})
		w.settled++
		w.advance()
		return
	}
	target := w.lane(item.Lane)
	target.unsettled++
	footprint := item.Event.Footprint()
	w.bytes += footprint
	w.unsettled++
	if item.Refusal != nil {
		w.refusals[w.entries.end] = item.Refusal
	}
	w.entries.push(entry{
		event: item.Event, mark: mark, aggregate: item.Aggregate, lane: target, size: item.Event.Size(), footprint: footprint,
		returned: item.Returned, refused: item.Refusal != nil,
	})
	w.admit()
}

// admit moves the position, and lets events join their aggregates as far as barriers allow.
func (w *Window) admit() {
	for w.advance(); w.oldest >= w.fence; w.advance() {
		if w.admitted = max(w.admitted, w.oldest); w.admitted == w.entries.end {
			return
		}
		event := w.entries.at(w.admitted).event
		if event != nil && event.Barrier {
			if w.oldest < w.admitted {
				return
			}
			w.fence = w.admitted + 1
		}
		if w.admitted++; event != nil {
			w.join(w.admitted - 1)
		}
	}
}

func (w *Window) join(index uint64) {
	key := w.entries.at(index).aggregate
	group := w.aggregates[key]
	if group.waiting == 0 {
		group.first = index
	} else {
		w.entries.at(group.last).next = index
	}
	group.last = index
	group.waiting++
	w.flow(key, group)
}

// flow releases the aggregate's waiting events while that is safe: nothing is
// before the next one, or all that is keeps ahead of it in its lane's queue.
func (w *Window) flow(key uint64, group aggregate) {
	for ; group.waiting > 0; group.waiting-- {
		index := group.first
		next := w.entries.at(index)
		aside := next.refused || w.holds(next.event)
		if group.released > 0 && (aside || !w.limits.Call.Serial || group.lane != next.lane) {
			break
		}
		switch group.first = next.next; {
		case !aside:
			group.lane, group.released = next.lane, group.released+1
			next.lane.queue = append(next.lane.queue, index)
			w.schedule(next.lane)
		case w.setAside(index, w.refusals[index]):
			w.free(index)
		default:
			group.lane, group.released = nil, 1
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
	for _, queued := range slices.Backward(l.queue) {
		e := w.entries.at(queued)
		if !aggregates[e.aggregate] {
			continue
		}
		group := w.aggregates[e.aggregate]
		if group.waiting == 0 {
			group.last = queued
		}
		e.next, group.first = group.first, queued
		group.lane, group.waiting, group.released = nil, group.waiting+1, group.released-1
		w.aggregates[e.aggregate] = group
	}
	l.queue = slices.DeleteFunc(l.queue, func(queued uint64) bool { return aggregates[w.entries.at(queued).aggregate] })
}

// abandon stops counting a released event that will never be sent, or one that is recalled would wait for it.
func (w *Window) abandon(e *entry) {
	group := w.aggregates[e.aggregate]
	group.released--
	w.aggregates[e.aggregate] = group
}

// settle frees a released event, and releases what waited for it.
func (w *Window) settle(index uint64) {
	key := w.entries.at(index).aggregate
	w.free(index)
	group := w.aggregates[key]
	group.released--
	w.flow(key, group)
}

func (w *Window) free(index uint64) {
	done := w.entries.at(index)
	w.bytes -= done.footprint
	w.settled++
	w.unsettled--
	if done.lane.unsettled--; done.lane.unsettled == 0 {
		delete(w.lanes, done.lane.key)
	}
	if done.refused {
		delete(w.refusals, index)
	}
	done.event, done.lane = nil, nil
}

// Has reports whether an aggregate has unsettled events, or may have some behind a barrier.
func (w *Window) Has(aggregate uint64) bool {
	return w.aggregates[aggregate].released > 0 || max(w.admitted, w.oldest) < w.entries.end
}

// Unsettled is the number of events that are read and not yet settled.
func (w *Window) Unsettled() int { return w.unsettled }

// Sample visits about so many of the unsettled events, evenly spread.
func (w *Window) Sample(most int, visit func(*relay.Event)) {
	stride, seen := w.unsettled/most+1, 0
	for index := w.oldest; seen < w.unsettled; index++ {
		if event := w.entries.at(index).event; event != nil {
			if seen++; scatter(index)%uint64(stride) == 0 {
				visit(event)
			}
		}
	}
}

// scatter keeps a sample from falling into step with a pattern in the events.
func scatter(index uint64) uint64 { return index * 0x9e3779b97f4a7c15 >> 32 }

// Bytes is the total Footprint of the unsettled events.
func (w *Window) Bytes() int { return w.bytes }

// Oldest returns the first unsettled event, or nil.
func (w *Window) Oldest() *relay.Event {
	if w.oldest == w.entries.end {
		return nil
	}
	return w.entries.at(w.oldest).event
}

// Shrink frees the memory that a backlog left. It may copy the window, so call it seldom.
func (w *Window) Shrink() { w.entries.shrink() }

// Idle reports that no call is open and no event is left that may be sent.
func (w *Window) Idle() bool {
	return w.calls == 0 && w.oldest >= min(w.cutoff, w.entries.end)
}
