package identity

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// ChangeSuffix follows a route's key in the name of the record that has its last Change. No saved name begins with a dot.
const ChangeSuffix = "@.changed"

// Change is where a route was when it got another destination, filter or format.
type Change struct {
	Position relay.Position
	Settled  []relay.Mark
	At       time.Time
}

// RecordChange replaces the route's last Change.
func (stores Stores) RecordChange(ctx context.Context, key string, change Change) error {
	return stores.With(key+ChangeSuffix, func(store relay.Store) error {
		if err := store.Reset(ctx, relay.Checkpoint{Position: change.Position, Settled: change.Settled}); err != nil {
			return err
		}
		return store.Note(ctx, state.Began, change.At.UTC().Format(time.RFC3339Nano))
	})
}

// LastChange returns the route's last Change. Its Position is empty if the route has not changed.
func (stores Stores) LastChange(ctx context.Context, key string) (Change, error) {
	record, err := stores.load(ctx, key+ChangeSuffix)
	at, _ := time.Parse(time.RFC3339Nano, record.Notes[state.Began]) // Without the note, only the position is known.
	return Change{Position: record.Position, Settled: record.Settled, At: at}, err
}

// ForgetChange removes the route's last Change.
func (stores Stores) ForgetChange(ctx context.Context, key string) error {
	return stores.With(key+ChangeSuffix, func(store relay.Store) error {
		_, err := store.Drop(ctx)
		return err
	})
}
