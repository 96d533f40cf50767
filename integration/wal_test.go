package integration

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/replica"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

func streaming(url string) string { return fmt.Sprintf("type: postgres-wal, url: %q", url) }

func deployWAL(t *testing.T, server *testbed.Postgres, sinks ...destination) *deployment {
	d := newDeployment(t, server)
	d.configure(streaming(d.URL), sinks...)
	d.expect(0, "init")
	return d
}

func (d *deployment) slots() int64 {
	return d.Number("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")
}

// emitInstead turns every insert into the outbox into a logical message.
const emitInstead = `
	CREATE FUNCTION emit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_logical_emit_message(true, ''outbox'', to_jsonb(NEW)::text); RETURN NULL; END';
	CREATE TRIGGER emit BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION emit()`

func TestTenKillsAndThreeCrashesOnTheWAL(t *testing.T) {
	t.Parallel()
	testbed.OnEachOwnPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		topic, queue, messages := sharedTopic(t), emulatedQueue(t), sharedTopic(t)
		d, emitter := newDeployment(t, server), newDeployment(t, server)
		for _, each := range []*deployment{d, emitter} {
			each.configure(polling(each.URL), printed)
			each.expect(0, "init")
			each.expect(0, "teardown", "app/s1", "--yes")
		}
		// The slots are made under load, so the backfill has to join the stream.
		app := d.book()
		testkit.Eventually(t, "there is a backlog", func() bool { return app.Commits.Load() > 100 })
		d.configure(streaming(d.URL)+", retention: 1ms", topic, queue)
		d.expect(0, "init")
		emitter.Exec(emitInstead)
		emitter.configure(streaming(emitter.URL)+", capture: messages", messages)
		emitter.expect(0, "init")
		emitting := emitter.book()

		for kill := range 10 {
			daemon, second := d.daemon(), emitter.daemon()
			daemon.awaitMore(float64(50+30*kill), "s1")
			if kill%3 == 1 {
				server.Crash()
				testkit.Check(t, server.Start())
			}
			if kill%3 > 0 {
				d.awaitCheckpoint()
				daemon.awaitMore(100, "s2")
			}
			second.awaitMore(20)
			daemon.Stop(syscall.SIGKILL)
			second.Stop(syscall.SIGKILL)
		}
		emitting.Close()
		d.audit(app, topic, queue)
		emitter.audit(emitting, messages)
		if d.Number("SELECT count(*) FROM outbox") >= app.Commits.Load() {
			t.Error("nothing was pruned")
		}
	})
}

func TestSIGTERMRepeatsNothingOnTheWAL(t *testing.T) {
	t.Parallel()
	queue, stuck := fakeQueue(t, "events")
	queue.Behave(failFlight("RL107"))
	topic := sharedTopic(t)
	d := deploy(t, printed)
	app := d.book()
	d.expect(0, "teardown", "app/s1", "--yes")
	d.configure(streaming(d.URL), topic, stuck)
	d.expect(0, "init")
	d.stopRepeatedly(app, queue, topic, stuck)
}

func TestKillInsideOneLargeTransaction(t *testing.T) {
	t.Parallel()
	const events = 10_000
	queue, sink := fakeQueue(t, "events")
	sink.yaml += ", limits: {buffer: 256KiB}"
	d := deployWAL(t, testbed.SharedPostgres(t), sink)
	queue.Behave(failFlight("stuck"))
	d.Exec(fmt.Sprintf(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type)
		SELECT 'flight', CASE WHEN n BETWEEN %d AND %d THEN 'stuck' ELSE (n %% 50)::text END, 'Booked' FROM generate_series(1, %d) n`, events/2, events/2+1000, events))
	daemon := d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", atLeast(events/2-1))
	testkit.Eventually(t, "the checkpoint is in the middle", func() bool {
		return d.Number("SELECT coalesce((position->>'skip')::bigint, 0) FROM relay.routes") > events/2-200
	})
	// Keepalives go on arriving, and must confirm nothing that is still stuck.
	d.Exec("CREATE TABLE other AS SELECT 1")
	daemon.awaitMetric("relay_retries_total", atLeast(15))
	daemon.Stop(syscall.SIGKILL)

	queue.Behave(fakesqs.Behaviour{})
	d.drain()
	var committed []history.Event
	for i, row := range testbed.Column[string](d.Database, "SELECT id || ' ' || aggregate_id FROM outbox ORDER BY seq") {
		id, aggregate, _ := strings.Cut(row, " ")
		committed = append(committed, history.Event{ID: id, Aggregate: aggregate, Version: int64(i)})
	}
	if repeated := d.judge(committed, testkit.Must(sink.read())(t)); repeated > 200 {
		t.Errorf("%d repeats: the transaction started over", repeated)
	}
}

func TestIdleRouteReleasesWAL(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres())(t)
	d, busy := deployWAL(t, server, printed), testbed.NewDatabase(t, server)
	daemon := d.daemon()
	daemon.awaitReadiness(http.StatusOK, "running")
	busy.Exec("CREATE TABLE other AS SELECT repeat('x', 1000) FROM generate_series(1, 40000)")
	daemon.awaitMetric("relay_wal_retained_bytes", atLeast(32<<20))
	daemon.awaitMetric("relay_wal_retained_bytes", func(bytes float64) bool {
		// Postgres notes where a slot could restart only now and then, and at a checkpoint.
		busy.Exec("CHECKPOINT")
		return bytes < 1<<20
	})
}

func TestPostgresShutsDownWithRelayAttached(t *testing.T) {
	t.Parallel()
	testbed.OnEachOwnPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		queue, sink := fakeQueue(t, "events.fifo")
		sink.yaml += ", timeout: 500ms, limits: {buffer: 1KiB}"
		d := newDeployment(t, server)
		// With so long a lease, neither side's timeout is what ends the connection.
		d.lease = "10m"
		d.configure(streaming(d.URL), sink)
		d.expect(0, "init")
		committed, daemon := d.insert("a1"), d.daemon()
		restart := func() {
			if status := server.Stop(); status != 0 {
				t.Fatalf("Postgres ended with status %d", status)
			}
			testkit.Check(t, server.Start())
		}
		daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
		restart()
		queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Hang})
		committed = append(committed, d.insert("a2", "a3", "a4", "a5", "a6")...)
		daemon.awaitMetric("relay_retries_total", atLeast(1))
		restart()
		queue.Behave(fakesqs.Behaviour{})
		daemon.awaitMetric("relay_events_delivered_total", atLeast(6))
		daemon.stopCleanly()
		d.drain()
		d.judge(committed, testkit.Must(sink.read())(t))
	})
}

func TestStandbyTakesTheSlotFromAFrozenLeader(t *testing.T) {
	t.Parallel()
	topic := sharedTopic(t)
	d := deployWAL(t, testbed.SharedPostgres(t), topic)
	app := d.book()
	d.takeOverFromFrozenLeader()
	d.audit(app, topic)
}

func TestLostSlotIsAGapUntilReset(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed)
	committed := d.insert("a1")
	before := d.expectOnce(committed, d.drain())
	if d.drain().Output() != "" {
		t.Error("a clean restart repeated an event")
	}
	committed = append(committed, d.insert("a2")...)
	d.Exec("SELECT pg_drop_replication_slot(slot) FROM relay.slots")
	testkit.Check(t, contains(d.expect(0, "init").Log(), "relay checkpoint reset app/s1"))
	testkit.Check(t, contains(d.expect(3, "run", "--drain").Log(), "does not exist"))

	daemon := d.daemon()
	daemon.awaitMetric("relay_halted", atLeast(1))
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.drainBeside(daemon, 2)
	if after := d.expectOnce(committed, daemon); after[0].Headers["sequence"] <= before[0].Headers["sequence"] {
		t.Error("accepting the gap did not raise the sequence")
	}
	// This time the daemon is holding the slot.
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.drainBeside(daemon, 4)
}

// drainBeside waits until a daemon has delivered so many events in all, and checkpointed.
func (d *deployment) drainBeside(daemon *process, events float64) {
	d.t.Helper()
	daemon.awaitMetric("relay_events_delivered_total", atLeast(events))
	d.drain()
}

func TestOrphanedSlotIsReportedAndTornDown(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed, printed)
	d.configure(streaming(d.URL), printed)
	testkit.Check(t, contains(d.expect(0, "init").Log(), "`relay teardown app/s2`"))
	daemon := d.daemon()
	daemon.awaitLog("`relay teardown app/s2`")
	daemon.awaitMetric("relay_orphaned_slots", func(count float64) bool { return count == 1 })
	daemon.awaitMetric("relay_leader", atLeast(1))
	d.expect(1, "teardown", "app/s1", "--yes")
	if d.expect(0, "teardown", "app/s2", "--yes"); d.slots() != 1 {
		t.Fatalf("%d slots", d.slots())
	}
	daemon.stopCleanly()

	// A config that polls can still tear down what the route had on the WAL.
	d.configure(polling(d.URL), printed)
	d.expect(0, "teardown", "app/s1", "--yes")
	if left := d.slots() + d.Number("SELECT (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM relay.slots) + (SELECT count(*) FROM relay.routes WHERE route LIKE 'app/%')"); left > 0 {
		t.Errorf("%d things are left", left)
	}
}

func TestPrintedSQLMakesTheSlots(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		d := deployOn(t, server, printed)
		committed := d.insert("a1")
		d.expect(0, "teardown", "app/s1", "--yes")
		d.configure(streaming(d.URL), printed)
		script := d.expect(0, "init", "--print").Output()
		d.Exec(script)
		committed = append(committed, d.insert("a2")...)
		d.Exec(script)
		d.Exec("DELETE FROM outbox WHERE event_type = 'a2'")
		d.expectOnce(append(committed, d.insert("a3")...), d.drain())
	})
}

func TestKillsDuringASnapshotUnderLoad(t *testing.T) {
	t.Parallel()
	const rows = 30_000
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		topic, d := sharedTopic(t), newDeployment(t, server)
		d.Exec(fmt.Sprintf(`CREATE TABLE seats (id int PRIMARY KEY, n int, note text); ALTER TABLE seats ALTER note SET STORAGE EXTERNAL;
			INSERT INTO seats SELECT id, 0, repeat('x', CASE id %% 20 WHEN 0 THEN 3000 ELSE 3 END) FROM generate_series(1, %d) id`, rows))
		d.configure(streaming(d.URL)+", capture: changes, tables: [seats], batch_size: 25", topic)
		d.expect(0, "init")
		stopWriters := d.churn(rows)
		const progress = "SELECT coalesce((SELECT (position->'scan'->>'rows')::bigint FROM relay.routes), 0)"
		for range 3 {
			daemon, before := d.daemon(), d.Number(progress)
			testkit.Eventually(t, "the snapshot gets further", func() bool { return d.Number(progress) > before })
			daemon.Stop(syscall.SIGKILL)
		}
		d.drain()
		stopWriters()
		d.drain()

		copied, applied, snapshots := replica.Table{}, map[string]string{}, 0
		for _, message := range testkit.Must(topic.read())(t) {
			id, sequence, kind := message.Headers["aggregate_id"], message.Headers["sequence"], message.Headers["event_type"]
			if kind == "snapshot" {
				snapshots++
			}
			if sequence > applied[id] {
				applied[id] = sequence
				testkit.Check(t, copied.Apply(kind, id, message.Body))
			}
		}
		testkit.Check(t, copied.Compare(testbed.Column[string](d.Database, "SELECT to_jsonb(seats)::text FROM seats")))
		if t.Logf("%d snapshot events for %d rows", snapshots, rows); snapshots < rows/2 {
			t.Error("the snapshot hardly ran")
		}
	})
}

// churn updates, deletes, inserts and rekeys rows of the table "seats" from four connections.
func (d *deployment) churn(rows int) (stop func()) {
	ctx, cancel := context.WithCancel(d.t.Context())
	var writers sync.WaitGroup
	for writer := range uint64(4) {
		session, random := d.Session(), rand.New(rand.NewPCG(1, writer))
		writers.Go(func() {
			for ctx.Err() == nil {
				statement := []string{
					"UPDATE seats SET n = n + 1 WHERE id = %[1]d", "UPDATE seats SET n = n + 1 WHERE id = %[1]d / 20 * 20", "DELETE FROM seats WHERE id = %[1]d",
					"INSERT INTO seats VALUES (%[1]d, 0, 'new') ON CONFLICT DO NOTHING", "BEGIN; DELETE FROM seats WHERE id = %[1]d; ROLLBACK",
					"UPDATE seats SET id = -id WHERE id = %[1]d AND length(note) < 100 AND NOT EXISTS (SELECT FROM seats WHERE id = -%[1]d)",
				}[random.IntN(6)]
				if _, err := session.Conn.Exec(context.WithoutCancel(ctx), fmt.Sprintf(statement+"; SELECT pg_sleep(0.002)", 1+random.IntN(rows))); err != nil {
					d.t.Error(err)
				}
			}
		})
	}
	stop = func() {
		cancel()
		writers.Wait()
	}
	d.t.Cleanup(stop)
	return stop
}
