package relay

import (
	"context"
	"time"
)

// SinkFeatures are the optional parts of a Sink. A zero field means that the sink lacks the feature.
type SinkFeatures struct {
	// DefaultTimeout is how long the route waits for one call, unless the config says otherwise.
	DefaultTimeout time.Duration
	// Check serves `relay doctor`, which otherwise calls Connect. It changes nothing, sends no event
	// and fences no writer. The options' Warn adds to the report.
	Check func(ctx context.Context, report *Report, options WriteOptions)
	// Passive is for a sink whose Connect creates what is missing. It returns the same sink without that.
	Passive func() Sink
	// Compaction is for a sink whose topics can be compacted.
	Compaction Compaction
	// TypedChanges is set if the sink's format needs row changes in their typed form; see ChangeOptions.
	TypedChanges bool
	// Stdout is set if the sink writes to the standard output, so that commands keep their own reports off it.
	Stdout bool
}

// WriterFeatures are the optional parts of a Writer. A zero field means that the writer lacks the feature.
type WriterFeatures struct {
	// Transactor is set for exactly-once delivery.
	Transactor Transactor
	// Confirm is for a destination that can accept an event and still not keep it. It returns nil if the
	// destination has every event accepted before the call. The route stores a checkpoint only after that.
	// After Retry or Throttled the route asks again. After any other error it connects a new writer, and
	// sends all that follows the last stored checkpoint. Calls may run concurrently.
	// The route does not call Confirm if there is a Transactor, whose Prepare must make the same check.
	Confirm func(ctx context.Context) error
	// Probe is for a writer with a Transactor. It returns an error if a lane is known to be unable to take events. It sends no
	// event and leaves the open transaction alone. After a lane has failed, the route keeps the lane's events out of its
	// transactions for as long as Probe fails. It may run concurrently with any other method.
	Probe func(ctx context.Context, lane Lane) error
	// Reread serves `relay verify`. It visits what a Lane's Destination held when the call began, without consuming
	// it, each of its logs in order. It stops at the first error, and bounds its memory and each of its waits.
	Reread func(ctx context.Context, destination string, visit func(Receipt) error) (Coverage, error)
	// Destination is set if all events go to one destination. `relay verify` then reads it even if the source has no events.
	Destination string
}

// Transactor keeps a writer's accepted events invisible until it commits.
// Connecting such a writer ends the transaction of any earlier writer with the same Route
// and Scope, and fences that writer. If the destination cannot do that yet, Committed must wait
// for the outcome of that transaction. A call begins a transaction if none is open.
// After any result but Accepted or Rejected, the route commits no more.
type Transactor interface {
	// Prepare is called with no call open. Its token is for Committed.
	Prepare(ctx context.Context) (token string, err error)
	// Commit follows Prepare. After an error, only Committed can tell what happened.
	Commit(ctx context.Context) error
	// Committed tells the fate of the last transaction that an earlier writer prepared.
	Committed(ctx context.Context, token string) (bool, error)
}

// Receipt is a message that a destination holds.
type Receipt struct {
	// ID is the event's, or empty if the message has none.
	ID string
	// Replayed is set if it came from a replay.
	Replayed bool
	// Written is the event's own time, or zero if the format does not carry it.
	Written time.Time
	// Log names a part of the destination that has one order, such as a partition, and Offset a place in it.
	Log, Offset string
	// Partition is set if the Log is a numbered partition.
	Partition *int32
}

// Coverage says what a destination may have dropped by its own rules.
type Coverage struct {
	// Since has an entry for each lane that has dropped messages. None that was stored from that time on is gone.
	Since map[Lane]time.Time
	// Compacted, if it is set, says why any message may be gone, as in a compacted topic.
	Compacted string
}

// Compaction tells a replay about topics that keep only the last record of each key. None of its methods changes anything.
type Compaction interface {
	// TopicOf returns "" for an event that has no topic.
	TopicOf(event *Event) string
	// MayWrite reports whether some event could go to the topic.
	MayWrite(topic string) bool
	// Brokers are the addresses in the sink's config. Two sinks that list a common broker write to the same cluster.
	Brokers() []string
	// ClusterID asks the cluster for its id. It returns "" if the cluster does not answer.
	ClusterID(ctx context.Context, timeout time.Duration) string
	// Policies reads the cleanup policy of each topic that the sink may write.
	Policies(ctx context.Context, timeout time.Duration) (TopicPolicies, error)
}

// TopicPolicy is what is known of a topic's cleanup policy.
type TopicPolicy uint8

// A topic is PolicyUnreadable if relay may not read its settings.
const (
	NotCompacted TopicPolicy = iota
	Compacted
	PolicyUnreadable
)

// TopicPolicies are those of a sink's topics.
type TopicPolicies struct {
	Existing map[string]TopicPolicy
	// New is the policy of a topic that the broker creates when it is first written.
	New TopicPolicy
}

// Of returns a topic's policy.
func (p TopicPolicies) Of(topic string) TopicPolicy {
	if policy, exists := p.Existing[topic]; exists {
		return policy
	}
	return p.New
}
