package postgres_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// existingTable runs the statements, and then sets a source up on what they made.
func existingTable(t *testing.T, statements string, config postgres.PollConfig) (o *outbox, advice string, err error) {
	o = &outbox{Database: testbed.NewDatabase(t, testbed.SharedPostgres(t)), t: t, batchBytes: 4 << 20}
	o.Exec(statements)
	advice, err = o.trySetUp(config)
	return o, advice, err
}

func (o *outbox) trySetUp(config postgres.PollConfig) (string, error) {
	o.configure(config)
	advice, err := o.source.Setup(o.t.Context(), []string{"route"})
	return strings.Join(advice, "\n"), err
}

func expectEvent(t *testing.T, e *relay.Event, want string) {
	t.Helper()
	got := fmt.Sprintf("%s %s/%s %s %s %v %s", e.ID, e.AggregateType, e.AggregateID, e.Type, e.Time.Format(time.RFC3339Nano), e.Headers, e.Payload)
	if got != want || e.Fault != nil {
		t.Errorf("got  %s (%v)\nwant %s", got, e.Err(), want)
	}
}

// The names include a keyword, one with a quote and a percent sign, and some that relay's own queries use.
const homeMadeTable = `
	CREATE TABLE "Messages" ("No" serial PRIMARY KEY, "Id" text, "order" int, "Ki""nd%s" text, seq text, written jsonb, lead0 bool,
		"OccurredOn" timestamp, due timestamptz, tx xid8 NOT NULL DEFAULT pg_current_xact_id());
	CREATE INDEX ON "Messages" (tx);`

const homeMadeRow = `INSERT INTO "Messages" ("Id", "order", "Ki""nd%s", seq, written, lead0, "OccurredOn", due)
	VALUES ('m1', 42, 'Placed', 'body', '{"a": "b", "paid": "no"}', true, '2001-02-03 04:05:06.7', '2002-01-01 12:00+02');`

const homeMadeEvent = "m1 Messages/42 Placed 2001-02-03T04:05:06.7Z [{a b} {paid t} {DUE 2002-01-01 10:00:00+00}] body"

var homeMadeColumns = postgres.Columns{
	Seq: "no", AggregateID: "ORDER", EventType: `ki"nd%s`, Payload: "seq", Headers: "written", CreatedAt: "occurredon", TxID: "tx",
	ExtraHeaders: []string{"lead0:paid", "DUE"},
}

func TestColumnsOfAnyNameArePolledReloadedAndPruned(t *testing.T) {
	t.Parallel()
	o, advice, err := existingTable(t, homeMadeTable+homeMadeRow, postgres.PollConfig{Table: "Messages", Columns: homeMadeColumns, Retention: time.Hour})
	if err != nil || !strings.HasPrefix(advice, "relay cannot notice if unread rows are deleted") || strings.Contains(advice, "\n") {
		t.Fatal(advice, err)
	}
	o.Exec("ALTER DATABASE " + o.Name + " SET timezone = 'Asia/Tokyo'; ALTER DATABASE " + o.Name + " SET datestyle = 'German'")
	r := o.open(o.locate(relay.Earliest))
	expectEvent(t, r.expect("Placed")[0], homeMadeEvent)
	o.checkpoint("route", r.at)

	o.Exec(homeMadeRow + `UPDATE "Messages" SET written = ` + tooManyHeaders + ` WHERE "No" = 2`)
	stub := r.expect("Placed")[0]
	expectRefusal(t, stub.Err(), `row "No"=2 of public."Messages"`)
	o.Exec(`UPDATE "Messages" SET written = '{"a": "b", "paid": "no"}'`)
	fetch := o.source.Features().Fetch
	expectEvent(t, testkit.Must(fetch(t.Context(), stub))(t), homeMadeEvent)

	testkit.Eventually(t, "the first row is pruned", func() bool {
		_, prune := o.source.Pruner()
		rows, holder, err := prune(t.Context())
		if testkit.Check(t, err); holder != "route" || rows > 1 {
			t.Fatalf("pruned %d rows, held by %q", rows, holder)
		}
		return rows == 1
	})
}

func TestColumnsOfAnyNameOnTheWAL(t *testing.T) {
	onWAL(t, homeMadeTable+homeMadeRow, func(w *wal) {
		config := postgres.WALConfig{Table: "Messages", Columns: homeMadeColumns, Retention: time.Hour}
		w.begin(config, relay.Earliest)
		w.Exec(homeMadeRow)
		for _, event := range w.expect("Placed Placed") {
			expectEvent(w.t, event, homeMadeEvent)
		}
		w.Exec(strings.Replace(homeMadeRow, `'{"a": "b", "paid": "no"}'`, tooManyHeaders, 1))
		if stub := w.expect("Placed")[0]; stub.Ref() != "3" {
			w.t.Errorf("the stub points at %q: %v", stub.Ref(), stub.Err())
		}
		config.Columns.Payload = "slip"
		w.configure(config)
		expectRefusal(w.t, w.tryOpen(), `no column "slip"; correct columns.payload`)
	})
}

func TestAbsentColumnsHaveDefaults(t *testing.T) {
	t.Parallel()
	o, _, err := existingTable(t, `CREATE TABLE notes (seq serial, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), payload text, headers json, ms bigint);
		INSERT INTO notes (payload, headers, ms) VALUES ('x', '{"key": "k"}', 981173106007), ('x', NULL, NULL), ('x', NULL, 9223372036854775807)`,
		postgres.PollConfig{Table: "notes", Columns: postgres.Columns{AggregateID: "header.key"}, Constants: postgres.Constants{EventType: "Noted"}})
	testkit.Check(t, err)
	read := func() []*relay.Event { return o.open(o.locate(relay.Earliest)).expect("Noted Noted Noted") }
	first, again := read(), read()
	if e := first[0]; e.AggregateType != "notes" || e.AggregateID != "k" || time.Since(e.Time).Abs() > time.Hour || e.ID != again[0].ID || e.ID == first[1].ID {
		t.Errorf("got %+v, then %+v", e, again[0])
	}
	if first[1].AggregateID != first[1].ID {
		t.Errorf("without its header: %+v", first[1])
	}

	o.configure(postgres.PollConfig{Table: "notes", Columns: postgres.Columns{CreatedAt: "ms"}, Constants: postgres.Constants{AggregateType: "t", AggregateID: "all", EventType: "Noted"}})
	timed := read()
	expectEvent(t, timed[0], first[0].ID+" t/all Noted 2001-02-03T04:05:06.007Z [{key k}] x")
	if timed[1].Fault != nil || timed[2].Fault != nil {
		t.Errorf("with no time: %v; with one out of range: %v", timed[1].Err(), timed[2].Err())
	}
}

func TestMappingThatDoesNotFitIsRefusedAndNothingIsAltered(t *testing.T) {
	t.Parallel()
	o, _, _ := existingTable(t, `CREATE TABLE outbox (seq serial, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), aggregate_id text, "Kind" text, "KIND" text, payload text)`, postgres.PollConfig{})
	kind := postgres.Columns{EventType: "Kind"}
	for fix, config := range map[string]postgres.PollConfig{
		"give a value in constants.event_type":  {},
		`no column "kind"`:                      {Columns: postgres.Columns{EventType: "kind"}},
		"correct columns.extra_headers":         {Columns: postgres.Columns{EventType: "Kind", ExtraHeaders: []string{"tenant"}}},
		"columns.created_at needs a timestamp":  {Columns: postgres.Columns{EventType: "Kind", CreatedAt: "txid"}},
		"retention could tell a row's age":      {Columns: kind, Retention: time.Hour},
		"does not make a table that has a pres": {Columns: kind, Table: "missing"},
	} {
		_, err := o.trySetUp(config)
		expectRefusal(t, err, fix)
	}
	advice := testkit.Must(o.trySetUp(postgres.PollConfig{Columns: kind}))(t)
	expectRefusal(t, errors.New(advice), "CREATE INDEX CONCURRENTLY ON public.outbox (seq)", "CREATE INDEX CONCURRENTLY ON public.outbox (txid)")
	if made := o.Number("SELECT sum(relnatts) FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind <> 'S'"); made != 6 {
		t.Errorf("the schema has %d columns in its tables and indexes", made)
	}
}

func TestMappingKeysAreChecked(t *testing.T) {
	extra := func(entries ...string) postgres.Columns { return postgres.Columns{ExtraHeaders: entries} }
	for problem, config := range map[string]postgres.WALConfig{
		"preset: unknown preset":                             {Preset: "maxwell"},
		"preset: has no use with capture messages":           {Preset: "debezium", Capture: "messages"},
		"columns: has no use with capture changes":           {Columns: extra("a"), Capture: "changes"},
		"constants.event_type: columns.event_type is set to": {Columns: postgres.Columns{EventType: "a"}, Constants: postgres.Constants{EventType: "b"}},
		"one of relay's own headers":                         {Columns: extra("time")},
		"listed twice":                                       {Columns: extra("a", "b:a")},
		"is not a column":                                    {Columns: extra("a:")},
	} {
		config.URL = "postgres://localhost/app"
		_, err := postgres.NewWAL(config)
		expectRefusal(t, err, problem)
	}
}

func TestDebeziumPreset(t *testing.T) {
	const row = `INSERT INTO outbox VALUES ('00000000-0000-0000-0000-000000000001', 'Order', '42', 'Placed', '{"a":1}', '2001-02-03 04:05:06',
		E'#Sat Feb 03\ntraceparent=00-ab-cd-01\ntracestate=k\\=v\n');`
	onWAL(t, `CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255),
		payload varchar(8000), "timestamp" timestamp, tracingspancontext varchar(256));`+row, func(w *wal) {
		w.begin(postgres.WALConfig{Preset: "debezium", Backfill: true}, relay.Earliest)
		events := w.expect("Placed")
		w.Exec("DELETE FROM outbox;" + row + "DELETE FROM outbox")
		for _, event := range append(events, w.expect("Placed")...) {
			expectEvent(w.t, event, `00000000-0000-0000-0000-000000000001 Order/42 Placed 2001-02-03T04:05:06Z [{traceparent 00-ab-cd-01} {tracestate k=v}] {"a":1}`)
		}
	})
}

// With the table's name for its type, a filter on aggregate_type would drop the stub unseen.
func TestStubHasNoAggregateTypeIfThatCouldNotBeRead(t *testing.T) {
	t.Parallel()
	for table, config := range map[string]postgres.PollConfig{
		`CREATE TABLE watermill_forwarder_topic ("offset" bigserial PRIMARY KEY, payload json);
		INSERT INTO watermill_forwarder_topic (payload) VALUES (json_build_object('destination_topic', 'orders', 'payload', repeat('x', 4000)))`: {Preset: "watermill"},
		plainOutbox + "ALTER TABLE outbox ADD headers text DEFAULT '{torn';" + insert("a"): {Columns: postgres.Columns{AggregateType: "header.kind"}},
	} {
		config.Progress, config.MaxEventSize = "delete", 1024
		o, _, err := existingTable(t, table, config)
		testkit.Check(t, err)
		if stub := o.openRoute().catchUp()[0]; stub.Fault == nil || stub.AggregateType != "" {
			t.Errorf("got the type %q, with the fault %v", stub.AggregateType, stub.Err())
		}
	}
}
