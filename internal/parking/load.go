package parking

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

const (
	// eventsPerLoad bounds one read of stored events. No load starts while the window has mostRetries of them.
	eventsPerLoad = 1000
	mostRetries   = 2000
	// loadsPerPage keeps a steady flow of loads from holding up the scan.
	loadsPerPage = 8
)

// Window is what the index needs to know of the route's ordering.Window.
type Window interface {
	Has(aggregate uint64) bool
}

// Load asks the caller to read from the store. There is one at a time. If the read fails, the index is of no further use.
type Load struct {
	// If Recount or Page is set, the other fields are empty.
	Recount *Recount
	Page    *Page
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
	mayFail  bool
}

// Loaded is a stored event that is ready for the window.
type Loaded struct {
	Item ordering.Item
	// Deferred and StoredAt are from the event's summary.
	Deferred bool
	StoredAt time.Time
	// Stub is what the store has, if the event was fetched from the source again.
	Stub *relay.Event
	// Redacted is set if the event has less than the store has of it.
	Redacted bool
	// Filtered is set if the filter now leaves the event out. The Item must then have a Refusal.
	Filtered bool
}

// NextLoad returns the next read for the turns that have started, or nil. It keeps the retried events to about so many bytes.
func (x *Index) NextLoad(window Window, mostBytes int) *Load {
	if x.load != nil {
		return nil
	}
	if x.mayHaveSkips {
		x.mayHaveSkips = false
		x.load = &Load{Recount: x.newRecount()}
		return x.load
	}
	room := mostBytes - x.retryBytes
	if x.active == 0 || len(x.retries) >= mostRetries || room <= 0 {
		return nil
	}
	if x.scan.loadsSincePage < loadsPerPage {
		x.load = x.nextRead(window, room, mostBytes/2-x.trialBytes)
	}
	if x.load != nil {
		x.scan.loadsSincePage++
		return x.load
	}
	x.scan.loadsSincePage = 0
	if x.load = x.nextPage(); x.load == nil {
		x.load = x.nextRead(window, room, mostBytes/2-x.trialBytes)
	}
	return x.load
}

// mayFail reports that a queue's first event is likely to fail again. That event is then loaded by itself.
func (q *queue) mayFail() bool { return q.retryAsked || q.trial != nil }

// nextRead gives the events that may fail a room of their own, since they may wait long for their calls.
func (x *Index) nextRead(window Window, room, trialRoom int) (load *Load) {
	for room > 0 && (load == nil || len(load.Ordinals)+len(load.InMemory) < eventsPerLoad) {
		list := &x.ready
		if trialRoom > 0 && len(x.awaitingRoom) > 0 {
			list = &x.awaitingRoom
		}
		if len(*list) == 0 {
			break
		}
		q := (*list)[0]
		(*list)[0] = nil
		*list = (*list)[1:]
		switch {
		case q.events == 0:
		case len(q.listed) == 0:
			x.awaitScan(q)
		case q.mayFail() && trialRoom <= 0:
			x.awaitingRoom = append(x.awaitingRoom, q)
		case window.Has(q.aggregate):
			x.blocked = append(x.blocked, q)
		default:
			if load == nil {
				load = &Load{}
			}
			if q.mayFail() {
				trialRoom = x.addPortion(load, q, trialRoom)
			} else {
				room = x.addPortion(load, q, room)
			}
		}
	}
	return load
}

// addPortion adds a queue's first events to a load, and returns the bytes that are left of the room.
func (x *Index) addPortion(load *Load, q *queue, room int) int {
	most := max(1, eventsPerLoad/(len(x.ready)+len(load.Portions)+1))
	if q.mayFail() {
		most = 1
	}
	portion := Portion{queue: q, mayFail: q.mayFail()}
	for _, e := range q.listed[:min(most, len(q.listed))] {
		if room <= 0 {
			break
		}
		if kept := x.inMemory(e.ordinal); kept != nil {
			load.InMemory = append(load.InMemory, kept.parked)
		} else {
			load.Ordinals = append(load.Ordinals, e.ordinal)
		}
		portion.ordinals = append(portion.ordinals, e.ordinal)
		room -= int(e.size)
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

// FinishLoad ends a load of events, or any load that has failed.
func (x *Index) FinishLoad() { x.load = nil }

// Retry takes the loaded events by ordinal, and returns the items of one portion. The caller must add them to the
// window before it passes the next portion. If they are all that the aggregate has, its live events follow
// them instead of being parked. Otherwise a busy aggregate would always have stored events.
func (x *Index) Retry(portion Portion, loaded map[uint64]Loaded, window Window) []ordering.Item {
	q := portion.queue
	var items []ordering.Item
	begin := func(ordinal uint64, event Loaded) {
		event.Item.ParkedUnder = q.key
		event.Item.Probe = q.trial != nil && q.trial.group != nil
		items = append(items, event.Item)
		retried := &retry{queue: q, ordinal: ordinal, loaded: event, footprint: event.Item.Event.Footprint(), isTrial: portion.mayFail}
		x.retries[event.Item.Event] = retried
		*x.bytesOf(retried) += retried.footprint
	}
	for _, ordinal := range portion.ordinals {
		event, found := loaded[ordinal]
		if !found {
			x.remove(q, ordinal) // An operator has skipped it.
			continue
		}
		if len(items) == 0 {
			q.aggregate = event.Item.Aggregate
			q.since = event.StoredAt.Unix()
		}
		begin(ordinal, event)
	}
	// The events that follow go along if they need no load.
	for _, e := range q.listed[len(items):] {
		kept := x.inMemory(e.ordinal)
		if kept == nil || !kept.sendable || q.trial != nil {
			break
		}
		event, err := state.Event(kept.parked)
		if err != nil {
			break
		}
		begin(e.ordinal, Loaded{Item: ordering.Item{Event: event, Aggregate: q.aggregate, Lane: kept.lane}})
	}
	q.inWindow = int32(len(items))
	// A live event that is in the window already is ahead of these, and so must still be parked.
	// No live event follows a trial, which may wait long.
	q.hold.Live = len(items) < q.events || window.Has(q.aggregate) || q.trial != nil
	x.publishHold(q)
	x.continueTurn(q)
	return items
}
