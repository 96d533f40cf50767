package sourcetest

import (
	"errors"
	"reflect"
	"strconv"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

// longLease does not expire during a test, and shortLease does.
const (
	longLease  = time.Hour
	shortLease = 20 * time.Millisecond
)

type storeCheck struct {
	name, rule string
	run        func(storeTest)
}

var storeChecks = []storeCheck{
	{"CheckpointSurvivesAHandover", "the next leader gets the checkpoint that the last leader stored", storeTest.handover},
	{"ExpiredHolderIsFenced", "a new term ends every earlier term, whose writes then return ErrLeaseLost", storeTest.fencing},
	{"OneOfManyWins", "exactly one of several concurrent calls of Acquire succeeds", storeTest.race},
	{"ExtendingKeepsOnlyALiveTerm", "Extend renews a live term, returns the notes and stores nothing", storeTest.extending},
	{"AssignMovesOnlyTheLatestTerm", "Assign moves the lease only if it is given the latest term", storeTest.assign},
	{"ResetEndsTheTerm", "Reset replaces the checkpoint and ends the term, but does not free the lease", storeTest.reset},
	{"ResetKeepsTheGeneration", "Reset never lowers the generation", storeTest.generation},
	{"PendingLastsUntilAReset", "Reset clears Pending and keeps LastParked", storeTest.pending},
	{"NotesReachLeaderAndStandby", "a note reaches the leader and the standbys, and lasts until it is removed", storeTest.notes},
	{"DropWaitsForTheLeader", "Drop removes a route's state, unless an instance leads the route", storeTest.drop},
	{"ListShowsARouteUntilItIsDropped", "List shows each route that has an identity and no @ in its key", storeTest.list},
	{"RoutesAreSeparate", "each route has its own lease, checkpoint and parked events", storeTest.separateRoutes},
	{"ClosedStoreReconnects", "a store can be used again after Close", storeTest.reconnecting},
	{"ParkingJoinsTheCheckpoint", "a parked event is stored whole, and is listed once LastParked has reached it", storeTest.parking},
	{"AmendingBringsNoSkippedEventBack", "a parked event with Amends is stored only if its ordinal is still there", storeTest.amending},
	{"DeposedHolderCannotTouchParkedEvents", "a write of an ended term changes no parked event", storeTest.fencedParking},
	{"BulkSkipSaysWhatItRemoved", "a BulkSkipper removes the given events, and returns those that existed", storeTest.bulkSkipping},
	{"KeepsRecords", "two stores with one holder can take turns at replacing and adding parked events", storeTest.recording},
}

// RunStore checks a store against the contract of relay.Store, with one subtest for each rule.
// The stores that open returns must share one database that has no route yet. Each call must return a new relay.Store.
func RunStore(t *testing.T, open func(route string) relay.Store) {
	t.Helper()
	for _, check := range storeChecks {
		t.Run(check.name, func(t *testing.T) { check.runOn(t, open) })
	}
}

func (c storeCheck) runOn(t testing.TB, open func(route string) relay.Store) {
	// The apostrophe finds a store that does not quote the key.
	c.run(storeTest{ruleTest: ruleTest{TB: t, rule: c.rule}, route: "it's/" + c.name, newStore: open})
}

// storeTest is one check's run, on a route of its own.
type storeTest struct {
	ruleTest
	route    string
	newStore func(route string) relay.Store
}

func (s storeTest) open() relay.Store { return s.openRoute(s.route) }

func (s storeTest) openRoute(route string) relay.Store {
	store := s.newStore(route)
	s.Cleanup(store.Close)
	return store
}

// checkpoint returns a checkpoint with the largest values that a store must keep. Its position is spaced as Postgres prints jsonb.
func checkpoint(number int) relay.Checkpoint {
	return relay.Checkpoint{
		Position:   relay.Position(`{"n": ` + strconv.Itoa(number) + `}`),
		Settled:    []relay.Mark{{Minor: 3}, {Major: 1 << 63, Minor: 9}},
		Generation: 1<<32 - 1,
		Scope:      "scope",
		Gap:        "gap " + strconv.Itoa(number),
	}
}

// acquire waits for an earlier lease to expire.
func (s storeTest) acquire(store relay.Store, holder string, ttl time.Duration) (lease relay.Lease) {
	s.Helper()
	s.succeeded("Acquire", testkit.Until(func() (err error) {
		lease, _, err = store.Acquire(s.Context(), holder, ttl)
		if _, held := errors.AsType[*relay.LeaseHeldError](err); err != nil && !held {
			return testkit.FinalError{Err: err}
		}
		return err
	}))
	return lease
}

func (s storeTest) renew(store relay.Store, lease relay.Lease, write relay.StoreWrite) relay.Notes {
	s.Helper()
	notes, err := store.Renew(s.Context(), lease, write)
	s.succeeded("Renew", err)
	return notes
}

func (s storeTest) load(store relay.Store) relay.RouteRecord {
	s.Helper()
	record, err := store.Load(s.Context())
	s.succeeded("Load", err)
	return record
}

func (s storeTest) expectStored(store relay.Store, want relay.Checkpoint) {
	s.Helper()
	if got := s.load(store).Checkpoint; !reflect.DeepEqual(got, want) {
		s.Fatalf("the stored checkpoint is %+v, want %+v", got, want)
	}
}

func (s storeTest) expectHeld(err error, holder string) relay.Notes {
	s.Helper()
	held, isHeld := errors.AsType[*relay.LeaseHeldError](err)
	if !isHeld || held.Holder != holder {
		s.Fatalf("got %v, want a *LeaseHeldError that names %s", err, holder)
	}
	return held.Notes
}

// expectHolder checks that a contender cannot take the holder's lease, and returns the notes that the contender is given.
func (s storeTest) expectHolder(store relay.Store, contender, holder string) relay.Notes {
	s.Helper()
	_, _, err := store.Acquire(s.Context(), contender, longLease)
	return s.expectHeld(err, holder)
}

func (s storeTest) expectFenced(store relay.Store, lease relay.Lease) {
	s.Helper()
	for _, write := range []relay.StoreWrite{{}, {Checkpoint: new(checkpoint(99))}} {
		if _, err := store.Renew(s.Context(), lease, write); !errors.Is(err, relay.ErrLeaseLost) {
			s.Fatalf("a write of an ended term gave %v, want ErrLeaseLost", err)
		}
	}
}
