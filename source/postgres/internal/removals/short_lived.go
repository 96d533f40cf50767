package removals

import (
	"cmp"
	"context"
	"math"

	"github.com/relay/relay/source/postgres/internal/mvcc"
)

// Inherits describes the catalog pg_inherits, which has a row for each partition in the database.
// A partition that is created and dropped leaves no trace but in that catalog's statistics.
type Inherits struct {
	// Inserted and Deleted are from the statistics, which a session reports up to ten seconds late.
	Inserted int64 `json:"inserted"`
	Deleted  int64 `json:"deleted"`
	// Rows is how many rows the catalog had when NextXID was the next transaction id.
	Rows    int64  `json:"rows"`
	NextXID uint64 `json:"next_xid"`
	// OldestXID is the oldest transaction that was open then, and Recent is how many of the rows were no older than it.
	OldestXID uint64 `json:"oldest_xid,omitempty"`
	Recent    int64  `json:"recent,omitempty"`
	// Unreported has the changes that Rows includes and the statistics do not count yet.
	Unreported Unreported `json:"unreported,omitzero"`
}

// Unreported keeps statistics that arrive late from being taken for a partition that relay never saw.
type Unreported struct {
	Inserted int64 `json:"inserted"`
	Deleted  int64 `json:"deleted"`
	// Until is the server's Unix time after which a reader stops expecting them. Statistics can be lost,
	// and a count that stayed for good would hide a later partition.
	Until int64 `json:"until"`
}

// unreportedSeconds is how long a reader expects the statistics to count a change that it has seen.
const unreportedSeconds = 60

// compare takes how many of the catalog's rows are newer than the earlier state. It sets Unreported,
// and reports whether the statistics count both more inserts and more deletes than the rows explain.
func (i *Inherits) compare(earlier Inherits, added, unixTime int64) (shortLived bool) {
	if i.Inserted < earlier.Inserted || i.Deleted < earlier.Deleted {
		return false // The statistics were reset.
	}
	dropped := earlier.Rows + added - i.Rows
	extraInserts := i.Inserted - earlier.Inserted - added - earlier.Unreported.Inserted
	extraDeletes := i.Deleted - earlier.Deleted - dropped - earlier.Unreported.Deleted
	until := earlier.Unreported.Until
	if added > 0 || dropped > 0 {
		until = unixTime + unreportedSeconds
	}
	if (extraInserts < 0 || extraDeletes < 0) && unixTime <= until {
		i.Unreported = Unreported{Inserted: max(0, -extraInserts), Deleted: max(0, -extraDeletes), Until: until}
	}
	return extraInserts > 0 && extraDeletes > 0
}

// countInheritsSQL counts the catalog's rows: all of them, those from transaction $1 on, those from
// transaction $2 on, and those from the oldest open transaction on.
const countInheritsSQL = `
	WITH ids AS MATERIALIZED (SELECT ` + mvcc.NextXIDSQL + ` AS next, pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS oldest)
	SELECT counts.*, next, oldest FROM ids, LATERAL (
		SELECT count(*), count(*) FILTER (WHERE age(xmin) BETWEEN 1 AND next - $1::bigint),
			count(*) FILTER (WHERE age(xmin) BETWEEN 1 AND next - $2::bigint),
			count(*) FILTER (WHERE age(xmin) BETWEEN 1 AND next - oldest)
		FROM pg_inherits) counts`

// LookAtInherits returns the state of pg_inherits, or nil if the table is not partitioned. It also reports
// whether a partition of any table in the database has been both created and dropped since the earlier state.
func (s Storage) LookAtInherits(ctx context.Context, earlier *Inherits) (now *Inherits, shortLived bool, err error) {
	if s.relations[0].File != 0 {
		return nil, false, nil
	}
	now = &Inherits{}
	var unixTime int64
	err = s.table.Session.QueryRow(ctx, `
		SELECT pg_stat_get_tuples_inserted('pg_inherits'::regclass), pg_stat_get_tuples_deleted('pg_inherits'::regclass),
			extract(epoch FROM now())::bigint`).Scan(&now.Inserted, &now.Deleted, &unixTime)
	if err != nil {
		return nil, false, err
	}
	next, oldest := uint64(math.MaxInt64), uint64(math.MaxInt64)
	if earlier != nil {
		if now.Inserted == earlier.Inserted && now.Deleted == earlier.Deleted && earlier.Unreported == (Unreported{}) {
			return earlier, false, nil
		}
		next = earlier.NextXID
		oldest = cmp.Or(earlier.OldestXID, earlier.NextXID)
	}
	var sinceNext, sinceOldest int64
	err = s.table.Session.QueryRow(ctx, countInheritsSQL, int64(next), int64(oldest)).
		Scan(&now.Rows, &sinceNext, &sinceOldest, &now.Recent, &now.NextXID, &now.OldestXID)
	if err != nil || earlier == nil {
		return now, false, err
	}
	// A transaction that was open at the earlier state adds rows with an id below its NextXID.
	added := max(sinceNext, sinceOldest-earlier.Recent, now.Rows-earlier.Rows)
	return now, now.compare(*earlier, added, unixTime), nil
}

// CheckShortLived returns a gap unless every number up to the table's LastSeq was read or is in the table.
// The short-lived partition may have been another table's, so it is no gap if relay cannot count the numbers.
func (s Storage) CheckShortLived(ctx context.Context, unread Unread) error {
	if unread.Numbers == nil || s.table.LastSeq == nil {
		return nil
	}
	c := storageCheck{storage: s, table: s.table, unread: unread}
	what := "a partition, perhaps of " + s.table.Name + ", was created and dropped while the route was not reading"
	return c.resolve(ctx, suspect{what: what, limit: math.MaxInt64})
}
