package outbox

import (
	"context"
	"math"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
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
}

// LookAtInherits returns the state of pg_inherits, or nil if the table is not partitioned. It also reports
// whether a partition of any table in the database has been both created and dropped since the earlier state.
func (s Storage) LookAtInherits(ctx context.Context, db *pgdb.DB, timeout time.Duration, earlier *Inherits) (now *Inherits, shortLived bool, err error) {
	if s.relations[0].File != 0 {
		return nil, false, nil
	}
	now = &Inherits{}
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		err := conn.QueryRow(ctx, `SELECT pg_stat_get_tuples_inserted('pg_inherits'::regclass), pg_stat_get_tuples_deleted('pg_inherits'::regclass)`).
			Scan(&now.Inserted, &now.Deleted)
		if err != nil {
			return err
		}
		since := uint64(math.MaxInt64)
		if earlier != nil {
			if now.Inserted == earlier.Inserted && now.Deleted == earlier.Deleted {
				now = earlier
				return nil
			}
			since = earlier.NextXID
		}
		var added int64
		err = conn.QueryRow(ctx, `SELECT count(*), count(*) FILTER (WHERE age(xmin) BETWEEN 1 AND `+NextXIDSQL+` - $1::bigint), `+NextXIDSQL+` FROM pg_inherits`,
			int64(since)).Scan(&now.Rows, &added, &now.NextXID)
		if err == nil && earlier != nil {
			// Both counts must exceed what the catalog's rows explain. Creating some partitions and dropping others does not do that.
			dropped := earlier.Rows + added - now.Rows
			shortLived = now.Inserted-earlier.Inserted > added && now.Deleted-earlier.Deleted > dropped
		}
		return err
	})
	return now, shortLived, err
}

// CheckShortLived returns a gap unless every number up to the table's LastSeq was read or is in the table.
// The short-lived partition may have been another table's, so it is no gap if relay cannot count the numbers.
func (s Storage) CheckShortLived(ctx context.Context, db *pgdb.DB, timeout time.Duration, unread Unread) error {
	if unread.Numbers == nil || s.table.LastSeq == nil {
		return nil
	}
	c := storageCheck{Storage: s, db: db, timeout: timeout, unread: unread}
	return c.resolve(ctx, doubt{what: "a partition, perhaps of " + s.table.Name + ", was created and dropped while the route was not reading", limit: math.MaxInt64})
}
