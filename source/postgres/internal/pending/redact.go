package pending

import (
	"context"

	"github.com/relay/relay"
)

// Redact implements custody.Redactor, for the stubs that were parked while the route read the WAL.
func (s *Source) Redact(_ context.Context, events []*relay.Event) ([]*relay.Event, error) {
	return s.Table.Redact(events), nil
}

// HidesColumns implements custody.Redactor.
func (*Source) HidesColumns() bool { return false }
