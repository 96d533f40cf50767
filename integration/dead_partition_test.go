package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit"
)

const (
	// deadPartition is the last of four.
	deadPartition = 3
	outageTimeout = 3 * time.Second

	plainWithSmallBuffer = "limits: {buffer: 32KiB}"
	withExactlyOnce      = "exactly_once: true"
)

// watchedTopic is a route's topic, with a count of the committed records in its healthy partitions.
type watchedTopic struct {
	destination
	name    string
	healthy *atomic.Int64
}

func watchTopic(t *testing.T, broker *testbed.Kafka, name, keys string) watchedTopic {
	start := kgo.NewOffset().AtStart()
	consumer := testbed.Own(kgo.NewClient(kgo.SeedBrokers(broker.Address), kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxWait(100*time.Millisecond), kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{name: {0: start, 1: start, 2: start}})))(t)
	healthy := new(atomic.Int64)
	go func(ctx context.Context) {
		for ctx.Err() == nil {
			healthy.Add(int64(consumer.PollFetches(ctx).NumRecords()))
		}
	}(t.Context())
	yaml := fmt.Sprintf("type: kafka, brokers: [%q], topic: %s, timeout: %s, %s", broker.Address, name, outageTimeout, keys)
	return watchedTopic{destination{yaml, func() ([]testbed.Message, error) { return broker.Read(name) }}, name, healthy}
}

// healthyBookings counts the committed events whose partition is not the dead one.
func (d *deployment) healthyBookings() (count int64) {
	partitioner := kgo.StickyKeyPartitioner(nil).ForTopic("")
	for _, flight := range testbed.Column[string](d.Database, "SELECT flight FROM bookings") {
		if partitioner.Partition(&kgo.Record{Key: []byte(flight)}, deadPartition+1) != deadPartition {
			count++
		}
	}
	return count
}

// catchUp waits until the healthy partitions have every event that is committed now, and returns how long that took.
func (d *deployment) catchUp(topic watchedTopic) time.Duration {
	d.t.Helper()
	want, began := d.healthyBookings(), time.Now()
	testkit.Eventually(d.t, "the healthy partitions of "+topic.name+" catch up", func() bool { return topic.healthy.Load() >= want })
	return time.Since(began)
}

// rideOutDeadPartition runs one route to each topic. The first must be plain, with a small buffer.
func rideOutDeadPartition(t *testing.T, topics []watchedTopic, fail, restore func()) {
	var sinks []destination
	for _, topic := range topics {
		sinks = append(sinks, topic.destination)
	}
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.lease = "10s" // A lost lease would repeat events of the plain route.
	d.configure(polling(d.URL), sinks...)
	// A new cluster may take longer than the short timeout to create __transaction_state.
	testkit.Eventually(t, "init succeeds", func() bool { return d.start("init").Wait() == 0 })
	app, daemon := testbed.Own(flights.Start(d.URL, 50*time.Millisecond))(t), d.daemon()
	bookMore := func(commits int64) {
		want := app.Commits.Load() + commits
		testkit.Eventually(t, "the application commits", func() bool { return app.Commits.Load() >= want })
	}
	// measure logs how long each route takes to deliver new events, in the middle one of its rounds.
	measure := func(when string, rounds int) {
		for _, topic := range topics {
			var delays []time.Duration
			for range rounds {
				bookMore(10)
				delays = append(delays, d.catchUp(topic))
			}
			slices.Sort(delays)
			t.Logf("%s, %s catches up in %s", when, topic.name, delays[rounds/2].Round(time.Millisecond))
		}
	}
	measure("before the outage", 3)

	fail()
	bookMore(100)
	measure("as the outage begins", 1)
	daemon.awaitMetric("relay_deferred_events", atLeast(1), `route="app/s1"`)
	// Each abandoned transaction holds up the healthy partitions for a timeout.
	const rounds = 7
	abandoned := func() int { return strings.Count(daemon.Log(), "abandoning the transaction") }
	before := abandoned()
	measure("during the outage", rounds)
	if since := abandoned() - before; before == 0 || since > rounds/2 {
		t.Errorf("%d transactions were abandoned as the outage began, and %d in %d rounds after that", before, since, rounds)
	}

	app.Close()
	restore()
	bookings := testkit.Must(app.Bookings())(t)
	for i, topic := range topics {
		route := fmt.Sprintf(`route="app/s%d"`, i+1)
		daemon.awaitMetric("relay_events_delivered_total", atLeast(float64(len(bookings))), route)
		daemon.awaitMetric("relay_deferred_events", func(events float64) bool { return events == 0 }, route)
		if repeated := d.judge(bookings, testkit.Must(topic.read())(t)); repeated > 0 {
			t.Errorf("%s has %d repeats", topic.name, repeated)
		}
	}
}

// Only a write shows that the partition is down.
func TestOtherPartitionsGoOnWhileOneRefusesWrites(t *testing.T) {
	t.Parallel()
	broker := testbed.Own(testbed.StartFakeKafka())(t)
	testkit.Check(t, broker.CreateTopic("plain", 4))
	testkit.Check(t, broker.CreateTopic("once", 4))
	topics := []watchedTopic{watchTopic(t, broker, "plain", plainWithSmallBuffer), watchTopic(t, broker, "once", withExactlyOnce)}
	var fault *kfake.FaultHandle
	rideOutDeadPartition(t, topics, func() {
		fault = broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Partitions: []int32{deadPartition}, Err: kerr.NotEnoughReplicas, Count: -1})
	}, func() { fault.Remove() })
}

// The crash leaves the last partition with no leader in two topics, and with too few replicas in sync in the third.
func TestOtherPartitionsGoOnWhileABrokerIsDown(t *testing.T) {
	cluster := testbed.Own(testbed.StartKafkaCluster(0))(t)
	testkit.Check(t, cluster.CreateTopicOn("plain", []int32{0}, []int32{1}, []int32{0}, []int32{2}))
	testkit.Check(t, cluster.CreateTopicOn("once-no-leader", []int32{0}, []int32{1}, []int32{0}, []int32{2}))
	testkit.Check(t, cluster.CreateTopicOn("once-few-replicas", []int32{0, 1}, []int32{1, 0}, []int32{0, 1}, []int32{1, 2}))
	survivor, victim := cluster.Brokers[0], cluster.Brokers[2]
	topics := []watchedTopic{
		watchTopic(t, survivor, "plain", plainWithSmallBuffer),
		watchTopic(t, survivor, "once-no-leader", withExactlyOnce),
		watchTopic(t, survivor, "once-few-replicas", withExactlyOnce),
	}
	rideOutDeadPartition(t, topics, func() {
		testkit.Check(t, testkit.Until(cluster.InSync))
		victim.Crash()
	}, func() { testkit.Check(t, victim.Start()) })
}
