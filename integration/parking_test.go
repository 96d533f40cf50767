package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

type parkedEntry struct{ ID, Reason string }

func (d *deployment) parked() []parkedEntry {
	d.t.Helper()
	var report struct{ Entries []parkedEntry }
	testkit.Check(d.t, json.Unmarshal([]byte(d.expect(0, "parked", "list", "--json").Output()), &report))
	return report.Entries
}

func (d *deployment) expectParked(reason string, want ...history.Event) {
	d.t.Helper()
	got := d.parked()
	if !slices.EqualFunc(got, want, func(entry parkedEntry, event history.Event) bool { return entry.ID == event.ID }) || len(got) > 0 && !strings.Contains(got[0].Reason, reason) {
		d.t.Fatalf("parked %+v, want %+v for %q", got, want, reason)
	}
}

func equals(want float64) func(float64) bool {
	return func(value float64) bool { return value == want }
}

func refuse(id string) fakesqs.Behaviour {
	return fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["id"].StringValue == id {
			return fakesqs.Fault{Code: "InvalidMessageContents", Status: 400}
		}
		return fakesqs.Fault{}
	}}
}

// onEachPostgresSource deploys each of the two to the sinks.
func onEachPostgresSource(t *testing.T, test func(t *testing.T, source func(url string) string)) {
	t.Run("poll", func(t *testing.T) { test(t, polling) })
	t.Run("wal", func(t *testing.T) { test(t, streaming) })
}

func deployWith(t *testing.T, source func(string) string, further string, sinks ...destination) *deployment {
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.configure(source(d.URL)+further, sinks...)
	d.expect(0, "init")
	return d
}

func TestPoisonEventHoldsBackOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		queue, sink := fakeQueue(t, "events")
		d := deployWith(t, source, ", retention: 1ms", sink)
		committed := d.insert("a1", "a2", "b1", "a3")
		queue.Behave(refuse(committed[1].ID))
		daemon := d.daemon()
		daemon.awaitMetric("relay_events_delivered_total", equals(2))
		testkit.Eventually(t, "the parking is stored", func() bool { return len(d.parked()) == 2 })
		daemon.Stop(syscall.SIGKILL)

		committed = append(committed, d.insert("a4", "b2")...)
		d.drain()
		d.expectParked("InvalidMessageContents", committed[1], committed[3], committed[4])
		testkit.Check(t, contains(d.expect(0, "parked", "list", "app/s1").Output(), committed[1].ID+"  flight a   3  "))
		testkit.Check(t, contains(d.expect(0, "parked", "show", "app/s1", committed[3].ID).Output(), `"event_type":"a3"`))
		d.expect(1, "parked", "skip", "app/s1", "nothing")

		// The parked copies are all that is left.
		d.Exec("DELETE FROM outbox")
		daemon = d.daemon()
		daemon.awaitMetric("relay_calls_total", atLeast(1), "rejected")
		daemon.awaitReadiness(http.StatusOK, "running")
		queue.Behave(fakesqs.Behaviour{})
		d.expect(0, "parked", "retry", "app/s1")
		daemon.awaitMetric("relay_parked_events", equals(0))
		daemon.stopCleanly()
		d.expectParked("")
		d.judge(committed, testkit.Must(sink.read())(t))
	})
}

func TestOversizeRowIsParkedKeptAndReadAgain(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		d := deployWith(t, source, ", retention: 1ms, max_event_size: 1KiB", printed)
		d.Exec("ALTER TABLE outbox ALTER payload TYPE text; CREATE FUNCTION grow() RETURNS trigger LANGUAGE plpgsql AS " +
			"'BEGIN NEW.payload := repeat(''x'', 3000000); RETURN NEW; END'; CREATE TRIGGER grow BEFORE INSERT ON outbox FOR EACH ROW WHEN (NEW.event_type = 'a1') EXECUTE FUNCTION grow()")
		committed := d.insert("a1", "a2", "b1")
		d.expectOnce(committed[2:], d.drain())
		testkit.Eventually(t, "the other rows are pruned", func() bool {
			d.drain()
			return d.Number("SELECT count(*) FROM outbox") <= 1
		})
		d.expectParked("max_event_size", committed[:2]...)
		d.Exec("UPDATE outbox SET payload = '{}'")
		d.expectOnce(committed[:2], d.drain())
	})
}

func TestInvalidMessageIsParkedUntilSkipped(t *testing.T) {
	t.Parallel()
	d := deployWith(t, streaming, ", capture: messages", printed)
	emit := func(id, rest string) history.Event {
		d.Exec(fmt.Sprintf(`SELECT pg_logical_emit_message(true, 'outbox', '{"id": "%s", "aggregate_type": "\u001b[2J", "aggregate_id": "a", %s}')`, id, rest))
		return history.Event{ID: id, Aggregate: "a"}
	}
	bad, good := emit("bad", `"eventType": "x"`), emit("good", `"event_type": "x"`)
	d.drain()
	d.expectParked("event_type is missing", bad, good)
	shown := d.expect(0, "parked", "show", "bad").Output() + d.expect(0, "parked", "list").Output()
	if !strings.Contains(shown, `"eventType":"x"`) || strings.Contains(shown, "\x1b") {
		t.Errorf("%q", shown)
	}
	d.expect(0, "parked", "skip", "app/s1", "bad")
	d.expectOnce([]history.Event{good}, d.drain())
	d.expectParked("")
}

func TestMissingTopicParksAndTheTimerReleasesIt(t *testing.T) {
	t.Parallel()
	broker, prefix := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(prefix+".flight", 2))
	d := deploy(t, destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: '%s.{aggregate_type}', parked: {retry_every: 200ms}", broker.Address, prefix)})
	committed := d.insert("a1", "b1", "a2", "b2")
	d.Exec("UPDATE outbox SET aggregate_type = 'seat' WHERE aggregate_id = 'a'")
	daemon := d.daemon()
	daemon.awaitMetric("relay_parked_events", equals(2))
	daemon.awaitMetric("relay_events_delivered_total", equals(2))
	testkit.Check(t, broker.CreateTopic(prefix+".seat", 2))
	daemon.awaitMetric("relay_events_delivered_total", equals(4))
	d.judge(committed, append(testkit.Must(broker.Read(prefix+".flight"))(t), testkit.Must(broker.Read(prefix+".seat"))(t)...))
}

func TestRetryFindsATopicsLimitRaised(t *testing.T) {
	t.Parallel()
	broker, name := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(name, 1, "max.message.bytes=2000"))
	d := deploy(t, destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s", broker.Address, name)})
	committed := d.insert("a1", "a2")
	d.Exec("UPDATE outbox SET payload = to_jsonb(repeat('x', 3000)) WHERE event_type = 'a1'")
	daemon := d.daemon()
	daemon.awaitMetric("relay_parked_events", equals(2))
	testkit.Check(t, broker.SetMessageLimit(name, 4000))
	d.expect(0, "parked", "retry", "app/s1")
	daemon.awaitMetric("relay_events_delivered_total", equals(2))
	d.judge(committed, testkit.Must(broker.Read(name))(t))
}

func TestDeadLetterCarriesTheReason(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events.fifo")
	sink.yaml += ", on_reject: dead_letter, dead_letter: rejects"
	rejects, d := sharedTopic(t), newDeployment(t, testbed.SharedPostgres(t))
	d.configure(polling(d.URL), sink)
	testkit.Check(t, contains(d.expect(2, "check").Log(), "dead_letter: must name one of the pipeline's targets"))
	d.pipelineKeys = fmt.Sprintf("targets: {rejects: {%s}}", rejects.yaml)
	d.configure(polling(d.URL), sink)
	d.expect(0, "init")
	committed := d.insert("a1", "a2", "a3")
	queue.Behave(refuse(committed[1].ID))
	d.drain()
	d.judge([]history.Event{committed[0], committed[2]}, testkit.Must(sink.read())(t))
	letters := testkit.Must(rejects.read())(t)
	if d.judge(committed[1:2], letters); !strings.Contains(letters[0].Headers["dead_letter_reason"], "InvalidMessageContents") || string(letters[0].Body) != "{}" {
		t.Errorf("%q", letters)
	}
}

func TestDynamoParksAndPauses(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := newDynamoDeployment(t)
	d.onMoto("", sink)
	queue.Behave(refuse("a-1"))
	for _, key := range []string{"a", "a", "b", "a"} {
		testkit.Check(t, d.put(key))
	}
	d.drain()
	d.expectParked("InvalidMessageContents", d.committed[1], d.committed[3])
	queue.Behave(fakesqs.Behaviour{})
	d.expect(0, "pause", "app/s1")
	d.expect(1, "run", "--drain")
	d.expect(0, "resume", "app/s1")
	if d.auditAgainst(d.committed, sink) > 0 {
		t.Error("parking repeated an event")
	}
	d.expectParked("")
}
