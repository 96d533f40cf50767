package reader

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/backfill"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/snapshot"
	"github.com/relay/relay/source/postgres/internal/wal/watch"
)

// mode is the purpose for which a reader is opened.
type mode int

const (
	// live is a route's own reader. It holds the route's slot, and confirms it.
	live mode = iota
	// replay reads a range for a replay, through a temporary copy of a slot. Its stubs can be parked.
	replay
	// inspect reads a range for a command that stores nothing, through a temporary copy of a slot.
	inspect
)

// Opener opens the readers of one source.
type Opener struct {
	config *config.Config

	mutex  sync.Mutex
	routes map[string]*routeMemory
}

// routeMemory is what a route's readers leave for the next one in this process.
type routeMemory struct {
	// lastDelivered is nil until a reader has returned an event from the stream.
	lastDelivered atomic.Pointer[deliveredCommit]
	// silences counts the streams that fell silent since the route last caught up. Each doubles the next stream's patience,
	// because some versions of Postgres send nothing while they decode the rewrite of a large table, and would start on it again.
	silences atomic.Int32
	// advice makes sure that advice about the server is logged once.
	advice sync.Once
}

// deliveredCommit is the last commit whose events a route was given. The stored checkpoint
// cannot show that a failover lost that commit, because the checkpoint falls back with the database.
type deliveredCommit struct {
	generation, timeline uint32
	commit               position.LSN
}

// NewOpener does not connect.
func NewOpener(cfg *config.Config) *Opener {
	return &Opener{config: cfg, routes: map[string]*routeMemory{}}
}

func (o *Opener) memoryOf(route string) *routeMemory {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.routes[route] == nil {
		o.routes[route] = &routeMemory{}
	}
	return o.routes[route]
}

// Open is relay.Source's. The route's name and the position select the mode.
func (o *Opener) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	at, err := position.Parse(options.From)
	if err != nil {
		return nil, err
	}
	var r *Reader
	switch {
	case at.Range == nil && options.Route == "":
		return o.check(ctx, at, options)
	case at.Range == nil:
		r, err = o.open(ctx, live, at, options)
	case options.Route != "":
		r, err = o.open(ctx, replay, at, options)
	default:
		r, err = o.open(ctx, inspect, at, options)
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}

// OpenLive opens a route's own reader.
func (o *Opener) OpenLive(ctx context.Context, options relay.ReadOptions) (*Reader, error) {
	at, err := position.Parse(options.From)
	if err != nil {
		return nil, err
	}
	return o.open(ctx, live, at, options)
}

// Inspect opens a reader of a position that has a Range. The reader changes nothing, and logs nothing.
func (o *Opener) Inspect(ctx context.Context, from position.Position, form relay.ChangeOptions) (*Reader, error) {
	// The round trip makes a deep copy, which the reader may change.
	at, err := position.Parse(from.Encode())
	if err != nil {
		return nil, err
	}
	return o.open(ctx, inspect, at, relay.ReadOptions{
		Changes: form, BatchBytes: 1 << 20, Lease: o.config.Limits.Timeout,
		Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: func(error) {},
	})
}

// Walk visits the start of each transaction in a range until visit returns false, and returns how far it read.
func (o *Opener) Walk(ctx context.Context, from position.Position, visit func(position.Place) bool) (position.Progress, error) {
	r, err := o.Inspect(ctx, from, relay.ChangeOptions{})
	if err != nil {
		return position.Progress{}, err
	}
	defer r.Close()
	more := true
	r.OnBegin(func(at position.Place) { more = more && visit(at) })
	for more && err == nil && !r.AtEnd() {
		_, err = r.Next(ctx)
	}
	return r.at.Progress, err
}

// check returns the error that a route's own reader would return at a position. It changes nothing, and the route may be running.
func (o *Opener) check(ctx context.Context, at position.Position, options relay.ReadOptions) (relay.Reader, error) {
	if _, err := parsePolled(at); err != nil {
		return nil, err
	}
	conn := server.New(o.config)
	defer conn.Close()
	info, err := conn.Info(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkHistory(ctx, conn, info, &at); err != nil {
		return nil, err
	}
	found, err := conn.ReadableSlot(ctx, at.Slot)
	if err != nil {
		return nil, err
	}
	// While a leader holds the slot, it may move the slot at any moment.
	if found.Reader == 0 && found.Confirmed > at.LSN {
		// The route may have stored a later checkpoint since the caller loaded this one. A checkpoint
		// is stored before the slot is confirmed, so one that is loaded now is not behind the slot.
		latest, err := latestCheckpoint(ctx, conn, at.Slot)
		if err != nil {
			return nil, err
		}
		if err := found.GapAt(max(at.LSN, latest)); err != nil {
			return nil, err
		}
	}
	if err := info.Check(0); err != nil {
		return nil, err
	}
	if err := publication.Adopt(ctx, conn, &at, options.Start, true); err != nil {
		return nil, err
	}
	return checked{}, nil
}

// latestCheckpoint returns the stored LSN of the route that reads a slot, or 0.
func latestCheckpoint(ctx context.Context, conn *server.Conn, slotName string) (position.LSN, error) {
	record, err := conn.RecordOfSlot(ctx, slotName)
	if err != nil || record.Slot == "" {
		return 0, err
	}
	stored, err := conn.StoredPosition(ctx, record.Route)
	if stored.Slot != slotName {
		return 0, err
	}
	return stored.LSN, err
}

// checked is the reader of a position that was only checked. It holds nothing.
type checked struct{}

func (checked) Next(context.Context) (relay.Batch, error) {
	return relay.Batch{}, errors.New("only a route can read its replication slot; read the source's history instead")
}
func (checked) Commit(relay.Committed)         {}
func (checked) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
func (checked) Close()                         {}

// parsePolled returns the zero snapshot unless the position follows a switch from polling.
func parsePolled(at position.Position) (mvcc.Snapshot, error) {
	if at.Polled == nil {
		return mvcc.Snapshot{}, nil
	}
	polled, err := mvcc.ParseSnapshot(at.Polled.Snapshot)
	if err != nil {
		return polled, relay.Gapf("the checkpoint is damaged: %w", err)
	}
	return polled, nil
}

// checkHistory makes sure that the server's WAL is the one that a position came from, and moves the position to the server's timeline.
func checkHistory(ctx context.Context, conn *server.Conn, info server.Info, at *position.Position) error {
	switch {
	case info.WALLevel != "logical":
		return info.Check(0) // The server has given no position to compare.
	case at.Database != info.Database:
		return relay.Gapf("the checkpoint belongs to cluster/database %s, but this is a different one, %s: it was restored or upgraded",
			at.Database, info.Database)
	case at.Capture != conn.Config.Capture:
		return relay.Gapf("the checkpoint was made with capture %s, not %s", at.Capture, conn.Config.Capture)
	}
	if err := conn.CheckTimeline(ctx, info, at.Timeline, at.LSN, "the checkpoint is at"); err != nil {
		return err
	}
	at.Timeline = info.Timeline
	return nil
}

// open checks the position. The reader starts replicating only when it needs the stream.
func (o *Opener) open(ctx context.Context, purpose mode, at position.Position, options relay.ReadOptions) (_ *Reader, err error) {
	r := &Reader{
		mode: purpose, config: o.config, conn: server.New(o.config), options: options, memory: o.memoryOf(options.Route), at: at,
		typeNames: map[uint32]pgoutput.TypeName{}, serverWarnings: rate.Sometimes{Interval: time.Minute},
	}
	defer func() {
		if err != nil {
			r.conn.Close()
		}
	}()
	if r.polled, err = parsePolled(at); err != nil {
		return nil, err
	}
	if options.Until != "" {
		end, err := position.Parse(options.Until)
		if err != nil {
			return nil, err
		}
		r.until = end.LSN
	}
	info, err := r.conn.Info(ctx)
	if err != nil {
		return nil, err
	}
	r.openedAt = info.Flushed
	r.watcher = watch.New(r.conn, options, &r.at, info)
	if err := r.prepare(ctx, info); err != nil {
		return nil, r.watcher.WithBlockedWrites(err)
	}
	r.watcher.Start(ctx, r.at.Plan)
	return r, nil
}

func (r *Reader) prepare(ctx context.Context, info server.Info) error {
	// This comes before any gap, since an upgrade is one, and the application's writes cannot wait for a reset.
	if err := r.watcher.CheckWrites(ctx); err != nil {
		return err
	}
	r.at.PublicationRow = r.watcher.PublicationRow()
	if err := checkHistory(ctx, r.conn, info, &r.at); err != nil {
		return err
	}
	if last := r.memory.lastDelivered.Load(); last != nil && last.generation == r.options.Generation {
		if err := r.conn.CheckTimeline(ctx, info, last.timeline, last.commit+1, "relay has sent events up to"); err != nil {
			return err
		}
	}
	if r.mode == live {
		if err := r.watcher.HoldParked(ctx); err != nil {
			return err
		}
	}
	if err := r.watcher.CheckSlot(ctx); err != nil {
		return err
	}
	if err := publication.Adopt(ctx, r.conn, &r.at, r.options.Start, true); err != nil {
		return err
	}
	if err := r.prepareCapture(ctx, info); err != nil || r.mode != live {
		return err
	}
	r.memory.advice.Do(func() {
		for _, advice := range info.Advice(r.config.Failover) {
			r.options.Log.Warn(advice)
		}
	})
	if err := r.config.HoldRows(ctx, r.options.Route); err != nil {
		return err
	}
	// The server takes up to the sender's timeout to drop a leader that froze.
	return r.conn.AwaitFreeSlot(ctx, r.at.Slot, 2*r.senderTimeout())
}

// prepareCapture makes the decoder, and the backfill or the snapshot that goes with it.
func (r *Reader) prepareCapture(ctx context.Context, info server.Info) error {
	r.tables = position.TableEditor{All: r.at.Tables, Edited: true}
	scanner := &changes.Scanner{Catalog: r.conn.NewCatalog(), Limits: r.config.Limits, Bytes: r.options.BatchBytes}
	options := capture.Options{
		Conn: r.conn, Catalog: scanner.Catalog, Tables: &r.tables, TypeNames: r.typeNames,
		CaughtUp: func() bool { return r.caughtUp }, Replay: r.mode == replay, Changes: r.options.Changes, Log: r.options.Log,
	}
	switch r.config.Capture {
	case config.Messages:
		r.options.Report(ignoredMetric, 0)
		r.decoder = &capture.Messages{Conn: r.conn, Encoding: info.Encoding}
	case config.Outbox:
		if _, err := capture.DescribeMappedOutbox(ctx, r.conn); err != nil {
			return err
		}
		r.outbox = capture.NewOutbox(options, capture.OutboxOptions{
			RecordColumns: r.mode == live, HasSeq: r.at.Origin != "", HasDeletes: func() bool { return r.hasDeletes },
		})
		r.decoder = r.outbox
		r.backfill = backfill.New(backfill.Options{
			Conn: r.conn, Scanner: scanner, Read: r.options, Plan: r.at.Plan, Progress: r.at.Backfill,
			Seq: r.outbox.Seq, ReferToRow: r.at.ReferToRow,
		})
	case config.Changes:
		if err := r.streamKeylessTablesFromNow(ctx); err != nil {
			return err
		}
		r.snapshot = snapshot.New(snapshot.Options{
			Config: r.config, Database: snapshot.Postgres{Conn: r.conn, Scanner: scanner}, Tables: &r.tables, Scan: r.at.Scan,
			ReferToRow: r.at.ReferToRow, Read: r.options,
		})
		r.decoder = capture.NewChanges(options, r.snapshot)
	}
	return nil
}

// streamKeylessTablesFromNow sets StreamedAfter for the tables that joined an older slot.
// The stream has all the changes of every transaction that has yet to begin.
func (r *Reader) streamKeylessTablesFromNow(ctx context.Context) error {
	for i, table := range r.at.Tables {
		if !table.AwaitsKeylessSnapshot() || table.StreamedAfter != "" {
			continue
		}
		xid, err := r.conn.NewXID(ctx)
		if err != nil {
			return err
		}
		r.at.Tables[i].StreamedAfter = mvcc.Snapshot{Xmin: xid, Xmax: xid}.String()
	}
	return nil
}
