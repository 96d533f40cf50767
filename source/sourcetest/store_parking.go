package sourcetest

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/relay/relay"
)

// parked returns an event whose summary and body are not text.
func parked(ordinal uint64, size int) relay.ParkedEvent {
	return relay.ParkedEvent{
		Ordinal: ordinal,
		Summary: fmt.Appendf(nil, "\x00%d", ordinal),
		Body:    bytes.Repeat([]byte{0, 0xff, byte(ordinal)}, size),
	}
}

func parkedUpTo(ordinal uint64) *relay.Checkpoint {
	stored := checkpoint(1)
	stored.LastParked = ordinal
	return &stored
}

func (s storeTest) listParked(store relay.Store) (ordinals []uint64) {
	s.Helper()
	var after uint64
	for {
		page, err := store.ListParked(s.Context(), after)
		s.succeeded("ListParked", err)
		if len(page) == 0 {
			return ordinals
		}
		for _, listed := range page {
			if listed.Ordinal <= after || !bytes.Equal(listed.Summary, parked(listed.Ordinal, 0).Summary) {
				s.Fatalf("after ordinal %d, ListParked returned ordinal %d with the summary %q", after, listed.Ordinal, listed.Summary)
			}
			after = listed.Ordinal
			ordinals = append(ordinals, listed.Ordinal)
		}
	}
}

func (s storeTest) expectParked(store relay.Store, want ...relay.ParkedEvent) {
	s.Helper()
	const neverParked = 1000
	ordinals := s.listParked(store)
	if len(ordinals) != len(want) {
		s.Fatalf("ListParked returned the ordinals %v, want %d events", ordinals, len(want))
	}
	got, err := store.ReadParked(s.Context(), append(ordinals, neverParked))
	s.succeeded("ReadParked", err)
	if len(got)+len(want) > 0 && !reflect.DeepEqual(got, want) {
		s.Fatalf("ReadParked did not return the events %v as they were last stored", ordinals)
	}
}

func (s storeTest) parking() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", longLease)
	large := parked(2, 400_000)
	stub := parked(10, 1)
	stub.Ref = "42"
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 5), parked(2, 500_000)}})
	s.expectParked(operator)
	s.renew(leader, lease, relay.StoreWrite{
		Park:       []relay.ParkedEvent{parked(3, 1), parked(2, 1), large, stub},
		Unpark:     []uint64{3},
		Checkpoint: parkedUpTo(10),
	})
	s.expectParked(operator, parked(1, 5), large, stub)

	s.succeeded("SkipParked", operator.SkipParked(s.Context(), 2))
	s.renew(leader, lease, relay.StoreWrite{Unpark: []uint64{1, 2}})
	s.succeeded("Release", leader.Release(s.Context(), lease))
	s.succeeded("Reset", operator.Reset(s.Context(), checkpoint(2)))
	s.expectParked(operator, stub)

	_, err := operator.Drop(s.Context())
	s.succeeded("Drop", err)
	s.renew(leader, s.acquire(leader, "a", longLease), relay.StoreWrite{Checkpoint: parkedUpTo(10)})
	s.expectParked(operator)
}

func (s storeTest) amending() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", longLease)
	amended := func(ordinal uint64) relay.ParkedEvent {
		event := parked(ordinal, 9)
		event.Amends = true
		return event
	}
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 1), parked(2, 1)}, Checkpoint: parkedUpTo(2)})
	s.succeeded("SkipParked", operator.SkipParked(s.Context(), 1))
	s.renew(leader, lease, relay.StoreWrite{
		Park:       []relay.ParkedEvent{amended(1), amended(2), parked(3, 1), amended(3)},
		Checkpoint: parkedUpTo(3),
	})
	s.expectParked(operator, parked(2, 9), parked(3, 9))
}

func (s storeTest) fencedParking() {
	a, b := s.open(), s.open()
	old := s.acquire(a, "a", shortLease)
	current := s.acquire(b, "b", longLease)
	s.renew(b, current, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 1), parked(2, 1)}, Checkpoint: parkedUpTo(3)})
	_, err := a.Renew(s.Context(), old, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 9), parked(3, 9)}, Unpark: []uint64{2}})
	if !errors.Is(err, relay.ErrLeaseLost) {
		s.Fatalf("a write of an ended term gave %v, want ErrLeaseLost", err)
	}
	s.expectParked(b, parked(1, 1), parked(2, 1))
}

func (s storeTest) bulkSkipping() {
	leader, operator := s.open(), s.open()
	skipper, can := operator.(relay.BulkSkipper)
	if !can {
		return
	}
	events := []relay.ParkedEvent{parked(1, 1), parked(2, 200_000), parked(3, 1)}
	s.renew(leader, s.acquire(leader, "a", longLease), relay.StoreWrite{Park: events, Checkpoint: parkedUpTo(4)})
	removed, err := skipper.SkipManyParked(s.Context(), []uint64{4, 2, 1})
	s.succeeded("SkipManyParked", err)
	if slices.Sort(removed); !slices.Equal(removed, []uint64{1, 2}) {
		s.Fatalf("SkipManyParked returned %v, want the ordinals 1 and 2", removed)
	}
	s.expectParked(operator, parked(3, 1))
}
