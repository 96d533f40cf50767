// Package ordering decides which events may be sent now and what may be checkpointed. It is a pure state
// machine: it has no I/O, clock, goroutine or callback, and the same inputs give the same outputs.
//
// Events enter a [Window] in source order. An event is released to its lane's queue once it can no longer
// overtake an earlier event of its aggregate, and calls are cut from the front of those queues. The caller:
//
//  1. adds the events of each batch with [Window.Add] and [Window.EndBatch];
//  2. makes each call that [Window.Next] returns, and passes the results to [Window.Settle];
//  3. passes each [Retry] to [Window.Resume] when it is due, and calls [Window.EndRetryAfter];
//  4. calls [Window.Defer] a few times a second, so that aggregates which wait do not fill the window;
//  5. after Add, Next, NextFresh, Settle, Defer and Resolve, carries out all that [Window.NextAction] returns;
//  6. stores [Window.Checkpoint] whenever it likes.
//
// A failure is blamed on the smallest thing that explains it. That is the event if others in its lane succeed,
// the lane if other lanes do, and otherwise the sink. To find out, the window tries events that have not failed yet.
package ordering

import (
	"iter"
	"math"
	"time"

	"github.com/relay/relay"
)

// Limits bound a Window and the calls cut from it.
type Limits struct {
	Call relay.CallLimits
	// Calls is how many calls may be open at once.
	Calls int
	// OneFailingCall keeps a Failing call from starting while another is open. Otherwise they may be half of Calls.
	OneFailingCall bool
	// Bytes bounds the total Footprint of the unsettled events.
	Bytes int
	// Settled is how many events may be settled beyond the checkpoint's position before reading has to wait.
	Settled int
	// Attempts is how many times an event may fail while others in its lane succeed, before it counts as rejected. Zero is any number.
	Attempts int
	// RejectWhenIdle lets the further failures of such an event count while there is no other event to try.
	RejectWhenIdle bool
	Backoff        Backoff
	// LongWait is the time for the scope LongWaits. LoneWait takes its place for an event while nothing else has succeeded.
	LongWait, LoneWait time.Duration
	// Expire turns an event whose Deadline has passed into an Action, instead of sending it.
	Expire bool
	// TTL is the argument of Deadline.
	TTL time.Duration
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
	// ParkedUnder is empty for an event from the source. For the retry of a parked event, it is the stored AggregateKey.
	ParkedUnder string
	// Probe marks a deferred event that tests its lane. It stays in the window until it has had a call.
	Probe bool
}

// noCutoff is the cutoff of a window that may send every event.
const noCutoff = math.MaxUint64

// Window holds the events that have been read but not checkpointed. It is not safe for concurrent use.
type Window struct {
	limits  Limits
	holds   *Holds
	history *History

	// entries has the events from the source, and fromParked those from the store.
	entries    ring
	fromParked slab
	// refusals and parkedUnder have those fields of an Item, by index. Few entries have either, or have failed.
	refusals    map[uint64]error
	parkedUnder map[uint64]string
	failures    map[uint64]*failure

	oldest   uint64 // index of the first unsettled entry, or entries.end
	cutoff   uint64 // no entry from this index on is sent
	admitted uint64 // the entries from this index on wait for a barrier
	fence    uint64 // the index after the last barrier that was admitted

	boundaries []boundary
	position   relay.Position
	inherited  map[relay.Mark]struct{} // settled in an earlier run and not yet read again
	settled    int                     // entries that are settled and not before the position
	unsettled  int
	bytes      int

	aggregates map[uint64]aggregate
	actions    []Action       // not yet returned by NextAction
	unresolved map[uint64]int // by aggregate, the actions that wait for Resolve or Refuse
	// unresolvedBytes is the total footprint of their events.
	unresolvedBytes int

	lanes map[relay.Lane]*lane
	// destinations has the number of open calls of every destination that has been seen.
	destinations map[string]*int
	// lines have the lanes that may be able to start a call, by class, longest waiting first.
	lines [2][]*lane
	// Of the open calls, so many are Failing, and so many Untried.
	calls, failingCalls, untriedCalls int
	freshCallsInRow                   int
	retriesHeld                       bool
	blockedLanes                      map[relay.Lane]bool

	// backoffs and pausedLanes are in order of their time.
	backoffs    []backoff
	pausedLanes []*lane
}

// New returns an empty window that resumes from a checkpoint. The holds may be nil if nothing is ever parked.
func New(limits Limits, from Checkpoint, holds *Holds, history *History) *Window {
	if holds == nil {
		holds = &Holds{}
	}
	w := &Window{
		limits:       limits,
		holds:        holds,
		history:      history,
		failures:     map[uint64]*failure{},
		refusals:     map[uint64]error{},
		parkedUnder:  map[uint64]string{},
		cutoff:       noCutoff,
		position:     from.Position,
		inherited:    make(map[relay.Mark]struct{}, len(from.Settled)),
		aggregates:   map[uint64]aggregate{},
		unresolved:   map[uint64]int{},
		destinations: map[string]*int{},
		lanes:        map[relay.Lane]*lane{},
	}
	for _, mark := range from.Settled {
		w.inherited[mark] = struct{}{}
	}
	return w
}

// HasRoom reports whether a batch of the given footprint may be read.
func (w *Window) HasRoom(bytes int) bool {
	bufferFull := w.bytes > 0 && w.bytes+bytes > w.limits.Bytes
	tooFarAhead := w.settled >= w.limits.Settled && w.oldest < w.entries.end
	return !bufferFull && !tooFarAhead && w.cutoff == noCutoff
}

// SetLimits applies to what happens from now on. Limits.Call must stay the same.
func (w *Window) SetLimits(limits Limits) { w.limits = limits }

// Add takes the source's next event, or the retry of a parked one. An event that an earlier run settled is not sent again.
// A parked event was read before any barrier that is in the window, so it does not wait for one.
func (w *Window) Add(item Item) {
	mark := item.Event.Mark
	fromParked := item.ParkedUnder != ""
	if _, done := w.inherited[mark]; item.Skip || done && !fromParked {
		delete(w.inherited, mark)
		w.entries.push(entry{mark: mark})
		w.settled++
		w.advance()
		return
	}
	failure := w.history.failureOf(item.Event)
	added := entry{
		event: item.Event, mark: mark, aggregate: item.Aggregate, lane: w.lane(item.Lane), size: item.Event.Size(),
		footprint: item.Event.Footprint(), failed: failure != nil, refused: item.Refusal != nil, probe: item.Probe,
	}
	added.lane.unsettled++
	w.bytes += added.footprint
	w.unsettled++
	index := w.entries.end
	if fromParked {
		index = w.fromParked.put(added)
		w.parkedUnder[index] = item.ParkedUnder
	} else {
		w.entries.push(added)
	}
	if added.refused {
		w.refusals[index] = item.Refusal
	}
	if added.failed {
		w.failures[index] = failure
	}
	if fromParked {
		w.join(index)
	}
	w.admit()
}

// HoldsChanged must follow a change of the Holds that no other call follows. It lets a barrier go on.
func (w *Window) HoldsChanged() { w.admit() }

// admit moves the position, and lets events join their aggregates as far as barriers allow.
func (w *Window) admit() {
	w.advance()
	for w.oldest >= w.fence {
		index := max(w.admitted, w.oldest)
		w.admitted = index
		if index == w.entries.end {
			return
		}
		event := w.entries.at(index).event
		if event != nil && event.Barrier {
			if w.oldest < index || w.holds.delays(event) {
				return
			}
			w.fence = index + 1
		}
		w.admitted++
		if event != nil {
			w.join(index)
		}
	}
}

// settle frees a released event, and releases what waited for it.
func (w *Window) settle(index uint64) {
	done := w.at(index)
	w.bytes -= done.footprint
	w.unsettled--
	if isParked(index) {
		delete(w.parkedUnder, index)
		w.fromParked.free = append(w.fromParked.free, index)
	} else {
		w.settled++
	}
	done.lane.unsettled--
	if done.lane.unsettled == 0 {
		delete(w.lanes, done.lane.key)
		w.unpause(done.lane)
	}
	if done.refused || done.failed {
		delete(w.refusals, index)
		delete(w.failures, index)
	}
	done.event = nil
	done.lane = nil

	group := w.aggregates[done.aggregate]
	group.released--
	if isParked(index) {
		group.fromParked--
	}
	w.release(done.aggregate, group)
}

// Has reports whether an aggregate has unsettled events, other than behind a barrier.
func (w *Window) Has(aggregate uint64) bool { return w.aggregates[aggregate].released > 0 }

// Unsettled is the number of events that are read and not yet settled.
func (w *Window) Unsettled() int { return w.unsettled }

// Sample yields about so many of the source's unsettled events, evenly spread.
func (w *Window) Sample(most int) iter.Seq[*relay.Event] {
	return func(yield func(*relay.Event) bool) {
		live := w.unsettled - w.fromParked.size()
		stride := uint64(live/most + 1)
		for index, seen := w.oldest, 0; seen < live; index++ {
			event := w.entries.at(index).event
			if event == nil {
				continue
			}
			seen++
			if scatter(index)%stride == 0 && !yield(event) {
				return
			}
		}
	}
}

// scatter keeps a sample from falling into step with a pattern in the events.
func scatter(index uint64) uint64 { return index * 0x9e3779b97f4a7c15 >> 32 }

// Bytes is the total Footprint of the unsettled events.
func (w *Window) Bytes() int { return w.bytes }

// Oldest returns the source's first unsettled event, or nil.
func (w *Window) Oldest() *relay.Event {
	if w.oldest == w.entries.end {
		return nil
	}
	return w.entries.at(w.oldest).event
}

// Passed is the number of the source's events that were added before the Oldest, or of all if there is none.
func (w *Window) Passed() uint64 { return w.oldest }

// Shrink frees the memory that a backlog left. It may copy the window, so call it seldom.
func (w *Window) Shrink(now time.Time) {
	w.entries.shrink()
	w.history.forgetOld(now, w.lanes)
}

// Idle reports that no call is open and no event from the source is left that may be sent.
func (w *Window) Idle() bool {
	return w.calls == 0 && w.oldest >= min(w.cutoff, w.entries.end)
}
