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

// sourceWithStores has the given stores, and no optional feature.
type sourceWithStores struct {
	relay.Source
	stores identity.Stores
}

func (s sourceWithStores) Store(key string) relay.Store { return s.stores(key) }
func (sourceWithStores) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

func routeOn(stores identity.Stores) *storedRoute {
	return &storedRoute{config: route.Config{Name: "p/old", Key: "p/old", Source: sourceWithStores{stores: stores}, LeaseTTL: 3 * time.Second}}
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
		plan, err := routeOn(func(key string) relay.Store {
			if key == "p/old" {
				return old
			}
			return replaced
		}).planRename(t.Context(), "p/new", "p/new")
		if err == nil {
			err = plan.Apply(t.Context())
		}
		if err != nil {
			t.Error(err)
		}
	})
}

func TestTeardownAndRenameLetAStandbyTakeOver(t *testing.T) {
	commands := map[string]func(context.Context, *storedRoute) error{
		"teardown": func(ctx context.Context, r *storedRoute) error {
			plan, err := r.planTeardown(ctx)
			if err != nil {
				return err
			}
			return plan.refusal
		},
		"rename": func(ctx context.Context, r *storedRoute) error {
			_, err := r.planRename(ctx, "p/new", "")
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
				err := command(t.Context(), routeOn(func(string) relay.Store { return store }))
				if err == nil || !strings.Contains(err.Error(), "the standby") {
					t.Errorf("%s with %+v: %v", name, c, err)
				}
			})
		}
	}
}
