package outbox

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

const (
	lookaheadRows = 10_000
	// longLookahead is how many queries the first pass makes, and one pass in each rescanEvery. Other passes make one.
	longLookahead = 100
)

// Lookahead finds overdue rows behind the young ones at which pruning stops, as when dates are out of order.
// Each pass reads a bounded number of rows, and the next pass continues after them.
type Lookahead struct {
	next     *string
	lastLong time.Time
}

// Overdue describes the rows that a Lookahead searches for.
type Overdue struct {
	Table Table
	Key   Column
	// Condition has the retention, in milliseconds, as $2.
	Condition    string
	Age, Timeout time.Duration
	// Prune deletes rows from a key on. It returns the key at which it stopped, or nil if no later row can be deleted.
	Prune func(from string) (stopped *string, err error)
}

// Pass takes the key at which pruning stopped, where the search begins again once it has reached the end of the table.
func (l *Lookahead) Pass(ctx context.Context, db *pgdb.DB, stopped string, rows Overdue) error {
	sql := fmt.Sprintf(`
		WITH chunk AS MATERIALIZED (SELECT %[2]s AS key, %[4]s AS overdue FROM %[1]s AS source WHERE %[2]s >= $1::%[3]s ORDER BY source.%[2]s LIMIT %[5]d)
		SELECT (SELECT key::text FROM chunk WHERE overdue ORDER BY chunk.key LIMIT 1), (SELECT key::text FROM chunk ORDER BY chunk.key OFFSET %[5]d - 1)`,
		rows.Table.Name, rows.Key.SQL, rows.Key.Type, rows.Condition, lookaheadRows)
	queries := 1
	if time.Since(l.lastLong) > rescanEvery {
		queries, l.lastLong = longLookahead, time.Now()
	}
	if l.next == nil {
		l.next = &stopped
	}
	for ; queries > 0 && l.next != nil; queries-- {
		var found, last *string
		err := db.Transact(ctx, rows.Timeout, func(batch *pgx.Batch) {
			batch.Queue(PruneSettingsSQL)
			batch.Queue(sql, *l.next, rows.Age.Milliseconds()).QueryRow(func(row pgx.Row) error { return row.Scan(&found, &last) })
		})
		if err == nil && found != nil {
			last, err = rows.Prune(*found)
		}
		if err != nil {
			return err
		}
		l.next = last
	}
	return nil
}
