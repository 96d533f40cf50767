package integration

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// pair is a deployment on a primary whose standby copies its slots.
type pair struct {
	*deployment
	standby *testbed.Database
	// link carries the standby's connections to the primary.
	link *testbed.Proxy
}

func deployPair(t *testing.T, sink destination) pair {
	primary := testbed.Own(testbed.StartPostgres18())(t)
	p := pair{deployment: newDeployment(t, primary), link: testbed.Own(testbed.StartProxy(primary.Port))(t)}
	p.standby = p.On(testbed.Own(primary.StartStandby(p.link.Port, "sync_replication_slots=on"))(t))
	p.configure(streaming(fmt.Sprintf("postgres://postgres@%s,%s/%s?sslmode=disable", testbed.Loopback(p.standby.Server.Port), testbed.Loopback(primary.Port), p.Name)), sink)
	testkit.Check(t, contains(p.expect(0, "init").Log(), "synchronized_standby_slots is empty"))
	return p
}

func (p pair) awaitCopiedSlot() {
	testkit.Eventually(p.t, "the standby has the slot", func() bool {
		p.Exec("SELECT pg_log_standby_snapshot()")
		return p.standby.Number("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == 1
	})
}

func (p pair) failOver() {
	p.Server.Crash()
	testkit.Check(p.t, p.standby.Server.Promote())
	p.Database = p.standby
}

func TestFailoverUnderLoad(t *testing.T) {
	t.Parallel()
	topic := sharedTopic(t)
	p := deployPair(t, topic)
	testkit.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	app, daemon := p.book(), p.daemon()
	p.awaitCopiedSlot()
	daemon.awaitMore(1500)
	p.failOver()
	app.Close()
	app = p.book()
	daemon.awaitMore(500)
	p.audit(app, topic)
}

// The standby's copy of the slot must never be ahead of its copy of the checkpoint.
func TestSlotWaitsForTheStandbyToHaveTheCheckpoint(t *testing.T) {
	t.Parallel()
	p := deployPair(t, printed)
	testkit.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	daemon := p.daemon()
	p.awaitCopiedSlot()
	p.insert("a1")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
	p.link.Set(testbed.Refusing)
	daemon.awaitLog("synchronized_standby_slots")
	cut := p.Number("SELECT extract(epoch FROM now())::bigint")
	testkit.Eventually(t, "the lease has been renewed for a while", func() bool {
		return p.Number("SELECT extract(epoch FROM expires_at)::bigint FROM relay.routes") > cut+3
	})
	confirmed := p.Number("SELECT (confirmed_flush_lsn - '0/0')::bigint FROM pg_replication_slots WHERE failover")
	if copied := p.standby.Number("SELECT ((position->>'lsn')::pg_lsn - '0/0')::bigint FROM relay.routes"); confirmed > copied {
		t.Errorf("the slot is %d bytes ahead of the standby's checkpoint", confirmed-copied)
	}
	p.link.Set(testbed.Healthy)
	p.insert("a2")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(2))
}

func TestFailoverThatLosesSentEventsIsAGap(t *testing.T) {
	t.Parallel()
	p := deployPair(t, printed)
	daemon := p.daemon()
	daemon.awaitReadiness(http.StatusOK, "running")
	p.awaitCopiedSlot()
	p.link.Set(testbed.Refusing)
	p.insert("a1")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
	p.failOver()
	committed := p.insert("b1")
	daemon.awaitReadiness(http.StatusServiceUnavailable, "forked from it")

	// The new primary's WAL alone would not show it to the next process.
	daemon.stopCleanly()
	testkit.Check(t, contains(p.expect(3, "run", "--drain").Log(), "forked from it"))
	p.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	p.judge(committed, testkit.Must(testbed.EnvelopeMessages(p.drain().Output()))(t)[:1])
}
