package postgres_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestUnsafeTableIsRefusedWithTheCure(t *testing.T) {
	o := newOutbox(t)
	for change, fix := range map[string]string{
		"ALTER TABLE outbox ALTER seq SET CACHE 20":                                                                 "CACHE 1",
		"ALTER TABLE outbox ALTER seq SET CYCLE":                                                                    "NO CYCLE",
		"ALTER TABLE outbox ALTER txid DROP NOT NULL":                                                               "SET NOT NULL",
		"ALTER TABLE outbox SET UNLOGGED":                                                                           "SET LOGGED",
		"ALTER TABLE outbox DROP txid, DROP headers":                                                                "ADD txid xid8 NOT NULL DEFAULT pg_current_xact_id()",
		"ALTER TABLE outbox ALTER txid DROP DEFAULT":                                                                "DEFAULT pg_current_xact_id()",
		"ALTER TABLE outbox RENAME payload TO body":                                                                 "columns.payload",
		"ALTER TABLE outbox RENAME TO elsewhere":                                                                    "relay init",
		"ALTER TABLE outbox RENAME TO elsewhere; CREATE VIEW outbox AS TABLE elsewhere":                             "name the table itself",
		"CREATE SEQUENCE s CACHE 5; ALTER TABLE outbox ALTER seq DROP IDENTITY, ALTER seq SET DEFAULT nextval('s')": "ALTER SEQUENCE s CACHE 1",
	} {
		from := o.locate(relay.Latest)
		o.Exec(change)
		if _, err := o.tryOpen(from, ""); relay.ResultOf(err).Outcome != relay.Misconfigured || !strings.Contains(err.Error(), fix) {
			t.Errorf("after %s: %v", change, err)
		}
		o.Exec("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
		o = outboxIn(t, o.Database)
	}
}

func TestSetupLeavesAnExistingTableAlone(t *testing.T) {
	o := newOutbox(t)
	o.Exec("DROP INDEX outbox_txid_idx;" + insert("kept"))
	advice := testkit.Must(o.source.Setup(t.Context(), []string{"route"}))(t)
	if len(advice) != 1 || !strings.Contains(advice[0], "CREATE INDEX CONCURRENTLY ON public.outbox (txid)") {
		t.Errorf("advice: %q", advice)
	}
	o.open(o.locate(relay.Earliest)).expect("kept")
}

func TestTableNamesStayText(t *testing.T) {
	o := newOutbox(t)
	o.Exec(`CREATE SCHEMA app; CREATE SCHEMA "a.b"`)
	for name, quoted := range map[string]string{
		"app.Events":                  `app."Events"`,
		`"a.b"."c""d"`:                `"a.b"."c""d"`,
		`x'); DROP TABLE outbox; %s-`: `"x'); DROP TABLE outbox; %s-"`,
	} {
		o.configure(postgres.PollConfig{Table: name, Retention: time.Hour})
		testkit.Must(o.source.Setup(t.Context(), []string{"it's"}))(t)
		r := o.open(o.locate(relay.Earliest))
		o.Exec(strings.Replace(insert("a"), "outbox", quoted, 1))
		r.expect("a")
		_, prune := o.source.Pruner()
		_, _, err := prune(t.Context())
		testkit.Check(t, err)
	}
}

// The grants are those of docs/reference/postgres.md.
func TestLeastPrivilege(t *testing.T) {
	o := newOutbox(t)
	o.Exec(`CREATE ROLE reader LOGIN;
		GRANT USAGE ON SCHEMA relay TO reader;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO reader;` + insert("a"))
	owner := o.URL
	o.configure(postgres.PollConfig{URL: strings.Replace(owner, "postgres@", "reader@", 1), Retention: time.Nanosecond})
	if _, err := o.source.Start(t.Context(), "", relay.Earliest); relay.ResultOf(err).Outcome != relay.Misconfigured {
		t.Errorf("with no grant on the outbox: %v", err)
	}
	o.Exec("GRANT SELECT, DELETE ON outbox TO reader")
	r := o.open(o.locate(relay.Earliest))
	r.expect("a")
	o.checkpoint("route", r.at)
	o.expectPruned(1, "")

	o.Exec("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY")
	if _, err := o.tryOpen(r.at, ""); err == nil || !strings.Contains(err.Error(), "BYPASSRLS") {
		t.Errorf("with row-level security: %v", err)
	}
}

func TestUserNamedRelayGetsItsOutboxInPublic(t *testing.T) {
	o := newOutbox(t)
	o.Exec("CREATE ROLE relay LOGIN SUPERUSER")
	o.configure(postgres.PollConfig{URL: strings.Replace(o.URL, "postgres@", "relay@", 1), Table: "second"})
	testkit.Must(o.source.Setup(t.Context(), nil))(t)
	o.Exec("TABLE public.second")
}

func TestValuesSurviveTheServersSettings(t *testing.T) {
	o := outboxIn(t, latinDatabase(t, testbed.SharedPostgres(t)))
	o.configure(postgres.PollConfig{URL: o.Server.URL(o.Name)})
	for _, c := range []struct{ column, literal, want string }{
		{"jsonb", `'{"n":12345678901234567890.10,"s":"é"}'`, `{"n": 12345678901234567890.10, "s": "é"}`},
		{"json", `'{ "b":1,  "a":"é" }'`, `{ "b":1,  "a":"é" }`},
		{"text", `E'é\n'`, "é\n"},
		{"text", `''`, ""},
		{"bytea", `'\x00ffe9'`, "\x00\xff\xe9"},
	} {
		o.Exec(fmt.Sprintf(`DELETE FROM outbox; ALTER TABLE outbox ALTER payload TYPE %s USING NULL;
			INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, headers, created_at)
			VALUES ('é', '', 'full', %s, '{"s": "é", "n": 1.10, "no": null, "obj": {"a": [1]}}', '1999-12-31 23:59:58.000001+02');`, c.column, c.literal) + insert("bare"))
		events := o.open(o.locate(relay.Earliest)).expect("full bare")
		full, bare := events[0], events[1]
		if full.Payload == nil || string(full.Payload) != c.want || bare.Payload != nil {
			t.Errorf("%s: payloads %#v and %#v", c.column, full.Payload, bare.Payload)
		}
		got := fmt.Sprint(full.AggregateType, " ", full.Time.Format(time.RFC3339Nano), full.Headers, full.Err(), len(full.ID))
		if want := `é 1999-12-31T21:59:58.000001Z[{n 1.10} {s é} {obj {"a": [1]}}] <nil> 36`; got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestUnreadableRowBecomesAStub(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{MaxEventSize: 1000})
	o.Exec("ALTER TABLE outbox ALTER aggregate_type DROP NOT NULL")
	r := o.open(o.locate(relay.Latest))
	for change, fault := range map[string]string{
		"payload = to_jsonb(repeat('x', 5000000))":                              "at least 5000002 bytes",
		"aggregate_id = repeat('x', 5000000)":                                   "at least 5000000 bytes",
		"aggregate_id = repeat('x', 600), payload = to_jsonb(repeat('x', 600))": "max_event_size is 1000",
		"aggregate_type = NULL":                                                 "NULL",
	} {
		o.Exec(insert("bad") + "UPDATE outbox SET " + change + " WHERE txid = pg_current_xact_id();" + insert("good"))
		events := r.expect("bad good")
		where := fmt.Sprintf("row seq=%d of public.outbox", events[0].Mark.Minor)
		if got := fmt.Sprint(events[0].Err()); !strings.Contains(got, fault) || !strings.Contains(got, where) || events[0].Size() > 2000 || events[1].Fault != nil {
			t.Errorf("%s: %d bytes, fault %s", change, events[0].Size(), got)
		}
	}
}

func TestStubIsNotReloadedFromAnotherRowWithItsSeq(t *testing.T) {
	o := newOutbox(t)
	o.Exec(insert("parked") + "UPDATE outbox SET headers = " + tooManyHeaders)
	stub := o.open(o.locate(relay.Earliest)).expect("parked")[0]
	fetch := o.source.Features().Fetch
	o.Exec("UPDATE outbox SET headers = NULL")
	testkit.Check(t, testkit.Must(fetch(t.Context(), stub))(t).Err())

	o.Exec("TRUNCATE outbox RESTART IDENTITY;" + insert("stranger"))
	expectRefusal(t, testkit.Must(fetch(t.Context(), stub))(t).Err(), "has been deleted")
}

func TestRowThatIsNotUTF8BecomesAStub(t *testing.T) {
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	database.Exec("CREATE DATABASE raw ENCODING SQL_ASCII TEMPLATE template0")
	database.URL = database.Server.URL("raw")
	o := outboxIn(t, database)
	o.Exec(insertMany(100) + `UPDATE outbox SET aggregate_id = convert_from('\xff', 'SQL_ASCII') WHERE seq = 40`)
	events := o.open(o.locate(relay.Earliest)).catchUp()
	for i, event := range events {
		if strings.Contains(fmt.Sprint(event.Err()), "seq=40") != (i == 39) || len(events) != 100 {
			t.Fatalf("event %d of %d: %v", i+1, len(events), event.Err())
		}
	}
}

func TestSequenceMovedForwardIsNoGap(t *testing.T) {
	o := newOutbox(t)
	o.Exec(insert("a", "b"))
	from := o.locate(relay.Latest)
	o.Exec("ALTER TABLE outbox ALTER seq RESTART WITH 3")
	o.open(from).expect("")
}

func TestRowWithoutAnIDGetsAStableOne(t *testing.T) {
	o := newOutbox(t)
	o.Exec("ALTER TABLE outbox ALTER id DROP NOT NULL, ALTER id DROP DEFAULT;" + insert("a", "b"))
	first, again := o.open(o.locate(relay.Earliest)).expect("a b"), o.open(o.locate(relay.Earliest)).expect("a b")
	if len(first[0].ID) != 36 || first[0].ID != again[0].ID || first[0].ID == first[1].ID {
		t.Errorf("ids %q, %q, then %q", first[0].ID, first[1].ID, again[0].ID)
	}
}

func TestPagesAreBoundedInBytes(t *testing.T) {
	o := newOutbox(t)
	o.batchBytes = 100_000
	// Small rows first, so that the pages have grown by the time the large ones come.
	o.Exec(insertMany(1000) + "UPDATE outbox SET payload = to_jsonb(repeat('x', CASE WHEN seq = 950 THEN 300000 ELSE 30000 END)) WHERE seq > 900")
	r := o.open(o.locate(relay.Earliest))
	for read := 0; read < 1000; {
		events, bytes := r.next(), 0
		for _, event := range events {
			if read++; event.Mark.Minor != uint64(read) {
				t.Fatalf("event %d has seq %d", read, event.Mark.Minor)
			}
			bytes += event.Footprint()
		}
		if len(events) == 0 || bytes > o.batchBytes && len(events) > 1 {
			t.Fatalf("a page of %d events and %d bytes", len(events), bytes)
		}
	}
}
