package tablequeue

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/retention"
)

// maxFruitlessPages ends a pass over keys that say nothing of a row's age. The next pass goes on from there.
const maxFruitlessPages = 50

// pruneSQL looks at the next rows from a key on, and deletes those that are marked and old. A row with no time counts as old.
// It also says whether any row is young, which one that is dated in the future is not.
const pruneSQL = `
	WITH head AS MATERIALIZED (
		SELECT %[2]s AS key, %[5]s AS marked, %[6]s AS old, %[7]s > clock_timestamp() AS future
		FROM %[1]s AS source WHERE $1::%[3]s IS NULL OR %[2]s >= $1::%[3]s ORDER BY source.%[2]s LIMIT %[4]d
	), pruned AS (
		DELETE FROM %[1]s WHERE %[2]s = ANY (ARRAY(SELECT key FROM head WHERE marked AND old)) AND %[5]s AND %[6]s
			AND (SELECT count(*) FROM (%[8]s) holders) = 1 RETURNING 1
	)
	SELECT (SELECT count(*) FROM pruned), (SELECT key::text FROM head ORDER BY head.key OFFSET %[4]d - 1),
		EXISTS (SELECT FROM head WHERE NOT old AND NOT future)`

// Pruner implements relay.Retention. It prunes marked rows.
func (s *Source) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	p := &pruner{age: s.Outbox.Retention}
	return p.age, func(ctx context.Context) (int64, string, error) {
		p.deleted = 0
		p.fruitless = 0
		err := s.withQueue(ctx, func(q *queue) error { return p.prune(ctx, q) })
		return p.deleted, "", err
	}
}

type pruner struct {
	age    time.Duration
	origin string
	// from is the key at which the next pass begins, or nil for the first row.
	from      *string
	lookahead retention.Lookahead

	// deleted and fruitless count the rows and the pages of this pass.
	deleted   int64
	fruitless int
}

func (p *pruner) prune(ctx context.Context, q *queue) error {
	if q.table.Origin != p.origin {
		*p = pruner{age: p.age, origin: q.table.Origin}
	}
	stopped, young, err := p.run(ctx, q, p.from)
	p.from = stopped
	if err != nil || !young {
		return err
	}
	p.from = nil
	return p.lookahead.Pass(ctx, *stopped, retention.Overdue{
		Table: q.table, Key: q.key, Condition: q.marked + " AND " + retention.OldSQL(q.age()), Age: p.age,
		Prune: func(from string) (*string, error) {
			stopped, _, err := p.run(ctx, q, &from)
			return stopped, err
		},
	})
}

// run returns the key at which it stopped, or nil at the end of the table, and whether it stopped for young rows.
func (p *pruner) run(ctx context.Context, q *queue, from *string) (stopped *string, young bool, err error) {
	sql := fmt.Sprintf(pruneSQL, q.table.Name, q.key.SQL, q.key.Type, retention.PageRows,
		q.marked, retention.OldSQL(q.age()), q.age(), retention.HoldersSQL("$3", "$4"))
	for p.fruitless < maxFruitlessPages {
		var deleted int64
		var last *string
		err := q.table.Session.QueryRowWith(ctx, pgquery.ForPruning, sql, from, p.age.Milliseconds(), q.table.Name, q.table.Origin).
			Scan(&deleted, &last, &young)
		if err != nil {
			return from, false, err
		}
		p.deleted += deleted
		from = last
		switch {
		case last == nil:
			return nil, false, nil
		case deleted > 0:
		case young && q.key.Sequence != nil:
			// After a serial key's first young page, nearly all rows are young.
			return last, true, nil
		default:
			p.fruitless++
		}
	}
	return from, false, nil
}
