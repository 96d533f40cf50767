package integration

import (
	"context"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func kafkaSink(address, topic, further string) destination {
	return destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %q%s", address, topic, further)}
}

func TestDoctorOnKafka(t *testing.T) {
	t.Parallel()
	broker, name := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(name+".plain", 3))
	testkit.Check(t, broker.CreateTopic(name+".risky", 1, "cleanup.policy=compact", "unclean.leader.election.enable=true"))
	d := deploy(t, printed)
	d.pipelineKeys = "targets: {rejects: {" + kafkaSink(broker.Address, name+".absent", ", existing_topics_only: true").yaml + "}}"
	d.configure(polling(d.URL),
		kafkaSink(broker.Address, name+".plain", ", exactly_once: true, transactions_topic: "+name+"-tokens"),
		kafkaSink(broker.Address, name+".{aggregate_type}", ", exactly_once: true, transactions_topic: "+name+".plain"),
		kafkaSink(broker.Address, name+"-none.{aggregate_type}", ", existing_topics_only: true"))
	found := d.doctor(1)
	found.has("sink app/s1 brokers ok: 1 of 1")
	found.has(`sink app/s1 topic ok: .*partitions: 3, replicas: 1`)
	found.has("sink app/s1 min_insync_replicas warning: .* => give it 3 replicas and min.insync.replicas=2")
	found.has("sink app/s1 transactions_topic warning: .*does not exist yet")
	found.has("sink app/s2 compaction warning: topic .*risky")
	found.has("sink app/s2 unclean_election warning: topic .*risky")
	found.has("sink app/s2 transactions_topic warning: .*deletes old records")
	found.has("sink app/s3 topic warning: .*every event will be rejected")
	found.has("target app/rejects topic failure: .* => create the topic")
	d.doctor(1).has("sink app/s1 transactions_topic warning: .*does not exist yet")
}

// The real broker of the testbed is alone, has no ACLs and creates no topic.
func TestDoctorOnAFakeClusterWithACLs(t *testing.T) {
	t.Parallel()
	allow := func(topic string, operation kmsg.ACLOperation) kfake.ACL {
		return kfake.ACL{Resource: kmsg.ACLResourceTypeTopic, Name: topic, Pattern: kmsg.ACLResourcePatternTypeLiteral, Operation: operation, Allow: true}
	}
	guarded := testbed.Own(testbed.StartFakeKafka(kfake.SeedTopics(1, "events"), kfake.EnableSASL(), kfake.EnableACLs(),
		kfake.User("PLAIN", "reader", "secret", allow("events", kmsg.ACLOperationRead), allow("events", kmsg.ACLOperationDescribe))))(t)
	open := testbed.Own(testbed.StartFakeKafka(kfake.NumBrokers(3), kfake.AllowAutoTopicCreation(), kfake.SeedTopics(1, "events"),
		kfake.BrokerConfigs(map[string]string{"auto.create.topics.enable": "true", "min.insync.replicas": "2", "transaction.max.timeout.ms": "1000"})))(t)
	d := deploy(t, printed)
	d.configure(polling(d.URL),
		kafkaSink(guarded.Address, "events", ", exactly_once: true, sasl: {mechanism: plain, username: reader, password: secret}"),
		kafkaSink(open.Address, "events", ", exactly_once: true"), kafkaSink(open.Address, "new", ", format: cloudevents"))
	found := d.doctor(1)
	found.has("sink app/s1 encryption warning")
	found.has("sink app/s1 topic failure: .*lacks the permission WRITE on topic events")
	found.has("sink app/s1 topic_settings warning: .*DescribeConfigs")
	found.has("sink app/s1 transactions failure: .*may not use its transactional id")
	found.has("sink app/s2 min_insync_replicas ok")
	found.has("sink app/s2 transactions failure: transaction.max.timeout.ms is 1000")
	found.has("sink app/s3 topic warning: topic new does not exist")
	testkit.Check(t, open.Admin(func(ctx context.Context, admin *kadm.Client) error {
		topics, err := admin.ListTopics(ctx)
		if err == nil && len(topics) != 1 {
			err = fmt.Errorf("doctor has created topics: %v", topics.Names())
		}
		return err
	}))
}

func TestDoctorFindsABrokerThatAdvertisesAClosedAddress(t *testing.T) {
	t.Parallel()
	broker, closed := testbed.Own(testbed.StartFakeKafka())(t), testbed.FreePort()
	broker.Fake.ControlKey(int16(kmsg.Metadata), func(request kmsg.Request) (kmsg.Response, error, bool) {
		broker.Fake.KeepControl()
		reply := request.ResponseKind().(*kmsg.MetadataResponse)
		reply.Brokers = []kmsg.MetadataResponseBroker{{NodeID: 7, Host: "127.0.0.1", Port: int32(closed)}}
		return reply, nil, true
	})
	d := deploy(t, printed)
	d.configure(polling(d.URL), kafkaSink(broker.Address, "events", ""))
	d.doctor(1).has("brokers failure: broker 7 does not answer at " + testbed.Loopback(closed) + ".* => correct its advertised.listeners")
}
