package outbox

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// EventShape is what the config alone says of the outbox's events.
func (m Mapping) EventShape() relay.Shape {
	shape := relay.Shape{Cause: "the source's `constants`"}
	if constant := m.Constants[AggregateType]; constant != "" {
		shape.AggregateTypes = []string{constant}
	}
	if constant := m.Constants[EventType]; constant != "" {
		shape.EventTypes = []string{constant}
	}
	return shape
}

// TableShape is what the outbox's columns say of its events.
func (s Spec) TableShape(ctx context.Context, connection *pgdb.Config, timeout time.Duration) (relay.Shape, error) {
	db := pgdb.New(connection)
	defer db.Close()
	table, err := Describe(ctx, db, s, timeout)
	// Watermill's envelope has the topic and the headers inside the payload.
	if err != nil || table.Layout.envelope == Watermill {
		return relay.Shape{}, err
	}
	l, shape := table.Layout, relay.Shape{Cause: "the columns that table " + table.Name + " has"}
	if l.Columns[AggregateType] == "" && l.fromHeader[AggregateType] == "" {
		shape.AggregateTypes = []string{string(l.fixed[AggregateType])}
	}
	if l.Columns[EventType] == "" && l.fromHeader[EventType] == "" {
		shape.EventTypes = []string{string(l.fixed[EventType])}
	}
	if l.Columns[Headers] != "" {
		return shape, nil
	}
	shape.Headers = map[string][]string{}
	for _, extra := range l.Extra {
		if extra.Header == "" {
			shape.Headers["traceparent"], shape.Headers["tracestate"] = nil, nil
		} else {
			shape.Headers[extra.Header] = nil
		}
	}
	return shape, nil
}
