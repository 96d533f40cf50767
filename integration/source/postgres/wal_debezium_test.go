package postgres_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestTakingOverBeginsExactlyAtTheOtherSlot(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (0)", func(w *wal) {
		config, other := changesOf("a"), "other_"+w.Name
		config.TakeOver = other
		refused := func(fix string) {
			w.t.Helper()
			_, err := w.source.Start(w.t.Context(), walRoute, relay.Earliest)
			expectRefusal(w.t, err, fix)
		}
		w.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", other))
		w.Exec("INSERT INTO a VALUES (1)")
		testkit.Must(w.trySetUp(config))(w.t)
		refused("would lose what lies between")

		// One transaction is open across the other slot's position.
		straddler := w.Session()
		straddler.Exec("BEGIN; INSERT INTO a VALUES (3)")
		w.Exec("INSERT INTO a VALUES (2)")
		w.Exec(fmt.Sprintf("SELECT pg_replication_slot_advance('%s', pg_current_wal_flush_lsn())", other))
		straddler.Exec("COMMIT; INSERT INTO a VALUES (4)")
		w.begin(config, relay.Earliest)
		w.expectChanges(`insert 3 {"before":null,"after":{"id":3}}`, `insert 4 {"before":null,"after":{"id":4}}`)

		w.Exec(fmt.Sprintf("SELECT pg_drop_replication_slot('%s')", other))
		refused("correct take_over")
	})
}

func TestTakingOverRefusesATableThatJoinedLate(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)", func(w *wal) {
		config, other := changesOf("a"), "other_"+w.Name
		config.TakeOver = other
		testkit.Must(w.trySetUp(config))(w.t)
		w.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", other))
		defer w.Exec(fmt.Sprintf("SELECT pg_drop_replication_slot('%s')", other))
		w.Exec("INSERT INTO b VALUES (1)") // After the other slot's position, and not yet published for the route.
		config.Tables = []string{"a", "b"}
		testkit.Must(w.trySetUp(config))(w.t)
		_, err := w.source.Start(w.t.Context(), walRoute, relay.Earliest)
		expectRefusal(w.t, err, "table b was added after")
	})
}

func TestEnvelopesResumeAtEveryPositionAndKeepTheirIDs(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY)", func(w *wal) {
		w.batchBytes = 1
		w.begin(changesOf("a"), relay.Latest)
		w.Exec("INSERT INTO a VALUES (1), (2); UPDATE a SET id = 3 WHERE id = 1; DELETE FROM a")
		first := w.at
		plain := w.catchUp()

		w.close()
		w.configure(changesOf("a"))
		w.source = managed(format.TypedChanges(w.source.Source, "app"))
		var events []*relay.Event
		for w.at = first; len(events) < 9; w.close() {
			events = append(events, w.some()...)
		}
		expectRising(w.t, events)
		var got []string
		marks, ids := map[relay.Mark]bool{}, map[string]bool{}
		for _, event := range events {
			got, marks[event.Mark], ids[event.ID] = append(got, event.Type+format.Render(event).Headers[0].Value), true, true
			if event.Type == "tombstone" {
				continue
			}
			if event.ID != plain[0].ID || event.Sequence != plain[0].Sequence {
				w.t.Errorf("%+v is %+v in the plain format", event, plain[0])
			}
			plain = plain[1:]
		}
		const want = `insert{"id":1} insert{"id":2} delete{"id":1} tombstone{"id":1} insert{"id":3} delete{"id":2} tombstone{"id":2} delete{"id":3} tombstone{"id":3}`
		if strings.Join(got, " ") != want || len(marks) != 9 || len(ids) != 9 {
			w.t.Errorf("read %s, with %d marks and %d ids", got, len(marks), len(ids))
		}
	})
}

func TestDeleteThatIsTooLargeKeepsItsTombstone(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, body text); ALTER TABLE a REPLICA IDENTITY FULL; INSERT INTO a VALUES (1, repeat('x', 5000))", func(w *wal) {
		config := changesOf("a")
		config.MaxEventSize = 1000
		w.begin(config, relay.Latest)
		w.close()
		w.source = managed(format.TypedChanges(w.source.Source, "app"))
		w.Exec("DELETE FROM a")
		events := w.expect("delete tombstone")
		if stub, tombstone := events[0], events[1]; stub.Ref() == "" || tombstone.Fault != nil || tombstone.AggregateID != "1" || format.Render(tombstone).Headers[0].Value != `{"id":1}` {
			w.t.Errorf("read %+v and %+v", stub, tombstone)
		}
	})
}

func TestDebeziumKeysAreChecked(t *testing.T) {
	for fix, config := range map[string]postgres.WALConfig{
		"topic_prefix: has no use with capture outbox": {TopicPrefix: "app"},
		"topic_prefix: use up to 200":                  {Capture: "changes", Tables: []string{"a"}, TopicPrefix: "my app"},
		"take_over: not a slot's name":                 {TakeOver: "My-Slot"},
	} {
		config.URL = "postgres://db/app"
		_, err := postgres.NewWAL(config)
		expectRefusal(t, err, fix)
	}
}
