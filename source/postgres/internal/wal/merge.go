package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/replication"
)

// merge is a backfill after a gap in the publication. The table then has rows that the slot lacks, the slot may have
// events whose rows were deleted, and either can be the earlier. So before each of the slot's events, the reader sends
// the rows with a lower seq that the slot lacks. All events of a merge take their sequence from seq, as a backfill's do.
// The gap has raised the route's generation, so those sequences are higher than any that was sent before.
type merge struct {
	// Spans has the rows that the slot lacks and that have not been sent, in ascending order.
	Spans []outbox.Span `json:"spans"`
	// Before is where the merge ends. Every unpublished row was committed before it.
	Before lsn `json:"before"`
	// Renumbered is set if the outbox replaced a table and has none of its rows. That table's events then go first, whatever their seq.
	Renumbered bool `json:"renumbered,omitempty"`
	// Changes counts the slot's changes that were read. It orders the events that seq does not.
	Changes uint32 `json:"changes,omitempty"`
}

// merging returns nil unless a merge is in progress.
func (p *progress) merging() *merge {
	if p.Backfill == nil {
		return nil
	}
	return p.Backfill.Merge
}

// hasPublicationGap compares the publication with the route's checkpoint, or with the slot's record if the route has not run.
func (s *Source) hasPublicationGap(ctx context.Context, db *pgdb.DB, route string) (bool, error) {
	var at position
	var stored string
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT coalesce((SELECT position::text FROM relay.routes WHERE route = $1), '')`, route).Scan(&stored)
	})
	if err != nil || s.Capture != Outbox {
		return false, err
	}
	if at, err = parsePosition(relay.Position(stored)); err != nil {
		made, err := s.recordedBirth(ctx, db, route)
		if err != nil || made.slot == "" {
			return false, err
		}
		at.plan, at.Slot = made.plan, made.slot
	}
	if err = s.adoptTables(ctx, db, &at, relay.Latest, false); needsRepair(err) {
		return errors.Is(err, relay.ErrGap), nil
	}
	return false, err
}

// rowKey tells a row from one of a replaced table that had the same seq.
type rowKey struct {
	seq  int64
	txid uint64
}

func (k rowKey) compare(other rowKey) int {
	return cmp.Or(cmp.Compare(k.seq, other.seq), cmp.Compare(k.txid, other.txid))
}

// planMerge makes the position's backfill a merge, if the slot reaches back to a time when the outbox was not published.
func (s *Source) planMerge(ctx context.Context, db *pgdb.DB, at *position, now outbox.Snapshot, inUse bool) (merged bool, err error) {
	planned := &merge{}
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT coalesce(max((plan->>'unpublished_before')::pg_lsn) - '0/0', 0) FROM relay.slots WHERE slot = $1`, at.Slot).
			Scan((*uint64)(&planned.Before))
	})
	if err != nil || planned.Before <= at.LSN {
		return false, err
	}
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil {
		return false, err
	}
	inSlot, lastOfReplaced, err := s.listRows(ctx, db, at, table, now, inUse)
	if err != nil {
		return false, explain(at.Slot, err)
	}
	floor, after := *cmp.Or(at.Floor, new(int64(outbox.NoSeq))), *cmp.Or(at.Backfill.After, new(int64(outbox.NoSeq)))
	planned.Renumbered = lastOfReplaced != 0
	inSpan := false
	err = db.Read(ctx, 40*s.Timeout, pgdb.Read{
		Query:     fmt.Sprintf(`SELECT seq::bigint, txid::text::bigint FROM %s WHERE seq > $1::bigint AND seq <= $2::bigint ORDER BY 1`, table.Log()),
		Arguments: []any{after, at.Backfill.High},
		Visit: func(rows pgx.Rows) error {
			var row rowKey
			if err := rows.Scan(&row.seq, &row.txid); err != nil {
				return err
			}
			if row.seq > floor && row.txid <= lastOfReplaced {
				planned.Renumbered = false
			}
			switch _, found := slices.BinarySearchFunc(inSlot, row, rowKey.compare); {
			case found:
				inSpan = false
			case inSpan:
				planned.Spans[len(planned.Spans)-1].Last = row.seq
			default:
				planned.Spans, inSpan = append(planned.Spans, outbox.Span{First: row.seq, Last: row.seq}), true
			}
			return nil
		},
	})
	at.Backfill.Merge = planned
	return true, err
}

// listRows returns the sorted keys of the rows that the slot has, and the highest txid among those of a table that the outbox replaced.
func (s *Source) listRows(ctx context.Context, db *pgdb.DB, at *position, table outbox.Table, now outbox.Snapshot, inUse bool) (keys []rowKey, lastOfReplaced uint64, err error) {
	var txid uint64
	seqColumns := map[uint32]int{}
	err = s.scanSlot(ctx, db, at.Slot, inUse, func(message *pgoutput.Message) {
		switch message.Kind {
		case pgoutput.Begin:
			txid = now.Widen(message.XID)
		case pgoutput.Describe:
			relation := message.Relation
			if delete(seqColumns, relation.ID); at.listed(relation) >= 0 {
				seqColumns[relation.ID] = slices.IndexFunc(relation.Columns, func(column pgoutput.Column) bool { return column.Name == table.Column(outbox.Seq).Name })
			}
		case pgoutput.Insert:
			column, listed := seqColumns[message.Table]
			if seq, ok := seqAt(message, column); listed && ok {
				keys = append(keys, rowKey{seq, txid})
			}
			if listed && message.Table != at.Tables[0].OID {
				lastOfReplaced = max(lastOfReplaced, txid)
			}
		default:
		}
	})
	slices.SortFunc(keys, rowKey.compare)
	return keys, lastOfReplaced, err
}

func seqAt(message *pgoutput.Message, column int) (seq int64, ok bool) {
	if column < 0 || column >= len(message.New) {
		return 0, false
	}
	seq, err := strconv.ParseInt(string(message.New[column].Text), 10, 64)
	return seq, err == nil
}

// mergedSeq reports false for a change that has no place among the outbox's rows.
func (c *outboxCapture) mergedSeq(message *pgoutput.Message) (seq int64, ok bool) {
	layout := c.layouts[message.Table]
	if message.Kind != pgoutput.Insert || layout == nil || c.at.merging().Renumbered && message.Table != c.at.Tables[0].OID {
		return 0, false
	}
	return seqAt(message, layout.seq)
}

func (c *outboxCapture) appendSequence(buffer []byte, message *pgoutput.Message, at place) []byte {
	merging := c.at.merging()
	if merging == nil {
		return at.appendSequence(buffer)
	}
	if seq, ok := c.mergedSeq(message); ok {
		return relay.AppendSequence(buffer, at.generation, relay.PhaseBackfill, uint64(seq), 0)
	}
	return relay.AppendSequence(buffer, at.generation, relay.PhaseBackfill, 0, merging.Changes)
}

// endsMerge reports whether a place lies past a merge that is in progress. All the remaining rows are then due.
func (r *reader) endsMerge(at place) bool {
	merging := r.at.merging()
	if merging == nil || at.commit < merging.Before && (r.at.Stretch == nil || !r.at.Stretch.excludes(at)) {
		return false
	}
	r.rowsDue = new(int64(math.MaxInt64))
	return true
}

// followsRows reports whether rows are due before a change of the slot's.
func (r *reader) followsRows(message *pgoutput.Message) bool {
	capture, ofOutbox := r.capture.(*outboxCapture)
	if !ofOutbox {
		return false
	}
	spans := r.at.merging().Spans
	seq, ok := capture.mergedSeq(message)
	if !ok || len(spans) == 0 || spans[0].First >= seq {
		return false
	}
	r.rowsDue = new(seq - 1)
	return true
}

// putBack ends the batch, and leaves the frame for a later one.
func (r *reader) putBack(frame replication.Frame, batch *collector) {
	batch.full, r.unread = true, &frame
}

// pageOfMerge returns the next of the rows that are due.
func (b *backfiller) pageOfMerge(ctx context.Context) ([]*relay.Event, error) {
	progress, due := b.at.Backfill, *b.rowsDue
	merging := progress.Merge
	// An excerpt may end below the last span.
	if len(merging.Spans) > 0 && merging.Spans[0].First > progress.High {
		merging.Spans = nil
	}
	if len(merging.Spans) == 0 || merging.Spans[0].First > due {
		if b.rowsDue = nil; due == math.MaxInt64 {
			b.at.Backfill = nil
			b.meter.show(b.options, b.at.Tables[0].Name, progress.Rows, 0, false)
		}
		return nil, nil
	}
	span := &merging.Spans[0]
	// A reset to a time begins above the first rows.
	if progress.After != nil && *progress.After >= span.First {
		if span.First = *progress.After + 1; span.First > span.Last {
			merging.Spans = merging.Spans[1:]
		}
		return nil, nil
	}
	events, _, err := b.pageOfSpan(ctx, progress, outbox.Span{First: span.First, Last: min(span.Last, due, progress.High)})
	if err != nil {
		return nil, err
	}
	if span.First = *progress.After + 1; span.First > span.Last {
		merging.Spans = merging.Spans[1:]
	}
	progress.Rows += int64(len(events))
	b.meter.show(b.options, b.at.Tables[0].Name, progress.Rows, 0, true)
	return events, nil
}
