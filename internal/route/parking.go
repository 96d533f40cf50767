package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// eventsPerLoad bounds one read of parked events, as the session's batch size does in bytes.
const eventsPerLoad = 200

// Holds implements ordering.Siding.
func (p *pump) Holds(event *relay.Event) bool { return p.lot.holds(event) }

// Take implements ordering.Siding.
func (p *pump) Take(item ordering.Item, reason error, receipt ordering.Receipt) ordering.Fate {
	event := item.Event
	if p.lot.holds(event) {
		reason = nil // Its own fault, if it has one, can wait for its turn.
	}
	if errors.Is(reason, errFiltered) {
		p.metrics.filtered.Inc()
		p.lot.release(event)
		return ordering.Kept
	}
	// A stub that only points at its event would make a dead letter with nothing in it.
	whole := event.Forwardable()
	if reason != nil && (p.config.OnReject == DeadLetter || errors.Is(reason, errExpired)) && whole && !event.Barrier {
		if p.config.Filter.Undecided(event) {
			return p.park(item, fmt.Errorf("%w; it was kept from the dead-letter target, since the filter cannot tell whether it is this sink's", reason))
		}
		p.lot.deadLetters = append(p.lot.deadLetters, deadLetter{item, reason, receipt})
		return ordering.Forwarded
	}
	return p.park(item, reason)
}

func (p *pump) park(item ordering.Item, reason error) ordering.Fate {
	event, text := item.Event, ""
	if reason != nil {
		text = reason.Error()
	}
	if retried := p.lot.out[event]; retried != nil {
		p.lot.takeBack(event, retried, text)
		return ordering.Kept
	}
	repair := "remove the cause"
	if !event.Barrier {
		repair += ", or set on_reject to park, which lets you skip it"
	}
	release := fmt.Sprintf("release them with `relay parked retry %[1]s` or `relay parked skip %[1]s ID`", p.config.Name)
	switch {
	case event.Barrier && reason == nil:
		p.end(relay.Rejected.Wrap(fmt.Errorf("a %s of %.100q has to wait for its parked events; %s", event.Type, event.AggregateType, release)))
	case reason != nil && (p.config.OnReject == Halt || event.Barrier):
		p.end(rejection(event, reason, repair))
	case !event.Parkable():
		p.end(rejection(event, event.Err(), "there is no copy of it to park, so raise the limit or leave the event out"))
	case !p.lot.admit(item, text, p.tuning.Parked):
		p.end(rejection(event, cmp.Or(reason, errors.New("its aggregate is parked")), fmt.Sprintf(
			"there is no room to park it beside %d events of %d bytes, so raise parked.max_events and parked.max_bytes, or %s", p.lot.events, p.lot.bytes, release)))
	default:
		if reason != nil && p.due("parked", time.Second) {
			p.log.Error("parked an event, and its aggregate behind it; see `relay parked list`",
				"id", state.Abridge(event.ID), "aggregate_type", state.Abridge(event.AggregateType), "aggregate_id", state.Abridge(format.Text(event.AggregateID)), "reason", reason)
		}
		return ordering.Kept
	}
	return ordering.Refused
}

func (p *pump) nextRetry() time.Time {
	return resilience.NextTick(p.lastRetry, p.tuning.Parked.RetryEvery, p.host.Name+p.config.Name)
}

// retryParked gives every parked aggregate another try, the oldest first.
func (p *pump) retryParked() {
	p.lastRetry, p.heededRetry = time.Now(), p.heeded[state.Retry]
	for _, b := range slices.SortedFunc(maps.Values(p.lot.bays), func(a, b *bay) int { return cmp.Compare(a.spots[0].ordinal, b.spots[0].ordinal) }) {
		if b.fresh = true; !b.due {
			b.due, p.lot.due = true, append(p.lot.due, b)
		}
	}
}

// portion is the first events of a bay.
type portion struct {
	bay   *bay
	asked []uint64
}

// loadParked reads the next events of the bays that are due and have nothing in the window.
func (p *pump) loadParked() {
	l := p.lot
	if l.forgetStored(); len(l.due) == 0 || l.loading || p.stopping || isHalt(p.ending) || len(l.out) >= eventsPerLoad {
		return
	}
	if l.doubtful {
		p.recount()
		return
	}
	var portions []portion
	var waiting []*bay
	var ordinals []uint64
	var held []relay.ParkedEvent
	for bytes := l.outBytes(); len(l.due) > 0 && len(ordinals)+len(held) < eventsPerLoad && len(waiting) < 2*eventsPerLoad && bytes < p.batchBytes; l.due = l.due[1:] {
		b := l.due[0]
		if b.outside == 0 && (len(b.spots) == 0 || b.stuck && !b.fresh) {
			b.due = false
			continue
		}
		if waiting = append(waiting, b); b.outside > 0 || p.window.Has(b.aggregate) {
			continue
		}
		// Most retries fail at the first event, so that goes by itself.
		most := eventsPerLoad
		if b.fresh {
			most = 1
		}
		next := portion{bay: b}
		for _, at := range b.spots[:min(most, len(b.spots))] {
			if bytes >= p.batchBytes {
				break
			}
			if parked, inMemory := l.unstored[at.ordinal]; inMemory {
				held = append(held, parked.ParkedEvent)
			} else {
				ordinals = append(ordinals, at.ordinal)
			}
			next.asked, bytes = append(next.asked, at.ordinal), bytes+at.size
			if at.stub {
				bytes, l.rereading = bytes+p.batchBytes, true
			}
		}
		b.stuck, b.fresh, portions = false, false, append(portions, next)
	}
	if l.due = append(l.due, waiting...); len(portions) == 0 {
		return
	}
	l.loading = true
	p.spawn(func() func() {
		items, err := p.readParked(ordinals, held)
		return func() {
			if l.loading, l.rereading = false, false; err != nil {
				p.stop(err)
				return
			}
			for _, next := range portions {
				p.returnToWindow(next, items)
			}
		}
	})
}

// recount finds the events that an operator has skipped.
func (p *pump) recount() {
	l, last := p.lot, p.lot.last
	l.doubtful, l.loading = false, true
	p.spawn(func() func() {
		var stored []uint64
		err := p.eachParked(p.term, last, func(parked relay.ParkedEvent, _ state.Summary) { stored = append(stored, parked.Ordinal) })
		return func() {
			if l.loading = false; err != nil {
				p.stop(err)
			} else {
				l.forgetSkipped(stored)
			}
		}
	})
}

// readParked runs on a goroutine of its own.
func (p *pump) readParked(ordinals []uint64, held []relay.ParkedEvent) (map[uint64]revived, error) {
	var found []relay.ParkedEvent
	err := p.keeper.withStoreAtLength(p.term, func(ctx context.Context, store relay.Store) (err error) {
		if len(ordinals) > 0 {
			found, err = store.ReadParked(ctx, ordinals)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return p.revive(append(found, held...))
}

// revived is a parked event that is ready for the window. Its other fields are an outing's.
type revived struct {
	item     ordering.Item
	stub     *relay.Event
	redacted bool
}

// revive reads the stubs' events from the source again, and applies today's config to all.
func (p *pump) revive(parked []relay.ParkedEvent) (_ map[uint64]revived, err error) {
	events, stubs := make([]*relay.Event, len(parked)), make([]*relay.Event, len(parked))
	for i, each := range parked {
		events[i], err = state.Event(each)
		if fetch := p.config.Source.Features().Fetch; err == nil && fetch != nil && events[i].Ref() != "" {
			stubs[i] = new(*events[i])
			events[i], err = fetch(p.term, events[i])
		}
		if err != nil {
			return nil, err
		}
	}
	screened, err := p.config.Screen(p.term, events)
	if err != nil {
		return nil, err
	}
	items := make(map[uint64]revived, len(parked))
	for i, event := range screened {
		back := revived{stub: stubs[i], redacted: event != nil && event != events[i]}
		if event == nil {
			back.item = ordering.Item{Event: events[i], Refusal: errFiltered}
		} else if back.item, err = p.feed.item(p.term, event); err != nil {
			return nil, err
		}
		// Redacting may have taken the key out, but the event keeps its place in its aggregate.
		back.item.Aggregate, back.item.Returned = p.feed.aggregate(events[i]), true
		items[parked[i].Ordinal] = back
	}
	return items, nil
}

// returnToWindow sends a bay's first events on their way. If they are all that
// it has, the aggregate's live events follow them instead of being parked, or a
// busy one would never get clear.
func (p *pump) returnToWindow(next portion, items map[uint64]revived) {
	l, b := p.lot, next.bay
	var returning []ordering.Item
	send := func(ordinal uint64, back revived) {
		returning, l.out[back.item.Event] = append(returning, back.item), &outing{b, ordinal, back.stub, back.redacted}
	}
	for _, ordinal := range next.asked {
		if item, stored := items[ordinal]; stored {
			send(ordinal, item)
		} else {
			l.remove(b, ordinal) // An operator has skipped it.
		}
	}
	if len(returning) > 0 {
		b.aggregate = returning[0].Aggregate
	}
	for _, at := range b.spots[len(returning):] {
		parked, inMemory := l.unstored[at.ordinal]
		if !inMemory {
			break
		}
		event, err := state.Event(parked.ParkedEvent)
		if err != nil || !parked.sendable {
			break // Its lane has to be found again, which takes a load.
		}
		send(at.ordinal, revived{item: ordering.Item{Event: event, Aggregate: b.aggregate, Lane: parked.lane, Returned: true}})
	}
	// A live event that is in the window already is ahead of these, and so must still be parked.
	b.outside, b.emptying = len(returning), len(returning) == len(b.spots) && !p.window.Has(b.aggregate)
	for _, item := range returning {
		p.window.Add(item)
	}
}
