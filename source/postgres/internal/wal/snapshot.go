package wal

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

const (
	// mostAgain bounds scan.Again. Past it, the table is read anew.
	mostAgain, againPerChunk = 1000, 50
	chunkRetryPause          = 100 * time.Millisecond
)

// snapshotter weaves the tables' rows into the stream, a chunk at a time.
//
// It reads a chunk, then commits a marker. Until the marker comes round, each
// change that the chunk's snapshot did not see replaces the row that it touches.
// What is left is then true as of the marker, and is sent in its place. So no
// row's events ever go back in time, and no transaction outlasts a query.
type snapshotter struct {
	*reader
	scanner *changes.Scanner
	meter   meter
	// seen is the latest chunk's snapshot, used or not.
	seen outbox.Snapshot
	// waiting is when chunks began to be put off, and retry when the next may be read.
	waiting, retry time.Time

	chunk  *chunk
	unsent unsentRows
}

// chunk is a changes.Chunk that waits for its marker.
type chunk struct {
	marker string
	table  changes.Table
	rows   []chunkRow
	byID   map[string]*chunkRow
	// again is how many of scan.Again were read. If none, reached is the range's progress.
	again   int
	reached keyRange
	more    bool
}

type chunkRow struct {
	layout *rowchange.Layout
	values relay.Row // nil once superseded
}

func newSnapshotter(ctx context.Context, r *reader) (*snapshotter, error) {
	if err := r.streamedFromNow(ctx); err != nil {
		return nil, err
	}
	unsent, err := r.loadUnsentRows(ctx)
	return &snapshotter{reader: r, unsent: unsent, scanner: &changes.Scanner{Catalog: r.catalog, Limits: r.source.Limits, Bytes: r.options.BatchBytes}}, err
}

// readChunk does nothing while a chunk is out. If streamed transactions are not
// visible yet, it keeps the stream waiting for a while, or there would always be new ones.
func (s *snapshotter) readChunk(ctx context.Context) error {
	if s.chunk != nil || time.Now().Before(s.retry) {
		return nil
	}
	for began := time.Now(); ; {
		if err := s.tryChunk(ctx); err != nil || s.chunk != nil || s.seen.Xmin < s.at.Scan.NotBefore {
			return err
		}
		if time.Since(began) > max(time.Second/2, began.Sub(s.waiting)/2) || !backoff.Sleep(ctx, chunkRetryPause) {
			return ctx.Err()
		}
	}
}

func (s *snapshotter) tryChunk(ctx context.Context) error {
	progress, at := s.at.Scan, s.current()
	listed, stored := s.source.Tables[at], s.at.Tables[at]
	table, err := s.catalog.Table(ctx, listed.Name.SQL())
	if err == nil {
		err = table.Refusal()
	}
	if err != nil {
		return err
	}
	table = listed.pagedBy(table, stored)
	if progress.Table != stored.OID || !slices.Equal(progress.Key, table.Key) || progress.Order != table.Order {
		s.startTable(stored.OID, table.Key, table.Order)
	}
	if table.IsByLocation() {
		return s.tryKeylessChunk(ctx, listed, table, stored)
	}
	selected := changes.Range{After: progress.AfterKey, Last: progress.LastKey, Keys: progress.Again[:min(len(progress.Again), againPerChunk)]}
	read, err := listed.readRows(ctx, s.scanner, table, stored, selected)
	if err == nil && read.More && len(selected.Keys) > 1 {
		selected.Keys = selected.Keys[:1]
		read, err = listed.readRows(ctx, s.scanner, table, stored, selected)
	}
	if err != nil || !s.usable(read.Snapshot) {
		return explainRead(table, err)
	}
	s.chunk = newChunk(rand.Text(), table, read, selected)
	return commitMarker(ctx, s.db, s.source.Timeout, s.chunk.marker)
}

func explainRead(table changes.Table, err error) error {
	if pgdb.Code(err) == "42703" {
		// Not wrapped, since a column that was dropped just now needs no operator.
		return fmt.Errorf("table %s changed while it was being read: %v", table.Name, err) //nolint:errorlint // See above.
	}
	return err
}

// current returns the index of the table that is being read, or else of the next.
func (s *snapshotter) current() int {
	at := slices.IndexFunc(s.at.Tables, func(table storedTable) bool { return table.Pending && table.OID == s.at.Scan.Table })
	if at < 0 {
		return s.at.firstPending()
	}
	return at
}

func (s *snapshotter) startTable(oid uint32, key []string, order string) {
	before := *s.at.Scan
	*s.at.Scan = scan{Began: before.Began, NotBefore: before.NotBefore, Unseen: before.Unseen, Rows: before.Rows, Table: oid, Key: key, Order: order}
	if before.Table == oid {
		s.at.Scan.Began++ // Its rows are sent a second time.
	}
}

// usable reports whether a snapshot has all that the stream has already passed.
// A commit that waits for a synchronous standby is decoded before it is visible.
func (s *snapshotter) usable(snapshot outbox.Snapshot) bool {
	progress := s.at.Scan
	s.seen, progress.Unseen = snapshot, slices.DeleteFunc(progress.Unseen, snapshot.Sees)
	if len(progress.Unseen) == 0 && snapshot.Xmin >= progress.NotBefore {
		s.waiting, progress.NotBefore = time.Time{}, 0
		return true
	}
	if s.retry = time.Now().Add(chunkRetryPause); s.waiting.IsZero() {
		s.waiting = time.Now()
	} else if time.Since(s.waiting) > 10*time.Second {
		s.waiting = time.Now()
		s.options.Log.Warn("the snapshot is waiting for a transaction to end", "xid", append(slices.Clone(progress.Unseen), snapshot.Xmin)[0])
	}
	return false
}

func newChunk(marker string, table changes.Table, read changes.Chunk, selected changes.Range) *chunk {
	c := &chunk{
		marker: marker, table: table, rows: make([]chunkRow, len(read.Rows)), byID: make(map[string]*chunkRow, len(read.Rows)),
		again: len(selected.Keys), reached: keyRange{read.Reached, read.Last}, more: read.More,
	}
	for i, values := range read.Rows {
		id, _ := read.Layout.ID(values) // A key is never NULL here.
		c.rows[i], c.byID[id] = chunkRow{read.Layout, values}, &c.rows[i]
	}
	return c
}

// observe is told of every change that is streamed.
func (s *snapshotter) observe(table uint32, layout *rowchange.Layout, change rowchange.Change, at place) {
	progress := s.at.Scan
	if change.Type == relay.ChangeTruncate {
		s.noteTruncate(table, at.xid)
	}
	// A row that moves may leave the part that is yet to be read before anyone has had all of it.
	if change.Type == relay.ChangeInsert && table == progress.Table && !layout.Whole(change.After) {
		key := layout.Values(change.After, progress.Key)
		if progress.Again = append(progress.Again, key); key == nil || len(progress.Again) > mostAgain {
			s.startTable(progress.Table, progress.Key, progress.Order)
			s.chunk = nil
		}
	}
	// The stream gives only the low half of a transaction's id.
	xid := s.seen.Xmax + uint64(int32(at.xid-uint32(s.seen.Xmax)))
	if s.seen.Sees(xid) {
		return
	}
	if len(progress.Unseen) == 0 || progress.Unseen[len(progress.Unseen)-1] != xid {
		progress.Unseen = append(progress.Unseen, xid)
	}
	switch {
	case s.chunk == nil || table != progress.Table:
	case s.chunk.table.IsByLocation():
		s.chunk = nil // The change does not say which of the chunk's rows it touched, so the chunk is read again.
	default:
		s.chunk.supersede(layout, change)
	}
}

func (c *chunk) supersede(layout *rowchange.Layout, change rowchange.Change) {
	if change.Type == relay.ChangeTruncate {
		clear(c.rows)
		return
	}
	values := change.After
	if change.Type == relay.ChangeDelete {
		values = change.Before
	}
	id, _ := layout.ID(values) // Without one, the change is rejected.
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

func (s *snapshotter) awaits(message *pgoutput.Message) bool {
	return s.chunk != nil && message.Kind == pgoutput.Logical && string(message.Prefix) == markerPrefix && string(message.Content.Text) == s.chunk.marker
}

// finishChunk returns the chunk's events, and moves the position past them.
func (s *snapshotter) finishChunk(marker place) []*relay.Event {
	c, progress, stored := s.chunk, s.at.Scan, &s.at.Tables[s.current()]
	scanID := strconv.FormatUint(uint64(marker.generation), 10) + "/" + progress.Began.String()
	events := make([]*relay.Event, 0, len(c.rows))
	for i, row := range c.rows {
		if row.values == nil {
			continue
		}
		change := rowchange.Change{Type: relay.ChangeSnapshot, After: row.values}
		event := marker.plus(i).stamp(row.layout.Event(change, s.source.Limits.EventSize))
		// With a hidden key, a restart reads the table anew, and the key that events carry may not be unique.
		if c.again == 0 && !pagedByHiddenKey(c.table) {
			// A chunk that is read again after a restart has another marker.
			name := event.AggregateID
			if c.table.IsByLocation() {
				name = progress.Files + " " + strings.Join(row.layout.Values(row.values, c.table.Key), " ")
			}
			event.ID = dedupe.EventID(scanID, event.AggregateType, name, string(event.Payload))
			event.Mark = keyMark(progress.Table, progress.Began, name)
		}
		if !pagedByHiddenKey(c.table) {
			s.referToRow(event, c.table, row.layout, row.values)
			s.unsent.note(event.Ref())
		}
		events = s.source.appendChange(events, event, row.layout, change, marker.plus(i), s.options.Changes)
	}
	s.chunk, progress.Again, progress.Rows = nil, progress.Again[c.again:], progress.Rows+int64(len(c.rows))
	if c.again == 0 {
		progress.keyRange, progress.Passed = c.reached, !c.more
	}
	if progress.Passed && len(progress.Again) == 0 {
		stored.StreamedAfter, stored.Truncated = "", false
		if stored.Pending, s.planText = false, ""; s.at.firstPending() < 0 {
			s.at.Scan = nil
		}
	}
	s.meter.show(s.options, stored.Name, progress.Rows, c.table.Rows, s.at.Scan != nil)
	return events
}
