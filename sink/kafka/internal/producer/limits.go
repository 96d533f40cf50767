package producer

import (
	"context"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// The client's default batch limit, for topics whose own cannot be read, and its range.
const defaultBatchLimit, leastBatchLimit, greatestBatchLimit = 1_000_012, 512, 64 << 20

const lowReplicasAdvice = "topic %s acknowledges a write that only one broker has, so losing that broker loses events; " +
	"give it 3 replicas and min.insync.replicas=2"

// loadSettings makes the topic's size limit the client's batch limit. It also checks min.insync.replicas, unless replicas is 0.
func (w *writer) loadSettings(ctx context.Context, topic string, replicas int) error {
	config := readSettings(ctx, w.client, kmsg.ConfigResourceTypeTopic, topic, maxMessageSize, minInSync)
	if config == nil {
		return ctx.Err()
	}
	if size, err := strconv.ParseInt(config[maxMessageSize], 10, 32); err == nil {
		w.mutex.Lock()
		w.batchLimits[topic] = int32(min(max(size, leastBatchLimit), greatestBatchLimit))
		w.mutex.Unlock()
	}
	needed, err := strconv.Atoi(config[minInSync])
	switch {
	case err != nil, replicas == 0:
	case replicas >= leastGuardedReplicas && needed < 2:
		w.replicas.watch(topic)
	case min(needed, replicas) < 2:
		w.options.Warn("low_min_insync_replicas", fmt.Sprintf(lowReplicasAdvice, topic))
	}
	return nil //nolint:nilerr // Without the setting there is nothing to warn of.
}

// limitHasRisen reads the limit again, so that a parked event can pass once an operator has raised it.
func (w *writer) limitHasRisen(ctx context.Context, topic string, known int) bool {
	return w.loadSettings(ctx, topic, 0) == nil && int(w.batchLimit(topic)) > known
}

// batchLimit is the size of the largest batch that both the topic and one request take.
func (w *writer) batchLimit(topic string) int32 {
	limit := w.topicLimit(topic)
	if w.sink.MaxRequestSize == 0 {
		return limit
	}
	// requestFraming is an upper bound on a produce request's fields, apart from the names in it.
	const requestFraming = 128
	room := w.sink.MaxRequestSize - requestFraming - len(topic) - len(w.options.Route) - len(w.options.Scope)
	return min(limit, int32(max(room, leastBatchLimit)))
}

// describeLimit names the setting from which a topic's batch limit comes.
func (w *writer) describeLimit(topic string, batchLimit int) string {
	if w.sink.MaxRequestSize > 0 && batchLimit < int(w.topicLimit(topic)) {
		return fmt.Sprintf("the sink's max_request_size is %d", w.sink.MaxRequestSize)
	}
	return fmt.Sprintf("the topic's max.message.bytes is taken to be %d", batchLimit)
}

func (w *writer) topicLimit(topic string) int32 {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if limit, known := w.batchLimits[topic]; known {
		return limit
	}
	return defaultBatchLimit
}
