package tablequeue

import (
	"context"

	"github.com/relay/relay"
)

// EventShape is outbox.Mapping's.
func (s *Source) EventShape() relay.Shape { return s.Table.EventShape() }

// TableShape is outbox.Spec's.
func (s *Source) TableShape(ctx context.Context) (relay.Shape, error) {
	return s.Table.TableShape(ctx, s.Connection, s.Limits.Timeout)
}
