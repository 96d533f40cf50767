package producer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
)

// probe is the feature Probe. It has a client of its own, since a request that is cut short closes its connection.
func (t *transactor) probe(ctx context.Context, lane relay.Lane) error {
	err := t.checkPartition(ctx, lane)
	if err == nil {
		err = t.checkMarkers(ctx, lane)
	}
	if err != nil {
		return fmt.Errorf("topic %s partition %d: %w", lane.Destination, lane.Partition, err)
	}
	return nil
}

// checkPartition passes a topic that is missing or forbidden, because only a write gives such events their outcome.
func (t *transactor) checkPartition(ctx context.Context, lane relay.Lane) error {
	client := t.coordinators.client
	request := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &lane.Destination}}}
	found, err := onlyTopic(request.RequestWith(ctx, anyBroker{client}))
	if isOneOf(err, kerr.UnknownTopicOrPartition, kerr.TopicAuthorizationFailed) {
		return nil
	}
	if err != nil {
		return err
	}
	at := slices.IndexFunc(found.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Partition == lane.Partition })
	if at < 0 {
		return nil
	}
	partition := found.Partitions[at]
	if partition.Leader < 0 {
		return errors.New("it has no leader; bring its brokers back")
	}
	if len(partition.ISR) < len(partition.Replicas) {
		// The number is 0 without the privilege DescribeConfigs. Kafka asks for no more replicas than a partition has.
		needed := readSettings(ctx, client, kmsg.ConfigResourceTypeTopic, lane.Destination, minInSync).number(minInSync)
		if len(partition.ISR) < needed {
			return fmt.Errorf("%d of its replicas are in sync, and min.insync.replicas is %d; bring the other brokers back", len(partition.ISR), needed)
		}
		if t.replicas.guards(lane.Destination) && !enoughInSync(partition) {
			return errOneInSync
		}
	}
	if err := t.checkLeader(ctx, lane, partition.Leader); err != nil {
		return fmt.Errorf("its leader, broker %d, does not serve it: %w", partition.Leader, err)
	}
	return nil
}

// checkLeader asks for the partition's end offset. That takes the privilege Describe, which Write implies.
func (t *transactor) checkLeader(ctx context.Context, lane relay.Lane, leader int32) error {
	partition := kmsg.NewListOffsetsRequestTopicPartition()
	partition.Partition, partition.Timestamp = lane.Partition, logEnd
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: lane.Destination, Partitions: []kmsg.ListOffsetsRequestTopicPartition{partition}}}
	reply, err := request.RequestWith(ctx, t.coordinators.client.Broker(int(leader)))
	if err != nil {
		return err
	}
	for _, topic := range reply.Topics {
		for _, answered := range topic.Partitions {
			err := kerr.ErrorForCode(answered.ErrorCode)
			if isOneOf(err, kerr.NotLeaderForPartition, kerr.LeaderNotAvailable, kerr.KafkaStorageError) {
				return err
			}
		}
	}
	return nil
}

// checkMarkers fails a partition that blocks an id. So a partition blocks at most one, whatever is wrong with it.
func (t *transactor) checkMarkers(ctx context.Context, lane relay.Lane) error {
	for _, id := range t.blockedIDs {
		if found, err := t.coordinators.describe(ctx, id); err == nil && awaitsMarkerFrom(found, lane) {
			return fmt.Errorf("it has not stored the marker that ends the last transaction of id %s; bring its brokers back", id)
		}
	}
	return nil
}

// admit probes a lane before its first call, if some partition is known to be down. A dead broker may lead
// several of the route's partitions, and each would otherwise cost a timeout and block an id.
func (t *transactor) admit(ctx context.Context, lane relay.Lane) error {
	if !t.inOutage {
		return nil
	}
	if _, admitted := t.admitted.Load(lane); admitted {
		return nil
	}
	err := t.probe(ctx, lane)
	if err == nil {
		t.admitted.Store(lane, true)
	}
	return err
}
