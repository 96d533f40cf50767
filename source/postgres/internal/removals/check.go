package removals

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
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
	// Initial is set while the position reads the rows that were there when it was made.
	// Each Partition's Last then covers the rows that Since sees.
	Initial    bool
	Partitions []Partition
	// Floor is as in rowset.Selection, and After the seq up to which the rows of each Partition's Last have been read.
	Floor, After int64
	// Closed is set if no row that was written after Since is wanted. Otherwise Numbers accounts for those, unless it is nil.
	Closed  bool
	Numbers *serial.Numbers
}

// CheckRecords returns a gap if the triggers have recorded the removal of an unread row.
// A row that is back in the table, as after a move between partitions, is not missing.
func (s Storage) CheckRecords(ctx context.Context, unread Unread) error {
	if !s.Recorded {
		return nil
	}
	var count int64
	var first, last *int64
	var operations *string
	var at *time.Time
	sql := fmt.Sprintf(`
		SELECT count(DISTINCT seq), min(seq), max(seq),
			string_agg(DISTINCT CASE operation WHEN 'INSERT' THEN 'DROP, DETACH or DELETE' ELSE operation END, ' and '), min(removed_at) FROM (
			SELECT seq, txid, operation, removed_at FROM %s, unnest(seqs, txids) removed (seq, txid)
			WHERE removed_by >= pg_snapshot_xmin($2::pg_snapshot) AND NOT pg_visible_in_snapshot(removed_by, $2::pg_snapshot)
				AND pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot())) AND %s
				AND NOT EXISTS (SELECT FROM unnest($3::bigint[]) read WHERE read = seq) OFFSET 0) gone
		WHERE NOT EXISTS (SELECT FROM %s WHERE log.seq = gone.seq AND log.txid = gone.txid OFFSET 0)`,
		recordsSQL("$1"), unread.Where, s.table.NormalizedSQL())
	err := s.table.Session.Search(ctx, sql, s.table.Origin, unread.Since, unread.Read).Scan(&count, &first, &last, &operations, &at)
	if err != nil || count == 0 {
		return err
	}
	return relay.RowsRemovedf("%s removed rows of %s before they were read, at %s (rows: %d, with %s from %d to %d)",
		*operations, s.table.Name, at.UTC().Format(time.RFC3339), count, s.table.Column(outboxrow.Seq).SQL, *first, *last)
}

// hasRecordsOf reports whether the trigger for late inserts has recorded every unread row of the partition.
// CREATE TRIGGER waits for the partition's writers, so a snapshot that sees the trigger sees every earlier row.
func (u Unread) hasRecordsOf(partition Partition) bool {
	read := u.Old
	if u.Initial && (partition.Last == nil || *partition.Last <= u.After) {
		read = u.Since // The partition has no unread row that this snapshot sees.
	}
	snapshot, err := mvcc.ParseSnapshot(read)
	return err == nil && partition.InsertsSince != 0 && snapshot.Sees(partition.InsertsSince)
}

// suspect is a change of the storage that may have removed unread rows, with a seq up to limit.
type suspect struct {
	what  string
	was   Partition
	limit int64
	// unused is set if the statistics show no insert into the partition that it does not account for.
	unused bool
}

// Check returns a gap if unread rows were removed. A truncated table or a
// dropped partition counts as that, unless it can show that they had none.
func (s Storage) Check(ctx context.Context, unread Unread) error {
	return s.CheckEach(ctx, unread, func(err error) error { return err })
}

// CheckEach passes the result of each of Check's steps to visit, and stops when visit returns an error.
func (s Storage) CheckEach(ctx context.Context, unread Unread, visit func(error) error) error {
	if err := visit(s.CheckRecords(ctx, unread)); err != nil || unread.Partitions == nil {
		return err
	}
	c := storageCheck{storage: s, table: s.table, unread: unread}
	for _, was := range unread.Partitions {
		var err error
		switch at := slices.IndexFunc(s.relations, func(now relation) bool { return now.OID == was.OID }); {
		case was.File == 0: // A partitioned table has no rows of its own.
		case at < 0 && unread.hasRecordsOf(was): // CheckRecords has looked for each of its unread rows.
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
	for _, suspect := range c.suspects {
		// VACUUM FULL of the whole table also replaces the files of its empty partitions.
		if c.rewritten && suspect.unused {
			continue
		}
		if err := visit(c.resolve(ctx, suspect)); err != nil {
			return err
		}
	}
	return nil
}

// storageCheck is one comparison of a position's partitions with the present storage.
type storageCheck struct {
	storage  Storage
	table    catalog.Table
	unread   Unread
	suspects []suspect
	// rewritten is set once a partition has been found with a new file and its old rows.
	rewritten bool
}

// rowsOf stands for one partition's seq and txid in a FROM clause. A grant on the outbox does not cover its partitions.
func (c *storageCheck) rowsOf(on relation) string {
	from := "ONLY " + on.Name
	if !on.Readable {
		from = fmt.Sprintf("%s WHERE tableoid = %d AND (SELECT pg_relation_size(%[2]d) > 0)", c.table.Name, on.OID)
	}
	return fmt.Sprintf("(SELECT %s::bigint AS seq, %s AS txid FROM %s) partition_rows",
		c.table.Column(outboxrow.Seq).SQL, c.table.Column(outboxrow.TxID).SQL, from)
}

// checkNew looks at the partitions that the position does not know.
// The reader has read nothing of them, so whatever was removed there was unread.
func (c *storageCheck) checkNew(ctx context.Context) error {
	newest, err := mvcc.ParseSnapshot(c.unread.Newest)
	if err != nil {
		return err
	}
	for i, was := range c.storage.PartitionsAt(newest) {
		now := c.storage.relations[i]
		if _, known := findPartition(c.unread.Partitions, now.OID); known {
			continue
		}
		if was.File != now.File {
			if err := c.checkReplaced(ctx, was, now); err != nil {
				return err
			}
		}
		if !now.Watched && !now.RowsWatched && now.Deleted > 0 && c.unread.Numbers != nil && c.table.LastSeq != nil {
			c.suspects = append(c.suspects, suspect{what: "rows were deleted from the new partition " + now.Name, was: was, limit: math.MaxInt64})
		}
	}
	return nil
}

// checkGone searches a partition that was detached, and suspects one that was dropped.
func (c *storageCheck) checkGone(ctx context.Context, was Partition) error {
	var name *string
	err := c.table.Session.Search(ctx, `
		SELECT (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class
			WHERE oid = $1::bigint::oid AND relfilenode = $2::bigint::oid
				AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT'))`,
		int64(was.OID), int64(was.File)).Scan(&name)
	if err != nil {
		return err
	}
	if name == nil {
		what := fmt.Sprintf("a partition of %s (OID %d) was dropped or detached", c.table.Name, was.OID)
		c.suspects = append(c.suspects, suspect{what: what, was: was, limit: math.MaxInt64})
		return nil
	}
	var count int64
	err = c.table.Session.Search(ctx, fmt.Sprintf(`
		SELECT count(*) FROM (SELECT * FROM %s WHERE %s AND NOT EXISTS (SELECT FROM unnest($1::bigint[]) read WHERE read = seq) OFFSET 0) gone
		WHERE NOT EXISTS (SELECT FROM %s WHERE log.seq = gone.seq AND log.txid = gone.txid OFFSET 0)`,
		c.rowsOf(relation{Name: *name, Readable: true}), c.unread.Where, c.table.NormalizedSQL()), c.unread.Read).Scan(&count)
	if err != nil || count == 0 {
		return err
	}
	return relay.RowsRemovedf("partition %s was detached from %s before all its rows were read (rows: %d)", *name, c.table.Name, count)
}

// checkReplaced tells TRUNCATE from a rewrite, for a partition that has a new file.
func (c *storageCheck) checkReplaced(ctx context.Context, was Partition, now relation) error {
	if was.Watched && now.Watched {
		var unlisted bool
		err := c.table.Session.Search(ctx, `SELECT EXISTS (SELECT FROM `+recordsSQL("$1")+` WHERE relation = $2::bigint::oid AND seqs IS NULL
			AND NOT pg_visible_in_snapshot(removed_by, $3::pg_snapshot))`, c.table.Origin, int64(now.OID), c.unread.Since).Scan(&unlisted)
		if err != nil || !unlisted {
			return err
		}
	}
	var first *int64
	var survived *bool
	err := c.table.Session.Search(ctx, fmt.Sprintf(`SELECT seq, seq <= $1::bigint OR pg_visible_in_snapshot(txid, $2::pg_snapshot)
		FROM (SELECT) always LEFT JOIN (SELECT * FROM %s ORDER BY seq LIMIT 1) first ON true`, c.rowsOf(now)),
		c.unread.Floor, c.unread.Newest).Scan(&first, &survived)
	what := now.Name + " was truncated or rewritten"
	switch {
	case err != nil:
		return err
	case first == nil:
		c.suspects = append(c.suspects, suspect{what: what, was: was, limit: math.MaxInt64, unused: now.Inserted == now.Deleted})
	case *survived:
		c.rewritten = true
	default:
		// Any TRUNCATE came before the first row that is there now.
		var rows int64
		err = c.table.Session.Search(ctx, "SELECT count(*) FROM "+c.rowsOf(now)).Scan(&rows)
		c.suspects = append(c.suspects, suspect{what: what, was: was, limit: *first - 1, unused: now.Inserted == now.Deleted+rows})
	}
	return err
}

// resolve returns a gap unless every number that the partition could have held was read, or is still in the table.
func (c *storageCheck) resolve(ctx context.Context, d suspect) error {
	gap := func(format string, arguments ...any) error {
		return relay.RowsRemovedf("%s, and %s", d.what, fmt.Sprintf(format, arguments...))
	}
	seq := c.table.Column(outboxrow.Seq)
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
	spans := c.unread.Numbers.Unread(d.limit)
	if from := d.was.From; from != nil {
		spans = slices.DeleteFunc(spans, func(span rowset.Span) bool { return span.Last < *from })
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
	return gap("%d of the %s values from %d to %d were neither read nor are in the table: "+
		"those rows were removed unread, unless they were rolled back",
		missing, seq.SQL, spans[0].First, spans[len(spans)-1].Last)
}

// awaitRows counts the numbers of the spans that have no row, once the transactions that could still write one have ended.
func (c *storageCheck) awaitRows(ctx context.Context, spans []rowset.Span) (missing int64, err error) {
	var numbers int64
	for _, span := range spans {
		numbers += span.Last - span.First + 1
	}
	firsts, lasts := rowset.SpanArrays(spans)
	sql := `SELECT count(DISTINCT seq) FROM unnest($1::bigint[], $2::bigint[]) span (first, last), LATERAL (
		SELECT seq FROM ` + c.table.NormalizedSQL() + ` WHERE seq BETWEEN first AND last
		UNION ALL SELECT seq FROM unnest($3::bigint[]) seq WHERE seq BETWEEN first AND last) found`
	deadline := time.Now().Add(c.table.Session.Timeout)
	writers, err := serial.Writers(ctx, c.table, c.table.Seq())
	for pause := time.Millisecond; err == nil; pause = min(2*pause, time.Second) {
		var found int64
		err = c.table.Session.Search(ctx, sql, firsts, lasts, c.unread.Read).Scan(&found)
		if err != nil || found == numbers || len(writers) == 0 {
			return numbers - found, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, pause) {
			return 0, cmp.Or(ctx.Err(), errors.New(c.table.Name+" was truncated or lost a partition, "+
				"and relay is waiting for an open transaction that writes to it, to see whether rows are missing"))
		}
		var now []string
		now, err = serial.Writers(ctx, c.table, c.table.Seq())
		writers = serial.StillOpen(writers, now)
	}
	return 0, err
}
