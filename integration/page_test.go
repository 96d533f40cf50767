package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/browser"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
)

func (p *process) page() *browser.Tab {
	p.t.Helper()
	p.awaitMetric("relay_leader", atLeast(0))
	return browser.Open(p.t, "http://"+testbed.Loopback(p.port)+"/")
}

// paste is runFromPage for a command that must succeed.
func (d *deployment) paste(tab *browser.Tab, beginning string) {
	d.t.Helper()
	if output, err := d.runFromPage(tab, beginning); err != nil {
		d.t.Fatalf("%s: %v\n%s", beginning, err, output)
	}
}

// runFromPage runs the command on the page that begins so, as an operator would.
func (d *deployment) runFromPage(tab *browser.Tab, beginning string) (string, error) {
	d.t.Helper()
	tab.Await("#route code", beginning)
	_, rest, _ := strings.Cut(tab.Text("#route code"), beginning)
	rest, _, _ = strings.Cut(rest, "\n")
	shell := exec.Command("sh", "-c", beginning+rest)
	shell.Dir, shell.Env = d.dir, append(os.Environ(), "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"))
	output, err := shell.CombinedOutput()
	return string(output), err
}

func TestPageShowsTextAsTextAndItsCommandsCure(t *testing.T) {
	t.Parallel()
	const aggregate, refusal, outage = `<img src=x onerror=document.title=1>`, `<script>document.title=2</script>`, `</pre><marquee>down</marquee>`
	const password, payload = "hunter2-password", "private-payload"
	queue, sink := fakeQueue(t, "events")
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.configure(polling(strings.Replace(d.URL, "postgres@", "postgres:"+password+"@", 1)), sink)
	d.expect(0, "init")
	write := func(aggregate, kind string, events int) {
		d.Exec(fmt.Sprintf(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, headers)
			SELECT '<u>flight', '%s', '%s', '"%s"', '{"note": "%[3]s"}' FROM generate_series(1, %d)`, aggregate, kind, payload, events))
	}
	refusing := fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["event_type"].StringValue == "<i>Poison" {
			return fakesqs.Fault{Code: "InvalidMessageContents", Message: refusal, Status: 400}
		}
		return fakesqs.Fault{}
	}}
	queue.Behave(refusing)
	daemon := d.daemon()
	tab := daemon.page()
	tab.Await("main", "Every route is healthy", "postgres-poll", "sqs · events")

	write(aggregate, "<i>Poison", 1)
	write(aggregate, "Booked", 2)
	tab.Await(".parked", "<u>flight "+aggregate, "3 events", "<i>Poison", refusal)
	tab.Await(".hot", aggregate)
	queue.Behave(fakesqs.Behaviour{OnEntry: func(fakesqs.Entry) fakesqs.Fault {
		return fakesqs.Fault{Code: "InternalError", Message: outage, Status: 500}
	}})
	write("b", "Booked", 1)
	tab.Await("#route", "The sink is failing", outage)
	tab.Await("#map", "breaker open")
	if made := tab.Count("main :is(img, script, marquee, u, i)"); made > 0 {
		t.Errorf("%d elements were made from text", made)
	}
	if !browser.Eval[bool](tab, "(() => { try { document.createElement('p').innerHTML = '<b>'; return false } catch { return true } })()") {
		t.Error("the policy lets a script parse markup")
	}
	tab.Forgive("TrustedHTML")
	_, report, err := testbed.Get(daemon.port, "/api/status?since=0")
	if testkit.Check(t, err); strings.Contains(report, password) || strings.Contains(report, payload) {
		t.Errorf("a secret or a payload is in %s", report)
	}

	d.paste(tab, "relay pause")
	tab.Await("#route", "Paused by an operator", "forced open")
	queue.Behave(refusing)
	d.paste(tab, "relay resume")
	// A new session has read these from the store.
	tab.Await("#route", "closed", aggregate, refusal)
	d.paste(tab, "relay parked skip")
	tab.Await("main", "Every route is healthy", "3 events")

	testkit.Check(t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte("pipelines: 3"), 0o600))
	tab.Await("#overview", "The config file was refused", "relay check")
	daemon.Stop(syscall.SIGKILL)
	tab.Await("#connection", "Cannot reach relay")
}

func TestPageOfAStandbyThatTakesOverAndMeetsAGap(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	d.insert("a1", "a2")
	leader := d.daemon()
	leader.awaitMetric("relay_events_delivered_total", equals(2))
	tab := d.daemon().page()
	tab.Await("main", "This instance is a standby", fmt.Sprintf(":%d:", leader.PID()))
	leader.stopCleanly()
	tab.Await("#overview", "Every route is healthy")

	d.Exec("ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL)")
	tab.Await("#route", "Halted at a gap", "relay checkpoint reset app/s1 --to earliest")
}

func TestPageHasTheWALThatSlotsAndPinsHold(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed)
	tab := d.daemon().page()
	tab.Await(".bulkhead", "WAL held")
	d.expect(0, "checkpoint", "save", "app/s1", "before-launch")
	tab.Await(".bulkhead", "WAL held by before-launch")
}

func TestStatusRequestsNeverReachTheDatabase(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	proxy := testbed.Own(testbed.StartProxy(d.Server.Port))(t)
	d.configure(polling(testbed.PostgresURL(proxy.Port, d.Name)), printed)
	daemon := d.daemon()
	daemon.awaitReadiness(200, "running")
	// A request that waited for the database would now get no answer.
	proxy.Set(testbed.Silent)
	const clients, each = 4, 100
	before := proxy.Accepted.Load()
	var asking sync.WaitGroup
	for range clients {
		asking.Go(func() {
			for range each {
				if code, body, err := testbed.Get(daemon.port, "/api/status?since=0"); code != 200 || !strings.Contains(body, `"route":"app/s1"`) {
					t.Errorf("%d %s %v", code, body, err)
					return
				}
			}
		})
	}
	asking.Wait()
	// The route itself tries to reconnect now and then.
	if connections := proxy.Accepted.Load() - before; connections > each/4 {
		t.Errorf("%d connections during %d requests", connections, clients*each)
	}
}
