package producer

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/backoff"
)

const (
	maxTopicName = 249
	// maxTopics bounds what events can make the client remember.
	maxTopics = 10_000
	// The client's default batch limit, for topics whose own cannot be read, and its range.
	defaultBatchLimit, leastBatchLimit, greatestBatchLimit = 1_000_012, 512, 64 << 20

	partitionsMaxAge = 30 * time.Second
	// A topic that the broker has just been asked to create takes a moment to appear.
	creationWait, creationPause = 2 * time.Second, 100 * time.Millisecond
)

var errTopicName = errors.New("a topic's name is 1 to 249 of A-Z a-z 0-9 . _ -, and not . or ..") //nolint:revive,staticcheck // The dots are data.

// CheckTopicName applies Kafka's rule for names.
func CheckTopicName(name string) error {
	if name == "" || name == "." || name == ".." || len(name) > maxTopicName ||
		strings.ContainsFunc(name, func(char rune) bool { return !format.IsNameChar(char) }) {
		return errTopicName
	}
	return nil
}

// topicRoute is what it takes to give an event of a topic its partition.
type topicRoute struct {
	name       string
	id         [16]byte
	partitions int
	// used is how many partitions the keys are spread over, or 0 before the first event. If it is fixed, new partitions do not change it.
	used  int
	fixed bool
	// stale is set by a timer, which spares each event a look at the clock.
	stale atomic.Bool
}

func (r *topicRoute) expire() {
	r.stale.Store(false)
	time.AfterFunc(partitionsMaxAge, func() { r.stale.Store(true) })
}

// Lane hashes an empty or null key like any other, so those events share a partition.
func (w *writer) Lane(ctx context.Context, event *relay.Event) (relay.Lane, error) {
	var err error
	if w.name, err = w.sink.Topic.Append(w.name[:0], event); err != nil {
		return relay.Lane{}, relay.Rejected.Wrap(err)
	}
	route, err := w.route(ctx, w.name)
	if errors.Is(err, errTopicName) {
		err = fmt.Errorf("%w%s", err, w.sink.Topic.SlugAdvice(event))
	}
	if err == nil && route.used == 0 {
		err = w.choosePartitions(ctx, route)
	}
	if err != nil {
		return relay.Lane{}, err
	}
	if w.keyHolder.Key, err = w.encoder.AppendKey(ctx, w.keyHolder.Key[:0], event); err != nil {
		return relay.Lane{}, err
	}
	if w.keyHolder.Key == nil {
		w.keyHolder.Key = []byte{}
	}
	return relay.Lane{Destination: route.name, Partition: int32(w.partitioner.Partition(&w.keyHolder, route.used))}, nil
}

func (w *writer) route(ctx context.Context, name []byte) (*topicRoute, error) {
	route := w.routes[string(name)]
	if route != nil && !route.stale.Load() {
		return route, nil
	}
	ctx, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	if route != nil {
		return route, w.recount(ctx, route)
	}

	route = &topicRoute{name: string(name)}
	if err := CheckTopicName(route.name); err != nil {
		return nil, relay.Rejected.Wrap(fmt.Errorf("its topic would be %.300q, but %w", route.name, err))
	}
	if known := w.missing[route.name]; time.Now().Before(known.until) {
		return nil, known.err
	}
	if len(w.routes) == maxTopics {
		return nil, relay.Broken.Wrap(fmt.Errorf("one producer serves at most %d topics", maxTopics))
	}
	found, err := w.describe(ctx, route.name)
	wasMissing := errors.Is(err, kerr.UnknownTopicOrPartition)
	// Only the first look waits, or a topic that is never created would slow the others down.
	_, missedBefore := w.missing[route.name]
	// Half of a short timeout is as long as a missing topic may take to report.
	giveUp := time.Now().Add(min(creationWait, w.options.Timeout/2))
	for w.sink.CreateTopics && !missedBefore && isPending(err) && time.Now().Before(giveUp) {
		if !backoff.Sleep(ctx, creationPause) {
			return nil, fmt.Errorf("topic %s: %w", route.name, ctx.Err()) // A wait that was cut short shows no fault of the event's.
		}
		found, err = w.describe(ctx, route.name)
	}
	if err == nil && wasMissing {
		relay.RecordCreated(ctx, "Kafka topic", route.name)
	}
	if err == nil {
		err = w.loadSettings(ctx, route.name, len(found.Partitions[0].Replicas))
	}
	if err != nil {
		return nil, w.noteMissing(route.name, explain(fmt.Errorf("topic %s: %w", route.name, err)))
	}
	route.id, route.partitions = found.TopicID, len(found.Partitions)
	route.expire()
	w.routes[route.name] = route
	return route, nil
}

// missingTopic spares each of a missing topic's events a request of its own.
type missingTopic struct {
	err   error
	until time.Time
}

// noteMissing blames the event for a topic that the event chose, so that the other topics go on.
func (w *writer) noteMissing(topic string, err error) error {
	const remembered = 100 * time.Millisecond
	if _, fixed := w.sink.Topic.Literal(); fixed || !isOneOf(err, kerr.UnknownTopicOrPartition, kerr.InvalidTopicException, kerr.TopicAuthorizationFailed) {
		return err
	}
	if len(w.missing) == maxTopics {
		clear(w.missing)
	}
	w.missing[topic] = missingTopic{relay.Rejected.Wrap(err), time.Now().Add(remembered)}
	return w.missing[topic].err
}

func isPending(err error) bool {
	return errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.LeaderNotAvailable)
}

// describe returns a topic with at least one partition, or an error.
func (w *writer) describe(ctx context.Context, name string) (topic, error) {
	return w.describeTopic(ctx, name, w.sink.CreateTopics)
}

func (w *writer) describeTopic(ctx context.Context, name string, create bool) (topic, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.AllowAutoTopicCreation = create
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: &name}}
	reply, err := request.RequestWith(ctx, w.client)
	if err != nil {
		return topic{}, err
	}
	if len(reply.Topics) != 1 {
		return topic{}, errors.New("the broker's reply does not describe it")
	}
	if err := kerr.ErrorForCode(reply.Topics[0].ErrorCode); err != nil {
		return topic{}, err
	}
	if len(reply.Topics[0].Partitions) == 0 {
		return topic{}, kerr.LeaderNotAvailable
	}
	return reply.Topics[0], nil
}

const lowReplicasAdvice = "topic %s acknowledges a write that only one broker has, so losing that broker loses events; give it 3 replicas and min.insync.replicas=2"

// loadSettings aligns the client's batch limit with the topic's. Reading them
// is a right of its own, which relay can do without. It judges the replicas unless they are 0.
func (w *writer) loadSettings(ctx context.Context, topic string, replicas int) error {
	const sizeKey, replicasKey = "max.message.bytes", "min.insync.replicas"
	request := kmsg.NewPtrDescribeConfigsRequest()
	request.Resources = []kmsg.DescribeConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{sizeKey, replicasKey},
	}}
	reply, err := request.RequestWith(ctx, w.client)
	if err != nil {
		return ctx.Err()
	}
	for _, resource := range reply.Resources {
		for _, setting := range resource.Configs {
			if setting.Value == nil {
				continue
			}
			switch value, err := strconv.ParseInt(*setting.Value, 10, 32); {
			case err != nil:
			case setting.Name == sizeKey:
				w.mutex.Lock()
				w.batchLimits[topic] = int32(min(max(value, leastBatchLimit), greatestBatchLimit))
				w.mutex.Unlock()
			case setting.Name == replicasKey && replicas >= leastGuardedReplicas && value < 2:
				w.replicas.watch(topic)
			case setting.Name == replicasKey && replicas > 0 && min(int(value), replicas) < 2:
				w.options.Warn("low_min_insync_replicas", fmt.Sprintf(lowReplicasAdvice, topic))
			}
		}
	}
	return nil
}

// limitHasRisen is how a parked event comes to pass once an operator has made room for it.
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
