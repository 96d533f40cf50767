package pgquery

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// unflushedSQL follows a read of events. It returns the LSN up to which the WAL must be flushed, or NULL if it
// has been. With a synchronous standby the local disk is not enough, so it then returns an LSN that no server reaches.
const unflushedSQL = `
	SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' THEN 'FFFFFFFF/FFFFFFFF'
		WHEN pg_current_wal_flush_lsn() < inserted THEN inserted END
	FROM pg_current_wal_insert_lsn() inserted`

// A synchronous commit flushes all earlier WAL, but only if its transaction wrote some. A shared
// row lock does that without leaving a dead row, or anything that logical decoding would send.
const (
	flushSQL = "SELECT FROM relay.migrations FOR KEY SHARE"
	// flushToSQL writes nothing if another commit has flushed that far in the meantime.
	flushToSQL = "SELECT FROM relay.migrations WHERE pg_current_wal_flush_lsn() < $1::pg_lsn FOR KEY SHARE"
)

// flushState is what a Querier knows of the WAL that the server has yet to flush.
type flushState struct {
	// probed is set once Flush has found out whether the server shows its LSNs.
	probed, showsLSNs bool
	// unflushed is the result of unflushedSQL in the last read of events.
	unflushed string
	// snapshot is the last one that FlushSnapshot has dealt with.
	snapshot string
}

// Flush returns once the events that were read are on disk, or ErrChanged if the server has crashed since. It keeps a
// poller from sending an event that a crash could still erase: any writer can set synchronous_commit=off for itself,
// and its commit is then visible before it is on disk. Flush makes no query if the read found all WAL flushed.
func (q *Querier) Flush(ctx context.Context) (err error) {
	query := Query{SQL: flushSQL, writes: true}
	switch {
	case !q.flush.probed:
		if q.flush.showsLSNs, err = showsLSNs(ctx, q.Session); err != nil {
			return err
		}
	case q.flush.showsLSNs && q.flush.unflushed == "":
		return nil
	case q.flush.showsLSNs:
		query.SQL = flushToSQL
		query.Arguments = []string{q.flush.unflushed}
	}
	// The guard runs in this transaction too, since a pooler can hide a crash between the read and the flush.
	err = q.Run(ctx, query, nil)
	if err != nil && !errors.Is(err, ErrChanged) {
		return fmt.Errorf("cannot flush the WAL before sending events: %w", err)
	}
	q.flush.probed = q.flush.probed || err == nil
	return err
}

// FlushSnapshot is Flush for events that the snapshot sees. One flush covers all the pages of a snapshot.
func (q *Querier) FlushSnapshot(ctx context.Context, snapshot string) error {
	if snapshot != "" && snapshot == q.flush.snapshot {
		return nil
	}
	if err := q.Flush(ctx); err != nil {
		return err
	}
	q.flush.snapshot = snapshot
	return nil
}

// showsLSNs reports whether unflushedSQL can be used. Aurora refuses its functions under
// some settings, and has its own storage in place of the WAL files that they describe.
func showsLSNs(ctx context.Context, session Session) (shows bool, err error) {
	err = session.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		err := conn.QueryRow(ctx, `SELECT NOT EXISTS (SELECT FROM pg_proc WHERE proname = 'aurora_version')
			AND has_function_privilege('pg_current_wal_insert_lsn()', 'EXECUTE')
			AND has_function_privilege('pg_current_wal_flush_lsn()', 'EXECUTE')`).Scan(&shows)
		if err != nil || !shows {
			return err
		}
		if _, err = conn.Exec(ctx, unflushedSQL); pgdb.Code(err) != "" && !conn.IsClosed() {
			shows = false
			return nil
		}
		return err
	})
	return shows, err
}
