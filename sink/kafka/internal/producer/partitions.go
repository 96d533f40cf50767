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
func (w *writer) choosePartitions(ctx context.Context, route *topicRoute) error {
	notes := w.options.Notes
	if notes == nil {
		route.used = route.partitions
		return nil
	}
	// A topic that was deleted and created again has another id, and no events to stay behind.
	key, note := "partitions/"+route.name, func(count int) string { return fmt.Sprintf("%d %x", count, route.id[:4]) }
	var earlier int
	_, _ = fmt.Sscan(notes.Get(key), &earlier) // It stays 0 for a new topic.
	if earlier > 0 && earlier < route.partitions && notes.Get(key) == note(earlier) {
		if !w.sink.UseNewPartitions {
			route.used, route.fixed = earlier, true
			w.warnOfUnusedPartitions(route)
			return nil
		}
		w.warnOfMovedAggregates(route.name, earlier, route.partitions)
	}
	var err error
	if notes.Get(key) != note(route.partitions) {
		err = notes.Set(ctx, key, note(route.partitions))
	}
	if err != nil && !errors.Is(err, relay.ErrNotesFull) {
		return fmt.Errorf("cannot store the partition count of topic %s: %w", route.name, err)
	}
	route.used, route.fixed = route.partitions, err == nil && !w.sink.UseNewPartitions
	return nil
}

// recount keeps the old count if the broker cannot be asked.
func (w *writer) recount(ctx context.Context, route *topicRoute) error {
	route.expire()
	found, err := w.describe(ctx, route.name)
	if err != nil {
		return nil //nolint:nilerr // Publish reports a broker that is down.
	}
	switch count := len(found.Partitions); {
	case route.used == 0:
		route.partitions = count
	case count == route.used:
	case route.fixed && count > route.used && found.TopicID == route.id:
		route.partitions = count
		w.warnOfUnusedPartitions(route)
	default:
		w.warnOfMovedAggregates(route.name, route.used, count)
		return relay.Broken.Wrap(fmt.Errorf("topic %s went from %d to %d partitions", route.name, route.used, count))
	}
	return nil
}

func (w *writer) warnOfUnusedPartitions(route *topicRoute) {
	w.options.Warn("partitions_unused", fmt.Sprintf("topic %s now has %d partitions, and relay still uses the first %d, which keeps each aggregate in order; "+
		"to use them all, pause the route, wait until the topic's consumers have caught up, set use_new_partitions: true on the sink, and resume",
		route.name, route.partitions, route.used))
}

func (w *writer) warnOfMovedAggregates(topic string, before, after int) {
	w.options.Warn("partitions_changed", fmt.Sprintf("topic %s went from %d to %d partitions; "+
		"aggregates move between partitions, so consumers that are behind may see them out of order", topic, before, after))
}
