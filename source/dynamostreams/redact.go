package dynamostreams

import (
	"context"

	"github.com/relay/relay"
)

// Redact is part of the adapter's features.
func (s *source) Redact(_ context.Context, events []*relay.Event) ([]*relay.Event, error) {
	redacted := make([]*relay.Event, len(events))
	for i, event := range events {
		redacted[i] = s.Capture.Redact(event)
	}
	return redacted, nil
}

// HidesColumns is part of the adapter's features.
func (*source) HidesColumns() bool { return false }
