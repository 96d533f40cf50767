package integration

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const largeLimits = ", max_event_size: 128MiB, timeout: 5m"

// behindLink is a deployment whose webhook rejects every event until accepting is set, and a link to its database.
type behindLink struct {
	*deployment
	link      *testbed.Link
	sink      destination
	accepting atomic.Bool
	// received is the size of the last body that was accepted.
	received atomic.Int64
}

func deployBehindLink(t *testing.T) *behindLink {
	d := &behindLink{deployment: newDeployment(t, testbed.SharedPostgres(t))}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if size, _ := io.Copy(io.Discard, r.Body); d.accepting.Load() {
			d.received.Store(size)
		} else {
			w.WriteHeader(http.StatusUnprocessableEntity)
		}
	}))
	t.Cleanup(receiver.Close)
	d.sink = destination{yaml: fmt.Sprintf("type: webhook, url: %q", receiver.URL)}
	d.link, d.lease = testbed.Own(testbed.StartLink("tcp", testbed.Loopback(d.Server.Port)))(t), "3s"
	d.configure(polling(d.URL)+largeLimits, d.sink)
	d.expect(0, "init")
	return d
}

// leader starts the one instance that uses the link, and returns once it leads.
func (d *behindLink) leader() *process {
	far := *d.deployment
	far.dir = d.t.TempDir()
	far.configure(polling(testbed.PostgresURL(d.link.Port, d.Name))+largeLimits, d.sink)
	leader := far.daemon()
	leader.awaitLog("msg=relaying")
	return leader
}

func (d *behindLink) insertLarge(size int) {
	d.Exec(fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', '1', 'large', to_jsonb('LARGE' || repeat('x', %d)))", size))
}

func TestStandbyTakesOverFromALeaderThatFreezesWhileParking(t *testing.T) {
	t.Parallel()
	d := deployBehindLink(t)
	leader := d.leader()
	stalled := d.link.StallAt(testbed.Stall{Bytes: 1 << 20})
	d.insertLarge(3 << 20)
	testbed.AwaitStall(t, stalled)
	leader.Signal(syscall.SIGSTOP)

	d.expect(0, "pause", "app/s1")
	d.expect(0, "resume", "app/s1")
	d.daemon()
	testkit.Eventually(t, "the standby has parked the event", func() bool { return len(d.parked()) == 1 })
}

func TestLargeEventIsParkedAndRetriedOverASlowLink(t *testing.T) {
	t.Parallel()
	// Each way takes longer than the lease.
	const size, rate = 4 << 20, 1 << 20
	d := deployBehindLink(t)
	d.leader()
	d.daemon().awaitLog("standing by")
	term := d.Number("SELECT epoch FROM relay.routes WHERE route = 'app/s1'")
	d.link.SetRate(rate)
	d.insertLarge(size)
	testkit.Eventually(t, "the event is parked", func() bool { return d.Number("SELECT max(last_parked) FROM relay.routes") == 1 })
	d.accepting.Store(true)
	d.expect(0, "parked", "retry", "app/s1")
	testkit.Eventually(t, "the event is delivered", func() bool { return d.received.Load() > size && d.Number("SELECT count(*) FROM relay.parked") == 0 })
	if last := d.Number("SELECT epoch FROM relay.routes WHERE route = 'app/s1'"); last != term {
		t.Errorf("the lease changed hands %d times", last-term)
	}
}
