package lease_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

const ttl = 10 * time.Second

// memoryStore has the methods that these tests reach. Its lease never expires.
type memoryStore struct {
	relay.Store
	mutex  sync.Mutex
	term   relay.Lease
	notes  relay.Notes
	parked map[uint64]relay.ParkedEvent
	writes []relay.StoreWrite
	// delay is how long the reply to a renewal takes.
	delay time.Duration
}

func newStore() *memoryStore {
	return &memoryStore{notes: relay.Notes{}, parked: map[uint64]relay.ParkedEvent{}}
}

func (s *memoryStore) locked(work func()) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	work()
}

func (s *memoryStore) Acquire(_ context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.term.Holder != "" && s.term.Holder != holder {
		return relay.Lease{}, relay.RouteRecord{}, &relay.LeaseHeldError{Holder: s.term.Holder, Notes: maps.Clone(s.notes)}
	}
	s.term = relay.Lease{Holder: holder, Epoch: s.term.Epoch + 1, TTL: ttl}
	return s.term, relay.RouteRecord{Notes: maps.Clone(s.notes)}, nil
}

func (s *memoryStore) Renew(_ context.Context, term relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	defer time.Sleep(s.delay)
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if term != s.term {
		return nil, relay.ErrLeaseLost
	}
	for _, parked := range write.Park {
		s.parked[parked.Ordinal] = parked
	}
	for _, ordinal := range write.Unpark {
		delete(s.parked, ordinal)
	}
	s.writes = append(s.writes, write)
	return maps.Clone(s.notes), nil
}

func (s *memoryStore) Assign(_ context.Context, term relay.Lease, holder string, _ time.Duration) error {
	s.locked(func() {
		if term.Holder == s.term.Holder && term.Epoch == s.term.Epoch {
			s.term.Holder = holder
		}
	})
	return nil
}

func (s *memoryStore) Note(_ context.Context, key relay.NoteKey, value string) error {
	s.locked(func() { s.notes[key] = value })
	return nil
}

func (s *memoryStore) ListParked(_ context.Context, after uint64) (page []relay.ParkedEvent, _ error) {
	s.locked(func() {
		for _, ordinal := range slices.Sorted(maps.Keys(s.parked)) {
			if ordinal > after {
				page = append(page, s.parked[ordinal])
			}
		}
	})
	return page, nil
}

func candidate(store relay.Store, holder string) *lease.Candidate {
	return &lease.Candidate{Store: store, Key: "p/s", Name: "p/s", Holder: holder, TTL: ttl, Load: &lease.Load{}}
}

func acquire(t *testing.T, c *lease.Candidate) *lease.Writer {
	t.Helper()
	writer, _, err := c.Acquire(t.Context())
	testkit.Check(t, err)
	return writer
}

// run runs a writer until the test ends, and returns a channel with its result.
func run(t *testing.T, writer *lease.Writer) <-chan error {
	stop := make(chan struct{})
	result := make(chan error, 1)
	var running sync.WaitGroup
	running.Go(func() { result <- writer.Run(context.Background(), stop, func() {}) })
	t.Cleanup(func() {
		close(stop)
		running.Wait()
	})
	return result
}

func stub(ordinal uint64) relay.ParkedEvent {
	id := fmt.Sprint("e", ordinal)
	return state.NewParked(ordinal, &relay.Event{ID: id, Fault: &relay.Fault{Err: errors.New("too large"), Ref: id}}, "", time.Now())
}

func TestSendingStopsASafetyMarginBeforeTheTermEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore()
		store.delay = 3 * time.Second
		writer := acquire(t, candidate(store, "a"))
		time.Sleep(time.Second)
		writer.Offer(relay.StoreWrite{Checkpoint: &relay.Checkpoint{}}, true)
		asked := time.Now()
		testkit.Check(t, writer.Finish(t.Context()))
		time.Sleep(time.Until(asked.Add(ttl*9/10 - time.Millisecond)))
		if !writer.MaySend() {
			t.Error("sending stops too early")
		}
		time.Sleep(time.Millisecond)
		if writer.MaySend() {
			t.Error("the term is not counted from the request, less the margin")
		}
	})
}

func TestRunEndsWhenTheEpochIsOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore()
		result := run(t, acquire(t, candidate(store, "a")))
		store.locked(func() { store.term.Epoch++ })
		if err := <-result; !errors.Is(err, relay.ErrLeaseLost) {
			t.Errorf("it ended with %v", err)
		}
	})
}

func TestCheckpointComesWithTheLastPartOfALargeWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore()
		writer := acquire(t, candidate(store, "a"))
		write := relay.StoreWrite{Checkpoint: &relay.Checkpoint{LastParked: 250}}
		for ordinal := range uint64(250) {
			write.Park = append(write.Park, stub(ordinal+1))
		}
		writer.Offer(write, false)
		testkit.Check(t, writer.Finish(t.Context()))
		var got string
		for _, part := range store.writes {
			got += fmt.Sprint(len(part.Park), " ", part.Checkpoint != nil, "; ")
		}
		if got != "100 false; 150 true; " || writer.StoredLastParked() != 250 {
			t.Errorf("the parts are %s", got)
		}
	})
}

// commitLog is a reader that keeps what it is told.
type commitLog struct {
	relay.Reader
	commits chan relay.Committed
}

func (l commitLog) Commit(committed relay.Committed) { l.commits <- committed }

func (l commitLog) expect(t *testing.T, want string) []relay.ParkedStub {
	t.Helper()
	committed := <-l.commits
	got := string(committed.Position)
	for _, parked := range committed.Parked {
		got += " " + parked.Ref
	}
	if got != want {
		t.Fatalf("committed %q, want %q", got, want)
	}
	return committed.Parked
}

func TestReaderIsToldOfTheStubsThatCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore()
		writer := acquire(t, candidate(store, "a"))
		reader := commitLog{commits: make(chan relay.Committed, 1)}
		writer.Attach(testkit.Must(writer.NewCommitter(t.Context(), relay.Checkpoint{}, nil))(t), reader)
		run(t, writer)

		// A transaction stores its stubs before the checkpoint that counts them.
		whole := state.NewParked(3, &relay.Event{ID: "e3"}, "", time.Now())
		writer.Offer(relay.StoreWrite{Park: []relay.ParkedEvent{stub(1), stub(2), whole}, Checkpoint: &relay.Checkpoint{Position: "1"}}, true)
		reader.expect(t, "1")
		writer.Offer(relay.StoreWrite{Checkpoint: &relay.Checkpoint{Position: "2", LastParked: 3}}, true)
		first := reader.expect(t, "2 e1 e2")
		writer.Offer(relay.StoreWrite{Checkpoint: &relay.Checkpoint{Position: "3", LastParked: 3}}, true)
		if again := reader.expect(t, "3 e1 e2"); &again[0] != &first[0] {
			t.Error("the list was built again although nothing had changed")
		}

		// The route is idle when an operator skips a stub.
		store.locked(func() {
			delete(store.parked, 1)
			store.notes[state.Retry] = "skipped"
		})
		reader.expect(t, "3 e2")
		writer.Offer(relay.StoreWrite{Unpark: []uint64{2}, Checkpoint: &relay.Checkpoint{Position: "4", LastParked: 3}}, true)
		reader.expect(t, "4")
	})
}

func TestStandbyTakesOnlyAReservedLease(t *testing.T) {
	store := newStore()
	leader, standby := candidate(store, "a"), candidate(store, "b")
	writer := acquire(t, leader)
	leader.Reserve(t.Context(), time.Minute) // The term has not ended, so this does nothing.
	if _, _, err := standby.Acquire(t.Context()); err == nil {
		t.Fatal("the standby took a lease that is in use")
	}
	leader.TermEnded(writer)
	leader.Reserve(t.Context(), time.Minute)
	acquire(t, standby)
}

func TestLeaderYieldsOnlyToEvenOutTheLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newStore()
		leader, standby := candidate(store, "a"), candidate(store, "b")
		yields := func() bool {
			time.Sleep(time.Minute)
			store.notes = relay.Notes{state.Load: leader.Load.Note()}
			standby.Bid(t.Context(), store.notes)
			return leader.AcceptsBid(store.notes)
		}
		leader.Load.Add(2)
		standby.Load.Add(1)
		if yields() {
			t.Error("a difference of one route caused a handover")
		}
		leader.Load.Add(1)
		if !yields() {
			t.Error("a difference of two routes caused no handover")
		}
		if yields() {
			t.Error("the route went to the same instance again within minutes")
		}
	})
}
