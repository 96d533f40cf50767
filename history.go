package relay

import (
	"context"
	"time"
)

// History lets a source's past events be read again. Only Pin and Move change anything.
// A source with a History also needs a Provisioner, whose Teardown ends what Pin or Read began.
type History interface {
	// Plan finds the events between two points. It returns a *GapError if some are gone.
	Plan(ctx context.Context, request RangeRequest) (Range, error)
	// Read is like Source.Open, from a position in a Range, and its reader returns io.EOF at the range's end.
	// If options.Route is set, the source keeps the events that the checkpoint stored under that name has not passed.
	Read(ctx context.Context, options ReadOptions) (Reader, error)
	// Progress says how much of its range a position has passed, from 0 to 1.
	Progress(at Position) float64
	// Pin stops the source from discarding events after the route's current checkpoint, on behalf
	// of a holder. Call it before loading that checkpoint.
	Pin(ctx context.Context, route, holder string) error
	// Cost says what the source is keeping for a savepoint.
	Cost(ctx context.Context, savepoint Savepoint) (SavepointCost, error)
	// Move returns the position from which the route can go on at request.From, a time or a position.
	// It calls stop before it touches anything that the route uses, as SourceFeatures.Restart does.
	Move(ctx context.Context, request RangeRequest, stop func() error) (Position, error)
}

// AtCheckpoint is the point at which a route is. If the route moves on meanwhile, a range from there may too.
const AtCheckpoint Point = "checkpoint"

// Bound is one end of a range. One of its fields is set.
type Bound struct {
	// Named is Earliest, Latest or AtCheckpoint.
	Named Point
	// Time is when events were written. Where that is not exact, a range errs towards more events.
	Time     time.Time
	Position Position
}

// RangeRequest asks for the events between two points of one route's history.
type RangeRequest struct {
	Route string
	// Live is the route's checkpoint, or empty if the route has not run.
	Live Position
	// Start is where the route begins if it has not run.
	Start Point
	// Pins are the route's saved checkpoints.
	Pins []Savepoint
	// A zero To asks for a range with no end.
	From, To Bound
	// Reset asks for what a reset to From would send before it reaches To.
	Reset bool
}

// Position returns the position that a bound names, or "".
func (r RangeRequest) Position(bound Bound) Position {
	if bound.Named == AtCheckpoint {
		return r.Live
	}
	return bound.Position
}

// Endless reports whether the range is to go on for ever.
func (r RangeRequest) Endless() bool { return r.To == Bound{} }

// Range is the part of a source's history that a RangeRequest asked for.
type Range struct {
	// Position is the range's start, and also says where the range ends.
	Position Position
	// Approximate is set if the range is read from another place than the route reads.
	Approximate bool
	// Overlong is set if the requested end could not be found, so that the range goes past it.
	Overlong bool
	// Unordered is set if an aggregate's events may come in another order on each reading.
	Unordered bool
	// Generation, which the caller sets, is for the events' sequences.
	Generation uint32
	Omissions
}

// Omissions describe the events that a route may have sent, and that no reading from the range's start returns.
type Omissions struct {
	// Partial is set if there may be any such events.
	Partial bool
	// Gone is a time up to which any event may be omitted, wherever the sink has it.
	Gone time.Time
	// Before is the latest time of the omitted events that were sent ahead of all the range's events.
	Before time.Time
}

// Savepoint is a saved checkpoint.
type Savepoint struct {
	// Name is the operator's, and Holder is the name that was given to History.Pin.
	Name, Holder string
	Position     Position
	// Saved is a time that no event before the position is newer than.
	Saved time.Time
}

// SavepointCost is what a source keeps for a savepoint. A source sets the fields that apply to it.
type SavepointCost struct {
	WALBytes, Rows *int64
	// Expires is when the source will drop the events by its own rules.
	Expires time.Time
	// Lost says why the savepoint can no longer be used.
	Lost string
}
