package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit"
)

func TestTenKills(t *testing.T) {
	t.Parallel()
	for name, newSink := range map[string]func(*testing.T) destination{"kafka": sharedTopic, "sqs": emulatedQueue} {
		t.Run(name, func(t *testing.T) {
			sink := newSink(t)
			d := deploy(t, sink)
			app := d.book()
			for kill := range 10 {
				daemon := d.daemon()
				daemon.awaitMore(float64(50 + 70*kill))
				// Most runs live to store a checkpoint, and die some way past it.
				if kill%3 > 0 {
					d.awaitCheckpoint()
					daemon.awaitMore(20)
				}
				daemon.Stop(syscall.SIGKILL)
			}
			if d.audit(app, sink); app.Rollbacks.Load() == 0 || app.Undone.Load() == 0 {
				t.Error("the writers rolled nothing back")
			}
		})
	}
}

func failFlight(number string) fakesqs.Behaviour {
	return fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["aggregate_id"].StringValue == number {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}}
}

func TestSIGTERMRepeatsNothing(t *testing.T) {
	t.Parallel()
	// The queue fails one flight for good, so its checkpoint has events settled beyond the position.
	queue, stuck := fakeQueue(t, "events")
	queue.Behave(failFlight("RL107"))
	topic := sharedTopic(t)
	d := deploy(t, topic, stuck)
	d.stopRepeatedly(d.book(), queue, topic, stuck)
}

func (d *deployment) stopRepeatedly(app *flights.App, queue *fakesqs.Queue, destinations ...destination) {
	for range 5 {
		daemon := d.daemon()
		daemon.awaitMore(200, "s1")
		daemon.awaitMore(200, "s2")
		daemon.stopCleanly()
	}
	queue.Behave(fakesqs.Behaviour{})
	if repeated := d.audit(app, destinations...); repeated > 0 {
		d.t.Errorf("%d repeats", repeated)
	}
}

func TestBrokerCrashHeals(t *testing.T) {
	t.Parallel()
	broker := testbed.Own(testbed.StartKafka())(t)
	topic := kafkaTopic(t, broker, broker.Address)
	topic.yaml += ", timeout: 2s, backoff: {max: 1s}"
	d := deploy(t, topic)
	app, daemon := d.book(), d.daemon()
	daemon.awaitMore(300)
	broker.Crash()
	daemon.awaitMetric("relay_retries_total", atLeast(1))
	daemon.awaitMetric("relay_oldest_pending_age_seconds", atLeast(2))
	testkit.Check(t, broker.Start())
	daemon.awaitMore(2000)
	d.audit(app, topic)
}

func TestSIGTERMWithAnUnansweredProduce(t *testing.T) {
	t.Parallel()
	broker := testbed.Own(testbed.StartKafka())(t)
	topic := kafkaTopic(t, broker, broker.ProxiedAddress)
	topic.yaml += ", timeout: 2s"
	d := deploy(t, topic)
	app, daemon := d.book(), d.daemon()
	daemon.awaitMore(100)
	broker.Proxy.Set(testbed.Silent)
	daemon.awaitMetric("relay_oldest_pending_age_seconds", atLeast(1))
	daemon.stopCleanly()
	broker.Proxy.Set(testbed.Healthy)
	d.audit(app, topic)
}

func TestSecondSignalExitsAtOnce(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events.fifo")
	sink.yaml += ", timeout: 1h"
	d := deploy(t, sink)
	queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Hang})
	committed, daemon := d.insert("a1"), d.daemon()
	daemon.awaitMetric("relay_in_flight", atLeast(1))
	daemon.Signal(syscall.SIGTERM)
	daemon.awaitLog("finishing the calls in flight")
	// A signal that comes right behind the first counts as the same one.
	testkit.Eventually(t, "it exits", func() bool {
		daemon.Signal(syscall.SIGTERM)
		return daemon.Exited()
	})
	if status := daemon.Wait(); status != 1 || !strings.Contains(daemon.Log(), "exiting at once") {
		t.Errorf("exit status %d", status)
	}
	queue.Behave(fakesqs.Behaviour{})
	d.drain()
	d.judge(committed, testkit.Must(sink.read())(t))
}

func TestDatabaseCrashesHeal(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"direct", "pooled"} {
		t.Run(path, func(t *testing.T) {
			server := testbed.Own(testbed.StartPostgres())(t)
			d, port := newDeployment(t, server), server.Port
			if path == "pooled" {
				port = testbed.Own(testbed.StartPooler(server))(t).Port
			}
			topic, queue := sharedTopic(t), emulatedQueue(t)
			d.configure(polling(testbed.PostgresURL(port, d.Name))+", retention: 1ms", topic, queue)
			d.expect(0, "init")
			app, daemon := d.book(), d.daemon()
			for range 3 {
				daemon.awaitMore(300, "s1")
				server.Crash()
				testkit.Check(t, server.Start())
			}
			daemon.awaitMore(300, "s1")
			daemon.awaitMetric("relay_rows_pruned_total", atLeast(1))
			d.audit(app, topic, queue)
		})
	}
}

func TestSilentDatabaseIsNoticed(t *testing.T) {
	t.Parallel()
	d, topic := newDeployment(t, testbed.SharedPostgres(t)), sharedTopic(t)
	proxy := testbed.Own(testbed.StartProxy(d.Server.Port))(t)
	d.configure(polling(testbed.PostgresURL(proxy.Port, d.Name)), topic)
	d.expect(0, "init")
	app, daemon := d.book(), d.daemon()
	daemon.awaitMore(100)
	proxy.Set(testbed.Silent)
	// A read or the lease's renewal may notice first, but every later attempt fails to connect.
	daemon.awaitReadiness(http.StatusServiceUnavailable, "no answer from Postgres")
	daemon.awaitLog("no answer from Postgres in time")
	proxy.Set(testbed.Healthy)
	daemon.awaitMore(100)
	d.audit(app, topic)
}

func TestDeadSinkHoldsUpOnlyItsRoute(t *testing.T) {
	t.Parallel()
	queue, dead := fakeQueue(t, "events.fifo")
	// Once the whole sink has been down for backoff.max, the route defers what is in its buffer. This test ends before that.
	dead.yaml = fmt.Sprintf("type: sqs, queue_url: %q, endpoint: %q, backoff: {base: 10ms, max: 1h}, timeout: 300ms, limits: {in_flight: 2, buffer: 64KiB}",
		queue.URL, queue.Endpoint)
	topic := sharedTopic(t)
	d := deploy(t, topic, dead)
	app, daemon := d.book(), d.daemon()
	for _, fault := range []func(*http.Request, []fakesqs.Entry) fakesqs.Fault{fakesqs.Hang, fakesqs.Unavailable} {
		queue.Behave(fakesqs.Behaviour{OnRequest: fault})
		daemon.awaitMore(700, "s1")
		daemon.awaitMetric("relay_buffer_bytes", func(bytes float64) bool { return bytes > 32<<10 && bytes <= 64<<10 }, "s2")
		if deferred := testkit.Must(testbed.Metric(daemon.port, deferredEvents, "s2"))(t); deferred > 0 {
			t.Fatalf("%.0f events are deferred, which the outbox should have kept", deferred)
		}
	}
	queue.Behave(fakesqs.Behaviour{})
	d.expect(0, "resume", "app/s2") // This ends the backoff.
	d.audit(app, topic, dead)
}

// takeOverFromFrozenLeader needs events to be flowing. It leaves the first instance thawed, as the second's standby.
func (d *deployment) takeOverFromFrozenLeader() (first, second *process) {
	d.t.Helper()
	first = d.daemon()
	first.awaitMore(100)
	second = d.daemon()
	second.awaitReadiness(http.StatusOK, "standby")
	first.Signal(syscall.SIGSTOP)
	second.awaitMore(300)
	first.Signal(syscall.SIGCONT)
	first.awaitReadiness(http.StatusOK, "standby")
	return first, second
}

func TestStandbyTakesOver(t *testing.T) {
	t.Parallel()
	d, topic := newDeployment(t, testbed.SharedPostgres(t)), sharedTopic(t)
	pooler := testbed.Own(testbed.StartPooler(d.Server))(t)
	d.configure(polling(testbed.PostgresURL(pooler.Port, d.Name)), topic)
	d.expect(0, "init")
	app := d.book()
	first, second := d.takeOverFromFrozenLeader()

	d.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'relay' AND datname = current_database()")
	second.Stop(syscall.SIGKILL)
	first.awaitMore(300)
	d.audit(app, topic)
}

func TestFailedEntriesKeepTheirGroupsOrder(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events.fifo")
	random := rand.New(rand.NewPCG(1, 1))
	queue.Behave(fakesqs.Behaviour{OnEntry: func(fakesqs.Entry) fakesqs.Fault {
		return []fakesqs.Fault{{Code: "InternalError", Status: 500}, {Unmentioned: true}, {}, {}, {}, {}}[random.IntN(6)]
	}})
	d := deploy(t, sink)
	app := d.book()
	testkit.Eventually(t, "there is a backlog", func() bool { return app.Commits.Load() > 500 })
	app.Close()
	// Aggregates of two types that share an id share a group too.
	d.Exec("UPDATE outbox SET aggregate_type = 'seat' WHERE seq % 2 = 0")
	d.audit(app, sink)
}
