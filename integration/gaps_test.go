package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

func (d *deployment) expectGap(reason string) {
	d.t.Helper()
	testkit.Check(d.t, contains(d.expect(3, "run", "--drain").Log(), reason))
}

func (d *deployment) awaitPruned(left int64) {
	d.t.Helper()
	testkit.Eventually(d.t, "retention has pruned", func() bool {
		if output := d.drain().Output(); output != "" {
			d.t.Fatalf("sent again: %s", output)
		}
		return d.Number("SELECT count(*) FROM outbox") == left
	})
}

func useTransactionIDs(count int) string {
	return fmt.Sprintf("DO $$ BEGIN FOR i IN 1..%d LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$", count)
}

func TestPollingCarriesOnAfterPgUpgrade(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres())(t)
	type upgraded struct {
		*deployment
		sequence string
		unsent   []history.Event
	}
	var all []upgraded
	for _, keys := range []string{", retention: 1ms", ", progress: delete", ", progress: mark", ""} {
		d := newDeployment(t, server)
		d.configure(polling(d.URL)+keys, printed)
		writer := d
		if keys == "" {
			writer = d.firstRelease()
		}
		writer.expect(0, "init")
		sent := d.expectOnce(d.insert("a1"), writer.drain())
		if writer != d {
			// The new release runs once, with no init, and the old one writes the last checkpoint.
			d.drain()
			d.expectOnce(d.insert("b1"), writer.drain())
		}
		all = append(all, upgraded{deployment: d, sequence: testbed.Deliveries(sent)[0].Sequence})
	}
	pruned := all[0].deployment
	pruned.awaitPruned(0)
	pruned.expect(0, "checkpoint", "save", "app/s1", "before")
	saved := pruned.insert("c1")
	pruned.drain()
	for i := range all {
		all[i].unsent = all[i].insert("a2")
	}

	testkit.Check(t, server.UpgradeTo18())
	for _, d := range all {
		sent := d.expectOnce(slices.Concat(d.unsent, d.insert("a3")), d.drain())
		if now := testbed.Deliveries(sent)[0].Sequence; now <= d.sequence || now[:8] != d.sequence[:8] {
			t.Errorf("the sequence went from %s to %s", d.sequence, now)
		}
	}
	pruned.awaitPruned(3)
	testkit.Check(t, contains(pruned.expect(0, "replay", "app/s1", "--from", "before").Output(), saved[0].ID))
	testkit.Check(t, contains(pruned.expect(3, "replay", "app/s1", "--from", "2020-01-01T00:00:00Z").Log(), "were pruned"))
	pruned.expect(0, "checkpoint", "drop", "app/s1", "before")
	pruned.awaitPruned(0)
	pruned.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('flight', 'a', 'a4'); DELETE FROM outbox")
	pruned.expectGap("DELETE removed rows")
}

// As in a blue/green deployment, green is a physical copy of blue, which then follows it by logical replication.
func TestCloneWithAnotherHistoryIsAGap(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		tables string
		// greenAhead has green use transaction ids after the switchover, until it has passed blue.
		greenAhead bool
		reason     string
	}{
		"with relay's tables":    {"outbox, relay.routes, relay.horizons", true, "the checkpoint has passed its txid"},
		"with only the outbox's": {"outbox", false, "has not issued yet"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			blue := deployOn(t, testbed.Own(testbed.StartPostgres())(t), printed)
			committed := blue.insert("a1")
			blue.drain()
			blue.Exec("CREATE PUBLICATION green FOR TABLE " + c.tables)
			clone := testbed.Own(blue.Server.StartStandby(blue.Server.Port))(t)
			green := &deployment{Database: blue.On(clone), t: t, dir: t.TempDir()}
			green.configure(polling(green.URL), printed)
			testkit.Check(t, clone.Promote())
			green.Exec(fmt.Sprintf("CREATE SUBSCRIPTION green CONNECTION '%s' PUBLICATION green WITH (copy_data = false)", blue.URL))

			blue.Exec(useTransactionIDs(500))
			committed = append(committed, blue.insert("a2")...)
			blue.drain()
			committed = append(committed, blue.insert("a3")...)
			testkit.Eventually(t, "green has caught up", func() bool { return green.Number("SELECT count(*) FROM outbox") == 3 })
			green.Exec("DROP SUBSCRIPTION green")
			green.Exec("SELECT setval('outbox_seq_seq', 3)")
			if committed = append(committed, green.insert("a4")...); c.greenAhead {
				green.Exec(useTransactionIDs(1000))
			}
			green.expectGap(c.reason)

			green.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
			green.expectOnce(committed, green.drain())
			green.Exec(useTransactionIDs(1000))
			green.expectOnce(green.insert("a5"), green.drain())
		})
	}
}

func TestDeletedRowsHaltARouteItsSavedCheckpointAndItsReplay(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	d.drain()
	d.expect(0, "checkpoint", "save", "app/s1", "before")
	d.insert("a1", "a2")
	d.drain()
	d.Exec("DELETE FROM outbox WHERE event_type = 'a1'")
	d.drain()
	testkit.Check(t, contains(d.expect(3, "replay", "app/s1", "--from", "before").Log(), "DELETE removed rows"))
	testkit.Check(t, contains(d.expect(0, "checkpoint", "list", "--json").Output(), "DELETE removed rows"))

	daemon := d.daemon()
	daemon.awaitLog("relaying")
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('flight', 'a', 'a3'); TRUNCATE outbox")
	daemon.awaitLog("TRUNCATE removed rows")
	daemon.stopCleanly()
	after := d.insert("a4")
	d.expectGap("TRUNCATE removed rows")
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.expectOnce(after, d.drain())
}

func TestInitAddsTheTriggersToAnOutboxOfTheFirstRelease(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.Own(testbed.StartPostgres())(t))
	old := d.firstRelease()
	d.configure(polling(d.URL), printed)
	old.expect(0, "init")
	d.Exec(`CREATE ROLE daemon LOGIN; GRANT USAGE ON SCHEMA relay TO daemon;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO daemon; GRANT SELECT, DELETE ON outbox TO daemon`)
	d.expect(0, "init")

	d.configure(polling(strings.Replace(d.URL, "postgres@", "daemon@", 1))+", retention: 1ms", printed)
	d.expectOnce(d.insert("a1"), d.drain())
	// This position has read nothing, so the triggers would record any other delete.
	d.Exec(`INSERT INTO relay.routes (route, position) SELECT 'other', position - 'old' || jsonb_build_object('new', position->'old') FROM relay.routes`)
	if old.awaitPruned(0); d.Number("SELECT count(*) FROM relay.removals") > 0 {
		t.Error("the first release's pruning was recorded")
	}
	d.insert("a2")
	d.Exec("DELETE FROM outbox")
	d.expectGap("DELETE removed rows")
}

func TestDoctorReportsDeletesThatNoTriggerRecords(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.Own(testbed.StartPostgres())(t))
	d.Exec(`CREATE TABLE outbox (seq bigserial PRIMARY KEY, id uuid, aggregate_type text, aggregate_id text, event_type text, payload jsonb,
		created_at timestamptz NOT NULL DEFAULT now(), txid xid8 NOT NULL DEFAULT pg_current_xact_id()); CREATE INDEX ON outbox (txid)`)
	d.configure(polling(d.URL)+", retention: 1ms", printed)
	testkit.Check(t, contains(d.expect(0, "init").Log(), "CREATE TRIGGER relay_delete"))
	d.expectOnce(d.insert("a1", "a2"), d.drain())
	d.awaitPruned(0)
	testkit.Check(t, contains(d.expect(0, "doctor").Output(), "no deletes other than retention's"))
	d.insert("a3")
	d.Exec("DELETE FROM outbox")
	testkit.Eventually(t, "the deletes are counted", func() bool { return d.Number("SELECT pg_stat_get_tuples_deleted('outbox'::regclass)") == 3 })
	testkit.Check(t, contains(d.expect(0, "doctor").Output(), "count 1 rows that something other than"))
}
