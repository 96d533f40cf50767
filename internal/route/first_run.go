package route

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/custody"
	"github.com/relay/relay/internal/state"
)

// noteEarliest stores the earliest position for a route that has not run, unless an earlier `relay init` has for the same table.
// A route that starts at latest is owed no event from before its first run, so it gets no note.
func noteEarliest(ctx context.Context, config Config, store state.Store, noted relay.Position) error {
	checker, checks := config.Source.(custody.RemovalChecker)
	if !checks || config.Start != relay.Earliest {
		if noted == "" {
			return nil
		}
		return store.Note(ctx, state.Earliest, "")
	}
	position, err := config.Source.Locate(ctx, relay.Earliest)
	if err != nil || checker.SameTable(noted, position) {
		return err
	}
	return store.Note(ctx, state.Earliest, string(position))
}

// firstCheckpoint is FirstPosition, unless events were removed since `relay init`.
// Then it is the position that init noted, at which the reader reports the gap.
func (s *session) firstCheckpoint(ctx context.Context) (relay.Position, error) {
	// This comes before the check, so that the reader finds any removal that the check is too early for.
	position, err := FirstPosition(ctx, s.config)
	noted := relay.Position(s.keeper.note(state.Earliest))
	checker, checks := s.config.Source.(custody.RemovalChecker)
	if err != nil || !checks || noted == "" || s.config.Start != relay.Earliest {
		return position, err
	}
	removed, err := checker.RemovedSince(ctx, noted)
	if removed {
		return noted, err
	}
	return position, err
}
