package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// A reset to the earliest point keeps the route's slot, and sends the outbox's rows before what the slot has.
// The backfill must leave out the rows that the slot has too. Otherwise they would be sent twice,
// and would overtake each earlier event whose row has been deleted.

// slotTransaction is one that inserted into the outbox, and that a slot still has.
type slotTransaction struct {
	txid    uint64
	inserts int64
}

// narrowBackfill gives the position's backfill a snapshot that leaves out the slot's transactions.
// With inUse it reads a copy of the slot, and otherwise the slot itself, which it does not move.
func (s *Source) narrowBackfill(ctx context.Context, db *pgdb.DB, at *position, inUse bool) error {
	if at.Backfill == nil || at.Backfill.Snapshot == "" {
		return nil
	}
	now, err := outbox.ParseSnapshot(at.Backfill.Snapshot)
	if err != nil {
		return err
	}
	if merged, err := s.planMerge(ctx, db, at, now, inUse); merged || err != nil {
		return err
	}
	inSlot, err := s.listTransactions(ctx, db, at, now, inUse)
	if err != nil || len(inSlot) == 0 {
		return explain(at.Slot, err)
	}
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil {
		return err
	}
	before, err := s.snapshotWithout(ctx, db, table, *cmp.Or(at.Floor, new(int64(outbox.NoSeq))), now, inSlot)
	at.Backfill.Snapshot = before.String()
	return err
}

// listTransactions returns those of the slot's that a snapshot sees, by ascending id.
func (s *Source) listTransactions(ctx context.Context, db *pgdb.DB, at *position, now outbox.Snapshot, inUse bool) (found []slotTransaction, err error) {
	var current slotTransaction
	err = s.scanSlot(ctx, db, at.Slot, inUse, func(message *pgoutput.Message) {
		switch message.Kind {
		case pgoutput.Begin:
			current = slotTransaction{txid: now.Widen(message.XID)}
		case pgoutput.Insert:
			if message.Table == at.Tables[0].OID {
				current.inserts++
			}
		case pgoutput.Commit:
			if current.inserts > 0 && now.Sees(current.txid) {
				found = append(found, current)
			}
		default:
		}
	})
	slices.SortFunc(found, func(a, b slotTransaction) int { return cmp.Compare(a.txid, b.txid) })
	return found, err
}

// scanSlot visits the messages of all that the slot has now.
func (s *Source) scanSlot(ctx context.Context, db *pgdb.DB, name string, inUse bool, visit func(*pgoutput.Message)) error {
	end, err := mark(ctx, db, s.Timeout)
	if err != nil {
		return err
	}
	stream, err := s.streamSlot(ctx, name, inUse)
	if err != nil {
		return err
	}
	defer stream.Close()
	var message pgoutput.Message
	for inside, reached := false, false; !reached; {
		frame, arrived, err := stream.Next(ctx)
		switch {
		case err != nil:
		case !arrived:
			err = stream.Fill(ctx, idleWait, 0)
		case frame.Data == nil:
			reached = !inside && lsn(frame.End) >= end
		default:
			if err := message.Decode(frame.Data); err != nil {
				return err
			}
			if message.Kind == pgoutput.Begin {
				inside, reached = true, lsn(message.LSN) >= end
			}
			inside = inside && message.Kind != pgoutput.Commit
			visit(&message)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// streamSlot starts where the slot was last confirmed.
func (s *Source) streamSlot(ctx context.Context, name string, inUse bool) (*replication.Stream, error) {
	conn, err := pgdb.Connect(ctx, s.Replicating(s.Timeout))
	if err != nil {
		return nil, err
	}
	starting, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	read := name
	if inUse {
		read = slot.TemporaryName()
		if _, err := slot.Copy(starting, conn.PgConn(), name, read, true); err != nil {
			return nil, errors.Join(err, conn.Close(starting))
		}
	}
	if _, err := sendUnconverted(starting, conn.PgConn()); err != nil {
		return nil, errors.Join(err, conn.Close(starting))
	}
	command := fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s')", slot.Bare(read), slot.Bare(name))
	return replication.Start(starting, conn.PgConn(), command, replication.Options{
		StatusEvery: s.Timeout / 4, Silence: s.Timeout << mostSilences, Largest: 64 << 10, Warn: func(string) {},
	})
}

// snapshotWithout returns a snapshot that sees each of the table's rows that now sees and the slot lacks.
func (s *Source) snapshotWithout(ctx context.Context, db *pgdb.DB, table outbox.Table, floor int64, now outbox.Snapshot, inSlot []slotTransaction) (outbox.Snapshot, error) {
	before := outbox.Snapshot{Xmax: inSlot[0].txid}
	// The slot lacks a transaction that is older than its position, or that wrote while the table was not published.
	lacking := map[uint64]bool{}
	err := db.Read(ctx, 40*s.Timeout, pgdb.Read{
		Query:     fmt.Sprintf(`SELECT txid::text::bigint, count(*) FROM %s WHERE txid >= $1::text::xid8 AND seq > $2::bigint GROUP BY txid`, table.Log()),
		Arguments: []any{fmt.Sprint(inSlot[0].txid), floor},
		Visit: func(rows pgx.Rows) error {
			var row slotTransaction
			if err := rows.Scan(&row.txid, &row.inserts); err != nil {
				return err
			}
			at, found := slices.BinarySearchFunc(inSlot, row.txid, func(t slotTransaction, txid uint64) int { return cmp.Compare(t.txid, txid) })
			if now.Sees(row.txid) && (!found || inSlot[at].inserts < row.inserts) {
				if before.Xmax = max(before.Xmax, row.txid+1); found {
					lacking[row.txid] = true
				}
			}
			return nil
		},
	})
	if err != nil {
		return before, err
	}
	var interleaved []uint64
	for _, transaction := range inSlot {
		if transaction.txid < before.Xmax && !lacking[transaction.txid] {
			interleaved = append(interleaved, transaction.txid)
		}
	}
	whole := withOpen(before.Xmax, now.Open)
	exact := withOpen(before.Xmax, slices.Concat(now.Open, interleaved))
	if len(interleaved) == 0 {
		return whole, nil
	}
	// If an unpublished row follows a published one of its aggregate, the backfill sends both, and the slot repeats the earlier one.
	overtakes, err := s.wouldOvertake(ctx, db, table, whole, exact, 40*s.Timeout)
	if overtakes {
		return whole, err
	}
	return exact, err
}

// withOpen returns the snapshot that sees the transactions below xmax, except the listed ones.
func withOpen(xmax uint64, open []uint64) outbox.Snapshot {
	open = slices.DeleteFunc(slices.Sorted(slices.Values(open)), func(txid uint64) bool { return txid >= xmax })
	return outbox.Snapshot{Xmin: slices.Min(append([]uint64{xmax}, open...)), Xmax: xmax, Open: open}
}

// wouldOvertake reports whether a row that exact sees follows a row of its aggregate that only whole sees.
func (s *Source) wouldOvertake(ctx context.Context, db *pgdb.DB, table outbox.Table, whole, exact outbox.Snapshot, timeout time.Duration) (overtakes bool, err error) {
	aggregate := "NULL"
	if table.Has(outbox.AggregateID) {
		aggregate = table.Column(outbox.AggregateID).SQL
	}
	sql := fmt.Sprintf(`
		SELECT EXISTS (
			SELECT FROM %[1]s
			WHERE %[2]s >= (SELECT min(seq) FROM (SELECT seq FROM %[5]s WHERE txid = ANY (ARRAY(SELECT pg_snapshot_xip($2::pg_snapshot))) OFFSET 0) hidden)
				AND pg_visible_in_snapshot(%[3]s, $1::pg_snapshot)
			GROUP BY %[4]s
			HAVING max(%[2]s) FILTER (WHERE pg_visible_in_snapshot(%[3]s, $2::pg_snapshot)) > min(%[2]s) FILTER (WHERE NOT pg_visible_in_snapshot(%[3]s, $2::pg_snapshot)))`,
		table.Name, table.Column(outbox.Seq).SQL, table.Column(outbox.TxID).SQL, "coalesce("+aggregate+"::text, '')", table.Log())
	err = db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(sql, whole.String(), exact.String()).QueryRow(func(row pgx.Row) error { return row.Scan(&overtakes) })
	})
	return overtakes, err
}

// planRepeats returns what a reset to the earliest point would send again: the backfill that it would plan, and then
// the slot up to the checkpoint. It reports false where the reset would replace the slot or begin a snapshot.
func (p *planner) planRepeats(ctx context.Context) (excerpt relay.Range, planned bool, err error) {
	if !p.Reset || p.From.Named != relay.Earliest || p.own == nil || p.own.Backfill != nil || p.Capture == Changes || p.own.Capture != p.Capture {
		return excerpt, false, nil
	}
	at := p.own.excerpt()
	if drift := p.adoptTables(ctx, p.db, &at, relay.Latest, false); drift != nil {
		return excerpt, false, nil //nolint:nilerr // After a gap, the rows are all that can be counted.
	}
	at.Stretch.Loose, at.Stretch.End, at.Stretch.EndSkip = true, at.LSN, at.Skip
	at.progress = progress{LSN: min(at.LSN, p.own.confirmed)}
	if p.Capture == Outbox {
		now, err := p.describeServer(ctx, p.db)
		if err == nil {
			err = p.planBackfill(ctx, p.db, &at, now.snapshot, relay.Earliest)
		}
		if err == nil {
			err = p.narrowBackfill(ctx, p.db, &at, true)
		}
		if err != nil {
			return excerpt, false, err
		}
	}
	return relay.Range{Position: at.encode()}, true, nil
}
