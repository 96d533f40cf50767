package integration

import (
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestSavedCheckpointOutlastsAFailover(t *testing.T) {
	t.Parallel()
	p := deployPair(t, printed)
	testkit.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	daemon := p.daemon()
	p.awaitCopiedSlot()
	p.expect(0, "checkpoint", "save", "app/s1", "saved")
	committed := p.insert("a1", "b1", "a2")
	p.Exec("DELETE FROM outbox")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(3))
	testkit.Eventually(t, "the standby has the saved checkpoint's slot", func() bool {
		p.Exec("SELECT pg_log_standby_snapshot()")
		return p.standby.Number("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == 2
	})
	daemon.stopCleanly()
	p.failOver()
	p.drain()
	p.expectOnce(committed, p.expect(0, "replay", "app/s1", "--from", "saved"))
}

func TestSavedCheckpointReachesASlowStandbyOrDoctorSaysSo(t *testing.T) {
	t.Parallel()
	primary := testbed.Own(testbed.StartPostgres18())(t)
	p := pair{deployment: newDeployment(t, primary)}
	p.standby = p.On(testbed.Own(primary.StartStandby(primary.Port, "wal_receiver_status_interval=1s"))(t))
	testkit.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	p.configure(streaming(p.URL), printed)
	p.expect(0, "init")
	daemon := p.daemon()
	testkit.Check(t, p.standby.Server.Set("sync_replication_slots", "on"))
	p.awaitCopiedSlot()
	// From here on the standby looks for slots only when the test says so.
	testkit.Check(t, p.standby.Server.Set("sync_replication_slots", "off"))
	testkit.Eventually(t, "the standby has stopped synchronizing", func() bool {
		return p.standby.Number("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'slotsync worker'") == 0
	})
	synchronize := func() { _ = testbed.Exec(p.standby.URL, "SELECT pg_sync_replication_slots()") } // It fails while the standby is behind.
	write := func() { p.Exec("SELECT pg_current_xact_id()"); p.Exec("SELECT pg_log_standby_snapshot()") }
	const warning = "cannot synchronize slot"

	p.expect(0, "checkpoint", "save", "app/s1", "first")
	p.Exec(`UPDATE relay.slots SET plan = '{"copied_at": "infinity"}' WHERE plan ? 'copied_at'`)
	// The route's slot would follow each of these checkpoints.
	for range 5 {
		write()
		end := p.Number("SELECT (pg_current_wal_lsn() - '0/0')::bigint")
		testkit.Eventually(t, "the route has stored a later checkpoint", func() bool {
			return p.Number("SELECT coalesce(max((position->>'lsn')::pg_lsn - '0/0'), 0)::bigint FROM relay.routes") >= end
		})
	}
	testkit.Eventually(t, "the standby has the saved checkpoint's slot", func() bool {
		synchronize()
		return p.standby.Number("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == 2
	})
	if report := p.expect(0, "doctor").Output(); strings.Contains(report, warning) {
		t.Errorf("doctor warns of a slot that the standby has:\n%s", report)
	}

	// This time the standby looks only after the route has stopped waiting for it.
	p.expect(0, "checkpoint", "drop", "app/s1", "first")
	synchronize()
	p.expect(0, "checkpoint", "save", "app/s1", "second")
	p.Exec(`UPDATE relay.slots SET plan = '{}' WHERE plan ? 'copied_at'`)
	testkit.Eventually(t, "the route's slot has moved on", func() bool {
		write()
		return p.Number("SELECT count(DISTINCT catalog_xmin::text) FROM pg_replication_slots WHERE failover") == 2
	})
	testkit.Eventually(t, "doctor warns", func() bool {
		synchronize()
		return strings.Contains(p.expect(0, "doctor").Output(), warning)
	})
	daemon.stopCleanly()
}
