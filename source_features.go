package relay

import (
	"context"
	"time"
)

// SourceFeatures are the optional parts of a Source. A zero field means that the source lacks the feature.
type SourceFeatures struct {
	// Provisioner serves `relay init` and `relay teardown`.
	Provisioner Provisioner
	// Check serves `relay doctor`, for the source and the state that is stored beside it.
	// It changes nothing, and goes on past a failure wherever later checks still mean something.
	Check func(ctx context.Context, report *Report, usage Usage)
	// CheckRoute is like Check, for what the source keeps for one route. The position is empty if the route has not run.
	CheckRoute func(ctx context.Context, report *Report, route string, at Position)
	// Orphans describes what the database keeps that no route needs, each as "problem; fix".
	Orphans func(ctx context.Context, usage Usage) ([]string, error)
	// Capacity limits how many routes should read the source.
	Capacity Capacity
	// IdleWait is the longest that Reader.Next waits for an event before it returns an empty batch.
	// The route reports a problem once a call has taken five seconds more than that.
	IdleWait time.Duration

	// History serves replays, saved checkpoints, `relay verify`, and resets to a time or a position.
	History History
	// Passed is for a History that may return an old event after a newer one, as shards do.
	// It reports whether every event older than a time lies before the position.
	Passed func(at Position, written time.Time) bool
	// Search serves `relay explain`, which otherwise reads all events. It visits those that it finds in order,
	// and changes nothing. It returns errors.ErrUnsupported if it cannot answer a request.
	Search func(ctx context.Context, request SearchRequest, visit func(Found)) error
	// Retention deletes delivered events.
	Retention Retention

	// Restart returns the position for a reset to Earliest or Latest. Without it, a reset uses Source.Start.
	// If it discards what the route reads, it first calls stop, which returns once the route is told to halt.
	Restart func(ctx context.Context, route string, to Point, stop func() error) (Position, error)
	// CheckReset returns why a reset would fail, leave the route halted, or send events out of order. It changes nothing.
	CheckReset func(ctx context.Context, reset Reset) error
	// Removals detects and accepts events that were deleted before they were read.
	Removals Removals
	// SameType is for a source whose reader may have a Switcher. It reports whether one source
	// type made both positions. The sequences of two types cannot be compared.
	SameType func(a, b Position) bool

	// Fetch reads a parked stub's event again by its Fault.Ref. The result has the stub's Sequence, and is a stub until it is repaired.
	Fetch func(ctx context.Context, stub *Event) (*Event, error)
	// FetchChange is set if the events are row changes, and the source honours ReadOptions.Changes. It is Fetch, with those options.
	FetchChange func(ctx context.Context, stub *Event, options ChangeOptions) (*Event, error)
	// Redact applies the present config to events that were parked, perhaps under another config. For each it returns
	// the same pointer, or a copy without what may not be sent now. A copy that cannot be sent is a stub.
	Redact func(ctx context.Context, events []*Event) ([]*Event, error)
	// HidesColumns is set if Redact may change more than the copy of a row that a stub has.
	HidesColumns bool
	// MappingID is the Origin.Mapping of the events that are read now. Redact may change any part of an event that has another.
	MappingID string

	// Shape is what the config alone says of all events.
	Shape Shape
	// TableShape asks the database, whose table can rule out more events than the config does.
	TableShape func(ctx context.Context) (Shape, error)
	// OutboxColumns returns the types of the outbox's columns, for formats that show them.
	OutboxColumns func(ctx context.Context) (OutboxColumns, error)

	// ConsumedBy is set if the source removes an event once a sink has it, and names the setting
	// that makes it so. Such a source serves one sink, and cannot start at Latest.
	ConsumedBy string
	// SlotPerRoute is set if Source.Start creates something that keeps events for the route, such as a replication slot.
	SlotPerRoute bool
	// TakeoverSlot names another program's replication slot, at which a new route begins.
	TakeoverSlot string
}

// Usage is what the config asks of a source.
type Usage struct {
	// Routes are the pipeline's routes, and Known those of all pipelines.
	Routes, Known []string
	// WithSlots are those of Known whose source has SlotPerRoute.
	WithSlots []string
	// TakeoverSlots lists the TakeoverSlot of every pipeline that has one.
	TakeoverSlots []string
}

// Capacity is how many routes something serves well. relay warns of a config that has more.
type Capacity struct {
	// Resource is the same for all sources that share the limit.
	Resource string
	Routes   int
	// Advice says what goes wrong with more routes, and what to do about it.
	Advice string
}

// Retention deletes the events that every route has passed.
type Retention interface {
	// Hold keeps pruning from deleting what these routes have not checkpointed.
	Hold(ctx context.Context, routes []string) error
	// Pruner returns a zero retention if events are kept for ever. Otherwise prune deletes
	// what is due, and names a route that keeps it from deleting more.
	Pruner() (retention time.Duration, prune func(context.Context) (rows int64, holder string, err error))
}

// Reset is a move of a route's checkpoint that has not been made yet.
type Reset struct {
	Route string
	// From and Settled are the stored checkpoint. From may be empty or damaged.
	From    Position
	Settled []Mark
	// To is empty for a point other than Earliest or Latest.
	To Point
	// Gap is the gap that the move would accept, or nil.
	Gap error
}

// Removals is for a source whose readers report a GapError with RowsRemoved. None of its methods stores anything.
type Removals interface {
	// AcceptRemovals returns the same place as a position for which no removal up to now is a gap.
	AcceptRemovals(ctx context.Context, at Position, settled []Mark) (Position, error)
	// ListRemovals returns a gap for each removal that AcceptRemovals would accept. A reader reports only the first.
	ListRemovals(ctx context.Context, at Position, settled []Mark) ([]error, error)
	// Earliest returns the position before the oldest event. `relay init` stores it for a route that has not run.
	Earliest(ctx context.Context) (Position, error)
	// RemovedSince reports whether a reader at the position would report removed rows. A position in another table has none.
	RemovedSince(ctx context.Context, at Position) (bool, error)
	// SameTable reports whether both positions belong to one table.
	SameTable(a, b Position) bool
	// SameTriggers reports whether the table had the same partitions, with the same triggers, when the two positions were made.
	SameTriggers(a, b Position) bool
}

// Shape is what all of a source's events have in common. The zero Shape allows any event.
// relay refuses a filter or a template that no event of that shape can match.
type Shape struct {
	// AggregateTypes and EventTypes list all that can occur. Nil allows any.
	AggregateTypes, EventTypes []string
	// Operations is set if the event types are the operations of captured changes.
	Operations bool
	// Headers has the only headers that can occur, each with its values or with nil for any. A nil map allows any header.
	Headers map[string][]string
	// Cause completes "with", as in "with `capture: changes`".
	Cause string
}

// OutboxColumns are the columns that hold the aggregate's id and the payload.
type OutboxColumns struct{ Key, Payload OutboxColumn }

// OutboxColumn describes a column of an outbox.
type OutboxColumn struct {
	// Type is Postgres's name for the type, as format_type gives it.
	Type     string
	Nullable bool
}
