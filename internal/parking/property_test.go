package parking_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/ordering"
)

// model plays the store, the window and an operator around an index, with every choice drawn from a seed.
type model struct {
	t      *testing.T
	random *rand.Rand
	index  *parking.Index
	now    time.Time

	stored   map[uint64]relay.ParkedEvent
	pageSize int
	// listedRows counts the rows that the index has had listed.
	listedRows int
	// pending has each aggregate's events that are neither delivered nor skipped, in order.
	pending map[uint64][]string
	skipped map[string]bool
	events  int
	// window has the retried events by aggregate. finishLoad is set while a load is under way.
	window     map[uint64][]ordering.Item
	finishLoad func()
}

func newModel(t *testing.T, seed uint64) *model {
	random := rand.New(rand.NewPCG(seed, 0))
	return &model{
		t: t, random: random, index: parking.New(0), now: now, pageSize: 1 + random.IntN(60), stored: map[uint64]relay.ParkedEvent{},
		pending: map[uint64][]string{}, skipped: map[string]bool{}, window: map[uint64][]ordering.Item{},
	}
}

func (m *model) Has(aggregate uint64) bool { return len(m.window[aggregate]) > 0 }

func numberedItem(aggregate uint64, id string) ordering.Item {
	return ordering.Item{Event: &relay.Event{ID: id, AggregateID: strconv.FormatUint(aggregate, 10)}, Aggregate: aggregate}
}

// add stores an aggregate's next event, unless that would follow its retried events into the window.
func (m *model) add(aggregate uint64, deferred bool) {
	m.events++
	item := numberedItem(aggregate, strconv.Itoa(m.events))
	switch held := m.index.Holds().Blocks(item.Event, ""); {
	case !held && m.Has(aggregate):
		return
	case held:
		m.index.Park(item, "", roomy, m.now)
	case deferred:
		m.index.Defer(item, parking.Wait{}, m.now)
	default:
		m.index.Park(item, "poison", roomy, m.now)
	}
	m.pending[aggregate] = append(m.pending[aggregate], item.Event.ID)
}

func (m *model) store() {
	write := m.index.TakeChanges()
	for _, parked := range write.Park {
		if _, exists := m.stored[parked.Ordinal]; exists || !parked.Amends {
			m.stored[parked.Ordinal] = parked
		}
	}
	for _, ordinal := range write.Unpark {
		delete(m.stored, ordinal)
	}
	m.index.ForgetStored(m.index.LastOrdinal())
}

func (m *model) list(after uint64, most int) (page []parking.Listed) {
	for ordinal := after + 1; ordinal <= m.index.LastOrdinal() && len(page) < most; ordinal++ {
		if parked, exists := m.stored[ordinal]; exists {
			page = append(page, listed(m.t, parked))
		}
	}
	m.listedRows += len(page)
	return page
}

// load reads the store in one call, and hands over the result in the next.
func (m *model) load() {
	if finish := m.finishLoad; finish != nil {
		m.finishLoad = nil
		finish()
		return
	}
	switch load := m.index.NextLoad(m, 1<<20); {
	case load == nil:
	case load.Recount != nil:
		for _, event := range m.list(0, len(m.stored)) {
			load.Recount.Add(event)
		}
		m.finishLoad = m.index.FinishRecount
	case load.Page != nil:
		page := m.list(load.Page.After, m.pageSize)
		m.finishLoad = func() { m.index.FinishPage(page) }
	default:
		m.read(load)
	}
}

func (m *model) read(load *parking.Load) {
	found := load.InMemory
	for _, ordinal := range load.Ordinals {
		if parked, exists := m.stored[ordinal]; exists {
			found = append(found, parked)
		}
	}
	loaded := map[uint64]parking.Loaded{}
	for _, parked := range found {
		event := testkit.Must(state.Event(parked))(m.t)
		loaded[parked.Ordinal] = parking.Loaded{Item: numberedItem(testkit.Must(strconv.ParseUint(event.AggregateID, 10, 64))(m.t), event.ID)}
	}
	m.finishLoad = func() {
		m.index.FinishLoad()
		for _, portion := range load.Portions {
			for _, item := range m.index.Retry(portion, loaded, m) {
				m.window[item.Aggregate] = append(m.window[item.Aggregate], item)
			}
		}
	}
}

// deliver takes an aggregate's first event out of the window.
func (m *model) deliver(aggregate uint64) {
	event := m.window[aggregate][0].Event
	m.window[aggregate] = m.window[aggregate][1:]
	if len(m.window[aggregate]) == 0 {
		delete(m.window, aggregate)
	}
	m.index.Release(event)
	switch pending := m.pending[aggregate]; {
	case m.skipped[event.ID]: // It was loaded before the skip.
	case len(pending) == 0 || pending[0] != event.ID:
		m.t.Fatalf("event %s of aggregate %d is delivered while %v are pending", event.ID, aggregate, pending)
	default:
		m.pending[aggregate] = pending[1:]
	}
}

func (m *model) fail(aggregate uint64) {
	items := m.window[aggregate]
	delete(m.window, aggregate)
	switch m.random.IntN(3) {
	case 0:
		m.index.KeepParked(items[0].Event, "poison", m.now)
	case 1:
		m.index.KeepDeferred(items[0].Event, parking.Wait{}, m.now)
	default:
		m.index.KeepDeferred(items[0].Event, parking.Wait{RetryAt: m.now.Add(time.Second)}, m.now)
	}
	for _, item := range items[1:] {
		m.index.KeepParked(item.Event, "", m.now)
	}
}

// skip removes a run of stored events. The route hears of a skip only once it no longer has the events in memory.
func (m *model) skip() {
	if m.finishLoad != nil || len(m.stored) == 0 {
		return
	}
	m.store()
	ordinals := slices.Sorted(maps.Keys(m.stored))
	from := m.random.IntN(len(ordinals) + 1)
	for _, ordinal := range ordinals[from:min(len(ordinals), from+1+m.random.IntN(40))] {
		m.skipped[testkit.Must(state.Describe(m.stored[ordinal]))(m.t).ID] = true
		delete(m.stored, ordinal)
	}
	for aggregate, ids := range m.pending {
		m.pending[aggregate] = slices.DeleteFunc(ids, func(id string) bool { return m.skipped[id] })
	}
	if m.random.IntN(4) > 0 { // Otherwise they were deleted by hand.
		m.index.ExpectSkips()
	}
}

func (m *model) step(aggregates int, faulty bool) {
	busy := slices.Sorted(maps.Keys(m.window))
	switch choice := m.random.IntN(100); {
	case choice < 10 && faulty:
		for range m.random.IntN(20) {
			m.add(m.random.Uint64N(uint64(aggregates)), m.random.IntN(2) == 0)
		}
	case choice < 20:
		m.store()
	case choice < 50:
		m.load()
	case choice < 55:
		m.index.RetryParked()
	case choice < 65:
		m.now = m.now.Add(time.Second)
		m.index.Wake(m.now, func(state.Wait) parking.Availability { return parking.Availability(m.random.IntN(3)) })
	case choice < 66 && faulty:
		m.skip()
	case len(busy) == 0:
	case choice < 72 && faulty:
		m.fail(busy[m.random.IntN(len(busy))])
	default:
		aggregate := busy[m.random.IntN(len(busy))]
		for left := 1 + m.random.IntN(20); left > 0 && m.Has(aggregate); left-- {
			m.deliver(aggregate)
		}
	}
}

func TestEveryStoredEventComesBackInOrder(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			m := newModel(t, seed)
			aggregates := 1 + m.random.IntN(8)
			for range 600 {
				m.step(aggregates, true)
			}
			for steps := 0; m.index.Parked() != (parking.Size{}) || m.index.Deferred() != (parking.Size{}) || m.index.Retrying(); steps++ {
				if m.step(aggregates, false); steps > 20_000 {
					t.Fatalf("stuck with %+v parked and %+v deferred", m.index.Parked(), m.index.Deferred())
				}
			}
			m.store()
			if left := slices.Concat(slices.Collect(maps.Values(m.pending))...); len(left) > 0 || len(m.stored) > 0 {
				t.Fatalf("%v were never retried, and the store has %d events", left, len(m.stored))
			}
		})
	}
}

func TestAggregatesShareOneScan(t *testing.T) {
	const aggregates, each = 400, 400
	for name, aggregateOf := range map[string]func(n uint64) uint64{
		"interleaved":       func(n uint64) uint64 { return n % aggregates },
		"one after another": func(n uint64) uint64 { return n / each },
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(t, 1)
			m.pageSize = 2000
			for n := range uint64(aggregates * each) {
				m.add(aggregateOf(n), true)
			}
			m.store()
			for m.index.Deferred().Events > 0 {
				m.index.Wake(m.now, func(state.Wait) parking.Availability { return parking.Available })
				m.load()
				for aggregate := range m.window {
					for m.Has(aggregate) {
						m.deliver(aggregate)
					}
				}
			}
			if m.listedRows > aggregates*each*5/4 {
				t.Errorf("%d rows were listed to find %d events", m.listedRows, aggregates*each)
			}
		})
	}
}

func TestAnAggregatesEntryDoesNotGrowWithItsEvents(t *testing.T) {
	index := parking.New(1 << 40)
	var ordinal uint64
	restore := func() {
		for range 10_000 {
			ordinal++
			index.Restore(relay.ParkedEvent{Ordinal: ordinal}, state.Summary{Aggregate: "one", Size: 100})
		}
	}
	if allocations := testing.AllocsPerRun(1, restore); allocations > 0 || index.Parked().Events != 20_000 {
		t.Errorf("%v allocations for the second half of %+v", allocations, index.Parked())
	}
}

// BenchmarkIndexMemory reports what an aggregate costs. docs/reference/limits.md has the figures.
func BenchmarkIndexMemory(b *testing.B) {
	const aggregates = 250_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	for _, kind := range []string{"parked", "deferred"} {
		b.Run(kind, func(b *testing.B) {
			for b.Loop() {
				before := heap()
				index := parking.New(aggregates)
				for n := range uint64(aggregates) {
					event := &relay.Event{ID: fmt.Sprintf("%036d", n), AggregateType: "order", AggregateID: fmt.Sprintf("%036d", n), Type: "OrderPlaced"}
					parked := state.NewParked(n+1, event, "https://example.com answered 422 Unprocessable Entity", now)
					if kind == "deferred" {
						parked = state.NewDeferred(n+1, event, state.Wait{Destination: "orders"}, now)
					}
					index.Restore(parked, testkit.Must(state.Describe(parked))(b))
				}
				b.ReportMetric((heap()-before)/aggregates, "bytes/aggregate")
				runtime.KeepAlive(index)
			}
		})
	}
}
