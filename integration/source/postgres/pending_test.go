package postgres_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestOnlySettledRowsAreRemoved(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		o.Exec(insert("stuck", "a", "b"))
		r := o.openRoute()
		before := r.at
		events := r.expect("stuck a b")
		r.Remove(marksOf(events[1]))
		o.awaitPending("stuck b")
		testkit.Eventually(t, "the reader knows what is left", func() bool { return slices.Equal(r.Lingering(r.at), marksOf(events[0], events[2])) })
		if early := r.Lingering(before); len(early) > 0 {
			t.Errorf("%v lie before the first position", early)
		}
		o.Exec(insert("c"))
		r.finish(r.expect("c")...)
		o.expectPending("stuck b")
		if rows := o.Number("SELECT count(*) FROM outbox"); rows != map[string]int64{"delete": 2, "mark": 4}[progress] {
			t.Errorf("%d rows are left", rows)
		}
		// As after a crash between a checkpoint and its removal.
		again := o.openRoute(events[2].Mark).expect("stuck b")
		o.expectPending("stuck")
		if again[0].ID != events[0].ID || again[0].Sequence != events[0].Sequence || events[0].Sequence >= events[1].Sequence {
			t.Errorf("%+v came again as %+v", events[0], again[0])
		}
	})
}

func TestLateCommitIsFoundAtTheHead(t *testing.T) {
	inEachMode(t, func(_ *testing.T, o *outbox, _ string) {
		r, late := o.openRoute(), o.Session()
		late.Exec("BEGIN;" + insert("late"))
		o.Exec("BEGIN;" + insert("undone") + "ROLLBACK;" + insert("quick"))
		r.Remove(marksOf(r.expect("quick")...))
		o.awaitPending("")
		late.Exec("COMMIT")
		r.expect("late")
	})
}

// Paging on from the last key, with a new snapshot, would put "second" before "first".
func TestLateCommitIsNotOvertakenWithinABacklog(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		late := o.Session()
		late.Exec("BEGIN;" + insert("first"))
		o.Exec(insertMany(200))
		r := o.openRoute()
		read := len(r.next())
		late.Exec("COMMIT;" + insert("second"))
		if rest := r.catchUp(); read == 200 || read+len(rest) != 202 || !strings.HasSuffix(names(rest), "200 first second") {
			t.Errorf("read %d, then %s", read, names(rest))
		}
	})
}

func TestPendingRowsAreNotInTransactionIDOrder(t *testing.T) {
	inEachMode(t, func(_ *testing.T, o *outbox, _ string) {
		early := o.Session()
		early.Exec("BEGIN; SELECT pg_current_xact_id()")
		o.Exec(insert("v1"))
		early.Exec(insert("v2") + "COMMIT")
		o.openRoute().expect("v1 v2")
	})
}

func TestUnsettledRowsAreNotLocked(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		o.Exec(insert("a", "b"))
		r := o.openRoute()
		r.Remove(marksOf(r.expect("a b")[0]))
		o.awaitPending("b")
		testkit.Eventually(t, "relay's connections are idle", func() bool {
			return o.Number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'relay' AND state <> 'idle'") == 0
		})
		o.Exec("BEGIN; LOCK outbox NOWAIT; COMMIT")
		if o.Number("SELECT count(*) FROM outbox WHERE event_type = 'b' AND xmax = 0")-o.Number("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'outbox'::regclass AND tgtype & (4 | 16) > 0") != 1 {
			t.Error("the unsettled row was locked, or the table has a trigger for inserts or updates")
		}
	})
}

func TestReaderWithoutARouteChangesNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		o.Exec(insert("a", "b"))
		route := o.openRoute()
		events := route.expect("a b")
		// This role could change nothing if it tried.
		role := "watcher_" + progress
		o.Exec(fmt.Sprintf("CREATE ROLE %[1]s LOGIN; GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT SELECT ON outbox, relay.boot TO %[1]s", role))
		o.configure(postgres.PollConfig{URL: strings.Replace(o.URL, "postgres@", role+"@", 1), Progress: progress})
		watcher := testkit.Must(o.tryOpenRoute("", route.at, marksOf(events...)...))(t)
		watcher.expect("a b")
		route.finish(events[0])
		o.Exec(insert("c"))
		watcher.expect("c")
		watcher.expect("")
		if watcher.Close(); watcher.Features().AwaitingRemoval != nil {
			t.Error("it offers to remove rows")
		}
		o.expectPending("b c")
	})
}

func TestRowThatChangedSinceItWasReadIsNotRemoved(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		o.Exec(insert("a", "b", "c"))
		r := o.openRoute()
		events := r.expect("a b c")
		o.Exec("UPDATE outbox SET event_type = 'edited' WHERE id = 1; DELETE FROM outbox WHERE id = 2; INSERT INTO outbox VALUES (2, 'flight', '1', 'reused');" + insert("d"))
		// The last row shares its transaction with those that changed, and is removed along with the first three.
		r.Remove(marksOf(append(events, r.expect("d")...)...))
		testkit.Eventually(t, "the page is dealt with", func() bool { return len(r.Lingering(r.at)) == 0 })
		o.expectPending("edited reused")
		r.expect("edited reused")
	})
}

// A crash erases a row, and another gets both its key and its transaction id.
func TestRowThatReusesAnErasedOnesIdentityIsNotRemoved(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres("wal_writer_delay=10s", "wal_writer_flush_after=1GB", "autovacuum=off", "bgwriter_delay=10s"))(t)
	o := &outbox{Database: testbed.NewDatabase(t, server), t: t, batchBytes: 1 << 20}
	o.Exec(plainOutbox)
	testkit.Must(o.trySetUp(postgres.PollConfig{Progress: "delete"}))(t)
	// The server claims that all WAL is flushed, and so loses a row that was read, as a failover to a lagging standby does.
	o.Exec(replaceFlushLSN("RETURN 'FFFFFFFF/0'"))
	r := o.openRoute()
	var erased *relay.Event
	// Should the WAL happen to be flushed, even in part, the row or its transaction id survives and there is another try.
	testkit.Eventually(t, "a crash erases a row", func() bool {
		r.Close()
		o.Exec("DELETE FROM outbox;" + insert("first"))
		r = o.openRoute()
		// A reader always flushes before its first events.
		r.expect("first")
		o.Exec("DELETE FROM outbox")
		o.Exec("CHECKPOINT")
		o.Exec("SET synchronous_commit = off; SELECT pg_current_xact_id()")
		o.Exec("SET synchronous_commit = off;" + insert("erased"))
		erased = r.expect("erased")[0]
		server.Crash()
		testkit.Check(t, server.Start())
		return o.pendingRows() == "" && o.Number("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint") < int64(erased.Mark.Major)
	})
	for o.Number("SELECT pg_current_xact_id()::text::bigint") < int64(erased.Mark.Major)-1 {
		continue
	}
	o.Exec(insert("new"))
	if twin := o.open(o.locate(relay.Earliest)).expect("new")[0]; twin.Mark != erased.Mark {
		t.Fatalf("the new row is %v, not %v", twin.Mark, erased.Mark)
	}
	r.Remove(marksOf(erased))
	expectRefusal(t, r.failure(), "back to the stored checkpoint")
	o.expectPending("new")
}

func TestLockedRowHoldsUpNoOther(t *testing.T) {
	inEachMode(t, func(_ *testing.T, o *outbox, _ string) {
		r, other := o.openRoute(), o.Session()
		o.Exec(insert("before", "locked", "after"))
		events := r.expect("before locked after")
		other.Exec("BEGIN; SELECT FROM outbox WHERE id = 2 FOR UPDATE")
		r.Remove(marksOf(events...))
		o.awaitPending("locked")
		r.expect("")
		other.Exec("COMMIT")
		o.awaitPending("")
	})
}

func TestTriggerThatKeepsRowsPendingHalts(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		o.Exec(insert("a"))
		for body, fix := range map[string]string{
			"RETURN NULL": "sent for ever",
			"IF TG_OP = 'UPDATE' THEN RETURN OLD; END IF; RETURN NULL": "sent for ever",
			"RAISE 'append only'": "append only",
		} {
			o.Exec("DROP FUNCTION IF EXISTS keep CASCADE; CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN " + body + "; END$$;" +
				"CREATE TRIGGER keep BEFORE UPDATE OR DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION keep()")
			r := o.openRoute()
			settled := marksOf(r.expect("a")...)
			r.Remove(settled)
			err := r.failure()
			if expectRefusal(t, err, fix); relay.ResultOf(err).Outcome != relay.Misconfigured {
				t.Errorf("%v does not halt the route", err)
			}
			// The next attempt knows the row as settled, and halts before it gives any event.
			_, err = o.openRoute(settled...).Next(t.Context())
			expectRefusal(t, err, fix)
		}
	})
}

func TestTableServesOneRoute(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		o.Exec(insert("a", "b"))
		_, err := o.tryOpenRoute("second", o.locate(relay.Earliest))
		expectRefusal(t, err, "can serve only one", "`relay teardown route`")
		r := o.openRoute()
		events := r.expect("a b")
		r.Remove(marksOf(events[0]))
		o.awaitPending("b")

		// A route that reads the WAL asks nobody, so it is the remover that gives way.
		streaming := managed(testkit.Must(postgres.NewWAL(postgres.WALConfig{URL: o.URL}))(t))
		testkit.Must(streaming.Setup(t.Context(), []string{walRoute + o.Name}))(t)
		r.Remove(marksOf(events[1]))
		expectRefusal(t, r.failure(), "also read by route "+walRoute)
		o.expectPending("b")
		testkit.Must(o.source.Teardown(t.Context(), walRoute+o.Name))(t)
		o.openRoute().expect("b")
	})
}

func TestGapsOfAPendingTable(t *testing.T) {
	inEachMode(t, func(_ *testing.T, o *outbox, progress string) {
		o.Exec(insert("a", "b"))
		r := o.openRoute()
		r.finish(r.expect("a b")...)
		o.open(r.at).expect("")
		o.expectGap(`{"kind": "postgres-poll"}`, "would send them again")
		o.configure(postgres.PollConfig{Progress: map[string]string{"delete": "mark", "mark": "delete"}[progress]})
		o.expectGap(r.at, "may count as pending")
		o.configure(postgres.PollConfig{Progress: progress, Columns: postgres.Columns{Seq: "event_type"}})
		o.expectGap(r.at, "lower sequences")
		o.configure(postgres.PollConfig{Progress: progress})
		o.Exec("TRUNCATE outbox RESTART IDENTITY")
		o.expectGap(r.at, "restarted; setval alone does not end the halt")
		o.Exec("DROP TABLE outbox;" + plainOutbox)
		o.expectGap(r.at, "replaced")
	})
}

func TestReadingWaitsForRemoval(t *testing.T) {
	t.Parallel()
	const rows = 40_000
	o, _, err := existingTable(t, plainOutbox+insertMany(rows), postgres.PollConfig{Progress: "delete"})
	testkit.Check(t, err)
	r, read := o.openRoute(), 0
	for events := r.next(); len(events) > 0; events = r.next() {
		read += len(events)
		r.Lingering(r.at)
	}
	if read == rows {
		t.Fatal("it read on, though no row was removed")
	}
	if batch := testkit.Must(r.Next(t.Context()))(t); !batch.Blocked {
		t.Error("the route would take the table for idle")
	}
	r.Remove(r.Lingering(r.at))
	if read += len(r.catchUp()); read != rows {
		t.Errorf("read %d rows", read)
	}
}

func TestDeadRowsAreWrittenOnceAndPassedOnceForEachListing(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		const rows = 5000
		old := o.Session()
		o.configure(postgres.PollConfig{Progress: progress, BatchSize: 100})
		o.Exec(insertMany(rows))
		old.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
		touched := o.rowsTouchedBy(func() {
			r := o.openRoute()
			defer r.Close()
			for read := 0; read < rows; r.Remove(r.Lingering(r.at)) {
				read += len(r.next())
			}
			testkit.Eventually(t, "all are removed", func() bool { return len(r.Lingering(r.at)) == 0 })
		})
		// One listing, one fetch and one removal. Going back to the head for each page would take 25 times the rows.
		written := o.Number("SELECT n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname = 'outbox'")
		if touched < rows || touched > 5*rows || written != rows {
			t.Errorf("touched %d entries and wrote %d rows for %d events", touched, written, rows)
		}
	})
}

func TestPendingPagesAreBoundedInBytes(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ string) {
		o.batchBytes = 100_000
		o.Exec(insertMany(300) + "UPDATE outbox SET payload = repeat('x', CASE WHEN id = 280 THEN 300000 ELSE 30000 END) WHERE id > 250")
		r := o.openRoute()
		for read := 0; read < 300; {
			events, bytes := r.next(), 0
			for _, event := range events {
				if read++; event.Type != fmt.Sprint(read) {
					t.Fatalf("event %d is %s", read, event.Type)
				}
				bytes += event.Footprint()
			}
			if len(events) == 0 || bytes > o.batchBytes && len(events) > 1 {
				t.Fatalf("a page of %d events and %d bytes", len(events), bytes)
			}
		}
	})
}

func TestPendingRowThatIsNotUTF8BecomesAStub(t *testing.T) {
	t.Parallel()
	o := &outbox{Database: testbed.NewDatabase(t, testbed.SharedPostgres(t)), t: t, batchBytes: 1 << 20}
	o.Exec("CREATE DATABASE raw_pending ENCODING SQL_ASCII TEMPLATE template0")
	o.URL = o.Server.URL("raw_pending")
	o.Exec(plainOutbox + insertMany(100) + `UPDATE outbox SET payload = convert_from('\xff', 'SQL_ASCII') WHERE id = 40`)
	testkit.Must(o.trySetUp(postgres.PollConfig{Progress: "delete"}))(t)
	events := o.openRoute().catchUp()
	if at := slices.IndexFunc(events, func(e *relay.Event) bool { return e.Fault != nil }); at != 39 || len(events) != 100 || events[at].Ref() != "40" {
		t.Errorf("event %d of %d is the stub", at+1, len(events))
	}
}

func TestRetentionDeletesOnlyMarkedRows(t *testing.T) {
	t.Parallel()
	o, _, err := existingTable(t, plainOutbox+"ALTER TABLE outbox ADD created_at timestamptz DEFAULT now();"+insert("unsent")+insertMany(2500)+backdate+insert("young")+
		"UPDATE outbox SET processed_at = now() WHERE id > 1", postgres.PollConfig{Progress: "mark", Retention: time.Hour})
	testkit.Check(t, err)
	o.expectPruned(2500, "")
	o.Exec("ALTER TABLE outbox DROP created_at")
	o.configure(postgres.PollConfig{Progress: "mark", Retention: time.Hour, Columns: postgres.Columns{AcceptChanges: []string{"created_at"}}})
	o.expectPruned(0, "")
	o.Exec("UPDATE outbox SET processed_at = processed_at - interval '2 hours'")
	o.expectPruned(1, "")
	o.expectPending("unsent")
}

// With a commit for each poll, removal could not keep up with a steady trickle on a disk that has to flush.
func TestRowsOfManyPollsAreRemovedInOneTransaction(t *testing.T) {
	t.Parallel()
	o, _, err := existingTable(t, plainOutbox, postgres.PollConfig{Progress: "mark"})
	testkit.Check(t, err)
	r := o.openRoute()
	for range 5 {
		o.Exec(insert("a"))
		r.expect("a")
	}
	r.Remove(r.Lingering(r.at))
	if o.awaitPending(""); o.Number("SELECT count(DISTINCT xmin::text) FROM outbox") != 1 {
		t.Error("it took several")
	}
}
