package producer

import (
	"context"
	"errors"
	"fmt"

	"github.com/relay/relay"
)

// Hashing a key over more partitions moves its aggregate, and a consumer may then read the aggregate's new events
// before its old ones. So a route stores the partition count with which it began, and goes on using that count.

// choosePartitions is called for the first event of a topic, so that a topic can be resized freely until then.
func (w *writer) choosePartitions(ctx context.Context, topic *topicState) error {
	notes := w.options.Notes
	if notes == nil {
		topic.used = topic.partitions
		return nil
	}
	// A topic that was deleted and created again has another id, and no old events whose order matters.
	key := "partitions/" + topic.name
	note := func(count int) string { return fmt.Sprintf("%d %x", count, topic.id[:4]) }
	var earlier int
	_, _ = fmt.Sscan(notes.Get(key), &earlier) // It stays 0 for a new topic.
	if earlier > 0 && earlier < topic.partitions && notes.Get(key) == note(earlier) {
		if !w.sink.UseNewPartitions {
			topic.used = earlier
			topic.fixed = true
			w.warnOfUnusedPartitions(topic)
			return nil
		}
		w.warnOfMovedAggregates(topic.name, earlier, topic.partitions)
	}
	var err error
	if notes.Get(key) != note(topic.partitions) {
		err = notes.Set(ctx, key, note(topic.partitions))
	}
	if err != nil && !errors.Is(err, relay.ErrNotesFull) {
		return fmt.Errorf("cannot store the partition count of topic %s: %w", topic.name, err)
	}
	topic.used = topic.partitions
	topic.fixed = err == nil && !w.sink.UseNewPartitions
	return nil
}

// recount keeps the old count if the broker cannot be asked.
func (w *writer) recount(ctx context.Context, topic *topicState) error {
	topic.markFresh()
	found, err := w.describeTopic(ctx, topic.name, w.sink.CreateTopics)
	if err != nil {
		return nil //nolint:nilerr // Publish reports a broker that is down.
	}
	switch count := len(found.Partitions); {
	case topic.used == 0:
		topic.partitions = count
	case count == topic.used:
	case topic.fixed && count > topic.used && found.TopicID == topic.id:
		topic.partitions = count
		w.warnOfUnusedPartitions(topic)
	default:
		w.warnOfMovedAggregates(topic.name, topic.used, count)
		return relay.Broken.Wrap(fmt.Errorf("topic %s went from %d to %d partitions", topic.name, topic.used, count))
	}
	return nil
}

func (w *writer) warnOfUnusedPartitions(topic *topicState) {
	w.options.Warn("partitions_unused", fmt.Sprintf("topic %s now has %d partitions, and relay still uses the first %d, "+
		"which keeps each aggregate in order; "+
		"to use them all, pause the route, wait until the topic's consumers have caught up, set use_new_partitions: true on the sink, and resume",
		topic.name, topic.partitions, topic.used))
}

func (w *writer) warnOfMovedAggregates(topic string, before, after int) {
	w.options.Warn("partitions_changed", fmt.Sprintf("topic %s went from %d to %d partitions; "+
		"aggregates move between partitions, so consumers that are behind may see them out of order", topic, before, after))
}
