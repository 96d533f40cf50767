package statetest

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

func (s suite) assign() {
	a, b := s.open(), s.open()
	expectHolder := func(want string) {
		s.Helper()
		_, _, err := s.open().Acquire(s.Context(), "other", forever)
		if held, isHeld := errors.AsType[*relay.LeaseHeldError](err); !isHeld || held.Holder != want {
			s.Fatalf("acquiring: %v; want the lease to be held by %s", err, want)
		}
	}
	earlier := s.acquire(a, "a", time.Millisecond)
	latest := s.acquire(a, "a", time.Millisecond)
	testkit.Check(s, a.Assign(s.Context(), latest, "a", forever))
	testkit.Check(s, b.Assign(s.Context(), earlier, "b", forever))
	expectHolder("a")
	testkit.Check(s, b.Assign(s.Context(), latest, "b", forever))
	testkit.Check(s, a.Release(s.Context(), latest))
	expectHolder("b")

	latest = s.acquire(b, "b", forever)
	testkit.Check(s, b.Assign(s.Context(), latest, "b", forever))
	testkit.Check(s, b.Release(s.Context(), latest))
	if record := testkit.Must(a.Load(s.Context()))(s); record.Holder != "" {
		s.Fatalf("after a release: %+v", record)
	}
}

func (s suite) list() {
	store := s.open()
	own := func() []relay.RouteEntry {
		return slices.DeleteFunc(testkit.Must(store.List(s.Context()))(s), func(entry relay.RouteEntry) bool { return !strings.Contains(entry.Key, "/ListShows") })
	}
	lease := s.acquire(store, "a", forever)
	s.renew(store, lease, relay.StoreWrite{Checkpoint: new(checkpoint(1))})
	testkit.Check(s, store.Note(s.Context(), state.Identity, "who"))
	if got := own(); len(got) != 1 || got[0].Identity != "who" || got[0].Holder != "a" || got[0].Generation != checkpoint(1).Generation {
		s.Fatalf("listed: %+v", got)
	}
	testkit.Check(s, store.Release(s.Context(), lease))
	testkit.Must(store.Drop(s.Context()))(s)
	if got := own(); len(got) != 0 {
		s.Fatalf("listed after a drop: %+v", got)
	}
}
