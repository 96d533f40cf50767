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

// table is another table of the outbox's database, or the same one by another name.
func (o *outbox) table(name string) *outbox {
	other := *o
	other.configure(postgres.PollConfig{Table: name, Retention: time.Hour})
	return &other
}

func (o *outbox) initRoute(route string) {
	o.t.Helper()
	testkit.Must(o.source.Setup(o.t.Context(), []string{route}))(o.t)
}

// registerAsDaemon does what a daemon does for each route of its config, whether or not it leads the route.
func (o *outbox) registerAsDaemon(route string) {
	o.t.Helper()
	testkit.Check(o.t, o.source.Hold(o.t.Context(), []string{route}))
}

// reset stores a position and registers nothing, as `relay checkpoint reset` does.
func (o *outbox) reset(route string, at relay.Position) {
	o.Exec(fmt.Sprintf("UPDATE relay.routes SET position = '%s' WHERE route = '%s'", at, route))
}

// addOverdue writes old rows that the route "pruner" has passed.
func (o *outbox) addOverdue(table string, rows int) {
	o.t.Helper()
	o.initRoute("pruner-" + table)
	o.Exec(fmt.Sprintf("INSERT INTO %s (aggregate_type, aggregate_id, event_type, created_at) SELECT 'flight', '1', n, '2001-01-01' FROM generate_series(1, %d) n", table, rows))
	o.checkpoint("pruner-"+table, o.passAll())
}

// passAll returns a position that pruning sees as past every row, which takes the end of other tests' transactions.
func (o *outbox) passAll() relay.Position {
	next := o.Number("SELECT pg_current_xact_id()::text::bigint")
	testkit.Eventually(o.t, "the older transactions have ended", func() bool {
		return o.Number("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint") > next
	})
	return o.locate(relay.Latest)
}

func TestRouteThatIsPointedAtAnotherTableKeepsItsHold(t *testing.T) {
	for name, register := range map[string]func(*outbox, string){"init": (*outbox).initRoute, "daemon": (*outbox).registerAsDaemon} {
		t.Run(name, func(t *testing.T) {
			old := newRetainedOutbox(t)
			next := old.table("outbox_v2")
			old.checkpoint("p", old.locate(relay.Latest))
			old.addOverdue("outbox", 3)
			next.addOverdue("outbox_v2", 2)
			register(next, "p")
			onNext := fmt.Sprintf("p@.table-%d", old.Number("SELECT 'outbox_v2'::regclass::oid::bigint"))
			old.expectPruned(0, "p")
			next.expectPruned(0, onNext)

			// The route drains the old table with the old config.
			old.checkpoint("p", old.passAll())
			old.expectPruned(3, "")
			next.expectPruned(0, onNext)

			old.addOverdue("outbox", 4)
			old.expectPruned(0, "p")
			old.reset("p", next.locate(relay.Earliest))
			old.expectPruned(4, "")
			next.expectPruned(0, "p")

			// An instance that still has the old config does not bring the hold back, but `init` does.
			old.addOverdue("outbox", 5)
			old.registerAsDaemon("p")
			old.expectPruned(5, "")
			old.addOverdue("outbox", 6)
			old.initRoute("p")
			onOld := fmt.Sprintf("p@.table-%d", old.Number("SELECT 'outbox'::regclass::oid::bigint"))
			old.expectPruned(0, onOld)
			testkit.Must(old.source.Teardown(t.Context(), onOld))(t)
			old.expectPruned(6, "")
			next.expectPruned(0, "p")

			old.initRoute("p")
			testkit.Must(old.source.Teardown(t.Context(), "p"))(t)
			if left := testbed.Column[string](old.Database, "SELECT route FROM relay.holds WHERE route !~ '^pruner'"); len(left) > 0 {
				t.Errorf("teardown left the holds %q", left)
			}
		})
	}
}

func TestHoldFollowsItsTable(t *testing.T) {
	o := newRetainedOutbox(t)
	o.checkpoint("behind", o.locate(relay.Latest))
	o.table("public.outbox").initRoute("new")
	// The first release stored only this row.
	o.Exec("INSERT INTO relay.routes (route, position) SELECT 'released', position FROM relay.routes; INSERT INTO relay.holds VALUES ('released', 'public.outbox')")
	o.Exec(`CREATE SCHEMA moved; ALTER TABLE outbox SET SCHEMA moved; ALTER TABLE moved.outbox RENAME TO events`)
	renamed := o.table("moved.events")
	renamed.addOverdue("moved.events", 3)
	for _, route := range []string{"behind", "new", "released"} {
		renamed.expectPruned(0, route)
		testkit.Must(o.source.Teardown(t.Context(), route))(t)
	}
	renamed.expectPruned(3, "")
}

func TestHoldEndsWhenTheRouteNoLongerReadsAnOutbox(t *testing.T) {
	o := newRetainedOutbox(t)
	o.checkpoint("p", o.locate(relay.Latest))
	o.addOverdue("outbox", 3)
	o.reset("p", `{"kind": "postgres-wal", "capture": "messages"}`)
	o.expectPruned(3, "")
}

func TestDeletingRouteSeesTheHoldOfARouteThatIsPointedElsewhere(t *testing.T) {
	o := newOutbox(t)
	o.checkpoint("p", o.locate(relay.Latest))
	o.table("outbox_v2").initRoute("p")
	o.Exec("ALTER TABLE outbox RENAME TO renamed")
	_, err := o.trySetUp(postgres.PollConfig{Table: "renamed", Progress: "delete"})
	expectRefusal(t, err, "is also read by route p,")
}

func TestInitWithAnotherTableKeepsBothPublished(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		old, next := postgres.WALConfig{}, postgres.WALConfig{Table: "outbox_v2"}
		w.begin(old, relay.Earliest)
		testkit.Must(w.trySetUp(next))(w.t)
		testkit.Must(w.trySetUp(old))(w.t)
		w.Exec(insert("old") + "INSERT INTO outbox_v2 (aggregate_type, aggregate_id, event_type) VALUES ('flight', '1', 'next'); DELETE FROM outbox; DELETE FROM outbox_v2")
		w.expect("old")

		w.configure(next)
		w.restart(relay.Earliest)
		w.expect("next")
		if published := w.Number("SELECT count(*) FROM pg_publication_rel"); published != 1 {
			w.t.Errorf("%d tables are published after the reset", published)
		}
	})
}

func TestOddDatesDoNotStopRetention(t *testing.T) {
	const rows = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) SELECT 'flight', '1', 'a', %s FROM generate_series(1, %d);"
	for _, progress := range []string{"cursor", "mark"} {
		t.Run(progress, func(t *testing.T) {
			o, _, err := existingTable(t, plainOutbox+"ALTER TABLE outbox ADD created_at timestamptz, ADD txid xid8 NOT NULL DEFAULT pg_current_xact_id(); CREATE INDEX ON outbox (txid)",
				postgres.PollConfig{Progress: progress, Columns: postgres.Columns{Seq: "id"}, Retention: time.Hour})
			testkit.Check(t, err)
			_, prune := o.source.Pruner()
			expectPruned := func(want int64, dates ...string) {
				t.Helper()
				for _, date := range dates {
					o.Exec(fmt.Sprintf(rows, date, 2100))
				}
				if o.Exec("UPDATE outbox SET processed_at = now() WHERE processed_at IS NULL"); progress == "cursor" {
					o.checkpoint("route", o.passAll())
				}
				if got, holder, err := prune(t.Context()); err != nil || got != want || holder != "" {
					t.Fatalf("after %q: pruned %d rows, held by %q (%v); want %d", dates, got, holder, err, want)
				}
			}
			expectPruned(2100, "now() + interval '10 years'", "'infinity'", "'2001-01-01'")
			expectPruned(4200, "NULL", "'-infinity'")
			expectPruned(4200, "now()", "'2001-01-01'", "now()", "'2001-01-01'")
			expectPruned(2100, "'2001-01-01'")
		})
	}
}

func TestPruningReadsFewOfManyRowsThatAreNotDue(t *testing.T) {
	const rows = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) SELECT 'flight', '1', 'a', %s FROM generate_series(1, 30000);"
	o := newRetainedOutbox(t)
	o.Exec(fmt.Sprintf(rows+rows, "now() + interval '1 year'", "now()"))
	o.checkpoint("route", o.passAll())
	_, prune := o.source.Pruner()
	pass := func() {
		_, _, err := prune(t.Context())
		testkit.Check(t, err)
	}
	pass()
	if touched := o.rowsTouchedBy(pass); touched > 15_000 {
		t.Errorf("a pass touched %d rows", touched)
	}
}

func TestRowDatedInTheFutureIsPrunedWhenItIsDue(t *testing.T) {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{Retention: time.Second})
	o.Exec(insert("soon", "old") + "UPDATE outbox SET created_at = CASE event_type WHEN 'old' THEN '2001-01-01' ELSE now() + interval '1 second' END")
	o.checkpoint("route", o.passAll())
	_, prune := o.source.Pruner()
	testkit.Eventually(t, "both rows are pruned", func() bool {
		_, _, err := prune(t.Context())
		testkit.Check(t, err)
		return o.Number("SELECT count(*) FROM outbox") == 0
	})
}
