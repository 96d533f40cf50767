package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/droplog"
)

// The defaults of an ExplainRequest.
const (
	DefaultExplainLimit = 1000
	DefaultSinkTimeout  = 30 * time.Second
)

// Fate is what has become of an event on one route.
type Fate string

// A fate is FateUnknown if history no longer reaches the event.
const (
	FatePending      Fate = "pending"
	FateDelivered    Fate = "delivered"
	FateFiltered     Fate = "filtered"
	FateParked       Fate = "parked"
	FateDeferred     Fate = "deferred"
	FateDeadLettered      = Fate(droplog.DeadLettered)
	FateExpired           = Fate(droplog.Expired)
	FateSkipped           = Fate(droplog.Skipped)
	FateUnknown      Fate = "unknown"
)

// ErrNoSuchEvent is in the error of an Explain that finds nothing.
var ErrNoSuchEvent = errors.New("found no event")

// ExplainRequest names an event by its ID, or all events of an aggregate.
type ExplainRequest struct {
	ID, AggregateID string
	// Routes are all routes if there are none.
	Routes []string
	// Limit bounds the events that are taken from each place. SinkTimeout bounds the reading of each sink, and zero reads none.
	Limit       int
	SinkTimeout time.Duration
}

// Explanation says what has become of events.
type Explanation struct {
	Events []ExplainedEvent `json:"events"`
	// Caveats say what could not be read, or was left out.
	Caveats []string `json:"caveats"`
}

// ExplainedEvent has only the ID if no route may show more of it.
type ExplainedEvent struct {
	ID            string      `json:"id"`
	AggregateType string      `json:"aggregate_type,omitempty"`
	AggregateID   string      `json:"aggregate_id,omitempty"`
	EventType     string      `json:"event_type,omitempty"`
	Time          time.Time   `json:"time,omitzero"`
	Routes        []RouteFate `json:"routes"`
}

// RouteFate is an event's fate on one route, or in one unfinished replay.
type RouteFate struct {
	Route  string `json:"route"`
	Fate   Fate   `json:"fate"`
	Reason string `json:"reason,omitempty"`
	// At is when the event was parked, deferred, skipped, dead-lettered or expired. The next three come from its record.
	At      time.Time `json:"at,omitzero"`
	By      string    `json:"by,omitempty"`
	Comment string    `json:"comment,omitempty"`
	Target  string    `json:"target,omitempty"`
	// Place is that of the event's first message, if the sink was read back and has one.
	Place
	// Notes have whatever else is known, such as an earlier record or a later message.
	Notes []string `json:"notes,omitempty"`
}

// Place is where a sink holds a message. Partition is set only by a sink with numbered partitions, and Log names any part.
type Place struct {
	Destination string `json:"destination,omitempty"`
	Partition   *int32 `json:"partition,omitempty"`
	Log         string `json:"log,omitempty"`
	Offset      string `json:"offset,omitempty"`
}

// Explain says what has become of an event, or of an aggregate's events, on each route that reads it. It stores nothing, and is
// safe beside a running route. If some routes cannot be read, it returns what the others know together with an error.
func (c *Client) Explain(ctx context.Context, request ExplainRequest) (Explanation, error) {
	ctx = access.AcceptReadOnly(ctx)
	result := Explanation{Events: []ExplainedEvent{}, Caveats: []string{}}
	if (request.ID == "") == (request.AggregateID == "") {
		return result, Usagef("give either an event's id or --aggregate")
	}
	if request.Limit < 1 {
		return result, Usagef("--limit must be at least 1")
	}
	routes, err := c.findRoutes(ctx, slices.Compact(slices.Sorted(slices.Values(request.Routes))))
	if err != nil {
		return result, err
	}
	var failures failureList
	var reaches []string
	for _, pipeline := range byPipeline(routes) {
		search := newEventSearch(request, pipeline)
		search.run(ctx)
		for _, route := range search.routes {
			failures.add(route.config.Name, route.failure)
			result.Caveats = append(result.Caveats, route.caveats...)
		}
		result.add(search)
		reaches = append(reaches, search.reach())
	}
	if err := context.Cause(ctx); err != nil {
		return Explanation{}, err
	}
	if len(result.Events) == 0 && failures.err() == nil {
		return result, noSuchEvent(request, append(reaches, result.Caveats...))
	}
	return result, failures.err()
}

// byPipeline takes routes in which each pipeline's are together.
func byPipeline(routes []*storedRoute) (pipelines [][]*storedRoute) {
	for i, r := range routes {
		if i == 0 || pipelineOf(r) != pipelineOf(routes[i-1]) {
			pipelines = append(pipelines, nil)
		}
		pipelines[len(pipelines)-1] = append(pipelines[len(pipelines)-1], r)
	}
	return pipelines
}

func pipelineOf(r *storedRoute) string {
	pipeline, _, _ := strings.Cut(r.config.Name, "/")
	return pipeline
}

func noSuchEvent(request ExplainRequest, reasons []string) error {
	what := fmt.Sprintf("with the id %.200q", request.ID)
	if request.ID == "" {
		what = fmt.Sprintf("of the aggregate %.200q", request.AggregateID)
	}
	return fmt.Errorf("%w %s in the source, among the parked events or in the records; either there is none, or history no longer reaches it\n%s",
		ErrNoSuchEvent, what, strings.Join(reasons, "\n"))
}

// add takes one pipeline's events. Two pipelines may read the same event.
func (e *Explanation) add(search *eventSearch) {
	indexes := map[string]int{}
	for i, event := range e.Events {
		indexes[event.ID] = i
	}
	for _, id := range search.ids() {
		index, known := indexes[id]
		if !known {
			index = len(e.Events)
			e.Events = append(e.Events, ExplainedEvent{ID: id})
		}
		event := &e.Events[index]
		for _, route := range search.routes {
			trace := route.trace(id)
			event.Routes = append(event.Routes, route.judge(trace))
			event.Routes = append(event.Routes, trace.inReplays...)
			route.describe(trace, event)
		}
	}
	if search.truncated {
		e.Caveats = append(e.Caveats, fmt.Sprintf("%s has more such events than are shown; raise --limit, which is %d.", search.name, search.request.Limit))
	}
}

// reach says how far back a pipeline's source can be searched.
func (s *eventSearch) reach() string {
	features := s.routes[0].config.Source.Features()
	switch {
	case features.ConsumedBy != "":
		return fmt.Sprintf("%s: with `%s`, the source keeps a sent event only until its row is deleted.", s.name, features.ConsumedBy)
	case features.Search != nil:
		return s.name + ": the source keeps an event until its row is pruned or deleted."
	case features.SlotPerRoute:
		return s.name + ": the WAL keeps an event until the route has passed it, unless a saved checkpoint lies before it."
	case features.History != nil:
		return s.name + ": the source keeps an event for a limited time."
	}
	return s.name + ": the source keeps no event that the route has passed."
}

// placeOf describes a message of a destination.
func placeOf(destination string, receipt relay.Receipt) Place {
	return Place{Destination: destination, Partition: receipt.Partition, Log: receipt.Log, Offset: receipt.Offset}
}

// String is empty for the zero Place.
func (p Place) String() string {
	switch {
	case p.Log == "":
		return ""
	case p.Partition != nil:
		return fmt.Sprintf("%s, partition %d, offset %s", p.Destination, *p.Partition, p.Offset)
	}
	return p.Log + " at " + p.Offset
}
