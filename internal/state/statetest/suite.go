// Package statetest is the conformance suite for state stores.
package statetest

import (
	"errors"
	"reflect"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

const forever = time.Hour

type suite struct {
	*testing.T
	open func() relay.Store
}

// Run tests the stores that factory makes. They must share one empty backend.
func Run(t *testing.T, factory func(route string) relay.Store) {
	for name, test := range map[string]func(suite){
		"CheckpointSurvivesAHandover":          suite.handover,
		"ExpiredHolderIsFenced":                suite.fencing,
		"OneOfManyWins":                        suite.race,
		"ResetEndsTheTerm":                     suite.reset,
		"NotesReachLeaderAndStandby":           suite.notes,
		"PendingLastsUntilAReset":              suite.pending,
		"ParkingJoinsTheCheckpoint":            suite.parking,
		"AmendingBringsNoSkippedEventBack":     suite.amending,
		"DeposedHolderCannotTouchParkedEvents": suite.fencedParking,
		"ExtendingKeepsOnlyALiveTerm":          suite.extending,
		"DropWaitsForTheLeader":                suite.drop,
		"AssignMovesOnlyTheLatestTerm":         suite.assign,
		"ListShowsARouteUntilItIsDropped":      suite.list,
	} {
		t.Run(name, func(t *testing.T) {
			test(suite{t, func() relay.Store {
				store := factory("it's/" + name)
				t.Cleanup(store.Close)
				return store
			}})
		})
	}
}

// The position is spaced as Postgres prints jsonb.
func checkpoint(number int) relay.Checkpoint {
	return relay.Checkpoint{
		Position: relay.Position(`{"n": ` + strconv.Itoa(number) + `}`), Settled: []relay.Mark{{Minor: 3}, {Major: 1 << 63, Minor: 9}},
		Generation: 1<<32 - 1, Scope: "scope", Gap: "gap " + strconv.Itoa(number),
	}
}

func (s suite) acquire(store relay.Store, holder string, ttl time.Duration) (lease relay.Lease) {
	s.Helper()
	testkit.Check(s, testkit.Until(func() (err error) {
		lease, _, err = store.Acquire(s.Context(), holder, ttl)
		return err
	}))
	return lease
}

func (s suite) renew(store relay.Store, lease relay.Lease, write relay.StoreWrite) relay.Notes {
	s.Helper()
	return testkit.Must(store.Renew(s.Context(), lease, write))(s)
}

func (s suite) expectStored(store relay.Store, want relay.Checkpoint) {
	s.Helper()
	if got, err := store.Load(s.Context()); err != nil || !reflect.DeepEqual(got.Checkpoint, want) {
		s.Fatalf("stored: %+v, %v; want %+v", got, err, want)
	}
}

func (s suite) expectHeld(err error, holder string) {
	s.Helper()
	if held, ok := errors.AsType[*relay.LeaseHeldError](err); !ok || held.Holder != holder {
		s.Fatalf("got %v, want the lease held by %s", err, holder)
	}
}

func (s suite) expectFenced(store relay.Store, lease relay.Lease) {
	s.Helper()
	for _, carried := range []relay.StoreWrite{{}, {Checkpoint: new(checkpoint(99))}} {
		if _, err := store.Renew(s.Context(), lease, carried); !errors.Is(err, relay.ErrLeaseLost) {
			s.Fatalf("a write of an ended term gave %v", err)
		}
	}
}

func (s suite) handover() {
	a, b := s.open(), s.open()
	s.expectStored(a, relay.Checkpoint{})
	lease := s.acquire(a, "a", forever)
	s.renew(a, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	s.renew(a, lease, relay.StoreWrite{})
	_, _, err := b.Acquire(s.Context(), "b", forever)
	s.expectHeld(err, "a")

	testkit.Check(s, a.Release(s.Context(), lease))
	s.expectFenced(a, lease)
	if _, got, err := b.Acquire(s.Context(), "b", forever); err != nil || !reflect.DeepEqual(got.Checkpoint, checkpoint(1)) {
		s.Fatalf("after a release: %+v, %v", got, err)
	}
}

func (s suite) fencing() {
	a, b := s.open(), s.open()
	old := s.acquire(a, "a", 20*time.Millisecond)
	current := s.acquire(b, "b", forever)
	s.renew(b, current, relay.StoreWrite{Checkpoint: new(checkpoint(2))})
	s.expectFenced(a, old)
	testkit.Check(s, a.Release(s.Context(), old))
	_, _, err := a.Acquire(s.Context(), "a", forever)
	s.expectHeld(err, "b")

	// Even the same holder's earlier term is over.
	s.acquire(b, "b", forever)
	s.expectFenced(b, current)
	s.expectStored(a, checkpoint(2))
}

func (s suite) race() {
	var winners atomic.Int64
	var racing sync.WaitGroup
	for holder := range 8 {
		store := s.open()
		racing.Go(func() {
			_, _, err := store.Acquire(s.Context(), strconv.Itoa(holder), forever)
			if _, held := errors.AsType[*relay.LeaseHeldError](err); err == nil {
				winners.Add(1)
			} else if !held {
				s.Error(err)
			}
		})
	}
	if racing.Wait(); winners.Load() != 1 {
		s.Fatalf("%d winners", winners.Load())
	}
}

func (s suite) reset() {
	leader, operator := s.open(), s.open()
	testkit.Check(s, operator.Reset(s.Context(), checkpoint(1)))
	lease := s.acquire(leader, "a", forever)
	testkit.Check(s, operator.Reset(s.Context(), checkpoint(2)))
	s.expectFenced(leader, lease)
	_, _, err := operator.Acquire(s.Context(), "b", forever)
	s.expectHeld(err, "a")
	s.expectStored(leader, checkpoint(2))
}

func (s suite) drop() {
	store := s.open()
	lease := s.acquire(store, "a", forever)
	s.renew(store, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	_, err := store.Drop(s.Context())
	s.expectHeld(err, "a")
	testkit.Check(s, store.Release(s.Context(), lease))
	for _, want := range []bool{true, false} {
		if dropped, err := store.Drop(s.Context()); err != nil || dropped != want {
			s.Fatalf("Drop = %v, %v; want %v", dropped, err, want)
		}
	}
	s.expectStored(store, relay.Checkpoint{})
}
