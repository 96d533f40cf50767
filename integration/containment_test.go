package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

const (
	deliveredEvents = "relay_events_delivered_total"
	parkedEvents    = "relay_parked_events"
	deferredEvents  = "relay_deferred_events"

	// smallTopicLimit is a max.message.bytes that the payload of insertTooLarge exceeds.
	smallTopicLimit = 100_000
)

// rows are events of one type, which take turns among aggregates whose ids begin with a prefix.
type rows struct {
	eventType, prefix  string
	events, aggregates int
	payloadBytes       int
}

func healthyRows(events int) rows {
	return rows{eventType: "healthy", prefix: "healthy", events: events, aggregates: min(events, 1000)}
}

// insertRows commits one transaction, and returns its events in order.
func (d *deployment) insertRows(r rows) (events []history.Event) {
	d.t.Helper()
	for _, row := range testbed.Column[string](d.Database, fmt.Sprintf(`
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		SELECT 'flight', '%s' || n %% %d, '%s', to_jsonb(repeat('x', %d)) FROM generate_series(1, %d) n
		RETURNING concat_ws(' ', id, aggregate_id, seq)`, r.prefix, r.aggregates, r.eventType, r.payloadBytes, r.events)) {
		fields := strings.Fields(row)
		events = append(events, history.Event{ID: fields[0], Aggregate: fields[1], Version: testkit.Must(strconv.ParseInt(fields[2], 10, 64))(d.t)})
	}
	return events
}

// insertBad commits the first event of the aggregate that insertBehind writes to.
func (d *deployment) insertBad(payloadBytes int) []history.Event {
	return d.insertRows(rows{eventType: "bad", prefix: "stuck", events: 1, aggregates: 1, payloadBytes: payloadBytes})
}

func (d *deployment) insertTooLarge() []history.Event { return d.insertBad(2 * smallTopicLimit) }

func (d *deployment) insertBehind(events, payloadBytes int) []history.Event {
	return d.insertRows(rows{eventType: "behind", prefix: "stuck", events: events, aggregates: 1, payloadBytes: payloadBytes})
}

// answeringBad gives its answer only to the events of the type "bad".
func answeringBad(status int) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, request *http.Request) bool {
		return request.Header.Get("relay-event-type") == "bad" && answering(status, "")(w, request)
	}
}

// failingEntry answers one entry of a batch with an error that is worth a retry.
func failingEntry(id string) fakesqs.Behaviour {
	return fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["id"].StringValue == id {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}}
}

// smallTopic is on a broker of its own, and rejects the event of insertTooLarge.
func smallTopic(t *testing.T) (*testbed.Kafka, destination) {
	broker := testbed.Own(testbed.StartFakeKafka())(t)
	testkit.Check(t, broker.CreateTopic("events", 2, fmt.Sprint("max.message.bytes=", smallTopicLimit)))
	return broker, destination{
		fmt.Sprintf("type: kafka, brokers: [%q], topic: events", broker.Address),
		func() ([]testbed.Message, error) { return broker.Read("events") },
	}
}

// expectArrived waits until the daemon has delivered so many events, and checks that the sink has just those, in order.
func (d *deployment) expectArrived(daemon *process, sink destination, events ...[]history.Event) {
	d.t.Helper()
	all := slices.Concat(events...)
	daemon.awaitMetric(deliveredEvents, atLeast(float64(len(all))))
	d.judge(all, testkit.Must(sink.read())(d.t))
}

func (p *process) awaitEmptyStore() {
	p.t.Helper()
	p.awaitMetric(parkedEvents, equals(0))
	p.awaitMetric(deferredEvents, equals(0))
}

func TestGatewayTimeoutsHoldBackOnlyTheirEvents(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(answeringBad(http.StatusGatewayTimeout))
	sink := webhookWith(receiver, "")
	d := deploy(t, sink)
	bad := d.insertRows(rows{eventType: "bad", prefix: "stuck", events: 20, aggregates: 20})
	behind := d.insertRows(rows{eventType: "behind", prefix: "stuck", events: 40, aggregates: 20})
	healthy := d.insertRows(healthyRows(1000))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, healthy)

	receiver.Fail(nil)
	d.expectArrived(daemon, sink, bad, behind, healthy)
}

func TestGatewayTimeoutsAreParkedWhileOtherEventsSucceed(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(answeringBad(http.StatusGatewayTimeout))
	// With the default backoff, an event takes minutes to use up its attempts.
	sink := webhookWith(receiver, ", max_attempts: 5, backoff: {base: 10ms, max: 200ms}")
	d := deploy(t, sink)
	committed := d.insertRows(rows{eventType: "bad", prefix: "stuck", events: 20, aggregates: 20})
	daemon := d.daemon()
	daemon.awaitMetric(parkedEvents, func(parked float64) bool {
		committed = append(committed, d.insertRows(healthyRows(5))...)
		return parked == 20
	})
	testkit.Eventually(t, "the parking is stored", func() bool { return len(d.parked()) == 20 })

	receiver.Fail(nil)
	d.expect(0, "parked", "retry", "app/s1")
	d.expectArrived(daemon, sink, committed)
	daemon.awaitEmptyStore()
}

func TestForbiddenPayloadIsParkedAndCanBeSkipped(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(answeringBad(http.StatusForbidden))
	sink := webhookWith(receiver, "")
	d := deployWith(t, streaming, "", sink)
	bad, behind, healthy := d.insertBad(0), d.insertBehind(2, 0), d.insertRows(healthyRows(200))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, healthy)
	daemon.awaitMetric(parkedEvents, equals(3))
	testkit.Eventually(t, "the parking is stored", func() bool { return len(d.parked()) == 3 })
	d.expectParked("403", slices.Concat(bad, behind)...)
	daemon.awaitReadiness(http.StatusOK, "running")

	d.expect(0, "parked", "skip", "app/s1", bad[0].ID)
	d.expectArrived(daemon, sink, behind, healthy)
	daemon.awaitEmptyStore()
}

func TestFailingAggregateLargerThanTheBufferHoldsBackNoOther(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(answeringBad(http.StatusInternalServerError))
	sink := webhookWith(receiver, "")
	d := deploy(t, sink)
	bad, behind, healthy := d.insertBad(0), d.insertBehind(1000, 40_000), d.insertRows(healthyRows(200))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, healthy)
	daemon.awaitMetric(deferredEvents, equals(1001))

	receiver.Fail(nil)
	d.expectArrived(daemon, sink, bad, behind, healthy)
	daemon.awaitEmptyStore()
}

func TestVeryManyEventsBehindAParkedOneHoldBackNoOther(t *testing.T) {
	t.Parallel()
	broker, sink := smallTopic(t)
	d := deploy(t, sink)
	bad, behind, healthy := d.insertTooLarge(), d.insertBehind(110_000, 0), d.insertRows(healthyRows(200))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, healthy)
	daemon.awaitMetric(parkedEvents, equals(110_001))
	daemon.awaitReadiness(http.StatusOK, "running")

	testkit.Check(t, broker.SetMessageLimit("events", 10*smallTopicLimit))
	daemon.stopCleanly()
	d.drain()
	d.judge(slices.Concat(bad, behind, healthy), testkit.Must(sink.read())(t))
	d.expectParked("")
}

func TestDeadLetterTargetThatIsDownHoldsBackOneAggregate(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(answering(http.StatusServiceUnavailable, ""))
	target := webhookWith(receiver, "")
	_, sink := smallTopic(t)
	sink.yaml += ", on_reject: dead_letter, dead_letter: rejects"
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.pipelineKeys = "targets: {rejects: {" + target.yaml + "}}"
	d.configure(polling(d.URL), sink)
	d.expect(0, "init")
	// A checkpoint can list only 100,000 events that were delivered ahead of an earlier one.
	bad, behind, healthy := d.insertTooLarge(), d.insertBehind(2, 0), d.insertRows(healthyRows(140_000))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, healthy)
	daemon.awaitRoute(func(s routeStatus) bool {
		return slices.ContainsFunc(s.Problems, func(p health.Advice) bool { return p.Kind == health.TargetFailing && strings.Contains(p.Reason, "503") })
	})

	receiver.Fail(nil)
	d.expectArrived(daemon, sink, behind, healthy)
	d.judge(bad, testkit.Must(target.read())(t))
	daemon.awaitEmptyStore()
}

func TestRetryAfterHoldsBackOnlyTheURLThatSentIt(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	var refused atomic.Int64
	receiver.Fail(func(w http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path != "/busy" {
			return false
		}
		refused.Add(1)
		return answering(http.StatusTooManyRequests, "3600")(w, request)
	})
	sink := destination{fmt.Sprintf(`type: webhook, url: "%s/{event_type}", secret: %s`, receiver.URL, hooktest.Secret), receiver.Read}
	d := deploy(t, sink)
	busy := d.insertRows(rows{eventType: "busy", prefix: "busy", events: 200, aggregates: 100})
	daemon := d.daemon()
	daemon.awaitMetric("relay_calls_total", atLeast(1), "throttled")
	healthy := d.insertRows(healthyRows(500))
	d.expectArrived(daemon, sink, healthy)
	// Only the calls that were open at the first answer may reach the URL.
	if calls := refused.Load(); calls > 16 {
		t.Errorf("the URL that asked for a wait had %d calls", calls)
	}

	receiver.Fail(nil)
	d.expect(0, "resume", "app/s1")
	d.expectArrived(daemon, sink, busy, healthy)
}

func TestFailingQueueEntryHoldsBackOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events.fifo")
	sink.yaml = fmt.Sprintf("type: sqs, queue_url: %q, endpoint: %q, limits: {buffer: 256KiB}", queue.URL, queue.Endpoint)
	d := deploy(t, sink)
	// The entry shares its first batch with healthy ones, and more than a buffer waits behind it.
	bad, beside, behind, healthy := d.insertBad(0), d.insertRows(healthyRows(9)), d.insertBehind(300, 2000), d.insertRows(healthyRows(500))
	queue.Behave(failingEntry(bad[0].ID))
	daemon := d.daemon()
	d.expectArrived(daemon, sink, beside, healthy)
	daemon.awaitMetric(deferredEvents, equals(301))

	queue.Behave(fakesqs.Behaviour{})
	d.expectArrived(daemon, sink, bad, beside, behind, healthy)
	daemon.awaitEmptyStore()
}

func TestDeferredEventsInDynamoDBOutlastAKill(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	sink.yaml += ", max_attempts: 1000000"
	d := newDynamoDeployment(t)
	d.onMoto("", sink)
	queue.Behave(failingEntry("a-0"))
	for range 3 {
		testkit.Check(t, d.put("a"))
	}
	// The route blames the event once others succeed between its failures.
	stopWriting := d.keepWriting(100*time.Millisecond, func(int) error { return d.put("b") })
	daemon := d.daemon()
	daemon.awaitMetric(deferredEvents, equals(3))
	testkit.Eventually(t, "the deferred events are stored", func() bool {
		fates, _ := d.fates("--aggregate", "a")
		return fates == "deferred deferred deferred"
	})
	daemon.Stop(syscall.SIGKILL)
	stopWriting()
	d.expectFates("deferred deferred deferred", "InternalError", "--aggregate", "a")

	testkit.Check(t, d.put("a"))
	testkit.Check(t, d.put("c"))
	daemon = d.daemon()
	daemon.awaitMetric(deferredEvents, equals(4))
	testkit.Eventually(t, "another aggregate arrives", func() bool {
		return slices.ContainsFunc(queue.Stored(), func(entry fakesqs.Entry) bool { return entry.Attributes["id"].StringValue == "c-0" })
	})

	queue.Behave(fakesqs.Behaviour{})
	daemon.awaitEmptyStore()
	daemon.stopCleanly()
	d.judge(d.committed, testkit.Must(sink.read())(t))
}
