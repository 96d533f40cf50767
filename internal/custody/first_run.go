package custody

import (
	"context"

	"github.com/relay/relay"
)

// RemovalChecker is a Source that can tell whether events were removed between `relay init` and a route's first run.
type RemovalChecker interface {
	// RemovedSince reports whether a reader at the position would halt with ErrRemovedRows. A position in another table has no removals.
	RemovedSince(ctx context.Context, at relay.Position) (bool, error)
	// SameTable reports whether both positions belong to one table.
	SameTable(a, b relay.Position) bool
	// SameTriggers reports whether the table had the same partitions, with the same triggers, when the two positions were made.
	SameTriggers(a, b relay.Position) bool
}
