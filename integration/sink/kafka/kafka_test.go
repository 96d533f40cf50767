package kafka_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/sinktest"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// topic is a test's own, on some broker.
type topic struct {
	t      *testing.T
	broker *testbed.Kafka
	config kafka.Config
}

func newTopic(t *testing.T, broker *testbed.Kafka, partitions int32) *topic {
	name := testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(name, partitions))
	return &topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: name}}
}

func fakeBroker(t *testing.T, options ...kfake.Opt) *testbed.Kafka {
	return testbed.Own(testbed.StartFakeKafka(options...))(t)
}

func (p *topic) sink() relay.Sink { return testkit.Must(kafka.New(p.config))(p.t) }

func (p *topic) connect() *sinkdriver.Driver { return sinkdriver.Connect(p.t, p.sink()) }

func (p *topic) expectLog(ids string) {
	p.t.Helper()
	if got := sinkdriver.IDs(testkit.Must(p.broker.Read(p.config.Topic))(p.t)); got != ids {
		p.t.Fatalf("the topic has [%.200s], want [%.200s]", got, ids)
	}
}

func (p *topic) failProduce(err *kerr.Error, count int) *kfake.FaultHandle {
	return p.broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: err, Count: count})
}

func numbered(first, last int) string {
	var ids []string
	for n := first; n <= last; n++ {
		ids = append(ids, fmt.Sprint("e", n))
	}
	return strings.Join(ids, " ")
}

func subject(t *testing.T, exactlyOnce bool) sinktest.Subject {
	p := newTopic(t, testbed.SharedKafka(t), 6)
	p.config.ExactlyOnce = exactlyOnce
	hang := func() func() { return p.failProduce(kerr.RequestTimedOut, -1).Remove }
	if p.broker.Fake == nil {
		p.config.Brokers, hang = []string{p.broker.ProxiedAddress}, p.broker.Proxy.Hang
	}
	read := func() ([]testbed.Message, error) { return p.broker.Read(p.config.Topic) }
	return sinktest.Subject{Sink: p.sink(), Read: sinkdriver.Reader(read), Hang: hang, TooLarge: 2 << 20, RetriesStoredOnce: true}
}

func TestConformance(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject { return subject(t, false) })
}

func TestConformanceWithExactlyOnce(t *testing.T) {
	sinktest.Run(t, func(t *testing.T) sinktest.Subject { return subject(t, true) })
}

func TestRecordLayoutInEveryCompression(t *testing.T) {
	for codec, name := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		p := newTopic(t, testbed.SharedKafka(t), 1)
		p.config.Compression = name
		event := sinkdriver.Events("")[0]
		event.Payload, event.Headers = bytes.Repeat([]byte("x"), 1000), []relay.Header{{Name: "b", Value: "1"}, {Name: "a", Value: ""}}
		p.connect().Expect("accepted", event)
		testkit.Check(t, p.broker.Scan(p.config.Topic, func(record *kgo.Record) {
			const want = "[{id e1} {aggregate_type flight} {event_type Booked} {time 2026-03-01T10:34:56.78Z} {sequence 000001} {b 1} {a }]"
			if headers := fmt.Sprintf("%s", record.Headers); headers != want || record.Key == nil || !bytes.Equal(record.Value, event.Payload) {
				t.Errorf("%s: key %#v, headers %s", name, record.Key, headers)
			}
			if int(record.Attrs.CompressionType()) != codec || record.ProducerID < 0 || !record.Timestamp.After(event.Time) {
				t.Errorf("%s: codec %d, producer %d, time %s", name, record.Attrs.CompressionType(), record.ProducerID, record.Timestamp)
			}
		}))
		p.expectLog("e1")
	}
}

// The murmur2 row is what Kafka 4.4's Java client gives; the others were worked out in Python.
func TestPartitioners(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 6)
	for name, want := range map[string][]int32{"": {4, 0, 3, 3, 3}, "crc32": {2, 4, 0, 1, 2}, "fnv1a": {5, 5, 3, 2, 3}} {
		p.config.Partitioner = name
		for i, event := range sinkdriver.Events("42", `"42"`, "", "flight-1234", "é") {
			if lane := testkit.Must(p.connect().Lane(t.Context(), event))(t); lane.Partition != want[i] {
				t.Errorf("partitioner %q puts %q in %d, want %d", name, event.AggregateID, lane.Partition, want[i])
			}
		}
	}
}

func TestTemplatedTopic(t *testing.T) {
	p := newTopic(t, testbed.SharedKafka(t), 1)
	prefix := p.config.Topic
	testkit.Check(t, p.broker.CreateTopic(prefix+".flight.Booked.eu", 1))
	p.config.Topic = prefix + ".{aggregate_type}.{event_type}.{header.region}"
	driver, event := p.connect(), sinkdriver.Events("a")[0]
	for _, c := range []struct {
		region  []relay.Header
		outcome relay.Outcome
	}{
		{nil, relay.Rejected},
		{[]relay.Header{{Name: "region", Value: "e u/../\n"}}, relay.Rejected},
		{[]relay.Header{{Name: "region", Value: strings.Repeat("x", 249)}}, relay.Rejected},
		{[]relay.Header{{Name: "region", Value: "missing"}}, relay.Rejected},
		{[]relay.Header{{Name: "region", Value: "eu"}}, relay.Accepted},
	} {
		event.Headers = c.region
		if _, err := driver.Lane(t.Context(), event); relay.ResultOf(err).Outcome != c.outcome {
			t.Errorf("%q: %v, want %s", c.region, err, c.outcome)
		}
	}
	driver.Expect("accepted", event)
	p.config.Topic = prefix + ".flight.Booked.eu"
	p.expectLog("e1")
}

func TestWillingBrokerCreatesTheTopicUnlessToldNotTo(t *testing.T) {
	broker := fakeBroker(t, kfake.AllowAutoTopicCreation())
	p := &topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: "new", ExistingTopicsOnly: true}}
	if _, err := sinkdriver.TryConnect(t, p.sink(), ""); relay.ResultOf(err).Outcome != relay.Misconfigured {
		t.Fatal(err)
	}
	p.config.ExistingTopicsOnly = false
	p.connect().Expect("accepted", sinkdriver.Events("a")...)
}

// The deadline is that of `run --drain --timeout`, which is nearer than the sink's own.
func TestWaitForANewTopicDoesNotDependOnTheCallersDeadline(t *testing.T) {
	broker := fakeBroker(t, kfake.AllowAutoTopicCreation())
	p := &topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: "{aggregate_type}"}}
	driver, event := p.connect(), sinkdriver.Events("a")[0]
	ctx, cancel := context.WithTimeout(t.Context(), 9*time.Second)
	defer cancel()
	broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Metadata}, Err: kerr.UnknownTopicOrPartition, Count: 2})
	if _, err := driver.Lane(ctx, event); err != nil {
		t.Fatal(err)
	}

	broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Metadata}, Err: kerr.UnknownTopicOrPartition, Count: -1})
	ctx, cancel = context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	event.AggregateType = "booking"
	if _, err := driver.Lane(ctx, event); err == nil || relay.ResultOf(err).Outcome == relay.Rejected {
		t.Fatalf("a wait that was cut short gave %v", err)
	}
}

func TestNothingOvertakesAnOversizeEvent(t *testing.T) {
	p := newTopic(t, testbed.SharedKafka(t), 1)
	driver, events := p.connect(), sinkdriver.Events("a", "a", "a", "a")
	driver.Expect("accepted", events[0])
	events[1].Payload = make([]byte, 2<<20)
	driver.Expect("rejected retry", events[1:]...)
	events[1].Payload = nil
	driver.Expect("accepted", events[1:]...)
	p.expectLog("e1 e2 e3 e4")
}

// The call is so long that the broker would refuse its start while the rest was still being queued.
func TestNothingOvertakesARefusedBatch(t *testing.T) {
	const count = 200_000
	p := newTopic(t, fakeBroker(t), 1)
	driver, events := p.connect(), sinkdriver.Events(make([]string, count)...)
	driver.Expect("accepted", events[0])
	p.failProduce(kerr.InvalidRecord, 1)
	driver.Expect("accepted", events[1:]...)
	p.expectLog(numbered(1, count))
}

func TestCallsAreWholeAgainOnceTheInvalidRecordIsFound(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	driver, events := p.connect(), sinkdriver.Events(make([]string, 100)...)
	driver.Expect("accepted", events[0])
	p.failProduce(kerr.InvalidRecord, 2)
	driver.Expect("rejected retry", events[1:3]...)
	requests := p.broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Count: -1, Observe: true})
	// The client may send what it has while the rest is being queued.
	if driver.Expect("accepted", events[2:]...); requests.Hits() > 20 {
		t.Errorf("98 events took %d requests", requests.Hits())
	}
}

func TestNothingOvertakesARefusalOnANewTopic(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	second := p.config.Topic
	testkit.Check(t, p.broker.CreateTopic("flight", 1))
	p.config.Topic = "{aggregate_type}"
	driver, events := p.connect(), sinkdriver.Events(make([]string, 200_000)...)
	driver.Expect("accepted", events[0])
	for _, event := range events {
		event.AggregateType = second
	}
	p.failProduce(kerr.InvalidRecord, 1)
	driver.Expect("rejected retry", events...)
	p.config.Topic = second
	p.expectLog("")
}

func TestSmallTopicLimitFailsOnlyTheGuilty(t *testing.T) {
	// A limit lowered after connecting is as good as one that relay may not read.
	for _, known := range []bool{true, false} {
		t.Run(fmt.Sprint("limit known: ", known), func(t *testing.T) {
			p := newTopic(t, testbed.SharedKafka(t), 1)
			p.config.Compression = "none"
			driver := p.connect()
			events := sinkdriver.Events(make([]string, 300)...)
			events[200].Payload = []byte(strings.Repeat(rand.Text(), 200))
			testkit.Check(t, p.broker.SetMessageLimit(p.config.Topic, 4000))
			p.awaitRefusalOf(events[200].Payload)
			if known {
				driver = p.connect()
			}
			results := driver.Expect(strings.Repeat("accepted ", 200)+"rejected retry", events...)
			if p.expectLog(numbered(1, 200)); strings.Contains(results[200].Err.Error(), "to be 4000") != known {
				t.Error(results[200].Err)
			}
		})
	}
}

// awaitRefusalOf waits until the broker applies a lowered limit, and leaves the topic empty.
func (p *topic) awaitRefusalOf(value []byte) {
	client := testbed.Own(kgo.NewClient(kgo.SeedBrokers(p.broker.Address), kgo.ProducerBatchCompression(kgo.NoCompression())))(p.t)
	testkit.Eventually(p.t, "the limit applies", func() bool {
		return client.ProduceSync(p.t.Context(), &kgo.Record{Topic: p.config.Topic, Value: value}).FirstErr() != nil
	})
	admin := kadm.NewClient(client)
	ends := testkit.Must(admin.ListEndOffsets(p.t.Context(), p.config.Topic))(p.t)
	testkit.Must(admin.DeleteRecords(p.t.Context(), ends.Offsets()))(p.t)
}

func TestProducesWithAcksAll(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	weak := p.broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Count: -1, Observe: true, When: func(request kmsg.Request) bool {
		produce, _ := request.(*kmsg.ProduceRequest)
		return produce.Acks != -1
	}})
	if p.connect().Expect("accepted", sinkdriver.Events("a")...); weak.Hits() > 0 {
		t.Error("produced without acks=all")
	}
}

func TestWarnsOfTooFewReplicasInSync(t *testing.T) {
	if !newTopic(t, testbed.SharedKafka(t), 1).connect().Warned("low_min_insync_replicas") {
		t.Error("no warning for a topic with one replica")
	}
	broker := fakeBroker(t, kfake.NumBrokers(3))
	testkit.Check(t, broker.Fake.CreateTopic("safe", 1, map[string]string{"min.insync.replicas": "2"}))
	if (&topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: "safe"}}).connect().Warned("low_min_insync_replicas") {
		t.Error("a warning for a safe topic")
	}
}

func TestDataLossAtTheBrokerIsSurfaced(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	driver, events := p.connect(), sinkdriver.Events("a", "a")
	driver.Expect("accepted", events[0])
	p.failProduce(kerr.OutOfOrderSequenceNumber, 1)
	driver.Expect("accepted", events[1])
	testkit.Eventually(t, "the loss is reported", func() bool { return driver.Warned("data_loss") })
}

func TestBrokerErrorsAreClassified(t *testing.T) {
	for err, outcomes := range map[*kerr.Error]string{
		kerr.TopicAuthorizationFailed:   "misconfigured retry",
		kerr.UnsupportedCompressionType: "misconfigured retry",
		kerr.InvalidRecord:              "rejected retry",
		kerr.CorruptMessage:             "rejected retry",
		kerr.UnknownServerError:         "broken retry",
		kerr.NotEnoughReplicas:          "retry",
	} {
		t.Run(err.Message, func(t *testing.T) {
			p := newTopic(t, fakeBroker(t), 1)
			driver := p.connect()
			if outcomes == "retry" {
				driver.Timeout = 300 * time.Millisecond
			}
			p.failProduce(err, -1)
			driver.Expect(outcomes, sinkdriver.Events("a", "a")...)
		})
	}
}

func TestRecreatedTopicAsksForANewProducer(t *testing.T) {
	p := newTopic(t, testbed.SharedKafka(t), 1)
	driver, events := p.connect(), sinkdriver.Events("a", "a")
	driver.Expect("accepted", events[0])
	testkit.Check(t, p.broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.DeleteTopic(ctx, p.config.Topic)
		return err
	}))
	testkit.Check(t, testkit.Until(func() error { return p.broker.CreateTopic(p.config.Topic, 1) }))

	// Both outcomes make the route connect again.
	if result := driver.Call(events[1])[0]; !slices.Contains([]relay.Outcome{relay.Broken, relay.Misconfigured}, result.Outcome) {
		t.Fatalf("%s: %v", result.Outcome, result.Err)
	}
	p.connect().Expect("accepted", events[1])
	p.expectLog("e2")
}
