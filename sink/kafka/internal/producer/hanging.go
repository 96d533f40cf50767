package producer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
)

// Some versions of Kafka, 4.4 among them, complete a transaction without writing the marker to a partition that has no
// leader (KAFKA-20734). When that partition is back, the transaction hangs there. read_committed consumers stop at
// it, and the next marker of the same producer id decides its records, whatever the transaction's real outcome was.
//
// So relay writes that next marker itself, with an empty transaction that includes the partition. The token topic
// shows the real outcome, as long as the id has committed nothing since. That is why an id whose last transaction
// was aborted stays unused while a partition is down.

// openTransaction is what a partition's leader knows of a transaction that has records there and no marker.
type openTransaction struct {
	lane       relay.Lane
	producerID int64
	epoch      int32
	start      int64
}

// openTransactions asks one broker about partitions that it leads. That takes the privilege Read on their topics.
func (t *transactor) openTransactions(ctx context.Context, leader int32, lanes ...relay.Lane) (open []openTransaction, _ error) {
	request := kmsg.NewPtrDescribeProducersRequest()
	for _, lane := range lanes {
		if count := len(request.Topics); count == 0 || request.Topics[count-1].Topic != lane.Destination {
			request.Topics = append(request.Topics, kmsg.DescribeProducersRequestTopic{Topic: lane.Destination})
		}
		topic := &request.Topics[len(request.Topics)-1]
		topic.Partitions = append(topic.Partitions, lane.Partition)
	}
	reply, err := request.RequestWith(ctx, t.coordinators.client.Broker(int(leader)))
	if err != nil {
		return nil, err
	}
	for _, topic := range reply.Topics {
		for _, partition := range topic.Partitions {
			if err := kerr.ErrorForCode(partition.ErrorCode); err != nil {
				return nil, err
			}
			for _, producer := range partition.ActiveProducers {
				if producer.CurrentTxnStartOffset >= 0 {
					lane := relay.Lane{Destination: topic.Topic, Partition: partition.Partition}
					open = append(open, openTransaction{lane, producer.ProducerID, producer.ProducerEpoch, producer.CurrentTxnStartOffset})
				}
			}
		}
	}
	return open, nil
}

var errNotComplete = errors.New("the coordinator has not completed the transaction")

// endIfHanging takes a transaction of one of the route's ids that this writer does not use.
func (t *transactor) endIfHanging(ctx context.Context, id string, leader int32, open openTransaction) error {
	found, err := t.coordinators.describe(ctx, id)
	if err != nil {
		return err
	}
	if found.State == "Ongoing" || awaitsMarkers(found) {
		return errNotComplete
	}
	// The marker may have arrived since the leader was first asked.
	if still, err := t.openTransactions(ctx, leader, open.lane); err != nil || !slices.Contains(still, open) {
		return err
	}
	commit, err := t.mayHaveCommitted(ctx, id, open)
	if err != nil {
		return fmt.Errorf("reading topic %s: %w", t.sink.TokenTopic, err)
	}
	if t.options.Leading != nil && !t.options.Leading() {
		return errLeaseOver
	}
	if err := t.coordinators.writeMarker(ctx, id, open, commit); err != nil {
		return err
	}
	outcome := "aborted"
	if commit {
		outcome = "committed"
	}
	t.options.Warn("hanging_transaction", fmt.Sprintf("Kafka left a transaction open at offset %d of topic %s partition %d, "+
		"which had no leader when the transaction ended; relay has now %s it there", open.start, open.lane.Destination, open.lane.Partition, outcome))
	return nil
}

// mayHaveCommitted looks for a committed token of the transaction's epoch or a later one. Compaction keeps each id's last token.
// A wrong true repeats events and loses none. It takes a later commit of the id, or a cluster with transaction.version below 2,
// where one epoch has many transactions.
func (t *transactor) mayHaveCommitted(ctx context.Context, id string, open openTransaction) (bool, error) {
	ends, err := offsets(ctx, t.coordinators.client, t.sink.TokenTopic, 1, logEnd)
	if err != nil || ends[0] == 0 {
		return false, err
	}
	consumer, err := t.tokenConsumer(kgo.NewOffset().AtStart(), kgo.KeepControlRecords())
	if err != nil {
		return false, err
	}
	defer consumer.Close()
	for {
		fetches := consumer.PollFetches(ctx)
		for record := range fetches.RecordsAll() {
			if string(record.Key) == id && record.ProducerID == open.producerID && int32(record.ProducerEpoch) >= open.epoch {
				return true, nil
			}
			if record.Offset+1 >= ends[0] {
				return false, nil
			}
		}
		if err := fetches.Err(); err != nil {
			return false, err
		}
	}
}

// writeMarker ends an empty transaction that includes the partition.
func (c coordinators) writeMarker(ctx context.Context, id string, open openTransaction, commit bool) error {
	producer, err := c.initProducer(ctx, id)
	if err != nil {
		return err
	}
	if producer.ProducerID != open.producerID {
		return fmt.Errorf("the transactional id %s has a new producer id", id)
	}
	add := kmsg.NewPtrAddPartitionsToTxnRequest()
	add.TransactionalID, add.ProducerID, add.ProducerEpoch = id, producer.ProducerID, producer.ProducerEpoch
	add.Topics = []kmsg.AddPartitionsToTxnRequestTopic{{Topic: open.lane.Destination, Partitions: []int32{open.lane.Partition}}}
	// A transaction that is left open gets aborted, so a stop or a deadline must not come between the two requests.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.options.Timeout)
	defer cancel()
	added, err := add.RequestWith(ctx, c.client)
	if err != nil {
		return err
	}
	for _, topic := range added.Topics {
		for _, partition := range topic.Partitions {
			if err := kerr.ErrorForCode(partition.ErrorCode); err != nil {
				return err
			}
		}
	}
	end := kmsg.NewPtrEndTxnRequest()
	end.TransactionalID, end.ProducerID, end.ProducerEpoch, end.Commit = id, producer.ProducerID, producer.ProducerEpoch, commit
	ended, err := end.RequestWith(ctx, c.client)
	if err != nil {
		return err
	}
	return kerr.ErrorForCode(ended.ErrorCode)
}
