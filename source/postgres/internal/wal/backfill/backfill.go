// Package backfill sends the outbox rows that a slot does not have.
//
// Usually those are the rows that are older than the slot, and they go before anything in it.
//
// After a gap in the publication the backfill is a merge. The table then has rows that the slot lacks, the slot may have
// events whose rows were deleted, and either can be the earlier. So before each of the slot's events, the reader sends
// the rows with a lower seq that the slot lacks. All events of a merge take their sequence from seq, as a backfill's do.
// The gap has raised the route's generation, so those sequences are higher than any that was sent before.
package backfill

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/snapshot"
)

// Options are what a backfill needs from its reader.
type Options struct {
	Conn    *server.Conn
	Scanner *changes.Scanner
	Read    relay.ReadOptions
	// Plan is the position's.
	Plan position.Plan
	// Progress is the position's. From now on only the backfill changes it.
	Progress *position.Backfill
	// Seq returns the seq of a row that a change of the stream inserts into the outbox, and false for any other change.
	Seq        func(change *pgoutput.Message) (int64, bool)
	ReferToRow position.RowReferrer
}

// Backfill is for one goroutine.
type Backfill struct {
	options  Options
	conn     *server.Conn
	progress *position.Backfill
	meter    *snapshot.Meter
	// pager is made on first use.
	pager *pager.Spans
	// dueThrough, unless it is nil, is the seq up to which a merge must send rows before the stream goes on.
	dueThrough *int64
}

// allRows is the dueThrough of a merge that is ending.
const allRows = math.MaxInt64

// New does not query.
func New(options Options) *Backfill {
	return &Backfill{options: options, conn: options.Conn, progress: options.Progress, meter: snapshot.NewMeter(options.Read)}
}

// Progress is what the position stores. It is nil once the backfill is over.
func (b *Backfill) Progress() *position.Backfill { return b.progress }

// Due reports whether Page must be called before the stream is read any further.
func (b *Backfill) Due() bool {
	return b.progress != nil && (b.progress.Merge == nil || b.dueThrough != nil)
}

// Page returns the next rows that are due, and moves Progress past them.
func (b *Backfill) Page(ctx context.Context) (events []*relay.Event, err error) {
	progress := b.progress
	var more bool
	switch {
	case progress.Merge != nil:
		return b.pageOfMerge(ctx)
	case progress.Snapshot == "":
		events, more, err = b.pageByKey(ctx)
	case progress.After == nil:
		events, more, err = b.pageBySeq(ctx, rowset.Span{First: rowset.NoSeq, Last: progress.High})
	default:
		events, more, err = b.pageBySeq(ctx, rowset.Span{First: *progress.After + 1, Last: progress.High})
	}
	if err != nil {
		return nil, err
	}
	b.count(len(events), more)
	return events, nil
}

// count adds rows to the progress, and ends the backfill unless there are more.
func (b *Backfill) count(rows int, more bool) {
	b.progress.Rows += int64(rows)
	b.meter.Show(b.options.Plan.Tables[0].Name, b.progress.Rows, 0, more)
	if !more {
		b.progress = nil
	}
}

func (b *Backfill) pageBySeq(ctx context.Context, span rowset.Span) (events []*relay.Event, more bool, err error) {
	if b.pager == nil {
		table, err := b.conn.DescribeOutbox(ctx)
		if err != nil {
			return nil, false, err
		}
		b.pager = pager.NewSpans(nil, table, b.conn.Config.Limits, b.options.Read, relay.PhaseBackfill)
	}
	events, through, err := b.pager.Page(ctx, rowset.Selection{New: b.progress.Snapshot, Floor: b.options.Plan.SeqFloor()}, span)
	b.progress.After = &through
	return events, through < span.Last, err
}

// pageByKey is for an outbox without seq and txid. It cannot tell which rows the slot has too, or their order.
func (b *Backfill) pageByKey(ctx context.Context) (events []*relay.Event, more bool, err error) {
	progress := b.progress
	table, err := b.options.Scanner.Catalog.Table(ctx, b.conn.Config.Tables[0].Name.SQL())
	if err != nil {
		return nil, false, err
	}
	if len(table.Key) == 0 {
		return nil, false, relay.Misconfigured.Wrap(fmt.Errorf("table %s needs a primary key to be backfilled; add one, "+
			"or give up its older rows: remove the key backfill, and run `relay checkpoint reset ROUTE --to earliest`", table.Name))
	}
	described, err := b.conn.DescribeOutbox(ctx)
	if err != nil {
		return nil, false, err
	}
	selected := changes.Range{After: progress.AfterKey, Last: progress.LastKey}
	chunk, layout, err := capture.ReadOutboxChunk(ctx, b.options.Scanner, described, table, selected)
	if err != nil {
		return nil, false, err
	}
	keyIsSent := !slices.ContainsFunc(table.Key, func(column string) bool { return !described.Layout.Sends(column) })
	now := time.Now().UTC()
	events = make([]*relay.Event, len(chunk.Rows))
	for i, row := range chunk.Rows {
		key := chunk.Layout.Values(row, table.Key)
		fallback := func() (string, time.Time) {
			return dedupe.EventID(append(key, b.options.Plan.Database, table.Name)...), now
		}
		sequence := relay.AppendSequence(nil, b.options.Read.Generation, relay.PhaseBackfill, uint64(progress.Rows)+uint64(i), 0)
		mark := position.KeyMark(table.OID, 0, strings.Join(key, "\x00"))
		event := layout.Event(row, fallback, sequence, mark, b.conn.Config.Limits.EventSize)
		// A stub with a copy of its row may go to a dead-letter target, so its error quotes no column that is not sent.
		if event.Fault != nil && (keyIsSent || position.LacksCopy(event)) {
			event.SetFault(fmt.Errorf("row %.200q of %s: %w", key, table.Name, event.Err()))
		}
		b.options.ReferToRow(event, table, chunk.Layout, row)
		events[i] = event
		progress.AfterKey = key
	}
	progress.LastKey = chunk.Last
	return events, chunk.More, nil
}

// The remaining methods are only for a merge that is in progress.

// Interrupts makes rows due if they must be sent before the stream goes on to a place, and reports whether it did.
// The change is the one at that place, or nil between transactions.
func (b *Backfill) Interrupts(at position.Place, change *pgoutput.Message) bool {
	merge := b.progress.Merge
	if at.Commit >= merge.Before || b.options.Plan.Range.Excludes(at) {
		b.dueThrough = new(int64(allRows))
		return true
	}
	if change == nil || len(merge.Spans) == 0 {
		return false
	}
	seq, hasSeq := b.seqOf(change)
	if !hasSeq || seq <= merge.Spans[0].First {
		return false
	}
	b.dueThrough = new(seq - 1)
	return true
}

// Merge gives the events of one of the stream's changes their sequence in the merge.
func (b *Backfill) Merge(events []*relay.Event, change *pgoutput.Message) {
	merge := b.progress.Merge
	generation := b.options.Read.Generation
	for _, event := range events {
		if seq, hasSeq := b.seqOf(change); hasSeq {
			event.Sequence = string(relay.AppendSequence(nil, generation, relay.PhaseBackfill, uint64(seq), 0))
		} else {
			event.Sequence = string(relay.AppendSequence(nil, generation, relay.PhaseBackfill, 0, merge.Changes))
		}
	}
	merge.Changes++
}

// seqOf reports false for a change that has no place among the outbox's rows.
func (b *Backfill) seqOf(change *pgoutput.Message) (int64, bool) {
	if b.progress.Merge.Renumbered && change.Table != b.options.Plan.Tables[0].OID {
		return 0, false
	}
	return b.options.Seq(change)
}

func (b *Backfill) pageOfMerge(ctx context.Context) (events []*relay.Event, err error) {
	progress := b.progress
	merge := progress.Merge
	due := *b.dueThrough
	// A range may end below the last span.
	if len(merge.Spans) > 0 && merge.Spans[0].First > progress.High {
		merge.Spans = nil
	}
	if len(merge.Spans) == 0 || merge.Spans[0].First > due {
		b.dueThrough = nil
		if due == allRows {
			b.count(0, false)
		}
		return nil, nil
	}
	span := &merge.Spans[0]
	// After a reset to a time, the backfill begins above the first rows.
	if progress.After == nil || *progress.After < span.First {
		events, _, err = b.pageBySeq(ctx, rowset.Span{First: span.First, Last: min(span.Last, due, progress.High)})
		if err != nil {
			return nil, err
		}
		b.count(len(events), true)
	}
	span.First = *progress.After + 1
	if span.First > span.Last {
		merge.Spans = merge.Spans[1:]
	}
	return events, nil
}
