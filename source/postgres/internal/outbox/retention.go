package outbox

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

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
	Connection *pgx.ConnConfig
	Table      Spec
	// Age is zero if rows are kept.
	Age     time.Duration
	Timeout time.Duration
}

// queueHorizonLock makes pruning and the registering of holds take turns.
func queueHorizonLock(batch *pgx.Batch, table Table) {
	batch.Queue(`INSERT INTO relay.horizons AS h (origin) VALUES ($1) ON CONFLICT (origin) DO UPDATE SET txid = h.txid WHERE false`, table.Origin)
}

// QueueHolds registers routes as readers of the table. Once it commits, no
// pruning is under way that could have missed them.
func QueueHolds(batch *pgx.Batch, table Table, routes []string) {
	queueHorizonLock(batch, table)
	batch.Queue(`
		INSERT INTO relay.holds AS h (route, outbox) SELECT unnest($1::text[]), $2
		ON CONFLICT (route) DO UPDATE SET outbox = excluded.outbox WHERE h.outbox <> excluded.outbox`, routes, table.Name)
}

// Hold keeps pruning from the rows that the routes have not checkpointed.
func (s *Retention) Hold(ctx context.Context, routes []string) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	table, err := Describe(ctx, db, s.Table, s.Timeout)
	if err != nil {
		return err
	}
	return db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) { QueueHolds(batch, table, routes) })
}

// Refusal is an error if rows are to be pruned and the table cannot tell their age.
func (s *Retention) Refusal(table Table) error {
	if s.Age == 0 || table.Column(CreatedAt).TimeSQL() != "" {
		return nil
	}
	return table.Refuse(fmt.Sprintf("has no time by which retention could tell a row's age; name one in columns.created_at, "+
		"or run ALTER TABLE %s ADD created_at timestamptz NOT NULL DEFAULT now()", table.Name))
}

// Release drops a route's hold, and reports whether it had one.
func (s *Retention) Release(ctx context.Context, route string) (found bool, err error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	// Transact also writes to a server that is set to be read-only, if the caller asks for that.
	err = db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) {
		batch.Queue(`DELETE FROM relay.holds WHERE route = $1`, route).Exec(func(tag pgconn.CommandTag) error {
			found = tag.RowsAffected() > 0
			return nil
		})
	})
	return found, err
}

// pruneSQL looks at the next rows from seq $3 on, and deletes those that are old
// and that every holder's stored checkpoint has passed. A holder with no
// checkpoint of this table's has passed nothing, and a parked stub keeps its row,
// even if it points into the WAL too. A row with no time counts as old.
const pruneSQL = `
	WITH checkpoints AS MATERIALIZED (
		SELECT route,
			CASE WHEN position->>'origin' = $2 THEN pg_snapshot_xmin((position->>'old')::pg_snapshot) END AS done,
			(position->>'floor')::bigint AS floor
		FROM relay.holds LEFT JOIN relay.routes USING (route) WHERE outbox = $1
	), in_wal AS MATERIALIZED (
		SELECT route, substr(ref, 5)::jsonb->>'seq' AS ref FROM relay.parked JOIN checkpoints USING (route) WHERE ref IS NOT NULL AND starts_with(ref, 'wal:')
	), page AS MATERIALIZED (
		SELECT seq, txid, created_at, (created_at < clock_timestamp() - $4::bigint * interval '1 ms') IS NOT FALSE AS old,
			(SELECT min(route) FROM checkpoints WHERE (done IS NOT NULL AND (txid < done OR seq <= floor)) IS NOT TRUE) AS behind,
			coalesce((SELECT min(route) FROM relay.parked JOIN checkpoints USING (route) WHERE ref = seq::text),
				(SELECT min(route) FROM in_wal WHERE ref = seq::text)) AS parker
		FROM %[3]s WHERE seq >= $3::bigint AND EXISTS (SELECT FROM checkpoints) ORDER BY seq LIMIT %[2]d
	), head AS (
		SELECT *, coalesce(behind, parker) AS holder FROM page
	), pruned AS (
		DELETE FROM %[1]s WHERE %[4]s = ANY (ARRAY(SELECT seq FROM head WHERE old AND holder IS NULL))
			RETURNING %[5]s AS txid
	), horizon AS (
		UPDATE relay.horizons h SET written = greatest(h.written, (SELECT max(created_at) FROM head WHERE old AND holder IS NULL AND isfinite(created_at))),
			txid = greatest(h.txid, (SELECT txid FROM pruned WHERE txid < ALL (SELECT done FROM checkpoints) ORDER BY txid DESC LIMIT 1))
		WHERE origin = $2 AND EXISTS (SELECT FROM pruned)
	)
	SELECT (SELECT count(*) FROM pruned), max(seq), min(seq) FILTER (WHERE NOT old OR holder IS NOT NULL),
		coalesce(min(holder) FILTER (WHERE old), ''), count(*) FILTER (WHERE old AND behind IS NULL AND parker IS NOT NULL)
	FROM head`

// Pruner returns the retention and a function that prunes whatever is due, or
// zero if rows are kept. The function reports how many rows it deleted and a
// route that keeps it from deleting more. It is for one goroutine.
func (s *Retention) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	p := &pruner{source: s}
	return s.Age, p.prune
}

type pruner struct {
	source *Retention
	// from spares each pass the dead index entries of the passes before it,
	// which an old snapshot can keep vacuum from removing.
	from      int64
	origin    string
	rescanned time.Time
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
		p.from, p.origin, p.rescanned = NoSeq, table.Origin, time.Now()
	}
	sql := fmt.Sprintf(pruneSQL, table.Name, pruneRows, table.Log(), table.Column(Seq).SQL, table.Column(TxID).SQL)
	for from, contiguous := p.from, true; ; {
		var deleted, stubs int64
		var last, firstKept *int64
		var heldBy string
		err := db.Transact(ctx, p.source.Timeout, func(batch *pgx.Batch) {
			queueHorizonLock(batch, table)
			batch.Queue(`SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)`)
			batch.Queue(sql, table.Name, table.Origin, from, p.source.Age.Milliseconds()).
				QueryRow(func(row pgx.Row) error { return row.Scan(&deleted, &last, &firstKept, &heldBy, &stubs) })
		})
		// Unlike rows that are young or not yet passed, stubs say nothing of the rows after them.
		if holder = cmp.Or(holder, heldBy); err != nil || deleted == 0 && stubs < pruneRows {
			return total, holder, err
		}
		total, from = total+deleted, *last+1
		if contiguous {
			if p.from, contiguous = from, firstKept == nil; !contiguous {
				p.from = *firstKept
			}
		}
	}
}
