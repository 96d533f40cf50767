package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakeput"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/internal/testkit"
)

func webhookAt(receiver *hooktest.Receiver) destination {
	return destination{fmt.Sprintf(`type: webhook, url: "%s/{aggregate_type}", secret: %s, backoff: {base: 5ms}`, receiver.URL, hooktest.Secret), receiver.Read}
}

func TestEveryKindOfSinkThroughKills(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		failing := rand.N(50) == 0
		if failing {
			w.WriteHeader(http.StatusInternalServerError)
		}
		return failing
	})
	broker := natstest.Start(t, nil)
	broker.NewStream(jetstream.StreamConfig{Duplicates: time.Hour})
	queues, streams := testbed.SharedSQS(t), testbed.SharedKinesalite(t)
	topic, queue := queues.NewTopic(t, ".fifo")
	stream := streams.NewStream(t, 3)
	// The fake fails some entries of a request, and stores the others last first.
	flaky := testbed.Own(fakeput.Start(fakeput.Behaviour{OnEntry: func(fakeput.Entry) string {
		if rand.N(50) == 0 {
			return "InternalFailure"
		}
		return ""
	}}))(t)
	deduplicating := []destination{
		{fmt.Sprintf(`type: nats, url: %q, subject: "events.{aggregate_type}.{event_type}"`, broker.URL), broker.Read},
		{fmt.Sprintf("type: sns, topic_arn: %q, endpoint: %q", topic, queues.Endpoint), func() ([]testbed.Message, error) { return queues.Consume(queue) }},
		webhookAt(receiver),
	}
	repeating := []destination{
		{fmt.Sprintf("type: kinesis, stream: %s, endpoint: %q", stream, streams.Endpoint), func() ([]testbed.Message, error) { return streams.Read(stream) }},
		{fmt.Sprintf("type: kinesis, stream: %s, endpoint: %q, backoff: {base: 5ms}", fakeput.Name, flaky.Endpoint), flaky.Read},
	}
	buses := testbed.Own(fakeput.Start(fakeput.Behaviour{}))(t)
	repeating = append(repeating, destination{fmt.Sprintf("type: eventbridge, bus: %s, endpoint: %q", fakeput.Name, buses.Endpoint), buses.Read})

	sinks := slices.Concat(deduplicating, repeating)
	for i := range sinks {
		sinks[i].yaml += ", limits: {rate: 1000}" // So that the kills fall within the backlog.
	}
	d := deploy(t, sinks...)
	backlog := d.book()
	testkit.Eventually(t, "each flight has many events waiting", func() bool { return backlog.Commits.Load() >= 800 })
	backlog.Close()
	app := testbed.Own(flights.Start(d.URL, 300*time.Millisecond))(t)
	for kill := range 3 {
		daemon := d.daemon()
		for route := range sinks {
			daemon.awaitMetric("relay_events_delivered_total", atLeast(20), fmt.Sprint("app/s", route+1))
		}
		if kill == 1 {
			broker.Stop()
			broker.Restart()
			daemon.awaitMore(20, "app/s1")
		}
		daemon.awaitMore(1)
		daemon.Stop(syscall.SIGKILL)
	}
	if repeated := d.audit(app, deduplicating...); repeated > 0 {
		t.Errorf("%d repeats got past deduplication", repeated)
	}
	if d.audit(app, repeating...)+int(receiver.Repeats.Load()) == 0 {
		t.Error("no kill caught an event that was not yet checkpointed")
	}
}

func TestWebhookWaitsAsLongAsItIsAsked(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	var asked, returned atomic.Pointer[time.Time]
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		if !asked.CompareAndSwap(nil, new(time.Now())) {
			returned.CompareAndSwap(nil, new(time.Now()))
			return false
		}
		w.Header().Set("Retry-After", "2")
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	})
	d := deploy(t, webhookAt(receiver))
	committed := d.insert("a1", "a2")
	testkit.Check(t, contains(d.drain().Log(), "asked for a wait of 2s"))
	if d.judge(committed, testkit.Must(receiver.Read())(t)); returned.Load().Sub(*asked.Load()) < 2*time.Second {
		t.Errorf("it came back after %s", returned.Load().Sub(*asked.Load()))
	}
}

func TestVerifyReadsNATSAndKinesis(t *testing.T) {
	t.Parallel()
	broker, streams := natstest.Start(t, nil), testbed.SharedKinesalite(t)
	stored, stream := broker.NewStream(jetstream.StreamConfig{}), streams.NewStream(t, 2)
	d := deploy(t,
		destination{yaml: fmt.Sprintf("type: nats, url: %q, subject: events.all", broker.URL)},
		destination{yaml: fmt.Sprintf("type: kinesis, stream: %s, endpoint: %q", stream, streams.Endpoint)})
	d.insert("a1", "a2", "a3", "b1")
	d.drain()
	for _, route := range []string{"app/s1", "app/s2"} {
		if got := decode[verdict](d.expect(0, "verify", route, "--json")); got.Expected != 4 {
			t.Errorf("%s: %+v", route, got)
		}
	}

	testkit.Check(t, stored.DeleteMsg(t.Context(), 3))
	if got := decode[verdict](d.expect(1, "verify", "app/s1", "--json")); got.Missing != 1 {
		t.Errorf("after a deletion: %+v", got)
	}
	forged := fmt.Sprintf(`{"specversion":"1.0","id":"forged","time":%q}`, time.Now().Format(time.RFC3339Nano))
	testkit.Check(t, streams.Put(t.Context(), stream, "a", forged))
	if got := decode[verdict](d.expect(1, "verify", "app/s2", "--json")); got.Extra != 1 {
		t.Errorf("after a forgery: %+v", got)
	}
}
