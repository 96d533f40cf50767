package postgres_test

import (
	"errors"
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

const migratedOutbox = `CREATE TABLE outbox (seq bigserial PRIMARY KEY, id text, aggregate_type text, aggregate_id text, event_type text, payload text, headers jsonb,
	created_at timestamptz, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), processed_at timestamptz, note text)`

// outboxModes are the WAL and each way of polling.
var outboxModes = []string{"wal", "cursor", "delete", "mark"}

// removals stand in for the route, which removes a row once its event is settled.
var removals = map[string]string{"delete": "DELETE FROM outbox", "mark": "UPDATE outbox SET processed_at = now()"}

// outboxRoute reads an outbox in one of the outboxModes. It has the events that a consumer would have.
type outboxRoute struct {
	*wal
	mode   string
	source managedSource
	got    []string
}

func newOutboxRoute(t *testing.T, mode string) *outboxRoute {
	r := &outboxRoute{wal: newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t))), mode: mode}
	r.Exec(migratedOutbox)
	r.use(postgres.Columns{})
	if testkit.Must(r.source.Setup(t.Context(), []string{r.route}))(t); mode == "wal" {
		r.at = testkit.Must(r.wal.source.Start(t.Context(), r.route, relay.Latest))(t)
	} else {
		r.at = testkit.Must(r.source.Start(t.Context(), "", relay.Earliest))(t)
	}
	return r
}

// use restarts the route with another config.
func (r *outboxRoute) use(columns postgres.Columns) {
	if r.close(); r.mode == "wal" {
		r.configure(postgres.WALConfig{Columns: columns})
		r.source = r.wal.source
		return
	}
	r.source = managed(testkit.Must(postgres.NewPoll(postgres.PollConfig{URL: r.URL, Columns: columns, Progress: r.mode, PollInterval: time.Millisecond}))(r.t))
	r.wal.source = r.source
}

// eventRow has the values of the first columns after seq, and eventText is the event that they make.
func eventRow(n int) string {
	return fmt.Sprintf(`'i%[1]d', 't%[1]d', 'k%[1]d', 'e%[1]d', 'p%[1]d', '{"h": "%[1]d"}', to_timestamp(%[1]d)`, n)
}

func eventText(n int) string {
	return fmt.Sprintf("i%[1]d t%[1]d k%[1]d e%[1]d p%[1]d [{h %[1]d}] %[1]d <nil>", n)
}

// insertEvent takes pairs of a column's first name and the name to write to.
func insertEvent(n int, renames ...string) string {
	columns := strings.NewReplacer(renames...).Replace("(id, aggregate_type, aggregate_id, event_type, payload, headers, created_at)")
	return fmt.Sprintf("INSERT INTO outbox %s VALUES (%s);", columns, eventRow(n))
}

// readUpTo reads until the consumer has so many events, or the route halts. It restarts the route after any other error, as the daemon does.
func (r *outboxRoute) readUpTo(count int) (halt error) {
	r.t.Helper()
	testkit.Eventually(r.t, "the route has its events or halts", func() bool {
		events, err := r.tryNext()
		for _, e := range events {
			if removal := removals[r.mode]; removal != "" {
				r.Exec(fmt.Sprint(removal, " WHERE seq = ", e.Mark.Minor))
			}
			if text := fmt.Sprintln(e.ID, e.AggregateType, e.AggregateID, e.Type, string(e.Payload), e.Headers, e.Time.Unix(), e.Err()); !slices.Contains(r.got, strings.TrimSpace(text)) {
				r.got = append(r.got, strings.TrimSpace(text))
			}
		}
		if err != nil {
			if r.close(); errors.Is(err, relay.ErrGap) || relay.ResultOf(err).Outcome == relay.Misconfigured {
				halt = err
			}
		}
		return halt != nil || len(r.got) >= count
	})
	return halt
}

func (r *outboxRoute) expectEvents(count int) {
	r.t.Helper()
	testkit.Check(r.t, r.readUpTo(count))
	for n, got := range r.got {
		if got != eventText(n+1) {
			r.t.Fatalf("event %d is %q", n+1, got)
		}
	}
}

// inEachOutboxMode runs the test on a route that has read its first event. The route is running or has stopped.
func inEachOutboxMode(t *testing.T, modes []string, test func(*outboxRoute)) {
	t.Parallel()
	for _, mode := range modes {
		for _, state := range []string{"running", "stopped"} {
			t.Run(mode+"/"+state, func(t *testing.T) {
				t.Parallel()
				r := newOutboxRoute(t, mode)
				r.Exec(insertEvent(1))
				if r.expectEvents(1); state == "stopped" {
					r.close()
				}
				test(r)
			})
		}
	}
}

func renameColumn(from, to string) string {
	return "ALTER TABLE outbox RENAME " + from + " TO " + to + ";"
}

func TestRenamedOutboxColumnHaltsUntilTheConfigNamesIt(t *testing.T) {
	inEachOutboxMode(t, outboxModes, func(r *outboxRoute) {
		var columns postgres.Columns
		var renames []string
		stopped := r.reader == nil
		for i, renamed := range []struct {
			from    string
			setting *string
		}{{"payload", &columns.Payload}, {"headers", &columns.Headers}, {"created_at", &columns.CreatedAt}, {"aggregate_type", &columns.AggregateType}, {"id", &columns.ID}} {
			n, to := 2*i+2, fmt.Sprint("c", i)
			before := insertEvent(n, renames...)
			if renames = append(renames, renamed.from+",", to+",", renamed.from+")", to+")"); renamed.from == "id" {
				renames = append(renames[:len(renames)-4], "(id,", "("+to+",")
			}
			if stopped {
				r.close()
			}
			r.Exec(before + renameColumn(renamed.from, to) + insertEvent(n+1, renames...))
			expectRefusal(r.t, r.readUpTo(n+1), fmt.Sprintf("renamed its column %q to %q", renamed.from, to), "columns."+renamed.from)
			*renamed.setting = to
			r.use(columns)
			r.expectEvents(n + 1)
		}
	})
}

func TestSwappedOutboxColumnsHalt(t *testing.T) {
	swap := renameColumn("payload", "spare") + renameColumn("event_type", "payload") + renameColumn("spare", "event_type")
	inEachOutboxMode(t, outboxModes[:3], func(r *outboxRoute) {
		r.Exec(insertEvent(2) + swap + insertEvent(3, "payload", "event_type", "event_type", "payload"))
		expectRefusal(r.t, r.readUpTo(3), `set columns.payload to "event_type"`)
		r.use(postgres.Columns{Payload: "event_type", EventType: "payload"})
		r.expectEvents(3)
	})
}

func TestOutboxColumnReplacedByACopy(t *testing.T) {
	inEachOutboxMode(t, outboxModes[:3], func(r *outboxRoute) {
		r.Exec(insertEvent(2))
		r.Exec("ALTER TABLE outbox ADD body text;" + insertEvent(3) + insertEvent(4, "payload", "body"))
		r.Exec("UPDATE outbox SET body = coalesce(body, payload)")
		r.Exec("ALTER TABLE outbox DROP payload;" + insertEvent(5, "payload", "body"))
		r.Exec(renameColumn("body", "payload") + insertEvent(6))
		r.expectEvents(6)
	})
}

func TestOutboxColumnDroppedAndAdded(t *testing.T) {
	inEachOutboxMode(t, outboxModes, func(r *outboxRoute) {
		r.Exec(insertEvent(2))
		r.Exec("ALTER TABLE outbox DROP payload, ADD payload text DEFAULT '{}'")
		if r.Exec(insertEvent(3)); r.mode != "wal" {
			// Only the WAL still has the value.
			expectRefusal(r.t, r.readUpTo(3), "copy their values")
			r.Exec("UPDATE outbox SET payload = 'p' || seq")
		}
		r.expectEvents(3)
	})
}

func TestDroppedOutboxColumnHaltsUntilThatIsAccepted(t *testing.T) {
	t.Parallel()
	for _, mode := range outboxModes[:3] {
		// The route has never run, so only `init` has seen the column.
		r := newOutboxRoute(t, mode)
		r.Exec(insertEvent(1) + "ALTER TABLE outbox DROP headers")
		expectRefusal(t, r.readUpTo(1), `no longer has its column "headers"`, "columns.accept_changes")
		r.use(postgres.Columns{AcceptChanges: []string{"headers"}})
		if testkit.Check(t, r.readUpTo(1)); (r.got[0] == eventText(1)) != (mode == "wal") {
			t.Errorf("%s gave %s", mode, r.got[0])
		}
		r.close()
		testkit.Must(r.source.Teardown(t.Context(), r.route))(t)
		if r.Number("SELECT count(*) FROM relay.horizons WHERE origin LIKE '@column%'") != 0 {
			t.Error("a teardown left the records of columns")
		}
	}
}

func TestOutboxColumnAddedWhileRunningIsRead(t *testing.T) {
	t.Parallel()
	r := newOutboxRoute(t, "cursor")
	r.Exec("ALTER TABLE outbox DROP headers")
	r.use(postgres.Columns{AcceptChanges: []string{"headers"}})
	r.next()
	r.Exec("ALTER TABLE outbox ADD headers jsonb;" + insertEvent(1))
	r.expectEvents(1)
}

func TestRenamedOrderAndMarkColumnsAreNoGap(t *testing.T) {
	t.Parallel()
	r := newOutboxRoute(t, "mark")
	r.Exec(insertEvent(1) + renameColumn("seq", "n") + renameColumn("processed_at", "sent_at"))
	r.use(postgres.Columns{Seq: "n", ProcessedAt: "sent_at"})
	testkit.Check(t, r.tryOpen())
}

const partitionedBySent = `
	CREATE TABLE outbox (id bigserial, aggregate_type text, aggregate_id text, event_type text, payload text, sent bool NOT NULL DEFAULT false%s) PARTITION BY LIST (sent);
	CREATE TABLE unsent PARTITION OF outbox FOR VALUES IN (false); CREATE TABLE done PARTITION OF outbox FOR VALUES IN (true);`

func TestRowMovedToAnotherPartitionIsSentOnce(t *testing.T) {
	t.Parallel()
	for _, table := range []string{
		fmt.Sprintf(partitionedBySent, ", PRIMARY KEY (id, sent)"),
		fmt.Sprintf(partitionedBySent, "") + "ALTER TABLE unsent REPLICA IDENTITY FULL",
	} {
		onWAL(t, table, func(w *wal) {
			w.batchBytes = 1
			w.begin(postgres.WALConfig{}, relay.Latest)
			w.Exec(insert("a", "b"))
			w.Exec("UPDATE outbox SET sent = true")
			w.Exec(insert("c") + "UPDATE outbox SET sent = true;" + insert("d") + "DELETE FROM outbox;" + insert("e"))
			w.Exec("DELETE FROM outbox; INSERT INTO outbox (aggregate_id, event_type, sent) VALUES ('1', 'f', true)")
			var events []*relay.Event
			for len(events) < 6 {
				events = append(events, w.some()...)
				w.close()
			}
			if got := names(append(events, w.catchUp()...)); got != "a b c d e f" {
				w.t.Error(got)
			}
			w.close()
			if testkit.Must(w.source.Teardown(w.t.Context(), w.route))(w.t); w.Number("SELECT count(*) FROM pg_publication") != 0 {
				w.t.Error("a teardown left a publication")
			}
		})
	}
}

func TestSlotOlderThanThePublicationOfDeletesIsStillRead(t *testing.T) {
	onWAL(t, fmt.Sprintf(partitionedBySent, ""), func(w *wal) {
		if advice := testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t); !strings.Contains(advice, "no replica identity") {
			w.t.Errorf("the advice is %q", advice)
		}
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.Exec(insert("a") + "DELETE FROM outbox; ALTER TABLE outbox ADD PRIMARY KEY (id, sent)")
		testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t)
		w.expect("a")
		w.Exec(insert("b") + "UPDATE outbox SET sent = true")
		w.expect("b")
	})
}
