package checkup

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

// A lock is reported only if it is still there after lockRechecks pauses, since vacuum and quick migrations take short ones.
const (
	lockRechecks = 4
	lockPause    = 250 * time.Millisecond
)

// lockSQL takes no lock on the table or its partitions. It reads no query text, which may hold secrets.
// A request that waits for the lock blocks later readers too. Postgres does not record when a lock was granted.
const lockSQL = `
	WITH RECURSIVE tables (oid) AS (
		SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tables ON inhparent = tables.oid)
	SELECT CASE
		WHEN l.pid IS NULL THEN format('table %s is locked by a prepared transaction; '
			'find it in pg_prepared_xacts, and have its transaction manager end it', relation::regclass)
		WHEN granted THEN format('table %1$s is locked by pid %2$s, %3$s; '
			'have its client commit or roll back, or roll its work back with SELECT pg_terminate_backend(%2$s)', relation::regclass, l.pid, age)
		ELSE format('table %1$s cannot be read while pid %2$s, %3$s, waits for pids %4$s to let it lock the table; '
			'end the transactions of those pids, or cancel the waiting statement with SELECT pg_cancel_backend(%2$s)',
			relation::regclass, l.pid, age, array_to_string(pg_blocking_pids(l.pid), ', ')) END
	FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid,
		coalesce('whose transaction has been open for ' || greatest(extract(epoch FROM now() - xact_start)::bigint, 0) || 's',
			'whose transaction''s age this user can see only with pg_read_all_stats') age
	WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock' AND relation IN (SELECT oid FROM tables)
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
	ORDER BY granted DESC, xact_start, relation LIMIT 1`

// Locked reports a lock that would block every read of a table, whose name is quoted for SQL. The table's other checks would wait for it.
func (c *Checkup) Locked(ctx context.Context, table string) bool {
	for rechecks := 0; ; rechecks++ {
		locks, err := c.Session.Texts(ctx, lockSQL, table)
		if err != nil || len(locks) == 0 {
			return false // The table's other checks report a schema that the user may not read, or a lost connection.
		}
		if rechecks == lockRechecks || !backoff.Sleep(ctx, lockPause) {
			c.Report.Fail(relay.CheckTableLock, "%s", locks[0])
			return true
		}
	}
}
