package slot

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/state/pgstore"
)

// Checkpoint loads a route's checkpoint from its store. It is for commands, which have no running route to ask.
// A checkpoint whose list of settled events is damaged is no error here, since a reset must be able to replace it.
func (r Registry) Checkpoint(ctx context.Context, route string) (relay.Checkpoint, error) {
	store := pgstore.New(r.Connection, route)
	defer store.Close()
	record, err := store.Load(ctx)
	if record.Position != "" {
		err = nil
	}
	return record.Checkpoint, err
}

// ParkedStubs lists the events that a route has parked with a Ref. It does not set their Event.
func (r Registry) ParkedStubs(ctx context.Context, route string) (stubs []relay.ParkedStub, _ error) {
	store := pgstore.New(r.Connection, route)
	defer store.Close()
	var after uint64
	for {
		page, err := store.ListParked(ctx, after)
		if err != nil || len(page) == 0 {
			return stubs, err
		}
		for _, parked := range page {
			after = parked.Ordinal
			if parked.Ref != "" {
				summary, _ := state.Describe(parked) // The id is only for messages.
				stubs = append(stubs, relay.ParkedStub{Ordinal: parked.Ordinal, Ref: parked.Ref, ID: summary.ID})
			}
		}
	}
}

// RunningRoutes returns the keys of the routes that some process leads now.
func (r Registry) RunningRoutes(ctx context.Context) (running []string, err error) {
	store := pgstore.New(r.Connection, "")
	defer store.Close()
	entries, err := store.List(ctx)
	for _, entry := range entries {
		if entry.Holder != "" {
			running = append(running, entry.Key)
		}
	}
	return running, err
}
