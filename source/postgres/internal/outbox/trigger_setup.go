package outbox

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
)

// SetUpTriggers is AddTriggers for `relay init`, and tries again while a table is locked. It returns the storage as it is afterwards.
func (t Table) SetUpTriggers(ctx context.Context, db *pgdb.DB, timeout time.Duration) (Storage, error) {
	const attempts, pause = 20, 200 * time.Millisecond
	for attempt, again := 1, true; ; attempt++ {
		storage, err := t.Storage(ctx, db, timeout)
		if err != nil || !again {
			return storage, err
		}
		added, locked, err := storage.AddTriggers(ctx, db, timeout, true)
		for _, name := range added {
			relay.RecordCreated(ctx, "trigger", name)
		}
		if err != nil {
			return storage, err
		}
		again = locked && attempt < attempts && backoff.Sleep(ctx, pause)
	}
}

// PrepareForCursor is for the `relay init` of a route that has no cursor. It adds the triggers to an outbox
// that an earlier `relay init` created without them, so that they are there if the route is switched to a cursor.
func (s Spec) PrepareForCursor(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	if s.Foreign() {
		return nil
	}
	table, err := Describe(ctx, db, s, timeout)
	if err == nil && table.Pageable {
		_, err = table.SetUpTriggers(ctx, db, timeout)
	}
	return err
}
