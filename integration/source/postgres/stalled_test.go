package postgres_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const (
	// stallTimeout is the source's timeout in these tests.
	stallTimeout = 5 * time.Second
	// largeValue is more than the buffers between a server and a stalled client take.
	largeValue = `'"LARGE' || repeat('x', 7000000) || '"'`
)

var midLargeValue = testbed.Stall{Direction: testbed.Replies, Marker: "LARGE"}

// stallDuring runs work until the link stalls, and expects the server to free all that the work held.
// It then resumes the link, and returns once the work has.
func stallDuring(t *testing.T, database *testbed.Database, link *testbed.Link, stall testbed.Stall, work func(context.Context)) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	stalled, done := link.StallAt(stall), make(chan struct{})
	go func() {
		defer close(done)
		work(ctx)
	}()
	defer func() {
		link.Resume()
		cancel()
		<-done
	}()
	testbed.AwaitStall(t, stalled)
	database.AwaitNoLocks()
}

func readUntilError(reader relay.Reader) func(context.Context) {
	return func(ctx context.Context) {
		for _, err := reader.Next(ctx); err == nil; _, err = reader.Next(ctx) {
			continue
		}
	}
}

func TestPollerThatStallsOnLargeRowsHoldsNoLock(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"behind", "caught up"} {
		t.Run(state, func(t *testing.T) {
			t.Parallel()
			testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
				o := outboxIn(t, database)
				o.configure(postgres.PollConfig{URL: url, Timeout: stallTimeout})
				start := o.locate(relay.Earliest)
				r := o.open(start)
				if state == "caught up" {
					o.Exec(insert("small"))
					r.expect("small")
					start = r.at
				}
				o.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) SELECT 'flight', '1', n, (" + largeValue + ")::jsonb FROM generate_series(1, 2) n")
				stallDuring(t, database, link, midLargeValue, readUntilError(r))
				o.open(start).expect("1 2")
			})
		})
	}
}

func TestRemoverThatStallsHoldsNoLock(t *testing.T) {
	t.Parallel()
	for name, stall := range map[string]testbed.Stall{
		"sending the keys to read": {Marker: "1000001", Bytes: 4000},
		"reading a large row":      midLargeValue,
		"deleting":                 {Marker: "touched AS (DELETE", Before: "COMMIT"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
				const rows = 2000
				database.Exec(fmt.Sprintf(`
					CREATE TABLE outbox (id bigint PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text);
					INSERT INTO outbox SELECT 1000000 + n, 'flight', '1', 'booked', '{}' FROM generate_series(-500, %d) n`, rows))
				if stall == midLargeValue {
					database.Exec("UPDATE outbox SET payload = " + largeValue + " WHERE id > 1001998")
				}
				o := &outbox{Database: database, t: t, batchBytes: 4 << 20}
				o.configure(postgres.PollConfig{URL: url, Timeout: stallTimeout, Progress: "delete"})
				testkit.Must(o.source.Setup(t.Context(), nil))(t)
				r := o.openRoute()
				work := readUntilError(r)
				if name == "deleting" {
					marks := marksOf(r.next()...)
					work = func(context.Context) { r.Remove(marks) }
				}
				stallDuring(t, database, link, stall, work)
			})
		})
	}
}

func TestPrunerThatStallsHoldsNoLock(t *testing.T) {
	t.Parallel()
	testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
		o := outboxIn(t, database)
		o.configure(postgres.PollConfig{URL: url, Timeout: stallTimeout, Retention: time.Millisecond})
		_, prune := o.source.Pruner()
		stallDuring(t, database, link, testbed.Stall{Marker: "pruned AS (", Before: "COMMIT"}, func(ctx context.Context) { _, _, _ = prune(ctx) })
	})
}

func TestSnapshotThatStallsHoldsNoLock(t *testing.T) {
	t.Parallel()
	for name, stall := range map[string]testbed.Stall{"reading": midLargeValue, "asking": {Marker: "pg_relation_filenode(part.oid)", Before: "COMMIT"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
				database.Exec(`CREATE TABLE users (id text PRIMARY KEY, photo text);
					INSERT INTO users SELECT unnest(ARRAY['it''s $1 \', 'z']), ` + largeValue)
				if strings.HasSuffix(t.Name(), "/pooler") {
					// The WAL source refuses a pooler, so this runs the kind of read that a snapshot uses.
					db := pgdb.New(testkit.Must(pgdb.ParseURL(url))(t))
					defer db.Close()
					read := pgdb.Read{
						Prologue: func(batch *pgx.Batch) {
							batch.Queue("SELECT FROM users LIMIT 0")
							batch.Queue("SELECT pg_relation_filenode(part.oid) FROM pg_class part WHERE relname = 'users'")
						},
						Query: "SELECT id, photo FROM users ORDER BY id",
						Visit: func(pgx.Rows) error { return nil },
					}
					stallDuring(t, database, link, stall, func(ctx context.Context) { _ = db.Read(ctx, stallTimeout, read) })
					return
				}

				// With one row to a chunk, the first row's key becomes an argument of the second chunk's query.
				config := postgres.WALConfig{Capture: "changes", Tables: []string{"users"}, BatchSize: 1, Timeout: stallTimeout}
				w := newWAL(t, database)
				w.batchBytes = 20 << 20
				w.begin(config, relay.Earliest)
				start := w.at
				if events := w.expect("snapshot snapshot"); !strings.Contains(string(events[1].Payload), `"id":"z","photo":"\"LARGE`) {
					t.Fatalf("read %.100s, want the last row", events[1].Payload)
				}
				w.close()
				w.awaitFreeSlot()

				config.URL = url
				w.configure(config)
				w.at = start
				testkit.Check(t, w.tryOpen())
				stallDuring(t, database, link, stall, readUntilError(w.reader))
			})
		})
	}
}

func TestInitThatStallsHoldsNoLock(t *testing.T) {
	t.Parallel()
	for name, stall := range map[string]testbed.Stall{
		"migrating":          {Marker: "pg_advisory_xact_lock", Before: "COMMIT"},
		"creating a slot":    {Marker: "CREATE_REPLICATION_SLOT", Before: "COMMIT"},
		"recording the slot": {Marker: "pg_advisory_lock", Before: "pg_advisory_unlock"},
	} {
		t.Run(name, func(t *testing.T) {
			// Creating a slot waits for the transactions of every database, so this test has a server to itself.
			t.Parallel()
			database := testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres())(t))
			link := testbed.Own(testbed.StartLink("tcp", testbed.Loopback(database.Server.Port)))(t)
			w := newWAL(t, database)
			w.configure(postgres.WALConfig{URL: testbed.PostgresURL(link.Port, database.Name), Timeout: 3 * time.Second})
			stallDuring(t, database, link, stall, func(ctx context.Context) { _, _ = w.source.Setup(ctx, []string{w.route}) })
			w.begin(postgres.WALConfig{}, relay.Earliest)
		})
	}
}
