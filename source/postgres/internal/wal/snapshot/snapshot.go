// Package snapshot sends the existing rows of captured tables among the stream's changes, a chunk at a time.
//
// It reads a chunk, then commits a marker. Until the marker arrives in the stream, each change that the chunk's query
// did not see replaces the row that it touches. What is left is then true as of the marker, and is sent in the marker's
// place. So no row's events ever go back in time, and no transaction outlasts a query.
//
// A consumer cannot tell a repeated row of a table without a key from an identical row. So that table's snapshot leaves out
// the rows that the stream has. An update writes a new row version, so the others stay at one ctid and can be paged through.
package snapshot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

const (
	// maxAgain bounds Scan.Again. Past it, the table is read from its start.
	maxAgain      = 1000
	againPerChunk = 50
	retryPause    = 100 * time.Millisecond
)

// Database is all that a snapshot needs of Postgres.
type Database interface {
	// Table describes a table as it is today, and refuses one whose changes cannot be published.
	Table(ctx context.Context, listed config.Table) (changes.Table, error)
	ReadChunk(ctx context.Context, table columns.PagedTable, selected changes.Range) (changes.Chunk, error)
	// CommitMarker commits a logical message with server.MarkerPrefix.
	CommitMarker(ctx context.Context, content string) error
}

// Options are what a snapshot needs from its reader.
type Options struct {
	Config   *config.Config
	Database Database
	// Tables are the position's. The snapshot clears Pending for each table that it finishes.
	Tables *position.TableEditor
	// Scan is nil if no table is pending. From now on only the snapshot changes it.
	Scan       *position.Scan
	ReferToRow position.RowReferrer
	// Read.Parked must be from before the route retries any stub, since a retry may find another row under an old key.
	Read relay.ReadOptions
}

// Snapshot is for one goroutine.
type Snapshot struct {
	options Options
	scan    *position.Scan
	meter   *Meter
	// chunk is nil unless one waits for its marker.
	chunk *chunk
	// visible is the Postgres snapshot of the latest query, whether or not its chunk could be used.
	visible mvcc.Snapshot
	// waitingSince is when the first of the latest unusable chunks was read, and retryAt is when the next may be.
	waitingSince, retryAt time.Time
	// unsent has the rows that were too large to load, by rowName. Consumers may lack their large values.
	unsent map[string]bool
}

// New does not query.
func New(options Options) *Snapshot {
	s := &Snapshot{options: options, scan: options.Scan, meter: NewMeter(options.Read), unsent: map[string]bool{}}
	for _, stub := range options.Read.Parked {
		s.noteUnsent(stub.Ref)
	}
	return s
}

// Progress is what the position stores. It is nil once every table has been sent.
func (s *Snapshot) Progress() *position.Scan { return s.scan }

// ReadChunk reads the next chunk and commits its marker, unless a chunk is already waiting. If streamed transactions
// are not visible yet, it retries for a while. That keeps the stream waiting, or there would always be new ones.
func (s *Snapshot) ReadChunk(ctx context.Context) error {
	began := time.Now()
	if s.chunk != nil || began.Before(s.retryAt) {
		return nil
	}
	for {
		if err := s.tryChunk(ctx); err != nil || s.chunk != nil || s.visible.Xmin < s.scan.NotBefore {
			return err
		}
		patience := max(time.Second/2, began.Sub(s.waitingSince)/2)
		if time.Since(began) > patience || !backoff.Sleep(ctx, retryPause) {
			return ctx.Err()
		}
	}
}

// tryChunk leaves s.chunk nil if the query's result cannot be used.
func (s *Snapshot) tryChunk(ctx context.Context) error {
	index := s.currentTable()
	listed := s.options.Config.Tables[index]
	stored := s.options.Tables.All[index]
	today, err := s.options.Database.Table(ctx, listed)
	if err != nil {
		return err
	}
	paged := columns.Paged(listed, today, stored)
	if s.scan.Table != stored.OID || !slices.Equal(s.scan.Key, paged.Table.Key) || s.scan.Order != paged.Table.Order {
		s.startTable(stored.OID, paged.Table.Key, paged.Table.Order)
	}
	if paged.Table.IsByLocation() {
		return s.tryKeylessChunk(ctx, paged, stored)
	}
	selected := changes.Range{After: s.scan.AfterKey, Last: s.scan.LastKey, Keys: s.scan.Again[:min(len(s.scan.Again), againPerChunk)]}
	read, err := s.options.Database.ReadChunk(ctx, paged, selected)
	if err == nil && read.More && len(selected.Keys) > 1 {
		selected.Keys = selected.Keys[:1]
		read, err = s.options.Database.ReadChunk(ctx, paged, selected)
	}
	if err != nil || !s.acceptQuery(read.Snapshot) {
		return err
	}
	s.chunk = newChunk(rand.Text(), paged, read, len(selected.Keys))
	return s.options.Database.CommitMarker(ctx, s.chunk.marker)
}

// tryKeylessChunk commits the marker before it reads, so a row that the chunk has is sent before any change to it.
func (s *Snapshot) tryKeylessChunk(ctx context.Context, paged columns.PagedTable, stored position.Table) error {
	marker := rand.Text()
	if err := s.options.Database.CommitMarker(ctx, marker); err != nil {
		return err
	}
	if stored.Truncated {
		s.chunk = &chunk{marker: marker, paged: paged}
		return nil
	}
	selected := changes.Range{After: s.scan.AfterKey, Last: s.scan.LastKey, WrittenBefore: stored.StreamedAfter}
	read, err := s.options.Database.ReadChunk(ctx, paged, selected)
	if err != nil || !s.acceptQuery(read.Snapshot) {
		return err
	}
	if s.scan.AfterKey != nil && s.scan.Files != read.Files {
		s.options.Read.Log.Warn("a table without a key was rewritten during its snapshot, which moved its rows, "+
			"so the snapshot sends them again",
			"table", stored.Name)
		s.startTable(s.scan.Table, s.scan.Key, s.scan.Order)
		return s.tryKeylessChunk(ctx, paged, stored)
	}
	s.scan.Files = read.Files
	s.chunk = newChunk(marker, paged, read, 0)
	return nil
}

// currentTable returns the index of the table that is being read, or else of the next.
func (s *Snapshot) currentTable() int {
	tables := s.options.Tables.All
	if i := slices.IndexFunc(tables, func(table position.Table) bool { return table.Pending && table.OID == s.scan.Table }); i >= 0 {
		return i
	}
	return tables.FirstPending()
}

func (s *Snapshot) startTable(oid uint32, key []string, order string) {
	before := *s.scan
	*s.scan = position.Scan{
		Began: before.Began, NotBefore: before.NotBefore, Unseen: before.Unseen, Rows: before.Rows, Table: oid, Key: key, Order: order,
	}
	if before.Table == oid {
		s.scan.Began++ // Its rows are sent a second time, with new ids.
	}
}

// acceptQuery records what a query saw, and reports whether that includes all that the stream has already passed.
// It may not, because a commit that waits for a synchronous standby is decoded before it is visible.
func (s *Snapshot) acceptQuery(visible mvcc.Snapshot) bool {
	s.visible = visible
	s.scan.Unseen = slices.DeleteFunc(s.scan.Unseen, visible.Sees)
	if len(s.scan.Unseen) == 0 && visible.Xmin >= s.scan.NotBefore {
		s.waitingSince = time.Time{}
		s.scan.NotBefore = 0
		return true
	}
	s.retryAt = time.Now().Add(retryPause)
	if s.waitingSince.IsZero() {
		s.waitingSince = time.Now()
	} else if time.Since(s.waitingSince) > 10*time.Second {
		s.waitingSince = time.Now()
		xid := visible.Xmin
		if len(s.scan.Unseen) > 0 {
			xid = s.scan.Unseen[0]
		}
		s.options.Read.Log.Warn("the snapshot is waiting for a transaction to end", "xid", xid)
	}
	return false
}

// Observe must be told of every change that is streamed, also after the last chunk. It implements capture.Observer.
func (s *Snapshot) Observe(event *relay.Event, layout *rowchange.Layout, change rowchange.Change, at position.Place) {
	if len(s.unsent) > 0 {
		s.followUnsentRow(event, at.Table, layout, change)
	}
	if s.scan == nil {
		return
	}
	if change.Type == relay.ChangeTruncate {
		s.noteTruncate(at)
	}
	// A row whose key changes may leave the part that is yet to be read before a consumer has had all its values.
	if change.Type == relay.ChangeInsert && at.Table == s.scan.Table && !layout.Whole(change.After) {
		key := layout.Values(change.After, s.scan.Key)
		s.scan.Again = append(s.scan.Again, key)
		if key == nil || len(s.scan.Again) > maxAgain {
			s.startTable(s.scan.Table, s.scan.Key, s.scan.Order)
			s.chunk = nil
		}
	}
	xid := s.visible.Widen(at.XID)
	if s.visible.Sees(xid) {
		return
	}
	if unseen := s.scan.Unseen; len(unseen) == 0 || unseen[len(unseen)-1] != xid {
		s.scan.Unseen = append(s.scan.Unseen, xid)
	}
	switch {
	case s.chunk == nil || at.Table != s.scan.Table:
	case s.chunk.paged.Table.IsByLocation():
		s.chunk = nil // The change does not say which of the chunk's rows it touched, so the chunk is read again.
	default:
		s.chunk.supersede(layout, change)
	}
}

// noteTruncate ends the snapshot of a table without a key, since the stream has every row that follows a truncate.
func (s *Snapshot) noteTruncate(at position.Place) {
	tables := s.options.Tables
	i := slices.IndexFunc(tables.All, func(table position.Table) bool { return table.OID == at.Table && table.AwaitsKeylessSnapshot() })
	if i < 0 {
		return
	}
	// An earlier truncate may have been followed by rows that were not published.
	if before, err := mvcc.ParseSnapshot(tables.All[i].StreamedAfter); err != nil || before.Sees(before.Widen(at.XID)) {
		return
	}
	tables.Edit(i).Truncated = true
	if at.Table == s.scan.Table {
		s.chunk = nil
	}
}

// Awaits reports whether a message is the marker of the waiting chunk.
func (s *Snapshot) Awaits(message *pgoutput.Message) bool {
	return s.chunk != nil && message.Kind == pgoutput.Logical &&
		string(message.Prefix) == server.MarkerPrefix && string(message.Content.Text) == s.chunk.marker
}

// FinishChunk returns the events of the chunk whose marker has arrived, and moves Progress past them.
func (s *Snapshot) FinishChunk(marker position.Place) []*relay.Event {
	done := s.chunk
	scan := s.scan
	events := s.chunkEvents(marker)
	s.chunk = nil
	scan.Again = scan.Again[done.again:]
	scan.Rows += int64(len(done.rows))
	if done.again == 0 {
		scan.KeyRange = done.remaining
		scan.Passed = !done.more
	}
	tables := s.options.Tables
	index := s.currentTable()
	if scan.Passed && len(scan.Again) == 0 {
		stored := tables.Edit(index)
		stored.Pending = false
		stored.StreamedAfter = ""
		stored.Truncated = false
		if tables.All.FirstPending() < 0 {
			s.scan = nil
		}
	}
	s.meter.Show(tables.All[index].Name, scan.Rows, done.paged.Table.Rows, s.scan != nil)
	return events
}

func (s *Snapshot) chunkEvents(marker position.Place) []*relay.Event {
	table := s.chunk.paged.Table
	// With a hidden paging key, a restart reads the table from its start, and the key that events carry may not be unique.
	keyIsHidden := s.chunk.paged.KeyIsHidden()
	scanID := fmt.Sprintf("%d/%s", marker.Generation, s.scan.Began)
	events := make([]*relay.Event, 0, len(s.chunk.rows))
	for i, row := range s.chunk.rows {
		if row.values == nil {
			continue
		}
		change := rowchange.Change{Type: relay.ChangeSnapshot, After: row.values}
		event := row.layout.Event(change, s.options.Config.Limits.EventSize)
		marker.Plus(i).Stamp(event)
		if s.chunk.again == 0 && !keyIsHidden {
			// The id and the mark must not depend on the marker, because a chunk that is read again after a restart has another.
			name := event.AggregateID
			if table.IsByLocation() {
				name = s.scan.Files + " " + strings.Join(row.layout.Values(row.values, table.Key), " ")
			}
			event.ID = dedupe.EventID(scanID, event.AggregateType, name, string(event.Payload))
			event.Mark = position.KeyMark(s.scan.Table, s.scan.Began, name)
		}
		if !keyIsHidden {
			s.options.ReferToRow(event, table, row.layout, row.values)
			s.noteUnsent(event.Ref())
		}
		if form := s.options.Read.Changes; form.Typed {
			row.layout.Typed(event, change, marker.ChangeSource(s.options.Config, form))
		}
		events = append(events, event)
	}
	return events
}

func rowName(table uint32, key []string) string { return fmt.Sprintf("%d %q", table, key) }

// noteUnsent takes any event's Ref.
func (s *Snapshot) noteUnsent(ref string) {
	if row, isRow := position.ParseRowRef(ref); isRow {
		s.unsent[rowName(row.Table, row.Key)] = true
	}
}

var errMovedUnsent = errors.New("the row got this key while it was too large for the snapshot, " +
	"so its large values have not been sent; it is read again at the next retry")

// followUnsentRow handles an unsent row that changes its key. Postgres leaves the large values out of that change, and the
// Ref to the old key no longer finds the row. So the insert under the new key becomes a stub with a Ref to the row as well.
func (s *Snapshot) followUnsentRow(event *relay.Event, table uint32, layout *rowchange.Layout, change rowchange.Change) {
	if change.Type != relay.ChangeInsert || len(change.Moved) == 0 || layout.Whole(change.After) ||
		!s.unsent[rowName(table, layout.Values(change.Moved, layout.KeyOrder))] {
		return
	}
	event.Payload = nil
	event.SetFault(errMovedUnsent)
	s.options.ReferToRow(event, changes.Table{OID: table, Key: layout.KeyOrder}, layout, change.After)
	s.noteUnsent(event.Ref())
}
