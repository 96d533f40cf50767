package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// unflushedSQL follows a read of events. It returns the LSN up to which the WAL must be flushed, or NULL if it
// has been. With a synchronous standby the local disk is not enough, so it then returns an LSN that no server reaches.
const unflushedSQL = `
	SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' THEN 'FFFFFFFF/FFFFFFFF' WHEN pg_current_wal_flush_lsn() < inserted THEN inserted END
	FROM pg_current_wal_insert_lsn() inserted`

// A synchronous commit flushes all earlier WAL, but only if its transaction wrote some. A shared
// row lock does that without leaving a dead row, or anything that logical decoding would send.
const (
	flushSQL = "SELECT FROM relay.migrations FOR KEY SHARE"
	// flushToSQL writes nothing if another commit has flushed that far in the meantime.
	flushToSQL = "SELECT FROM relay.migrations WHERE pg_current_wal_flush_lsn() < $1::pg_lsn FOR KEY SHARE"
)

// Flusher keeps a poller from sending an event that a crash could still erase. Any writer can set synchronous_commit=off
// for itself, and its commit is then visible before it is on disk. The zero value is ready for use with one Querier.
type Flusher struct {
	// begun is set once Flush has found out whether the server shows its LSNs.
	begun bool
	// flushed is the last snapshot that FlushSnapshot has dealt with.
	flushed string
}

// Flush returns once the events that the querier has read are on disk, or ErrChanged if the server has crashed since.
// It makes no query if the read found all WAL flushed.
func (f *Flusher) Flush(ctx context.Context, q *Querier, timeout time.Duration) (err error) {
	statement, arguments := Statement{sql: flushSQL, writes: true}, []string(nil)
	switch {
	case !f.begun:
		if q.readsLSNs, err = showsLSNs(ctx, q.DB, timeout); err != nil {
			return err
		}
	case q.readsLSNs && q.unflushed == "":
		return nil
	case q.readsLSNs:
		statement.sql, arguments = flushToSQL, []string{q.unflushed}
	}
	// The querier's guard runs in this transaction too, since a pooler can hide a crash between the read and the flush.
	err = q.Select(ctx, timeout, statement, arguments, func([][]byte) {})
	if err != nil && !errors.Is(err, ErrChanged) {
		return fmt.Errorf("cannot flush the WAL before sending events: %w", err)
	}
	f.begun = f.begun || err == nil
	return err
}

// FlushSnapshot is Flush for events that the snapshot sees. One flush covers all the pages of a snapshot.
func (f *Flusher) FlushSnapshot(ctx context.Context, q *Querier, timeout time.Duration, snapshot string) error {
	if snapshot != "" && snapshot == f.flushed {
		return nil
	}
	if err := f.Flush(ctx, q, timeout); err != nil {
		return err
	}
	f.flushed = snapshot
	return nil
}

// showsLSNs reports whether unflushedSQL can be used. Aurora refuses its functions under
// some settings, and has its own storage in place of the WAL files that they describe.
func showsLSNs(ctx context.Context, db *pgdb.DB, timeout time.Duration) (shows bool, err error) {
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		err := conn.QueryRow(ctx, `SELECT NOT EXISTS (SELECT FROM pg_proc WHERE proname = 'aurora_version')
			AND has_function_privilege('pg_current_wal_insert_lsn()', 'EXECUTE') AND has_function_privilege('pg_current_wal_flush_lsn()', 'EXECUTE')`).Scan(&shows)
		if err != nil || !shows {
			return err
		}
		if _, err = conn.Exec(ctx, unflushedSQL); pgdb.Code(err) != "" && !conn.IsClosed() {
			shows, err = false, nil
		}
		return err
	})
	return shows, err
}
