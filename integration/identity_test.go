package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

// renameInConfig takes pairs of an old and a new name of a sink or a pipeline.
func (d *deployment) renameInConfig(pairs ...string) {
	d.t.Helper()
	for i := range pairs {
		pairs[i] = "  " + pairs[i] + ":"
	}
	path := filepath.Join(d.dir, "relay.yaml")
	testkit.Check(d.t, os.WriteFile(path+".new", []byte(strings.NewReplacer(pairs...).Replace(readText(d.t, path))), 0o600))
	testkit.Check(d.t, os.Rename(path+".new", path))
}

// another returns a deployment on the same database, with a config of its own.
func (d *deployment) another() *deployment {
	other := *d
	other.dir = d.t.TempDir()
	return &other
}

func expectNoRepeats(t *testing.T, receivers ...*hooktest.Receiver) {
	t.Helper()
	for _, receiver := range receivers {
		if repeats := receiver.Repeats.Load(); repeats > 0 {
			t.Errorf("%d repeats", repeats)
		}
	}
}

func TestRenamedRouteCarriesOn(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		first, second := hooktest.Start(t), hooktest.Start(t)
		d := deployWith(t, source, ", start: latest", webhookAt(first), webhookAt(second))
		d.drain()
		d.expect(0, "checkpoint", "save", "app/s1", "before")
		slots := d.slots()
		app, daemon := d.book(), d.daemon()
		daemon.awaitMore(20, "app/s1")
		for _, step := range []struct {
			pairs []string
			route string
		}{
			{[]string{"s1", "orders"}, "app/orders"},
			{[]string{"orders", "s2", "s2", "orders"}, "app/s2"},
			{[]string{"app", "shop"}, "shop/s2"},
		} {
			reloads := strings.Count(daemon.Log(), "reloaded the config")
			d.renameInConfig(step.pairs...)
			daemon.Signal(syscall.SIGHUP)
			testkit.Eventually(t, "the config is reloaded", func() bool { return strings.Count(daemon.Log(), "reloaded the config") > reloads })
			daemon.awaitMore(20, step.route)
		}
		testkit.Check(t, contains(d.expect(0, "checkpoint", "list", "shop/s2").Output(), "before"))
		testkit.Check(t, contains(d.expect(2, "teardown", "app/s1", "--yes").Log(), "shop/s2"))
		daemon.stopCleanly()
		d.expect(0, "init")
		d.audit(app, webhookAt(first), webhookAt(second))
		if expectNoRepeats(t, first, second); d.slots() != slots {
			t.Errorf("there are %d slots, want %d", d.slots(), slots)
		}
	})
}

func TestRenameInARollingDeployAndItsRollback(t *testing.T) {
	t.Parallel()
	topic := transactionalTopic(t)
	before := deploy(t, topic)
	after := before.another()
	after.configure(polling(after.URL), topic)
	after.renameInConfig("s1", "orders")
	app, old := before.book(), before.daemon()
	old.awaitMore(20)
	after.expect(0, "init")
	renamed := after.daemon()
	renamed.awaitReadiness(http.StatusOK, "app/orders standby")
	// The frozen leader may have a transaction open, which its successor must fence.
	old.Signal(syscall.SIGSTOP)
	renamed.awaitMore(20)
	old.Signal(syscall.SIGCONT)
	old.awaitReadiness(http.StatusOK, "app/s1 standby")
	renamed.Stop(syscall.SIGKILL)
	old.awaitMore(20)
	if repeated := before.audit(app, topic); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestRenamedRouteCarriesOnInDynamoDB(t *testing.T) {
	t.Parallel()
	receiver, d := hooktest.Start(t), newDynamoDeployment(t)
	d.onMoto("", webhookAt(receiver))
	testkit.Check(t, d.put("a"))
	d.drain()
	testkit.Check(t, d.put("a"))
	d.renameInConfig("s1", "orders")
	d.drain()
	if expectNoRepeats(t, receiver); len(receiver.Stored()) != 2 {
		t.Errorf("%d events arrived, want 2", len(receiver.Stored()))
	}
}

func TestAdviceToRenameIsSafeToFollow(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		old, moved := hooktest.Start(t), hooktest.Start(t)
		d := deployWith(t, source, ", start: latest", webhookAt(old))
		d.drain()
		d.insert("a1")
		d.drain()
		slots, pending := d.slots(), d.insert("a2")
		d.configure(source(d.URL)+", start: latest", webhookAt(moved))
		d.renameInConfig("s1", "orders")
		const advice = "`relay (route rename app/s1 app/orders)`"
		for _, said := range []string{d.expect(0, "init").Log(), d.drain().Log(), d.expect(0, "doctor").Output()} {
			if !regexp.MustCompile(advice).MatchString(strings.Join(strings.Fields(said), " ")) {
				t.Fatalf("no advice in %q", said)
			}
		}
		command := []string{"route", "rename", "app/s1", "app/orders"}
		daemon := d.daemon()
		daemon.awaitReadiness(http.StatusOK, "running")
		testkit.Check(t, contains(d.expect(1, append(command, "--yes")...).Log(), "stop that instance"))
		daemon.stopCleanly()
		testkit.Check(t, contains(d.expect(2, command...).Log(), "already run as a new route"))
		d.expect(0, append(command, "--yes")...)
		d.expect(0, command...)
		if said := d.drain().Log(); strings.Contains(said, "route rename") || d.slots() != slots {
			t.Errorf("%d slots, want %d; the log is %q", d.slots(), slots, said)
		}
		d.judge(pending, testkit.Must(moved.Read())(t))
	})
}

func TestRenameCommandKeepsParkedEventsAndFreesTheName(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusUnprocessableEntity)
		return true
	})
	d := deploy(t, webhookAt(receiver))
	parked := d.insert("a1", "a2")
	d.drain()
	for _, wrong := range [][]string{{"app/none", "app/x"}, {"app/s1", "no-slash"}, {"app/s1", "app/x@y"}, {"app/s1", "app/s1"}} {
		d.expect(2, "route", "rename", wrong[0], wrong[1])
	}
	d.expect(0, "route", "rename", "app/s1", "app/s2")
	testkit.Check(t, contains(d.expect(2, "teardown", "app/s1", "--yes").Log(), "app/s2"))
	testkit.Check(t, contains(d.expect(2, "teardown", "app/s2", "--yes").Log(), "app/s1"))

	reused := hooktest.Start(t)
	d.configure(polling(d.URL), destination{yaml: webhookAt(reused).yaml + ", start: latest"}, printed)
	testkit.Check(t, contains(d.expect(0, "parked", "list", "app/s2").Output(), parked[0].ID))
	d.expectOnce(parked, d.drain())
	later := d.insert("a3")
	d.expectOnce(later, d.drain())
	d.judge(later, testkit.Must(reused.Read())(t))
}

func TestTwoConfigsThatShareANameDoNotDivertEvents(t *testing.T) {
	t.Parallel()
	var ours, theirs []destination
	receiver, elsewhere := hooktest.Start(t), hooktest.Start(t)
	for n := range 3 {
		ours, theirs = append(ours, webhookAt(hooktest.Start(t))), append(theirs, webhookAt(elsewhere))
		if n == 0 {
			ours[n] = webhookAt(receiver)
		}
	}
	server := testbed.Own(testbed.StartPostgres())(t)
	d := newDeployment(t, server)
	d.lease = "3s"
	d.configure(polling(d.URL), ours...)
	d.expect(0, "init")
	other := d.another()
	other.configure(polling(d.URL), theirs...)
	leader := d.daemon()
	leader.awaitMetric("relay_leader", equals(3))
	standby := other.daemon()
	for _, daemon := range []*process{leader, standby} {
		daemon.awaitMetric("relay_route_conflict", equals(3))
		daemon.awaitLog("another destination")
		daemon.awaitReadiness(http.StatusOK, "conflict")
	}
	testkit.Check(t, contains(d.expect(0, "status").Output(), "conflict"))
	testkit.Check(t, contains(other.expect(0, "doctor").Output(), "conflict"))
	testkit.Check(t, contains(other.expect(1, "run", "--drain").Log(), "conflict"))

	// The leader's sessions end at a pause, a halt and a crash of the database, and it has not stopped.
	d.expect(0, "pause", "app/s1")
	d.expect(0, "resume", "app/s1")
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	committed := d.insert("a1")
	leader.awaitMetric("relay_halted", equals(1))
	receiver.Fail(nil)
	leader.awaitReadiness(http.StatusOK, "app/s1 running")
	server.Crash()
	standby.awaitMetric("relay_reconnecting", equals(3))
	testkit.Check(t, server.Start())
	committed = append(committed, d.insert("a2")...)
	d.drain()
	for _, sink := range ours {
		d.judge(committed, testkit.Must(sink.read())(t))
	}
	if requests := elsewhere.Requests.Load(); requests > 0 {
		t.Fatalf("%d requests went to the other config's sink", requests)
	}

	leader.stopCleanly()
	d.insert("a3")
	standby.awaitMetric("relay_events_delivered_total", atLeast(3))
	standby.awaitMetric("relay_route_conflict", equals(0))
}

func TestTeardownRefusesARouteWhoseSinkIsDown(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed)
	down := destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: t, timeout: 200ms, backoff: {base: 4s}", testbed.Loopback(testbed.FreePort()))}
	d.configure(streaming(d.URL), down)
	daemon := d.daemon()
	committed := d.insert("a1")
	daemon.awaitMetric("relay_reconnecting", equals(1))
	testkit.Check(t, contains(d.expect(1, "teardown", "app/s1", "--yes").Log(), "stop that instance"))
	daemon.stopCleanly()
	d.configure(streaming(d.URL), printed)
	d.expectOnce(committed, d.drain())
}

func TestSequenceRisesAfterATeardown(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	d := deployWAL(t, testbed.SharedPostgres(t), webhookAt(receiver))
	committed := d.insert("a1")
	d.drain()
	d.expect(0, "teardown", "app/s1", "--yes")
	// Polling numbers events far below the WAL's positions.
	d.configure(polling(d.URL)+", start: latest", webhookAt(receiver))
	d.renameInConfig("app", "shop")
	d.drain()
	committed = append(committed, d.insert("a2")...)
	d.drain()
	d.judge(committed, testkit.Must(receiver.Read())(t))
}

func TestStartOfOneSink(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		late := hooktest.Start(t)
		d := deployWith(t, source, "", printed)
		all := d.insert("a1")
		d.configure(source(d.URL), printed, destination{yaml: webhookAt(late).yaml + ", start: latest"})
		d.expect(0, "init")
		d.expectOnce(all, d.drain())
		later := d.insert("a2")
		d.drain()
		d.judge(later, testkit.Must(late.Read())(t))
	})
}

func TestCopyOfTheDatabaseDoesNotFenceTheOriginal(t *testing.T) {
	t.Parallel()
	server, topic, otherTopic := testbed.Own(testbed.StartPostgres())(t), transactionalTopic(t), transactionalTopic(t)
	d := deployOn(t, server, topic)
	app, original := d.book(), d.daemon()
	original.awaitMore(20)
	clone := testbed.Own(server.StartStandby(server.Port))(t)
	copied := d.another()
	copied.Database = d.On(clone)
	testkit.Check(t, clone.Promote())
	copied.configure(polling(copied.URL), otherTopic)
	restarts := testkit.Must(testbed.Metric(original.port, "relay_restarts_total"))(t)
	copied.insert("a1")
	copied.drain()
	original.awaitMore(50)
	if now := testkit.Must(testbed.Metric(original.port, "relay_restarts_total"))(t); now != restarts || strings.Contains(original.Log(), "FENCED") {
		t.Errorf("the original restarted %v times", now-restarts)
	}
	if repeated := d.audit(app, topic); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestVerifyAfterAChangeOfTopicOrFilter(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		topic := sharedTopic(t)
		d := deployWith(t, source, "", sharedTopic(t))
		d.insert("a1", "b1")
		d.drain()
		for n, sink := range []string{topic.yaml, topic.yaml + ", filter: {event_type: [a3]}", topic.yaml} {
			d.insert(fmt.Sprint("a", n+2), fmt.Sprint("b", n+2))
			d.configure(source(d.URL), destination{yaml: sink})
			d.drain()
			testkit.Check(t, contains(d.expect(0, "verify", "app/s1").Output(), "changed at"))
		}
		// What the new topic is owed is still audited.
		d.insert("a5")
		d.expect(0, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes")
		testkit.Check(t, contains(d.expect(1, "verify", "app/s1").Log(), "has 1 missing, 0 extra"))
	})
}
