package integration

import (
	"testing"

	"github.com/relay/relay/internal/testbed"
)

func TestSavedCheckpointOutlastsAFailover(t *testing.T) {
	t.Parallel()
	p := deployPair(t, printed)
	testbed.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	daemon := p.daemon()
	p.awaitCopiedSlot()
	p.expect(0, "checkpoint", "save", "app/s1", "saved")
	committed := p.insert("a1", "b1", "a2")
	p.Exec("DELETE FROM outbox")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(3))
	testbed.Eventually(t, "the standby has the saved checkpoint's slot", func() bool {
		p.Exec("SELECT pg_log_standby_snapshot()")
		return p.standby.Number("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == 2
	})
	daemon.stopCleanly()
	p.failOver()
	p.drain()
	p.expectOnce(committed, p.expect(0, "replay", "app/s1", "--from", "saved"))
}
