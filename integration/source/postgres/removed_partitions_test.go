package postgres_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

// execAndReport runs the statements in a session of their own, and waits until the statistics count the partitions that they drop.
func (o *outbox) execAndReport(statements ...string) {
	const deleted = "SELECT pg_stat_get_tuples_deleted('pg_inherits'::regclass)"
	before, session := o.Number(deleted), o.Session()
	for _, sql := range statements {
		session.Exec(sql)
	}
	testkit.Eventually(o.t, "the statistics count the drop", func() bool {
		session.Exec("SELECT pg_stat_force_next_flush()")
		return o.Number(deleted) > before
	})
}

const otherPartitionedTable = "CREATE TABLE other (n int) PARTITION BY LIST (n); CREATE TABLE other1 PARTITION OF other FOR VALUES IN (1);"

func TestPartitionThatIsCreatedAndDroppedDuringAStop(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		sql []string
		gap bool
	}{
		"with rows": {sql: []string{newPartition, insert("c1", "b1"), "DROP TABLE c"}, gap: true},
		"empty":     {sql: []string{newPartition, insert("b1"), "DROP TABLE c"}},
		"others are created and dropped beside a rollback": {
			sql: []string{rollback, insert("b1"), newPartition, "CREATE TABLE other2 PARTITION OF other FOR VALUES IN (2)", "DROP TABLE other1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := outboxOf(t, otherPartitionedTable+partitionedOutbox, false)
			stopped := o.locate(relay.Latest)
			if o.execAndReport(c.sql...); c.gap {
				o.expectGap(stopped, "was created and dropped")
				accepter := o.source.Features().Removals
				stopped = testkit.Must(accepter.AcceptRemovals(t.Context(), stopped, nil))(t)
			}
			o.runRoute(stopped).expect("b1")
		})
	}
}

func TestDroppedPartitionThatTheStatisticsShowLate(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, partitionedOutbox, false)
	stopped, session := o.locate(relay.Latest), o.Session()
	// A session reports no statistics while it is in a transaction.
	session.Exec("BEGIN;" + newPartition + insert("c1") + "DROP TABLE c; COMMIT; BEGIN")
	r := o.runRoute(stopped)
	r.expect("")
	session.Exec("SELECT pg_stat_force_next_flush(); COMMIT")
	testkit.Eventually(t, "the route halts", func() bool {
		_, err := r.tryCatchUp()
		return errors.Is(err, relay.ErrGap)
	})
}

// The route sees one partition created and another dropped, and stops before the statistics count them.
func TestLateStatisticsOfPartitionsThatTheRouteSawAreNoGap(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, otherPartitionedTable+"CREATE TABLE other3 PARTITION OF other FOR VALUES IN (3);"+partitionedOutbox, false)
	// The route must not take the set-up's own statistics for those of the test.
	testkit.Eventually(t, "the statistics count the set-up", func() bool {
		return o.Number("SELECT pg_stat_get_tuples_inserted('pg_inherits'::regclass) - count(*) FROM pg_inherits") == 0
	})
	stopped, session := o.locate(relay.Latest), o.Session()
	// A session reports no statistics while it is in a transaction.
	session.Exec("BEGIN; CREATE TABLE other2 PARTITION OF other FOR VALUES IN (2); DROP TABLE other1; COMMIT; BEGIN")
	o.execAndReport("DROP TABLE other3", insert("a1"))
	r := o.runRoute(stopped)
	r.expect("a1")
	r.Close()

	session.Exec("COMMIT")
	testkit.Eventually(t, "the statistics count both drops", func() bool {
		session.Exec("SELECT pg_stat_force_next_flush()")
		return o.Number("SELECT pg_stat_get_tuples_deleted('pg_inherits'::regclass)") == 2
	})
	o.Exec(rollback)
	o.Exec(insert("a2"))
	o.runRoute(r.at).expect("a2")
}

func TestPartitionMaintenanceThatWasOpenAtTheCheckpointIsNoGap(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, otherPartitionedTable+partitionedOutbox, false)
	session := o.Session()
	session.Exec("BEGIN; CREATE TABLE other2 PARTITION OF other FOR VALUES IN (2); DROP TABLE other1")
	o.Exec("SELECT pg_current_xact_id()")
	stopped := o.locate(relay.Latest)
	session.Exec("COMMIT")
	testkit.Eventually(t, "the statistics count the drop", func() bool {
		session.Exec("SELECT pg_stat_force_next_flush()")
		return o.Number("SELECT pg_stat_get_tuples_deleted('pg_inherits'::regclass)") == 1
	})
	o.Exec(rollback)
	o.Exec(insert("a1"))
	o.runRoute(stopped).expect("a1")
}

func TestDeleteFromANewPartitionWithoutStatementTriggers(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, partitionedOutbox, true)
	owner := o.asNewUser() + "_owner"
	r := o.runRoute(o.locate(relay.Latest))
	// The table's new owner has no privilege on relay's schema.
	o.Exec(fmt.Sprintf("CREATE ROLE %[1]s; GRANT CREATE ON SCHEMA public TO %[1]s; ALTER TABLE outbox OWNER TO %[1]s; SET LOCAL ROLE %[1]s;", owner) + newPartition)
	o.Exec(insert("c1"))
	r.expect("c1")
	o.storePosition("route", r.at)
	o.Exec(rollback)
	o.Exec("DELETE FROM c;" + insert("c2"))
	r.expect("c2")
	o.Exec(insert("c3") + "DELETE FROM c")
	if _, err := r.tryCatchUp(); !errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), "(rows: 1,") {
		t.Fatalf("got %v, want a gap of one row", err)
	}
}

func TestRemovalWhileRelaysTablesAreLocked(t *testing.T) {
	t.Parallel()
	for _, locked := range []string{"relay.removals", "relay.routes", "relay.horizons"} {
		t.Run(locked, func(t *testing.T) {
			t.Parallel()
			o := outboxOf(t, partitionedOutbox, true)
			o.asNewUser()
			o.Exec(newPartition)
			locker := o.Session()
			whileLocked := func(sql string) {
				locker.Exec("BEGIN; LOCK " + locked)
				o.Exec(sql)
				locker.Exec("ROLLBACK")
			}
			for _, removal := range []string{"DELETE FROM outbox", "DELETE FROM c", "TRUNCATE a"} {
				r := o.runRoute(o.locate(relay.Latest))
				o.Exec(insert("a1", "c1"))
				r.expect("a1 c1")
				o.Exec(rollback)
				whileLocked(removal)
				r.expect("")
				o.Exec(insert("a2", "c2"))
				whileLocked(removal)
				o.expectGap(r.at, "removed rows")
				r.Close()
			}
			r := o.runRoute(o.locate(relay.Latest))
			testkit.Eventually(t, "the route drops the records", func() bool {
				r.next()
				o.storePosition("route", r.at)
				return o.Number("SELECT count(*) FROM relay.removals_fallback") == 0
			})
		})
	}
}

func TestDroppingADeliveredPartitionOfPastTime(t *testing.T) {
	t.Parallel()
	table := "CREATE TABLE outbox " + strings.Replace(outboxColumns, "payload", "created_at timestamptz NOT NULL DEFAULT now(), payload", 1) + ` PARTITION BY RANGE (created_at);
		CREATE TABLE past PARTITION OF outbox FOR VALUES FROM ('2001-01-01') TO ('2002-01-01');
		CREATE TABLE present PARTITION OF outbox FOR VALUES FROM ('2002-01-01') TO ('2999-01-01');` + outboxIndexes
	const backdated = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) VALUES ('flight', '1', 'old', '2001-06-01');"
	for _, unread := range []bool{false, true} {
		o := outboxOf(t, table, true)
		o.Exec(backdated)
		r := o.runRoute(o.locate(relay.Earliest))
		r.expect("old")
		o.Exec(backdated)
		r.expect("old")
		stopped := o.storePosition("route", r.at)
		if r.Close(); unread {
			o.Exec(backdated)
		}
		o.Exec(rollback)
		o.Exec(insert("new") + "CREATE TABLE ahead PARTITION OF outbox FOR VALUES FROM ('2999-01-01') TO ('3000-01-01'); DROP TABLE past")
		if unread {
			o.expectGap(stopped, "(rows: 1,")
		} else {
			o.runRoute(stopped).expect("new")
		}
		if o.Number("SELECT count(*) FROM pg_trigger WHERE tgtype & 4 > 0") > 0 {
			t.Error("a partition for present or future rows has a trigger for inserts")
		}
	}
}

func TestDroppingAPartitionWhoseBoundsExcludeARollbackIsNoGap(t *testing.T) {
	table := "CREATE TABLE outbox " + outboxColumns + ` PARTITION BY RANGE (seq);
		CREATE TABLE a PARTITION OF outbox FOR VALUES FROM (1) TO (4) PARTITION BY LIST (event_type);
		CREATE TABLE a_all PARTITION OF a DEFAULT;
		CREATE TABLE b PARTITION OF outbox FOR VALUES FROM (4) TO (100);
		CREATE TABLE c PARTITION OF outbox FOR VALUES FROM (100) TO (200);` + outboxIndexes
	testChanges(t, map[string]change{
		"bounds of its parent": {table: table, sql: []string{rollback, insert("b2"), "DROP TABLE a"}, sent: "b2"},
		"lower bound":          {table: table, sql: []string{rollback, insert("b2"), "DROP TABLE c"}, sent: "b2"},
	})
}

// After a switch to the WAL, no polling route runs that would delete the records.
func TestRecordsOfRemovalsStayBoundedWithNoPollingRoute(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.Exec(insert("a"))
	saved := o.storePosition("route@saved", o.locate(relay.Latest))
	past := o.source.Features().History
	replay := testkit.Must(past.Plan(t.Context(), relay.RangeRequest{From: relay.Bound{Named: relay.Earliest}, To: relay.Bound{Named: relay.Latest}}))(t)
	o.storePosition("route@replay", replay.Position)
	for range 5 {
		o.Exec(insert("b"))
		o.Exec("DELETE FROM outbox")
	}
	if records := o.Number("SELECT count(*) FROM relay.removals"); records != 1 {
		t.Errorf("relay.removals has %d records, want only the first", records)
	}
	o.expectGap(saved, "DELETE removed rows")
}
