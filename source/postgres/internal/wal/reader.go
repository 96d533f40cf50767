package wal

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// reader implements relay.Reader.
type reader struct {
	*watcher
	catalog      *changes.Catalog
	stopWatching func()

	at position
	// planText is at.plan encoded, or "" if that has changed.
	planText string
	// opened is the end of the WAL when the reader was opened, and until is 0 if it has no end.
	opened, until      lsn
	caughtUp, finished bool
	// hadNoEvents is about the last batch that ended for want of frames.
	hadNoEvents bool

	capture    capture
	backfiller *backfiller
	snapshots  *snapshotter

	link    *replication.Stream
	warned  time.Time
	message pgoutput.Message
	// transcoder is nil if the server converts the stream to UTF-8.
	transcoder *outbox.Transcoder
	// typeNames has the stream's Type messages, by OID.
	typeNames map[uint32]pgoutput.TypeName
	// unread is a frame whose events did not fit in the last batch.
	unread *replication.Frame
	place  place
	// inside is set between a transaction's begin and commit, and sent is the latest change's Frame.Sent.
	inside bool
	sent   int64
	// overshot is set once the stream has passed the end of an excerpt, and onBegin is told of each transaction before that.
	overshot bool
	onBegin  func(place)
	// polled is at.Polled's snapshot, and skipping is set inside a transaction that it sees.
	polled   outbox.Snapshot
	skipping bool
	// pauseAt, unless it is 0, ends a batch between two transactions once the position has reached it.
	pauseAt lsn
	// rowsDue, unless it is nil, is the seq up to which a merge must send the table's rows before the unread frame.
	rowsDue *int64
	// readsDeletes is set if the stream has the outbox's deletes. Unless it is 0, deletesFrom is where the server can begin to send them.
	readsDeletes bool
	deletesFrom  lsn
	deleted      deletedRow
}

// Open checks the position, but starts replicating only when the stream is needed.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	db := pgdb.New(s.Connection)
	r := &reader{watcher: &watcher{source: s, db: db, options: options}, catalog: &changes.Catalog{DB: db, Timeout: s.Timeout}, stopWatching: func() {}}
	if err := r.open(ctx); err != nil {
		r.Close()
		return nil, r.withBlockedWrites(err)
	}
	return r, nil
}

func (r *reader) open(ctx context.Context) (err error) {
	if r.at, err = parsePosition(r.options.From); err != nil {
		return err
	}
	if r.polled, err = r.at.Polled.parse(); err != nil {
		return err
	}
	if r.options.Until != "" {
		end, err := parsePosition(r.options.Until)
		if err != nil {
			return err
		}
		r.until = end.LSN
	}
	found, err := r.source.describeServer(ctx, r.db)
	if err != nil {
		return err
	}
	// This comes before any gap, since an upgrade is one, and the application's writes cannot wait for a reset.
	r.version = found.version
	if err := r.guardWrites(ctx, &r.at.plan); err != nil {
		return err
	}
	if err := r.checkHistory(ctx, found); err != nil {
		return err
	}
	r.opened, r.stored, r.expected = found.flushed, r.at.LSN, r.at.plan
	onlyChecking := r.options.Route == "" && r.at.Stretch == nil
	if onlyChecking {
		// The route's leader may be moving the slot at this moment.
		state, err := r.source.readSlot(ctx, r.db, r.at.Slot)
		if err != nil {
			return err
		}
		if state.Reader != 0 {
			r.stored = max(r.stored, found.flushed, lsn(state.Confirmed))
		}
	}
	// An earlier reader may have left parked events.
	r.held.active = !onlyChecking && r.at.Stretch == nil
	if err := r.check(ctx); err != nil {
		return err
	}
	if err := r.source.adoptTables(ctx, r.db, &r.at, r.options.Start, true); err != nil || onlyChecking {
		return err
	}
	r.expected = r.at.plan
	r.expected.Tables = slices.Clone(r.at.Tables)
	if err = r.chooseCapture(ctx, found); err == nil && r.at.Stretch == nil {
		err = r.prepare(ctx, found)
	}
	if err != nil {
		return err
	}
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	var watched sync.WaitGroup
	watched.Go(func() { r.run(watching) })
	r.stopWatching = func() {
		stop()
		watched.Wait()
	}
	return nil
}

func (r *reader) chooseCapture(ctx context.Context, found server) error {
	r.place.generation, r.typeNames = r.options.Generation, map[uint32]pgoutput.TypeName{}
	switch r.source.Capture {
	case Outbox:
		// A slip in the config must halt the route, not turn each row into a defect.
		table, err := outbox.Describe(ctx, r.db, r.source.spec(), r.source.Timeout)
		if err == nil {
			err = table.Refuse(table.MappingFlaw())
		}
		if err != nil {
			return err
		}
		r.capture, r.backfiller = newOutboxCapture(r), &backfiller{reader: r}
	case Messages:
		r.capture = newMessageCapture(r, found.encoding)
	case Changes:
		snapshots, err := newSnapshotter(ctx, r)
		if err != nil {
			return err
		}
		r.snapshots, r.capture = snapshots, newChangeCapture(r)
	}
	return nil
}

// prepare does what only a route's own reader needs.
func (r *reader) prepare(ctx context.Context, found server) error {
	s := r.source
	s.plans.Store(r.at.Slot, r.expected.forReload())
	if _, advised := s.advised.LoadOrStore(r.options.Route, true); !advised {
		for _, advice := range s.advice(found) {
			r.options.Log.Warn(advice)
		}
	}
	if err := s.Hold(ctx, []string{r.options.Route}); err != nil {
		return err
	}
	// The server takes up to the sender's timeout to drop a leader that froze.
	patience := 2 * r.senderTimeout()
	return r.db.Do(ctx, patience+s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := slot.AwaitFree(ctx, conn, r.at.Slot, patience)
		return err
	})
}

func (r *reader) senderTimeout() time.Duration { return max(r.options.Lease, 2*time.Second) }

const mostSilences = 8

// silences counts the streams that fell silent since the route last caught up.
// Each doubles the next one's patience, because some versions say nothing while
// they decode the rewriting of a large table, and would start on it again.
func (r *reader) silences() int {
	stored, _ := r.source.silent.Load(r.options.Route)
	count, _ := stored.(int)
	return count
}

func (r *reader) startStream(ctx context.Context) error {
	s := r.source
	publications, err := r.publications(ctx)
	if err != nil {
		return err
	}
	conn, err := pgdb.Connect(ctx, s.Replicating(r.senderTimeout()))
	if err != nil {
		return err
	}
	starting, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	name := r.at.Slot
	if r.at.Stretch != nil {
		if name, err = r.copyBase(starting, conn.PgConn()); err != nil {
			return errors.Join(err, conn.Close(starting))
		}
	}
	if err := r.chooseEncoding(starting, conn.PgConn()); err != nil {
		return errors.Join(err, conn.Close(starting))
	}
	command := fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names '%s', messages '%t')",
		pgx.Identifier{name}.Sanitize(), r.at.LSN, publications, s.Capture != Outbox)
	r.link, err = replication.Start(starting, conn.PgConn(), command, replication.Options{
		StatusEvery: min(r.senderTimeout(), s.Timeout) / 4, Silence: s.Timeout << r.silences(),
		// A bytea takes twice its size as text, and an update may come with its old row.
		Largest: 4*s.Limits.EventSize + 64<<10,
		Warn: func(message string) {
			if time.Since(r.warned) > time.Minute {
				r.warned = time.Now()
				r.options.Log.Warn("Postgres warns", "reason", message)
			}
		},
	})
	if err != nil {
		return err
	}
	r.attach(r.link)
	for r.unread == nil {
		frame, arrived, err := r.link.Next(ctx)
		if arrived {
			r.unread = &frame
		} else if err == nil {
			err = r.link.Fill(ctx, idleWait, 0)
		}
		if err != nil {
			return err
		}
	}
	// Only now that the slot is held can nobody else move it.
	return r.check(ctx)
}

// Next implements relay.Reader.
func (r *reader) Next(ctx context.Context) (relay.Batch, error) {
	if r.finished || r.atEnd() {
		return relay.Batch{}, io.EOF
	}
	events, err := r.readAroundDeletes(ctx)
	if r.finished = err == nil && r.until != 0 && r.at.reached(r.until); r.finished {
		err = r.checkAll(ctx)
	}
	if errors.Is(err, replication.ErrSilent) {
		r.source.silent.Store(r.options.Route, min(r.silences()+1, mostSilences))
	}
	if err != nil {
		return relay.Batch{}, r.blame(err)
	}
	if r.at.Stretch != nil && r.link != nil {
		r.link.Confirm(uint64(r.at.LSN)) // The copy need keep nothing, since the next reader makes another.
	}
	if !r.caughtUp && r.at.reached(r.opened) {
		r.caughtUp = true
		r.source.silent.Delete(r.options.Route)
	}
	if row := r.publicationRow(); row != r.at.PublicationRow {
		r.at.PublicationRow, r.planText = row, ""
	}
	if r.planText == "" {
		r.planText = r.at.encodePlan()
	}
	return relay.Batch{Events: events, Position: r.at.encodeWith(r.planText), CaughtUp: r.caughtUp, Old: r.at.Backfill != nil || r.at.Scan != nil}, nil
}

func (r *reader) read(ctx context.Context) ([]*relay.Event, error) {
	if r.rowsDue != nil {
		return r.backfiller.pageOfMerge(ctx)
	}
	if r.at.Backfill != nil && r.at.merging() == nil {
		return r.backfiller.page(ctx)
	}
	if r.link == nil {
		if err := r.startStream(ctx); err != nil {
			return nil, explain(r.at.Slot, err)
		}
	}
	if r.at.Scan != nil {
		if err := r.snapshots.readChunk(ctx); err != nil {
			return nil, err
		}
	}
	events, err := r.follow(ctx)
	if r.at.Polled != nil && r.at.LSN >= r.at.Polled.Before {
		r.at.Polled = nil
	}
	if len(events) > 0 {
		r.source.furthest.Store(r.options.Route, reach{r.options.Generation, r.at.Timeline, r.place.commit})
	}
	if r.at.Origin != "" && r.at.Stretch == nil && r.at.Backfill == nil {
		if snapshot := r.snapshotBefore(r.at.LSN); snapshot != "" {
			r.at.Old = snapshot
		}
	}
	return events, err
}

// Close implements relay.Reader.
func (r *reader) Close() {
	if r.link != nil {
		r.link.Close()
	}
	r.stopWatching()
	r.db.Close()
}

// Features implements relay.Reader.
func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
