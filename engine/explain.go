package engine

import (
	"context"
	"time"

	"github.com/relay/relay/internal/admin"
)

// ErrNoSuchEvent is in the error of an Explain that finds nothing.
var ErrNoSuchEvent = admin.ErrNoSuchEvent

// EventFate is what has become of one event on one route.
type EventFate struct {
	ID, Route string
	// Fate is "pending", "delivered", "filtered", "parked", "deferred", "dead_lettered", "expired" or "skipped".
	// It is "unknown" where history no longer reaches.
	Fate, Reason string
	// At is when the event was parked, deferred, skipped, dead-lettered or expired. The next three come from its record.
	At                  time.Time
	By, Comment, Target string
	// Place is where the sink has the event, if the sink can be read back.
	Place string
}

// Explain says what has become of an event on the named routes, or on all routes. It stores nothing.
// If some routes cannot be read, it returns what the others know together with an error.
func (e *Engine) Explain(ctx context.Context, id string, routes ...string) ([]EventFate, error) {
	return e.explain(ctx, admin.ExplainRequest{ID: id, Routes: routes})
}

// ExplainAggregate is Explain for an aggregate's events, the oldest first. It takes at most 1000 from the source, and 1000 from the state.
func (e *Engine) ExplainAggregate(ctx context.Context, aggregateID string, routes ...string) ([]EventFate, error) {
	return e.explain(ctx, admin.ExplainRequest{AggregateID: aggregateID, Routes: routes})
}

func (e *Engine) explain(ctx context.Context, request admin.ExplainRequest) (fates []EventFate, _ error) {
	request.Limit = admin.DefaultExplainLimit
	request.SinkTimeout = admin.DefaultSinkTimeout
	explanation, err := e.client.Explain(ctx, request)
	for _, event := range explanation.Events {
		for _, on := range event.Routes {
			fates = append(fates, EventFate{
				ID: event.ID, Route: on.Route, Fate: string(on.Fate), Reason: on.Reason,
				At: on.At, By: on.By, Comment: on.Comment, Target: on.Target, Place: on.String(),
			})
		}
	}
	return fates, err
}
