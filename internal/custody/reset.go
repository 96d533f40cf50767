package custody

import (
	"context"

	"github.com/relay/relay"
)

// Reset is a move of a route's checkpoint that has not been made yet.
type Reset struct {
	// From and Settled are the stored checkpoint. From may be empty or damaged.
	From    relay.Position
	Settled []relay.Mark
	// To is empty for a point other than the earliest or the latest.
	To relay.Point
	// Gap is the gap that the move would accept, or nil.
	Gap error
}

// ResetChecker is a Source that can tell when a reset would leave the route halted, or send events out of order.
type ResetChecker interface {
	// CheckReset changes nothing. Its error says what to do before the reset.
	CheckReset(ctx context.Context, reset Reset) error
}
