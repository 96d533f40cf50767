package poll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
	"github.com/relay/relay/source/postgres/internal/statesql"
)

// checker compares cursors with the table as it is now, to find gaps.
type checker struct {
	table   catalog.Table
	storage removals.Storage
	// observed is the position at which a command, and not a route, opened its reader.
	observed relay.Position
}

func newChecker(ctx context.Context, table catalog.Table) (checker, error) {
	storage, err := removals.Describe(ctx, table)
	return checker{table: table, storage: storage}, err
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
	if err := c.unlessRouteMoves(ctx, c.storage.Check(ctx, unread)); err != nil {
		return err
	}
	if err := c.unlessRouteMoves(ctx, c.checkShortLived(ctx, at, unread)); err != nil {
		return err
	}
	at.Partitions = c.storage.Partitions(at.Partitions)
	return nil
}

// unreadAt describes the rows that the cursor has yet to read.
// It fills in what a cursor from an earlier release, or from another kind of source, lacks.
func (c checker) unreadAt(at *cursor, read []int64) removals.Unread {
	unread := at.unread(read)
	if newest, _ := at.newest(); at.Partitions == nil {
		unread.Partitions = c.storage.PartitionsAt(newest)
	}
	switch {
	case !c.table.Seq().Countable():
		at.Numbers = nil
		unread.Numbers = nil
	case at.Numbers == nil:
		at.Numbers = &serial.Numbers{Top: at.High, Unsure: at.High}
		unread.Numbers = &serial.Numbers{Top: at.High, Final: at.High}
	}
	return unread
}

// unlessRouteMoves keeps a command from reporting rows that a running route has delivered since it stored
// its checkpoint. If that checkpoint moves on, the route has checked the removal itself.
func (c checker) unlessRouteMoves(ctx context.Context, removal error) error {
	const maxWait, pause = 2 * time.Second, 50 * time.Millisecond
	if c.observed == "" || !errors.Is(removal, relay.ErrGap) {
		return removal
	}
	for deadline := time.Now().Add(maxWait); ; {
		running, unmoved, err := statesql.CursorState(ctx, c.table.Session, c.table.Origin, c.observed)
		if err != nil || running && !unmoved {
			return err
		}
		if !running || time.Now().After(deadline) || !backoff.Sleep(ctx, pause) {
			return removal
		}
	}
}

// checkShortLived looks for the rows of a partition that was created and dropped since the cursor was made.
// It updates the cursor's Inherits.
func (c checker) checkShortLived(ctx context.Context, at *cursor, unread removals.Unread) error {
	now, shortLived, err := c.storage.LookAtInherits(ctx, at.Inherits)
	if err == nil && shortLived {
		err = c.storage.CheckShortLived(ctx, unread)
	}
	if err == nil {
		at.Inherits = now
	}
	return err
}

// checkHistory makes sure that the cursor's transaction ids mean the same here as where it was made.
func (c checker) checkHistory(ctx context.Context, at cursor) error {
	if at.Origin != c.table.Origin {
		return c.table.OtherOrigin(at.Origin)
	}
	var reached, horizon uint64
	// A horizon that the server has not reached was copied from another one.
	err := c.table.Session.QueryRow(ctx, `
		SELECT x::text::bigint, coalesce((SELECT txid::text::bigint FROM relay.horizons WHERE origin = $1 AND txid < x), 0)
		FROM pg_snapshot_xmax(pg_current_snapshot()) x`, c.table.Origin).Scan(&reached, &horizon)
	newest, _ := at.newest() // parseCursor has checked it.
	old, oldErr := mvcc.ParseSnapshot(at.Old)
	switch {
	case err != nil:
		return err
	case newest.Xmax > reached:
		return relay.StickyGapf("the checkpoint is at transaction %d, but the database has only reached %d: "+
			"it was restored to an earlier time, or is a clone with a transaction history of its own", newest.Xmax, reached)
	case oldErr == nil && horizon >= old.Xmin:
		return relay.Gapf("the checkpoint is at transaction %d, but rows of %s were pruned up to transaction %d",
			old.Xmin, c.table.Name, horizon)
	}
	return c.checkForeignRows(ctx, at)
}

// checkForeignRows finds rows that cannot occur in one transaction history. A physical
// clone that is fed by logical replication has them, though its identifiers are the same.
func (c checker) checkForeignRows(ctx context.Context, at cursor) error {
	const explanation = "the database is a clone with a transaction history of its own, as after a blue/green switchover, " +
		"or rows were copied in with their txid"
	var holes []rowset.Span
	if at.Numbers != nil && at.Old != "" {
		holes = at.Numbers.Holes
	}
	firsts, lasts := rowset.SpanArrays(holes)
	var early, passed *int64
	// OFFSET 0 keeps each search to the index that suits it.
	err := c.table.Session.Search(ctx, fmt.Sprintf(`
		SELECT (SELECT seq FROM (SELECT seq FROM %[1]s WHERE txid >= %[2]s::text::xid8 OFFSET 0) early WHERE seq > $1::bigint LIMIT 1),
			(SELECT seq FROM (
				SELECT seq, txid FROM %[1]s WHERE seq > $2::bigint
				UNION ALL
				SELECT seq, txid FROM unnest($4::bigint[], $5::bigint[]) hole (first, last),
					LATERAL (SELECT seq, txid FROM %[1]s WHERE seq BETWEEN first AND last OFFSET 0) found
				OFFSET 0) unread WHERE seq > $1::bigint AND pg_visible_in_snapshot(txid, $3::pg_snapshot) LIMIT 1)`,
		c.table.NormalizedSQL(), mvcc.NextXIDSQL),
		rowset.OrNoSeq(at.Floor), at.High, at.since(), firsts, lasts).Scan(&early, &passed)
	switch {
	case err != nil:
		return err
	case early != nil:
		return relay.StickyGapf("row %s=%d of %s has a txid that this server has not issued yet: %s",
			c.table.Seq().SQL, *early, c.table.Name, explanation)
	case passed != nil:
		return relay.StickyGapf("row %s=%d of %s was never read, but the checkpoint has passed its txid: %s",
			c.table.Seq().SQL, *passed, c.table.Name, explanation)
	}
	return nil
}

// checkSequence finds a sequence that went back, even if it has since passed the cursor again.
func (c checker) checkSequence(ctx context.Context, at cursor) error {
	if last := c.table.LastSeq; last != nil && *last < at.High {
		return serial.Restarted(c.table, c.table.Seq(), at.High, *last)
	}
	if at.Numbers == nil || at.Old == "" {
		return nil
	}
	firsts, lasts := rowset.SpanArrays(at.Numbers.Expected())
	var reused *int64
	// Up to After, the rows of the open window have been read too.
	const now = "(SELECT pg_current_snapshot())"
	err := c.table.Session.Search(ctx, fmt.Sprintf(`
		SELECT min(seq)::bigint FROM (
			SELECT seq FROM (%s OFFSET 0) since_old WHERE seq > $6::bigint
			UNION ALL
			SELECT seq FROM (%s OFFSET 0) since_new WHERE $6::bigint > $7::bigint) unread
		WHERE seq > $7::bigint AND seq <= $1::bigint
			AND NOT EXISTS (SELECT FROM unnest($2::bigint[], $3::bigint[]) hole (first, last) WHERE seq BETWEEN first AND last)`,
		c.table.NewRowsSQL("$4::pg_snapshot", now), c.table.NewRowsSQL("$5::pg_snapshot", now)),
		at.Numbers.Top, firsts, lasts, at.Old, cmp.Or(at.New, at.Old), rowset.OrNoSeq(at.After), rowset.OrNoSeq(at.Floor)).Scan(&reused)
	if err != nil || reused == nil {
		return err
	}
	return serial.Restarted(c.table, c.table.Seq(), at.Numbers.Top, *reused)
}

// rowsSinceRestart returns a condition on the table's rows, or "" if no unread row reuses a number.
// The first transaction that reused one marks the restart.
func (c checker) rowsSinceRestart(ctx context.Context, at cursor) (string, error) {
	// The transaction ids of another history say nothing about the order of the rows.
	err := c.checkHistory(ctx, at)
	if errors.Is(err, relay.ErrGap) || at.Numbers == nil {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	seq, txid := c.table.Seq().SQL, c.table.Column(outboxrow.TxID).SQL
	var first *string
	err = c.table.Session.Search(ctx, fmt.Sprintf(`
		SELECT min(%[2]s::text::numeric)::text FROM %[3]s
		WHERE %[4]s AND %[1]s > $1::bigint
			AND NOT pg_visible_in_snapshot(%[2]s, CASE WHEN %[1]s <= $2::bigint THEN $3::pg_snapshot ELSE $4::pg_snapshot END)`,
		seq, txid, c.table.Name, at.Numbers.ReusedSQL(c.table.Seq())),
		rowset.OrNoSeq(at.Floor), rowset.OrNoSeq(at.After), cmp.Or(at.New, at.Old), at.since()).Scan(&first)
	if err != nil || first == nil {
		return "", err
	}
	condition := txid + " >= " + pgquery.Literal(*first)
	if at.Floor != nil {
		condition += fmt.Sprintf(" AND %s > %d", seq, *at.Floor)
	}
	return condition, nil
}
