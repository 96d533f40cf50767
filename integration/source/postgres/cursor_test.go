package postgres_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
	"github.com/relay/relay/source/postgres"
)

func TestLateCommitIsNotPassedOver(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{Timeout: time.Second})
	slow := o.Session()
	slow.Exec("BEGIN;" + insert("slow"))
	r := o.open(o.locate(relay.Earliest))
	o.Exec(insert("quick"))
	r.expect("quick")

	// Open for longer than any timeout, and across a restart.
	slow.Exec("SELECT pg_sleep(1.1)")
	o.Exec(insert("quicker"))
	r = o.open(r.at)
	r.expect("quicker")
	slow.Exec("COMMIT")
	r.expect("slow")
	r.expect("")
}

func TestRollbacksCostNoWaitAndSendNothing(t *testing.T) {
	o := newOutbox(t)
	r := o.open(o.locate(relay.Latest))
	o.Exec("BEGIN;" + insert("undone") + "ROLLBACK")
	o.Exec("BEGIN; SAVEPOINT a;" + insert("undone") + "ROLLBACK TO a; SAVEPOINT b;" + insert("kept") + "RELEASE b; COMMIT")
	if got := names(r.next()); got != "kept" {
		t.Fatalf("the first poll read [%s]", got)
	}
}

func TestOrderIsNotTransactionIDOrder(t *testing.T) {
	o := newOutbox(t)
	r := o.open(o.locate(relay.Latest))
	early := o.Session()
	early.Exec("BEGIN; SELECT pg_current_xact_id()")
	o.Exec(insert("v1"))
	early.Exec(insert("v2") + "COMMIT")
	if events := r.expect("v1 v2"); events[0].Sequence >= events[1].Sequence || events[0].Sequence != "00000001-1-000000000000000100000000" {
		t.Errorf("sequences %s, %s", events[0].Sequence, events[1].Sequence)
	}
}

func TestLatestSkipsOnlyWhatHasCommitted(t *testing.T) {
	o := newOutbox(t)
	open := o.Session()
	open.Exec("BEGIN;" + insert("late"))
	o.Exec(insert("old"))
	r := o.open(o.locate(relay.Latest))
	open.Exec("COMMIT")
	r.expect("late")
}

func TestReaderEndsAtUntil(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{BatchSize: 2})
	from := o.locate(relay.Latest)
	o.Session().Exec("BEGIN;" + insert("never"))
	o.Exec(insert("a", "b", "c"))
	r := testkit.Must(o.tryOpen(from, o.locate(relay.Latest)))(t)
	if got := names(append(r.next(), r.next()...)); got != "a b c" {
		t.Fatal(got)
	}
	if _, err := r.Next(t.Context()); !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
}

// Each session writes its own aggregate, and the reader restarts at any page's end.
func TestRandomTransactionsAndRestarts(t *testing.T) {
	for seed := range uint64(4) {
		o, random := newOutbox(t), rand.New(rand.NewPCG(seed, 0))
		o.configure(postgres.PollConfig{BatchSize: 1 + random.IntN(6)})
		var sessions []testbed.Session
		for range 4 {
			sessions = append(sessions, o.Session())
			sessions[len(sessions)-1].Exec("BEGIN")
		}
		r := o.open(o.locate(relay.Earliest))
		var read []*relay.Event
		for range 400 {
			n := random.IntN(len(sessions))
			switch choice := random.IntN(20); {
			case choice < 9:
				sessions[n].Exec(strings.Replace(insert("e", "e"), "'1'", strconv.Itoa(n), 1))
			case choice < 10:
				sessions[n].Exec(fmt.Sprintf("SELECT setval('outbox_seq_seq', nextval('outbox_seq_seq') + %d)", random.IntN(2000)))
			case choice < 13:
				sessions[n].Exec("COMMIT; BEGIN")
			case choice < 14:
				sessions[n].Exec("ROLLBACK; BEGIN")
			case choice < 19:
				read = append(read, r.next()...)
			default:
				r.Close()
				r = o.open(r.at)
			}
		}
		var committed []history.Event
		for version, row := range testbed.Column[[]string](o.Database, "SELECT ARRAY[id::text, aggregate_id] FROM outbox ORDER BY seq") {
			committed = append(committed, history.Event{ID: row[0], Aggregate: row[1], Version: int64(version)})
		}
		var delivered []history.Delivery
		for _, event := range append(read, r.catchUp()...) {
			delivered = append(delivered, history.Delivery{ID: event.ID, Aggregate: event.AggregateID, Sequence: event.Sequence})
		}
		if report := history.Check(committed, delivered); report.Err() != nil || report.Repeated > 0 {
			t.Errorf("seed %d: %s", seed, report)
		}
	}
}

func TestPollCostsWhatIsNew(t *testing.T) {
	const stored = 100_000
	for name, statistics := range map[string]string{
		"never analysed":          "SELECT",
		"analysed":                "ANALYZE outbox",
		"costs that favour scans": "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET random_page_cost = 100000', current_database()); END $$",
	} {
		t.Run(name, func(t *testing.T) {
			o := newOutbox(t)
			late := o.Session()
			late.Exec("BEGIN;" + insert("late"))
			o.Exec(insertMany(stored))
			o.Exec(statistics)
			from := o.locate(relay.Latest)
			touched := o.rowsTouchedBy(func() {
				r := o.open(from)
				defer r.Close()
				// More polls than Postgres makes before it settles on a generic plan.
				for range 20 {
					o.Exec(insert("new"))
					r.expect("new")
				}
				// One window whose two rows have the whole table between them.
				late.Exec("COMMIT")
				o.Exec(insert("new"))
				r.expect("late new")
			})
			if touched < 22 || touched > stored/50 {
				t.Errorf("reading 22 events touched %d rows", touched)
			}
		})
	}
}

func TestOpenTransactionIsNotRescanned(t *testing.T) {
	const uncommitted = 50_000
	o := newOutbox(t)
	from := o.locate(relay.Latest)
	o.Session().Exec("BEGIN;" + insertMany(uncommitted))
	touched := o.rowsTouchedBy(func() {
		r := o.open(from)
		defer r.Close()
		// First while its id is the newest, then with commits passing it.
		for range 10 {
			r.next()
		}
		for range 10 {
			o.Exec(insert("new"))
			if got := names(r.next()); got != "new" {
				t.Fatal(got)
			}
		}
	})
	// Opening looks at the rows once, for any from another history.
	if touched < 10 || touched > uncommitted*5/2 {
		t.Errorf("20 polls touched %d rows beside an open insert of %d", touched, uncommitted)
	}
}

func TestReadingHoldsAndWritesNothing(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{BatchSize: 5})
	o.Exec(insertMany(10))
	r := o.open(o.locate(relay.Earliest))
	before := o.Number("SELECT pg_current_xact_id()::text::bigint")
	if got := len(r.next()); got != 5 {
		t.Fatalf("a page of %d", got)
	}
	for what, sql := range map[string]string{
		"open transactions": "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'relay' AND datname = current_database() AND (state <> 'idle' OR backend_xmin IS NOT NULL)",
		"locks":             "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE application_name = 'relay' AND datname = current_database()",
		"touched rows":      "SELECT count(*) FROM outbox WHERE xmax <> 0",
		"insert triggers":   "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'outbox'::regclass AND tgtype & 4 > 0",
	} {
		if count := o.Number(sql); count > 0 {
			t.Errorf("%d %s between two pages", count, what)
		}
	}
	if after := o.Number("SELECT pg_current_xact_id()::text::bigint"); after != before+1 {
		t.Errorf("reading used %d transaction ids", after-before-1)
	}
}

// The pooler keeps relay's connection open through the crash, so only the boot value can tell.
func TestCrashThatReissuesTransactionIDs(t *testing.T) {
	for name, crash := range map[string]func(*outbox){
		"server": func(o *outbox) {
			o.Server.Crash()
			testkit.Check(o.t, o.Server.Start())
		},
		// The postmaster lives on and restarts the rest, so its start time stays.
		"backend": func(o *outbox) {
			victim, witness := o.Session(), o.Session()
			testkit.Check(o.t, syscall.Kill(int(victim.Conn.PgConn().PID()), syscall.SIGKILL))
			testkit.Eventually(o.t, "the server has restarted", func() bool {
				return witness.Conn.Ping(o.t.Context()) != nil && testbed.Exec(o.URL, "SELECT") == nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			server := testbed.Own(testbed.StartPostgres("wal_writer_delay=10s", "wal_writer_flush_after=1GB", "autovacuum=off", "bgwriter_delay=10s"))(t)
			o := outboxIn(t, testbed.NewDatabase(t, server))
			pooled := testbed.PostgresURL(testbed.Own(testbed.StartPooler(server))(t).Port, o.Name)
			o.configure(postgres.PollConfig{URL: pooled})
			store := o.store("route")
			stored := o.locate(relay.Earliest)
			lease, _, err := store.Acquire(t.Context(), "a", time.Hour)
			testkit.Check(t, err)
			r := o.open(stored)
			o.Exec("CHECKPOINT")

			// These are read, and then erased with their ids and their seq.
			for range 20 {
				o.Exec("SET synchronous_commit = off;" + insert("erased"))
			}
			erased := r.catchUp()
			crash(o)
			if len(erased) != 20 || o.Number("SELECT count(*) FROM outbox") == 20 {
				t.Fatalf("read %d rows, and the crash erased none", len(erased))
			}
			o.Exec("DELETE FROM outbox")
			for range 30 {
				o.Exec(insert("after"))
			}
			testkit.Check(t, testkit.Until(func() error { return testbed.Exec(pooled, "SELECT") }))
			store.Close()

			if batch, err := r.Next(t.Context()); err == nil || !strings.Contains(err.Error(), "back to the stored checkpoint") {
				t.Fatalf("the old reader went on, and found %d of 30 events: %v", len(batch.Events), err)
			}
			var unsafe relay.Checkpoint
			unsafe.Position = r.at
			if _, err := store.Renew(t.Context(), lease, relay.StoreWrite{Checkpoint: &unsafe}); !errors.Is(err, relay.ErrLeaseLost) {
				t.Fatalf("storing a position from before the crash gave %v", err)
			}
			if after := o.open(stored).expect(strings.TrimSpace(strings.Repeat("after ", 30))); after[0].ID == erased[0].ID {
				t.Error("an erased event's id was given out again")
			}
		})
	}
}

func TestRestoredDumpIsAGapAndThenReadsWhole(t *testing.T) {
	old := outboxIn(t, testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres())(t)))
	old.Exec(insert("first"))
	for _, name := range []string{"second", "third", "fourth"} {
		old.Exec("DO $$ BEGIN FOR i IN 1..100 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
		old.Exec(insert(name))
	}
	checkpoint := old.locate(relay.Latest)

	database := testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres())(t))
	testkit.Check(t, old.Server.CopyDatabase(old.URL, database.URL))
	o := outboxIn(t, database)
	if future := o.Number("SELECT count(*) FROM outbox WHERE txid >= pg_current_xact_id()"); future < 2 {
		t.Fatalf("only %d rows are from the future", future)
	}
	o.Exec(insert("local"))
	o.expectGap(checkpoint, "restored")

	earliest, latest := o.open(o.locate(relay.Earliest)), o.open(o.locate(relay.Latest))
	earliest.expect("first second third fourth local")
	latest.expect("")
	o.Exec(insert("small"))
	latest.expect("small") // This one now reads each window in one query.
	// The cluster now passes the ids of the restored rows, which must not come up again.
	o.Exec("DO $$ BEGIN FOR i IN 1..500 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
	o.Exec(insert("new"))
	earliest.expect("small new")
	latest.expect("new")
}

func TestRewrittenHistoryIsAGap(t *testing.T) {
	o := newOutbox(t)
	o.Exec(insert("a", "b"))
	r := o.open(o.locate(relay.Earliest))
	r.expect("a b")
	o.expectGap(relay.Position(strings.Replace(string(r.at), `"old":"`, `"old":"9999999:9999999:","was":"`, 1)), "earlier time")
	o.expectGap(`{"kind":"another"}`, "not made by polling")

	o.Exec("TRUNCATE outbox;" + insert("c"))
	o.open(r.at).expect("c")
	o.Exec("TRUNCATE outbox RESTART IDENTITY")
	if _, err := r.Next(t.Context()); err == nil {
		t.Error("an open reader did not notice the truncation")
	}
	o.expectGap(r.at, "restarted; setval alone does not end the halt")

	o.Exec("DROP TABLE outbox")
	outboxIn(t, o.Database).expectGap(r.at, "replaced")
}
