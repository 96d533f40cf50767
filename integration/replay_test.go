package integration

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

const printedTarget = "targets: {out: {type: stdout}}"

// writer commits events until it is stopped, and then returns all that have ever been committed.
type writer func() (stop func() []history.Event)

func (d *deployment) bookingWriter() writer {
	return func() func() []history.Event {
		app := d.book()
		return func() []history.Event {
			app.Close()
			return testkit.Must(app.Bookings())(d.t)
		}
	}
}

func decode[Report any](p *process) (report Report) {
	p.t.Helper()
	testkit.Check(p.t, json.Unmarshal([]byte(p.Output()), &report))
	return report
}

type checkpoints struct {
	Routes []struct {
		Position       string
		Saved, Replays []struct{ Name, Position, Lost string }
	}
}

func (d *deployment) checkpoints() checkpoints {
	return decode[checkpoints](d.expect(0, "checkpoint", "list", "app/s1", "--json"))
}

func (d *deployment) replayed(arguments ...string) []testbed.Message {
	d.t.Helper()
	printer := d.expect(0, append([]string{"replay", "app/s1", "--into", "out"}, arguments...)...)
	return testkit.Must(testbed.EnvelopeMessages(printer.Output()))(d.t)
}

func (d *deployment) expectExactly(committed []history.Event, messages []testbed.Message) {
	d.t.Helper()
	if repeated := d.judge(committed, messages); repeated > 0 || len(committed) == 0 {
		d.t.Fatalf("%d repeats of %d events", repeated, len(committed))
	}
}

// replaysExactly needs a FIFO queue as the sink s1, and the target out.
func (d *deployment) replaysExactly(queue destination, write writer, more func() []history.Event) {
	d.t.Helper()
	d.expect(0, "checkpoint", "save", "app/s1", "start")
	stop, daemon := write(), d.daemon()
	daemon.awaitMore(30)
	d.expect(0, "checkpoint", "save", "app/s1", "busy")
	daemon.awaitMore(30)
	early := stop()
	daemon.stopCleanly()
	d.drain()
	d.expect(0, "checkpoint", "save", "app/s1", "calm")
	late := more()
	d.drain()
	pending, before := more(), d.checkpoints().Routes[0].Position

	// A name that was saved under load divides the history with no event on both sides, or on neither.
	d.expectExactly(slices.Concat(early, late), append(d.replayed("--from", "start", "--to", "busy"), d.replayed("--from", "busy")...))

	d.expect(0, "replay", "app/s1", "--from", "calm")
	d.expect(0, "replay", "app/s1", "--from", "calm")
	runs := map[string][]testbed.Message{}
	for _, message := range testkit.Must(queue.read())(d.t) {
		runs[message.Headers["replay"]] = append(runs[message.Headers["replay"]], message)
	}
	d.expectExactly(slices.Concat(early, late), runs[""])
	if delete(runs, ""); len(runs) != 2 {
		d.t.Fatalf("%d of 2 replays got past the queue's deduplication", len(runs))
	}
	for _, messages := range runs {
		d.expectExactly(late, messages)
	}
	if after := d.checkpoints().Routes[0]; after.Position != before || len(after.Replays) > 0 {
		d.t.Fatalf("the checkpoint moved, or a replay was left behind: %+v", after)
	}
	d.expectExactly(slices.Concat(late, pending), d.replayed("--from", "calm", "--to", "latest"))
}

func (d *deployment) inserter() func() []history.Event {
	round := 0
	return func() []history.Event {
		round += 2
		return d.insert(fmt.Sprint("a", round), fmt.Sprint("b", round), fmt.Sprint("a", round+1))
	}
}

func TestReplayFromASavedNameWhenPolling(t *testing.T) {
	t.Parallel()
	queue, d := emulatedQueue(t), newDeployment(t, testbed.SharedPostgres(t))
	d.pipelineKeys = printedTarget
	// Without the names, retention would leave nothing to replay.
	d.configure(polling(d.URL)+", retention: 1ms", queue)
	d.expect(0, "init")
	d.replaysExactly(queue, d.bookingWriter(), d.inserter())
}

func TestReplayFromASavedNameOnTheWAL(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		for capture, trigger := range map[string]string{"messages": emitInstead, "outbox": `
			CREATE FUNCTION erase() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM outbox WHERE seq = NEW.seq; RETURN NULL; END';
			CREATE TRIGGER erase AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION erase()`} {
			t.Run(capture, func(t *testing.T) {
				t.Parallel()
				queue, d := emulatedQueue(t), deployOn(t, server, printed)
				d.expect(0, "teardown", "app/s1", "--yes")
				d.Exec(trigger)
				d.pipelineKeys = printedTarget
				d.configure(streaming(d.URL)+", capture: "+capture, queue)
				d.expect(0, "init")
				d.replaysExactly(queue, d.bookingWriter(), d.inserter())
				if d.expect(0, "teardown", "app/s1", "--yes"); d.Number("SELECT count(*) FROM relay.routes WHERE route <> '@retired'") != 0 {
					t.Error("teardown left state behind")
				}
				testkit.Eventually(t, "no slot is left", func() bool { return d.slots() == 0 })
			})
		}
	})
}

func TestReplayFromASavedNameOnDynamo(t *testing.T) {
	t.Parallel()
	queue, d := emulatedQueue(t), newDynamoDeployment(t)
	d.pipelineKeys = printedTarget
	stream := d.onFake(3, queue)
	d.replaysExactly(queue, func() func() []history.Event {
		stop := d.keepWriting(20*time.Millisecond, func(n int) error {
			if stream.Book("k" + strconv.Itoa(rand.IntN(20))); n%25 == 0 {
				stream.Split(stream.ShardOf("k"+strconv.Itoa(rand.IntN(20))), 0)
			}
			return nil
		})
		return func() []history.Event { stop(); return stream.Committed() }
	}, func() []history.Event {
		before := len(stream.Committed())
		stream.Book("k1", "k2")
		stream.Roll(stream.ShardOf("k1"), 0)
		stream.Book("k1")
		return stream.Committed()[before:]
	})
}

func TestReplayFromASavedNameThroughKinesis(t *testing.T) {
	t.Parallel()
	queue, d, emulator := emulatedQueue(t), newDynamoDeployment(t), testbed.SharedKinesalite(t)
	stream := emulator.NewStream(t, 2)
	d.pipelineKeys = printedTarget
	d.configure(d.source("dynamodb-kinesis", d.table, d.moto.Endpoint, fmt.Sprintf(", stream: %s, stream_endpoint: %q, reorder_window: 500ms", stream, emulator.Endpoint)), queue)
	d.expect(0, "init")
	put := func(key string) error {
		return emulator.Put(t.Context(), stream, key, fakestreams.KinesisData(d.table, fakestreams.Booking(key, d.next(key).Version, ""), time.Now()))
	}
	d.replaysExactly(queue, func() func() []history.Event {
		stop := d.keepWriting(20*time.Millisecond, func(n int) error { return put("k" + strconv.Itoa(n%7)) })
		return func() []history.Event { stop(); return slices.Clone(d.committed) }
	}, func() []history.Event {
		testkit.Check(t, put("k1"))
		testkit.Check(t, put("k2"))
		return slices.Clone(d.committed[len(d.committed)-2:])
	})
}

func TestDynamoReplayByTimeEndsWithTheStream(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.pipelineKeys = printedTarget
	stream := d.onFake(2, printed)
	var times []string
	for range 3 {
		times = append(times, stream.Now().Format(time.RFC3339))
		stream.Advance(time.Minute)
		stream.Book("a", "b")
		stream.Roll(stream.ShardOf("a"), 0)
		stream.Advance(time.Hour)
	}
	d.drain()
	d.expectExactly(stream.Committed()[2:4], d.replayed("--from", times[1], "--to", times[2]))
	d.expectExactly(stream.Committed(), d.replayed("--from", "earliest"))
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", times[2], "--yes")
	d.expectOnce(stream.Committed()[4:], d.drain())
	testkit.Check(t, contains(d.expect(3, "replay", "app/s1", "--from", "25h").Log(), "the earliest that it does reach is 20"))
}

func TestReplayOfRowChangesEndsInsideATransaction(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	sink.yaml += ", limits: {buffer: 4KiB}"
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec("CREATE TABLE seats (id int PRIMARY KEY)")
	d.pipelineKeys = printedTarget
	d.configure(streaming(d.URL)+", capture: changes, tables: [seats], start: latest", sink)
	d.expect(0, "init")
	d.expect(0, "checkpoint", "save", "app/s1", "start")
	d.Exec("INSERT INTO seats SELECT generate_series(1, 200)")
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if id, _ := strconv.Atoi(entry.Attributes["aggregate_id"].StringValue); id > 100 {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}})
	daemon := d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", atLeast(100))
	daemon.stopCleanly()
	d.expect(0, "checkpoint", "save", "app/s1", "inside")
	first, second := d.replayed("--from", "start"), d.replayed("--from", "inside", "--to", "latest")
	if len(first) < 90 || len(first) > 100 || len(first)+len(second) != 200 || second[0].Headers["aggregate_id"] != strconv.Itoa(len(first)+1) {
		t.Errorf("%d events up to the checkpoint, and %d after it", len(first), len(second))
	}
}

func TestInterruptedReplayResumesAndHoldsItsRows(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			queue, sink := fakeQueue(t, "events")
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.pipelineKeys = "targets: {slow: {" + sink.yaml + ", limits: {buffer: 16KiB}}}"
			d.configure(source(d.URL)+", retention: 1ms", printed)
			d.expect(0, "init")
			d.expect(0, "checkpoint", "save", "app/s1", "start")
			d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n % 20, 'Booked' FROM generate_series(1, 600) n")
			var committed []history.Event
			for i, id := range testbed.Column[string](d.Database, "SELECT id::text FROM outbox ORDER BY seq") {
				committed = append(committed, history.Event{ID: id, Aggregate: strconv.Itoa((i + 1) % 20), Version: int64(i)})
			}
			d.drain()
			command := []string{"replay", "app/s1", "--from", "start", "--into", "slow"}
			for i, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
				replay := d.start(append(command, "--rate", "50")...)
				testkit.Eventually(t, "some events have been replayed", func() bool { return len(queue.Stored()) > 100*(i+1) })
				if signal == syscall.SIGTERM {
					testkit.Check(t, contains(d.expect(1, "checkpoint", "drop", "app/s1", d.checkpoints().Routes[0].Replays[0].Name).Log(), "is running"))
					testkit.Check(t, contains(d.expect(1, command...).Log(), "already being run"))
				}
				replay.Stop(signal)
			}
			if name == "poll" {
				d.expect(0, "checkpoint", "drop", "app/s1", "start")
			}
			d.drain()
			if result := decode[struct{ Resumed bool }](d.expect(0, append(command, "--json")...)); !result.Resumed {
				t.Error("it began again")
			}
			if repeated := d.judge(committed, testkit.Must(sink.read())(t)); repeated > 100 {
				t.Errorf("%d repeats", repeated)
			}
		})
	}
}

func TestReplayMakesWayWhileTheLiveRouteIsBehind(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := deploy(t, sink)
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n, 'Booked' FROM generate_series(1, 3000) n")
	d.drain()
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["aggregate_id"].StringValue == "a" {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}})
	d.insert("a1")
	d.daemon()
	testkit.Eventually(t, "the route says that it is behind", func() bool {
		return d.Number("SELECT count(*) FROM relay.routes WHERE (notes->>'report')::jsonb ? 'behind'") == 1
	})
	replay := d.start("replay", "app/s1", "--from", "earliest")
	replay.awaitLog("slowed while the live route is behind")
	queue.Behave(fakesqs.Behaviour{})
	status := replay.Wait()
	// The failing event may have been deferred by then, which puts it before the checkpoint and so into the replay.
	others := slices.DeleteFunc(queue.Stored(), func(message fakesqs.Entry) bool { return message.Attributes["aggregate_id"].StringValue == "a" })
	if status != 0 || len(others) != 6000 {
		t.Errorf("exit status %d, and %d messages", status, len(others))
	}
}

func TestReplayParksWhatIsRejectedAndEndsOnceItIsSkipped(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := deploy(t, sink)
	committed := d.insert("a1", "b1", "a2")
	d.drain()
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["event_type"].StringValue == "a1" {
			return fakesqs.Fault{Code: "InvalidMessageContents", Status: http.StatusBadRequest}
		}
		return fakesqs.Fault{}
	}})
	log := d.expect(1, "replay", "app/s1", "--from", "earliest").Log()
	name := "app/s1@" + d.checkpoints().Routes[0].Replays[0].Name
	testkit.Check(t, contains(log, "2 events were rejected or wait behind one that was; see `relay parked list "+name))
	d.expect(0, "parked", "skip", name, committed[0].ID)
	d.expect(0, "replay", "app/s1", "--from", "earliest")
	messages := testkit.Must(sink.read())(t)[3:]
	if d.expectExactly(committed[1:], messages); messages[1].Headers["replay"] == "" {
		t.Error("the event that was parked lost its mark")
	}
}

func TestDaemonShowsAPinsCostAndDropsItWhenItExpires(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed)
	daemon := d.daemon()
	d.expect(0, "checkpoint", "save", "app/s1", "long")
	d.expect(0, "checkpoint", "save", "app/s1", "short", "--expires", "1s")
	daemon.awaitMetric("relay_pin_retained_bytes", atLeast(1), `"long"`)
	daemon.awaitMetric("relay_pin_expires_in_seconds", atLeast(80_000), `"long"`)
	daemon.awaitLog("has expired")
	if saved := d.checkpoints().Routes[0].Saved; len(saved) != 1 || d.slots() != 2 {
		t.Errorf("%d slots for %+v", d.slots(), saved)
	}
	if log := d.expect(0, "init").Log(); contains(log, "no route in this config") == nil {
		t.Errorf("a pin was taken for an orphan: %s", log)
	}
}

func TestResetGoesBackToAPinUnderARunningDaemon(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		t.Parallel()
		d := deployWAL(t, server, printed)
		d.insert("a1")
		d.drain()
		d.expect(0, "checkpoint", "save", "app/s1", "before")
		again := d.insert("a2", "b1")
		d.Exec("DELETE FROM outbox")
		d.drain()
		daemon := d.daemon()
		daemon.awaitLog("relaying")
		testkit.Check(t, contains(d.expect(0, "checkpoint", "reset", "app/s1", "--to", "before", "--yes").Output(), "send again 2 events"))
		again = append(again, d.insert("a3")...)
		daemon.awaitMetric("relay_events_delivered_total", atLeast(3))
		daemon.stopCleanly()
		d.expectOnce(again, daemon)
		if d.Number(`SELECT count(*) FROM pg_replication_slots s WHERE database = current_database() AND to_jsonb(s)->>'failover' = 'false'
			AND slot_name = (SELECT slot FROM relay.slots WHERE route = 'app/s1')`) > 0 {
			t.Error("the route's slot no longer follows a failover")
		}
	})
}
