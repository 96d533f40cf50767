// Package archive is what a source offers of its past, beside the routes that read its present.
package archive

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
)

// Archive is a relay.Source that can be read again. Only Pin, Teardown and Move change anything.
type Archive interface {
	// Plan finds the events between two points. The error wraps relay.ErrGap if some are gone.
	Plan(ctx context.Context, request Request) (Excerpt, error)
	// Read is like Open, from a position of an excerpt, and returns io.EOF at the excerpt's end.
	// With options.Route, the source keeps what that holder's stored position has not passed.
	Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error)
	// Progress says how much of its excerpt a position has passed, from 0 to 1.
	Progress(at relay.Position) float64
	// Pin keeps for a holder all that follows any checkpoint of the route's that is loaded afterwards.
	Pin(ctx context.Context, route, holder string) error
	// Cost says what is being kept for a pin.
	Cost(ctx context.Context, pin Pin) (Cost, error)
	// Teardown ends what Pin or Read began.
	Teardown(ctx context.Context, holder string) (bool, error)
	// Move returns the position from which the route can go on at request.From, a time or a
	// position. Before it touches anything that the route uses, it calls stop; see custody.Anchor.
	Move(ctx context.Context, request Request, stop func() error) (relay.Position, error)
}

// Sharded is an Archive whose readers may give an old event after a newer one.
type Sharded interface {
	// Passed reports whether every event older than a time lies before the position.
	Passed(at relay.Position, written time.Time) bool
}

// Request asks for the events between two points of one route's history.
type Request struct {
	Route string
	// Live is the route's checkpoint, or empty if it has not run.
	Live relay.Position
	// Start is where the route begins if it has not run.
	Start relay.Point
	Pins  []Pin
	// A zero To asks for an excerpt with no end.
	From, To Point
	// Reset asks for what a reset to From would send before it reaches To.
	Reset bool
}

// Pin is a saved checkpoint.
type Pin struct {
	Name, Holder string
	Position     relay.Position
	// Saved is a time that no event before the position is newer than.
	Saved time.Time
}

// Excerpt is a stretch of history.
type Excerpt struct {
	// Position is its start, and says where it ends too.
	Position relay.Position
	// Approximate is set if it is read from another place than the route reads.
	Approximate bool
	// Overlong is set if its end could not be found, so that it goes on past that.
	Overlong bool
	// Unordered is set if an aggregate's events may come in another order on each reading.
	Unordered bool
	// Generation, which the caller sets, is for the events' sequences.
	Generation uint32
	Omissions
}

// Omissions describe the events that a route may have sent, and that no reading from the excerpt's start gives.
type Omissions struct {
	// Partial is set if there may be any.
	Partial bool
	// Gone is a time up to which any event may be one, wherever the sink has it.
	Gone time.Time
	// Before is the latest time of those that were sent ahead of all the excerpt's.
	Before time.Time
}

// Cost has the fields that apply to the source.
type Cost struct {
	WALBytes, Rows *int64
	// Fades is when the source will drop the events by its own rules.
	Fades time.Time
	// Lost says why the pin is of no use any longer.
	Lost string
}

// Unreachable is the error for a point that history no longer reaches.
func Unreachable(why, earliest string) error {
	return fmt.Errorf("%w: history no longer reaches that point: %s; the earliest that it does reach is %s", relay.ErrGap, why, earliest)
}

// Moment writes a time as a point that is not before it.
func Moment(t time.Time) string {
	return t.Add(time.Millisecond - 1).Truncate(time.Millisecond).UTC().Format(time.RFC3339Nano)
}

// Fraction is how far a value is from first to last, between 0 and 1.
func Fraction[Number ~int64 | ~uint64](value, first, last Number) float64 {
	if last <= first {
		return 1
	}
	return min(1, max(0, (float64(value)-float64(first))/(float64(last)-float64(first))))
}
