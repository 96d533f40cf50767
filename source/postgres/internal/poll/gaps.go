package poll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// checker compares cursors with the table as it is now.
type checker struct {
	db      *pgdb.DB
	timeout time.Duration
	table   outbox.Table
	storage outbox.Storage
	// observed is the position at which a command, and not a route, opened its reader.
	observed relay.Position
}

func newChecker(ctx context.Context, db *pgdb.DB, timeout time.Duration, table outbox.Table) (checker, error) {
	storage, err := table.Storage(ctx, db, timeout)
	return checker{db: db, timeout: timeout, table: table, storage: storage}, err
}

func (c checker) search(ctx context.Context, sql string, arguments []any, into ...any) error {
	return outbox.Search(ctx, c.db, c.timeout, sql, arguments, into...)
}

func (c checker) seq() outbox.Column { return c.table.Column(outbox.Seq) }

// begin completes a new cursor, whose snapshot was taken after the table was described.
func (c checker) begin(ctx context.Context, at *cursor) (err error) {
	at.Partitions = c.storage.Partitions(nil)
	if at.Old == "" {
		at.Partitions, err = c.storage.PartitionsToRead(ctx, c.db, c.timeout, at.High)
	}
	if err == nil {
		at.Inherits, _, err = c.storage.LookAtInherits(ctx, c.db, c.timeout, nil)
	}
	if err == nil && c.seq().Countable() {
		at.Numbers, err = c.table.NumbersAt(ctx, c.db, c.timeout, at.since(), at.High)
	}
	if err == nil && at.High == 0 && at.Numbers != nil {
		// The table is empty, but before a reset the route may have sent any number that the sequence has given out.
		at.High, at.Numbers.Top = at.Numbers.Final, at.Numbers.Final
	}
	return err
}

// check makes sure that the table has all that follows the cursor, but for the rows that were read or delivered.
// It then brings the cursor's record of the table up to date.
func (c checker) check(ctx context.Context, at *cursor, read []int64) error {
	if err := c.checkHistory(ctx, *at); err != nil {
		return err
	}
	unread := c.unreadAt(at, read)
	if err := c.checkSequence(ctx, *at); err != nil {
		return err
	}
	if err := c.unlessRouteMoves(ctx, c.storage.Check(ctx, c.db, c.timeout, unread)); err != nil {
		return err
	}
	if err := c.unlessRouteMoves(ctx, c.checkShortLived(ctx, at, unread)); err != nil {
		return err
	}
	at.Partitions = c.storage.Partitions(at.Partitions)
	return nil
}

// unreadAt describes the rows that the cursor has yet to read. It fills in what a cursor from an earlier release, or from another kind of source, lacks.
func (c checker) unreadAt(at *cursor, read []int64) outbox.Unread {
	unread := at.unread(read)
	if newest, _ := at.newest(); at.Partitions == nil {
		unread.Partitions = c.storage.PartitionsAt(newest)
	}
	switch {
	case !c.seq().Countable():
		at.Numbers, unread.Numbers = nil, nil
	case at.Numbers == nil:
		at.Numbers, unread.Numbers = &outbox.Numbers{Top: at.High, Unsure: at.High}, &outbox.Numbers{Top: at.High, Final: at.High}
	}
	return unread
}

// unlessRouteMoves keeps a command from reporting rows that a running route has delivered since it stored
// its checkpoint. If that checkpoint moves on, the route has checked the removal itself.
func (c checker) unlessRouteMoves(ctx context.Context, removal error) error {
	const patience, pause = 2 * time.Second, 50 * time.Millisecond
	if c.observed == "" || !errors.Is(removal, relay.ErrGap) {
		return removal
	}
	for deadline := time.Now().Add(patience); ; {
		var running, stays bool
		err := c.db.Do(ctx, c.timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, `SELECT count(*) FILTER (WHERE expires_at > now() AND gap = '') > 0, count(*) FILTER (WHERE position = $2::text::jsonb) > 0
				FROM relay.routes WHERE position->>'origin' = $1 AND route NOT LIKE '%@%'`, c.table.Origin, string(c.observed)).Scan(&running, &stays)
		})
		if err != nil || running && !stays {
			return err
		}
		if !running || time.Now().After(deadline) || !backoff.Sleep(ctx, pause) {
			return removal
		}
	}
}

// checkHistory makes sure that the cursor's transaction ids mean the same here as where it was made.
func (c checker) checkHistory(ctx context.Context, at cursor) error {
	if at.Origin != c.table.Origin {
		return c.table.OtherOrigin(at.Origin)
	}
	var reached, horizon uint64
	err := c.db.Do(ctx, c.timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// A horizon that the server has not reached was copied from another one.
		return conn.QueryRow(ctx, `SELECT x::text::bigint, coalesce((SELECT txid::text::bigint FROM relay.horizons WHERE origin = $1 AND txid < x), 0)
			FROM pg_snapshot_xmax(pg_current_snapshot()) x`, c.table.Origin).Scan(&reached, &horizon)
	})
	newest, _ := at.newest() // parseCursor has checked it.
	old, noOld := outbox.ParseSnapshot(at.Old)
	switch {
	case err != nil:
		return err
	case newest.Xmax > reached:
		return relay.StickyGapf("the checkpoint is at transaction %d, but the database has only reached %d: it was restored to an earlier time, or is a clone with a transaction history of its own", newest.Xmax, reached)
	case noOld == nil && horizon >= old.Xmin:
		return relay.Gapf("the checkpoint is at transaction %d, but rows of %s were pruned up to transaction %d", old.Xmin, c.table.Name, horizon)
	}
	return c.checkForeignRows(ctx, at)
}

// checkForeignRows finds rows that cannot occur in one transaction history. A physical
// clone that is fed by logical replication has them, though its identifiers are the same.
func (c checker) checkForeignRows(ctx context.Context, at cursor) error {
	const explanation = "the database is a clone with a transaction history of its own, as after a blue/green switchover, or rows were copied in with their txid"
	var holes []outbox.Span
	if at.Numbers != nil && at.Old != "" {
		holes = at.Numbers.Holes
	}
	firsts, lasts := outbox.SpanArrays(holes)
	var early, passed *int64
	// OFFSET 0 keeps each search to the index that suits it.
	err := c.search(ctx, fmt.Sprintf(`
		SELECT (SELECT seq FROM (SELECT seq FROM %[1]s WHERE txid >= %[2]s::text::xid8 OFFSET 0) early WHERE seq > $1::bigint LIMIT 1),
			(SELECT seq FROM (
				SELECT seq, txid FROM %[1]s WHERE seq > $2::bigint
				UNION ALL
				SELECT seq, txid FROM unnest($4::bigint[], $5::bigint[]) hole (first, last), LATERAL (SELECT seq, txid FROM %[1]s WHERE seq BETWEEN first AND last OFFSET 0) found
				OFFSET 0) unread WHERE seq > $1::bigint AND pg_visible_in_snapshot(txid, $3::pg_snapshot) LIMIT 1)`, c.table.Log(), outbox.NextXIDSQL),
		[]any{seqOrNone(at.Floor), at.High, at.since(), firsts, lasts}, &early, &passed)
	switch {
	case err != nil:
		return err
	case early != nil:
		return relay.StickyGapf("row %s=%d of %s has a txid that this server has not issued yet: %s", c.seq().SQL, *early, c.table.Name, explanation)
	case passed != nil:
		return relay.StickyGapf("row %s=%d of %s was never read, but the checkpoint has passed its txid: %s", c.seq().SQL, *passed, c.table.Name, explanation)
	}
	return nil
}

// checkSequence finds a sequence that went back, even if it has since passed the cursor again.
func (c checker) checkSequence(ctx context.Context, at cursor) error {
	if last := c.table.LastSeq; last != nil && *last < at.High {
		return c.table.SequenceFell(c.seq(), at.High, *last)
	}
	if at.Numbers == nil || at.Old == "" {
		return nil
	}
	firsts, lasts := outbox.SpanArrays(at.Numbers.Expected())
	var reused *int64
	// Up to After, the rows of the open window have been read too.
	const now = "(SELECT pg_current_snapshot())"
	err := c.search(ctx, fmt.Sprintf(`
		SELECT min(seq)::bigint FROM (
			SELECT seq FROM (%s OFFSET 0) since_old WHERE seq > $6::bigint
			UNION ALL
			SELECT seq FROM (%s OFFSET 0) since_new WHERE $6::bigint > $7::bigint) unread
		WHERE seq > $7::bigint AND seq <= $1::bigint AND NOT EXISTS (SELECT FROM unnest($2::bigint[], $3::bigint[]) hole (first, last) WHERE seq BETWEEN first AND last)`,
		c.table.NewRowsSQL("$4::pg_snapshot", now), c.table.NewRowsSQL("$5::pg_snapshot", now)),
		[]any{at.Numbers.Top, firsts, lasts, at.Old, cmp.Or(at.New, at.Old), seqOrNone(at.After), seqOrNone(at.Floor)}, &reused)
	if err != nil || reused == nil {
		return err
	}
	return c.table.SequenceFell(c.seq(), at.Numbers.Top, *reused)
}

// since is the snapshot that sees the removals which the cursor has checked, or which came before it was made.
func (c cursor) since() string { return cmp.Or(c.Old, c.New) }

// removalsSince is since, or the later snapshot whose removals a reset has accepted.
func (c cursor) removalsSince() string { return cmp.Or(c.Accepted, c.since()) }

func (c cursor) unread(read []int64) outbox.Unread {
	old := c.Old
	if c.Accepted != "" {
		old = ""
	}
	return outbox.Unread{
		Old: old, Initial: c.Old == "", Where: c.cut().Unread(), Read: read, Since: c.removalsSince(), Newest: cmp.Or(c.Accepted, c.New, c.Old), Partitions: c.Partitions,
		Floor: seqOrNone(c.Floor), After: seqOrNone(c.After), Numbers: c.Numbers,
	}
}

// checkRead makes sure that a read from a cursor missed no row and met no reused seq. A row that
// was removed before the read has a record by the time of the read's guard, which follows it.
func (r *reader) checkRead(ctx context.Context, from cursor, events []*relay.Event) error {
	if last := r.watch.Last; last != nil && *last < r.at.High {
		return r.table.SequenceFell(r.seq(), r.at.High, *last)
	}
	if r.watch.Removals {
		read := outbox.WithSeqsOf(r.delivered, events)
		if err := r.unlessRouteMoves(ctx, r.storage.CheckRemovals(ctx, r.db, r.timeout, from.unread(read))); err != nil {
			return err
		}
		r.upkeep.removals = true
	}
	numbers := r.at.Numbers
	if numbers == nil || from.Old == "" {
		return nil
	}
	for _, event := range events {
		if !numbers.Expects(seqOf(event)) {
			return r.table.SequenceFell(r.seq(), numbers.Top, seqOf(event))
		}
		numbers.Add(seqOf(event), r.seq())
	}
	return nil
}

func seqOf(event *relay.Event) int64 { return int64(event.Mark.Minor) }
