package postgres_test

import (
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// checkpoint registers a route and stores its position.
func (o *outbox) checkpoint(route string, at relay.Position) {
	o.t.Helper()
	testkit.Must(o.source.Setup(o.t.Context(), []string{route}))(o.t)
	var checkpoint relay.Checkpoint
	checkpoint.Position = at
	store := o.store(route)
	defer store.Close()
	testkit.Check(o.t, store.Reset(o.t.Context(), checkpoint))
}

func (o *outbox) expectPruned(rows int64, holder string) {
	o.t.Helper()
	_, prune := o.source.Pruner()
	if gotRows, gotHolder, err := prune(o.t.Context()); err != nil || gotRows != rows || gotHolder != holder {
		o.t.Fatalf("pruned %d rows, held by %q (%v); want %d, held by %q", gotRows, gotHolder, err, rows, holder)
	}
}

const backdate = "UPDATE outbox SET created_at = created_at - interval '2 hours';"

func newRetainedOutbox(t *testing.T) *outbox {
	o := newOutbox(t)
	o.configure(postgres.PollConfig{Retention: time.Hour})
	return o
}

func TestPruningWaitsForEveryRoute(t *testing.T) {
	o := newRetainedOutbox(t)
	o.Exec(insertMany(2500) + backdate)
	o.expectPruned(0, "")

	middle := o.locate(relay.Latest)
	o.Exec(insert("old") + backdate + insert("young"))
	o.checkpoint("quick", o.locate(relay.Latest))
	testkit.Must(o.source.Setup(t.Context(), []string{"slow"}))(t)
	o.expectPruned(0, "slow")
	o.checkpoint("slow", o.locate(relay.Earliest))
	o.expectPruned(0, "slow")
	o.checkpoint("slow", `{"origin": "elsewhere", "old": "9999999:9999999:"}`)
	o.expectPruned(0, "slow")
	o.checkpoint("slow", middle)
	o.expectPruned(2500, "slow")
	o.open(middle).expect("old young")

	testkit.Must(o.source.Teardown(t.Context(), "slow"))(t)
	o.expectPruned(1, "")
	o.expectGap(middle, "pruned")
	o.open(o.locate(relay.Earliest)).expect("young")
}

func TestPruningGoesPastPagesOfParkedStubs(t *testing.T) {
	o := newRetainedOutbox(t)
	o.Exec(insertMany(2300) + backdate)
	o.checkpoint("route", o.locate(relay.Latest))
	o.Exec("INSERT INTO relay.parked SELECT 'route', seq, seq::text, '', '' FROM outbox WHERE seq <= 2100")
	_, prune := o.source.Pruner()
	for _, want := range []struct {
		rows   int64
		holder string
	}{{200, "route"}, {2100, ""}} {
		if rows, holder, err := prune(t.Context()); err != nil || rows != want.rows || holder != want.holder {
			t.Fatalf("pruned %d rows, held by %q (%v); want %+v", rows, holder, err, want)
		}
		o.Exec("DELETE FROM relay.parked")
	}
}

func TestLateCommitIsNotPrunedForItsAge(t *testing.T) {
	o := newRetainedOutbox(t)
	late := o.Session()
	late.Exec("BEGIN;" + insert("late") + backdate)
	o.Exec(insert("delivered"))
	at := o.locate(relay.Latest)
	o.checkpoint("route", at)
	late.Exec("COMMIT")
	o.expectPruned(0, "route")
	o.open(at).expect("late")
}

func TestRestoredRowsArePrunedBySeq(t *testing.T) {
	o := newRetainedOutbox(t)
	o.Exec(insert("a", "b") + "UPDATE outbox SET txid = '9999999';" + backdate)
	r := o.open(o.locate(relay.Earliest))
	o.checkpoint("route", r.at)
	o.expectPruned(0, "route")
	r.expect("a b")
	o.checkpoint("route", r.at)
	o.expectPruned(2, "")
	o.open(r.at).expect("")
}

func TestCostStaysFlatUnderAnOldSnapshot(t *testing.T) {
	const pruned = 30_000
	o := newRetainedOutbox(t)
	o.Session().Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM outbox")
	o.Exec(insertMany(pruned) + backdate)
	at := o.locate(relay.Latest)
	o.checkpoint("route", at)
	_, prune := o.source.Pruner()
	if rows, _, err := prune(t.Context()); err != nil || rows != pruned {
		t.Fatal(rows, err)
	}
	o.Exec(insert("new"))
	touched := o.rowsTouchedBy(func() {
		r := o.open(at)
		defer r.Close()
		r.expect("new")
		for range 5 {
			r.next()
			_, _, err := prune(t.Context())
			testkit.Check(t, err)
		}
	})
	if touched == 0 || touched > pruned/50 {
		t.Errorf("polling and pruning touched %d rows after %d had been deleted", touched, pruned)
	}
}
