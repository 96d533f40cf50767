// Package watch confirms a reader's slot, and looks out for what the stream does not show: DDL, a lost
// slot, and a server that is waiting to shut down. It does so even while the route is full and reads nothing.
package watch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

const (
	checkEvery       = time.Second
	checkWritesEvery = 2 * time.Second
	// generatedVersion is the first to publish stored generated columns, and to require that of a replica identity's.
	generatedVersion = 180000
)

var (
	retainedMetric = relay.Metric{Name: "relay_wal_retained_bytes", Help: "WAL that the route's slot keeps on the server's disk."}
	headroomMetric = relay.Metric{
		Name: "relay_wal_headroom_bytes", Help: "WAL that may still be written before the slot is lost, or +Inf with no cap.",
	}
	blockedTablesMetric = relay.Metric{
		Name: "relay_wal_blocked_tables",
		Help: "Tables and partitions on which Postgres fails updates and deletes because the route's publication has them.",
	}
)

// Watcher has one goroutine between Start and Stop. It never changes the reader's position.
type Watcher struct {
	conn    *server.Conn
	options relay.ReadOptions
	slot    string
	// ownsSlot is false for a range, which reads a temporary copy.
	ownsSlot    bool
	holdWarning rate.Sometimes

	// After Start, these belong to the watcher's goroutine.
	version                     int
	blockedWrites               string
	writesChecked, writesLogged time.Time

	cancel  context.CancelFunc
	running sync.WaitGroup

	mutex     sync.Mutex
	confirmer confirmer
	// expected is what the publication must match.
	expected position.Plan
	// sample is the oldest look at the server that the reader has not passed.
	sample  *server.Info
	failure error
}

// New returns the watcher of a reader that opens at a position.
func New(conn *server.Conn, options relay.ReadOptions, at *position.Position, info server.Info) *Watcher {
	return &Watcher{
		conn: conn, options: options, slot: at.Slot, ownsSlot: at.Range == nil, version: info.Version,
		holdWarning: rate.Sometimes{Interval: 10 * time.Minute}, confirmer: confirmer{stored: at.LSN}, expected: at.Plan,
	}
}

// HoldParked keeps the slot from passing the route's parked events. A route's own reader must call it before CheckSlot.
func (w *Watcher) HoldParked(ctx context.Context) error {
	record, err := w.conn.Record(ctx, w.options.Route)
	w.confirmer.hold = Hold{Slot: w.slot, Database: w.expected.Database, ParkedBefore: record.ParkedBefore}
	w.confirmer.hold.SetParked(w.options.Parked)
	return err
}

// Start checks each second that the slot is intact and that the publication matches the plan. At the first
// failure it calls ReadOptions.Fail and drops the stream, since the server cannot shut down while one is attached.
func (w *Watcher) Start(ctx context.Context, plan position.Plan) {
	w.expected = plan
	w.expected.Tables = slices.Clone(plan.Tables)
	ctx, w.cancel = context.WithCancel(context.WithoutCancel(ctx))
	w.running.Go(func() {
		for backoff.Sleep(ctx, checkEvery) {
			if err := panics.Catch(func() error { return w.tick(ctx) }); err != nil && ctx.Err() == nil {
				w.fail(err)
				return
			}
		}
	})
}

// Stop waits for the goroutine to end, if there is one.
func (w *Watcher) Stop() {
	if w.cancel != nil {
		w.cancel()
		w.running.Wait()
	}
}

func (w *Watcher) tick(ctx context.Context) error {
	err := w.CheckAll(ctx)
	// A gap ends the watching, so writes are checked one last time.
	if errors.Is(err, relay.ErrGap) || err == nil && time.Since(w.writesChecked) >= checkWritesEvery {
		writesErr := w.CheckWrites(ctx)
		return cmp.Or(w.WithBlockedWrites(err), writesErr)
	}
	return err
}

func (w *Watcher) fail(err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.failure = err
	if w.confirmer.link != nil {
		w.confirmer.link.Abort()
	}
	w.options.Fail(err)
}

// Failure returns the error for which the watcher dropped the stream, or nil.
func (w *Watcher) Failure() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.failure
}

// CheckSlot checks the server and the slot, and confirms what may be confirmed.
func (w *Watcher) CheckSlot(ctx context.Context) error {
	w.mutex.Lock()
	seen := observation{confirmable: w.confirmer.confirmable()}
	w.mutex.Unlock()

	info, err := w.conn.Info(ctx)
	if err != nil || !w.ownsSlot {
		return err
	}
	found, err := w.conn.Slot(ctx, w.slot)
	if err != nil {
		return err
	}
	headroom := math.Inf(1)
	if found.Headroom != nil {
		headroom = float64(*found.Headroom)
	}
	w.options.Report(retainedMetric, float64(found.Retained))
	w.options.Report(headroomMetric, headroom)
	seen.flushed = info.Flushed
	seen.slotAt = found.Confirmed
	if info.Replicated != nil && w.conn.Config.Failover {
		seen.replicated = info.Replicated
		if err := w.conn.QueryRow(ctx, slot.HasNewPinSQL, w.options.Route).Scan(&seen.newPin); err != nil {
			return err
		}
	}

	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.sample == nil {
		w.sample = &info
	}
	w.confirmer.observe(seen)
	stored := w.confirmer.stored
	if first, held := w.confirmer.hold.First(seen.slotAt); held && first.Commit < stored {
		w.holdWarning.Do(func() {
			w.options.Log.Warn("the slot keeps all WAL since a parked event that relay could not store whole; see `relay parked list`",
				"id", first.ID, "bytes", uint64(stored-first.Commit))
		})
	}
	if err := found.GapAt(stored); err != nil {
		return err
	}
	return info.Check(0)
}

// CheckAll is CheckSlot, and also checks the publication.
func (w *Watcher) CheckAll(ctx context.Context) error {
	if err := w.CheckSlot(ctx); err != nil {
		return err
	}
	found, err := publication.Read(ctx, w.conn, w.slot)
	if err != nil {
		return err
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if err := found.Drift(w.conn.Config.Capture, &w.expected); err != nil {
		return err
	}
	w.expected.PublicationRow = found.Row
	return nil
}

// PublicationRow returns the latest version that was no gap. It changes with the publication's owner, and when CheckWrites repairs it.
func (w *Watcher) PublicationRow() position.PublicationRow {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.expected.PublicationRow
}

// Attach gives the watcher the connection through which to confirm, or nil.
func (w *Watcher) Attach(link Link) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.confirmer.link = link
	w.confirmer.confirm(w.confirmer.confirmed)
}

// Commit is relay.Reader's.
func (w *Watcher) Commit(committed relay.Committed) {
	var at struct{ LSN position.LSN }
	if json.Unmarshal([]byte(committed.Position), &at) != nil {
		return
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.confirmer.commit(at.LSN, committed.Parked)
}

// SnapshotBefore returns a new snapshot that sees only transactions before an LSN, or "" if it has none yet.
func (w *Watcher) SnapshotBefore(at position.LSN) string {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	sample := w.sample
	if sample == nil || sample.Inserted > at {
		return ""
	}
	w.sample = nil
	return sample.Snapshot
}

// CheckWrites reports the tables on which the route's publication makes the application's writes fail, after repairing
// what it can. Such tables are no error, since halting the route would not let the writes succeed. Call it only before Start.
func (w *Watcher) CheckWrites(ctx context.Context) error {
	captured := w.conn.Config.Capture
	if captured == config.Messages || !w.ownsSlot {
		return nil
	}
	w.writesChecked = time.Now()
	// An outbox's two publications must change together, which only `relay init` does.
	if w.version >= generatedVersion && captured == config.Changes {
		if err := w.publishGenerated(ctx); err != nil {
			return err
		}
	}
	problems, err := publication.IdentityProblems(ctx, w.conn, w.slot)
	if err != nil {
		return err
	}
	const maxNamed = 5
	var named []string
	tables := map[string]bool{}
	for _, problem := range problems {
		if !problem.BlocksWrites() {
			continue
		}
		tables[problem.Table] = true
		if len(named) < maxNamed {
			named = append(named, problem.String())
		}
	}
	w.options.Report(blockedTablesMetric, float64(len(tables)))
	text := strings.Join(named, ". ")
	if text == "" && w.blockedWrites != "" {
		w.options.Log.Info("the route's publication no longer makes updates and deletes fail")
	}
	if text != "" && (text != w.blockedWrites || time.Since(w.writesLogged) > time.Minute) {
		w.writesLogged = time.Now()
		w.options.Log.Error(text, "tables", len(tables))
	}
	w.blockedWrites = text
	return nil
}

// publishGenerated makes a repair that is no gap: if the repair replaced the expected row, the new row is expected.
func (w *Watcher) publishGenerated(ctx context.Context) error {
	before, after, err := publication.PublishGenerated(ctx, w.conn, w.slot)
	if err != nil || before == after {
		return err
	}
	w.options.Log.Warn("set publish_generated_columns on the route's publication, without which Postgres 18 can fail the application's updates",
		"publication", w.slot)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if !before.AlteredSince(w.expected.PublicationRow) {
		w.expected.PublicationRow = after
	}
	return nil
}

// WithBlockedWrites adds what CheckWrites last found to the reason of a halt, because a halted route has no watcher to report it.
func (w *Watcher) WithBlockedWrites(err error) error {
	if err == nil || w.blockedWrites == "" {
		return err
	}
	return fmt.Errorf("%s. The route also has this fault: %w", w.blockedWrites, err)
}
