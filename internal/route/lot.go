package route

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// lot is a session's index of the route's parked events. The events themselves
// are in the store, apart from those on their way in or out.
type lot struct {
	bays          map[string]*bay // by ordering.AggregateKey
	last          uint64          // the highest ordinal
	events, bytes int

	// The changes that are yet to be offered to the keeper.
	park   []relay.ParkedEvent
	unpark []uint64
	// unstored has the events that the store may not have yet, and storing the offers that will put them there.
	unstored      map[uint64]unstored
	unstoredBytes int
	storing       []storing

	// due lists the bays that have events to be retried, and out the events that are in the window.
	due     []*bay
	out     map[*relay.Event]*outing
	loading bool
	// rereading is set while the load waits for the source, which may take minutes.
	rereading bool
	// doubtful is set if an operator may have skipped events.
	doubtful bool
	// listed is set while the metrics' list of parked aggregates is up to date.
	listed bool

	deadLetters []deadLetter
	forwarding  bool
}

// bay holds one aggregate's parked events, in order.
type bay struct {
	key   string
	spots []spot
	// first describes the first. Once that one has gone, it only names the aggregate until another is rejected.
	first state.Summary

	// aggregate is its key in the window, once that is known, and outside is how many of its events are there.
	aggregate uint64
	outside   int
	// due is set while it is in the lot's list, fresh until a retry has begun, and stuck if that has failed.
	due, fresh, stuck bool
	// emptying is set while all its events are outside, so that live ones may queue behind them.
	emptying bool
}

type spot struct {
	ordinal uint64
	size    int
	// stub is set if the source has the event, which may be of any size.
	stub bool
}

// outing is a parked event that is being retried.
type outing struct {
	bay     *bay
	ordinal uint64
	// stub is what the store has, if the event was read from the source again.
	stub *relay.Event
	// redacted is set if the event has less than the store has of it.
	redacted bool
}

type unstored struct {
	relay.ParkedEvent
	// lane is known if the event is sendable.
	lane     relay.Lane
	sendable bool
}

type storing struct {
	events []relay.ParkedEvent
	stored <-chan struct{}
}

// EachParked visits a route's parked events in order, without their bodies.
func EachParked(list func(after uint64) ([]relay.ParkedEvent, error), visit func(relay.ParkedEvent, state.Summary)) error {
	for after := uint64(0); ; {
		page, err := list(after)
		if err != nil || len(page) == 0 {
			return err
		}
		for _, parked := range page {
			summary, err := state.Describe(parked)
			if err != nil {
				return err
			}
			visit(parked, summary)
		}
		after = page[len(page)-1].Ordinal
	}
}

func (s *session) loadLot(ctx context.Context) (*lot, error) {
	l := &lot{bays: map[string]*bay{}, last: s.stored.LastParked, unstored: map[uint64]unstored{}, out: map[*relay.Event]*outing{}}
	err := s.eachParked(ctx, l.last, func(parked relay.ParkedEvent, summary state.Summary) {
		if b := l.add(summary.Aggregate, spot{parked.Ordinal, summary.Size, parked.Ref != ""}); len(b.spots) == 1 {
			b.first = summary
		}
	})
	if err == nil {
		err = s.screenListed(ctx, l.oldest())
	}
	if err == nil {
		l.show(s.metrics)
		l.list(s.metrics)
	}
	return l, err
}

func (s *session) eachParked(ctx context.Context, last uint64, visit func(relay.ParkedEvent, state.Summary)) error {
	return EachParked(func(after uint64) (page []relay.ParkedEvent, err error) {
		if after < last {
			err = s.keeper.withStoreAtLength(ctx, func(ctx context.Context, store relay.Store) error {
				page, err = store.ListParked(ctx, after)
				return err
			})
		}
		return page, err
	}, visit)
}

// forgetSkipped takes the ordinals that the store has, in order. It leaves alone a bay that is being retried.
func (l *lot) forgetSkipped(stored []uint64) {
	for _, b := range l.bays {
		for _, at := range slices.Clone(b.spots) {
			_, found := slices.BinarySearch(stored, at.ordinal)
			if _, inMemory := l.unstored[at.ordinal]; !found && !inMemory && b.outside == 0 {
				l.remove(b, at.ordinal)
			}
		}
	}
}

func (l *lot) show(m *routeMetrics) {
	m.parkedEvents.Set(float64(l.events))
	m.parkedBytes.Set(float64(l.bytes))
}

func (l *lot) add(key string, at spot) *bay {
	b := l.bays[key]
	if b == nil {
		b = &bay{key: key}
		l.bays[key] = b
	}
	b.spots, l.events, l.bytes = append(b.spots, at), l.events+1, l.bytes+at.size
	l.listed = false
	return b
}

func (l *lot) remove(b *bay, ordinal uint64) {
	at := slices.IndexFunc(b.spots, func(s spot) bool { return s.ordinal == ordinal })
	l.events, l.bytes, l.listed = l.events-1, l.bytes-b.spots[at].size, false
	// It is nearly always the first, so the ones before it are the ones to move.
	copy(b.spots[1:], b.spots[:at])
	if at == 0 {
		b.first.ID, b.first.EventType, b.first.Reason = "", "", ""
	}
	if b.spots = b.spots[1:]; len(b.spots) == 0 {
		delete(l.bays, b.key)
	}
}

// holds reports whether an event must wait behind a parked one.
func (l *lot) holds(event *relay.Event) bool {
	if len(l.bays) == 0 {
		return false
	}
	if retried := l.out[event]; retried != nil {
		return retried.bay.stuck
	}
	if event.Barrier {
		prefix := ordering.AggregateKey(event)[:16]
		for key := range l.bays {
			if strings.HasPrefix(key, prefix) {
				return true
			}
		}
	}
	b := l.bays[ordering.AggregateKey(event)]
	return b != nil && !b.emptying
}

// admit parks an event, unless that would exceed the limits.
func (l *lot) admit(item ordering.Item, reason string, limits ParkedLimits) bool {
	event := item.Event
	parked := state.NewParked(l.last+1, event, reason, time.Now())
	if l.events >= limits.Events || l.bytes+len(parked.Body) > limits.Bytes {
		return false
	}
	l.last++
	b := l.add(ordering.AggregateKey(event), spot{parked.Ordinal, len(parked.Body), parked.Ref != ""})
	if b.aggregate = item.Aggregate; len(b.spots) == 1 {
		b.first, _ = state.Describe(parked) // It has just been encoded.
	}
	// A live event can fail while the last of a bay's is still on its way to the dead-letter target.
	b.emptying = false
	l.unstored[parked.Ordinal] = unstored{parked, item.Lane, item.Refusal == nil}
	l.park, l.unstoredBytes = append(l.park, parked), l.unstoredBytes+len(parked.Body)+len(parked.Summary)
	return true
}

// takeBack keeps a retried event parked. Without a reason, it was only behind one that failed.
func (l *lot) takeBack(event *relay.Event, retried *outing, reason string) {
	b := retried.bay
	delete(l.out, event)
	b.outside, b.stuck, b.emptying = b.outside-1, true, false
	if retried.redacted && (event.Fault != nil || ordering.AggregateKey(event) != b.key) {
		// The store keeps all of it, for a config that lets it be sent, and keeps it in its aggregate.
		if reason != "" {
			b.first, l.listed = screenSummary(b.first, event), false
		}
		return
	}
	// A reason is often new in its details alone, such as a request's id.
	outdated := b.first.Reason == "" || retried.redacted
	if stub := retried.stub; stub != nil {
		// The source keeps an event that the sink refuses, so that it can be repaired further.
		if event.Fault == nil {
			event = stub
		}
		outdated = state.Abridge(reason) != b.first.Reason || event.Ref() != stub.Ref()
	}
	if reason != "" && outdated {
		parked := state.NewParked(retried.ordinal, event, reason, time.Now())
		parked.Amends = true
		b.first, _ = state.Describe(parked) // It has just been encoded.
		l.park, l.listed = append(l.park, parked), false
	}
}

// release unparks an event that has been delivered, if it is one that was parked.
func (l *lot) release(event *relay.Event) {
	if len(l.out) == 0 {
		return
	}
	if retried := l.out[event]; retried != nil {
		delete(l.out, event)
		retried.bay.outside--
		l.remove(retried.bay, retried.ordinal)
		l.unpark = append(l.unpark, retried.ordinal)
	}
}

func (l *lot) outBytes() (bytes int) {
	for event := range l.out {
		bytes += event.Footprint()
	}
	return bytes
}

func (l *lot) changed() bool { return len(l.park) > 0 || len(l.unpark) > 0 }

func (l *lot) retrying() bool { return len(l.due) > 0 || len(l.out) > 0 || l.loading }

func (l *lot) takeChanges() (park []relay.ParkedEvent, unpark []uint64) {
	park, unpark, l.park, l.unpark = l.park, l.unpark, nil, nil
	return park, unpark
}

func (l *lot) offered(events []relay.ParkedEvent, stored <-chan struct{}) {
	if len(events) > 0 {
		l.storing = append(l.storing, storing{events, stored})
	}
}

// forgetStored frees the events that the store now has. A load that is under way may have looked too early,
// but one that waits for the source does without them, since keeping them would stop the route's reading.
func (l *lot) forgetStored() {
	for ; len(l.storing) > 0 && (!l.loading || l.rereading); l.storing = l.storing[1:] {
		select {
		case <-l.storing[0].stored:
		default:
			return
		}
		for _, parked := range l.storing[0].events {
			kept := l.unstored[parked.Ordinal]
			l.unstoredBytes -= len(kept.Body) + len(kept.Summary)
			delete(l.unstored, parked.Ordinal)
		}
		l.storing[0] = storing{}
	}
}
