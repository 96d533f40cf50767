package integration

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/rogpeppe/go-internal/diff"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakeput"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
)

func (s *script) restore(arguments []string) { s.query(released.Read(s.t, arguments[0])) }

// varying matches the fields of a command's JSON that differ from run to run, or are prose.
var varying = regexp.MustCompile(`"(version|go|platform|by|reason|title|advice|does|since|position|from|(?:parked_)?at|created|expires|lag_seconds)":("(?:[^"\\]|\\.)*"|[\d.e+-]+)|^\{"(time)":("[^"]+")`)

// record appends a command and its JSON to the file "recorded".
func (s *script) record(arguments []string) {
	s.relay(append(slices.Clip(arguments), "--json"))
	output := varying.ReplaceAllStringFunc(s.ReadFile("stdout"), func(field string) string {
		name, value, _ := strings.Cut(field, ":")
		if strings.HasPrefix(value, `"`) {
			return name + `:"…"`
		}
		return name + ":0"
	})
	earlier, _ := os.ReadFile(s.MkAbs("recorded")) // The first command makes it.
	s.Check(os.WriteFile(s.MkAbs("recorded"), fmt.Appendf(earlier, "$ relay %s\n%s", strings.Join(arguments, " "), output), 0o600))
}

// tap is a sink's YAML, and a way to print what it was sent, undecoded.
type tap struct {
	yaml  string
	print func(*strings.Builder)
}

// printMessage writes the parts that are the transport's own, the headers and the body.
func printMessage(out *strings.Builder, transport string, headers []string, body []byte) {
	fmt.Fprintf(out, "\n%s\n", transport)
	for _, header := range headers {
		fmt.Fprintf(out, "  %s\n", header)
	}
	if body == nil {
		out.WriteString("  no body\n")
	} else {
		fmt.Fprintf(out, "  body %#q\n", body)
	}
}

func sortedHeaders[Value any](headers map[string]Value) (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		lines = append(lines, fmt.Sprintf("%s: %v", name, headers[name]))
	}
	return lines
}

func tapKafka(t *testing.T) tap {
	broker, topic := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(topic, 6))
	return tap{fmt.Sprintf("type: kafka, brokers: [%q], topic: %s", broker.Address, topic), func(out *strings.Builder) {
		testkit.Check(t, broker.Scan(topic, func(record *kgo.Record) {
			var headers []string
			for _, header := range record.Headers {
				headers = append(headers, fmt.Sprintf("%s: %s", header.Key, header.Value))
			}
			printMessage(out, fmt.Sprintf("partition %d, key %#q", record.Partition, record.Key), headers, record.Value)
		}))
	}}
}

func tapQueue(yaml string, queue *fakesqs.Queue) tap {
	return tap{fmt.Sprintf("%s, endpoint: %q", yaml, queue.Endpoint), func(out *strings.Builder) {
		for _, entry := range queue.Stored() {
			printMessage(out, fmt.Sprintf("group %s, deduplication id %s", entry.Group, entry.Dedupe), sortedHeaders(entry.Attributes), []byte(entry.Body))
		}
	}}
}

func tapSQS(t *testing.T) tap {
	queue := testbed.Own(fakesqs.Start("events.fifo", fakesqs.Behaviour{}))(t)
	return tapQueue("type: sqs, queue_url: "+queue.URL, queue)
}

func tapSNS(t *testing.T) tap {
	topic := testbed.Own(fakesqs.StartTopic("events.fifo", fakesqs.Behaviour{}))(t)
	return tapQueue(fmt.Sprintf("type: sns, topic_arn: %q", topic.ARN), topic.Queue)
}

func tapEventBridge(t *testing.T) tap {
	bus := testbed.Own(fakeput.Start(fakeput.Behaviour{}))(t)
	return tap{fmt.Sprintf("type: eventbridge, bus: %s, endpoint: %q", fakeput.Name, bus.Endpoint), func(out *strings.Builder) {
		for _, entry := range bus.Stored() {
			printMessage(out, fmt.Sprintf("source %s, detail type %s, time %.0f", entry.Source, entry.DetailType, entry.Time), nil, []byte(entry.Detail))
		}
	}}
}

func tapKinesis(t *testing.T) tap {
	stream := testbed.Own(fakeput.Start(fakeput.Behaviour{}))(t)
	return tap{fmt.Sprintf("type: kinesis, stream: %s, endpoint: %q", fakeput.Name, stream.Endpoint), func(out *strings.Builder) {
		for _, entry := range stream.Stored() {
			printMessage(out, "partition key "+entry.PartitionKey, nil, entry.Data)
		}
	}}
}

func tapNATS(t *testing.T) tap {
	broker := natstest.Start(t, nil)
	broker.NewStream(jetstream.StreamConfig{})
	return tap{fmt.Sprintf(`type: nats, url: %q, subject: "events.{event_type}"`, broker.URL), func(out *strings.Builder) {
		for _, message := range testkit.Must(broker.Stored())(t) {
			printMessage(out, "subject "+message.Subject, sortedHeaders(message.Header), message.Data)
		}
	}}
}

func tapWebhook(t *testing.T) tap {
	receiver := hooktest.Start(t)
	return tap{webhookAt(receiver).yaml, func(out *strings.Builder) {
		for _, request := range receiver.Stored() {
			// The receiver has checked the first two. The others are not relay's to promise.
			for _, name := range []string{"Webhook-Timestamp", "Webhook-Signature", "User-Agent", "Accept-Encoding", "Content-Length"} {
				request.Header.Del(name)
			}
			printMessage(out, "POST "+request.Target, sortedHeaders(request.Header), request.Body)
		}
	}}
}

// TestReleasedWireFormats compares what each sink is sent with testdata/released/wire.
func TestReleasedWireFormats(t *testing.T) {
	t.Parallel()
	taps := map[string]tap{}
	add := func(name string, open func(*testing.T) tap, keys string) {
		opened := open(t)
		taps[name] = tap{opened.yaml + keys, opened.print}
	}
	for name, open := range map[string]func(*testing.T) tap{
		"kafka": tapKafka, "sqs": tapSQS, "sns": tapSNS, "eventbridge": tapEventBridge, "kinesis": tapKinesis, "nats": tapNATS, "webhook": tapWebhook,
	} {
		add(name, open, "")
		add(name+"-cloudevents", open, ", format: cloudevents")
	}
	add("kafka-envelope", tapKafka, ", format: envelope")
	add("kafka-cloudevents-structured", tapKafka, ", format: cloudevents, cloudevents: {mode: structured}")
	for _, converter := range []string{"string", "json", "json-expanded", "json-schema"} {
		add("kafka-debezium-"+converter, tapKafka, ", format: debezium, converter: "+converter)
	}
	var sinks []destination
	for _, name := range slices.Sorted(maps.Keys(taps)) {
		sinks = append(sinks, destination{yaml: taps[name].yaml})
	}
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.lease = "10s"
	d.configure(polling(d.URL), sinks...)
	d.expect(0, "init")
	d.drain()
	// The scope is drawn at random, and goes into deduplication ids.
	d.Exec(`UPDATE relay.routes SET scope = 'SCOPE';
		INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers, created_at) VALUES
		('7b1e0000-0000-4000-8000-000000000001', 'flight', 'RL101', 'FlightBooked', '{"seat": "12A", "name": "Zoë", "cents": 9007199254740993}',
			'{"tenant": "zürich", "id": "forged"}', '2026-03-01T10:34:56.78Z'),
		('7b1e0000-0000-4000-8000-000000000002', 'flight', 'RL101', 'FlightDeleted', NULL, NULL, '2026-03-01T10:35:00Z')`)
	d.drain()
	for name, each := range taps {
		var sent strings.Builder
		each.print(&sent)
		file := "wire/" + name + ".txt"
		if *update {
			testkit.Check(t, os.WriteFile(released.Path(file), []byte(sent.String()), 0o644))
		}
		if promised := released.Read(t, file); promised != sent.String() {
			t.Errorf("%s", diff.Diff(file, []byte(promised), "sent", []byte(sent.String())))
		}
	}
}
