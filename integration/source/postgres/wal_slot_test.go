package postgres_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestSlotMovesOnlyWhenConfirmed(t *testing.T) {
	onWAL(t, "CREATE TABLE other (n int)", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		before := w.slotNumber("confirmed_flush_lsn - '0/0'")
		w.Exec(insert("a"))
		w.Exec("INSERT INTO other VALUES (1)")
		w.expect("a")
		if w.close(); w.slotNumber("confirmed_flush_lsn - '0/0'") != before {
			w.t.Fatal("the slot moved by itself")
		}
		w.expect("")
		w.confirm()
		if w.close(); w.slotNumber("confirmed_flush_lsn - '0/0'") <= before {
			w.t.Fatal("the last confirmation did not arrive")
		}
	})
}

func TestSlotThatWasTamperedWithIsAGap(t *testing.T) {
	const drop, create = "SELECT pg_drop_replication_slot('%[1]s');", "SELECT pg_create_logical_replication_slot('%[1]s', 'pgoutput');"
	for _, c := range []struct{ change, reason string }{
		{drop, "does not exist"},
		{drop + create, "recreated"},
		{"SELECT pg_replication_slot_advance('%s', pg_current_wal_lsn())", "read by something else"},
	} {
		onWAL(t, "", func(w *wal) {
			w.begin(postgres.WALConfig{}, relay.Earliest)
			w.Exec(insert("missed"))
			w.Exec(fmt.Sprintf(c.change, w.slot()))
			w.expectGap(c.reason)
			// Neither init nor a first start hides it.
			w.begin(postgres.WALConfig{}, relay.Earliest)
			w.expectGap(c.reason)

			w.restart(relay.Earliest)
			w.Exec(insert("new"))
			w.expect("missed new")
		})
	}
}

func TestResetKeepsWhatOnlyTheSlotHas(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
		w.Exec(emit(true, "outbox", message("a")))
		w.restart(relay.Earliest)
		w.expect("a")
		w.restart(relay.Latest)
		w.Exec(emit(true, "outbox", message("b")))
		w.expect("b")
	})
}

func TestInvalidatedSlotIsAGap(t *testing.T) {
	testbed.OnEachOwnPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, testbed.NewDatabase(t, server))
		if advice := testkit.Must(w.trySetUp(postgres.WALConfig{}))(t); !strings.Contains(advice, "max_slot_wal_keep_size is unlimited") {
			t.Error(advice)
		}
		w.begin(postgres.WALConfig{}, relay.Latest)
		if w.expect(""); !math.IsInf(w.metric("relay_wal_headroom_bytes"), 1) {
			t.Errorf("headroom %v with no cap", w.metric("relay_wal_headroom_bytes"))
		}
		testkit.Check(t, server.Set("max_slot_wal_keep_size", "32MB"))
		fill := func() { w.Exec(insert("a") + "SELECT pg_switch_wal()") }
		fill()
		// Nobody calls Next from here on, as when the route is full.
		testkit.Eventually(t, "the metrics show it", func() bool {
			return w.metric("relay_wal_retained_bytes") > 1<<20 && w.metric("relay_wal_headroom_bytes") <= 32<<20
		})
		for range 5 {
			fill()
		}
		w.Exec("CHECKPOINT")
		expectRefusal(t, <-w.failed, "gap", "was invalidated")
		w.close()
		w.expectGap("max_slot_wal_keep_size")
		w.restart(relay.Earliest)
		w.expect("a a a a a a")
	})
}

func TestPublicationDriftIsAGap(t *testing.T) {
	for change, reason := range map[string]string{
		replaceOutbox + "-- %s": "was replaced",
		"ALTER PUBLICATION %[1]s DROP TABLE outbox; ALTER PUBLICATION %[1]s ADD TABLE outbox":                       "left publication",
		"ALTER PUBLICATION %s SET (publish = 'delete')":                                                             "was altered",
		"DROP PUBLICATION %[1]s; " + insert("x") + " DELETE FROM outbox; CREATE PUBLICATION %[1]s FOR TABLE outbox": "publication",
	} {
		onWAL(t, "", func(w *wal) {
			w.begin(postgres.WALConfig{}, relay.Earliest)
			w.expect("")
			w.Exec(fmt.Sprintf(change, w.slot()))
			w.Exec(insert("unpublished"))
			w.expectGap(reason)
			testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
			w.expectGap(reason)

			w.restart(relay.Earliest)
			w.Exec(insert("new"))
			if got := names(w.catchUp()); !strings.HasPrefix(got, "unpublished") || !strings.HasSuffix(got, "new") {
				w.t.Errorf("after %s: %s", change, got)
			}
		})
	}
}

func TestSlotOlderThanItsPublicationIsExplained(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		name := w.slot()
		testkit.Must(w.source.Teardown(w.t.Context(), walRoute))(w.t)
		w.Exec("SELECT pg_create_logical_replication_slot('" + name + "', 'pgoutput')")
		w.Exec(insert("early"))
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.expectGap("older than its publication")
		w.restart(relay.Earliest)
		w.expect("early")
	})
}

func TestAnotherClusterOrCaptureIsAGap(t *testing.T) {
	w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
	w.begin(postgres.WALConfig{}, relay.Latest)
	w.configure(postgres.WALConfig{Capture: "messages"})
	w.expectGap("capture outbox")

	elsewhere := newWAL(t, testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres())(t)))
	elsewhere.begin(postgres.WALConfig{}, relay.Latest)
	elsewhere.at = w.at
	elsewhere.expectGap("a different one")
	elsewhere.at = `{"kind": "dynamodb-streams", "version": 1}`
	elsewhere.expectGap("not made by reading")
}

func TestStatusGoesOutWhileNobodyReads(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.expect("")
		w.Exec(insertMany(100_000))
		const lastReply = "SELECT coalesce(max(extract(epoch FROM reply_time)), 0)::bigint FROM pg_stat_replication"
		first := w.Number("SELECT extract(epoch FROM now())::bigint")
		testkit.Eventually(w.t, "twice the sender's timeout has passed", func() bool { return w.Number(lastReply) > first+4 })
		if events := w.catchUp(); len(events) != 100_000 {
			w.t.Fatal(len(events))
		}
	})
}

func TestSilentStreamIsNoticed(t *testing.T) {
	w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
	proxy := testbed.Own(testbed.StartProxy(w.Server.Port))(t)
	w.begin(postgres.WALConfig{URL: testbed.PostgresURL(proxy.Port, w.Name), Timeout: 2 * time.Second}, relay.Latest)
	// An idle stream is not a dead one.
	for range 30 {
		w.next()
	}
	proxy.SilenceNewest()
	w.Exec(insert("a"))
	var err error
	testkit.Eventually(t, "reading fails", func() bool { _, err = w.tryNext(); return err != nil })
	expectRefusal(t, err, "no answer from Postgres on the replication connection")
	w.close()
	w.expect("a")
}

func TestSlotCreationSaysWhatItWaitsForAndLeavesNothing(t *testing.T) {
	onWAL(t, "CREATE TABLE other (n int)", func(w *wal) {
		writer := w.Session()
		writer.Exec("BEGIN; INSERT INTO other VALUES (1)")
		const slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"
		_, err := w.trySetUp(postgres.WALConfig{Timeout: time.Second})
		expectRefusal(w.t, err, fmt.Sprint("the transaction of process ", writer.Conn.PgConn().PID()))

		w.configure(postgres.WALConfig{Timeout: time.Hour})
		ctx, interrupt := context.WithCancel(w.t.Context())
		ended := make(chan error)
		go func() {
			_, err := w.source.Setup(ctx, []string{walRoute})
			ended <- err
		}()
		testkit.Eventually(w.t, "it waits again", func() bool {
			return w.Number("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'walsender' AND wait_event = 'transactionid'") == 1
		})
		if interrupt(); <-ended == nil {
			w.t.Error("an interrupted init succeeded")
		}
		testkit.Eventually(w.t, "the half-made slot has gone", func() bool { return w.Number(slots) == 0 })
	})
}

func TestRollbackWhileTheSlotIsMade(t *testing.T) {
	onWAL(t, "CREATE TABLE other (n int)", func(w *wal) {
		outboxIn(w.t, w.Database).Exec(insert("old"))
		w.configure(postgres.WALConfig{})
		const write = "BEGIN; INSERT INTO other VALUES (1)"
		first, second, third := w.Session(), w.Session(), w.Session()
		handOver := func(awaited, next testbed.Session, end string) {
			testkit.Eventually(w.t, "init waits", func() bool {
				return w.Number(fmt.Sprintf("SELECT count(*) FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))", awaited.Conn.PgConn().PID())) == 1
			})
			next.Exec(write)
			awaited.Exec(end)
		}
		first.Exec(write)
		ended := make(chan error)
		go func() {
			_, err := w.source.Setup(w.t.Context(), []string{walRoute})
			ended <- err
		}()
		handOver(first, second, "COMMIT")
		handOver(second, third, "ROLLBACK")
		testkit.Check(w.t, <-ended)
		third.Exec(insert("new") + "COMMIT")
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.expect("old new")
	})
}

const replaceOutbox = "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL);"

func TestOutboxReplacedBeforeTheFirstRunIsAGap(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		config := postgres.WALConfig{Timeout: time.Second}
		testkit.Must(w.trySetUp(config))(w.t)
		w.Exec(replaceOutbox + insert("unpublished"))
		slow := w.Session()
		slow.Exec("BEGIN;" + insert("slow"))
		testkit.Must(w.trySetUp(config))(w.t)
		_, err := w.source.Start(w.t.Context(), walRoute, relay.Earliest)
		expectRefusal(w.t, err, "gap", "was replaced")

		_, err = w.source.Features().Restart(w.t.Context(), walRoute, relay.Earliest, func() error { return nil })
		expectRefusal(w.t, err, "may have written events")
		slow.Exec("COMMIT")
		w.restart(relay.Earliest)
		w.expect("unpublished slow")
	})
}

func TestSetupNamesAllThatIsMissing(t *testing.T) {
	server := testbed.Own(testbed.StartPostgres("wal_level=replica", "max_replication_slots=0", "max_wal_senders=0", "synchronous_commit=local"))(t)
	w := newWAL(t, testbed.NewDatabase(t, server))
	w.Exec("CREATE ROLE plain LOGIN")
	testkit.Check(t, server.Set("synchronous_standby_names", "ANY 1 (a, *)"))
	_, err := w.trySetUp(postgres.WALConfig{URL: strings.Replace(w.URL, "postgres@", "plain@", 1)})
	expectRefusal(t, err, "wal_level is replica", "rds.logical_replication", "cloudsql.logical_decoding", "Azure",
		"ALTER ROLE plain REPLICATION", "GRANT rds_replication TO plain", "max_replication_slots", "max_wal_senders", "synchronous_standby_names")
}

func TestRelayRefusesToBecomeASynchronousStandby(t *testing.T) {
	server := testbed.Own(testbed.StartPostgres("synchronous_commit=local"))(t)
	w := newWAL(t, testbed.NewDatabase(t, server))
	testkit.Check(t, server.Set("synchronous_standby_names", "relay2"))
	w.begin(postgres.WALConfig{}, relay.Latest)
	w.expect("")
	testkit.Check(t, server.Set("synchronous_standby_names", "*"))
	expectRefusal(t, <-w.failed, "would count relay")
	w.awaitFreeSlot()
	expectRefusal(t, w.tryOpen(), "would count relay")
}

// The grants are those of docs/reference/wal.md.
func TestWALWithLeastPrivilege(t *testing.T) {
	onWAL(t, "CREATE TABLE flights (id int PRIMARY KEY); INSERT INTO flights VALUES (1)", func(w *wal) {
		config := postgres.WALConfig{Capture: "changes", Tables: []string{"flights"}}
		testkit.Must(w.trySetUp(config))(w.t)
		w.Exec(`CREATE ROLE streamer LOGIN REPLICATION;
			GRANT USAGE ON SCHEMA relay TO streamer;
			GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO streamer;
			GRANT SELECT ON flights TO streamer`)
		config.URL = strings.Replace(w.URL, "postgres@", "streamer@", 1)
		w.configure(config)
		w.at = testkit.Must(w.source.Start(w.t.Context(), walRoute, relay.Earliest))(w.t)
		from := w.at
		w.expect("snapshot")

		w.close()
		w.at = from
		w.Exec("ALTER TABLE flights ENABLE ROW LEVEL SECURITY")
		_, err := w.tryNext()
		expectRefusal(w.t, err, "row-level security")
	})
}
