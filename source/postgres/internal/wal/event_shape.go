package wal

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// EventShape is what the config alone says of the source's events.
func (s *Source) EventShape() relay.Shape {
	if s.Capture != Changes {
		return s.Mapping.EventShape()
	}
	shape := relay.Shape{
		Cause: "`capture: changes`", Operations: true, Headers: map[string][]string{},
		EventTypes: []string{changes.Insert, changes.Update, changes.Delete, changes.Truncate, changes.Snapshot},
	}
	for _, table := range s.Tables {
		shape.AggregateTypes = append(shape.AggregateTypes, table.label())
	}
	if s.envelope != nil {
		shape.EventTypes = append(shape.EventTypes, changes.Tombstone)
		shape.Headers = map[string][]string{format.ChangeKey: nil, format.ChangeTable: nil, changes.OldKeyHeader: nil, changes.NewKeyHeader: nil}
	}
	return shape
}

// TableShape is outbox.Spec's.
func (s *Source) TableShape(ctx context.Context) (relay.Shape, error) {
	if s.Capture != Outbox {
		return s.EventShape(), nil
	}
	return s.spec().TableShape(ctx, s.Connection, s.Timeout)
}
