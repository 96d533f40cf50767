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

func expectRising(t *testing.T, events []*relay.Event) {
	t.Helper()
	ids := map[string]bool{}
	for i, event := range events {
		if ids[event.ID] || i > 0 && event.Sequence <= events[i-1].Sequence {
			t.Fatalf("event %d has id %s and sequence %s, after %s", i, event.ID, event.Sequence, events[i-1].Sequence)
		}
		ids[event.ID] = true
	}
}

func TestBackfillJoinsTheStreamExactly(t *testing.T) {
	for point, want := range map[relay.Point]string{relay.Earliest: "old1 old2 between deleted later", relay.Latest: "between deleted later"} {
		onWAL(t, "", func(w *wal) {
			outboxIn(w.t, w.Database).Exec(insert("old1", "old2"))
			testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
			w.Exec(insert("between"))
			w.Exec(insert("deleted") + "DELETE FROM outbox WHERE event_type = 'deleted'; UPDATE outbox SET payload = '1' WHERE event_type = 'between'")
			w.Exec("BEGIN;" + insert("undone") + "ROLLBACK; BEGIN; SAVEPOINT s;" + insert("undone") + "ROLLBACK TO s;" + insert("later") + "COMMIT")
			w.begin(postgres.WALConfig{BatchSize: 1}, point)
			events := w.some()
			w.close()
			if events = append(events, w.catchUp()...); names(events) != want {
				w.t.Fatalf("read [%s], want [%s]", names(events), want)
			}
			expectRising(w.t, events)
		})
	}
}

func TestTransactionsArriveInCommitOrder(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		slow := w.Session()
		slow.Exec("BEGIN;" + insert("slow"))
		w.Exec(insert("quick"))
		events := w.expect("quick")
		w.confirm()
		w.close()
		slow.Exec("COMMIT")
		expectRising(w.t, append(events, w.expect("slow")...))
	})
}

func TestEveryPositionResumesExactly(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.Exec(insertMany(25))
		w.Exec(insert("a"))
		w.Exec(insert("b"))
		w.batchBytes = 2000
		var events []*relay.Event
		for len(events) < 27 {
			batch, bytes := w.some(), 0
			for _, event := range batch {
				bytes += event.Footprint()
			}
			if events = append(events, batch...); bytes > w.batchBytes {
				w.t.Fatalf("a batch of %d bytes", bytes)
			}
			w.confirm()
			w.close()
		}
		if w.expect(""); len(events) != 27 {
			w.t.Fatal(names(events))
		}
		expectRising(w.t, events)
	})
}

func TestOutboxOfAnyLayout(t *testing.T) {
	const table = `CREATE DOMAIN blob AS bytea;
		CREATE TABLE "Out box" (extra int, event_type varchar(20), payload blob, aggregate_id int, aggregate_type text, n serial, PRIMARY KEY (n, aggregate_id))
			PARTITION BY HASH (aggregate_id);
		CREATE TABLE p0 PARTITION OF "Out box" FOR VALUES WITH (MODULUS 2, REMAINDER 0);
		CREATE TABLE p1 PARTITION OF "Out box" FOR VALUES WITH (MODULUS 2, REMAINDER 1);`
	add := func(name string) string {
		return fmt.Sprintf(`INSERT INTO "Out box" SELECT 0, '%s', '\x00ff', n, 'flight' FROM generate_series(1, 3) n;`, name)
	}
	for backfill, want := range map[bool]string{false: "new new new", true: "old old old new new new"} {
		onWAL(t, table+add("old"), func(w *wal) {
			config := postgres.WALConfig{Table: "Out box", Backfill: backfill, BatchSize: 2}
			if advice := testkit.Must(w.trySetUp(config))(w.t); strings.Contains(advice, "backfill: true") == backfill {
				w.t.Error(advice)
			}
			w.begin(config, relay.Earliest)
			events := w.catchUp()
			from := w.at
			w.Exec(add("new"))
			if events = append(events, w.catchUp()...); names(events) != want {
				w.t.Fatal(names(events))
			}
			expectRising(w.t, events)
			for _, event := range events {
				if string(event.Payload) != "\x00\xff" || event.Fault != nil || time.Since(event.Time).Abs() > time.Hour || len(event.ID) != 36 {
					w.t.Errorf("%+v", event)
				}
			}
			w.close()
			if w.at = from; w.expect("new new new")[2].ID != events[len(events)-1].ID {
				w.t.Error("a derived id changed")
			}
		})
	}
}

func TestBackfillNeedsOnlySeqAndTxid(t *testing.T) {
	onWAL(t, `CREATE TABLE outbox (seq bigserial, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), aggregate_type text, aggregate_id text, event_type text);`+
		insert("a", "a"), func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("b"))
		expectRising(w.t, w.expect("a a b"))
		// The table has no replica identity, so this would fail if more than inserts were published.
		w.Exec("UPDATE outbox SET event_type = 'c'; DELETE FROM outbox")
		if w.Number("SELECT count(publication) FROM relay.slots") != 1 {
			w.t.Error("the publication is not older than the slot")
		}
	})
}

func TestRestoredRowsAreBackfilledAfterTheClusterHasPassedTheirIDs(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		outboxIn(w.t, w.Database).Exec(insert("restored") + "UPDATE outbox SET txid = (txid::text::bigint + 100)::text::xid8")
		testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
		w.Exec("DO $$ BEGIN FOR i IN 1..200 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.expect("restored")
	})
}

func TestOutboxThatTheWALCarriesOnlyInPartIsRefused(t *testing.T) {
	const table = "CREATE TABLE outbox (aggregate_type text, aggregate_id text, event_type text"
	for statements, fix := range map[string]string{
		table + "); CREATE TABLE child () INHERITS (outbox)":                                               "INHERITS",
		table + ") PARTITION BY LIST (event_type); CREATE UNLOGGED TABLE part PARTITION OF outbox DEFAULT": "SET LOGGED",
	} {
		onWAL(t, statements, func(w *wal) {
			_, err := w.trySetUp(postgres.WALConfig{})
			expectRefusal(w.t, err, fix)
		})
	}
	onWAL(t, table+", payload text GENERATED ALWAYS AS (event_type) STORED)", func(w *wal) {
		if _, err := w.trySetUp(postgres.WALConfig{}); err != nil {
			expectRefusal(w.t, err, "generates its column payload")
			return
		}
		w.begin(postgres.WALConfig{}, relay.Latest)
		if w.Exec(insert("a")); string(w.expect("a")[0].Payload) != "a" {
			w.t.Error("the payload was lost")
		}
	})
}

func TestStreamedRowEqualsPolledRow(t *testing.T) {
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, latinDatabase(t, server))
		w.begin(postgres.WALConfig{URL: strings.TrimSuffix(w.URL, "&client_encoding=UTF8") + "&TimeZone=Asia/Tokyo"}, relay.Latest)
		w.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, headers, created_at)
			VALUES ('é', '', 'full', '{"n":12345678901234567890.10,"s":"é"}', '{"s": "é", "n": 1.10}', '1999-12-31 23:59:58.000001+02');` + insert("bare"))
		polling := outboxIn(t, w.Database)
		polled := polling.open(polling.locate(relay.Earliest)).catchUp()
		for i, event := range w.expect("full bare") {
			if *event.Origin != *polled[i].Origin {
				t.Errorf("got the origin %v, want %v", event.Origin, polled[i].Origin)
			}
			event.Sequence, event.Mark, event.Origin = polled[i].Sequence, polled[i].Mark, polled[i].Origin
			if got, want := fmt.Sprintf("%#v", event), fmt.Sprintf("%#v", polled[i]); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		}
	})
}

// latinDatabase has every setting that changes how values are printed.
func latinDatabase(t *testing.T, server *testbed.Postgres) *testbed.Database {
	database := testbed.NewDatabase(t, server)
	for _, statement := range []string{"DROP DATABASE %s", "CREATE DATABASE %s ENCODING LATIN1 TEMPLATE template0",
		"ALTER DATABASE %[1]s SET DateStyle = 'German'; ALTER DATABASE %[1]s SET TimeZone = 'Asia/Kathmandu'; ALTER DATABASE %[1]s SET bytea_output = 'escape';" +
			"ALTER DATABASE %[1]s SET IntervalStyle = 'sql_standard'; ALTER DATABASE %[1]s SET extra_float_digits = -5",
	} {
		testkit.Check(t, testbed.Exec(server.URL("postgres"), fmt.Sprintf(statement, database.Name)))
	}
	database.URL += "&client_encoding=UTF8"
	return database
}

func TestLargeRowsPassOrBecomeStubs(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{MaxEventSize: 2 << 20}, relay.Latest)
		for _, size := range []int{1_500_000, 3_000_000, 20_000_000, 1} {
			w.Exec(fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', 'k', '%d', to_jsonb(repeat('x', %[1]d)))", size))
		}
		for i, event := range w.expect("1500000 3000000 20000000 1") {
			stub := strings.Contains(fmt.Sprint(event.Err()), "max_event_size is 2097152")
			if stub != (i == 1 || i == 2) || event.AggregateID != "k" || stub != (event.Ref() != "") || stub && event.Size() > 200 || i == 0 && len(event.Payload) != 1_500_002 {
				w.t.Errorf("%s: %d bytes, fault %v", event.Type, event.Size(), event.Err())
			}
		}
	})
}

func emit(transactional bool, prefix, content string) string {
	return fmt.Sprintf("SELECT pg_logical_emit_message(%t, '%s', $m$%s$m$);", transactional, prefix, content)
}

func message(name string) string {
	return `{"aggregate_type": "flight", "aggregate_id": 42, "event_type": "` + name + `"}`
}

func TestMessages(t *testing.T) {
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, latinDatabase(t, server))
		w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
		w.Exec(emit(true, "outbox", message("twin")) + emit(true, "outbox", message("twin")) + emit(true, "other", message("foreign")))
		w.Exec("BEGIN;" + emit(true, "outbox", message("undone")) + emit(false, "outbox", message("phantom")) + "ROLLBACK")
		w.Exec(emit(true, "outbox", `{"id": "mine", "aggregate_type": "é", "aggregate_id": "", "event_type": "full", "payload": {"n":  1.10},
			"headers": {"a": "b"}, "created_at": "2001-02-03T04:05:06+01:00", "extra": 1}`))
		events := w.expect("twin twin full")
		expectRising(t, events)
		twin, full := events[0], events[2]
		got := fmt.Sprintln(twin.AggregateID, twin.Payload == nil, len(twin.ID), full.ID, full.AggregateType, string(full.Payload), full.Headers, full.Time.Format(time.RFC3339))
		if want := "42 true 36 mine é {\"n\":  1.10} [{a b}] 2001-02-03T03:05:06Z\n"; got != want || w.metric("relay_wal_ignored_messages_total") != 1 {
			t.Errorf("got %swant %s%v ignored", got, want, w.metric("relay_wal_ignored_messages_total"))
		}
		if tables := testbed.Column[string](w.Database, "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'"); len(tables) > 0 {
			t.Errorf("init made %v", tables)
		}
	})
}

func TestInvalidMessageBecomesAStub(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "messages", MaxEventSize: 1000}, relay.Earliest)
		for content, fault := range map[string]string{
			"":                          "not a JSON object",
			"null":                      "not a JSON object",
			`{"aggregate_type": "f"}`:   "aggregate_id is missing",
			strings.Repeat("x", 1001):   "at least 1001 bytes",
			strings.Repeat("x", 2<<20):  "at least 2097152 bytes",
			message(`a", "paylod": "x`): `unknown key "paylod"`,
		} {
			w.Exec(emit(true, "outbox", content) + emit(true, "outbox", message("good")))
			events := w.catchUp()
			kept := len(content) > 1000 || string(events[0].Payload) == content
			if len(events) != 2 || !strings.Contains(fmt.Sprint(events[0].Err()), fault) || !kept || events[1].Fault != nil {
				w.t.Errorf("%.50q: %v, payload %.50q", content, events[0].Err(), events[0].Payload)
			}
		}
		w.Exec(`SELECT pg_logical_emit_message(true, 'outbox', '\xff00'::bytea)`)
		if !slices.ContainsFunc(w.catchUp(), func(event *relay.Event) bool { return event.Fault != nil }) {
			w.t.Error("binary content passed")
		}
	})
}
