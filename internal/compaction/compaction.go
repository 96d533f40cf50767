// Package compaction is what a sink tells a replay about topics that keep only the last record of each key.
package compaction

import (
	"context"
	"time"

	"github.com/relay/relay"
)

// Sink is a relay.Sink whose topics can be compacted. None of its methods changes anything.
type Sink interface {
	// TopicOf returns "" for an event that has no topic.
	TopicOf(event *relay.Event) string
	// MayWrite reports whether some event could go to the topic.
	MayWrite(topic string) bool
	// SameCluster reports false if either cluster cannot be reached, unless the two sinks list a common broker.
	SameCluster(ctx context.Context, other Sink, timeout time.Duration) bool
	// Policies reads the cleanup policy of each topic that the sink may write.
	Policies(ctx context.Context, timeout time.Duration) (Policies, error)
}

// Policy is what is known of a topic's cleanup policy.
type Policy uint8

// A topic is Unreadable if relay may not read its settings.
const (
	NotCompacted Policy = iota
	Compacted
	Unreadable
)

// Policies are those of a sink's topics.
type Policies struct {
	Existing map[string]Policy
	// New is the policy of a topic that the broker creates when it is first written.
	New Policy
}

// Of returns a topic's policy.
func (p Policies) Of(topic string) Policy {
	if policy, exists := p.Existing[topic]; exists {
		return policy
	}
	return p.New
}
