package poll

import (
	"context"

	"github.com/relay/relay"
)

// Redact is part of the adapter's features.
func (s *Source) Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	return s.Table.Redact(ctx, s.Connection, s.Limits.Timeout, events)
}

// MappingID is part of the adapter's features.
func (s *Source) MappingID() string { return s.Table.ID() }

// HidesColumns is part of the adapter's features.
func (*Source) HidesColumns() bool { return false }
