package postgres_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// valueTable makes an outbox that every way of reading accepts.
func valueTable(columns string) string {
	return `CREATE TABLE outbox (seq bigserial PRIMARY KEY, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), processed_at timestamptz, ` + columns + `);`
}

// newDatabaseWith takes options of CREATE DATABASE.
func newDatabaseWith(t *testing.T, server *testbed.Postgres, options string) *testbed.Database {
	database := testbed.NewDatabase(t, server)
	testkit.Check(t, testbed.Exec(server.URL("postgres"), "DROP DATABASE "+database.Name))
	testkit.Check(t, testbed.Exec(server.URL("postgres"), "CREATE DATABASE "+database.Name+" TEMPLATE template0 "+options))
	database.URL += "&client_encoding=UTF8"
	return database
}

// readEveryWay runs the inserts on a valueTable, and returns its events by the way in which they were read. It alters the table.
func readEveryWay(t *testing.T, database *testbed.Database, columns postgres.Columns, inserts string) map[string][]*relay.Event {
	t.Helper()
	w := newWAL(t, database)
	w.begin(postgres.WALConfig{Columns: columns}, relay.Latest)
	w.Exec(inserts)
	events := map[string][]*relay.Event{"stream": w.catchUp()}
	w.close()
	w.route = "app/later"
	w.begin(postgres.WALConfig{Columns: columns}, relay.Earliest)
	events["backfill"] = w.catchUp()
	w.close()

	o := &outbox{Database: database, t: t, batchBytes: 4 << 20}
	for _, progress := range []string{"cursor", "delete", "mark"} {
		o.configure(postgres.PollConfig{Columns: columns, Progress: progress})
		r := o.open(o.locate(relay.Earliest))
		events[progress] = r.catchUp()
		r.Close()
	}

	w.Exec("ALTER TABLE outbox DROP txid CASCADE")
	w.route = "app/other"
	w.begin(postgres.WALConfig{Columns: columns, Backfill: true}, relay.Earliest)
	events["backfill by key"] = w.catchUp()
	return events
}

// expectEveryWay compares what show says of each event.
func expectEveryWay(t *testing.T, events map[string][]*relay.Event, show func(*relay.Event) string, want ...string) {
	t.Helper()
	for way, read := range events {
		if len(read) != len(want) {
			t.Errorf("%s: %d events, want %d", way, len(read), len(want))
			continue
		}
		for i, event := range read {
			if got := show(event); got != want[i] {
				t.Errorf("%s, row %d:\ngot  %s\nwant %s\ndefect %v", way, i+1, got, want[i], event.Err())
			}
		}
	}
}

// showTime says "now" for the time of reading or of the commit.
func showTime(event *relay.Event) string {
	if event.Fault != nil {
		return "parked"
	}
	if time.Since(event.Time).Abs() < 30*time.Minute {
		return "now"
	}
	return event.Time.UTC().Format(time.RFC3339Nano)
}

func showEvent(e *relay.Event) string {
	return fmt.Sprintf("%q %q %q %q %q null=%t %q %s", e.ID, e.AggregateType, e.AggregateID, e.Type, e.Payload, e.Payload == nil, e.Headers, showTime(e))
}
