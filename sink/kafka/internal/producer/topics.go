package producer

import (
	"context"
	"errors"
	"fmt"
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

// topicState is what Lane needs to choose a partition of a topic.
type topicState struct {
	name       string
	id         [16]byte
	partitions int
	// used is how many partitions the keys are spread over, or 0 before the first event.
	// If fixed is set, new partitions do not change it.
	used  int
	fixed bool
	// stale is set by a timer, which spares each event a look at the clock.
	stale atomic.Bool
}

// markFresh marks the partition count as fresh, until partitionsMaxAge has passed.
func (t *topicState) markFresh() {
	t.stale.Store(false)
	time.AfterFunc(partitionsMaxAge, func() { t.stale.Store(true) })
}

// Lane hashes an empty or null key like any other, so those events share a partition.
func (w *writer) Lane(ctx context.Context, event *relay.Event) (relay.Lane, error) {
	var err error
	if w.name, err = w.sink.Topic.Append(w.name[:0], event); err != nil {
		return relay.Lane{}, err
	}
	topic, err := w.topic(ctx, w.name)
	if errors.Is(err, errTopicName) {
		err = fmt.Errorf("%w%s", err, w.sink.Topic.SlugAdvice(event))
	}
	if err == nil && topic.used == 0 {
		err = w.choosePartitions(ctx, topic)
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
	return relay.Lane{Destination: topic.name, Partition: int32(w.partitioner.Partition(&w.keyHolder, topic.used))}, nil
}

// topic returns the state of a topic. It asks the broker only for a new topic, or if the partition count is stale.
func (w *writer) topic(ctx context.Context, name []byte) (*topicState, error) {
	topic := w.topics[string(name)]
	if topic != nil && !topic.stale.Load() {
		return topic, nil
	}
	ctx, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	if topic != nil {
		return topic, w.recount(ctx, topic)
	}
	return w.loadTopic(ctx, string(name))
}

func (w *writer) loadTopic(ctx context.Context, name string) (*topicState, error) {
	if err := CheckTopicName(name); err != nil {
		return nil, relay.Rejected.Wrap(fmt.Errorf("its topic would be %.300q, but %w", name, err))
	}
	missing, missedBefore := w.missing[name]
	if time.Now().Before(missing.until) {
		return nil, missing.err
	}
	if len(w.topics) == maxTopics {
		return nil, relay.Broken.Wrap(fmt.Errorf("one producer serves at most %d topics", maxTopics))
	}
	found, err := w.describeTopic(ctx, name, w.sink.CreateTopics)
	wasMissing := errors.Is(err, kerr.UnknownTopicOrPartition)
	// Only the first attempt waits, or a topic that is never created would slow the others down.
	// The wait is at most half of the timeout, so that there is time to report a missing topic.
	giveUp := time.Now().Add(min(creationWait, w.options.Timeout/2))
	for w.sink.CreateTopics && !missedBefore && isPending(err) && time.Now().Before(giveUp) {
		if !backoff.Sleep(ctx, creationPause) {
			return nil, fmt.Errorf("topic %s: %w", name, ctx.Err()) // A wait that was cut short is not the event's fault.
		}
		found, err = w.describeTopic(ctx, name, true)
	}
	if err == nil && wasMissing {
		relay.RecordCreated(ctx, "Kafka topic", name)
	}
	if err == nil {
		err = w.loadSettings(ctx, name, len(found.Partitions[0].Replicas))
	}
	if err != nil {
		return nil, w.noteMissing(name, explain(fmt.Errorf("topic %s: %w", name, err)))
	}
	topic := &topicState{name: name, id: found.TopicID, partitions: len(found.Partitions)}
	topic.markFresh()
	w.topics[name] = topic
	return topic, nil
}

// missingTopic spares each of a missing topic's events a request of its own.
type missingTopic struct {
	err   error
	until time.Time
}

// noteMissing blames the event for a topic that the event chose, so that the other topics go on.
func (w *writer) noteMissing(topic string, err error) error {
	const remembered = 100 * time.Millisecond
	_, fixed := w.sink.Topic.Literal()
	if fixed || !isOneOf(err, kerr.UnknownTopicOrPartition, kerr.InvalidTopicException, kerr.TopicAuthorizationFailed) {
		return err
	}
	if len(w.missing) == maxTopics {
		clear(w.missing)
	}
	w.missing[topic] = missingTopic{err: relay.Rejected.Wrap(err), until: time.Now().Add(remembered)}
	return w.missing[topic].err
}

func isPending(err error) bool {
	return errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.LeaderNotAvailable)
}

// describeTopic returns a topic with at least one partition, or an error.
func (w *writer) describeTopic(ctx context.Context, name string, create bool) (topicMetadata, error) {
	request := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &name}}, AllowAutoTopicCreation: create}
	found, err := onlyTopic(request.RequestWith(ctx, anyBroker{w.client}))
	if err == nil && len(found.Partitions) == 0 {
		err = kerr.LeaderNotAvailable
	}
	return found, err
}
