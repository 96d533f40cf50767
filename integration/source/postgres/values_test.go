package postgres_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const usualColumns = "id uuid DEFAULT gen_random_uuid(), aggregate_id text DEFAULT 'k', event_type text DEFAULT 'e', payload text, "

func valueDatabase(t *testing.T, statements string) *testbed.Database {
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	database.Exec(statements)
	return database
}

func TestByteaIsSentAsItsBytes(t *testing.T) {
	t.Parallel()
	database := valueDatabase(t, "CREATE DOMAIN inner_key AS bytea; CREATE DOMAIN outer_key AS inner_key;"+
		valueTable("id bytea, aggregate_type char(9), aggregate_id outer_key, event_type boolean, payload outer_key, headers bytea"))
	events := readEveryWay(t, database, postgres.Columns{}, `INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers) VALUES
		('e1', 'order', 'order-7', true, '\x00ff', '{"a": "b"}'), ('\xff01', '', '\xff00', false, '', '\xff'), ('\x0007', 'a', '', false, NULL, '')`)
	expectEveryWay(t, events, showEvent,
		`"e1" "order" "order-7" "true" "\x00\xff" null=false [{"a" "b"}] now`,
		`"\\xff01" "" "\xff\x00" "false" "" null=false [{"raw_headers" "\\xff"}] now`,
		`"\\x0007" "a" "" "false" "" null=true [] now`)
}

func TestLargeObjectColumnIsRefused(t *testing.T) {
	t.Parallel()
	const fix = "USING lo_get("
	o := &outbox{Database: valueDatabase(t, "CREATE EXTENSION lo; CREATE DOMAIN blob AS lo;"+valueTable(usualColumns+"a oid, b blob, c lo[]")), t: t}
	w := newWAL(t, o.Database)
	for _, columns := range []postgres.Columns{{Payload: "a"}, {Payload: "b"}, {Payload: "c"}, {Headers: "a"}, {AggregateID: "b"}, {ExtraHeaders: []string{"a"}}} {
		for _, progress := range []string{"cursor", "delete"} {
			_, err := o.trySetUp(postgres.PollConfig{Columns: columns, Progress: progress})
			expectRefusal(t, err, fix)
		}
		_, err := w.trySetUp(postgres.WALConfig{Columns: columns})
		expectRefusal(t, err, fix)
	}

	// The column becomes an oid under running routes.
	w.begin(postgres.WALConfig{}, relay.Latest)
	o.configure(postgres.PollConfig{})
	from := o.locate(relay.Earliest)
	w.catchUp()
	w.Exec("ALTER TABLE outbox ALTER payload TYPE oid USING NULL; INSERT INTO outbox (payload) VALUES (lo_from_bytea(0, 'content'))")
	_, err := o.tryOpen(from, "")
	expectRefusal(t, err, fix)
	testkit.Eventually(t, "the stream halts", func() bool {
		var events []*relay.Event
		if events, err = w.tryNext(); len(events) > 0 {
			t.Fatalf("read %s", showEvent(events[0]))
		}
		return err != nil
	})
	expectRefusal(t, err, fix)

	// The WAL still has the number, so the event is parked and then read from the table.
	w.close()
	w.Exec("ALTER TABLE outbox ALTER payload TYPE bytea USING lo_get(payload)")
	stub := w.expect("e")[0]
	fetch := w.source.Features().Fetch
	if event := testkit.Must(fetch(t.Context(), stub))(t); stub.Fault == nil || event.Fault != nil || string(event.Payload) != "content" {
		t.Errorf("the stub has the fault %v, and became %s", stub.Err(), showEvent(event))
	}
}

func TestNullKeyIsAnAggregateOfItsOwn(t *testing.T) {
	t.Parallel()
	database := valueDatabase(t, valueTable("id text, aggregate_id int, event_type text DEFAULT 'e', payload text"))
	events := readEveryWay(t, database, postgres.Columns{}, "INSERT INTO outbox (id, aggregate_id) VALUES ('a', NULL), ('7', NULL), ('b', 7)")
	derived := events["stream"][1].AggregateID
	expectEveryWay(t, events, func(e *relay.Event) string { return fmt.Sprint(e.AggregateID, " ", e.Err()) }, "a <nil>", derived+" <nil>", "7 <nil>")
	if len(derived) != 36 {
		t.Errorf("the event with the id 7 has the key %q", derived)
	}
}

func TestSpellingsOfHeaders(t *testing.T) {
	t.Parallel()
	const tenant = "[{tenant a}]"
	var rows, want []string
	for value, headers := range map[string]string{
		`'[]'`: "[]", `'null'`: "[]", `''`: "[]", `' '`: "[]", `'""'`: "[]", `'"{}"'`: "[]", `'[null, {"key": "tenant", "value": null}]'`: "[]",
		`' {"tenant": "a"} '`:                          tenant,
		`'[{"key": "tenant", "value": "a"}]'`:          tenant,
		`'[{"Value": "a", "Name": "tenant", "x": 1}]'`: tenant,
		`'[{"tenant": "a"}]'`:                          tenant,
		`'[["tenant", "a"], ["n", 1.10]]'`:             "[{tenant a} {n 1.10}]",
		`to_json('{"tenant": "a"}'::text)::text`:       tenant,
		`'tenant=>a, gone=>NULL'::hstore::text`:        tenant,
		`hstore('q', 'a"\b')::text`:                    `[{q a"\b}]`,
		`'[1]'`:                                        "[{raw_headers [1]}]",
		`'{torn'`:                                      "[{raw_headers {torn}]",
		`'?'`:                                          "[{raw_headers ?}]",
	} {
		rows, want = append(rows, "("+value+")"), append(want, headers+" <nil>")
	}
	database := valueDatabase(t, "CREATE EXTENSION hstore;"+valueTable(usualColumns+"headers text"))
	events := readEveryWay(t, database, postgres.Columns{}, "INSERT INTO outbox (headers) VALUES "+strings.Join(rows, ", "))
	expectEveryWay(t, events, func(e *relay.Event) string { return fmt.Sprint(e.Headers, " ", e.Err()) }, want...)
}

func TestOddValuesInAMessageAreSent(t *testing.T) {
	t.Parallel()
	w := newWAL(t, valueDatabase(t, ""))
	w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
	w.Exec(emit(true, "outbox", `{"id": "m", "aggregate_type": "t", "aggregate_id": null, "event_type": "e", "payload": 1, "headers": [["a", "b"]], "created_at": "noon"}`))
	if got := showEvent(w.expect("e")[0]); got != `"m" "t" "m" "e" "1" null=false [{"a" "b"}] now` {
		t.Error(got)
	}
}

func TestNoTimeParksAnEvent(t *testing.T) {
	t.Parallel()
	const moment = "2023-11-14T22:13:20"
	for columnType, times := range map[string]map[string]string{
		"timestamptz": {"infinity": "now", "-infinity": "now", "10000-01-01Z": "now", "0044-03-15Z BC": "now", "0001-01-01Z": "now", "294276-12-31Z": "now"},
		"timestamp":   {"infinity": "now", "0001-01-01": "now", "294276-12-31 23:59": "now", "2023-11-14 17:13:20": moment + "Z"},
		"numeric": {
			"1700000000.25": moment + ".25Z", "1700000000250": moment + ".25Z", "1700000000250000": moment + ".25Z", "1700000000250000000": moment + ".25Z",
			"638355968002500000": moment + ".25Z", "NaN": "now", "1e30": "now",
		},
		"text": {moment + "Z": moment + "Z", "2023-11-15 00:13:20+02": moment + "Z", "2023-11-14 17:13:20": moment + "Z", "1700000000": moment + "Z", "noon": "now", "": "now"},
	} {
		t.Run(columnType, func(t *testing.T) {
			inserts, want := "INSERT INTO outbox (created_at) VALUES (NULL)", []string{"now"}
			for value, shown := range times {
				inserts, want = inserts+", ('"+value+"')", append(want, shown)
			}
			database := valueDatabase(t, valueTable(usualColumns+"created_at "+columnType))
			columns := postgres.Columns{CreatedAt: "created_at", CreatedAtZone: "America/New_York"}
			expectEveryWay(t, readEveryWay(t, database, columns, inserts), showTime, want...)
		})
	}
}

func TestTimestampWithoutAZoneGetsItsTrueTime(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres("timezone=America/New_York"))(t)
	database := testbed.NewDatabase(t, server)
	database.Exec(valueTable(usualColumns + "created_at timestamp DEFAULT now()"))
	// The last two are in the hour that clocks repeat and in the one that they skip.
	events := readEveryWay(t, database, postgres.Columns{},
		"INSERT INTO outbox (created_at) VALUES (DEFAULT), ('2025-01-01 12:00'), ('2025-07-01 12:00'), ('2025-11-02 01:30'), ('2025-03-09 02:30')")
	expectEveryWay(t, events, showTime, "now", "2025-01-01T17:00:00Z", "2025-07-01T16:00:00Z", "2025-11-02T06:30:00Z", "2025-03-09T07:30:00Z")

	o := &outbox{Database: testbed.NewDatabase(t, server), t: t, batchBytes: 4 << 20}
	o.Exec("CREATE DOMAIN stamp AS timestamp DEFAULT now(); CREATE ROLE app LOGIN; ALTER ROLE app SET timezone = 'Asia/Dubai'")
	inDatabase := "ALTER DATABASE " + o.Name + " SET timezone = "
	for _, c := range []struct{ column, statements, zone, want string }{
		{column: "timestamp", want: "12:00"},
		{column: "stamp", want: "16:00"},
		{column: "timestamp(3) DEFAULT CURRENT_TIMESTAMP", want: "16:00"},
		{column: "timestamp DEFAULT date_trunc('second', LOCALTIMESTAMP)", want: "16:00"},
		{column: "timestamp DEFAULT now()", zone: "UTC", want: "12:00"},
		{column: "timestamp DEFAULT (now() AT TIME ZONE 'utc')", want: "12:00"},
		{column: "timestamp DEFAULT timezone('europe/berlin', clock_timestamp())", want: "10:00"},
		{column: "timestamp DEFAULT (now() AT TIME ZONE 'CET')", want: "11:00"},
		{column: "timestamp DEFAULT (now() AT TIME ZONE interval '3 hours')", want: "09:00"},
		{column: "timestamp DEFAULT now()", statements: inDatabase + "'asia/tokyo'", want: "03:00"},
		{column: "timestamp DEFAULT now()", statements: inDatabase + "'UTC+3'", want: "15:00"},
		{column: "timestamp DEFAULT now()", statements: "GRANT INSERT ON outbox TO app", want: "08:00"},
	} {
		o.Exec("DROP TABLE IF EXISTS outbox;" + valueTable(usualColumns+"created_at "+c.column) + "INSERT INTO outbox (created_at) VALUES ('2025-07-01 12:00');" + c.statements)
		// The zone of relay's own connection says nothing about the writers.
		testkit.Must(o.trySetUp(postgres.PollConfig{URL: o.URL + "&TimeZone=Asia/Kathmandu", Columns: postgres.Columns{CreatedAt: "created_at", CreatedAtZone: c.zone}}))(t)
		r := o.open(o.locate(relay.Earliest))
		if got := showTime(r.expect("e")[0]); got != "2025-07-01T"+c.want+":00Z" {
			t.Errorf("%+v: got %s", c, got)
		}
		r.Close()
	}
	_, err := postgres.NewPoll(postgres.PollConfig{URL: o.URL, Columns: postgres.Columns{CreatedAtZone: "Mars/Olympus"}})
	expectRefusal(t, err, "unknown time zone")
}

func TestRowThatIsNotUTF8IsParkedUnderItsAggregate(t *testing.T) {
	t.Parallel()
	for encoding, c := range map[string]struct{ key, bad string }{"SQL_ASCII": {"é", `\xff`}, "WIN1252": {"€", `\x81`}, "EUC_JP": {"注文", `\xf5a1`}} {
		t.Run(encoding, func(t *testing.T) {
			database := newDatabaseWith(t, testbed.SharedPostgres(t), "LOCALE 'C' ENCODING "+encoding)
			database.Exec(valueTable(`id text, "` + c.key + `" text, event_type text DEFAULT 'e', payload text`))
			events := readEveryWay(t, database, postgres.Columns{AggregateID: c.key}, fmt.Sprintf(`INSERT INTO outbox (id, "%[1]s", payload) VALUES
				('1', '%[1]s', convert_from('%[2]s', '%[3]s')), ('2', '%[1]s', '%[1]s'), ('3', convert_from('%[2]s', '%[3]s'), 'p')`, c.key, c.bad, encoding))
			expectEveryWay(t, events, func(e *relay.Event) string {
				if strings.Contains(fmt.Sprint(e.Err()), "cannot be read as UTF-8") {
					return fmt.Sprintf("%s %s/%s parked", e.ID, e.AggregateType, e.AggregateID)
				}
				return fmt.Sprintf("%s %s/%s %s", e.ID, e.AggregateType, e.AggregateID, e.Payload)
			}, "1 outbox/"+c.key+" parked", "2 outbox/"+c.key+" "+c.key, "3 outbox/ parked")
		})
	}
}

func TestResetPassesARowThatIsNotUTF8(t *testing.T) {
	t.Parallel()
	w := newWAL(t, newDatabaseWith(t, testbed.SharedPostgres(t), "LOCALE 'C' ENCODING SQL_ASCII"))
	w.begin(postgres.WALConfig{}, relay.Latest)
	w.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('t', convert_from('\xff', 'SQL_ASCII'), 'bad')`)
	w.restart(relay.Earliest)
	expectRefusal(t, w.expect("bad")[0].Err(), "cannot be read as UTF-8")
}

func TestChangeThatIsNotUTF8IsParkedUnderItsKey(t *testing.T) {
	t.Parallel()
	w := newWAL(t, newDatabaseWith(t, testbed.SharedPostgres(t), "LOCALE 'C' ENCODING WIN1252"))
	const rows = `INSERT INTO notes VALUES ('€%[1]d', convert_from('\x81', 'WIN1252')), ('é%[1]d', '€');`
	w.Exec("CREATE TABLE notes (id text PRIMARY KEY, body text);" + fmt.Sprintf(rows, 1))
	w.begin(postgres.WALConfig{Capture: "changes", Tables: []string{"notes"}}, relay.Earliest)
	events := w.expect("snapshot snapshot")
	w.Exec(fmt.Sprintf(rows, 2))
	var got []string
	for _, event := range append(events, w.expect("insert insert")...) {
		got = append(got, fmt.Sprint(event.AggregateID, " ", event.Ref() != "", " ", strings.Contains(string(event.Payload), `"body":"€"`)))
	}
	if want := "€1 true false, é1 false true, €2 true false, é2 false true"; strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
}
