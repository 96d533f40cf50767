package postgres_test

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const (
	outboxColumns = `(seq bigserial, id uuid NOT NULL DEFAULT gen_random_uuid(), aggregate_type text, aggregate_id text, event_type text NOT NULL,
		payload jsonb, txid xid8 NOT NULL DEFAULT pg_current_xact_id())`
	outboxIndexes = "CREATE INDEX ON outbox (seq); CREATE INDEX ON outbox (txid);"
	// partitionedOutbox puts each event in the partition of its name's first letter.
	partitionedOutbox = "CREATE TABLE outbox " + outboxColumns + ` PARTITION BY RANGE (event_type);
		CREATE TABLE a PARTITION OF outbox FOR VALUES FROM ('a') TO ('b');
		CREATE TABLE b PARTITION OF outbox FOR VALUES FROM ('b') TO ('c');
		CREATE TABLE z PARTITION OF outbox FOR VALUES FROM ('z') TO ('zz');` + outboxIndexes
	rangedOutbox = "CREATE TABLE outbox " + outboxColumns + ` PARTITION BY RANGE (seq);
		CREATE TABLE a PARTITION OF outbox FOR VALUES FROM (1) TO (4);
		CREATE TABLE b PARTITION OF outbox FOR VALUES FROM (4) TO (MAXVALUE);` + outboxIndexes
	handMadeOutbox = "CREATE TABLE outbox " + outboxColumns + ";" + outboxIndexes
	newPartition   = "CREATE TABLE c PARTITION OF outbox FOR VALUES FROM ('c') TO ('d');"
)

var rollback = "BEGIN;" + insert("b0") + "ROLLBACK"

// outboxOf makes the table, unless that is left to init. With triggers, it runs the statements that init prints.
func outboxOf(t *testing.T, table string, triggers bool) *outbox {
	if table == "" {
		return newOutbox(t)
	}
	o := &outbox{Database: testbed.NewDatabase(t, testbed.SharedPostgres(t)), t: t, batchBytes: 4 << 20}
	o.Exec(table)
	o.configure(postgres.PollConfig{})
	advice := testkit.Must(o.source.Setup(t.Context(), nil))(t)
	if len(advice) != 1 || o.Number("SELECT count(*) FROM pg_trigger") > 0 {
		t.Fatalf("init altered the table, or advised %q", advice)
	}
	if _, statements, _ := strings.Cut(advice[0], "; run "); triggers {
		o.Exec(statements)
	}
	return o
}

func (o *outbox) storePosition(route string, at relay.Position) relay.Position {
	var checkpoint relay.Checkpoint
	checkpoint.Position = at
	store := o.store(route)
	defer store.Close()
	testkit.Check(o.t, store.Reset(o.t.Context(), checkpoint))
	return at
}

// runRoute opens a route's reader at a stored position.
func (o *outbox) runRoute(from relay.Position) *reader {
	o.t.Helper()
	return testkit.Must(o.tryOpenRoute("route", o.storePosition("route", from)))(o.t).reader
}

// tryCatchUp is catchUp for a reader that may fail.
func (r *reader) tryCatchUp() (events []*relay.Event, err error) {
	for {
		batch, err := r.Next(r.outbox.t.Context())
		if err != nil {
			return events, err
		}
		if events, r.at = append(events, batch.Events...), batch.Position; batch.CaughtUp {
			return events, nil
		}
	}
}

// change is what happens to an outbox whose route has read a1, a2 and b1, with a rollback among them.
type change struct {
	table    string
	triggers bool
	sql      []string
	// gap is a part of the gap's text. If it is empty, the route must go on to read the events in sent.
	gap, sent string
}

func (c change) test(t *testing.T) {
	for _, stopped := range []bool{true, false} {
		t.Run(fmt.Sprint("stopped=", stopped), func(t *testing.T) {
			t.Parallel()
			o := outboxOf(t, c.table, c.triggers)
			o.Session().Exec("BEGIN; SELECT pg_current_xact_id()") // A long transaction must make no difference.
			r := o.runRoute(o.locate(relay.Earliest))
			o.Exec(insert("a1", "a2"))
			o.Exec(rollback)
			o.Exec(insert("b1"))
			r.expect("a1 a2 b1")
			r.next()
			checkpoint := o.storePosition("route", r.at)
			if stopped {
				r.Close()
			}
			for _, sql := range c.sql {
				o.Exec(sql)
			}
			var events []*relay.Event
			var err error
			if stopped {
				var reopened *remover
				reopened, err = o.tryOpenRoute("route", r.at)
				r = reopened.reader
			}
			if err == nil {
				events, err = r.tryCatchUp()
			}
			if c.gap == "" {
				if err != nil || names(events) != c.sent {
					t.Fatalf("read [%s], want [%s]: %v", names(events), c.sent, err)
				}
				o.runRoute(r.at).expect("")
				return
			}
			if !errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), c.gap) || len(events) > 0 {
				t.Fatalf("read [%s] and got %v, want a gap that says %q", names(events), err, c.gap)
			}
			if accepter := o.source.Features().Removals; o.source.Features().CanAccept(err) {
				at := testkit.Must(accepter.AcceptRemovals(t.Context(), checkpoint, nil))(t)
				r = o.runRoute(at)
				left := o.Number("SELECT count(*) FROM outbox WHERE event_type NOT IN ('a1', 'a2', 'b1')")
				if events := r.catchUp(); int64(len(events)) != left {
					t.Fatalf("after accepting the removal, read [%s] of the %d unread rows that are left", names(events), left)
				}
				o.runRoute(r.at).expect("")
			}
			// A gap that a reset has accepted does not come back.
			o.Exec("SELECT setval('outbox_seq_seq', 1000)")
			for _, point := range []relay.Point{relay.Earliest, relay.Latest} {
				r = o.runRoute(o.locate(point))
				r.catchUp()
				o.Exec(insert("b9"))
				o.runRoute(r.at).expect("b9")
			}
		})
	}
}

func testChanges(t *testing.T, changes map[string]change) {
	t.Parallel()
	for name, c := range changes {
		t.Run(name, c.test)
	}
}

func TestUnreadRowsThatAreRemovedAreAGap(t *testing.T) {
	unread := insert("a3", "b2")
	testChanges(t, map[string]change{
		"delete":                      {sql: []string{unread, "DELETE FROM outbox WHERE event_type = 'a3'"}, gap: "DELETE removed rows"},
		"delete as a replica":         {sql: []string{unread, "SET session_replication_role = replica; DELETE FROM outbox"}, gap: "(rows: 2, with seq from 5 to 6)"},
		"truncate":                    {sql: []string{unread, "TRUNCATE outbox", insert("a4"), "VACUUM FULL outbox"}, gap: "TRUNCATE removed rows"},
		"truncate without triggers":   {table: handMadeOutbox, sql: []string{unread, "TRUNCATE outbox", insert("a4")}, gap: "was truncated"},
		"delete from a partition":     {table: partitionedOutbox, triggers: true, sql: []string{unread, "DELETE FROM a"}, gap: "DELETE removed rows"},
		"truncate an empty partition": {table: partitionedOutbox, sql: []string{insert("z1", "b2"), "TRUNCATE z"}, gap: "public.z was truncated"},
		"drop a partition":            {table: partitionedOutbox, triggers: true, sql: []string{unread, "DROP TABLE a"}, gap: "was dropped"},
		"detach a partition":          {table: partitionedOutbox, sql: []string{unread, "ALTER TABLE outbox DETACH PARTITION a"}, gap: "public.a was detached"},
		"truncate a new partition":    {table: partitionedOutbox, triggers: true, sql: []string{newPartition + insert("c1"), "TRUNCATE c"}, gap: "public.c was truncated"},
		"delete through the parent from a new partition": {
			table: partitionedOutbox, triggers: true, sql: []string{newPartition + insert("c1"), "DELETE FROM outbox WHERE event_type = 'c1'"}, gap: "DELETE removed rows",
		},
	})
}

func TestRemovingWhatWasReadIsNoGap(t *testing.T) {
	unread := insert("b2")
	rewrites := []string{rollback, unread, "VACUUM FULL outbox", "ALTER TABLE outbox ALTER payload TYPE json"}
	testChanges(t, map[string]change{
		"delete":                    {sql: []string{unread, "DELETE FROM outbox WHERE seq <= 4"}, sent: "b2"},
		"delete that is undone":     {sql: []string{unread, "BEGIN; DELETE FROM outbox; TRUNCATE outbox; ROLLBACK"}, sent: "b2"},
		"truncate":                  {sql: []string{rollback, "TRUNCATE outbox", unread}, sent: "b2"},
		"truncate without triggers": {table: handMadeOutbox, sql: []string{"TRUNCATE outbox", unread, rollback}, sent: "b2"},
		"rewrite an emptied table":  {sql: append([]string{"DELETE FROM outbox"}, append(rewrites, "CLUSTER outbox USING outbox_pkey")...), sent: "b2"},
		"rewrite without triggers":  {table: handMadeOutbox, sql: append(rewrites, "CLUSTER outbox USING outbox_seq_idx"), sent: "b2"},
		"rewrite partitions":        {table: partitionedOutbox, sql: rewrites, sent: "b2"},
		"drop a partition":          {table: partitionedOutbox, sql: []string{unread, "DROP TABLE a", newPartition + insert("c1")}, sent: "b2 c1"},
		"drop a range of seq":       {table: rangedOutbox, sql: []string{rollback, unread, "DROP TABLE a"}, sent: "b2"},
		"detach a partition":        {table: partitionedOutbox, sql: []string{rollback, unread, "ALTER TABLE outbox DETACH PARTITION a"}, sent: "b2"},
		"move rows": {
			table: partitionedOutbox, triggers: true, sent: "b2",
			sql: []string{unread, "WITH moved AS (DELETE FROM b RETURNING *) INSERT INTO outbox SELECT * FROM moved"},
		},
	})
}

func TestSequenceThatGoesBackIsAGap(t *testing.T) {
	const restarted = "it was restarted"
	climb := insert("a3", "a4", "a5", "a6", "a7", "a8")
	testChanges(t, map[string]change{
		"restart":               {sql: []string{"DELETE FROM outbox; ALTER TABLE outbox ALTER seq RESTART"}, gap: restarted},
		"restart and climb":     {sql: []string{"TRUNCATE outbox RESTART IDENTITY;" + climb}, gap: restarted},
		"setval and climb":      {sql: []string{"DELETE FROM outbox; SELECT setval('outbox_seq_seq', 3);" + climb}, gap: restarted},
		"cycle":                 {table: handMadeOutbox, sql: []string{"ALTER SEQUENCE outbox_seq_seq MAXVALUE 5 CYCLE;" + climb + "ALTER SEQUENCE outbox_seq_seq NO MAXVALUE NO CYCLE"}, gap: restarted},
		"setval to the highest": {sql: []string{rollback, "SELECT setval('outbox_seq_seq', 4)", insert("b2")}, sent: "b2"},
		"restart further on":    {sql: []string{"ALTER TABLE outbox ALTER seq RESTART 500", insert("b2")}, sent: "b2"},
	})
}

func TestTruncateWithAnOldSnapshotIsAGap(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	stored, truncater := o.storePosition("route", o.locate(relay.Latest)), o.Session()
	truncater.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
	o.Exec(insert("unseen"))
	truncater.Exec("TRUNCATE outbox; COMMIT")
	o.expectGap(stored, "was truncated")
}

func TestSequenceThatGoesBackAfterAResetIsAGap(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.Exec(insert("sent", "pruned") + "DELETE FROM outbox")
	reset := o.locate(relay.Latest)
	o.Exec("ALTER TABLE outbox ALTER seq RESTART;" + insert("a", "b", "c"))
	o.expectGap(reset, "it was restarted")
}

func TestTruncateIsAGapForACursorOfTheFirstRelease(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.Exec(insert("a", "b"))
	at, _, _ := strings.Cut(string(o.locate(relay.Latest)), `,"partitions"`)
	o.Exec(insert("c") + "TRUNCATE outbox")
	o.expectGap(relay.Position(at+"}"), "was truncated")
}

// An ORM draws the number first, and has no transaction id until it inserts.
func TestNumberThatIsUsedLateIsNoGap(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, handMadeOutbox, false)
	o.Exec(insert("first"))
	r, slow := o.runRoute(o.locate(relay.Latest)), o.Session()
	slow.Exec("BEGIN; SELECT nextval('outbox_seq_seq')")
	for range 20 {
		o.Exec(rollback + ";" + insert("quick"))
		r.expect("quick")
	}
	slow.Exec("INSERT INTO outbox (seq, aggregate_type, aggregate_id, event_type) VALUES (2, 'flight', '2', 'slow'); COMMIT")
	o.runRoute(r.at).expect("slow")
}

func TestRowsRemovedInTheMiddleOfAWindow(t *testing.T) {
	t.Parallel()
	for _, first := range []bool{true, false} {
		o := newOutbox(t)
		o.configure(postgres.PollConfig{BatchSize: 2})
		from := o.locate(relay.Latest)
		if o.Exec(insert("a", "b", "c", "d", "e", "f")); first {
			from = o.locate(relay.Earliest)
		}
		r := o.runRoute(from)
		r.next()
		o.Exec("DELETE FROM outbox WHERE seq <= 2")
		second := r.next()
		stored := r.at
		o.Exec("DELETE FROM outbox WHERE seq = 6")
		if _, err := r.tryCatchUp(); names(second) != "c d" || !errors.Is(err, relay.ErrGap) {
			t.Fatalf("read [%s], then got %v", names(second), err)
		}
		// The route had delivered that row, ahead of its position.
		testkit.Must(o.tryOpenRoute("route", stored, relay.Mark{Minor: 6}))(t).expect("e")
	}
}

func TestRowsRemovedUnderAReplayAreAGap(t *testing.T) {
	t.Parallel()
	for table, removal := range map[string]string{"": "DELETE FROM outbox WHERE seq = 5", partitionedOutbox: "DROP TABLE b"} {
		o := outboxOf(t, table, false)
		o.configure(postgres.PollConfig{BatchSize: 2})
		o.Exec(insert("a1", "a2", "b1", "b2", "b3", "b4"))
		past := o.source.Features().History
		planned := testkit.Must(past.Plan(t.Context(), relay.RangeRequest{From: relay.Bound{Named: relay.Earliest}, To: relay.Bound{Named: relay.Latest}}))(t)
		open := func(from relay.Position) (*reader, error) {
			opened, err := past.Read(t.Context(), relay.ReadOptions{Route: "route@replay", From: o.storePosition("route@replay", from), BatchBytes: o.batchBytes})
			if err == nil {
				t.Cleanup(opened.Close)
			}
			return &reader{opened, o, from}, err
		}
		r := testkit.Must(open(planned.Position))(t)
		r.next()
		o.Exec(map[string]string{"": "DELETE FROM outbox WHERE seq <= 2", partitionedOutbox: "DROP TABLE a"}[table])
		r = testkit.Must(open(r.at))(t)
		r.next()
		o.Exec(removal)
		if events, err := r.tryCatchUp(); err == nil {
			t.Errorf("the running replay went on to [%s]", names(events))
		}
		if _, err := open(r.at); !errors.Is(err, relay.ErrGap) {
			t.Errorf("the resumed replay got %v", err)
		}
	}
}

func TestCommandLeavesARemovalToTheRunningRoute(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	r := o.runRoute(o.locate(relay.Latest))
	stored := r.at
	o.Exec(insert("delivered"))
	r.expect("delivered")
	o.Exec("DELETE FROM outbox")
	o.expectGap(stored, "DELETE removed rows")

	_, _, err := o.store("route").Acquire(t.Context(), "leader", time.Hour)
	testkit.Check(t, err)
	o.storePosition("route", r.at)
	o.open(stored).expect("")
}

func TestTriggersNeverFailOrBlockTheApplication(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.storePosition("route", o.locate(relay.Latest))
	role := o.Name + "_application"
	o.Exec(insertMany(9) + fmt.Sprintf("CREATE ROLE %[1]s; GRANT ALL ON outbox TO %[1]s", role))
	as := "SET ROLE " + role + "; SET statement_timeout = '60s';"
	o.Session().Exec(as + "BEGIN; DELETE FROM outbox WHERE seq = 1; COMMIT")
	other := o.Session()
	other.Exec(as + "BEGIN; DELETE FROM outbox WHERE seq = 2")
	o.Exec(as + "DELETE FROM outbox WHERE seq = 3")
	if other.Exec("COMMIT; RESET ROLE"); o.Number("SELECT count(*) FROM relay.removals") != 3 {
		t.Error("a delete by a user with no privilege on relay's tables was not recorded")
	}
	other.Exec("BEGIN; LOCK relay.removals")
	o.Exec(as + "DELETE FROM outbox WHERE seq = 4")
	other.Exec("ROLLBACK; ALTER TABLE outbox RENAME txid TO writer")
	o.Exec(as + "DELETE FROM outbox WHERE seq = 5")
	o.Exec("DROP TABLE relay.removals;" + as + "DELETE FROM outbox WHERE seq = 6; TRUNCATE outbox")
}

func TestRecordsOfRemovalsDoNotPileUp(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	records := func() int64 { return o.Number("SELECT count(*) FROM relay.removals") }
	saved := o.storePosition("route@saved", o.locate(relay.Latest))
	r := o.runRoute(saved)
	for range 3 {
		o.Exec(insert("a"))
		r.expect("a")
		o.Exec("DELETE FROM outbox")
	}
	awaitRecords := func(want int64) {
		testkit.Eventually(t, "the route drops the records", func() bool {
			r.next()
			o.storePosition("route", r.at)
			return records() == want
		})
	}
	awaitRecords(1)
	o.expectGap(saved, "DELETE removed rows")
	testkit.Must(o.store("route@saved").Drop(t.Context()))(t)
	awaitRecords(0)
}

func TestRetentionLeavesNoRecords(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.configure(postgres.PollConfig{Retention: time.Nanosecond})
	o.Exec(insert("a", "b"))
	// A reset has found this position, and is about to store it.
	earliest := o.storePosition("other", o.locate(relay.Earliest))
	_, prune := o.source.Pruner()
	testkit.Eventually(t, "the rows are pruned", func() bool {
		o.runRoute(o.locate(relay.Latest)).Close()
		rows, _, err := prune(t.Context())
		testkit.Check(t, err)
		return rows == 2
	})
	o.open(earliest).expect("")
}

func TestNewPartitionGetsTheTriggers(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, partitionedOutbox, true)
	r := o.runRoute(o.locate(relay.Latest))
	before := r.at
	o.Exec(newPartition)
	r.expect("")
	o.Exec(insert("c1") + "DELETE FROM c")
	if _, err := r.tryCatchUp(); !errors.Is(err, relay.ErrGap) {
		t.Fatal(err)
	}

	// While the route is stopped and the table lacks the row-level trigger, the new partition's statistics are the only evidence.
	o.Exec("DROP TRIGGER relay_delete_row ON outbox; DELETE FROM relay.removals; DROP TABLE c;" + newPartition + insert("c2") + "DELETE FROM c")
	testkit.Eventually(t, "the delete is counted", func() bool { return o.Number("SELECT pg_stat_get_tuples_deleted('c'::regclass)") == 1 })
	o.expectGap(before, "deleted from the new partition")
}

// A writer may draw a number in one transaction and insert it in a later one.
func TestNumberFromAnEarlierTransactionIsNoGap(t *testing.T) {
	t.Parallel()
	for progress, table := range map[string]string{"cursor": handMadeOutbox, "delete": "CREATE TABLE outbox " + outboxColumns + "; ALTER TABLE outbox ADD PRIMARY KEY (seq)"} {
		o, _, err := existingTable(t, table, postgres.PollConfig{Progress: progress})
		testkit.Check(t, err)
		r := o.openRoute()
		o.Exec(insert("first"))
		r.expect("first")
		o.Exec("SELECT nextval('outbox_seq_seq')")
		testkit.Eventually(t, "the route sees that the transaction has ended", func() bool {
			r.next()
			return strings.Contains(string(r.at), `"final":2`)
		})
		o.Exec(insert("quick"))
		r.expect("quick")
		o.Exec("INSERT INTO outbox (seq, aggregate_type, aggregate_id, event_type) VALUES (2, 'flight', '2', 'slow')")
		r.expect("slow")
	}
}

// asNewUser makes the source connect with only the grants that polling requires, and returns the user.
func (o *outbox) asNewUser() string {
	user := o.Name + "_relay"
	o.Exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN; GRANT USAGE ON SCHEMA relay TO %[1]s;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s; GRANT SELECT ON outbox TO %[1]s`, user))
	address := testkit.Must(url.Parse(o.URL))(o.t)
	address.User = url.User(user)
	o.configure(postgres.PollConfig{URL: address.String()})
	return user
}

func TestDroppedPartitionIsJudgedWithoutAGrantOnTheSequence(t *testing.T) {
	t.Parallel()
	o := outboxOf(t, partitionedOutbox, false)
	user := o.asNewUser()
	r := o.runRoute(o.locate(relay.Latest))
	o.Exec(insert("a1", "b1"))
	r.expect("a1 b1")
	stored := r.at
	o.Exec("DROP TABLE a;" + insert("b2"))
	r.expect("b2")
	o.runRoute(stored).expect("b2")

	o.Exec(insert("z1") + "DROP TABLE z")
	o.expectGap(r.at, "were neither read nor are in the table")

	o.Exec("REVOKE SELECT ON outbox FROM " + user)
	o.Session().Exec("SET SESSION AUTHORIZATION " + user + "; DO $$ BEGIN ASSERT NOT EXISTS (SELECT FROM relay.sequence_of('outbox', 'seq')); END $$")
}

func TestRouteGoesOnIfItCannotDeleteRecordsOfRemovals(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	o.Exec("REVOKE DELETE ON relay.removals FROM " + o.asNewUser())
	r := o.runRoute(o.locate(relay.Latest))
	o.Exec(insert("a"))
	r.expect("a")
}
