package sourcetest

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/relay/relay"
)

// MemoryStores keeps the state of any number of routes in memory, so the state ends with the process.
// The zero value is empty and ready for use. Any goroutine may use it.
type MemoryStores struct {
	mutex  sync.Mutex
	routes map[string]*routeState
	// epochs has each route's latest epoch. It outlasts Drop, so that a route that is created again reuses no epoch.
	epochs map[string]int64
}

// Store returns a route's store. All stores of one route share their state.
func (m *MemoryStores) Store(route string) relay.Store { return &memoryStore{all: m, route: route} }

type routeState struct {
	checkpoint relay.Checkpoint
	notes      relay.Notes
	parked     map[uint64]relay.ParkedEvent

	epoch    int64
	holder   string
	expires  time.Time
	renewals int
}

func (r *routeState) liveHolder() string {
	if time.Now().Before(r.expires) {
		return r.holder
	}
	return ""
}

func (r *routeState) inTerm(lease relay.Lease) bool {
	return r.holder != "" && r.holder == lease.Holder && r.epoch == lease.Epoch
}

func (r *routeState) grant(holder string, ttl time.Duration) {
	r.holder = holder
	r.expires = time.Now().Add(ttl)
	r.renewals++
}

func (r *routeState) record() relay.RouteRecord {
	return relay.RouteRecord{
		Checkpoint: cloneCheckpoint(r.checkpoint),
		Notes:      maps.Clone(r.notes),
		Holder:     r.liveHolder(),
		Renewal:    strconv.Itoa(r.renewals),
	}
}

func cloneCheckpoint(checkpoint relay.Checkpoint) relay.Checkpoint {
	checkpoint.Settled = slices.Clone(checkpoint.Settled)
	checkpoint.Pending = slices.Clone(checkpoint.Pending)
	return checkpoint
}

func cloneParked(parked relay.ParkedEvent) relay.ParkedEvent {
	return relay.ParkedEvent{Ordinal: parked.Ordinal, Ref: parked.Ref, Summary: slices.Clone(parked.Summary), Body: slices.Clone(parked.Body)}
}

type memoryStore struct {
	all   *MemoryStores
	route string
}

var _ relay.Store = (*memoryStore)(nil)

// lock locks all routes and returns this route's state. That is an empty state, which is not kept, if the route has none.
func (s *memoryStore) lock() *routeState {
	s.all.mutex.Lock()
	if route := s.all.routes[s.route]; route != nil {
		return route
	}
	return &routeState{notes: relay.Notes{}, parked: map[uint64]relay.ParkedEvent{}}
}

// lockOrCreate is lock for a call that creates the route.
func (s *memoryStore) lockOrCreate() *routeState {
	route := s.lock()
	if s.all.routes == nil {
		s.all.routes = map[string]*routeState{}
		s.all.epochs = map[string]int64{}
	}
	s.all.routes[s.route] = route
	return route
}

func (s *memoryStore) unlock() { s.all.mutex.Unlock() }

func (s *memoryStore) nextEpoch() int64 {
	s.all.epochs[s.route]++
	return s.all.epochs[s.route]
}

func (s *memoryStore) Acquire(_ context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	route := s.lockOrCreate()
	defer s.unlock()
	if live := route.liveHolder(); live != "" && live != holder {
		return relay.Lease{}, relay.RouteRecord{}, &relay.LeaseHeldError{Holder: live, Notes: maps.Clone(route.notes)}
	}
	route.epoch = s.nextEpoch()
	route.grant(holder, ttl)
	return relay.Lease{Holder: holder, Epoch: route.epoch, TTL: ttl}, route.record(), nil
}

func (s *memoryStore) Renew(_ context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	route := s.lock()
	defer s.unlock()
	if !route.inTerm(lease) {
		return nil, relay.ErrLeaseLost
	}
	for _, parked := range write.Parking() {
		if _, exists := route.parked[parked.Ordinal]; exists || !parked.Amends {
			route.parked[parked.Ordinal] = cloneParked(parked)
		}
	}
	for _, ordinal := range write.Unpark {
		delete(route.parked, ordinal)
	}
	if write.Checkpoint != nil {
		route.checkpoint = cloneCheckpoint(*write.Checkpoint)
	}
	route.grant(lease.Holder, lease.TTL)
	return maps.Clone(route.notes), nil
}

func (s *memoryStore) Extend(ctx context.Context, lease relay.Lease) (relay.Notes, error) {
	return s.Renew(ctx, lease, relay.StoreWrite{})
}

func (s *memoryStore) Release(ctx context.Context, lease relay.Lease) error {
	return s.Assign(ctx, lease, "", 0)
}

func (s *memoryStore) Assign(_ context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	route := s.lock()
	defer s.unlock()
	if route.inTerm(term) {
		route.grant(holder, ttl)
	}
	return nil
}

func (s *memoryStore) List(context.Context, ...string) ([]relay.RouteEntry, error) {
	s.lock()
	defer s.unlock()
	var entries []relay.RouteEntry
	for _, key := range slices.Sorted(maps.Keys(s.all.routes)) {
		if strings.Contains(key, "@") {
			continue
		}
		route := s.all.routes[key]
		entries = append(entries, relay.RouteEntry{
			Key: key, Identity: route.notes[relay.IdentityNote], Generation: route.checkpoint.Generation, Holder: route.liveHolder(),
		})
	}
	return entries, nil
}

func (s *memoryStore) Load(context.Context) (relay.RouteRecord, error) {
	route := s.lock()
	defer s.unlock()
	if s.all.routes[s.route] == nil {
		return relay.RouteRecord{}, nil
	}
	return route.record(), nil
}

func (s *memoryStore) Note(_ context.Context, key relay.NoteKey, value string) error {
	route := s.lockOrCreate()
	defer s.unlock()
	if value == "" {
		delete(route.notes, key)
	} else {
		route.notes[key] = value
	}
	return nil
}

func (s *memoryStore) ListParked(_ context.Context, after uint64) ([]relay.ParkedEvent, error) {
	route := s.lock()
	defer s.unlock()
	var listed []relay.ParkedEvent
	for _, ordinal := range slices.Sorted(maps.Keys(route.parked)) {
		if ordinal > after && ordinal <= route.checkpoint.LastParked {
			parked := route.parked[ordinal]
			parked.Body = nil
			listed = append(listed, cloneParked(parked))
		}
	}
	return listed, nil
}

func (s *memoryStore) ReadParked(_ context.Context, ordinals []uint64) ([]relay.ParkedEvent, error) {
	route := s.lock()
	defer s.unlock()
	var found []relay.ParkedEvent
	for _, ordinal := range slices.Sorted(slices.Values(ordinals)) {
		if parked, exists := route.parked[ordinal]; exists {
			found = append(found, cloneParked(parked))
		}
	}
	return found, nil
}

func (s *memoryStore) SkipParked(_ context.Context, ordinal uint64) error {
	route := s.lock()
	defer s.unlock()
	delete(route.parked, ordinal)
	return nil
}

func (s *memoryStore) Reset(_ context.Context, checkpoint relay.Checkpoint) error {
	route := s.lockOrCreate()
	defer s.unlock()
	checkpoint.Generation = max(checkpoint.Generation, route.checkpoint.Generation)
	checkpoint.LastParked = route.checkpoint.LastParked
	checkpoint.Pending = nil
	route.checkpoint = cloneCheckpoint(checkpoint)
	route.epoch = s.nextEpoch()
	return nil
}

func (s *memoryStore) Drop(context.Context) (bool, error) {
	route := s.lock()
	defer s.unlock()
	if live := route.liveHolder(); live != "" {
		return false, &relay.LeaseHeldError{Holder: live}
	}
	existed := s.all.routes[s.route] != nil
	delete(s.all.routes, s.route)
	return existed, nil
}

func (*memoryStore) Close() {}
