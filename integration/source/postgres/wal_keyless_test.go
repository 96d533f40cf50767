package postgres_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const keylessTable = "CREATE TABLE a (n int, body text); ALTER TABLE a REPLICA IDENTITY FULL;"

// expectSameRows applies the events as a consumer of a table without a key would, and compares the result with the table.
func (w *wal) expectSameRows(events []*relay.Event) {
	w.t.Helper()
	var rows []string
	ids, marks := map[string]bool{}, map[relay.Mark]bool{}
	for _, event := range events {
		testkit.Check(w.t, event.Err())
		if ids[event.ID] || marks[event.Mark] {
			w.t.Fatalf("%+v has the id or mark of an earlier event", event)
		}
		ids[event.ID], marks[event.Mark] = true, true
		var change struct{ Before, After json.RawMessage }
		testkit.Check(w.t, json.Unmarshal(event.Payload, &change))
		if event.Type == "truncate" {
			rows = nil
		}
		if at := slices.Index(rows, string(change.Before)); at >= 0 {
			rows = slices.Delete(rows, at, at+1)
		}
		if string(change.After) != "null" {
			rows = append(rows, string(change.After))
		}
	}
	expectRising(w.t, events)
	want := testbed.Column[string](w.Database, "SELECT row_to_json(a)::text FROM a")
	slices.Sort(rows)
	if slices.Sort(want); !slices.Equal(rows, want) {
		w.t.Fatalf("the consumer has %d rows, %.500s, and the table %d, %.500s", len(rows), strings.Join(rows, ""), len(want), strings.Join(want, ""))
	}
}

func TestKeylessTableIsOneAggregate(t *testing.T) {
	onWAL(t, keylessTable+"INSERT INTO a VALUES (1, NULL), (1, NULL)", func(w *wal) {
		w.begin(changesOf("a"), relay.Earliest)
		const one, two = `{"n":1,"body":null}`, `{"n":2,"body":null}`
		w.expectChanges(`snapshot a {"before":null,"after":`+one+`}`, `snapshot a {"before":null,"after":`+one+`}`)
		beforeChanges := w.at
		w.Exec("INSERT INTO a VALUES (2); DELETE FROM a WHERE n = 2; UPDATE a SET n = 2 WHERE ctid = '(0,1)'")
		w.expectChanges(`insert a {"before":null,"after":`+two+`}`, `delete a {"before":`+two+`,"after":null}`, `update a {"before":`+one+`,"after":`+two+`}`)

		w.close()
		w.source = managed(format.TypedChanges(w.source.Source, "app"))
		w.at = beforeChanges
		for _, event := range w.expect("insert delete update") {
			if format.Render(event).Headers[0] != (relay.Header{Name: "__relay.key"}) {
				w.t.Errorf("%+v should have a null key", event)
			}
		}
	})
}

func TestKeylessSnapshotResumesAndSendsEachRowOnce(t *testing.T) {
	const partitioned = `CREATE TABLE a (n int, body text) PARTITION BY HASH (n);
		CREATE TABLE a0 PARTITION OF a FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE a1 PARTITION OF a FOR VALUES WITH (MODULUS 2, REMAINDER 1);
		ALTER TABLE a REPLICA IDENTITY FULL; ALTER TABLE a0 REPLICA IDENTITY FULL; ALTER TABLE a1 REPLICA IDENTITY FULL;`
	// Each row has two copies, and a run of empty blocks lies in the middle.
	const fill = "INSERT INTO a SELECT n / 3, repeat('x', 500) FROM generate_series(3, 1502) n; DELETE FROM a WHERE n BETWEEN 41 AND 460"
	for _, create := range []string{keylessTable, partitioned} {
		onWAL(t, create+fill, func(w *wal) {
			config := changesOf("a")
			config.BatchSize = 50
			w.begin(config, relay.Earliest)
			var events []*relay.Event
			for round := 1; round <= 4; round++ {
				w.Exec(fmt.Sprintf(`INSERT INTO a VALUES (%[1]d, repeat('x', 500)), (470, repeat('x', 500));
					UPDATE a SET body = 'changed' WHERE n IN (10 + %[1]d, 480 + %[1]d); DELETE FROM a WHERE n IN (20 + %[1]d, 490 + %[1]d)`, round))
				testkit.Eventually(w.t, "a chunk arrives", func() bool {
					batch := w.next()
					events = append(events, batch...)
					return strings.Contains(names(batch), "snapshot")
				})
				w.close()
			}
			w.expectSameRows(append(events, w.catchUp()...))
		})
	}
}

func TestKeylessSnapshotAfterTheTableWasRewritten(t *testing.T) {
	for _, statements := range []string{"ALTER TABLE a ALTER n TYPE bigint", "TRUNCATE a; INSERT INTO a VALUES (2), (2)"} {
		onWAL(t, keylessTable+"INSERT INTO a VALUES (1), (1)", func(w *wal) {
			testkit.Must(w.trySetUp(changesOf("a")))(w.t)
			w.Exec(statements)
			w.begin(changesOf("a"), relay.Earliest)
			w.expectSameRows(w.catchUp())
		})
	}
}

func TestKeylessSnapshotStartsAgainWhenRowsMove(t *testing.T) {
	onWAL(t, keylessTable+"INSERT INTO a SELECT generate_series(1, 6); DELETE FROM a WHERE n < 3", func(w *wal) {
		config := changesOf("a")
		config.BatchSize = 2
		w.begin(config, relay.Earliest)
		w.some()
		w.Exec("CREATE INDEX backwards ON a (n DESC); CLUSTER a USING backwards")
		w.expectSameRows(w.catchUp())
	})
}

func TestKeylessTableThatJoinsLate(t *testing.T) {
	onWAL(t, keylessTable+"CREATE TABLE b (id int PRIMARY KEY)", func(w *wal) {
		testkit.Must(w.trySetUp(changesOf("b")))(w.t)
		w.Exec("INSERT INTO a VALUES (1), (1)") // The slot is older than these rows, and does not have them.
		w.begin(changesOf("a", "b"), relay.Earliest)
		w.Exec("INSERT INTO a VALUES (2)")
		testkit.Check(w.t, w.tryOpen())
		w.Exec("DELETE FROM a WHERE n = 2; INSERT INTO a VALUES (1)")
		w.expectSameRows(w.catchUp())
	})
}
