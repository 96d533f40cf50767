package integration

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakeput"
	"github.com/relay/relay/internal/testkit"
)

func fakeBus(t *testing.T) (*fakeput.Service, destination) {
	bus := testbed.Own(fakeput.Start(fakeput.Behaviour{}))(t)
	return bus, destination{fmt.Sprintf("type: eventbridge, bus: %s, endpoint: %q", fakeput.Name, bus.Endpoint), bus.Read}
}

func TestDeletedBusLosesNothing(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"cursor": "", "delete": ", progress: delete"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bus, sink := fakeBus(t)
			d := deployWith(t, polling, keys, sink)
			committed, daemon := d.insert("a1"), d.daemon()
			daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
			bus.Behave(fakeput.Behaviour{Deleted: true})
			committed = append(committed, d.insert("a2", "b1")...)
			daemon.awaitReadiness(http.StatusServiceUnavailable, "check that the bus exists")
			daemon.stopCleanly()
			bus.Behave(fakeput.Behaviour{})
			d.drain()
			d.judge(committed, testkit.Must(sink.read())(t))
		})
	}
}

func TestDrainFailsIfTheBusIsDeletedUnderIt(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"sink", "dead-letter target"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			bus, onBus := fakeBus(t)
			d := newDeployment(t, testbed.SharedPostgres(t))
			sink := onBus
			if role != "sink" {
				d.pipelineKeys = "targets: {expired: {" + onBus.yaml + "}}"
				sink.yaml = printed.yaml + ", ttl: 1ms, dead_letter: expired"
			}
			d.configure(polling(d.URL), sink)
			d.expect(0, "init")
			committed := d.insert("a1")
			// The bus is there when relay connects, and gone before the first event.
			bus.Behave(fakeput.Behaviour{OnDescribe: func() fakeput.Fault {
				bus.Behave(fakeput.Behaviour{Deleted: true})
				return fakeput.Fault{}
			}})
			testkit.Check(t, contains(d.expect(1, "run", "--drain").Log(), "check that the bus exists"))
			bus.Behave(fakeput.Behaviour{})
			d.drain()
			d.expectNoRepeats(committed, onBus)
		})
	}
}

func TestAddedPartitionsMoveNoAggregate(t *testing.T) {
	t.Parallel()
	broker := testbed.Own(testbed.StartFakeKafka())(t)
	testkit.Check(t, broker.CreateTopic("events", 1))
	grow := func(more int) {
		testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
			_, err := admin.CreatePartitions(ctx, more, "events")
			return err
		}))
	}
	sink := destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: events", broker.Address)}
	d := deploy(t, sink)
	// send drains an event of each of 50 aggregates, and says how many partitions hold events of that type.
	send := func(eventType string, further ...string) int {
		d.Exec(fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n, '%s' FROM generate_series(1, 50) n", eventType))
		if d.drain(); len(further) > 0 {
			d.expect(0, further...)
		}
		used := map[int32]bool{}
		testkit.Check(t, broker.Scan("events", func(record *kgo.Record) {
			if testbed.KafkaMessage(record).Headers["event_type"] == eventType {
				used[record.Partition] = true
			}
		}))
		return len(used)
	}
	d.drain()
	grow(1)
	if used := send("first"); used != 2 {
		t.Errorf("a topic that grew before its first event has %d partitions in use, want 2", used)
	}
	grow(2)
	if used := send("after growing", "replay", "app/s1", "--from", "earliest"); used != 2 {
		t.Errorf("aggregates moved: %d partitions are in use, want 2", used)
	}
	d.configure(polling(d.URL), destination{yaml: sink.yaml + ", use_new_partitions: true"})
	if used := send("spread"); used != 4 {
		t.Errorf("with use_new_partitions, %d partitions are in use, want 4", used)
	}
	d.configure(polling(d.URL), sink)
	grow(2)
	if used := send("after growing again"); used != 4 {
		t.Errorf("aggregates moved again: %d partitions are in use, want 4", used)
	}
	testkit.Check(t, broker.Fake.DeleteTopic("events"))
	testkit.Check(t, broker.CreateTopic("events", 5))
	if used := send("created again"); used != 5 {
		t.Errorf("a topic that was created again has %d partitions in use, want 5", used)
	}
}

// shrinkableReplicas has the brokers' metadata list only each partition's leader as in sync, while the result is set.
func shrinkableReplicas(t *testing.T, broker *testbed.Kafka, topic string) *atomic.Bool {
	client := testbed.Own(kgo.NewClient(kgo.SeedBrokers(broker.Address)))(t)
	shrunk := testkit.Must(kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), client))(t)
	for _, found := range shrunk.Topics {
		for i := range found.Partitions {
			found.Partitions[i].ISR = []int32{found.Partitions[i].Leader}
		}
	}
	shrunk.Topics = slices.DeleteFunc(shrunk.Topics, func(found kmsg.MetadataResponseTopic) bool { return *found.Topic != topic })
	var on atomic.Bool
	broker.Fake.ControlKey(int16(kmsg.Metadata), func(request kmsg.Request) (kmsg.Response, error, bool) {
		broker.Fake.KeepControl()
		asked := request.(*kmsg.MetadataRequest).Topics
		if !on.Load() || len(asked) != 1 || asked[0].Topic == nil || *asked[0].Topic != topic {
			return nil, nil, false
		}
		reply := *shrunk
		reply.SetVersion(request.GetVersion())
		return &reply, nil, true
	})
	return &on
}

func TestEventOnOneReplicaOfThreeIsSentAgain(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"plain": "", "exactly once": ", exactly_once: true"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := testbed.Own(testbed.StartFakeKafka(kfake.NumBrokers(3)))(t)
			testkit.Check(t, broker.Fake.CreateTopic("events", 1, map[string]string{"min.insync.replicas": "1"}))
			shrunk := shrinkableReplicas(t, broker, "events")
			d := deploy(t, destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: events, timeout: 1s%s", broker.Address, keys)})
			d.insert("a1")
			daemon := d.daemon()
			daemon.awaitMetric("relay_events_delivered_total", atLeast(1))

			shrunk.Store(true)
			committed := d.insert("a2")
			daemon.awaitLog("fewer than 2 of its replicas are in sync")
			daemon.stopCleanly()
			// The one broker that had the event loses its disk.
			testkit.Check(t, broker.Fake.DeleteRecords("events", 0, -1))
			shrunk.Store(false)
			d.drain()
			messages := slices.DeleteFunc(testkit.Must(broker.Read("events"))(t), func(m testbed.Message) bool { return m.Headers["event_type"] == "a1" })
			d.judge(committed, messages)
		})
	}
}
