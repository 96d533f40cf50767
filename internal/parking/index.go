// Package parking keeps track of a route's parked events during one term of its lease. It is a pure state machine,
// with no I/O, clock or goroutine. The events themselves are in the store, apart from those on their way in or out.
//
// The caller parks and releases events through an [Index], and stores what [Index.TakeChanges] returns along with its
// next checkpoint. To retry events, it calls [Index.RetryAll] and then carries out each [Load]. The index keeps an
// [ordering.Holds] up to date, so that no event overtakes a parked one of its aggregate.
package parking

import (
	"cmp"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// Limits bound the number and the total size of the parked events.
type Limits struct{ Events, Bytes int }

// Index lists a route's parked events by aggregate. It is not safe for concurrent use.
type Index struct {
	queues        map[string]*queue // by ordering.AggregateKey
	holds         ordering.Holds
	lastOrdinal   uint64
	events, bytes int
	// listChanged is set if Oldest may return something new.
	listChanged bool

	// park and unpark are the changes that TakeChanges has yet to return.
	park   []relay.ParkedEvent
	unpark []uint64
	// unstored has the events that the store may not have yet. Their ordinals are consecutive, up to lastOrdinal.
	unstored      []unstoredEvent
	unstoredBytes int

	// due lists the queues that are to be retried, and retries has the parked events that are in the window.
	due     []*queue
	retries map[*relay.Event]*retry
	// load is the one that the caller is carrying out, or nil.
	load *Load
	// mayHaveSkips is set if an operator may have removed events from the store.
	mayHaveSkips bool
}

// queue holds one aggregate's parked events, in order.
type queue struct {
	key     string
	entries []entry
	// first describes the first event. Once that one has gone, it only names the aggregate until another is rejected.
	first state.Summary

	// aggregate is the queue's Item.Aggregate, once that is known.
	aggregate uint64
	// inWindow is how many of the events are being retried.
	inWindow int
	// due is set while the queue is in Index.due, and retryAsked from RetryAll until the first event is loaded.
	due, retryAsked bool
	// hold.Retried is set once a retry has failed. hold.Live is set unless all the
	// events are in the window, in which case live events may follow them there.
	hold ordering.Hold
}

type entry struct {
	ordinal uint64
	size    int
	// stub is set if only the source has the event, which may be of any size.
	stub bool
}

type unstoredEvent struct {
	parked relay.ParkedEvent
	// lane is known if the event is sendable.
	lane     relay.Lane
	sendable bool
}

// New returns an empty index for a checkpoint with this LastParked. The caller then passes each stored event to Restore.
func New(lastParked uint64) *Index {
	return &Index{queues: map[string]*queue{}, lastOrdinal: lastParked, listChanged: true, retries: map[*relay.Event]*retry{}}
}

// Restore lists an event that the store has. The events must come in order.
func (x *Index) Restore(parked relay.ParkedEvent, summary state.Summary) {
	q := x.add(summary.Aggregate, entry{ordinal: parked.Ordinal, size: summary.Size, stub: parked.Ref != ""})
	if len(q.entries) == 1 {
		q.first = summary
	}
}

// Holds returns the table for the route's window.
func (x *Index) Holds() *ordering.Holds { return &x.holds }

// Size returns the number of parked events, and the total size of their bodies.
func (x *Index) Size() (events, bytes int) { return x.events, x.bytes }

// LastOrdinal is the LastParked of a checkpoint that is taken now.
func (x *Index) LastOrdinal() uint64 { return x.lastOrdinal }

// Park parks a live event and reports true, unless that would exceed the limits.
// The reason is empty for an event that only waits for an earlier one.
func (x *Index) Park(item ordering.Item, reason string, limits Limits, now time.Time) bool {
	parked := state.NewParked(x.lastOrdinal+1, item.Event, reason, now)
	if x.events >= limits.Events || x.bytes+len(parked.Body) > limits.Bytes {
		return false
	}
	x.lastOrdinal++
	q := x.add(ordering.AggregateKey(item.Event), entry{ordinal: parked.Ordinal, size: len(parked.Body), stub: parked.Ref != ""})
	q.aggregate = item.Aggregate
	if len(q.entries) == 1 {
		q.first, _ = state.Describe(parked) // It has just been encoded.
	}
	x.park = append(x.park, parked)
	x.unstored = append(x.unstored, unstoredEvent{parked: parked, lane: item.Lane, sendable: item.Refusal == nil})
	x.unstoredBytes += len(parked.Body) + len(parked.Summary)
	return true
}

func (x *Index) add(key string, added entry) *queue {
	q := x.queues[key]
	if q == nil {
		q = &queue{key: key}
		x.queues[key] = q
	}
	q.entries = append(q.entries, added)
	x.events++
	x.bytes += added.size
	x.listChanged = true
	// The queue may have let live events pass: one can fail while the queue's last event is on its way to the dead-letter target.
	q.hold.Live = true
	x.publishHold(q)
	return q
}

// publishHold must follow each change of a queue's hold.
func (x *Index) publishHold(q *queue) {
	if len(q.entries) > 0 {
		x.holds.Set(q.key, q.hold)
	}
}

func (x *Index) remove(q *queue, ordinal uint64) {
	at := slices.IndexFunc(q.entries, func(e entry) bool { return e.ordinal == ordinal })
	x.events--
	x.bytes -= q.entries[at].size
	x.listChanged = true
	if at == 0 {
		q.first.ID = ""
		q.first.EventType = ""
		q.first.Reason = ""
	}
	// The event is nearly always the first, so the ones before it are the ones to move.
	copy(q.entries[1:], q.entries[:at])
	q.entries = q.entries[1:]
	if len(q.entries) == 0 {
		delete(x.queues, q.key)
		x.holds.Delete(q.key)
	}
}

// Changed reports whether TakeChanges would return anything.
func (x *Index) Changed() bool { return len(x.park) > 0 || len(x.unpark) > 0 }

// TakeChanges returns the Park and Unpark that the caller must store with its next checkpoint.
func (x *Index) TakeChanges() relay.StoreWrite {
	write := relay.StoreWrite{Park: x.park, Unpark: x.unpark}
	x.park = nil
	x.unpark = nil
	return write
}

// UnstoredBytes is the size of the events that are kept in memory until the store has them.
func (x *Index) UnstoredBytes() int { return x.unstoredBytes }

// ForgetStored takes the LastParked of the stored checkpoint, and frees the events that it counts.
//
// It frees nothing during a load, which may have read the store too early to find them. The exception is a
// load that waits for the source: that may take minutes, and keeping the events would stop the route's reading.
func (x *Index) ForgetStored(lastParked uint64) {
	if x.load != nil && !x.load.hasStubs {
		return
	}
	for len(x.unstored) > 0 && x.unstored[0].parked.Ordinal <= lastParked {
		stored := x.unstored[0].parked
		x.unstoredBytes -= len(stored.Body) + len(stored.Summary)
		x.unstored[0] = unstoredEvent{}
		x.unstored = x.unstored[1:]
	}
}

// inMemory returns an event that the store may not have yet, or nil.
func (x *Index) inMemory(ordinal uint64) *unstoredEvent {
	if len(x.unstored) == 0 || ordinal < x.unstored[0].parked.Ordinal {
		return nil
	}
	return &x.unstored[ordinal-x.unstored[0].parked.Ordinal]
}

// Aggregate describes an aggregate that has parked events.
type Aggregate struct {
	Events int
	// Ordinal is that of the first event. First has no ID, EventType or Reason
	// from when the first event is released until the next is rejected.
	Ordinal uint64
	First   state.Summary
}

// Oldest returns up to so many of the aggregates that have been parked the longest, and the number of all.
func (x *Index) Oldest(most int) (oldest []Aggregate, all int) {
	queues := make([]*queue, 0, most+1)
	for _, q := range x.queues {
		if len(queues) < most || byAge(q, queues[most-1]) < 0 {
			at, _ := slices.BinarySearchFunc(queues, q, byAge)
			queues = slices.Insert(queues, at, q)
			queues = queues[:min(len(queues), most)]
		}
	}
	for _, q := range queues {
		oldest = append(oldest, Aggregate{Events: len(q.entries), Ordinal: q.entries[0].ordinal, First: q.first})
	}
	return oldest, len(x.queues)
}

func byAge(a, b *queue) int { return cmp.Compare(a.entries[0].ordinal, b.entries[0].ordinal) }

// TakeListChanged reports whether the result of Oldest may have changed since the last call of this method.
func (x *Index) TakeListChanged() bool {
	changed := x.listChanged
	x.listChanged = false
	return changed
}

// ReplaceFirst replaces the First of an aggregate that Oldest has just returned.
func (x *Index) ReplaceFirst(summary state.Summary) {
	x.queues[summary.Aggregate].first = summary
	x.listChanged = true
}
