package integration

import (
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
)

const (
	outboxByTime = `
		CREATE TABLE outbox (seq bigserial, id uuid NOT NULL DEFAULT gen_random_uuid(), aggregate_type text, aggregate_id text, event_type text, payload jsonb,
			created_at timestamptz NOT NULL DEFAULT now(), txid xid8 NOT NULL DEFAULT pg_current_xact_id()) PARTITION BY RANGE (created_at);
		CREATE TABLE past PARTITION OF outbox FOR VALUES FROM ('2001-01-01') TO ('2002-01-01');
		CREATE TABLE present PARTITION OF outbox FOR VALUES FROM ('2002-01-01') TO ('2999-01-01');
		CREATE INDEX ON outbox (seq); CREATE INDEX ON outbox (txid)`
	backdatedInsert  = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) VALUES ('flight', 'z', 'z1', '2001-06-01')"
	rolledBackInsert = "BEGIN; INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('flight', 'z', 'z2'); ROLLBACK"
)

// deployByTime makes an outbox that is partitioned by time, and runs the statements that init prints for it.
func deployByTime(t *testing.T) *deployment {
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec(outboxByTime)
	d.configure(polling(d.URL), printed)
	setup := d.expect(0, "init")
	d.Exec(regexp.MustCompile(`CREATE TRIGGER.*;`).FindString(setup.Output() + setup.Log()))
	return d
}

// expectAccepted runs the preview and then the reset. Each must name every removal once.
func (d *deployment) expectAccepted(removals ...string) {
	d.t.Helper()
	preview := d.expect(2, "checkpoint", "reset", "app/s1", "--to", "checkpoint").Log()
	applied := d.expect(0, "checkpoint", "reset", "app/s1", "--to", "checkpoint", "--yes").Output()
	for _, removal := range removals {
		if strings.Count(preview, removal) != 1 || strings.Count(applied, removal) != 1 {
			d.t.Fatalf("want %q once in each of:\n%s\n%s", removal, preview, applied)
		}
	}
}

func TestDeleteAfterASwitchToPollingIsAGap(t *testing.T) {
	t.Parallel()
	// A new slot waits for every transaction of its server, so the cases share a server of their own and take turns.
	server := testbed.Own(testbed.StartPostgres())(t)
	for name, keys := range map[string]struct{ kind, further string }{
		"wal": {walKind, ""}, "printed": {walKind, ""}, "upgraded": {walKind, ""},
		"delete": {pollingKind, ", progress: delete"}, "mark": {pollingKind, ", progress: mark"},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDeployment(t, server)
			d.useType(keys.kind, keys.further, printed)
			if name == "printed" {
				// The route makes its own slot. The rest of the script needs one round trip for each statement.
				tables, _, _ := strings.Cut(d.expect(0, "init", "--print").Output(), "-- Each slot")
				d.Exec(tables)
			} else {
				d.expect(0, "init")
			}
			if name == "upgraded" {
				// The first release made none of these.
				d.Exec("DROP FUNCTION relay.record_removal CASCADE; DROP TABLE relay.removals, relay.removals_fallback; COMMENT ON TABLE outbox IS NULL")
				d.expect(0, "init")
			}
			d.expectOnce(d.insert("a1"), d.drain())
			d.Exec("DELETE FROM outbox")
			if records := d.Number("SELECT (SELECT count(*) FROM relay.removals) + (SELECT count(*) FROM relay.removals_fallback)"); records > 0 {
				t.Fatalf("the trigger wrote %d records, though no route has a cursor", records)
			}
			d.useType(pollingKind, "", printed)
			d.drain()
			d.insert("a2")
			d.Exec("DELETE FROM outbox")
			d.expectGap("DELETE removed rows")
		})
	}
}

func TestTriggerAdviceCoversPartitionsOfPastTime(t *testing.T) {
	t.Parallel()
	d := deployByTime(t)
	d.Exec(backdatedInsert)
	d.drain()
	d.Exec(rolledBackInsert)
	left := d.insert("a1")
	d.Exec("DROP TABLE past")
	d.expectOnce(left, d.drain())
}

func TestPartitionOfPastTimeIsDroppedBeforeTheFirstRun(t *testing.T) {
	t.Parallel()
	for _, row := range []string{"none", "before init", "after init"} {
		t.Run(row, func(t *testing.T) {
			t.Parallel()
			d := deployByTime(t)
			if row == "before init" {
				d.Exec(backdatedInsert)
			}
			if d.expect(0, "init"); row == "after init" {
				d.Exec(backdatedInsert)
			}
			d.Exec(rolledBackInsert)
			left := d.insert("a1")
			if d.Exec("DROP TABLE past"); row != "none" {
				d.expectGap("rows left the outbox")
				d.expectAccepted("rows left the outbox")
			}
			d.expectOnce(left, d.drain())
		})
	}
}

func TestResetNamesEveryRemovalThatItAccepts(t *testing.T) {
	t.Parallel()
	d := deployByTime(t)
	// A default partition gets no trigger for late inserts.
	d.Exec("DROP TRIGGER IF EXISTS relay_late_insert ON past; ALTER TABLE outbox DETACH PARTITION past; ALTER TABLE outbox ATTACH PARTITION past DEFAULT")
	d.drain()
	d.Exec(backdatedInsert)
	d.Exec("DROP TABLE past")
	d.expectGap("was dropped or detached")
	left := d.insert("a1")
	d.insert("b1")
	d.Exec("DELETE FROM outbox WHERE event_type = 'b1'")
	d.expectAccepted("was dropped or detached", "DELETE removed rows", "(rows: 1, with seq from 3 to 3)")
	d.expectOnce(left, d.drain())
}

func TestCommandsSeeARemovalBeforeTheFirstRun(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	d.insert("a1")
	d.Exec("DELETE FROM outbox")
	left := d.insert("a2")
	for _, command := range []string{"status", "doctor"} {
		p := d.start(command)
		p.Wait()
		if !strings.Contains(strings.Join(strings.Fields(p.Output()), " "), "DELETE removed rows") {
			t.Errorf("relay %s shows no gap:\n%s", command, p.Output())
		}
	}
	d.expectAccepted("DELETE removed rows")

	// A later removal is a new gap.
	d.insert("b1")
	d.Exec("DELETE FROM outbox WHERE event_type = 'b1'")
	d.expectAccepted("(rows: 1, with seq from 3 to 3)")
	d.expect(2, "checkpoint", "reset", "app/s1", "--to", "checkpoint", "--yes")
	d.expectOnce(left, d.drain())
}
