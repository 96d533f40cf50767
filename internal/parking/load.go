package parking

import (
	"maps"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// eventsPerLoad bounds one read of parked events.
const eventsPerLoad = 200

// Window is what the index needs to know of the route's ordering.Window.
type Window interface {
	Has(aggregate uint64) bool
}

// Load asks the caller to read from the store. There is one at a time. If the read fails, the index is of no further use.
type Load struct {
	// Recount asks for the ordinals of all stored events, for FinishRecount. The other fields are then empty.
	Recount bool
	// Ordinals are the events to read, and InMemory are further events that need no read.
	// The caller makes a Loaded of each that it has, and calls FinishLoad and then Retry for each of the Portions.
	Ordinals []uint64
	InMemory []relay.ParkedEvent
	Portions []Portion

	// hasStubs is set if the caller has to fetch events from the source.
	hasStubs bool
}

// Portion is the first few events of one aggregate.
type Portion struct {
	queue    *queue
	ordinals []uint64
}

// Loaded is a parked event that is ready for the window.
type Loaded struct {
	Item ordering.Item
	// Stub is what the store has, if the event was fetched from the source again.
	Stub *relay.Event
	// Redacted is set if the event has less than the store has of it.
	Redacted bool
	// Filtered is set if the filter now leaves the event out. The Item must then have a Refusal.
	Filtered bool
}

// RetryAll gives every parked aggregate another try, the oldest first.
func (x *Index) RetryAll() {
	for _, q := range slices.SortedFunc(maps.Values(x.queues), byAge) {
		q.retryAsked = true
		if !q.due {
			q.due = true
			x.due = append(x.due, q)
		}
	}
}

// ExpectSkips makes the next load a recount, because an operator may have removed events from the store.
func (x *Index) ExpectSkips() { x.mayHaveSkips = true }

// Retrying reports whether any retry is due or under way.
func (x *Index) Retrying() bool { return len(x.due) > 0 || len(x.retries) > 0 || x.load != nil }

// NextLoad returns the next read for the retries that are due, or nil. It keeps the retried events to about so many bytes.
func (x *Index) NextLoad(window Window, mostBytes int) *Load {
	if len(x.due) == 0 || x.load != nil || len(x.retries) >= eventsPerLoad {
		return nil
	}
	if x.mayHaveSkips {
		x.mayHaveSkips = false
		x.load = &Load{Recount: true}
		return x.load
	}
	room := mostBytes
	for event := range x.retries {
		room -= event.Footprint()
	}
	load := &Load{}
	var stillDue []*queue
	for len(x.due) > 0 && room > 0 && len(load.Ordinals)+len(load.InMemory) < eventsPerLoad && len(stillDue) < 2*eventsPerLoad {
		q := x.due[0]
		x.due = x.due[1:]
		failed := q.hold.Retried && !q.retryAsked
		if q.inWindow == 0 && (len(q.entries) == 0 || failed) {
			q.due = false
			continue
		}
		stillDue = append(stillDue, q)
		if q.inWindow == 0 && !window.Has(q.aggregate) {
			room = x.addPortion(load, q, room)
		}
	}
	x.due = append(x.due, stillDue...)
	if len(load.Portions) == 0 {
		return nil
	}
	x.load = load
	return load
}

// addPortion adds a queue's first events to a load, and returns the bytes that are left of the room.
func (x *Index) addPortion(load *Load, q *queue, room int) int {
	most := eventsPerLoad
	if q.retryAsked {
		most = 1 // Most retries fail at the first event, so that goes by itself.
	}
	portion := Portion{queue: q}
	for _, e := range q.entries[:min(most, len(q.entries))] {
		if room <= 0 {
			break
		}
		if kept := x.inMemory(e.ordinal); kept != nil {
			load.InMemory = append(load.InMemory, kept.parked)
		} else {
			load.Ordinals = append(load.Ordinals, e.ordinal)
		}
		portion.ordinals = append(portion.ordinals, e.ordinal)
		room -= e.size
		if e.stub {
			room = 0 // The event may be of any size.
			load.hasStubs = true
		}
	}
	load.Portions = append(load.Portions, portion)
	q.retryAsked = false
	q.hold.Retried = false
	x.publishHold(q)
	return room
}

// FinishRecount takes the ordinals that the store has, in order, and forgets the
// events that an operator has skipped. It leaves alone an aggregate that is being retried.
func (x *Index) FinishRecount(stored []uint64) {
	x.load = nil
	for _, q := range x.queues {
		for _, e := range slices.Clone(q.entries) {
			if _, found := slices.BinarySearch(stored, e.ordinal); !found && x.inMemory(e.ordinal) == nil && q.inWindow == 0 {
				x.remove(q, e.ordinal)
			}
		}
	}
}

// FinishLoad ends a load that is not a recount, or any that has failed.
func (x *Index) FinishLoad() { x.load = nil }

// Retry takes the loaded events by ordinal, and returns the items of one portion. The caller must add them to the
// window before it passes the next portion. If they are all that the aggregate has, its live events follow
// them instead of being parked. Otherwise a busy aggregate would always have parked events.
func (x *Index) Retry(portion Portion, loaded map[uint64]Loaded, window Window) []ordering.Item {
	q := portion.queue
	var items []ordering.Item
	begin := func(ordinal uint64, event Loaded) {
		event.Item.ParkedUnder = q.key
		items = append(items, event.Item)
		x.retries[event.Item.Event] = &retry{queue: q, ordinal: ordinal, loaded: event}
	}
	for _, ordinal := range portion.ordinals {
		if event, found := loaded[ordinal]; found {
			begin(ordinal, event)
		} else {
			x.remove(q, ordinal) // An operator has skipped it.
		}
	}
	if len(items) > 0 {
		q.aggregate = items[0].Aggregate
	}
	// The events that follow go along if they need no load.
	for _, e := range q.entries[len(items):] {
		kept := x.inMemory(e.ordinal)
		if kept == nil || !kept.sendable {
			break
		}
		event, err := state.Event(kept.parked)
		if err != nil {
			break
		}
		begin(e.ordinal, Loaded{Item: ordering.Item{Event: event, Aggregate: q.aggregate, Lane: kept.lane}})
	}
	q.inWindow = len(items)
	// A live event that is in the window already is ahead of these, and so must still be parked.
	q.hold.Live = len(items) < len(q.entries) || window.Has(q.aggregate)
	x.publishHold(q)
	return items
}
