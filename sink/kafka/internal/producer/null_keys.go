package producer

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
)

// explainRefusal returns the reason why the broker refused one record, or nil if the record is a truncate that is skipped.
// A compacted topic takes no record without a key, and a rejected truncate would halt every table of the route.
func (w *writer) explainRefusal(ctx context.Context, event *relay.Event, record *kgo.Record, batchLimit int, err error) error {
	switch {
	case isOneOf(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return relay.Rejected.Wrap(fmt.Errorf("%w; %s", err, w.describeLimit(record.Topic, batchLimit)))
	case record.Key != nil || errors.Is(err, kerr.InvalidTimestamp):
		return relay.Rejected.Wrap(err)
	}
	// If the policy cannot be read, the refusal of a null key is taken as the evidence.
	policies, unreadable := (&examiner{client: w.client}).topicPolicies(ctx, []string{record.Topic})
	switch {
	case ctx.Err() != nil:
		return errNoAnswer
	case unreadable == nil && policies[record.Topic] == relay.NotCompacted:
		return relay.Rejected.Wrap(err)
	case event.Barrier:
		w.options.Warn("truncate_skipped", fmt.Sprintf("skipped a %s of %.100q, because it has no key and topic %s is compacted; "+
			"the topic still has the table's earlier rows, so remove them from its consumers by hand", event.Type, event.AggregateType, record.Topic))
		return nil
	}
	return relay.Rejected.Wrap(fmt.Errorf("the record has no key, and a compacted topic refuses such a record (%w); "+
		"set the topic's cleanup.policy to delete, and give the table a primary key before you compact it again", err))
}
