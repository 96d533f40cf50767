package lease

import (
	"context"

	"github.com/relay/relay"
)

// Prerequisite is what has to be stored before any write that passes or unparks an event.
type Prerequisite interface {
	Empty() bool
	// Flush has the store's turn, and the lease is extended while it runs.
	Flush(ctx context.Context) error
}

// Require sets the writer's Prerequisite. It must be called before Run.
func (w *Writer) Require(prerequisite Prerequisite) { w.prerequisite = prerequisite }

// Lease is the writer's term.
func (w *Writer) Lease() relay.Lease { return w.lease }

// storePrerequisite must follow the taking of the part, so that it covers all that the part passes.
func (w *Writer) storePrerequisite(ctx context.Context, part relay.StoreWrite) error {
	if w.prerequisite == nil || part.Checkpoint == nil && len(part.Unpark) == 0 || w.prerequisite.Empty() {
		return nil
	}
	return w.withStoreExtending(ctx, w.prerequisite.Flush)
}
