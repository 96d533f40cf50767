package parking_test

import (
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/ordering"
)

var (
	roomy = parking.Size{Events: 1 << 20, Bytes: 1 << 30, Aggregates: 1000}
	now   = time.Unix(1e9, 0)
)

// script drives an index and plays its store and its window. An event is named by its aggregate's letter and its number, like "a1".
type script struct {
	t      *testing.T
	index  *parking.Index
	stored map[uint64]relay.ParkedEvent
	// busy is set while the window has live events.
	busy  bool
	lanes parking.Availability
}

func newScript(t *testing.T, parked ...string) *script {
	s := &script{t: t, index: parking.New(0), stored: map[uint64]relay.ParkedEvent{}}
	for _, name := range parked {
		s.index.Park(itemOf(name), "poison", roomy, now)
	}
	return s
}

func (s *script) retryParked() {
	s.index.RetryParked()
	s.wake()
}

func (s *script) wake() { s.index.Wake(now, func(state.Wait) parking.Availability { return s.lanes }) }

func (s *script) Has(uint64) bool { return s.busy }

func itemOf(name string) ordering.Item {
	return ordering.Item{Event: &relay.Event{ID: name, AggregateID: name[:1]}, Aggregate: uint64(name[0])}
}

func listed(t *testing.T, parked relay.ParkedEvent) parking.Listed {
	return parking.NewListed(parked, testkit.Must(state.Describe(parked))(t))
}

func (s *script) store() relay.StoreWrite {
	write := s.index.TakeChanges()
	for _, parked := range write.Park {
		s.stored[parked.Ordinal] = parked
	}
	for _, ordinal := range write.Unpark {
		delete(s.stored, ordinal)
	}
	s.index.ForgetStored(s.index.LastOrdinal())
	return write
}

// expectRetry carries out the next load, and returns the items for the window.
func (s *script) expectRetry(want string) (items []ordering.Item) {
	s.t.Helper()
	var names []string
	if load := s.index.NextLoad(s, 1<<20); load != nil {
		found := load.InMemory
		for _, ordinal := range load.Ordinals {
			if parked, isStored := s.stored[ordinal]; isStored {
				found = append(found, parked)
			}
		}
		loaded := map[uint64]parking.Loaded{}
		for _, parked := range found {
			loaded[parked.Ordinal] = parking.Loaded{Item: itemOf(testkit.Must(state.Event(parked))(s.t).ID)}
		}
		s.index.FinishLoad()
		for _, portion := range load.Portions {
			items = append(items, s.index.Retry(portion, loaded, s)...)
		}
	}
	for _, item := range items {
		names = append(names, item.Event.ID)
	}
	if got := strings.Join(names, " "); got != want {
		s.t.Fatalf("retried [%s], want [%s]", got, want)
	}
	return items
}

func (s *script) expectHeld(item ordering.Item, want bool) {
	s.t.Helper()
	if s.index.Holds().Blocks(item.Event, item.ParkedUnder) != want {
		s.t.Fatalf("%s is held: %t", item.Event.ID, !want)
	}
}

func TestLiveEventsAreHeldUntilAllParkedOnesAreInTheWindow(t *testing.T) {
	s := newScript(t, "a1", "a2", "a3")
	s.store()
	s.expectHeld(itemOf("a4"), true)
	s.expectHeld(itemOf("b1"), false)
	s.expectRetry("")

	s.retryParked()
	s.index.Release(s.expectRetry("a1")[0].Event)
	s.expectHeld(itemOf("a4"), true)
	rest := s.expectRetry("a2 a3")
	s.expectHeld(itemOf("a4"), false)
	for _, item := range rest {
		s.index.Release(item.Event)
	}
	s.expectRetry("")
	s.store()
	if size := s.index.Parked(); size != (parking.Size{}) || len(s.stored) != 0 || s.index.Retrying() {
		t.Errorf("%+v are left, and %d in the store", size, len(s.stored))
	}
}

func TestFailedRetryHoldsTheRestUntilTheNextRequest(t *testing.T) {
	s := newScript(t, "a1", "a2")
	s.retryParked()
	items := s.expectRetry("a1 a2") // Events that are not stored yet go along.
	s.index.KeepParked(items[0].Event, "poison again", now)
	s.expectHeld(items[1], true)
	s.expectHeld(itemOf("a3"), true)
	s.index.KeepParked(items[1].Event, "", now)
	s.expectRetry("")
	if write := s.store(); len(write.Park) != 2 {
		t.Errorf("%d events were written, although only the wording of a reason had changed", len(write.Park))
	}
	s.retryParked()
	s.expectRetry("a1")
}

func TestNewFirstEventIsAmendedWithItsReason(t *testing.T) {
	s := newScript(t, "a1", "a2")
	s.store()
	s.retryParked()
	s.index.Release(s.expectRetry("a1")[0].Event)
	s.index.KeepParked(s.expectRetry("a2")[0].Event, "too large", now)
	write := s.store()
	oldest := s.index.Oldest(10)
	if len(write.Park) != 1 || !write.Park[0].Amends || len(oldest) != 1 || oldest[0].First.Reason != "too large" {
		t.Errorf("wrote %+v, and lists %+v", write, oldest)
	}
}

func TestRetryWaitsForTheAggregatesEventsInTheWindow(t *testing.T) {
	s := newScript(t, "a1")
	s.retryParked()
	s.busy = true
	s.expectRetry("")
	s.busy = false
	s.wake()
	s.expectRetry("a1")
}

func TestRecountForgetsOnlySkippedEvents(t *testing.T) {
	s := newScript(t, "a1", "a2", "b3")
	s.store()
	s.index.ExpectSkips()
	s.retryParked()
	load := s.index.NextLoad(s, 1<<20)
	if load.Recount == nil {
		t.Fatalf("the load is %+v", load)
	}
	// The recount may have missed an event that is stored while it runs.
	s.index.Park(itemOf("c4"), "poison", roomy, now)
	s.store()
	load.Recount.Add(listed(t, s.stored[2]))
	s.index.FinishRecount()
	s.expectHeld(itemOf("b5"), false)
	s.expectHeld(itemOf("c5"), true)
	s.expectRetry("a2")
}

func TestLimitsRefuseAnEvent(t *testing.T) {
	for _, limits := range []parking.Size{{1, 1 << 20, 10}, {10, 200, 10}, {10, 1 << 20, 1}} {
		s := newScript(t, "a1")
		if s.index.Park(itemOf("b2"), "poison", limits, now) || s.index.LastOrdinal() != 1 {
			t.Errorf("it was parked beyond %+v", limits)
		}
		s.expectHeld(itemOf("b3"), false)
	}
}

func TestEventsStayInMemoryUntilAStoredCheckpointCountsThem(t *testing.T) {
	s := newScript(t, "a1", "b2")
	both := s.index.UnstoredBytes()
	s.index.ForgetStored(1)
	if left := s.index.UnstoredBytes(); left != both/2 {
		t.Errorf("%d of %d bytes are left", left, both)
	}
}
