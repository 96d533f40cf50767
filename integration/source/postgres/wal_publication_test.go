package postgres_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// unpublished runs the statements while the route's publication leaves inserts out.
func (w *wal) unpublished(statements string) {
	w.Exec("ALTER PUBLICATION " + w.slot() + " SET (publish = 'delete')")
	w.Exec(statements)
	w.Exec("ALTER PUBLICATION " + w.slot() + " SET (publish = 'insert')")
}

func TestPublicationThatWasAlteredAndPutBackIsAGap(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		for _, change := range [][3]string{
			{"SET (publish = 'delete')", "SET (publish = 'insert')", "put back"},
			{"SET (publish_via_partition_root = false)", "SET (publish_via_partition_root = true)", "put back"},
			{"SET TABLE outbox WHERE (seq < 0)", "SET TABLE outbox", "left publication"},
			{"SET TABLE outbox (seq)", "SET TABLE outbox", "left publication"},
		} {
			alter := "ALTER PUBLICATION " + w.slot() + " "
			w.expect("")
			w.close()
			w.Exec(alter + change[0])
			w.Exec(insert("lost"))
			w.Exec(alter + change[1])
			w.expectGap(change[2])
			w.restart(relay.Latest)
		}
		// One transaction hides the change from a running reader.
		w.expect("")
		w.Exec(fmt.Sprintf("ALTER PUBLICATION %[1]s SET (publish = ''); %[2]s ALTER PUBLICATION %[1]s SET (publish = 'insert')", w.slot(), insert("lost")))
		w.expectGap("put back")
	})
}

func TestPublicationThatWasAlteredBeforeTheFirstRunIsAGap(t *testing.T) {
	for _, printed := range []bool{false, true} {
		onWAL(t, "", func(w *wal) {
			if w.configure(postgres.WALConfig{}); printed {
				for _, step := range strings.SplitAfter(w.source.SetupSQL([]string{w.route}), "COMMIT;\n") {
					w.Exec(step)
				}
			} else {
				testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
			}
			w.unpublished(insert("lost"))
			_, err := w.source.Start(w.t.Context(), w.route, relay.Latest)
			expectRefusal(w.t, err, "put back")
		})
	}
}

func TestUpkeepOfAPublicationIsNoGap(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.Exec("VACUUM FREEZE pg_publication")
		w.Exec("VACUUM FULL pg_publication")
		testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
		// A reset that is not stored leaves the checkpoint usable.
		testkit.Must(w.source.Features().Restart(w.t.Context(), w.route, relay.Latest, func() error { return nil }))(w.t)
		w.Exec(insert("a"))
		w.expect("a")

		w.Exec("ALTER PUBLICATION " + w.slot() + " OWNER TO pg_monitor")
		owner := fmt.Sprintf(`"owner":%d}`, w.Number("SELECT 'pg_monitor'::regrole::bigint"))
		testkit.Eventually(w.t, "the position has the new owner", func() bool { w.next(); return strings.Contains(string(w.at), owner) })
		w.close()
		w.Exec("ALTER PUBLICATION " + w.slot() + " OWNER TO CURRENT_USER")
		w.expect("")
		w.close()

		// The first release stores no version of the row.
		w.at = relay.Position(testbed.Column[string](w.Database, fmt.Sprintf("SELECT ('%s'::jsonb - 'publication_row')::text", w.at))[0])
		w.expect("")
		w.close()
		w.unpublished(insert("lost"))
		w.expectGap("put back")
	})
}

// expectInOrder reads with one reader, and then again with a new reader after each batch that has events.
func (w *wal) expectInOrder(want string) {
	w.t.Helper()
	from := w.at
	events := w.expect(want)
	for i, event := range events[1:] {
		if event.Sequence <= events[i].Sequence {
			w.t.Errorf("the sequence of %s does not rise", event.Type)
		}
	}
	var again []*relay.Event
	for w.at, w.batchBytes = from, 1; len(again) < len(events); {
		w.close()
		again = append(again, w.some()...)
	}
	if !slices.EqualFunc(events, again, func(a, b *relay.Event) bool { return a.ID == b.ID && a.Sequence == b.Sequence && a.Mark == b.Mark }) {
		w.t.Errorf("with restarts, read [%s] or other sequences, want [%s]", names(again), want)
	}
	w.expect("")
}

func TestResetMergesUnpublishedRowsWithTheSlotsEvents(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("v1"))
		w.deliver("v1")
		w.close()
		w.Exec(insert("v2") + insert("v3"))
		w.unpublished(insert("v4") + insert("v5"))
		w.Exec(insert("v6"))
		w.unpublished(insert("v7"))
		w.Exec("DELETE FROM outbox WHERE event_type IN ('v2', 'v6')")
		w.restart(relay.Earliest)
		w.restart(relay.Earliest)
		w.Exec(insert("v8"))
		w.expectInOrder("v1 v2 v3 v4 v5 v6 v7 v8")
	})
}

func TestResetSendsAReplacedTablesEventsFirst(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("v1") + insert("v2"))
		w.Exec(replaceOutbox)
		w.Exec(insert("v3"))
		w.restart(relay.Earliest)
		w.Exec(insert("v4"))
		w.expectInOrder("v1 v2 v3 v4")
	})
}

func TestPrintedScriptIsNoGapForOtherCaptures(t *testing.T) {
	for want, config := range map[string]postgres.WALConfig{"insert": changesOf("a"), "": {Capture: "messages"}} {
		onWAL(t, "CREATE TABLE a (id int PRIMARY KEY)", func(w *wal) {
			w.configure(config)
			for _, step := range strings.SplitAfter(w.source.SetupSQL([]string{w.route}), "COMMIT;\n") {
				w.Exec(step)
			}
			w.Exec("INSERT INTO a VALUES (1)")
			w.begin(config, relay.Latest)
			w.expect(want)
		})
	}
}
