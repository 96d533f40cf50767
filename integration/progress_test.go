package integration

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
)

// homeMadeOutbox has no txid.
const homeMadeOutbox = `
	CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), "Position" bigserial, aggregate_type text, aggregate_id text, event_type text,
		payload jsonb, sent boolean NOT NULL DEFAULT false);
	CREATE INDEX ON outbox ("Position", id);`

// inEachMode runs the test for each way of using rows up. It deploys one sink on a homeMadeOutbox.
func inEachMode(t *testing.T, test func(t *testing.T, deploy func(sourceKeys string, sink destination) *deployment)) {
	for name, progress := range map[string]string{"delete": ", progress: delete", "mark": ", progress: mark, columns: {processed_at: sent}"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(sourceKeys string, sink destination) *deployment {
				d := newDeployment(t, testbed.SharedPostgres(t))
				d.Exec(homeMadeOutbox)
				d.configure(polling(d.URL)+progress+sourceKeys, sink)
				d.expect(0, "init")
				return d
			})
		})
	}
}

func (d *deployment) pendingRows() string {
	return strings.Join(testbed.Column[string](d.Database, `SELECT event_type FROM outbox WHERE NOT sent ORDER BY "Position"`), " ")
}

func (d *deployment) expectPending(want string) {
	d.t.Helper()
	if got := d.pendingRows(); got != want {
		d.t.Fatalf("pending are [%.200s], want [%s]", got, want)
	}
}

func (d *deployment) awaitPending(want string) {
	d.t.Helper()
	testkit.Eventually(d.t, "pending are ["+want+"]", func() bool { return d.pendingRows() == want })
}

// killWhileRemoving lets most runs live to remove rows. Every other run cannot, and so dies between a checkpoint and its removal.
func (d *deployment) killWhileRemoving(kills int) {
	const stall = 7
	d.Exec(fmt.Sprintf(`CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(%d); RETURN NULL; END';
		CREATE TRIGGER stall BEFORE UPDATE OR DELETE ON outbox EXECUTE FUNCTION stall()`, stall))
	gate := d.Session()
	for kill := range kills {
		if kill%2 == 1 {
			gate.Exec(fmt.Sprintf("SELECT pg_advisory_lock(%d)", stall))
		}
		daemon := d.daemon()
		daemon.awaitMore(float64(50 + 10*kill))
		if kill%2 == 1 {
			d.awaitCheckpoint()
		} else if kill > 0 {
			daemon.awaitMetric("relay_rows_removed_total", atLeast(1))
		}
		daemon.awaitMore(20)
		daemon.Stop(syscall.SIGKILL)
		gate.Exec("SELECT pg_advisory_unlock_all()")
	}
}

func TestTenKillsWhileRemovingRows(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(t *testing.T, deploy func(string, destination) *deployment) {
		for exactlyOnce, kills := range map[bool]int{false: 10, true: 4} {
			topic := sharedTopic(t)
			topic.yaml += fmt.Sprint(", exactly_once: ", exactlyOnce)
			d := deploy("", topic)
			app := d.book()
			d.killWhileRemoving(kills)
			if repeated := d.audit(app, topic); exactlyOnce && repeated > 0 || app.Rollbacks.Load() == 0 {
				t.Errorf("%d repeats with exactly_once %t, and %d rollbacks", repeated, exactlyOnce, app.Rollbacks.Load())
			}
			d.expectPending("")
		}
	})
}

func TestCleanStopWhileRemovingRowsRepeatsNothing(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(t *testing.T, deploy func(string, destination) *deployment) {
		queue, sink := fakeQueue(t, "events")
		queue.Behave(failFlight("RL107"))
		sink.yaml += ", max_attempts: 1000000"
		d := deploy("", sink)
		app := d.book()
		for range 4 {
			daemon := d.daemon()
			daemon.awaitMore(200)
			daemon.stopCleanly()
		}
		app.Close()
		daemon := d.daemon()
		testkit.Eventually(t, "the other flights' rows are removed", func() bool {
			return d.Number("SELECT count(*) FROM outbox WHERE NOT sent AND aggregate_id <> 'RL107'") == 0
		})
		if left, booked := d.Number("SELECT count(*) FROM outbox WHERE NOT sent"), d.Number("SELECT count(*) FROM bookings WHERE flight = 'RL107'"); left != booked || left == 0 {
			t.Errorf("%d rows are left of the %d that are stuck", left, booked)
		}
		daemon.stopCleanly()
		queue.Behave(fakesqs.Behaviour{})
		if repeated := d.audit(app, sink); repeated > 0 {
			t.Errorf("%d repeats", repeated)
		}
	})
}

func TestSilentSinkLeavesRowsPendingAndUnlocked(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(t *testing.T, deploy func(string, destination) *deployment) {
		queue, sink := fakeQueue(t, "events")
		sink.yaml += ", timeout: 1h"
		d := deploy("", sink)
		queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Hang})
		d.insert("a1", "b1")
		daemon := d.daemon()
		daemon.awaitMetric("relay_in_flight", atLeast(1))
		renewals := map[string]bool{}
		testkit.Eventually(t, "the route has stored its state a few times", func() bool {
			renewals[testbed.Column[string](d.Database, "SELECT expires_at::text FROM relay.routes")[0]] = true
			return len(renewals) > 3
		})
		d.Exec("BEGIN; LOCK outbox IN EXCLUSIVE MODE NOWAIT; SET LOCAL lock_timeout = '30s'; LOCK outbox; COMMIT")
		daemon.Stop(syscall.SIGKILL)
		testkit.Check(t, contains(d.expect(0, "tail", "-n", "2").Output(), "b1"))
		d.expect(0, "status")
		d.expectPending("a1 b1")
	})
}

func TestRowsOfAParkedAggregateAreRemovedOnceStored(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(t *testing.T, deploy func(string, destination) *deployment) {
		queue, sink := fakeQueue(t, "events")
		d := deploy("", sink)
		committed := d.insert("a1", "a2", "b1", "a3")
		queue.Behave(refuse(committed[1].ID))
		daemon := d.daemon()
		d.awaitPending("")
		daemon.Stop(syscall.SIGKILL)
		d.expectParked("InvalidMessageContents", committed[1], committed[3])
		queue.Behave(fakesqs.Behaviour{})
		d.drain()
		if d.judge(committed, testkit.Must(sink.read())(t)) > 0 {
			t.Error("there are repeats")
		}
	})
}

func TestUnreadableRowStaysUntilItIsDeliveredOrSkipped(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(t *testing.T, deploy func(string, destination) *deployment) {
		d := deploy(", max_event_size: 1KiB", printed)
		committed := d.insert("a1", "a2", "b1", "c1")
		d.Exec("UPDATE outbox SET payload = to_jsonb(repeat('x', 5000)) WHERE event_type IN ('a1', 'b1')")
		d.expectOnce(committed[3:], d.drain())
		d.drain()
		d.expectParked("max_event_size", committed[:3]...)
		d.expectPending("a1 b1")

		d.Exec("UPDATE outbox SET payload = '{}' WHERE event_type = 'a1'")
		d.expectOnce(committed[:2], d.drain())
		d.expectPending("b1")
		d.expect(0, "parked", "skip", "app/s1", committed[2].ID)
		if output := d.drain().Output(); output != "" {
			t.Errorf("sent %s", output)
		}
		d.expectPending("")
		d.expectParked("")
	})
}

func TestFilteredRowsAreRemovedToo(t *testing.T) {
	t.Parallel()
	inEachMode(t, func(_ *testing.T, deploy func(string, destination) *deployment) {
		d := deploy("", destination{yaml: "type: stdout, filter: {event_type: a2}"})
		committed := d.insert("a1", "a2", "b1")
		d.expectOnce(committed[1:2], d.drain())
		d.expectPending("")
	})
}

func TestStandbyTakesOverRemovingRowsThroughAPooler(t *testing.T) {
	t.Parallel()
	d, topic := newDeployment(t, testbed.SharedPostgres(t)), sharedTopic(t)
	d.Exec(homeMadeOutbox)
	d.configure(polling(testbed.PostgresURL(testbed.Own(testbed.StartPooler(d.Server))(t).Port, d.Name))+", progress: delete", topic)
	d.expect(0, "init")
	app := d.book()
	first, second := d.takeOverFromFrozenLeader()
	second.Stop(syscall.SIGKILL)
	first.awaitMore(100)
	d.audit(app, topic)
}

func TestWhatWouldUseRowsUpUnsentIsRefused(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	source := polling(d.URL) + ", progress: delete"
	for problem, configure := range map[string]func(){
		"sinks.s2: a source with `progress: delete` serves one sink": func() { d.configure(source, printed, printed) },
		"source.start: with `progress: delete`":                      func() { d.configure(source+", start: latest", printed) },
	} {
		configure()
		testkit.Check(t, contains(d.expect(2, "check").Log(), problem))
	}
	d.configure(source, printed)
	d.expect(0, "init")
	testkit.Check(t, contains(d.expect(0, "doctor").Output(), "`progress: delete` needs"))
	committed := d.insert("a1")
	testkit.Check(t, contains(d.expect(1, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes").Log(), "every pending row is sent"))
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.expectOnce(committed, d.drain())
}
