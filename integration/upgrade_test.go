package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

// firstRelease is the same database and config file, run with the first release's binary.
func (d *deployment) firstRelease() *deployment {
	old := *d
	old.program = testkit.Must(testbed.BuildRelease(testbed.FirstRelease))(d.t)
	return &old
}

// upgradedSource is a way to read the outbox that newUpgrade creates.
type upgradedSource struct {
	source func(url string) string
	keys   string
	// keepsHistory says that it has saved checkpoints and replays.
	keepsHistory bool
	// deletesRows has the application delete its rows, so that a huge event is only in the WAL.
	deletesRows bool
}

var upgradedSources = map[string]upgradedSource{
	"poll":                  {source: polling, keys: ", retention: 1h", keepsHistory: true},
	"wal":                   {source: streaming, keepsHistory: true},
	"wal with deleted rows": {source: streaming, keepsHistory: true, deletesRows: true},
	"delete":                {source: polling, keys: ", progress: delete"},
	"mark":                  {source: polling, keys: ", progress: mark"},
}

// newUpgrade returns a deployment with an outbox that every source can read, and the same on the first release.
func newUpgrade(t *testing.T) (current, old *deployment) {
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec(`CREATE TABLE outbox (seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id uuid NOT NULL DEFAULT gen_random_uuid(),
		aggregate_type text NOT NULL, aggregate_id text NOT NULL, event_type text NOT NULL, payload jsonb, headers jsonb,
		created_at timestamptz NOT NULL DEFAULT clock_timestamp(), txid xid8 NOT NULL DEFAULT pg_current_xact_id(), processed_at timestamptz);
		CREATE INDEX ON outbox (txid)`)
	// These tests count repeats, which a lease that runs out on a busy machine would cause.
	d.lease = "10s"
	return d, d.firstRelease()
}

// storedState is what the commands show of a route's state.
func (d *deployment) storedState() string {
	d.t.Helper()
	type named struct{ Name, Created, Expires string }
	type routes struct {
		Routes []struct {
			Route          string
			Saved, Replays []named
		}
	}
	return fmt.Sprintf("%+v %+v", d.parked(), decode[routes](d.expect(0, "checkpoint", "list", "--json")))
}

func (d *deployment) expectStoredState(want string) {
	d.t.Helper()
	if got := d.storedState(); got != want {
		d.t.Fatalf("the state is\n%s\nand the first release left\n%s", got, want)
	}
}

func (d *deployment) expectNoRepeats(committed []history.Event, sink destination) []testbed.Message {
	d.t.Helper()
	messages := testkit.Must(sink.read())(d.t)
	if repeated := d.judge(committed, messages); repeated > 0 {
		d.t.Errorf("%d repeats", repeated)
	}
	return messages
}

func TestUpgradeOpensPostgresState(t *testing.T) {
	t.Parallel()
	for name, read := range upgradedSources {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const hugeSize = 100_000
			d, old := newUpgrade(t)
			queue, sink := fakeQueue(t, "events")
			replayed, target := fakeQueue(t, "replayed")
			d.pipelineKeys = "targets: {copy: {" + target.yaml + ", limits: {buffer: 16KiB}}}"
			d.configure(read.source(d.URL)+read.keys+", max_event_size: 8KiB", sink)
			d.Exec(fmt.Sprintf(`CREATE FUNCTION grow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.payload := to_jsonb(repeat(''x'', %d)); RETURN NEW; END';
				CREATE TRIGGER grow BEFORE INSERT ON outbox FOR EACH ROW WHEN (NEW.event_type = 'h1') EXECUTE FUNCTION grow()`, hugeSize))
			old.expect(0, "init")
			old.drain()

			// The sink refuses r1, and h1 is too large to load. Each is parked with its successor.
			committed := d.insert("r1", "r2")
			queue.Behave(refuse(committed[0].ID))
			old.drain()
			committed = append(committed, d.insert("h1", "h2", "b1")...)
			old.drain()
			old.expectParked("InvalidMessageContents", committed[:4]...)
			replay := []string{"replay", "app/s1", "--from", "saved", "--into", "copy"}
			var afterSaving []history.Event
			if read.keepsHistory {
				old.expect(0, "checkpoint", "save", "app/s1", "saved")
				afterSaving = d.insertMany(200)
				old.drain()
				old.interruptReplay(replay, replayed)
			}
			committed = slices.Concat(committed, afterSaving, d.insert("r3", "h3", "b2"))
			if read.deletesRows {
				d.Exec("DELETE FROM outbox")
			}
			old.expect(0, "pause", "app/s1")
			left := old.storedState()

			d.expectStoredState(left)
			d.expect(0, "init")
			d.expectStoredState(left)
			old.expectStoredState(left)
			testkit.Check(t, contains(d.expect(0, "status").Output(), "paused"))
			d.expect(0, "resume", "app/s1")
			if read.keepsHistory {
				if !decode[struct{ Resumed bool }](d.expect(0, append(replay, "--json")...)).Resumed {
					t.Error("the replay began again")
				}
				d.expectNoRepeats(afterSaving, target)
				if count := decode[struct{ Events int }](d.expect(0, "replay", "app/s1", "--from", "saved", "--dry-run", "--json")).Events; count != len(afterSaving) {
					t.Errorf("%d events follow the saved checkpoint, want %d", count, len(afterSaving))
				}
			}

			queue.Behave(fakesqs.Behaviour{})
			d.configure(read.source(d.URL)+read.keys, sink)
			d.drain()
			d.expectParked("")
			whole := func(message testbed.Message) bool {
				return string(message.Body) == strconv.Quote(strings.Repeat("x", hugeSize))
			}
			if !slices.ContainsFunc(d.expectNoRepeats(committed, sink), whole) {
				t.Error("the huge payload was not sent whole")
			}
		})
	}
}

// insertMany commits events of twenty aggregates in one transaction.
func (d *deployment) insertMany(count int) (events []history.Event) {
	d.Exec(fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n %% 20, 'many' FROM generate_series(0, %d) n", count-1))
	for n, id := range testbed.Column[string](d.Database, "SELECT id::text FROM outbox WHERE event_type = 'many' ORDER BY seq") {
		events = append(events, history.Event{ID: id, Aggregate: strconv.Itoa(n % 20), Version: int64(n)})
	}
	return events
}

// interruptReplay stops a replay cleanly, with some of its events sent and one aggregate's still waiting.
func (d *deployment) interruptReplay(command []string, queue *fakesqs.Queue) {
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["aggregate_id"].StringValue == "0" {
			return fakesqs.Fault{Code: "RequestThrottled", Status: 400}
		}
		return fakesqs.Fault{}
	}})
	replay := d.start(command...)
	testkit.Eventually(d.t, "some events have been replayed", func() bool { return len(queue.Stored()) > 10 })
	replay.Stop(syscall.SIGTERM)
	queue.Behave(fakesqs.Behaviour{})
}

func TestUpgradeOpensDynamoState(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := newDynamoDeployment(t)
	old := d.firstRelease()
	d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", empty_pages: 3"), sink)
	put := func(keys ...string) {
		for _, key := range keys {
			testkit.Check(t, d.put(key))
		}
	}
	old.expect(0, "init")
	queue.Behave(refuse("a-1"))
	put("a", "a", "b", "a")
	old.drain()
	old.expectParked("InvalidMessageContents", d.committed[1], d.committed[3])
	old.expect(0, "checkpoint", "save", "app/s1", "saved")
	put("b", "c")
	old.drain()
	put("a", "b")
	left := old.storedState()

	d.expectStoredState(left)
	d.expect(0, "init")
	d.expectStoredState(left)
	old.expectStoredState(left)
	if count := decode[struct{ Events int }](d.expect(0, "replay", "app/s1", "--from", "saved", "--dry-run", "--json")).Events; count != 2 {
		t.Errorf("%d events follow the saved checkpoint, want 2", count)
	}
	queue.Behave(fakesqs.Behaviour{})
	d.drain()
	d.expectParked("")
	d.expectNoRepeats(d.committed, sink)
}

// rollOut upgrades two instances one at a time, rolls one back, and upgrades it again. Events must flow at each step.
func rollOut(current, old *deployment, queue *fakesqs.Queue) {
	flowing := func(step string) {
		before := len(queue.Stored())
		testkit.Eventually(current.t, "events arrive "+step, func() bool { return len(queue.Stored()) > before+20 })
	}
	start := func(release *deployment) *process {
		daemon := release.daemon()
		daemon.awaitReadiness(http.StatusOK, "")
		return daemon
	}
	first, second := start(old), start(old)
	flowing("before the upgrade")
	current.expect(0, "init")
	flowing("after the new init")

	first.stopCleanly()
	flowing("from the second old instance")
	first = start(current)
	flowing("with one instance of each release")
	second.stopCleanly()
	flowing("from the first new instance")
	second = start(current)
	flowing("after the upgrade")

	second.stopCleanly()
	old.expect(0, "init")
	second = start(old)
	first.stopCleanly()
	flowing("from the instance that was rolled back")
	first = start(current)
	second.stopCleanly()
	flowing("after the second upgrade")
	first.stopCleanly()
}

func TestUpgradeRollsUnderLoad(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"poll", "wal", "delete"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, old := newUpgrade(t)
			queue, sink := fakeQueue(t, "events")
			if name != "delete" {
				d.Exec("DROP TABLE outbox") // The first release creates its own.
			}
			read := upgradedSources[name]
			d.configure(read.source(d.URL)+read.keys, sink)
			old.expect(0, "init")
			app := testbed.Own(flights.Start(d.URL, 50*time.Millisecond))(t)
			rollOut(d, old, queue)
			if repeated := d.audit(app, sink); repeated > 0 {
				t.Errorf("%d repeats", repeated)
			}
		})
	}
	t.Run("dynamodb", func(t *testing.T) {
		t.Parallel()
		queue, sink := fakeQueue(t, "events")
		d := newDynamoDeployment(t)
		d.lease = "10s"
		old := d.firstRelease()
		d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", empty_pages: 3"), sink)
		old.expect(0, "init")
		stop := d.keepWriting(10*time.Millisecond, func(n int) error { return d.put(fmt.Sprint("item", n%7)) })
		rollOut(d.deployment, old, queue)
		stop()
		d.drain()
		d.expectNoRepeats(d.committed, sink)
	})
}

// Each release is killed with a commit in doubt, which the other has to resolve under the same transactional id.
func TestUpgradeStaysExactlyOnce(t *testing.T) {
	t.Parallel()
	topic, d := transactionalTopic(t), newDeployment(t, testbed.SharedPostgres(t))
	old := d.firstRelease()
	d.configure(polling(d.URL), topic)
	old.expect(0, "init")
	app, watcher := testbed.Own(flights.Start(d.URL, 50*time.Millisecond))(t), d.Session()
	inDoubt := func() (pending bool) {
		testkit.Check(t, watcher.Conn.QueryRow(t.Context(), "SELECT pending IS NOT NULL FROM relay.routes WHERE route = 'app/s1'").Scan(&pending))
		return pending
	}
	for _, release := range []*deployment{old, d, old} {
		daemon := release.daemon()
		daemon.awaitMore(20)
		// A commit is in doubt only for a few milliseconds, so the daemon is frozen while that is confirmed.
		testkit.Eventually(t, "a commit is in doubt", func() bool {
			daemon.Signal(syscall.SIGCONT)
			for range 1000 {
				if inDoubt() {
					break
				}
			}
			daemon.Signal(syscall.SIGSTOP)
			return inDoubt()
		})
		daemon.Stop(syscall.SIGKILL)
		d.expect(0, "init")
	}
	if repeated := d.audit(app, topic); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}
