package poll

import (
	"context"

	"github.com/relay/relay/internal/wire"
)

// EventShape is outbox.Mapping's.
func (s *Source) EventShape() wire.Shape { return s.Table.EventShape() }

// TableShape is outbox.Spec's.
func (s *Source) TableShape(ctx context.Context) (wire.Shape, error) {
	return s.Table.TableShape(ctx, s.Connection, s.Limits.Timeout)
}
