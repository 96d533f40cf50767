package dynamostreams

import (
	"context"

	"github.com/relay/relay"
)

// Redact implements custody.Redactor.
func (s *source) Redact(_ context.Context, events []*relay.Event) ([]*relay.Event, error) {
	redacted := make([]*relay.Event, len(events))
	for i, event := range events {
		redacted[i] = s.Capture.Redact(event)
	}
	return redacted, nil
}

// HidesColumns implements custody.Redactor.
func (*source) HidesColumns() bool { return false }
