package wal

import (
	"context"
	"crypto/rand"
	"slices"

	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// A consumer cannot tell a repeated row of a table without a key from an identical row. So that table's snapshot leaves out
// the rows that the stream has. An update writes a new row version, so the others stay at one ctid and can be paged through.

func (t storedTable) awaitsKeylessSnapshot() bool { return t.Pending && len(t.Key) == 0 }

// streamedSinceSlot is for a new slot. A table that was published before the slot was made has
// every change in the stream, apart from those of the transactions that the slot's snapshot sees.
func (p *plan) streamedSinceSlot(made birth) {
	for i, table := range p.Tables {
		if table.awaitsKeylessSnapshot() && slices.ContainsFunc(made.plan.Tables, func(other storedTable) bool { return other.Member == table.Member }) {
			p.Tables[i].StreamedAfter = made.snapshot
		}
	}
}

// streamedFromNow is for the tables that joined an older slot. The stream has all of every transaction that has yet to begin.
func (r *reader) streamedFromNow(ctx context.Context) error {
	for i, table := range r.at.Tables {
		if !table.awaitsKeylessSnapshot() || table.StreamedAfter != "" {
			continue
		}
		var now scan
		if err := r.source.awaitOpenTransactions(ctx, r.db, &now); err != nil {
			return err
		}
		r.at.Tables[i].StreamedAfter = outbox.Snapshot{Xmin: now.NotBefore, Xmax: now.NotBefore}.String()
	}
	return nil
}

// tryKeylessChunk commits the marker before it reads, so a row that the chunk has is sent before any change to it.
func (s *snapshotter) tryKeylessChunk(ctx context.Context, listed Table, table changes.Table, stored storedTable) error {
	progress, marker := s.at.Scan, rand.Text()
	if err := commitMarker(ctx, s.db, s.source.Timeout, marker); err != nil {
		return err
	}
	if stored.Truncated {
		s.chunk = &chunk{marker: marker, table: table}
		return nil
	}
	selected := changes.Range{After: progress.AfterKey, Last: progress.LastKey, WrittenBefore: stored.StreamedAfter}
	read, err := listed.readRows(ctx, s.scanner, table, stored, selected)
	if err != nil || !s.usable(read.Snapshot) {
		return explainRead(table, err)
	}
	if progress.AfterKey != nil && progress.Files != read.Files {
		s.options.Log.Warn("a table without a key was rewritten during its snapshot, which moved its rows, so the snapshot sends them again", "table", stored.Name)
		s.startTable(progress.Table, progress.Key, progress.Order)
		return s.tryKeylessChunk(ctx, listed, table, stored)
	}
	progress.Files = read.Files
	s.chunk = newChunk(marker, table, read, selected)
	return nil
}

// noteTruncate ends the snapshot of a table without a key, since the stream has every row that follows a truncate.
func (s *snapshotter) noteTruncate(table, xid uint32) {
	at := slices.IndexFunc(s.at.Tables, func(stored storedTable) bool { return stored.OID == table && stored.awaitsKeylessSnapshot() })
	if at < 0 {
		return
	}
	// An earlier truncate may have been followed by rows that were not published.
	if before, err := outbox.ParseSnapshot(s.at.Tables[at].StreamedAfter); err != nil || before.Sees(before.Widen(xid)) {
		return
	}
	s.at.Tables[at].Truncated, s.planText = true, ""
	if table == s.at.Scan.Table {
		s.chunk = nil
	}
}
