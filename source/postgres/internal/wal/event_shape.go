package wal

import (
	"context"

	"github.com/relay/relay"
)

// EventShape is what the config alone says of the source's events.
func (s *Source) EventShape() relay.Shape {
	if s.Capture != Changes {
		return s.Mapping.EventShape()
	}
	shape := relay.Shape{
		Cause: "`capture: changes`", Operations: true, Headers: map[string][]string{},
		EventTypes: []string{relay.ChangeInsert, relay.ChangeUpdate, relay.ChangeDelete, relay.ChangeTruncate, relay.ChangeSnapshot},
	}
	for _, table := range s.Tables {
		shape.AggregateTypes = append(shape.AggregateTypes, table.label())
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
