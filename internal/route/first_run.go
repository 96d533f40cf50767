package route

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

// Register gives a route that has no state yet its identity, so that a rename before its first run keeps its slot.
// It also notes the earliest position, so that events which are removed before that run are a gap.
func Register(ctx context.Context, config Config) error {
	store := config.Stores(config.Key)
	defer store.Close()
	record, err := store.Load(ctx)
	if err != nil || record.Position != "" || record.Holder != "" {
		return err
	}
	if err := noteEarliest(ctx, config, store, relay.Position(record.Notes[state.Earliest])); err != nil {
		return err
	}
	if record.Notes[relay.IdentityNote] != "" {
		return nil
	}
	return store.Note(ctx, relay.IdentityNote, identity.NewRecord(config.Naming(), config.Beside).Encode())
}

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

// FirstPosition is where a route with no checkpoint would begin now.
func FirstPosition(ctx context.Context, config Config) (relay.Position, error) {
	return config.Source.Start(ctx, config.Key, config.Start)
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

// storeFirstCheckpoint runs before anything else can fail, so that "latest" is resolved once.
func (s *session) storeFirstCheckpoint(ctx context.Context) error {
	position, err := FirstCheckpoint(ctx, *s.config, s.lease.Notes()[state.Earliest])
	if err != nil {
		return err
	}
	if err := s.raiseGeneration(ctx); err != nil {
		return err
	}
	if s.config.Start == relay.Latest {
		s.lease.TrySetNote(state.Began, time.Now().UTC().Format(time.RFC3339Nano))
		if err := s.noteStart(ctx, position); err != nil {
			return err
		}
	}
	// A new scope keeps a broker from dropping events that are sent again on purpose.
	first := relay.Checkpoint{Position: position, Generation: max(1, s.stored.Generation), Scope: rand.Text(), LastParked: s.stored.LastParked}
	if err := s.store(ctx, relay.StoreWrite{Checkpoint: &first}); err != nil {
		return err
	}
	if s.lease.Notes()[state.Earliest] != "" {
		s.lease.TrySetNote(state.Earliest, "")
	}
	return nil
}
