// Package reader implements relay.Reader for the WAL. A Reader owns its position: only it moves the LSN and encodes the checkpoint.
//
// It takes decoded messages from a stream, has a decoder make events of them, and sends a backfill's or a snapshot's rows in between.
// Those two each keep their own progress, which the reader copies into the position. A watcher confirms the slot.
package reader

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/backfill"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/snapshot"
	"github.com/relay/relay/source/postgres/internal/wal/stream"
	"github.com/relay/relay/source/postgres/internal/wal/watch"
)

// Reader is for one goroutine, apart from Commit.
type Reader struct {
	mode    mode
	config  *config.Config
	conn    *server.Conn
	options relay.ReadOptions
	memory  *routeMemory
	watcher *watch.Watcher

	at position.Position
	// tables edits at.Tables, and planJSON is at.Plan as it was last encoded.
	tables   position.TableEditor
	planJSON string
	// openedAt is where the WAL ended when the reader was opened.
	openedAt position.LSN
	caughtUp bool
	// until is 0 unless the reader has ReadOptions.Until, and finished is set once it has reached that.
	until    position.LSN
	finished bool
	// pastRange is set once the stream has reached a transaction that at.Range excludes.
	pastRange bool
	// pauseAt is 0 unless PauseAt was called, and onBegin is nil unless OnBegin was.
	pauseAt position.LSN
	onBegin func(position.Place)

	decoder   capture.Decoder
	typeNames map[uint32]pgoutput.TypeName
	// outbox and backfill are set for the capture "outbox", and snapshot for the capture "changes".
	outbox   *capture.Outbox
	backfill *backfill.Backfill
	snapshot *snapshot.Snapshot

	// stream is nil until it is needed.
	stream         *stream.Stream
	serverWarnings rate.Sometimes
	// idle is set if the last batch that ended because nothing more had arrived had no events.
	idle bool
	// firstCommit is when the batch's first event was committed. It is zero unless that event came from the stream.
	firstCommit time.Time
	// polled is at.Polled's snapshot, and inPolled is set inside a transaction that it sees.
	polled   mvcc.Snapshot
	inPolled bool
	// hasDeletes is set if the stream has the outbox's publication of deletes.
	hasDeletes bool
	// deletesFrom, unless it is 0, is the LSN from which the server can apply that publication.
	deletesFrom position.LSN
}

var _ relay.Reader = (*Reader)(nil)

// Next implements relay.Reader.
func (r *Reader) Next(ctx context.Context) (relay.Batch, error) {
	if r.finished || r.AtEnd() {
		return relay.Batch{}, io.EOF
	}
	r.firstCommit = time.Time{}
	events, err := r.read(ctx)
	if err == nil && r.reachedUntil() {
		r.finished = true
		err = r.watcher.CheckAll(ctx)
	}
	if errors.Is(err, replication.ErrSilent) {
		r.memory.silences.Store(min(r.memory.silences.Load()+1, stream.MaxSilenceDoublings))
	}
	if err != nil {
		// If the watcher has dropped the stream, its reason says more than the broken connection does.
		return relay.Batch{}, cmp.Or(r.watcher.Failure(), err)
	}
	if r.mode != live && r.stream != nil {
		r.stream.Link.Confirm(uint64(r.at.LSN)) // The copy need keep nothing, since the next reader makes another.
	}
	if !r.caughtUp && r.at.Reached(r.openedAt) {
		r.caughtUp = true
		r.memory.silences.Store(0)
	}
	return relay.Batch{
		Events: events, Position: r.encodePosition(), CaughtUp: r.caughtUp, Old: r.at.Backfill != nil || r.at.Scan != nil, NotBefore: r.firstCommit,
	}, nil
}

func (r *Reader) encodePosition() relay.Position {
	if row := r.watcher.PublicationRow(); row != r.at.PublicationRow || r.tables.Edited {
		r.at.PublicationRow = row
		r.planJSON = r.at.JSON()
		r.tables.Edited = false
	}
	return r.at.EncodeWith(r.planJSON)
}

// read returns the next events of the backfill or of the stream.
//
// The slot may have changes that are older than the outbox's publication of deletes. The server cannot
// apply that publication to them, so the reader streams without that publication until it has passed them.
func (r *Reader) read(ctx context.Context) ([]*relay.Event, error) {
	if r.backfill != nil && r.backfill.Due() {
		events, err := r.backfill.Page(ctx)
		r.at.Backfill = r.backfill.Progress()
		return events, err
	}
	between := r.stream == nil || !r.stream.InTransaction() && !r.stream.HasPeeked()
	if r.mode == live && r.deletesFrom != 0 && r.at.LSN >= r.deletesFrom && between {
		r.deletesFrom = 0
		if err := r.closeStream(ctx); err != nil {
			return nil, err
		}
	}
	before := r.at.Progress
	events, err := r.readStream(ctx)
	// Postgres has no field for the object that it could not find, so only the message names the publication.
	if !r.hasDeletes || !stream.IsUnreadable(err) || !strings.Contains(err.Error(), slot.DeletesPublication(r.at.Slot)) {
		return events, err
	}
	info, err := r.conn.Info(ctx)
	if err != nil {
		return nil, err
	}
	r.at.Progress = before
	r.deletesFrom = info.Flushed
	return nil, r.closeStream(ctx)
}

func (r *Reader) readStream(ctx context.Context) ([]*relay.Event, error) {
	if r.stream == nil {
		if err := r.startStream(ctx); err != nil {
			return nil, stream.Explain(r.at.Slot, err)
		}
	}
	if r.at.Scan != nil {
		if err := r.snapshot.ReadChunk(ctx); err != nil {
			return nil, err
		}
	}
	events, err := r.follow(ctx)
	if err != nil {
		return nil, err
	}
	if r.at.Polled != nil && r.at.LSN >= r.at.Polled.Before {
		r.at.Polled = nil
	}
	if len(events) > 0 {
		r.memory.lastDelivered.Store(&deliveredCommit{r.options.Generation, r.at.Timeline, r.stream.Place().Commit})
	}
	if r.mode == live && r.at.Origin != "" && r.at.Backfill == nil {
		r.at.Old = cmp.Or(r.watcher.SnapshotBefore(r.at.LSN), r.at.Old)
	}
	return events, nil
}

func (r *Reader) senderTimeout() time.Duration { return max(r.options.Lease, 2*time.Second) }

func (r *Reader) startStream(ctx context.Context) (err error) {
	options := stream.Options{
		Slot:             r.at.Slot,
		From:             r.at.LSN,
		Publications:     slot.Bare(r.at.Slot),
		Messages:         r.outbox == nil,
		UnindexedDeletes: r.outbox != nil,
		Generation:       r.options.Generation,
		SenderTimeout:    r.senderTimeout(),
		Silence:          r.conn.Timeout << r.memory.silences.Load(),
		// A bytea takes twice its size as text, and an update may come with its old row.
		Largest: 4*r.config.Limits.EventSize + 64<<10,
		Warn: func(message string) {
			r.serverWarnings.Do(func() { r.options.Log.Warn("Postgres warns", "reason", message) })
		},
	}
	r.hasDeletes = false
	if r.outbox != nil && r.deletesFrom == 0 {
		deletes := slot.DeletesPublication(options.Publications)
		if err := r.conn.QueryRow(ctx, slot.PublicationExistsSQL, deletes).Scan(&r.hasDeletes); err != nil {
			return err
		}
		if r.hasDeletes {
			options.Publications += "," + deletes
		}
	}
	if r.mode != live {
		options.Slot = r.at.Range.Base
		options.Copy = true
		options.RequireFrom = r.mode == replay || !r.at.Range.Loose
		if _, err := r.conn.ReadableSlot(ctx, options.Slot); err != nil {
			return err
		}
	}
	if r.stream, err = stream.Start(ctx, r.conn, options); err != nil {
		return err
	}
	r.watcher.Attach(r.stream.Link)
	if _, err := r.stream.Wait(ctx); err != nil {
		return err
	}
	// Only now that the slot is held can nobody else move it.
	return r.watcher.CheckSlot(ctx)
}

// closeStream makes the next read start replicating from the position.
func (r *Reader) closeStream(ctx context.Context) error {
	if r.stream != nil {
		r.watcher.Attach(nil)
		r.stream.Link.Close()
		r.stream = nil
	}
	if r.mode != live {
		return nil
	}
	return r.conn.AwaitFreeSlot(ctx, r.at.Slot, r.conn.Timeout)
}

func (r *Reader) reachedUntil() bool { return r.until != 0 && r.at.Reached(r.until) }

// AtEnd reports whether the reader has returned all of its range.
func (r *Reader) AtEnd() bool {
	bounds := r.at.Range
	if bounds == nil || r.at.Backfill != nil {
		return false
	}
	return r.pastRange || bounds.Excludes(position.Place{Commit: r.at.LSN, Index: r.at.Skip})
}

// OnBegin has visit called at the start of each transaction whose events the reader returns.
func (r *Reader) OnBegin(visit func(position.Place)) { r.onBegin = visit }

// PauseAt makes the reader end a batch between two transactions once it has reached an LSN, and read no further.
func (r *Reader) PauseAt(at position.LSN) { r.pauseAt = at }

// Paused reports whether the reader has reached the LSN of PauseAt.
func (r *Reader) Paused() bool {
	return r.pauseAt != 0 && r.at.Reached(r.pauseAt) && (r.stream == nil || !r.stream.InTransaction())
}

// Position is that of the last batch. The caller must not change what it points at.
func (r *Reader) Position() position.Position { return r.at }

// Conn is the reader's SQL connection, which others may use until Close.
func (r *Reader) Conn() *server.Conn { return r.conn }

// Commit implements relay.Reader.
func (r *Reader) Commit(committed relay.Committed) { r.watcher.Commit(committed) }

// Features implements relay.Reader.
func (*Reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }

// Close implements relay.Reader.
func (r *Reader) Close() {
	if r.stream != nil {
		r.stream.Link.Close()
	}
	r.watcher.Stop()
	r.conn.Close()
}
