package custody

import (
	"context"

	"github.com/relay/relay"
)

// Switcher is the Reader that a source opens at a checkpoint of another source
// type, such as the WAL at a polling checkpoint. It reads as the old type did,
// with the same positions, marks and sequences, until the route switches.
type Switcher interface {
	// CanSwitch reports whether the new type can carry on after the last batch.
	// If so, no earlier reader has returned an event that follows that batch.
	CanSwitch() bool
	// Switch returns the new type's position after the last batch. The route calls it once all events are settled.
	Switch(ctx context.Context) (relay.Position, error)
}

// Switchable is a Source whose Open may return a Switcher.
type Switchable interface {
	// SameType reports whether one source type made both positions. The sequences of two types cannot be compared.
	SameType(a, b relay.Position) bool
}
