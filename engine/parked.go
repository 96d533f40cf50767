package engine

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
)

// ParkedEvent describes an event that waits in a route's store. Long texts are cut short.
type ParkedEvent struct {
	Route                                     string
	ID, AggregateType, AggregateID, EventType string
	ParkedAt                                  time.Time
	// Reason is empty for an event that only waits for an earlier one of its aggregate.
	Reason string
}

// ListParked lists the parked events of the named routes, or of all routes, each route's in order.
// The events of an unfinished replay are listed too, with the Route "ROUTE@REPLAY".
func (e *Engine) ListParked(ctx context.Context, routes ...string) ([]ParkedEvent, error) {
	list, err := e.client.ListParked(ctx, routes...)
	return convertAll(list.Entries, newParkedEvent), err
}

// ListDeferred is ListParked for the deferred events, which a route sends by itself once it can.
func (e *Engine) ListDeferred(ctx context.Context, routes ...string) (events []ParkedEvent, err error) {
	_, err = e.client.EachParked(ctx, routes, admin.ParkedSelection{Deferred: true}, func(event admin.ParkedEvent) error {
		if event.Deferred {
			events = append(events, newParkedEvent(event))
		}
		return nil
	})
	return events, err
}

func newParkedEvent(p admin.ParkedEvent) ParkedEvent {
	return ParkedEvent{
		Route: p.Route, ID: p.ID, AggregateType: p.AggregateType, AggregateID: p.AggregateID,
		EventType: p.EventType, ParkedAt: p.ParkedAt, Reason: p.Reason,
	}
}

// ShowParked returns a route's parked or deferred event, with its payload.
func (e *Engine) ShowParked(ctx context.Context, route, id string) (*relay.Event, error) {
	_, event, err := e.client.ShowParked(ctx, id, route)
	return event, err
}

// RetryParked makes a route try its parked events again: now if it has a leader, and otherwise when it next runs.
func (e *Engine) RetryParked(ctx context.Context, route string) error {
	return e.client.RetryParked(ctx, route)
}

// SkipParked drops a parked event for good, and lets its aggregate's later events go on. Explain shows the skip afterwards.
func (e *Engine) SkipParked(ctx context.Context, route, id string) error {
	_, err := e.client.SkipParked(ctx, route, id)
	return err
}
