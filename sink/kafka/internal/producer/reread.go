package producer

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// The times that stand for a partition's two ends in a request for offsets.
const logStart, logEnd = -2, -1

// reread is the feature Reread. It reads as a read_committed consumer does, in no group.
func (w *writer) reread(ctx context.Context, topic string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	coverage := relay.Coverage{Since: map[relay.Lane]time.Time{}}
	starts, ends, err := w.extent(ctx, topic, &coverage)
	if err != nil {
		return coverage, explain(fmt.Errorf("topic %s: %w", topic, err))
	}
	from, logs := map[int32]kgo.Offset{}, map[int32]string{}
	for partition, start := range starts {
		if start > 0 {
			coverage.Since[relay.Lane{Destination: topic, Partition: partition}] = time.Now()
		}
		if start < ends[partition] {
			from[partition] = kgo.NewOffset().At(start)
			logs[partition] = fmt.Sprintf("%s/%d", topic, partition)
		}
	}
	if len(from) == 0 {
		return coverage, nil
	}
	consumer, err := kgo.NewClient(append(slices.Clone(w.connection),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: from}),
		// A partition's last record may be a transaction's marker.
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(), kgo.ConsumeResetOffset(kgo.NoResetOffset()),
		kgo.FetchMaxBytes(2<<20), kgo.MaxConcurrentFetches(1), kgo.FetchMaxWait(100*time.Millisecond))...)
	if err != nil {
		return coverage, err
	}
	defer consumer.Close()
	// A dead producer's open transaction holds up all that follows it until it times out.
	timeout := 3*w.options.Timeout + 25*time.Second
	timedOut := fmt.Errorf("no record within %s, though there are more; a transaction may be open", timeout)
	for len(logs) > 0 {
		polling, cancel := context.WithTimeoutCause(ctx, timeout, timedOut)
		fetches := consumer.PollFetches(polling)
		err := context.Cause(polling)
		cancel()
		if err == nil {
			err = fetches.Err()
		}
		if err != nil {
			return coverage, explain(fmt.Errorf("reading topic %s, which takes the permission Read: %w", topic, err))
		}
		for record := range fetches.RecordsAll() {
			lane, log := relay.Lane{Destination: topic, Partition: record.Partition}, logs[record.Partition]
			if since, trimmed := coverage.Since[lane]; trimmed && record.Timestamp.Before(since) {
				coverage.Since[lane] = record.Timestamp
			}
			if record.Offset >= ends[record.Partition]-1 {
				delete(logs, record.Partition)
				consumer.RemoveConsumePartitions(map[string][]int32{topic: {record.Partition}})
			}
			if record.Offset < ends[record.Partition] && !record.Attrs.IsControl() {
				if err := visit(receipt(record, log)); err != nil {
					return coverage, err
				}
			}
		}
	}
	return coverage, nil
}

func receipt(record *kgo.Record, log string) relay.Receipt {
	identity := format.Identify(func(name string) string {
		if at := slices.IndexFunc(record.Headers, func(header kgo.RecordHeader) bool { return header.Key == name }); at >= 0 {
			return string(record.Headers[at].Value)
		}
		return ""
	}, record.Value)
	found := identity.Receipt(log, strconv.FormatInt(record.Offset, 10))
	found.Partition = new(record.Partition)
	return found
}

// extent returns each partition's first offset, and the one after its last.
func (w *writer) extent(ctx context.Context, topic string, coverage *relay.Coverage) (starts, ends map[int32]int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	found, err := w.describeTopic(ctx, topic, false)
	if err == nil {
		starts, err = offsets(ctx, w.client, topic, len(found.Partitions), logStart)
	}
	if err == nil {
		ends, err = offsets(ctx, w.client, topic, len(found.Partitions), logEnd)
	}
	if err == nil && readSettings(ctx, w.client, kmsg.ConfigResourceTypeTopic, topic, cleanupPolicy).compacted() {
		coverage.Compacted = "it is compacted, and so keeps only each aggregate's last event"
	}
	return starts, ends, err
}

func offsets(ctx context.Context, client *kgo.Client, topic string, partitions int, at int64) (map[int32]int64, error) {
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: topic}}
	for number := range int32(partitions) {
		partition := kmsg.NewListOffsetsRequestTopicPartition()
		partition.Partition = number
		partition.Timestamp = at
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, partition)
	}
	reply, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	offsets := map[int32]int64{}
	for _, answered := range reply.Topics {
		for _, partition := range answered.Partitions {
			if err := kerr.ErrorForCode(partition.ErrorCode); err != nil {
				return nil, fmt.Errorf("partition %d: %w", partition.Partition, err)
			}
			offsets[partition.Partition] = partition.Offset
		}
	}
	return offsets, nil
}
