package sourcetest

import (
	"errors"
	"reflect"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay"
)

func (s storeTest) handover() {
	a, b := s.open(), s.open()
	s.expectStored(a, relay.Checkpoint{})
	lease := s.acquire(a, "a", longLease)
	s.renew(a, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	s.renew(a, lease, relay.StoreWrite{})
	s.expectHolder(b, "b", "a")

	s.succeeded("Release", a.Release(s.Context(), lease))
	s.expectFenced(a, lease)
	_, record, err := b.Acquire(s.Context(), "b", longLease)
	s.succeeded("Acquire after a release", err)
	if !reflect.DeepEqual(record.Checkpoint, checkpoint(1)) {
		s.Fatalf("Acquire returned %+v, want %+v", record.Checkpoint, checkpoint(1))
	}
}

func (s storeTest) fencing() {
	a, b := s.open(), s.open()
	old := s.acquire(a, "a", shortLease)
	current := s.acquire(b, "b", longLease)
	s.renew(b, current, relay.StoreWrite{Checkpoint: new(checkpoint(2))})
	s.expectFenced(a, old)
	s.succeeded("Release of an ended term", a.Release(s.Context(), old))
	s.expectHolder(a, "a", "b")

	// Even the same holder's earlier term is over.
	next := s.acquire(b, "b", longLease)
	s.expectFenced(b, current)
	s.expectStored(a, checkpoint(2))
	if next.Epoch != current.Epoch+1 {
		s.Fatalf("the term after epoch %d has epoch %d, want one more", current.Epoch, next.Epoch)
	}
}

func (s storeTest) race() {
	results := make([]error, 8)
	var racing sync.WaitGroup
	for holder := range results {
		store := s.open()
		racing.Go(func() { _, _, results[holder] = store.Acquire(s.Context(), strconv.Itoa(holder), longLease) })
	}
	racing.Wait()
	winners := 0
	for _, err := range results {
		if _, held := errors.AsType[*relay.LeaseHeldError](err); !held {
			s.succeeded("Acquire", err)
			winners++
		}
	}
	if winners != 1 {
		s.Fatalf("%d calls succeeded", winners)
	}
}

func (s storeTest) extending() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", longLease)
	s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	before := s.load(operator)
	s.succeeded("Note", operator.Note(s.Context(), "breaker", "paused"))
	notes, err := leader.Extend(s.Context(), lease)
	s.succeeded("Extend", err)
	if notes["breaker"] != "paused" {
		s.Fatalf("Extend returned the notes %v", notes)
	}
	if s.load(operator).Renewal == before.Renewal {
		s.Fatalf("RouteRecord.Renewal is still %q after Extend", before.Renewal)
	}
	s.expectStored(operator, checkpoint(1))
	s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(2))})
	s.succeeded("Release", leader.Release(s.Context(), lease))
	if _, err := leader.Extend(s.Context(), lease); !errors.Is(err, relay.ErrLeaseLost) {
		s.Fatalf("extending an ended term gave %v, want ErrLeaseLost", err)
	}
}

func (s storeTest) assign() {
	a, b := s.open(), s.open()
	earlier := s.acquire(a, "a", time.Millisecond)
	latest := s.acquire(a, "a", time.Millisecond)
	s.succeeded("Assign", a.Assign(s.Context(), latest, "a", longLease))
	s.succeeded("Assign of an ended term", b.Assign(s.Context(), earlier, "b", longLease))
	s.expectHolder(s.open(), "other", "a")
	s.succeeded("Assign", b.Assign(s.Context(), latest, "b", longLease))
	s.succeeded("Release of an ended term", a.Release(s.Context(), latest))
	s.expectHolder(s.open(), "other", "b")

	latest = s.acquire(b, "b", longLease)
	s.succeeded("Assign", b.Assign(s.Context(), latest, "b", longLease))
	s.succeeded("Release", b.Release(s.Context(), latest))
	if holder := s.load(a).Holder; holder != "" {
		s.Fatalf("%s holds the lease after its release", holder)
	}
}
