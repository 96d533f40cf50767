package postgres_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/replica"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func (w *wal) expectRebuilt(table string, events []*relay.Event) {
	w.t.Helper()
	copied := replica.Table{}
	for _, event := range events {
		testkit.Check(w.t, event.Err())
		testkit.Check(w.t, copied.Apply(event.Type, event.AggregateID, event.Payload))
	}
	testkit.Check(w.t, copied.Compare(testbed.Column[string](w.Database, "SELECT to_jsonb(t)::text FROM "+table+" t")))
}

// holdChunk leaves a chunk read and its marker not yet committed, runs the statements, and then lets it go on.
// It takes advantage of the marker's function being found through the search path.
func (w *wal) holdChunk(statements string) []*relay.Event {
	gate := w.Session()
	gate.Exec("SELECT pg_advisory_lock(1)")
	read := make(chan []*relay.Event)
	go func() {
		events, err := w.tryNext()
		if read <- events; err != nil {
			w.t.Error(err)
		}
	}()
	testkit.Eventually(w.t, "a chunk has been read", func() bool {
		return w.Number("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") == 1
	})
	w.Exec(statements)
	gate.Exec("SELECT pg_advisory_unlock(1)")
	return <-read
}

const gatedMarker = `CREATE FUNCTION public.pg_logical_emit_message(t bool, p text, c text) RETURNS pg_lsn LANGUAGE sql AS
	'SELECT pg_advisory_xact_lock_shared(1); SELECT pg_catalog.pg_logical_emit_message(t, p, c)';`

func TestChangesBetweenAChunkAndItsMarker(t *testing.T) {
	for statements, want := range map[string]string{
		"UPDATE a SET n = 1, big = '' WHERE id = 1":   "update:1 snapshot:2 snapshot:3 snapshot:4",
		"DELETE FROM a WHERE id = 2":                  "delete:2 snapshot:1 snapshot:3 snapshot:4",
		"TRUNCATE a":                                  "truncate:",
		"UPDATE a SET n = 1 WHERE id = 1":             "update:1 snapshot:1 snapshot:2 snapshot:3 snapshot:4",
		"UPDATE a SET id = 0 WHERE id = 4":            "delete:4 insert:0 snapshot:1 snapshot:2 snapshot:0 snapshot:3",
		"UPDATE a SET id = 9 WHERE id = 1":            "delete:1 insert:9 snapshot:2 snapshot:9 snapshot:3 snapshot:4",
		"INSERT INTO a VALUES (0, 0, ''), (5, 0, '')": "insert:0 insert:5 snapshot:1 snapshot:2 snapshot:3 snapshot:4",
	} {
		onWAL(t, gatedMarker+"CREATE TABLE a (id int PRIMARY KEY, n int, big text); INSERT INTO a SELECT id, 0, "+toasted+" FROM generate_series(1, 4) id", func(w *wal) {
			config := changesOf("a")
			config.BatchSize, config.URL = 2, w.URL+"&search_path=public,pg_catalog"
			w.begin(config, relay.Earliest)
			events := append(w.holdChunk(statements), w.catchUp()...)
			var got []string
			for _, event := range events {
				got = append(got, event.Type+":"+event.AggregateID)
			}
			if strings.Join(got, " ") != want {
				w.t.Fatalf("after %s: %s, want %s", statements, got, want)
			}
			expectRising(w.t, events)
			w.expectRebuilt("a", events)
		})
	}
}

func TestSnapshotWaitsForACommitThatIsNotVisibleYet(t *testing.T) {
	server := testbed.Own(testbed.StartPostgres("synchronous_commit=local", "synchronous_standby_names=absent"))(t)
	w := newWAL(t, testbed.NewDatabase(t, server))
	w.Exec("CREATE TABLE a (id int PRIMARY KEY, n int); INSERT INTO a VALUES (1, 0), (2, 0), (3, 0)")
	config := changesOf("a")
	config.BatchSize = 1
	w.begin(config, relay.Earliest)
	committed := make(chan error)
	go func() {
		committed <- testbed.Exec(w.URL, "SET synchronous_commit = on; UPDATE a SET n = 1 WHERE id = 3")
	}()
	const waiting = " FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
	testkit.Eventually(t, "the commit waits", func() bool { return w.Number("SELECT count(*)"+waiting) == 1 })

	events := append(w.some(), w.some()...)
	// A restart does not forget it.
	w.close()
	for range 2 {
		events = append(events, w.next()...)
	}
	if names(events) != "update snapshot" {
		t.Fatalf("read %s while the update was invisible", names(events))
	}
	w.Exec("SELECT pg_cancel_backend(pid)" + waiting)
	testkit.Check(t, <-committed)
	w.expectRebuilt("a", append(events, w.catchUp()...))
}

func TestTableThatJoinsGetsASnapshot(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)", func(w *wal) {
		w.begin(changesOf("a"), relay.Earliest)
		w.expect("snapshot")
		w.configure(changesOf("b", "a"))
		expectRefusal(w.t, w.tryOpen(), "run `relay init`")

		// This row is in neither the WAL's stream nor a snapshot taken before it commits.
		early := w.Session()
		early.Exec("BEGIN; INSERT INTO b VALUES (2)")
		testkit.Must(w.trySetUp(changesOf("b", "a")))(w.t)
		events := append(w.next(), w.next()...)
		early.Exec("COMMIT")
		w.expectRebuilt("b", append(events, w.catchUp()...))

		w.close()
		w.configure(changesOf("b"))
		w.Exec("INSERT INTO a VALUES (3); INSERT INTO b VALUES (3)")
		w.expect("insert")
	})
}

func TestSnapshotResumesAndHoldsNothingOpen(t *testing.T) {
	onWAL(t, `CREATE TABLE a (k text, id int, PRIMARY KEY (id, k)) PARTITION BY HASH (id);
		CREATE TABLE p0 PARTITION OF a FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE p1 PARTITION OF a FOR VALUES WITH (MODULUS 2, REMAINDER 1);
		INSERT INTO a SELECT k, id FROM generate_series(1, 10) id, unnest(ARRAY['', 'it''s', '\']) k`, func(w *wal) {
		config := changesOf("a")
		config.BatchSize = 7
		w.begin(config, relay.Earliest)
		from := w.at
		abandoned := w.some()
		w.close()
		w.at = from
		events := w.some()
		if events[6].ID != abandoned[6].ID || events[6].Mark != abandoned[6].Mark {
			w.t.Error("a row that was read again has another id or mark")
		}
		if w.metric("relay_snapshot_rows") != 7 || w.metric("relay_snapshot_running") != 1 {
			w.t.Error("no progress shows")
		}
		w.Exec("SET lock_timeout = '5s'; BEGIN; LOCK a; COMMIT")
		w.close()
		if events = append(events, w.catchUp()...); len(events) != 30 || w.metric("relay_snapshot_running") != 0 {
			w.t.Fatal(len(events))
		}
		w.expectRebuilt("a", events)
	})
}

func TestKeyThatIsRetypedStartsTheSnapshotOver(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a SELECT generate_series(1, 100)", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "changes", Tables: []string{"a"}, BatchSize: 5}, relay.Earliest)
		w.some()
		w.Exec("ALTER TABLE a ALTER id TYPE text")
		w.expectRebuilt("a", w.catchUp())
	})
}

func TestRandomWritesDuringASnapshot(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, n int, big text); INSERT INTO a SELECT id, 0, id || "+toasted+" FROM generate_series(1, 200) id", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "changes", Tables: []string{"a"}, BatchSize: 5}, relay.Earliest)
		writer, stop, stopped := w.Session(), make(chan struct{}), make(chan struct{})
		go func() {
			defer close(stopped)
			for random := rand.New(rand.NewPCG(1, 2)); ; {
				select {
				case <-stop:
					return
				default:
				}
				_, err := writer.Conn.Exec(w.t.Context(), fmt.Sprintf([]string{
					"UPDATE a SET n = n + 1 WHERE id %% 20 = %d %% 20", "UPDATE a SET n = n + 1, big = n WHERE id = %d", "DELETE FROM a WHERE id = %d AND n %% 9 = 0",
					"INSERT INTO a VALUES (%d, 0, " + toasted + ") ON CONFLICT DO NOTHING",
				}[random.IntN(4)], random.IntN(220)))
				if err != nil {
					w.t.Error(err)
				}
			}
		}()
		var events []*relay.Event
		for round := 0; round == 0 || strings.Contains(string(w.at), `"scan"`); round++ {
			if events = append(events, w.next()...); round%15 == 14 {
				w.close()
			}
		}
		close(stop)
		<-stopped
		w.expectRebuilt("a", append(events, w.catchUp()...))
	})
}
