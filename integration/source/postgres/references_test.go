package postgres_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const (
	makeHuge = "UPDATE outbox SET payload = repeat('1', 5000) WHERE event_type = 'huge';"
	repair   = "UPDATE outbox SET payload = '1';"
)

// park stores a stub as its route would, and returns what a retry would load.
func park(d *testbed.Database, t *testing.T, route string, ordinal uint64, stub *relay.Event) *relay.Event {
	t.Helper()
	parked := state.NewParked(ordinal, stub, "too large", time.Now())
	d.Exec(fmt.Sprintf(`INSERT INTO relay.parked VALUES ('%[1]s', %[2]d, '%[3]s', '\x%[4]x', '\x%[5]x');
		INSERT INTO relay.routes (route, last_parked) VALUES ('%[1]s', %[2]d) ON CONFLICT (route) DO UPDATE SET last_parked = %[2]d`,
		route, ordinal, parked.Ref, parked.Summary, parked.Body))
	return testkit.Must(state.Event(parked))(t)
}

// asReleased is the stub as the first release stored it.
func asReleased(stub *relay.Event) *relay.Event {
	released := *stub
	released.Fault = &relay.Fault{Err: stub.Err(), Ref: stub.Ref()}
	return &released
}

func reload(t *testing.T, source relay.Source, stub *relay.Event) *relay.Event {
	t.Helper()
	fetch := source.Features().Fetch
	return testkit.Must(fetch(t.Context(), stub))(t)
}

func expectStillParked(t *testing.T, source relay.Source, stub *relay.Event, reason string) {
	t.Helper()
	got := reload(t, source, stub)
	if got.ID != stub.ID || got.AggregateID != stub.AggregateID || got.Ref() != stub.Ref() || !strings.Contains(fmt.Sprint(got.Err()), reason) {
		t.Errorf("got event %s of aggregate %s with the fault %v; want the stub, with %q", got.Type, got.AggregateID, got.Err(), reason)
	}
}

func TestOnlyItsOwnRowReplacesAStub(t *testing.T) {
	t.Parallel()
	const common = "aggregate_type text, aggregate_id text, event_type text, payload text, processed_at timestamptz"
	const txid, uuid = ", txid xid8 NOT NULL DEFAULT pg_current_xact_id()", ", id uuid NOT NULL DEFAULT gen_random_uuid()"
	for name, table := range map[string]struct{ progress, columns string }{
		"cursor":           {"cursor", "seq serial PRIMARY KEY" + txid + uuid},
		"cursor, no id":    {"cursor", "seq serial PRIMARY KEY" + txid},
		"delete":           {"delete", "seq serial PRIMARY KEY" + uuid},
		"delete, only key": {"delete", "id serial PRIMARY KEY"},
		"mark, key, time":  {"mark", "id serial PRIMARY KEY, created_at timestamptz DEFAULT now()"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			create := "CREATE TABLE outbox (" + table.columns + ", " + common + ");"
			config := postgres.PollConfig{Progress: table.progress, MaxEventSize: 1000}
			o, _, err := existingTable(t, create+insert("huge")+makeHuge, config)
			testkit.Check(t, err)
			stub := o.open(o.locate(relay.Earliest)).expect("huge")[0]
			o.Exec(repair + "ALTER TABLE outbox RENAME TO renamed")
			expectStillParked(t, o.source, stub, "does not exist")

			config.Table = "renamed"
			o.configure(config)
			for _, stub := range []*relay.Event{stub, asReleased(stub)} {
				if event := reload(t, o.source, stub); event.Fault != nil || string(event.Payload) != "1" {
					t.Errorf("the repaired row gave %+v", event)
				}
			}

			// These rows have the stub's key, aggregate and type.
			o.Exec(create + insert("huge") + "TRUNCATE renamed RESTART IDENTITY;" + strings.Replace(insert("huge"), "outbox", "renamed", 1))
			expectStillParked(t, o.source, stub, "is not the parked event")
			config.Table = "outbox"
			o.configure(config)
			expectStillParked(t, o.source, stub, "another table")

			o.Exec("UPDATE outbox SET aggregate_id = '2'")
			expectStillParked(t, o.source, asReleased(stub), "is not the parked event")
		})
	}
}

func TestStubIsReloadedFromItsCopyInARestoredTable(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.configure(postgres.PollConfig{MaxEventSize: 1000})
	o.Exec(insert("huge") + "UPDATE outbox SET payload = to_jsonb(repeat('x', 5000))")
	stub := o.open(o.locate(relay.Earliest)).expect("huge")[0]
	o.Exec(replaceOutbox + "INSERT INTO outbox OVERRIDING SYSTEM VALUE SELECT * FROM old;" + repair)
	testkit.Check(t, reload(t, o.source, stub).Err())
}

func TestStubOfAnotherRowDoesNotKeepARowFromRetention(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{MaxEventSize: 1000, Retention: time.Hour})
	const huge = "UPDATE outbox SET payload = to_jsonb(repeat('x', 5000));"
	o.Exec(insert("a", "b") + huge)
	foreign := o.open(o.locate(relay.Earliest)).expect("a b")
	o.Exec("TRUNCATE outbox RESTART IDENTITY;" + insert("x", "y", "own", "released") + huge + backdate)
	own := o.open(o.locate(relay.Earliest)).expect("x y own released")
	o.checkpoint("route", o.passAll())
	for i, stub := range []*relay.Event{foreign[0], asReleased(foreign[1]), own[2], asReleased(own[3]), {Fault: &relay.Fault{Ref: "wal:a key of another table"}}} {
		park(o.Database, t, "route", uint64(i+1), stub)
	}
	o.Exec(backdate)
	o.expectPruned(2, "route")
	o.open(o.locate(relay.Earliest)).expect("own released")
}

// parkedInRoute returns a route that has read, parked and checkpointed the huge row with the key 1.
func parkedInRoute(t *testing.T, o *outbox, progress string) (r *remover, stub *relay.Event, settled []relay.Mark) {
	t.Helper()
	o.configure(postgres.PollConfig{Progress: progress, MaxEventSize: 1000})
	o.Exec(insert("huge") + makeHuge)
	r = o.openRoute()
	stub = park(o.Database, t, "route", 1, r.expect("huge")[0])
	o.parked = []relay.ParkedStub{{Ordinal: 1, Ref: stub.Ref(), ID: stub.ID, Event: stub}}
	settled = r.settled()
	r.Remove(settled)
	return r, stub, settled
}

func (r *remover) settled() []relay.Mark {
	return slices.SortedFunc(slices.Values(r.Lingering(r.at)), relay.Mark.Compare)
}

const reuseKey = "DELETE FROM outbox; INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type) VALUES (1, 'flight', '2', 'stranger');"

func TestRowThatTakesAStubsKeyIsSent(t *testing.T) {
	t.Run("running", func(t *testing.T) {
		inEachMode(t, func(t *testing.T, o *outbox, progress string) {
			r, stub, _ := parkedInRoute(t, o, progress)
			o.Exec(reuseKey)
			var events []*relay.Event
			testkit.Eventually(t, "the row is read", func() bool { events = r.next(); return len(events) > 0 })
			expectStillParked(t, o.source, stub, "another aggregate")
			r.finish(events...)
			o.expectPending("")
		})
	})
	for name, skip := range map[string]bool{"stopped": false, "stopped and skipped": true} {
		t.Run(name, func(t *testing.T) {
			inEachMode(t, func(t *testing.T, o *outbox, progress string) {
				r, stub, settled := parkedInRoute(t, o, progress)
				r.Close()
				o.Exec(reuseKey)
				if skip {
					o.parked = nil
				}
				r = o.openRoute(settled...)
				if event := r.expect("stranger")[0]; slices.Contains(settled, event.Mark) {
					t.Errorf("the row has the mark of stub %s", stub.ID)
				}
				r.Close()
				o.expectPending("stranger")
			})
		})
	}
}

func TestStubOfAnotherTableDoesNotKeepARowFromRemoval(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		r, _, _ := parkedInRoute(t, o, progress)
		r.Close()
		o.Exec("DROP TABLE outbox;" + plainOutbox + insert("huge") + makeHuge)
		// The new table's row is a stub too, and has been skipped.
		r = o.openRoute()
		r.finish(r.expect("huge")...)
		o.expectPending("")
	})
}

func TestRepairedRowStaysWhileItsStubIsParked(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		r, stub, settled := parkedInRoute(t, o, progress)
		o.Exec(repair)
		r.Close()
		o.Exec(repair)
		r = o.openRoute(settled...)
		if event := r.expect("huge")[0]; !slices.Contains(settled, event.Mark) {
			t.Errorf("the repaired row would be sent beside its stub")
		}
		o.Exec(repair)
		r.Close()
		testkit.Check(t, reload(t, o.source, stub).Err())

		settled = r.settled()
		o.parked = nil
		r = o.openRoute(settled...)
		r.expect("huge")
		r.Close()
		o.expectPending("")
	})
}

func TestOnlyItsOwnRowReplacesAStubOfTheWAL(t *testing.T) {
	const create = `CREATE TABLE outbox (seq serial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text, txid xid8 NOT NULL DEFAULT pg_current_xact_id());`
	onWAL(t, create, func(w *wal) {
		w.begin(postgres.WALConfig{MaxEventSize: 1000}, relay.Earliest)
		w.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', '1', 'huge', repeat('x', 5000))")
		stub := w.expect("huge")[0]
		polled := testkit.Must(postgres.NewPoll(postgres.PollConfig{URL: w.URL}))(w.t)
		testkit.Check(w.t, reload(w.t, polled, stub).Err())

		w.Exec("TRUNCATE outbox RESTART IDENTITY;" + insert("huge"))
		expectStillParked(w.t, w.source, stub, "max_event_size")
		if got := reload(w.t, polled, stub); len(got.Payload) != 5000 {
			w.t.Errorf("got a payload of %d bytes and the fault %v; want the event that the slot still has", len(got.Payload), got.Err())
		}
		w.close()
		testkit.Must(w.source.Teardown(w.t.Context(), w.route))(w.t)
		expectStillParked(w.t, polled, stub, "is not the parked event")
	})
}

func TestOnlyItsOwnRowReplacesAStubOfABackfillByKey(t *testing.T) {
	onWAL(t, plainOutbox+insert("huge")+makeHuge, func(w *wal) {
		w.begin(postgres.WALConfig{Backfill: true, MaxEventSize: 1000}, relay.Earliest)
		stub := w.expect("huge")[0]
		w.Exec(repair)
		testkit.Check(w.t, reload(w.t, w.source, stub).Err())
		w.Exec(reuseKey)
		expectStillParked(w.t, w.source, stub, "another aggregate")
	})
}

func TestStubFromAnotherClusterOrSlotHoldsNoWAL(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
		ahead := testbed.Column[string](w.Database, "SELECT (pg_current_wal_lsn() + 1000000)::text")[0]
		stub := func(ordinal uint64, slot, database string) *relay.Event {
			ref := fmt.Sprintf(`wal:{"slot":%q,%s"commit":%q,"micros":1,"change":0,"index":0,"settings":""}`, slot, database, ahead)
			return park(w.Database, w.t, w.route, ordinal, &relay.Event{ID: "a", Fault: &relay.Fault{Ref: ref}})
		}
		// The first release stored no database.
		stubs := []*relay.Event{stub(1, w.slot(), "")}
		w.Exec("SELECT pg_drop_replication_slot(slot) FROM relay.slots")
		w.restart(relay.Latest)
		stubs = append(stubs, stub(2, w.slot(), `"database":"1/2",`), stub(3, "relay_other", ""))

		w.Exec("SELECT pg_logical_emit_message(true, 'other', repeat('x', 2000000))")
		testkit.Eventually(w.t, "the slot passes their LSN", func() bool {
			w.catchUp()
			w.confirm()
			return w.slotNumber("confirmed_flush_lsn - '"+ahead+"'") > 0
		})
		for _, stub := range stubs {
			expectStillParked(w.t, w.source, stub, "has been replaced")
		}
	})
}
