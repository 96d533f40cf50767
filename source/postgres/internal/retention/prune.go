package retention

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/statesql"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

const (
	// PageRows is how many rows one pruning transaction looks at.
	PageRows = 1000
	// rescanEvery is how often pruning starts again from the lowest seq, for the rows that committed behind it.
	rescanEvery = time.Hour
)

// pruneSQL looks at the next rows from seq $3 on, and deletes those that are old and that every holder's
// stored checkpoint has passed. A holder with no checkpoint of this table's has passed nothing.
// A parked stub keeps the row with its seq, unless its version is in $5. A row with no time counts as old.
const pruneSQL = `
	WITH checkpoints AS MATERIALIZED (
		SELECT route, hold,
			CASE WHEN checkpoint_origin = $2 THEN pg_snapshot_xmin(checkpoint_snapshot::pg_snapshot) END AS done,
			checkpoint_floor::bigint AS floor
		FROM (%[6]s) holders
	), stubs AS MATERIALIZED (
		SELECT route, key, version FROM ` + statesql.Stubs + ` WHERE route IN (SELECT route FROM checkpoints)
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
		UPDATE relay.horizons h SET written = greatest(h.written, (SELECT max(created_at) FROM head
				WHERE old AND holder IS NULL AND isfinite(created_at))),
			txid = greatest(h.txid, (SELECT txid FROM pruned WHERE txid < ALL (SELECT done FROM checkpoints) ORDER BY txid DESC LIMIT 1))
		WHERE origin = $2 AND EXISTS (SELECT FROM pruned)
	)
	SELECT (SELECT count(*) FROM pruned), count(*), max(seq),
		min(seq) FILTER (WHERE NOT old AND NOT future OR old AND holder IS NOT NULL),
		coalesce(min(holder) FILTER (WHERE old), ''), count(*) FILTER (WHERE NOT old AND NOT future),
		count(*) FILTER (WHERE old AND behind IS NOT NULL),
		min(seq) FILTER (WHERE future),
		extract(epoch FROM least(min(created_at) FILTER (WHERE future), now() + interval '1 day') - now())::float8,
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

// isLast reports whether pruning stops at the page.
// Parked stubs and dates in the future say nothing of the rows after them, so they do not stop it.
func (p prunedPage) isLast() bool {
	return p.rows < PageRows || p.deleted == 0 && p.young+p.unread > 0
}

// Pruner prunes a Pageable table by the routes' stored checkpoints. It is for one goroutine.
type Pruner struct {
	// Age is how old a row must be.
	Age time.Duration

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

// Prune deletes whatever is due. It returns how many rows it deleted, and a route that keeps it from deleting more.
func (p *Pruner) Prune(ctx context.Context, table catalog.Table) (deleted int64, holder string, err error) {
	if table.Origin != p.origin || time.Since(p.rescanned) > rescanEvery {
		*p = Pruner{Age: p.Age, from: rowset.NoSeq, origin: table.Origin, rescanned: time.Now()}
	}
	if p.firstFuture != nil && time.Now().After(p.futureDue) {
		p.from = min(p.from, *p.firstFuture)
		p.firstFuture = nil
	}
	pass := &prunePass{table: table, age: p.Age, foreign: []string{}}
	contiguous := true
	stopped, err := pass.run(ctx, p.from, func(page prunedPage) {
		if !contiguous {
			return
		}
		p.rememberFuture(page)
		switch {
		case page.deleted == 0 && page.isLast():
		case page.firstKept != nil:
			p.from = *page.firstKept
			contiguous = false
		default:
			p.from = *page.last + 1
		}
	})
	if err == nil && stopped != nil {
		err = p.lookahead.Pass(ctx, *stopped, Overdue{
			Table: table, Key: table.Seq(), Age: p.Age, Condition: OldSQL(table.Column(outboxrow.CreatedAt).TimeSQL()),
			Prune: func(from string) (*string, error) {
				seq, _ := strconv.ParseInt(from, 10, 64) // Postgres wrote it.
				return pass.run(ctx, seq, func(prunedPage) {})
			},
		})
	}
	return pass.deleted, pass.holder, err
}

// OldSQL is the condition that a time is NULL, or older than the number of milliseconds in $2.
func OldSQL(written string) string {
	return "(" + written + " < now() - $2::bigint * interval '1 ms') IS NOT FALSE"
}

func (p *Pruner) rememberFuture(page prunedPage) {
	if page.firstFuture == nil {
		return
	}
	due := time.Now().Add(time.Duration(page.untilFuture * float64(time.Second))).Add(p.Age)
	if p.firstFuture == nil {
		p.firstFuture = page.firstFuture
		p.futureDue = due
	} else if due.Before(p.futureDue) {
		p.futureDue = due
	}
}

// prunePass is one call of Prune.
type prunePass struct {
	table catalog.Table
	age   time.Duration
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
		foreign, err := p.foreignStubs(ctx, page.stubs)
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
		case page.rows < PageRows || page.unread > 0:
			return nil, nil //nolint:nilnil // No later row can be deleted.
		default:
			return new(strconv.FormatInt(*page.last, 10)), nil
		}
	}
}

func (p *prunePass) page(ctx context.Context, from int64) (page prunedPage, err error) {
	table := p.table
	sql := fmt.Sprintf(pruneSQL, table.Name, PageRows, table.NormalizedSQL(), table.Seq().SQL, table.TxID().SQL, HoldersSQL("$1", "$2"))
	err = table.Session.Transact(ctx, func(batch *pgx.Batch) {
		queueHorizonLock(batch, table)
		batch.Queue(pgquery.ForPruning)
		batch.Queue(sql, table.Name, table.Origin, from, p.age.Milliseconds(), p.foreign).QueryRow(pgquery.Into(&page.deleted, &page.rows,
			&page.last, &page.firstKept, &page.holder, &page.young, &page.unread, &page.firstFuture, &page.untilFuture, &page.stubs))
	})
	if err == nil {
		p.deleted += page.deleted
	}
	return page, err
}

// foreignStubs returns the versions of those parked stubs whose seq now belongs to another row.
func (p *prunePass) foreignStubs(ctx context.Context, versions []string) (foreign []string, err error) {
	if len(versions) == 0 {
		return nil, nil
	}
	stubs, versions, err := statesql.LoadStubs(ctx, p.table.Session, versions)
	if err != nil {
		return nil, err
	}
	rows, err := stubref.FindRows(ctx, p.table, p.table.Seq(), stubs)
	for i, row := range rows {
		if row.Found && stubref.IsSurelyAnother(p.table, stubs[i], row) {
			foreign = append(foreign, versions[i])
		}
	}
	return foreign, err
}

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
	Table catalog.Table
	Key   catalog.Column
	// Condition has the retention, in milliseconds, as $2.
	Condition string
	Age       time.Duration
	// Prune deletes rows from a key on. It returns the key at which it stopped, or nil if no later row can be deleted.
	Prune func(from string) (stopped *string, err error)
}

// Pass takes the key at which pruning stopped, where the search begins again once it has reached the end of the table.
func (l *Lookahead) Pass(ctx context.Context, stopped string, rows Overdue) error {
	sql := fmt.Sprintf(`
		WITH chunk AS MATERIALIZED (
			SELECT %[2]s AS key, %[4]s AS overdue FROM %[1]s AS source WHERE %[2]s >= $1::%[3]s ORDER BY source.%[2]s LIMIT %[5]d)
		SELECT (SELECT key::text FROM chunk WHERE overdue ORDER BY chunk.key LIMIT 1),
			(SELECT key::text FROM chunk ORDER BY chunk.key OFFSET %[5]d - 1)`,
		rows.Table.Name, rows.Key.SQL, rows.Key.Type, rows.Condition, lookaheadRows)
	queries := 1
	if time.Since(l.lastLong) > rescanEvery {
		queries = longLookahead
		l.lastLong = time.Now()
	}
	if l.next == nil {
		l.next = &stopped
	}
	for ; queries > 0 && l.next != nil; queries-- {
		var found, last *string
		err := rows.Table.Session.QueryRowWith(ctx, pgquery.ForPruning, sql, *l.next, rows.Age.Milliseconds()).Scan(&found, &last)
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
