package admin

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
)

// leaseStore has a lease and a checkpoint, on a simulated clock.
type leaseStore struct {
	relay.Store
	onDrop func()

	mutex   sync.Mutex
	holder  string
	expires time.Time
}

func (s *leaseStore) grant(holder string, ttl time.Duration) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.holder, s.expires = holder, time.Now().Add(ttl)
}

func (s *leaseStore) Load(context.Context) (relay.RouteRecord, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	record := relay.RouteRecord{Notes: relay.Notes{}, Renewal: s.expires.String()}
	if record.Position = "1"; time.Now().Before(s.expires) {
		record.Holder = s.holder
	}
	return record, nil
}

func (s *leaseStore) Acquire(_ context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	s.grant(holder, ttl)
	return relay.Lease{Holder: holder, TTL: ttl}, relay.RouteRecord{}, nil
}

func (s *leaseStore) Extend(_ context.Context, lease relay.Lease) (relay.Notes, error) {
	s.grant(lease.Holder, lease.TTL)
	return nil, nil
}

func (s *leaseStore) Drop(context.Context) (bool, error) {
	s.onDrop()
	return true, nil
}

func (*leaseStore) Release(context.Context, relay.Lease) error                      { return nil }
func (*leaseStore) Note(context.Context, relay.NoteKey, string) error               { return nil }
func (*leaseStore) ListParked(context.Context, uint64) ([]relay.ParkedEvent, error) { return nil, nil }
func (*leaseStore) Close()                                                          {}

// plainSource has no optional features.
type plainSource struct{ relay.Source }

func (plainSource) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

func timelineOn(stores identity.Stores) Timeline {
	line := Timeline{Config: route.Config{Name: "p/old", Key: "p/old", Source: plainSource{}, LeaseTTL: 3 * time.Second}}
	line.Stores = stores
	return line
}

func TestRenameKeepsItsLeaseWhileItDropsState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := &leaseStore{}
		replaced := &leaseStore{onDrop: func() {
			time.Sleep(time.Minute)
			if record, _ := old.Load(t.Context()); record.Holder == "" {
				t.Error("the lease has expired, so an instance could start the route")
			}
		}}
		plan, err := timelineOn(func(key string) relay.Store {
			if key == "p/old" {
				return old
			}
			return replaced
		}).PlanRename(t.Context(), "p/new", "p/new")
		if err == nil {
			err = plan.Apply(t.Context())
		}
		if err != nil {
			t.Error(err)
		}
	})
}

func TestTeardownAndRenameLetAStandbyTakeOver(t *testing.T) {
	commands := map[string]func(context.Context, Timeline) error{
		"teardown": func(ctx context.Context, line Timeline) error {
			plan, err := line.PlanTeardown(ctx)
			if err != nil {
				return err
			}
			return plan.Refusal
		},
		"rename": func(ctx context.Context, line Timeline) error {
			_, err := line.PlanRename(ctx, "p/new", "")
			return err
		},
	}
	for name, command := range commands {
		for _, c := range []struct{ leaseLeft, takeover time.Duration }{
			{time.Second, 1200 * time.Millisecond},
			{time.Second, 2400 * time.Millisecond},
			{0, 200 * time.Millisecond},
		} {
			synctest.Test(t, func(t *testing.T) {
				store := &leaseStore{}
				store.grant("the killed leader", c.leaseLeft)
				defer time.AfterFunc(c.takeover, func() { store.grant("the standby", time.Minute) }).Stop()
				err := command(t.Context(), timelineOn(func(string) relay.Store { return store }))
				if err == nil || !strings.Contains(err.Error(), "the standby") {
					t.Errorf("%s with %+v: %v", name, c, err)
				}
			})
		}
	}
}
