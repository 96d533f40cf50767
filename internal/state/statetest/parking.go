package statetest

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

func (s suite) notes() {
	leader, operator := s.open(), s.open()
	testkit.Check(s, operator.Note(s.Context(), state.Breaker, state.Paused))
	lease, record, err := leader.Acquire(s.Context(), "a", forever)
	if err != nil || record.Notes[state.Breaker] != state.Paused || record.Position != "" {
		s.Fatalf("before the first run: %+v, %v", record, err)
	}
	before := testkit.Must(operator.Load(s.Context()))(s)
	testkit.Check(s, operator.Note(s.Context(), state.Retry, "it's now"))
	for _, value := range []string{"soon removed", ""} {
		testkit.Check(s, operator.Note(s.Context(), "kept:a-b.c", value))
	}
	want := relay.Notes{state.Breaker: state.Paused, state.Retry: "it's now"}
	if got := s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))}); !reflect.DeepEqual(got, want) {
		s.Errorf("the leader was told %v", got)
	}
	_, _, err = operator.Acquire(s.Context(), "b", forever)
	if held, ok := errors.AsType[*relay.LeaseHeldError](err); !ok || !reflect.DeepEqual(held.Notes, want) {
		s.Errorf("the standby was told %#v", err)
	}
	if after := testkit.Must(operator.Load(s.Context()))(s); after.Holder != "a" || after.Renewal == before.Renewal {
		s.Errorf("after a renewal: %+v", after)
	}
	testkit.Check(s, leader.Release(s.Context(), lease))
	testkit.Check(s, operator.Reset(s.Context(), checkpoint(2)))
	if after := testkit.Must(operator.Load(s.Context()))(s); after.Holder != "" || !reflect.DeepEqual(after.Notes, want) {
		s.Errorf("after a reset: %+v", after)
	}
}

func (s suite) pending() {
	store, want := s.open(), checkpoint(1)
	want.LastParked, want.Pending = 7, state.EncodePending("token", checkpoint(2), []uint64{3})
	s.renew(store, s.acquire(store, "a", forever), relay.StoreWrite{Checkpoint: &want})
	s.expectStored(s.open(), want)
	testkit.Check(s, store.Reset(s.Context(), checkpoint(1)))
	want.Pending = nil
	s.expectStored(store, want)
}

func parked(ordinal uint64, size int) relay.ParkedEvent {
	return relay.ParkedEvent{Ordinal: ordinal, Summary: fmt.Appendf(nil, "\x00%d", ordinal), Body: bytes.Repeat([]byte{0, 0xff, byte(ordinal)}, size)}
}

func parkedUpTo(ordinal uint64) *relay.Checkpoint {
	stored := checkpoint(1)
	stored.LastParked = ordinal
	return &stored
}

func (s suite) expectParked(store relay.Store, want ...relay.ParkedEvent) {
	s.Helper()
	var ordinals []uint64
	for after := uint64(0); ; {
		page := testkit.Must(store.ListParked(s.Context(), after))(s)
		if len(page) == 0 {
			break
		}
		for _, listed := range page {
			if after, ordinals = listed.Ordinal, append(ordinals, listed.Ordinal); !bytes.Equal(listed.Summary, parked(after, 0).Summary) {
				s.Fatalf("listed %+v", listed)
			}
		}
	}
	got := testkit.Must(store.ReadParked(s.Context(), append(ordinals, 1000)))(s)
	if len(ordinals) != len(want) || len(want) > 0 && !reflect.DeepEqual(got, want) {
		s.Fatalf("parked are %v, want %d events, each whole", ordinals, len(want))
	}
}

func (s suite) parking() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", forever)
	large, stub := parked(2, 400_000), parked(10, 1)
	stub.Ref = "42"
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 5), parked(2, 500_000)}})
	s.expectParked(operator)
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{parked(3, 1), parked(2, 1), large, stub}, Unpark: []uint64{3}, Checkpoint: parkedUpTo(10)})
	s.expectParked(operator, parked(1, 5), large, stub)

	testkit.Check(s, operator.SkipParked(s.Context(), 2))
	s.renew(leader, lease, relay.StoreWrite{Unpark: []uint64{1, 2}})
	testkit.Check(s, leader.Release(s.Context(), lease))
	testkit.Check(s, operator.Reset(s.Context(), checkpoint(2)))
	s.expectParked(operator, stub)

	testkit.Must(operator.Drop(s.Context()))(s)
	s.renew(leader, s.acquire(leader, "a", forever), relay.StoreWrite{Checkpoint: parkedUpTo(10)})
	s.expectParked(operator)
}

func (s suite) amending() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", forever)
	amended := func(ordinal uint64) relay.ParkedEvent {
		event := parked(ordinal, 9)
		event.Amends = true
		return event
	}
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 1), parked(2, 1)}, Checkpoint: parkedUpTo(2)})
	testkit.Check(s, operator.SkipParked(s.Context(), 1))
	s.renew(leader, lease, relay.StoreWrite{Park: []relay.ParkedEvent{amended(1), amended(2), parked(3, 1), amended(3)}, Checkpoint: parkedUpTo(3)})
	s.expectParked(operator, parked(2, 9), parked(3, 9))
}

func (s suite) fencedParking() {
	a, b := s.open(), s.open()
	old := s.acquire(a, "a", 20*time.Millisecond)
	s.renew(b, s.acquire(b, "b", forever), relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 1), parked(2, 1)}, Checkpoint: parkedUpTo(3)})
	if _, err := a.Renew(s.Context(), old, relay.StoreWrite{Park: []relay.ParkedEvent{parked(1, 9), parked(3, 9)}, Unpark: []uint64{2}}); !errors.Is(err, relay.ErrLeaseLost) {
		s.Fatal(err)
	}
	s.expectParked(b, parked(1, 1), parked(2, 1))
}

func (s suite) extending() {
	leader, operator := s.open(), s.open()
	lease := s.acquire(leader, "a", forever)
	s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	before := testkit.Must(operator.Load(s.Context()))(s)
	testkit.Check(s, operator.Note(s.Context(), state.Breaker, state.Paused))
	if notes, err := leader.Extend(s.Context(), lease); err != nil || notes[state.Breaker] != state.Paused {
		s.Fatalf("the leader was told %v, %v", notes, err)
	}
	if after := testkit.Must(operator.Load(s.Context()))(s); after.Renewal == before.Renewal {
		s.Error("the term was not extended")
	}
	s.expectStored(operator, checkpoint(1))
	s.renew(leader, lease, relay.StoreWrite{Checkpoint: new(checkpoint(2))})
	testkit.Check(s, leader.Release(s.Context(), lease))
	if _, err := leader.Extend(s.Context(), lease); !errors.Is(err, relay.ErrLeaseLost) {
		s.Errorf("extending an ended term gave %v", err)
	}
}
