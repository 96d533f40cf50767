package pgstore_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

func openStore(t *testing.T, url string) relay.Store {
	store := storesAt(t, url)("route")
	t.Cleanup(store.Close)
	return store
}

// parking is a write that parks one event, whose body repeats a text.
func parking(text string, size int) relay.StoreWrite {
	checkpoint := &relay.Checkpoint{LastParked: 1}
	checkpoint.Position = "{}"
	return relay.StoreWrite{Checkpoint: checkpoint, Park: []relay.ParkedEvent{{Ordinal: 1, Summary: []byte("s"), Body: bytes.Repeat([]byte(text), size/len(text))}}}
}

func expectBody(t *testing.T, store relay.Store, want relay.StoreWrite) {
	t.Helper()
	if got := testkit.Must(store.ReadParked(t.Context(), []uint64{1}))(t); len(got) != 1 || !bytes.Equal(got[0].Body, want.Park[0].Body) {
		t.Errorf("%d events are parked, want one that begins %.20q", len(got), want.Park[0].Body)
	}
}

// stall runs work until the link stalls. The function that it returns resumes the link, and gives the work's error.
func stall(t *testing.T, link *testbed.Link, at testbed.Stall, work func(context.Context) error) (resume func() error) {
	t.Helper()
	stalled, done := link.StallAt(at), make(chan error, 1)
	go func() { done <- work(t.Context()) }()
	testbed.AwaitStall(t, stalled)
	return func() error {
		link.Resume()
		return <-done
	}
}

func TestLeaderThatStallsBlocksNobody(t *testing.T) {
	t.Parallel()
	large := parking("leader's", 7<<20)
	settled := relay.StoreWrite{Checkpoint: &relay.Checkpoint{}}
	settled.Checkpoint.Position = "{}"
	for n := range uint64(100_000) {
		settled.Checkpoint.Settled = append(settled.Checkpoint.Settled, relay.Mark{Minor: n << 40})
	}
	for name, c := range map[string]struct {
		at testbed.Stall
		// before is stored first. The leader then stalls in write, or else in read.
		before, write relay.StoreWrite
		read          func(context.Context, relay.Store) error
	}{
		"sending a body":        {at: testbed.Stall{Marker: "BEGIN", Bytes: 1 << 20}, write: large},
		"storing a body":        {at: testbed.Stall{Marker: "INSERT INTO relay.parked", Before: "COMMIT"}, write: large},
		"sending a settled set": {at: testbed.Stall{Marker: "UPDATE relay.routes", Bytes: 500_000}, write: settled},
		"renewing":              {at: testbed.MidStateWrite},
		"reading a body": {at: testbed.Stall{Direction: testbed.Replies, Bytes: 10_000}, before: large, read: func(ctx context.Context, store relay.Store) error {
			_, err := store.ReadParked(ctx, []uint64{1})
			return err
		}},
		"acquiring": {at: testbed.Stall{Direction: testbed.Replies, Bytes: 10_000}, before: settled, read: func(ctx context.Context, store relay.Store) error {
			_, _, err := store.Acquire(ctx, "leader", time.Millisecond)
			return err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
				database.Exec(pgdb.SchemaSQL())
				leader, standby := openStore(t, url), openStore(t, database.URL)
				lease, _, err := leader.Acquire(t.Context(), "leader", time.Millisecond)
				testkit.Check(t, err)
				testkit.Must(leader.Renew(t.Context(), lease, c.before))(t)
				resume := stall(t, link, c.at, func(ctx context.Context) error {
					if c.read != nil {
						return c.read(ctx, leader)
					}
					_, err := leader.Renew(ctx, lease, c.write)
					return err
				})
				defer link.Resume()
				testkit.Check(t, standby.Note(t.Context(), state.Breaker, state.Paused))
				next, _, err := standby.Acquire(t.Context(), "standby", time.Hour)
				testkit.Check(t, err)
				successors := parking("successor's", 100)
				testkit.Must(standby.Renew(t.Context(), next, successors))(t)
				database.AwaitNoLocks()

				if err := resume(); err == nil && c.read == nil {
					t.Error("the deposed leader's write was taken")
				}
				expectBody(t, standby, successors)
			})
		})
	}
}

// The write has seen that its term is live, and then waits for a row while the term ends.
func TestBodyThatIsBeingStoredAtATakeoverIsRolledBack(t *testing.T) {
	t.Parallel()
	database := migrated(t)
	leader, standby, blocker := openStore(t, database.URL), openStore(t, database.URL), database.Session()
	lease, _, err := leader.Acquire(t.Context(), "leader", time.Millisecond)
	testkit.Check(t, err)
	blocker.Exec("BEGIN; INSERT INTO relay.parked VALUES ('route', 1, NULL, 's', 'successor''s')")
	done := make(chan error, 1)
	go func() {
		_, err := leader.Renew(t.Context(), lease, parking("leader's", 100))
		done <- err
	}()
	testkit.Eventually(t, "the write waits", func() bool {
		return database.Number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'") == 1
	})
	_, _, err = standby.Acquire(t.Context(), "standby", time.Hour)
	testkit.Check(t, err)
	blocker.Exec("COMMIT")
	if err := <-done; !errors.Is(err, relay.ErrLeaseLost) {
		t.Errorf("the deposed leader's write gave %v", err)
	}
	expectBody(t, standby, parking("successor's", len("successor's")))
}

func TestBodyThatArrivesLateDoesNotUndoASkip(t *testing.T) {
	t.Parallel()
	database := migrated(t)
	link := testbed.Own(testbed.StartLink("tcp", testbed.Loopback(database.Server.Port)))(t)
	// The two stores are one leader's first connection and its next. The second numbers its writes higher.
	first, second := openStore(t, testbed.PostgresURL(link.Port, database.Name)), openStore(t, database.URL)
	lease, _, err := first.Acquire(t.Context(), "leader", time.Hour)
	testkit.Check(t, err)
	write := parking("body", 100)
	resume := stall(t, link, testbed.Stall{Marker: "INSERT INTO relay.parked", Before: "COMMIT"}, func(ctx context.Context) error {
		_, err := first.Renew(ctx, lease, write)
		return err
	})
	testkit.Must(second.Renew(t.Context(), lease, relay.StoreWrite{}))(t)
	testkit.Must(second.Renew(t.Context(), lease, write))(t)
	testkit.Check(t, second.SkipParked(t.Context(), 1))
	if err := resume(); err == nil || database.Number("SELECT count(*) FROM relay.parked") > 0 {
		t.Errorf("the late write gave %v, or parked the event again", err)
	}
}
