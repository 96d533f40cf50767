package postgres_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestEachKindOfMark(t *testing.T) {
	t.Parallel()
	o, _, _ := existingTable(t, `CREATE TYPE status AS ENUM ('it''s \new', 'sent', 'failed')`, postgres.PollConfig{})
	for _, c := range []struct {
		column, marked, index string
		mark                  postgres.Mark
	}{
		{column: "timestamptz", marked: `"Sent" > now() - interval '1 hour'`, index: `"Sent" IS NULL`},
		{column: "timestamp", marked: `"Sent" IS NOT NULL`, index: `"Sent" IS NULL`},
		{column: "boolean NOT NULL DEFAULT false", marked: `"Sent"`, index: `NOT "Sent"`},
		{column: "boolean", marked: `"Sent"`, index: `"Sent" IS NOT TRUE`},
		{column: "smallint NOT NULL DEFAULT 0", marked: `"Sent" = 1`, index: `"Sent" = 0`},
		{column: "int", marked: `"Sent" = 1`, index: `coalesce("Sent", 0) = 0`},
		{`status DEFAULT 'it''s \new'`, `"Sent" = 'sent'`, `"Sent" = E'it''s \\new'`, postgres.Mark{Pending: `it's \new`, Processed: "sent"}},
	} {
		o.Exec(`DROP TABLE outbox; CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text, "Sent" ` + c.column + ");" + insert("a", "b"))
		config := postgres.PollConfig{Progress: "mark", Columns: postgres.Columns{ProcessedAt: "sent"}, Mark: c.mark}
		fix := "CREATE INDEX CONCURRENTLY ON public.outbox (id) WHERE " + c.index
		expectRefusal(t, errors.New(testkit.Must(o.trySetUp(config))(t)), fix)
		if o.Exec(fix); testkit.Must(o.trySetUp(config))(t) != "" {
			t.Errorf("%s: the index that was suggested does not serve", c.column)
		}
		r := o.openRoute()
		r.finish(r.expect("a b")[0])
		if o.openRoute().expect("b"); o.Number("SELECT count(*) FROM outbox WHERE "+c.marked) != 1 {
			t.Errorf("%s: no row has %s", c.column, c.marked)
		}
	}
}

func TestTableThatCannotKeepOrderIsNamedWithTheCure(t *testing.T) {
	t.Parallel()
	o, _, _ := existingTable(t, "CREATE SEQUENCE blocks INCREMENT 50; CREATE SEQUENCE hidden", postgres.PollConfig{})
	for columns, reason := range map[string]string{
		"id uuid PRIMARY KEY DEFAULT gen_random_uuid()":                                       "order of id, which is a uuid",
		"id uuid PRIMARY KEY DEFAULT gen_random_uuid(), created_at timestamptz DEFAULT now()": "order of created_at, which is a time",
		`id text PRIMARY KEY DEFAULT gen_random_uuid() || '"\,{'`:                             "order of id, which is a text",
		"id bigint PRIMARY KEY DEFAULT nextval('hidden'::text)":                               "is given by the writers",
		"id bigint PRIMARY KEY DEFAULT nextval('blocks')":                                     "steps by 50",
	} {
		o.Exec("DROP TABLE outbox; CREATE TABLE outbox (aggregate_type text, aggregate_id text, event_type text, payload text, " + columns + ");" + insertMany(100))
		advice := testkit.Must(o.trySetUp(postgres.PollConfig{Progress: "delete"}))(t)
		fix := "ALTER TABLE public.outbox ADD seq bigint GENERATED ALWAYS AS IDENTITY UNIQUE"
		expectRefusal(t, errors.New(advice), "cannot keep the order promise", reason, fix, "postgres-wal")

		r := o.openRoute()
		events := r.catchUp()
		for i := range events[1:] {
			if events[i].Sequence >= events[i+1].Sequence {
				t.Fatalf("%s: sequence %s is followed by %s", columns, events[i].Sequence, events[i+1].Sequence)
			}
		}
		if r.finish(events...); len(events) != 100 || o.Number("SELECT count(*) FROM outbox") != 0 {
			t.Errorf("%s: read %d rows, and not all are gone", columns, len(events))
		}
		o.Exec(fix + ";" + insert("a", "b", "c", "d", "e"))
		if advice := testkit.Must(o.trySetUp(postgres.PollConfig{Progress: "delete"}))(t); advice != "" {
			t.Errorf("%s, once fixed: %s", columns, advice)
		}
		o.openRoute().expect("a b c d e")
	}
}

func TestUnsafePendingTableIsRefusedWithTheCure(t *testing.T) {
	t.Parallel()
	o, _, _ := existingTable(t, plainOutbox+"CREATE ROLE marker LOGIN", postgres.PollConfig{Progress: "mark"})
	for _, c := range []struct {
		change, fix string
		config      postgres.PollConfig
	}{
		{change: "ALTER SEQUENCE outbox_id_seq CACHE 20", fix: "CACHE 1"},
		{change: "ALTER TABLE outbox DROP id", fix: "tells its rows apart"},
		{change: "ALTER TABLE outbox DROP payload", fix: "columns.payload"},
		{change: "ALTER TABLE outbox SET UNLOGGED", fix: "SET LOGGED"},
		{change: "ALTER TABLE outbox DROP processed_at", fix: "ADD processed_at timestamptz"},
		{change: "ALTER TABLE outbox ALTER processed_at SET NOT NULL", fix: "no row would be pending"},
		{change: "ALTER TABLE outbox ALTER processed_at TYPE text", fix: "say what its values mean"},
		{"", "cannot be marked", postgres.PollConfig{Mark: postgres.Mark{Pending: "epoch", Processed: "SENT"}}},
		{"", "for its events", postgres.PollConfig{Columns: postgres.Columns{ProcessedAt: "id"}}},
		{"ALTER TABLE outbox DROP processed_at, ADD processed_at boolean", "a row's age", postgres.PollConfig{Retention: time.Hour}},
		{"GRANT USAGE ON SCHEMA relay TO marker; GRANT ALL ON ALL TABLES IN SCHEMA relay TO marker; GRANT SELECT ON outbox TO marker",
			"permission denied for table outbox", postgres.PollConfig{URL: strings.Replace(o.URL, "postgres@", "marker@", 1)}},
	} {
		o.Exec("DROP TABLE outbox;" + plainOutbox + c.change)
		c.config.Progress = "mark"
		o.configure(c.config)
		from, err := o.source.Start(t.Context(), "", relay.Earliest)
		if err == nil {
			_, err = o.tryOpenRoute("route", from)
		}
		if expectRefusal(t, err, c.fix); relay.ResultOf(err).Outcome != relay.Misconfigured {
			t.Errorf("%v does not halt the route", err)
		}
	}
	// This is the grant in docs/reference/existing-tables.md.
	o.Exec("GRANT UPDATE (processed_at) ON outbox TO marker;" + insert("a"))
	r := o.openRoute()
	r.finish(r.expect("a")...)
	o.expectPending("")
}

func TestPartitionedPendingTable(t *testing.T) {
	t.Parallel()
	o, _, err := existingTable(t, `
		CREATE TABLE outbox (id bigserial, aggregate_type text, aggregate_id text, event_type text, payload text, processed_at timestamptz, note text,
			PRIMARY KEY (id, event_type)) PARTITION BY LIST (event_type);
		CREATE TABLE some_of PARTITION OF outbox FOR VALUES IN ('b');
		CREATE TABLE rest_of PARTITION OF outbox DEFAULT;`+insert("a", "b", "c"), postgres.PollConfig{Progress: "mark"})
	testkit.Check(t, err)
	r := o.openRoute()
	r.finish(r.expect("a b c")[:2]...)
	o.expectPending("c")
	expectRefusal(t, errors.New(testkit.Must(o.trySetUp(postgres.PollConfig{Progress: "delete"}))(t)), "without regard to its columns processed_at, note")
}

func TestInitMakesAnOutboxThatCanBeMarked(t *testing.T) {
	t.Parallel()
	o, advice, err := existingTable(t, "", postgres.PollConfig{Progress: "mark"})
	if advice != "" || err != nil {
		t.Fatal(advice, err)
	}
	o.Exec(insert("a"))
	r := o.openRoute()
	r.finish(r.expect("a")...)
	o.expectPending("")
}

func TestProgressKeysAreChecked(t *testing.T) {
	for problem, config := range map[string]postgres.PollConfig{
		"use cursor, delete or mark":       {Progress: "flag"},
		"columns.processed_at: has no use": {Progress: "delete", Columns: postgres.Columns{ProcessedAt: "sent"}},
		"mark: has no use":                 {Mark: postgres.Mark{Pending: "a", Processed: "b"}},
		"retention: has no use":            {Preset: "aws-sample", Retention: time.Hour},
		"two different values":             {Progress: "mark", Mark: postgres.Mark{Pending: "a"}},
	} {
		config.URL = "postgres://localhost/app"
		_, err := postgres.NewPoll(config)
		expectRefusal(t, err, problem)
	}
}

func TestAWSSamplePreset(t *testing.T) {
	t.Parallel()
	o, advice, err := existingTable(t, `CREATE TABLE flights_outbox (id bigint PRIMARY KEY, aggregate_id varchar(255), event_type varchar(255), payload json);
		INSERT INTO flights_outbox VALUES (52, '7', 'FLIGHT_BOOKED', '{"id":7}')`, postgres.PollConfig{Preset: "aws-sample"})
	testkit.Check(t, err)
	expectRefusal(t, errors.New(advice), "cannot keep the order promise", "Hibernate", "set columns.seq to seq")
	r := o.openRoute()
	event := r.expect("FLIGHT_BOOKED")[0]
	expectEvent(t, event, fmt.Sprintf(`52 flights_outbox/7 FLIGHT_BOOKED %s [] {"id":7}`, event.Time.Format(time.RFC3339Nano)))
	if r.finish(event); o.Number("SELECT count(*) FROM flights_outbox") != 0 {
		t.Error("the row was not deleted")
	}
}

func TestEventuatePreset(t *testing.T) {
	t.Parallel()
	const rows = `INSERT INTO eventuate.message (id, destination, headers, payload, creation_time) VALUES
		('000000e4729b9b57-0242ac1100020000', 'Order', '{"PARTITION_ID":"42","event-type":"Placed"}', '{"a":1}', 981173106007),
		('000000e4729b9b57-0242ac1100020001', 'replies', '{}', 'ok', 981173106007);`
	o, advice, err := existingTable(t, `CREATE SCHEMA eventuate;
		CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text NOT NULL, headers text NOT NULL, payload text NOT NULL,
			published smallint DEFAULT 0, creation_time bigint);
		CREATE INDEX ON eventuate.message (published, id);
		INSERT INTO eventuate.message VALUES ('sent', 'Order', '{}', '', 1);`+rows, postgres.PollConfig{Preset: "eventuate", Retention: time.Hour})
	if err != nil || !strings.Contains(advice, "cannot keep the order promise") || strings.Contains(advice, "INDEX") {
		t.Fatal(advice, err)
	}
	check := func(events []*relay.Event) {
		expectEvent(t, events[0], `000000e4729b9b57-0242ac1100020000 Order/42 Placed 2001-02-03T04:05:06.007Z [{PARTITION_ID 42} {event-type Placed}] `+
			`{"payload":"{\"a\":1}","headers":{"PARTITION_ID":"42","event-type":"Placed"}}`)
		expectEvent(t, events[1], `000000e4729b9b57-0242ac1100020001 replies/000000e4729b9b57-0242ac1100020001  2001-02-03T04:05:06.007Z [] {"payload":"ok","headers":{}}`)
		if events[0].Sequence >= events[1].Sequence {
			t.Errorf("sequence %s is followed by %s", events[0].Sequence, events[1].Sequence)
		}
	}
	r := o.openRoute()
	events := r.expect("Placed ")
	check(events)
	if r.finish(events...); o.Number("SELECT count(*) FROM eventuate.message WHERE published = 1") != 3 {
		t.Error("the rows were not marked")
	}
	o.expectPruned(3, "")

	w := newWAL(t, o.Database)
	w.begin(postgres.WALConfig{Preset: "eventuate"}, relay.Earliest)
	w.Exec(rows)
	check(w.expect("Placed "))
}

// More than a page of rows with a third value must not keep retention from the marked ones behind them.
func TestRetentionSparesRowsThatAreNeitherPendingNorMarked(t *testing.T) {
	t.Parallel()
	for column, mark := range map[string]postgres.Mark{"text": {Pending: "0", Processed: "1"}, "int": {}} {
		o, _, err := existingTable(t, plainOutbox+"ALTER TABLE outbox ADD created_at timestamptz DEFAULT now(), ADD status "+column+" DEFAULT '-1';"+
			insertMany(1200)+backdate+"UPDATE outbox SET status = '1' WHERE id > 1100",
			postgres.PollConfig{Progress: "mark", Columns: postgres.Columns{ProcessedAt: "status"}, Mark: mark, Retention: time.Hour})
		testkit.Check(t, err)
		o.expectPruned(100, "")
	}
}

// Hibernate's pooled-lo optimizer uses the numbers that follow the one it drew.
func TestBlockOfIDsIsNoRestartedSequence(t *testing.T) {
	inEachMode(t, func(_ *testing.T, o *outbox, _ string) {
		o.Exec("ALTER SEQUENCE outbox_id_seq INCREMENT 50; INSERT INTO outbox VALUES (nextval('outbox_id_seq') + 49, 'flight', '1', 'a')")
		r := o.openRoute()
		r.finish(r.expect("a")...)
		o.open(r.at).expect("")
		o.Exec("ALTER SEQUENCE outbox_id_seq RESTART")
		o.expectGap(r.at, "restarted")
	})
}
