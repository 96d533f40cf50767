package snapshot

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// chunk is a changes.Chunk that waits for its marker.
type chunk struct {
	marker string
	paged  columns.PagedTable
	rows   []chunkRow
	byID   map[string]*chunkRow
	// again is how many keys of Scan.Again were read. If none were, remaining and more say what follows the chunk.
	again     int
	remaining position.KeyRange
	more      bool
}

type chunkRow struct {
	layout *rowchange.Layout
	// values is nil once a change has superseded the row.
	values relay.Row
}

func newChunk(marker string, paged columns.PagedTable, read changes.Chunk, again int) *chunk {
	c := &chunk{
		marker: marker, paged: paged, rows: make([]chunkRow, len(read.Rows)), byID: make(map[string]*chunkRow, len(read.Rows)),
		again: again, remaining: position.KeyRange{AfterKey: read.Reached, LastKey: read.Last}, more: read.More,
	}
	for i, values := range read.Rows {
		id, _ := read.Layout.ID(values) // A key is never NULL here.
		c.rows[i] = chunkRow{read.Layout, values}
		c.byID[id] = &c.rows[i]
	}
	return c
}

// supersede applies a change that the chunk's query did not see.
func (c *chunk) supersede(layout *rowchange.Layout, change rowchange.Change) {
	if change.Type == relay.ChangeTruncate {
		clear(c.rows)
		return
	}
	values := change.After
	if change.Type == relay.ChangeDelete {
		values = change.Before
	}
	id, _ := layout.ID(values) // A change with no key is rejected, and matches no row here.
	row := c.byID[id]
	if row == nil || row.values == nil {
		return
	}
	if change.Type != relay.ChangeUpdate || layout.Whole(values) {
		row.values = nil
		return
	}
	// The update left out a large value that only the chunk has, so the row is still sent, brought up to date.
	merged := slices.Clone(values)
	for i := range merged {
		merged[i].Text = slices.Clone(merged[i].Text)
	}
	layout.Complete(merged, row.layout, row.values)
	*row = chunkRow{layout, merged}
}

// Postgres implements Database.
type Postgres struct {
	Conn    *server.Conn
	Scanner *changes.Scanner
}

// Table implements Database.
func (p Postgres) Table(ctx context.Context, listed config.Table) (changes.Table, error) {
	table, err := p.Scanner.Catalog.Table(ctx, listed.Name.SQL())
	if err != nil {
		return table, err
	}
	return table, table.Refusal()
}

// ReadChunk implements Database.
func (p Postgres) ReadChunk(ctx context.Context, paged columns.PagedTable, selected changes.Range) (changes.Chunk, error) {
	read, err := paged.Read(ctx, p.Scanner, selected)
	if pgdb.Code(err) == "42703" {
		//nolint:errorlint // A column that was dropped just now needs no operator, so the error must not count as a misconfiguration.
		return read, fmt.Errorf("table %s changed while it was being read: %v", paged.Table.Name, err)
	}
	return read, err
}

// CommitMarker implements Database.
func (p Postgres) CommitMarker(ctx context.Context, content string) error {
	return p.Conn.CommitMarker(ctx, content)
}

var (
	rowsMetric    = relay.Metric{Name: "relay_snapshot_rows", Help: "Rows that the route's snapshot or backfill has read so far."}
	runningMetric = relay.Metric{Name: "relay_snapshot_running", Help: "1 until the route's snapshot or backfill has read its last row."}
)

// Meter shows in the metrics and the log how far a snapshot or a backfill has got.
type Meter struct {
	options relay.ReadOptions
	logging rate.Sometimes
}

// NewMeter uses the options' Log and Report.
func NewMeter(options relay.ReadOptions) *Meter {
	return &Meter{options: options, logging: rate.Sometimes{Interval: 10 * time.Second}}
}

// Show takes the planner's estimate of the table's rows, or 0.
func (m *Meter) Show(table string, rows, estimate int64, more bool) {
	m.options.Report(rowsMetric, float64(rows))
	if !more {
		m.options.Report(runningMetric, 0)
		if rows > 0 {
			m.options.Log.Info("the snapshot has been read", "rows", rows)
		}
		return
	}
	m.options.Report(runningMetric, 1)
	m.logging.Do(func() {
		log := m.options.Log.With("table", table, "rows", rows)
		if estimate > 0 {
			log = log.With("table_rows_estimate", estimate)
		}
		log.Info("reading the snapshot")
	})
}
