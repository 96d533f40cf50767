package wal

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// planBackfill takes a snapshot that sees the transactions that the slot will not give.
func (s *Source) planBackfill(ctx context.Context, db *pgdb.DB, at *position, snapshot string, point relay.Point) error {
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil {
		return err
	}
	if !table.Pageable {
		if s.Backfill && point == relay.Earliest {
			at.Backfill = &backfill{}
		}
		return nil
	}
	extent, err := table.Measure(ctx, db, s.Timeout)
	if at.Origin, at.Floor = table.Origin, cmp.Or(at.Floor, extent.Floor); point == relay.Earliest {
		at.Backfill = &backfill{Snapshot: snapshot, High: extent.High}
	}
	return err
}

// backfiller sends the outbox rows that are older than the slot, before anything in it.
type backfiller struct {
	*reader
	pager   *outbox.Pager
	scanner *changes.Scanner
	meter   meter
}

func (b *backfiller) page(ctx context.Context) (events []*relay.Event, err error) {
	progress, read, more := b.at.Backfill, b.pageByKey, false
	if progress.Snapshot != "" {
		read = b.pageBySeq
	}
	if events, more, err = read(ctx, progress); err != nil {
		return nil, err
	}
	progress.Rows += int64(len(events))
	b.meter.show(b.options, b.at.Tables[0].Name, progress.Rows, 0, more)
	if !more {
		b.at.Backfill = nil
	}
	return events, nil
}

func (b *backfiller) pageBySeq(ctx context.Context, progress *backfill) ([]*relay.Event, bool, error) {
	span := outbox.Span{First: outbox.NoSeq, Last: progress.High}
	if progress.After != nil {
		span.First = *progress.After + 1
	}
	return b.pageOfSpan(ctx, progress, span)
}

func (b *backfiller) pageOfSpan(ctx context.Context, progress *backfill, span outbox.Span) ([]*relay.Event, bool, error) {
	if b.pager == nil {
		table, err := outbox.Describe(ctx, b.db, b.source.spec(), b.source.Timeout)
		if err != nil {
			return nil, false, err
		}
		b.pager = outbox.NewPager(b.db, table, b.source.Limits, b.options, relay.PhaseBackfill)
	}
	selection := outbox.Selection{New: progress.Snapshot, Floor: outbox.NoSeq}
	if b.at.Floor != nil {
		selection.Floor = *b.at.Floor
	}
	events, through, err := b.pager.Page(ctx, selection, span)
	progress.After = &through
	return events, through < span.Last, err
}

// pageByKey cannot tell the rows that the slot has too, or their order.
func (b *backfiller) pageByKey(ctx context.Context, progress *backfill) ([]*relay.Event, bool, error) {
	if b.scanner == nil {
		b.scanner = &changes.Scanner{Catalog: b.catalog, Limits: b.source.Limits, Bytes: b.options.BatchBytes}
	}
	table, err := b.catalog.Table(ctx, b.source.Tables[0].Name.SQL())
	if err == nil && len(table.Key) == 0 {
		err = relay.Misconfigured.Wrap(fmt.Errorf("table %s needs a primary key to be backfilled; add one, "+
			"or give up its older rows: remove the key backfill, and run `relay checkpoint reset ROUTE --to earliest`", table.Name))
	}
	if err != nil {
		return nil, false, err
	}
	described, err := outbox.Describe(ctx, b.db, b.source.spec(), b.source.Timeout)
	if err != nil {
		return nil, false, err
	}
	unused := func(column string) bool { return !described.Layout.Sends(column) }
	b.scanner.Naming = described.Layout.Naming()
	chunk, err := b.scanner.Read(ctx, table, unused, changes.Range{After: progress.AfterKey, Last: progress.LastKey})
	if err != nil {
		return nil, false, err
	}
	layout, now := newQueriedLayout(described, chunk.Layout.Columns), time.Now().UTC()
	events := make([]*relay.Event, len(chunk.Rows))
	for i, row := range chunk.Rows {
		key := chunk.Layout.Values(row, table.Key)
		fallback := func() (string, time.Time) { return dedupe.EventID(append(key, b.at.Database, table.Name)...), now }
		sequence := relay.AppendSequence(nil, b.options.Generation, relay.PhaseBackfill, uint64(progress.Rows)+uint64(i), 0)
		events[i] = layout.event(row, fallback, sequence, keyMark(table.OID, 0, strings.Join(key, "\x00")), b.source.Limits.EventSize)
		// A stub with a copy of its row may go to a dead-letter target, so its reason quotes no column that is not mapped.
		if defect := events[i].Err(); defect != nil && (lacksCopy(events[i]) || !slices.ContainsFunc(table.Key, unused)) {
			events[i].SetFault(fmt.Errorf("row %.200q of %s: %w", key, table.Name, defect))
		}
		b.referToRow(events[i], table, chunk.Layout, row)
		progress.AfterKey = key
	}
	progress.LastKey = chunk.Last
	return events, chunk.More, nil
}

// keyMark identifies a row that was read by a query, whose place in the WAL a
// restart would change. No commit's LSN has the top bit set.
func keyMark(table uint32, scan lsn, key string) relay.Mark {
	input := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(make([]byte, 0, 64), table), uint64(scan))
	sum := sha256.Sum256(append(input, key...))
	return relay.Mark{Major: binary.BigEndian.Uint64(sum[:]) | 1<<63, Minor: binary.BigEndian.Uint64(sum[8:])}
}

var (
	snapshotRowsMetric    = relay.Metric{Name: "relay_snapshot_rows", Help: "Rows that the route's snapshot or backfill has read so far."}
	snapshotRunningMetric = relay.Metric{Name: "relay_snapshot_running", Help: "1 until the route's snapshot or backfill has read its last row."}
)

// meter shows how far a snapshot or a backfill has got.
type meter struct{ logged time.Time }

// show takes the planner's estimate of the table's rows, or 0.
func (m *meter) show(options relay.ReadOptions, table string, rows, estimate int64, more bool) {
	options.Report(snapshotRowsMetric, float64(rows))
	if !more {
		if options.Report(snapshotRunningMetric, 0); rows > 0 {
			options.Log.Info("the snapshot has been read", "rows", rows)
		}
		return
	}
	options.Report(snapshotRunningMetric, 1)
	if time.Since(m.logged) > 10*time.Second {
		m.logged = time.Now()
		log := options.Log.With("table", table, "rows", rows)
		if estimate > 0 {
			log = log.With("table_rows_estimate", estimate)
		}
		log.Info("reading the snapshot")
	}
}
