package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
)

// Unread is the rows that a position has yet to read.
type Unread struct {
	// Where is the condition on their seq and txid.
	Where string
	// Read lists the seqs of rows that meet it but have been read or delivered.
	Read []int64
	// Since is a snapshot whose removals were checked, or came before the position was made.
	// Newest is one that was taken while the table still had Partitions.
	Since, Newest string
	// Old is a snapshot whose rows have all been read, if no later record of a trigger has been accepted. Otherwise it is empty.
	Old string
	// Initial is set while the position reads the rows that were there when it was made. Each Partition's Last then covers the rows that Since sees.
	Initial    bool
	Partitions []Partition
	// Floor is as in Selection, and After the seq up to which the rows of each Partition's Last have been read.
	Floor, After int64
	// Closed is set if no row that was written after Since is wanted. Otherwise Numbers accounts for those, unless it is nil.
	Closed  bool
	Numbers *Numbers
}

func snapshotSQL(snapshot string) string { return Literal(snapshot) + "::pg_snapshot" }

// Unread is the condition on a row that lies after the cut.
func (c Cut) Unread() string {
	floor := int64(NoSeq)
	if c.Floor != nil {
		floor = *c.Floor
	}
	where := Selection{Old: c.Old, New: everything, Floor: floor}.where()
	if c.After != nil && c.New != "" {
		where += fmt.Sprintf(" AND NOT (seq <= %d AND (seq <= %d OR pg_visible_in_snapshot(txid, %s)))", *c.After, floor, snapshotSQL(c.New))
	}
	return where
}

// where is the condition on a selected row.
func (s Selection) where() string {
	if s.Old == "" {
		return fmt.Sprintf("(seq <= %d OR pg_visible_in_snapshot(txid, %s))", s.Floor, snapshotSQL(s.New))
	}
	return fmt.Sprintf("seq > %d AND txid >= pg_snapshot_xmin(%[2]s) AND NOT pg_visible_in_snapshot(txid, %[2]s) AND pg_visible_in_snapshot(txid, %[3]s)",
		s.Floor, snapshotSQL(s.Old), snapshotSQL(s.New))
}

// Search runs a query that may have to look at every row.
func Search(ctx context.Context, db *pgdb.DB, timeout time.Duration, sql string, arguments []any, into ...any) error {
	return db.Transact(ctx, 40*timeout, func(batch *pgx.Batch) {
		batch.Queue("SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true), set_config('row_security', 'off', true)")
		batch.Queue(sql, arguments...).QueryRow(func(row pgx.Row) error { return row.Scan(into...) })
	})
}

// CheckRemovals returns a gap if the triggers have recorded the removal of an unread row.
// A row that is back in the table, as after a move between partitions, is not missing.
func (s Storage) CheckRemovals(ctx context.Context, db *pgdb.DB, timeout time.Duration, unread Unread) error {
	if !s.Recorded {
		return nil
	}
	var count int64
	var first, last *int64
	var operations *string
	var at *time.Time
	err := Search(ctx, db, timeout, fmt.Sprintf(`
		SELECT count(DISTINCT seq), min(seq), max(seq), string_agg(DISTINCT CASE operation WHEN 'INSERT' THEN 'DROP, DETACH or DELETE' ELSE operation END, ' and '), min(removed_at) FROM (
			SELECT seq, txid, operation, removed_at FROM %s, unnest(seqs, txids) removed (seq, txid)
			WHERE removed_by >= pg_snapshot_xmin($2::pg_snapshot) AND NOT pg_visible_in_snapshot(removed_by, $2::pg_snapshot)
				AND pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot())) AND %s
				AND NOT EXISTS (SELECT FROM unnest($3::bigint[]) read WHERE read = seq) OFFSET 0) gone
		WHERE NOT EXISTS (SELECT FROM %s WHERE log.seq = gone.seq AND log.txid = gone.txid OFFSET 0)`, recordsSQL("$1"), unread.Where, s.table.Log()),
		[]any{s.table.Origin, unread.Since, unread.Read}, &count, &first, &last, &operations, &at)
	if err != nil || count == 0 {
		return err
	}
	return relay.RowsRemovedf("%s removed rows of %s before they were read, at %s (rows: %d, with %s from %d to %d)", *operations, s.table.Name, at.UTC().Format(time.RFC3339), count, s.table.Column(Seq).SQL, *first, *last)
}

// hasRecordsOf reports whether the trigger for late inserts has recorded every unread row of the partition.
// CREATE TRIGGER waits for the partition's writers, so a snapshot that sees the trigger sees every earlier row.
func (u Unread) hasRecordsOf(partition Partition) bool {
	read := u.Old
	if u.Initial && (partition.Last == nil || *partition.Last <= u.After) {
		read = u.Since // The partition has no unread row that this snapshot sees.
	}
	snapshot, err := ParseSnapshot(read)
	return err == nil && partition.InsertsSince != 0 && snapshot.Sees(partition.InsertsSince)
}

// doubt is a change that may have removed unread rows, with a seq up to limit.
type doubt struct {
	what  string
	was   Partition
	limit int64
	// unused is set if the statistics show no insert into the partition that it does not account for.
	unused bool
}

// Check returns a gap if unread rows were removed. A truncated table or a
// dropped partition counts as that, unless it can show that they had none.
func (s Storage) Check(ctx context.Context, db *pgdb.DB, timeout time.Duration, unread Unread) error {
	return s.CheckEach(ctx, db, timeout, unread, func(err error) error { return err })
}

// CheckEach passes the result of each of Check's steps to visit, and stops when visit returns an error.
func (s Storage) CheckEach(ctx context.Context, db *pgdb.DB, timeout time.Duration, unread Unread, visit func(error) error) error {
	if err := visit(s.CheckRemovals(ctx, db, timeout, unread)); err != nil || unread.Partitions == nil {
		return err
	}
	c := storageCheck{Storage: s, db: db, timeout: timeout, unread: unread}
	for _, was := range unread.Partitions {
		var err error
		switch at := slices.IndexFunc(s.relations, func(now relation) bool { return now.OID == was.OID }); {
		case was.File == 0: // A partitioned table has no rows of its own.
		case at < 0 && unread.hasRecordsOf(was): // CheckRemovals has looked for each of its unread rows.
		case at < 0:
			err = c.checkGone(ctx, was)
		case s.relations[at].File != was.File:
			err = c.checkReplaced(ctx, was, s.relations[at])
		}
		if err := visit(err); err != nil {
			return err
		}
	}
	if err := c.checkNew(ctx); err != nil {
		return err
	}
	for _, doubt := range c.doubts {
		// VACUUM FULL of the whole table also replaces the files of its empty partitions.
		if c.rewritten && doubt.unused {
			continue
		}
		if err := visit(c.resolve(ctx, doubt)); err != nil {
			return err
		}
	}
	return nil
}

type storageCheck struct {
	Storage
	db      *pgdb.DB
	timeout time.Duration
	unread  Unread

	doubts []doubt
	// rewritten is set once a partition has been found with a new file and its old rows.
	rewritten bool
}

func (c *storageCheck) search(ctx context.Context, sql string, arguments []any, into ...any) error {
	return Search(ctx, c.db, c.timeout, sql, arguments, into...)
}

// rowsOf stands for one partition's seq and txid in a FROM clause. A grant on the outbox does not cover its partitions.
func (c *storageCheck) rowsOf(on relation) string {
	from := "ONLY " + on.Name
	if !on.Readable {
		from = fmt.Sprintf("%s WHERE tableoid = %d AND (SELECT pg_relation_size(%[2]d) > 0)", c.table.Name, on.OID)
	}
	return fmt.Sprintf("(SELECT %s::bigint AS seq, %s AS txid FROM %s) partition_rows", c.table.Column(Seq).SQL, c.table.Column(TxID).SQL, from)
}

// checkNew looks at the partitions that the position does not know. It has read nothing of them, so whatever was removed there was unread.
func (c *storageCheck) checkNew(ctx context.Context) error {
	newest, err := ParseSnapshot(c.unread.Newest)
	if err != nil {
		return err
	}
	for i, was := range c.PartitionsAt(newest) {
		now := c.relations[i]
		if _, known := findPartition(c.unread.Partitions, now.OID); known {
			continue
		}
		if was.File != now.File {
			if err := c.checkReplaced(ctx, was, now); err != nil {
				return err
			}
		}
		if !now.Watched && !now.RowsWatched && now.Deleted > 0 && c.unread.Numbers != nil && c.table.LastSeq != nil {
			c.doubts = append(c.doubts, doubt{what: "rows were deleted from the new partition " + now.Name, was: was, limit: math.MaxInt64})
		}
	}
	return nil
}

// checkGone looks into a partition that was detached, and doubts one that was dropped.
func (c *storageCheck) checkGone(ctx context.Context, was Partition) error {
	var name *string
	err := c.search(ctx, `SELECT (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = $1::bigint::oid AND relfilenode = $2::bigint::oid
		AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT'))`, []any{int64(was.OID), int64(was.File)}, &name)
	if err != nil {
		return err
	}
	if name == nil {
		c.doubts = append(c.doubts, doubt{what: fmt.Sprintf("a partition of %s (OID %d) was dropped or detached", c.table.Name, was.OID), was: was, limit: math.MaxInt64})
		return nil
	}
	var count int64
	err = c.search(ctx, fmt.Sprintf(`
		SELECT count(*) FROM (SELECT * FROM %s WHERE %s AND NOT EXISTS (SELECT FROM unnest($1::bigint[]) read WHERE read = seq) OFFSET 0) gone
		WHERE NOT EXISTS (SELECT FROM %s WHERE log.seq = gone.seq AND log.txid = gone.txid OFFSET 0)`,
		c.rowsOf(relation{Name: *name, Readable: true}), c.unread.Where, c.table.Log()), []any{c.unread.Read}, &count)
	if err != nil || count == 0 {
		return err
	}
	return relay.RowsRemovedf("partition %s was detached from %s before all its rows were read (rows: %d)", *name, c.table.Name, count)
}

// checkReplaced tells TRUNCATE from a rewrite, for a partition that has a new file.
func (c *storageCheck) checkReplaced(ctx context.Context, was Partition, now relation) error {
	if was.Watched && now.Watched {
		var unlisted bool
		err := c.search(ctx, `SELECT EXISTS (SELECT FROM `+recordsSQL("$1")+` WHERE relation = $2::bigint::oid AND seqs IS NULL
			AND NOT pg_visible_in_snapshot(removed_by, $3::pg_snapshot))`, []any{c.table.Origin, int64(now.OID), c.unread.Since}, &unlisted)
		if err != nil || !unlisted {
			return err
		}
	}
	var first *int64
	var survived *bool
	err := c.search(ctx, fmt.Sprintf(`SELECT seq, seq <= $1::bigint OR pg_visible_in_snapshot(txid, $2::pg_snapshot)
		FROM (SELECT) always LEFT JOIN (SELECT * FROM %s ORDER BY seq LIMIT 1) first ON true`, c.rowsOf(now)), []any{c.unread.Floor, c.unread.Newest}, &first, &survived)
	switch {
	case err != nil:
		return err
	case first == nil:
		c.doubts = append(c.doubts, doubt{what: now.Name + " was truncated or rewritten", was: was, limit: math.MaxInt64, unused: now.Inserted == now.Deleted})
	case *survived:
		c.rewritten = true
	default:
		// Any TRUNCATE came before the first row that is there now.
		var rows int64
		err = c.search(ctx, "SELECT count(*) FROM "+c.rowsOf(now), nil, &rows)
		c.doubts = append(c.doubts, doubt{what: now.Name + " was truncated or rewritten", was: was, limit: *first - 1, unused: now.Inserted == now.Deleted+rows})
	}
	return err
}

// resolve returns a gap unless every number that the partition could have held was read, or is still in the table.
func (c *storageCheck) resolve(ctx context.Context, d doubt) error {
	gap := func(format string, arguments ...any) error {
		return relay.RowsRemovedf("%s, and %s", d.what, fmt.Sprintf(format, arguments...))
	}
	seq := c.table.Column(Seq)
	if d.was.Below != nil {
		d.limit = min(d.limit, *d.was.Below-1)
	}
	if c.table.LastSeq != nil {
		d.limit = min(d.limit, *c.table.LastSeq)
	}
	switch {
	case d.was.Last != nil && *d.was.Last > c.unread.After:
		return gap("its rows up to %s %d had not all been read", seq.SQL, *d.was.Last)
	case c.unread.Closed:
		return nil
	case c.unread.Numbers == nil:
		return gap("relay cannot show that it had read all its rows, since %s does not come from a sequence that steps by 1", seq.SQL)
	case d.limit == math.MaxInt64:
		return gap("relay cannot show that it had read all its rows, since the user may not read sequence %s", seq.Sequence.Name)
	}
	spans := c.unread.Numbers.open(d.limit)
	if from := d.was.From; from != nil {
		spans = slices.DeleteFunc(spans, func(span Span) bool { return span.Last < *from })
		if len(spans) > 0 {
			spans[0].First = max(spans[0].First, *from)
		}
	}
	if len(spans) == 0 {
		return nil
	}
	missing, err := c.awaitRows(ctx, spans)
	if err != nil || missing == 0 {
		return err
	}
	return gap("%d of the %s values from %d to %d were neither read nor are in the table: those rows were removed unread, unless they were rolled back",
		missing, seq.SQL, spans[0].First, spans[len(spans)-1].Last)
}

// awaitRows counts the numbers of the spans that have no row, once the transactions that could still write one have ended.
func (c *storageCheck) awaitRows(ctx context.Context, spans []Span) (missing int64, err error) {
	var numbers int64
	for _, span := range spans {
		numbers += span.Last - span.First + 1
	}
	firsts, lasts := SpanArrays(spans)
	seq, deadline := c.table.Column(Seq), time.Now().Add(c.timeout)
	writers, err := c.table.writers(ctx, c.db, c.timeout, seq)
	for pause := time.Millisecond; err == nil; pause = min(2*pause, time.Second) {
		var found int64
		err = c.search(ctx, fmt.Sprintf(`SELECT count(DISTINCT seq) FROM unnest($1::bigint[], $2::bigint[]) span (first, last), LATERAL (
			SELECT seq FROM %s WHERE seq BETWEEN first AND last UNION ALL SELECT seq FROM unnest($3::bigint[]) seq WHERE seq BETWEEN first AND last) found`,
			c.table.Log()), []any{firsts, lasts, c.unread.Read}, &found)
		if err != nil || found == numbers || len(writers) == 0 {
			return numbers - found, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, pause) {
			return 0, cmp.Or(ctx.Err(), errors.New(c.table.Name+" was truncated or lost a partition, and relay is waiting for an open transaction that writes to it, to see whether rows are missing"))
		}
		var now []string
		now, err = c.table.writers(ctx, c.db, c.timeout, seq)
		writers = stillOpen(writers, now)
	}
	return 0, err
}

// SpanArrays gives spans as the two arguments of an unnest.
func SpanArrays(spans []Span) (firsts, lasts []int64) {
	for _, span := range spans {
		firsts, lasts = append(firsts, span.First), append(lasts, span.Last)
	}
	return firsts, lasts
}

// dropRemovalsSQL keeps the records that a stored position has not checked. A saved checkpoint never moves,
// so it needs none after the first that shows its gap. Records from another history of the table go too.
const dropRemovalsSQL = `
	WITH readers AS MATERIALIZED (
		SELECT coalesce(position->>'planned', position->>'old', position->>'new')::pg_snapshot AS since,
			CASE WHEN ` + isSavedSQL + ` THEN (
				SELECT min(removed_at) FROM relay.removals r WHERE origin = $1 AND ` + showsGapSQL + `
			) END AS lost_at
		FROM (` + readersSQL + `) stored WHERE origin = $1
	), dropped AS (
		DELETE FROM relay.removals WHERE id IN (
			SELECT id FROM relay.removals r WHERE CASE
				WHEN origin <> $1 THEN origin NOT IN (SELECT origin FROM (` + readersSQL + `) stored WHERE origin IS NOT NULL)
				ELSE NOT pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot()))
					OR NOT EXISTS (SELECT FROM readers WHERE NOT pg_visible_in_snapshot(removed_by, since) AND (removed_at > lost_at) IS NOT TRUE) END
			LIMIT 10000 FOR UPDATE SKIP LOCKED) RETURNING origin
	), dropped_fallback AS (
		DELETE FROM relay.removals_fallback WHERE id IN (
			SELECT id FROM relay.removals_fallback r WHERE CASE
				WHEN origin <> split_part($1, '/', 3) THEN origin NOT IN (SELECT split_part(origin, '/', 3) FROM (` + readersSQL + `) stored WHERE origin IS NOT NULL)
				ELSE NOT pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot()))
					OR NOT EXISTS (SELECT FROM readers WHERE NOT pg_visible_in_snapshot(removed_by, since) AND (removed_at > lost_at) IS NOT TRUE) END
			LIMIT 10000 FOR UPDATE SKIP LOCKED) RETURNING origin
	)
	SELECT (SELECT count(*) FROM relay.removals WHERE origin = $1) > (SELECT count(*) FROM dropped WHERE origin = $1)
		OR (SELECT count(*) FROM relay.removals_fallback WHERE origin = split_part($1, '/', 3)) > (SELECT count(*) FROM dropped_fallback WHERE origin = split_part($1, '/', 3))`

// DropRemovals deletes the records that no position needs, and reports whether the table has any left.
func (s Storage) DropRemovals(ctx context.Context, db *pgdb.DB, timeout time.Duration) (left bool, err error) {
	if !s.Recorded {
		return false, nil
	}
	err = db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue("SET LOCAL jit = off")
		batch.Queue(dropRemovalsSQL, s.table.Origin).QueryRow(func(row pgx.Row) error { return row.Scan(&left) })
	})
	return left, err
}
