package poll

import (
	"context"

	"github.com/relay/relay"
)

// Redact implements custody.Redactor.
func (s *Source) Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	return s.Table.Redact(ctx, s.Connection, s.Limits.Timeout, events)
}

// MappingID implements custody.Mapper.
func (s *Source) MappingID() string { return s.Table.ID() }

// HidesColumns implements custody.Redactor.
func (*Source) HidesColumns() bool { return false }
