package sourcetest

import (
	"reflect"
	"slices"
	"strings"

	"github.com/relay/relay"
)

func (s storeTest) reset() {
	leader, operator := s.open(), s.open()
	s.succeeded("Reset", operator.Reset(s.Context(), checkpoint(1)))
	lease := s.acquire(leader, "a", longLease)
	s.succeeded("Reset", operator.Reset(s.Context(), checkpoint(2)))
	s.expectFenced(leader, lease)
	s.expectHolder(operator, "b", "a")
	s.expectStored(leader, checkpoint(2))
}

func (s storeTest) generation() {
	store := s.open()
	s.succeeded("Reset", store.Reset(s.Context(), checkpoint(1)))
	lower := checkpoint(2)
	lower.Generation = 1
	s.succeeded("Reset", store.Reset(s.Context(), lower))
	s.expectStored(store, checkpoint(2))
}

func (s storeTest) pending() {
	store := s.open()
	want := checkpoint(1)
	want.LastParked = 7
	want.Pending = []byte("any bytes: \x00\xff")
	s.renew(store, s.acquire(store, "a", longLease), relay.StoreWrite{Checkpoint: &want})
	s.expectStored(s.open(), want)
	s.succeeded("Reset", store.Reset(s.Context(), checkpoint(1)))
	want.Pending = nil
	s.expectStored(store, want)
}

func (s storeTest) notes() {
	leader, operator := s.open(), s.open()
	s.succeeded("Note", operator.Note(s.Context(), "breaker", "paused"))
	lease, record, err := leader.Acquire(s.Context(), "a", longLease)
	s.succeeded("Acquire", err)
	if record.Notes["breaker"] != "paused" || record.Position != "" {
		s.Fatalf("the first Acquire returned %+v, want the note and no position", record)
	}
	before := s.load(operator)
	s.succeeded("Note", operator.Note(s.Context(), "retry", "it's now"))
	s.succeeded("Note", operator.Note(s.Context(), "kept:a-b.c", "soon removed"))
	s.succeeded("Note", operator.Note(s.Context(), "kept:a-b.c", ""))
	expectNotes := func(call string, got relay.Notes) {
		s.Helper()
		if want := (relay.Notes{"breaker": "paused", "retry": "it's now"}); !reflect.DeepEqual(got, want) {
			s.Fatalf("%s returned the notes %v, want %v", call, got, want)
		}
	}
	expectNotes("Renew", s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))}))
	expectNotes("a standby's Acquire", s.expectHolder(operator, "b", "a"))
	if after := s.load(operator); after.Holder != "a" || after.Renewal == before.Renewal {
		s.Fatalf("after a renewal, Load returned %+v, want the holder and a new Renewal", after)
	}

	s.succeeded("Release", leader.Release(s.Context(), lease))
	s.succeeded("Reset", operator.Reset(s.Context(), checkpoint(2)))
	after := s.load(operator)
	expectNotes("Load after a reset", after.Notes)
	if after.Holder != "" {
		s.Fatalf("%s holds the lease after its release", after.Holder)
	}
}

func (s storeTest) drop() {
	store := s.open()
	lease := s.acquire(store, "a", longLease)
	s.renew(store, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	_, err := store.Drop(s.Context())
	s.expectHeld(err, "a")
	s.succeeded("Release", store.Release(s.Context(), lease))
	for _, want := range []bool{true, false} {
		if dropped, err := store.Drop(s.Context()); err != nil || dropped != want {
			s.Fatalf("Drop returned %v, %v; want %v", dropped, err, want)
		}
	}
	s.expectStored(store, relay.Checkpoint{})
}

func (s storeTest) list() {
	store := s.open()
	expectListed := func(want ...relay.RouteEntry) {
		s.Helper()
		entries, err := store.List(s.Context())
		s.succeeded("List", err)
		entries = slices.DeleteFunc(entries, func(entry relay.RouteEntry) bool { return !strings.HasPrefix(entry.Key, s.route) })
		if !slices.Equal(entries, want) {
			s.Fatalf("List returned %+v, want %+v", entries, want)
		}
	}
	lease := s.acquire(store, "a", longLease)
	s.renew(store, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	s.succeeded("Note", store.Note(s.Context(), relay.IdentityNote, "who"))
	s.succeeded("Note", s.openRoute(s.route+"@saved").Note(s.Context(), relay.IdentityNote, "who"))
	expectListed(relay.RouteEntry{Key: s.route, Identity: "who", Generation: checkpoint(1).Generation, Holder: "a"})

	s.succeeded("Release", store.Release(s.Context(), lease))
	_, err := store.Drop(s.Context())
	s.succeeded("Drop", err)
	expectListed()
}

// separateRoutes uses keys that differ only in letter case, which a case-insensitive collation takes for one key.
func (s storeTest) separateRoutes() {
	one, other := s.open(), s.openRoute(strings.ToUpper(s.route))
	s.renew(one, s.acquire(one, "a", longLease), relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 1)}, Checkpoint: parkedUpTo(1)})
	s.expectStored(other, relay.Checkpoint{})
	s.renew(other, s.acquire(other, "b", longLease), relay.StoreWrite{Checkpoint: parkedUpTo(1)})
	s.expectParked(other)
	s.expectParked(one, parked(1, 1))
}

func (s storeTest) reconnecting() {
	store := s.open()
	lease := s.acquire(store, "a", longLease)
	store.Close()
	s.renew(store, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	s.expectStored(store, checkpoint(1))
}
