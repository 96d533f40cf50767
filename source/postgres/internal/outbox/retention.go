package outbox

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

const (
	pruneRows = 1000
	// rescanEvery is how often pruning starts again from the lowest seq, for
	// the rows that committed behind it.
	rescanEvery = time.Hour
)

// Retention deletes an outbox's rows once every route that reads it has passed
// them. It learns that from the fields origin, old and floor of their stored positions.
type Retention struct {
	Connection *pgdb.Config
	Table      Spec
	// Age is zero if rows are kept.
	Age     time.Duration
	Timeout time.Duration
}

// Refusal is an error if rows are to be pruned and the table cannot tell their age.
func (s *Retention) Refusal(table Table) error {
	if s.Age == 0 {
		return nil
	}
	return table.RefuseAll(table.ageFault())
}

// PruneSettingsSQL keeps a query for pruning on the index of the table's key.
const PruneSettingsSQL = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true), set_config('jit', 'off', true)`

// pruneSQL looks at the next rows from seq $3 on, and deletes those that are old and that every holder's
// stored checkpoint has passed. A holder with no checkpoint of this table's has passed nothing.
// A parked stub keeps the row with its seq, unless its version is in $5. A row with no time counts as old.
const pruneSQL = `
	WITH checkpoints AS MATERIALIZED (
		SELECT route, hold,
			CASE WHEN position->>'origin' = $2 THEN pg_snapshot_xmin((position->>'old')::pg_snapshot) END AS done,
			(position->>'floor')::bigint AS floor
		FROM (%[6]s) holders
	), stubs AS MATERIALIZED (
		SELECT route, ` + stubKeySQL + ` AS key, ` + stubVersionSQL + ` AS version
		FROM relay.parked WHERE ref IS NOT NULL AND route IN (SELECT route FROM checkpoints)
	), page AS MATERIALIZED (
		SELECT seq, txid, created_at, (created_at < clock_timestamp() - $4::bigint * interval '1 ms') IS NOT FALSE AS old,
			(created_at > clock_timestamp()) IS TRUE AS future,
			(SELECT min(hold) FROM checkpoints WHERE (done IS NOT NULL AND (txid < done OR seq <= floor)) IS NOT TRUE) AS behind
		FROM %[3]s WHERE seq >= $3::bigint AND EXISTS (SELECT FROM checkpoints) ORDER BY seq LIMIT %[2]d
	), head AS MATERIALIZED (
		SELECT page.*, parker, coalesce(behind, parker) AS holder
		FROM page LEFT JOIN (SELECT key, min(route) AS parker FROM stubs WHERE version <> ALL ($5::text[]) GROUP BY key) parkers ON key = seq::text
	), pruned AS (
		DELETE FROM %[1]s WHERE %[4]s = ANY (ARRAY(SELECT seq FROM head WHERE old AND holder IS NULL))
			RETURNING %[5]s AS txid
	), horizon AS (
		UPDATE relay.horizons h SET written = greatest(h.written, (SELECT max(created_at) FROM head WHERE old AND holder IS NULL AND isfinite(created_at))),
			txid = greatest(h.txid, (SELECT txid FROM pruned WHERE txid < ALL (SELECT done FROM checkpoints) ORDER BY txid DESC LIMIT 1))
		WHERE origin = $2 AND EXISTS (SELECT FROM pruned)
	)
	SELECT (SELECT count(*) FROM pruned), count(*), max(seq), min(seq) FILTER (WHERE NOT old AND NOT future OR old AND holder IS NOT NULL),
		coalesce(min(holder) FILTER (WHERE old), ''), count(*) FILTER (WHERE NOT old AND NOT future), count(*) FILTER (WHERE old AND behind IS NOT NULL),
		min(seq) FILTER (WHERE future), extract(epoch FROM least(min(created_at) FILTER (WHERE future), now() + interval '1 day') - now())::float8,
		ARRAY(SELECT version FROM stubs WHERE version <> ALL ($5::text[]) AND key IN (SELECT seq::text FROM head WHERE old AND behind IS NULL))
	FROM head`

// prunedPage is the result of pruneSQL.
type prunedPage struct {
	deleted, rows int64
	// firstKept leaves out the rows that are dated in the future.
	last, firstKept *int64
	holder          string
	// young counts the rows that are neither old nor dated in the future, and unread the old ones that a route has not passed.
	young, unread int64
	firstFuture   *int64
	// untilFuture is the number of seconds until the earliest date in the future.
	untilFuture float64
	// stubs has the version of each parked stub that keeps an old row.
	stubs []string
}

// isLast reports whether pruning stops at the page. Parked stubs and dates in the future say nothing of the rows after them, so they do not stop it.
func (p prunedPage) isLast() bool {
	return p.rows < pruneRows || p.deleted == 0 && p.young+p.unread > 0
}

// Pruner returns the retention and a function that prunes whatever is due, or
// zero if rows are kept. The function reports how many rows it deleted and a
// route that keeps it from deleting more. It is for one goroutine.
func (s *Retention) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	p := &pruner{source: s}
	return s.Age, p.prune
}

type pruner struct {
	source *Retention
	// from spares each pass the dead index entries of the passes before it, which an old
	// snapshot can keep vacuum from removing, and the rows that are dated in the future.
	from int64
	// firstFuture is the first of those rows, and futureDue the time at which the earliest becomes overdue.
	firstFuture *int64
	futureDue   time.Time
	lookahead   Lookahead
	origin      string
	rescanned   time.Time
}

func (p *pruner) prune(ctx context.Context) (total int64, holder string, err error) {
	db := pgdb.New(p.source.Connection)
	defer db.Close()
	table, err := Inspect(ctx, db, p.source.Table, p.source.Timeout)
	if err == nil {
		err = p.source.Refusal(table)
	}
	if err != nil {
		return 0, "", err
	}
	if table.Origin != p.origin || time.Since(p.rescanned) > rescanEvery {
		*p = pruner{source: p.source, from: NoSeq, origin: table.Origin, rescanned: time.Now()}
	}
	if p.firstFuture != nil && time.Now().After(p.futureDue) {
		p.from, p.firstFuture = min(p.from, *p.firstFuture), nil
	}
	pass := &prunePass{Retention: p.source, db: db, table: table, foreign: []string{}}
	contiguous := true
	stopped, err := pass.run(ctx, p.from, func(page prunedPage) {
		if !contiguous {
			return
		}
		p.rememberFuture(page)
		switch {
		case page.deleted == 0 && page.isLast():
		case page.firstKept != nil:
			p.from, contiguous = *page.firstKept, false
		default:
			p.from = *page.last + 1
		}
	})
	if err == nil && stopped != nil {
		err = p.lookahead.Pass(ctx, db, *stopped, Overdue{
			Table: table, Key: table.Column(Seq), Age: p.source.Age, Timeout: p.source.Timeout,
			Condition: "(" + table.Column(CreatedAt).TimeSQL() + " < now() - $2::bigint * interval '1 ms') IS NOT FALSE",
			Prune: func(from string) (*string, error) {
				seq, _ := strconv.ParseInt(from, 10, 64) // Postgres wrote it.
				return pass.run(ctx, seq, func(prunedPage) {})
			},
		})
	}
	return pass.deleted, pass.holder, err
}

func (p *pruner) rememberFuture(page prunedPage) {
	if page.firstFuture == nil {
		return
	}
	due := time.Now().Add(time.Duration(page.untilFuture * float64(time.Second))).Add(p.source.Age)
	if p.firstFuture == nil {
		p.firstFuture, p.futureDue = page.firstFuture, due
	} else if due.Before(p.futureDue) {
		p.futureDue = due
	}
}

// prunePass is one call of a pruner.
type prunePass struct {
	*Retention
	db    *pgdb.DB
	table Table
	// foreign has the version of each parked stub whose seq now belongs to another row.
	foreign []string

	deleted int64
	holder  string
}

// run prunes page by page. It returns the last seq of the page of young rows at which it
// stopped, or nil if it stopped at the end of the table or at rows that a route has not passed.
func (p *prunePass) run(ctx context.Context, from int64, visit func(prunedPage)) (stopped *string, err error) {
	for {
		page, err := p.page(ctx, from)
		if err != nil {
			return nil, err
		}
		foreign, err := p.table.foreignStubs(ctx, p.db, p.Timeout, page.stubs)
		if err != nil {
			return nil, err
		}
		if len(foreign) > 0 {
			p.foreign = append(p.foreign, foreign...)
			continue
		}
		p.holder = cmp.Or(p.holder, page.holder)
		visit(page)
		switch {
		case !page.isLast():
			from = *page.last + 1
		case page.rows < pruneRows || page.unread > 0:
			return nil, nil //nolint:nilnil // No later row can be deleted.
		default:
			return new(strconv.FormatInt(*page.last, 10)), nil
		}
	}
}

func (p *prunePass) page(ctx context.Context, from int64) (page prunedPage, err error) {
	table := p.table
	sql := fmt.Sprintf(pruneSQL, table.Name, pruneRows, table.Log(), table.Column(Seq).SQL, table.Column(TxID).SQL, HoldersSQL("$1", "$2"))
	err = p.db.Transact(ctx, p.Timeout, func(batch *pgx.Batch) {
		queueHorizonLock(batch, table)
		batch.Queue(PruneSettingsSQL)
		batch.Queue(sql, table.Name, table.Origin, from, p.Age.Milliseconds(), p.foreign).QueryRow(func(row pgx.Row) error {
			return row.Scan(&page.deleted, &page.rows, &page.last, &page.firstKept, &page.holder, &page.young, &page.unread, &page.firstFuture, &page.untilFuture, &page.stubs)
		})
	})
	if err == nil {
		p.deleted += page.deleted
	}
	return page, err
}
