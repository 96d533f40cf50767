package backfill

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/stream"
)

// fullScanTimeouts is how long a query over the whole outbox may take, as a multiple of the source's timeout.
const fullScanTimeouts = 40

// Plan gives a first position the outbox's origin and floor, and a backfill if the route starts at the earliest point.
// The snapshot sees the transactions that the slot will not give.
func Plan(ctx context.Context, conn *server.Conn, at *position.Position, beforeSlot string, start relay.Point) error {
	table, err := conn.DescribeOutbox(ctx)
	if err != nil {
		return err
	}
	if !table.Pageable {
		if conn.Config.Backfill && start == relay.Earliest {
			at.Backfill = &position.Backfill{}
		}
		return nil
	}
	extent, err := table.Measure(ctx)
	at.Origin = table.Origin
	at.Floor = cmp.Or(at.Floor, extent.Floor)
	if start == relay.Earliest {
		at.Backfill = &position.Backfill{Snapshot: beforeSlot, High: extent.High}
	}
	return err
}

// ExcludeSlot makes a planned backfill leave out the rows that the slot has too. It is for a reset that keeps the route's slot.
// Those rows would otherwise be sent twice, and would overtake each earlier event whose row has been deleted.
// With inUse it reads a copy of the slot, and otherwise the slot itself, which it does not move.
func ExcludeSlot(ctx context.Context, conn *server.Conn, at *position.Position, inUse bool) error {
	if at.Backfill == nil || at.Backfill.Snapshot == "" {
		return nil
	}
	now, err := mvcc.ParseSnapshot(at.Backfill.Snapshot)
	if err != nil {
		return err
	}
	record, err := conn.RecordOfSlot(ctx, at.Slot)
	if err != nil {
		return err
	}
	table, err := conn.DescribeOutbox(ctx)
	if err != nil {
		return err
	}
	c := comparison{conn: conn, at: at, table: table, now: now, inUse: inUse}
	if record.UnpublishedBefore > at.LSN {
		return c.planMerge(ctx, record.UnpublishedBefore)
	}
	return c.narrowSnapshot(ctx)
}

// comparison compares the outbox's rows with the inserts that a slot has.
type comparison struct {
	conn  *server.Conn
	at    *position.Position
	table catalog.Table
	now   mvcc.Snapshot
	inUse bool
}

// scanSlot visits the messages of all that the slot has now, each with its transaction's id.
func (c comparison) scanSlot(ctx context.Context, visit func(message *pgoutput.Message, txid uint64)) error {
	end, err := c.conn.EmitWatermark(ctx)
	if err != nil {
		return err
	}
	s, err := stream.Start(ctx, c.conn, stream.Options{
		Slot: c.at.Slot, Copy: c.inUse, Publications: slot.Bare(c.at.Slot), Raw: true,
		SenderTimeout: c.conn.Timeout, Silence: c.conn.Timeout << stream.MaxSilenceDoublings, Largest: 64 << 10, Warn: func(string) {},
	})
	if err != nil {
		return err
	}
	defer s.Link.Close()
	for {
		item, err := s.Wait(ctx)
		if err != nil {
			return err
		}
		if s.Place().Commit >= end || !s.InTransaction() && item.End >= end {
			return nil
		}
		if item.Message != nil {
			visit(item.Message, c.now.Widen(s.Place().XID))
		}
		s.Consume()
	}
}

// rowKey tells a row from one of a replaced table that had the same seq.
type rowKey struct {
	seq  int64
	txid uint64
}

func (k rowKey) compare(other rowKey) int {
	return cmp.Or(cmp.Compare(k.seq, other.seq), cmp.Compare(k.txid, other.txid))
}

// planMerge is for a slot that reaches back to a time when the outbox was not published.
func (c comparison) planMerge(ctx context.Context, end position.LSN) error {
	inSlot, lastOfReplaced, err := c.listRows(ctx)
	if err != nil {
		return stream.Explain(c.at.Slot, err)
	}
	merge := &position.Merge{Before: end, Renumbered: lastOfReplaced != 0}
	c.at.Backfill.Merge = merge
	after := int64(rowset.NoSeq)
	if c.at.Backfill.After != nil {
		after = *c.at.Backfill.After
	}
	inSpan := false
	return c.conn.DB.Read(ctx, fullScanTimeouts*c.conn.Timeout, pgdb.Read{
		Query: "SELECT seq::bigint, txid::text::bigint FROM " + c.table.NormalizedSQL() +
			" WHERE seq > $1::bigint AND seq <= $2::bigint ORDER BY 1",
		Arguments: []any{after, c.at.Backfill.High},
		Visit: func(rows pgx.Rows) error {
			var row rowKey
			if err := rows.Scan(&row.seq, &row.txid); err != nil {
				return err
			}
			if row.seq > c.at.SeqFloor() && row.txid <= lastOfReplaced {
				merge.Renumbered = false
			}
			_, found := slices.BinarySearchFunc(inSlot, row, rowKey.compare)
			switch {
			case found:
			case inSpan:
				merge.Spans[len(merge.Spans)-1].Last = row.seq
			default:
				merge.Spans = append(merge.Spans, rowset.Span{First: row.seq, Last: row.seq})
			}
			inSpan = !found
			return nil
		},
	})
}

// listRows returns the sorted keys of the rows that the slot has, and the highest txid among those of a table that the outbox replaced.
func (c comparison) listRows(ctx context.Context) (keys []rowKey, lastOfReplaced uint64, err error) {
	isSeq := func(column pgoutput.Column) bool { return column.Name == c.table.Column(outboxrow.Seq).Name }
	seqColumns := map[uint32]int{}
	err = c.scanSlot(ctx, func(message *pgoutput.Message, txid uint64) {
		if message.Kind == pgoutput.Describe {
			delete(seqColumns, message.Relation.ID)
			if c.at.Tables.IndexOfRelation(message.Relation) >= 0 {
				seqColumns[message.Relation.ID] = slices.IndexFunc(message.Relation.Columns, isSeq)
			}
		}
		column, listed := seqColumns[message.Table]
		if message.Kind != pgoutput.Insert || !listed {
			return
		}
		if seq, hasSeq := capture.IntegerAt(message.New, column); hasSeq {
			keys = append(keys, rowKey{seq, txid})
		}
		if message.Table != c.at.Tables[0].OID {
			lastOfReplaced = max(lastOfReplaced, txid)
		}
	})
	slices.SortFunc(keys, rowKey.compare)
	return keys, lastOfReplaced, err
}

// slotTransaction is one that inserted into the outbox, and that the slot still has.
type slotTransaction struct {
	txid    uint64
	inserts int64
}

func (t slotTransaction) compare(other slotTransaction) int { return cmp.Compare(t.txid, other.txid) }

// narrowSnapshot gives the backfill a snapshot that leaves out the slot's transactions.
func (c comparison) narrowSnapshot(ctx context.Context) error {
	var inSlot []slotTransaction
	var inserts int64
	err := c.scanSlot(ctx, func(message *pgoutput.Message, txid uint64) {
		switch {
		case message.Kind == pgoutput.Begin:
			inserts = 0
		case message.Kind == pgoutput.Insert && message.Table == c.at.Tables[0].OID:
			inserts++
		case message.Kind == pgoutput.Commit && inserts > 0 && c.now.Sees(txid):
			inSlot = append(inSlot, slotTransaction{txid, inserts})
		}
	})
	if err != nil || len(inSlot) == 0 {
		return stream.Explain(c.at.Slot, err)
	}
	slices.SortFunc(inSlot, slotTransaction.compare)
	narrowed, err := c.snapshotWithout(ctx, inSlot)
	c.at.Backfill.Snapshot = narrowed.String()
	return err
}

// snapshotWithout returns a snapshot that sees each of the table's rows that c.now sees and the slot lacks.
func (c comparison) snapshotWithout(ctx context.Context, inSlot []slotTransaction) (mvcc.Snapshot, error) {
	// The slot lacks a transaction that is older than its position, or that wrote while the table was not published.
	// xmax is above all of those, and incomplete has those of which the slot has a part.
	xmax := inSlot[0].txid
	incomplete := map[uint64]bool{}
	err := c.conn.DB.Read(ctx, fullScanTimeouts*c.conn.Timeout, pgdb.Read{
		Query: "SELECT txid::text::bigint, count(*) FROM " + c.table.NormalizedSQL() +
			" WHERE txid >= $1::text::xid8 AND seq > $2::bigint GROUP BY txid",
		Arguments: []any{fmt.Sprint(inSlot[0].txid), c.at.SeqFloor()},
		Visit: func(rows pgx.Rows) error {
			var inTable slotTransaction
			if err := rows.Scan(&inTable.txid, &inTable.inserts); err != nil {
				return err
			}
			i, found := slices.BinarySearchFunc(inSlot, inTable, slotTransaction.compare)
			if !c.now.Sees(inTable.txid) || found && inSlot[i].inserts >= inTable.inserts {
				return nil
			}
			xmax = max(xmax, inTable.txid+1)
			if found {
				incomplete[inTable.txid] = true
			}
			return nil
		},
	})
	if err != nil {
		return mvcc.Snapshot{}, err
	}
	var interleaved []uint64
	for _, transaction := range inSlot {
		if transaction.txid < xmax && !incomplete[transaction.txid] {
			interleaved = append(interleaved, transaction.txid)
		}
	}
	whole := snapshotBelow(xmax, c.now.Open)
	if len(interleaved) == 0 {
		return whole, nil
	}
	exact := snapshotBelow(xmax, slices.Concat(c.now.Open, interleaved))
	// If an unpublished row follows a published one of its aggregate, the backfill sends both, and the slot repeats the earlier one.
	overtakes, err := c.wouldOvertake(ctx, whole, exact)
	if overtakes {
		return whole, err
	}
	return exact, err
}

// snapshotBelow returns the snapshot that sees the transactions below xmax, except the open ones.
func snapshotBelow(xmax uint64, open []uint64) mvcc.Snapshot {
	open = slices.DeleteFunc(slices.Sorted(slices.Values(open)), func(txid uint64) bool { return txid >= xmax })
	return mvcc.Snapshot{Xmin: slices.Min(append([]uint64{xmax}, open...)), Xmax: xmax, Open: open}
}

// wouldOvertake reports whether a row that exact sees follows a row of its aggregate that only whole sees.
func (c comparison) wouldOvertake(ctx context.Context, whole, exact mvcc.Snapshot) (overtakes bool, err error) {
	table := c.table
	aggregate := "NULL"
	if table.Has(outboxrow.AggregateID) {
		aggregate = table.Column(outboxrow.AggregateID).SQL
	}
	sql := fmt.Sprintf(`
		SELECT EXISTS (
			SELECT FROM %[1]s
			WHERE %[2]s >= (
					SELECT min(seq) FROM (SELECT seq FROM %[5]s
						WHERE txid = ANY (ARRAY(SELECT pg_snapshot_xip($2::pg_snapshot))) OFFSET 0) hidden)
				AND pg_visible_in_snapshot(%[3]s, $1::pg_snapshot)
			GROUP BY coalesce(%[4]s::text, '')
			HAVING max(%[2]s) FILTER (WHERE pg_visible_in_snapshot(%[3]s, $2::pg_snapshot))
				> min(%[2]s) FILTER (WHERE NOT pg_visible_in_snapshot(%[3]s, $2::pg_snapshot)))`,
		table.Name, table.Column(outboxrow.Seq).SQL, table.Column(outboxrow.TxID).SQL, aggregate, table.NormalizedSQL())
	err = c.conn.DB.Transact(ctx, fullScanTimeouts*c.conn.Timeout, func(batch *pgx.Batch) {
		batch.Queue(sql, whole.String(), exact.String()).QueryRow(pgquery.Into(&overtakes))
	})
	return overtakes, err
}
