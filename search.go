package relay

import "time"

// SearchRequest asks for the events that have an id, or else for those of an aggregate.
type SearchRequest struct {
	// One of ID and AggregateID is set. An aggregate's id that is not UTF-8 is in the form that format.Text gives it.
	ID, AggregateID string
	// Limit bounds the events. If there are more, the search returns the newest.
	Limit int
}

// Found is an event that SourceFeatures.Search has found.
type Found struct {
	Event *Event
	// SideOf says where the event lies, for any route's checkpoint. A settled event lies Before. It does no I/O.
	SideOf func(at Position, settled []Mark) Side
	// Undated is set if the source does not know when the event was written, so that its Time is that of the search.
	Undated bool
	// Consumed is set by a source with ConsumedBy, if it knows when the event was marked as sent.
	Consumed time.Time
}

// Side is where an event lies, as seen from a position.
type Side uint8

// An event's side is SideUnknown if the position does not say, or belongs to another source.
const (
	SideUnknown Side = iota
	Before
	After
)
