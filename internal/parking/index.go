// Package parking keeps track of a route's parked and deferred events during one term of its lease. It is a pure state
// machine, with no I/O, clock or goroutine. The events themselves are in the store, apart from those on their way in or out.
// The index has a bounded entry for each aggregate, however many events that has.
//
// The caller parks, defers and releases events through an [Index], and stores what [Index.TakeChanges] returns along with
// its next checkpoint. To retry events, it calls [Index.RetryParked] and [Index.Wake], and then carries out each [Load].
// The index keeps an [ordering.Holds] up to date, so that no event overtakes a stored one of its aggregate.
package parking

import (
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// listedAtRest is how many of an aggregate's events the index lists while they are not being retried. A scan finds the others.
const listedAtRest = 16

// Size counts events, the bytes of their bodies, and their aggregates.
type Size struct{ Events, Bytes, Aggregates int }

// Index lists a route's stored events by aggregate. It is not safe for concurrent use.
type Index struct {
	queues           map[string]*queue // by ordering.AggregateKey
	holds            ordering.Holds
	lastOrdinal      uint64
	parked, deferred Size
	// listChanged is set if Oldest may return something new.
	listChanged bool
	// deferralReason is the last reason for which an aggregate was deferred.
	deferralReason string

	// park and unpark are the changes that TakeChanges has yet to return.
	park   []relay.ParkedEvent
	unpark []uint64
	// unstored has the events that the store may not have yet. Their ordinals are consecutive, up to lastOrdinal.
	unstored      []unstoredEvent
	unstoredBytes int

	schedule
	scan scan
	// retries has the stored events that are in the window. trialBytes is the size of those that may fail, and retryBytes of the rest.
	retries                map[*relay.Event]*retry
	retryBytes, trialBytes int
	// load is the one that the caller is carrying out, or nil.
	load *Load
	// mayHaveSkips is set if an operator may have removed events from the store.
	mayHaveSkips bool
}

// queue stands for one aggregate's stored events.
type queue struct {
	key           string
	events, bytes int
	// listed has the first events, in order. If there are more, they all have ordinals above listedTo.
	listed   []entry
	listedTo uint64
	// first describes a parked aggregate's first event. Once that one has gone, it only names the aggregate
	// until another is rejected. It is nil for a deferred aggregate.
	first *state.Summary
	// since is when a deferred aggregate's first event was stored, in Unix seconds.
	since int64
	// aggregate is the queue's Item.Aggregate, once that is known.
	aggregate uint64
	// missedScan is the number of the last scan that passed one of the events without listing it.
	missedScan uint32

	// inWindow is how many of the events are being retried.
	inWindow int32
	turn
	// hold.Retried is set once a retry has failed. hold.Live is set unless all the
	// events are in the window, in which case live events may follow them there.
	hold ordering.Hold
}

type entry struct {
	ordinal uint64
	size    int32
	// stub is set if only the source has the event, which may be of any size.
	stub bool
}

func entryOf(parked relay.ParkedEvent, size int) entry {
	return entry{ordinal: parked.Ordinal, size: int32(size), stub: parked.Ref != ""}
}

type unstoredEvent struct {
	parked relay.ParkedEvent
	queue  *queue
	// lane is known if the event is sendable.
	lane     relay.Lane
	sendable bool
}

// New returns an empty index for a checkpoint with this LastParked. The caller then passes each stored event to Restore.
func New(lastParked uint64) *Index {
	return &Index{
		queues: map[string]*queue{}, lastOrdinal: lastParked, listChanged: true, retries: map[*relay.Event]*retry{},
		schedule: schedule{groups: map[state.Wait]*group{}},
	}
}

// Restore lists an event that the store has. The events must come in order.
func (x *Index) Restore(parked relay.ParkedEvent, summary state.Summary) {
	q := x.queues[summary.Aggregate]
	switch {
	case q != nil:
	case summary.Deferred != nil:
		wait := Wait{Wait: *summary.Deferred}
		wait.Reason = "" // It may quote a column that the config now excludes. The first retry gives a new one.
		q = x.newDeferredQueue(summary.Aggregate, wait, summary.ParkedAt)
	default:
		q = x.newQueue(summary.Aggregate, new(summary))
	}
	x.add(q, entryOf(parked, summary.Size))
}

// Holds returns the table for the route's window.
func (x *Index) Holds() *ordering.Holds { return &x.holds }

// Parked counts the aggregates that have a rejected event, with all their events.
func (x *Index) Parked() Size { return x.parked }

// Deferred counts the other aggregates.
func (x *Index) Deferred() Size { return x.deferred }

// LastOrdinal is the LastParked of a checkpoint that is taken now.
func (x *Index) LastOrdinal() uint64 { return x.lastOrdinal }

// Park stores a live event and reports true, unless the parked events would then exceed the limits.
// The reason is empty for an event that only waits for an earlier one. No limit applies behind a deferred event.
func (x *Index) Park(item ordering.Item, reason string, limits Size, now time.Time) bool {
	key := ordering.AggregateKey(item.Event)
	q := x.queues[key]
	if q != nil && q.hold.Deferred {
		x.store(q, item, state.NewDeferred(x.lastOrdinal+1, item.Event, state.WaitFor(item.Lane), now))
		return true
	}
	parked := state.NewParked(x.lastOrdinal+1, item.Event, reason, now)
	if x.parked.Events >= limits.Events || x.parked.Bytes+len(parked.Body) > limits.Bytes || q == nil && x.parked.Aggregates >= limits.Aggregates {
		return false
	}
	if q == nil {
		first, _ := state.Describe(parked) // It has just been encoded.
		q = x.newQueue(key, &first)
	}
	x.store(q, item, parked)
	return true
}

// Defer stores a live event that has to wait. The caller keeps the deferred events to their limits, by reading no more.
func (x *Index) Defer(item ordering.Item, wait Wait, now time.Time) {
	key := ordering.AggregateKey(item.Event)
	q := x.queues[key]
	if q == nil {
		q = x.newDeferredQueue(key, wait, now)
	}
	if q.hold.Deferred {
		x.store(q, item, state.NewDeferred(x.lastOrdinal+1, item.Event, wait.Wait, now))
	} else {
		x.store(q, item, state.NewParked(x.lastOrdinal+1, item.Event, "", now))
	}
}

func (x *Index) newQueue(key string, first *state.Summary) *queue {
	q := &queue{key: key, first: first, hold: ordering.Hold{Deferred: first == nil}}
	x.queues[key] = q
	x.sizeOf(q).Aggregates++
	return q
}

func (x *Index) newDeferredQueue(key string, wait Wait, now time.Time) *queue {
	q := x.newQueue(key, nil)
	q.since = now.Unix()
	x.startWait(q, wait)
	return q
}

func (x *Index) store(q *queue, item ordering.Item, parked relay.ParkedEvent) {
	x.lastOrdinal++
	q.aggregate = item.Aggregate
	x.add(q, entryOf(parked, len(parked.Body)))
	x.park = append(x.park, parked)
	x.unstored = append(x.unstored, unstoredEvent{parked: parked, queue: q, lane: item.Lane, sendable: item.Refusal == nil})
	x.unstoredBytes += len(parked.Body) + len(parked.Summary)
}

func (x *Index) add(q *queue, added entry) {
	if q.events == len(q.listed) {
		q.listedTo = added.ordinal - 1
		x.list(q, added)
	}
	x.resize(q, 1, int(added.size))
	// The queue may have let live events pass: one can fail while the queue's last event is on its way to the dead-letter target.
	q.hold.Live = true
	x.publishHold(q)
}

// list appends the event that follows a queue's listed ones, and reports true, unless the queue lists enough.
func (x *Index) list(q *queue, next entry) bool {
	mayListMore := q.active && len(q.listed) < mostListed && x.scan.listed < listedInAll
	if len(q.listed) >= listedAtRest && !mayListMore {
		return false
	}
	x.setListed(q, append(q.listed, next))
	q.listedTo = next.ordinal
	if x.scan.longest == nil || len(q.listed) > len(x.scan.longest.listed) {
		x.scan.longest = q
	}
	return true
}

func (x *Index) setListed(q *queue, listed []entry) {
	x.scan.listed += max(len(listed), listedAtRest) - max(len(q.listed), listedAtRest)
	q.listed = listed
}

func (x *Index) sizeOf(q *queue) *Size {
	if q.hold.Deferred {
		return &x.deferred
	}
	return &x.parked
}

func (x *Index) resize(q *queue, events, bytes int) {
	q.events += events
	q.bytes += bytes
	size := x.sizeOf(q)
	size.Events += events
	size.Bytes += bytes
	x.listChanged = x.listChanged || !q.hold.Deferred
}

// setFirst makes a queue a parked one with this first event, or a deferred one if that is nil. The queue must be active.
func (x *Index) setFirst(q *queue, first *state.Summary) {
	x.count(q, -1)
	q.first = first
	q.hold.Deferred = first == nil
	x.count(q, 1)
	x.publishHold(q)
	x.listChanged = true
}

func (x *Index) count(q *queue, sign int) {
	size := x.sizeOf(q)
	*size = Size{size.Events + sign*q.events, size.Bytes + sign*q.bytes, size.Aggregates + sign}
	if !q.hold.Deferred {
		x.activeParked += sign
	}
}

// publishHold must follow each change of a queue's hold.
func (x *Index) publishHold(q *queue) {
	if q.events > 0 {
		x.holds.Set(q.key, q.hold)
	}
}

// remove takes a listed event.
func (x *Index) remove(q *queue, ordinal uint64) {
	at := slices.IndexFunc(q.listed, func(e entry) bool { return e.ordinal == ordinal })
	size := int(q.listed[at].size)
	if at == 0 {
		q.forgetFirst()
	}
	// The event is nearly always the first, so the ones before it are the ones to move.
	copy(q.listed[1:], q.listed[:at])
	x.setListed(q, q.listed[1:])
	x.shrink(q, 1, size)
}

func (q *queue) forgetFirst() {
	if q.first != nil {
		q.first.ID = ""
		q.first.EventType = ""
		q.first.Reason = ""
	}
}

// shrink deletes a queue that has no events left. Any list that still has the queue passes over it.
func (x *Index) shrink(q *queue, events, bytes int) {
	x.resize(q, -events, -bytes)
	if q.events > 0 {
		return
	}
	x.resize(q, 0, -q.bytes) // An amended event may have changed its size.
	x.sizeOf(q).Aggregates--
	delete(x.queues, q.key)
	x.holds.Delete(q.key)
	x.endTrial(q, true)
	x.deactivate(q)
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
// It frees nothing during a load, which may have read the store too early to find them. The exceptions are a
// recount and a load that waits for the source: those may take minutes, and keeping the events would stop the route's reading.
func (x *Index) ForgetStored(lastParked uint64) {
	if x.load != nil && !x.load.hasStubs && x.load.Recount == nil {
		return
	}
	for len(x.unstored) > 0 && x.unstored[0].parked.Ordinal <= lastParked {
		stored := x.unstored[0].parked
		x.unstoredBytes -= len(stored.Body) + len(stored.Summary)
		x.unstored[0] = unstoredEvent{}
		x.unstored = x.unstored[1:]
	}
}

// lastStored is the ordinal up to which the store is sure to have the events.
func (x *Index) lastStored() uint64 { return x.lastOrdinal - uint64(len(x.unstored)) }

// inMemory returns an event that the store may not have yet, or nil.
func (x *Index) inMemory(ordinal uint64) *unstoredEvent {
	if ordinal <= x.lastStored() {
		return nil
	}
	return &x.unstored[ordinal-x.lastStored()-1]
}
