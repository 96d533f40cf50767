package tablequeue

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	pruneRows = 1000
	// mostFruitlessPages ends a pass over keys that say nothing of a row's age. The next pass goes on from there.
	mostFruitlessPages = 50
)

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
	SELECT (SELECT count(*) FROM pruned), (SELECT key::text FROM head ORDER BY head.key OFFSET %[4]d - 1), EXISTS (SELECT FROM head WHERE NOT old AND NOT future)`

// Pruner returns the retention of marked rows, or zero, and a function that prunes whatever is due. It is for one goroutine.
func (s *Source) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	p := &pruner{source: s}
	return s.Retention, func(ctx context.Context) (int64, string, error) {
		p.deleted, p.fruitless = 0, 0
		err := s.withShape(ctx, func(db *pgdb.DB, t *shape) error { return p.prune(ctx, db, t) })
		return p.deleted, "", err
	}
}

type pruner struct {
	source *Source
	origin string
	// from is the key at which the next pass begins, or nil for the first row.
	from      *string
	lookahead outbox.Lookahead

	// deleted and fruitless count the rows and the pages of this pass.
	deleted   int64
	fruitless int
}

func (p *pruner) prune(ctx context.Context, db *pgdb.DB, t *shape) error {
	if t.Origin != p.origin {
		*p = pruner{source: p.source, origin: t.Origin}
	}
	stopped, young, err := p.run(ctx, db, t, p.from)
	if p.from = stopped; err != nil || !young {
		return err
	}
	p.from = nil
	return p.lookahead.Pass(ctx, db, *stopped, outbox.Overdue{
		Table: t.Table, Key: t.key, Condition: t.marked + " AND " + t.old(), Age: p.source.Retention, Timeout: p.source.Timeout,
		Prune: func(from string) (*string, error) {
			stopped, _, err := p.run(ctx, db, t, &from)
			return stopped, err
		},
	})
}

// old is the condition on a row that is past the retention in $2.
func (t *shape) old() string {
	return fmt.Sprintf("(%s < now() - $2::bigint * interval '1 ms') IS NOT FALSE", t.age())
}

// run returns the key at which it stopped, or nil at the end of the table, and whether it stopped for young rows.
func (p *pruner) run(ctx context.Context, db *pgdb.DB, t *shape, from *string) (stopped *string, young bool, err error) {
	s := p.source
	sql := fmt.Sprintf(pruneSQL, t.Name, t.key.SQL, t.key.Type, pruneRows, t.marked, t.old(), t.age(), outbox.HoldersSQL("$3", "$4"))
	for p.fruitless < mostFruitlessPages {
		var deleted int64
		var last *string
		err := db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) {
			batch.Queue(outbox.PruneSettingsSQL)
			batch.Queue(sql, from, s.Retention.Milliseconds(), t.Name, t.Origin).QueryRow(func(row pgx.Row) error { return row.Scan(&deleted, &last, &young) })
		})
		if err != nil {
			return from, false, err
		}
		p.deleted, from = p.deleted+deleted, last
		switch {
		case last == nil:
			return nil, false, nil
		case deleted > 0:
		case young && t.key.Sequence != nil:
			// After a serial key's first young page, nearly all rows are young.
			return last, true, nil
		default:
			p.fruitless++
		}
	}
	return from, false, nil
}
