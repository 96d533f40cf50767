package integration

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestReload(t *testing.T) {
	t.Parallel()
	kept, added := sharedTopic(t), sharedTopic(t)
	d := deploy(t, kept)
	app, daemon := d.book(), d.daemon()
	daemon.awaitMore(50)
	const epoch = "SELECT epoch FROM relay.routes WHERE route = 'app/s1'"
	term := d.Number(epoch)

	kept.yaml += ", limits: {in_flight: 3}, timeout: 7s"
	d.configure(polling(d.URL), kept, added)
	daemon.awaitMetric("relay_in_flight_ceiling", equals(3), "s1")
	daemon.awaitMore(50, "s2")

	path := filepath.Join(d.dir, "relay.yaml")
	testkit.Check(t, os.WriteFile(path, []byte("pipelines: {app: {sorce: {}}}"), 0o600))
	daemon.Signal(syscall.SIGHUP)
	daemon.awaitMetric("relay_config_valid", equals(0))
	daemon.awaitLog(`did you mean \"source\"`)
	daemon.awaitMore(50, "s2")

	// A sink that is changed in another way is started again, and repeats nothing.
	added.yaml += ", compression: zstd"
	d.configure(polling(d.URL), kept, added)
	daemon.awaitMetric("relay_config_valid", equals(1))
	daemon.awaitMore(50, "s2")

	d.configure(polling(d.URL), kept)
	testkit.Eventually(t, "the removed route has gone", func() bool {
		_, page, err := testbed.Get(daemon.port, "/metrics")
		return err == nil && !strings.Contains(page, "app/s2") && d.Number("SELECT count(holder) FROM relay.routes") == 1
	})
	if daemon.awaitMore(50); d.Number(epoch) != term {
		t.Error("the route that stayed was restarted")
	}
	daemon.stopCleanly()
	d.configure(polling(d.URL), kept, added)
	if repeated := d.audit(app, kept, added); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestPauseOutlastsARestart(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	first := d.daemon()
	first.awaitReadiness(http.StatusOK, "running")
	d.expect(0, "pause", "app/s1")
	committed := d.insert("a1")
	first.awaitMetric("relay_oldest_pending_age_seconds", func(age float64) bool { return age > 0 })
	first.Stop(syscall.SIGKILL)
	second := d.daemon()
	second.awaitReadiness(http.StatusOK, "paused")
	second.awaitMetric("relay_breaker_open", equals(1))
	testkit.Check(t, contains(d.expect(1, "run", "--drain").Log(), "relay resume app/s1"))
	if first.Output()+second.Output() != "" {
		t.Fatal("an event was sent during the pause")
	}
	d.expect(0, "resume", "app/s1")
	d.drainBeside(second, 1)
	d.expectOnce(committed, second)
}

func TestRoutesSpreadOverInstances(t *testing.T) {
	t.Parallel()
	sinks := []destination{sharedTopic(t), sharedTopic(t), sharedTopic(t), sharedTopic(t)}
	d := deploy(t, sinks...)
	app, first := d.book(), d.daemon()
	first.awaitMetric("relay_leader", equals(4))
	second := d.daemon()
	second.awaitMetric("relay_leader", equals(2))
	second.awaitMore(100)
	first.awaitMetric("relay_leader", equals(2))
	_, status, err := testbed.Get(first.port, "/api/status")
	testkit.Check(t, err)
	testkit.Check(t, contains(status, `"hot_aggregates":{"calls":[{"aggregate_type":"flight","aggregate_id":"RL`))
	if repeated := d.audit(app, sinks...); repeated > 0 {
		t.Errorf("the handovers repeated %d events", repeated)
	}
}
