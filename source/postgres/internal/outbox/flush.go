package outbox

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// commitSettingEvery is how often a Flusher reads the settings again while events flow.
const commitSettingEvery = time.Second

// asyncCommitsSQL tells whether synchronous_commit is off for the server, or for any role in this database.
// What a session sets for itself is not visible to others.
const asyncCommitsSQL = `
	SELECT current_setting('synchronous_commit') = 'off' OR EXISTS (
		SELECT FROM pg_db_role_setting, unnest(setconfig) setting
		WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
			AND setting ~* '^synchronous_commit=(off|false|no|0)$')`

// Flusher keeps a poller from sending an event that a crash could still erase. With synchronous_commit=off,
// a commit is visible before it is on disk. The zero value is ready for use.
type Flusher struct {
	// async stays set, since a session keeps the setting with which it connected.
	async   bool
	checked time.Time
}

// Flush returns once all that the querier has read is on disk, or ErrChanged if the server has crashed since.
// Unless commits are asynchronous, it makes at most one query a second.
func (f *Flusher) Flush(ctx context.Context, q *Querier, timeout time.Duration) error {
	if !f.async && time.Since(f.checked) >= commitSettingEvery {
		if err := q.Query(ctx, timeout, asyncCommitsSQL, nil, func(values [][]byte) { f.async = values[0][0] == 1 }); err != nil {
			return err
		}
		f.checked = time.Now()
	}
	if !f.async {
		return nil
	}
	// A synchronous commit flushes all earlier WAL, but only if its transaction wrote some. A shared
	// row lock does that without leaving a dead row, or anything that logical decoding would send.
	if err := q.DB.Transact(ctx, timeout, func(batch *pgx.Batch) { batch.Queue("SELECT FROM relay.migrations FOR KEY SHARE") }); err != nil {
		return fmt.Errorf("cannot flush the WAL, which synchronous_commit=off makes necessary: %w", err)
	}
	// A pooler can hide a crash between the read and the flush.
	return q.Query(ctx, timeout, "SELECT", nil, func([][]byte) {})
}
