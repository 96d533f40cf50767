package route

import (
	"cmp"
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// noteEarliest stores the earliest position for a route that has not run. It replaces the note of an
// earlier `relay init` for the same table only if the partitions or triggers have changed and no event was removed since.
// A route that starts at latest is owed no event from before its first run, so it gets no note.
func noteEarliest(ctx context.Context, config Config, store relay.Store, noted relay.Position) error {
	checker := config.Source.Features().Removals
	if checker == nil || config.Start != relay.Earliest {
		if noted == "" {
			return nil
		}
		return store.Note(ctx, state.Earliest, "")
	}
	position, err := checker.Earliest(ctx)
	if err != nil {
		return err
	}
	if checker.SameTable(noted, position) {
		if checker.SameTriggers(noted, position) {
			return nil
		}
		if removed, err := checker.RemovedSince(ctx, noted); removed || err != nil {
			return err
		}
	}
	return store.Note(ctx, state.Earliest, string(position))
}

// FirstCheckpoint is FirstPosition, unless events were removed since `relay init`. Then it is
// the position that init noted, at which a reader reports the gap. The argument is the route's note state.Earliest.
func FirstCheckpoint(ctx context.Context, config Config, note string) (relay.Position, error) {
	// This comes before the check, so that the reader finds any removal that the check is too early for.
	position, err := FirstPosition(ctx, config)
	if err != nil {
		return position, err
	}
	noted, err := GapBeforeFirstRun(ctx, config, note)
	return cmp.Or(noted, position), err
}

// GapBeforeFirstRun takes the note state.Earliest of a route that has not run. It returns
// the noted position if the route will halt there because events were removed, and otherwise "".
func GapBeforeFirstRun(ctx context.Context, config Config, note string) (relay.Position, error) {
	checker := config.Source.Features().Removals
	if checker == nil || note == "" || config.Start != relay.Earliest {
		return "", nil
	}
	if removed, err := checker.RemovedSince(ctx, relay.Position(note)); !removed {
		return "", err
	}
	return relay.Position(note), nil
}
