package wal

import (
	"context"
	"encoding/json"
	"math"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
)

const watchEvery = time.Second

var (
	retainedMetric = relay.Metric{Name: "relay_wal_retained_bytes", Help: "WAL that the route's slot keeps on the server's disk."}
	headroomMetric = relay.Metric{Name: "relay_wal_headroom_bytes", Help: "WAL that may still be written before the slot is lost, or +Inf with no cap."}
)

// watcher looks out for what the stream does not show, even while the route is
// full: DDL, a lost slot, and a server that is waiting to shut down. It also
// decides when the slot is confirmed.
type watcher struct {
	source   *Source
	db       *pgdb.DB
	options  relay.ReadOptions
	expected plan
	// version is the server's. It and blocked belong to the goroutine that runs the watcher, once that has begun.
	version int
	blocked blockedWrites

	mutex  sync.Mutex
	stream *replication.Stream
	// stored is the highest position that is checkpointed, and confirmed the highest that the slot may know of.
	stored, confirmed lsn
	held              hold
	// paced is set if standbys copy the slot. One that did so before it had the
	// checkpoint too would show a gap, so a position then waits until they have got past its storing.
	paced   bool
	waiting struct{ position, storedBy lsn }
	// sample is the oldest look at the server that the reader has not passed.
	sample  *server
	failure error
}

// check runs every test once.
func (w *watcher) check(ctx context.Context) error {
	// It comes first, so that a standby that has the WAL up to found.flushed has all that it saw.
	confirmable, err := w.reviewHold(ctx)
	if err != nil {
		return err
	}
	found, err := w.source.describeServer(ctx, w.db)
	if err != nil || w.expected.Stretch != nil { // An excerpt has no slot of its own to watch.
		return err
	}
	state, err := w.source.readSlot(ctx, w.db, w.expected.Slot)
	if err != nil {
		return err
	}
	headroom := math.Inf(1)
	if state.Headroom != nil {
		headroom = float64(*state.Headroom)
	}
	w.options.Report(retainedMetric, float64(state.Retained))
	w.options.Report(headroomMetric, headroom)
	if err := w.reloadCheckpoint(ctx, lsn(state.Confirmed)); err != nil {
		return err
	}
	var newPin bool
	if found.replicated != nil && w.source.Failover && w.options.Route != "" {
		err = w.db.Do(ctx, w.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			newPin, err = slot.HasNewPin(ctx, conn, w.options.Route)
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := w.applySlotState(state, found, confirmable, newPin); err != nil {
		return err
	}
	return found.refusal()
}

// applySlotState confirms what may be confirmed, and returns the slot's fault if it has one.
// With newPin the slot stays where it is, so that the standbys can synchronize the pin.
func (w *watcher) applySlotState(state slot.State, found server, confirmable lsn, newPin bool) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	err := checkSlot(w.expected.Slot, state, w.stored)
	if w.sample == nil {
		w.sample = &found
	}
	// A position below the slot's could move it back.
	w.confirm(min(lsn(state.Confirmed), w.stored))
	if w.paced = found.replicated != nil && w.source.Failover; !w.paced {
		w.confirm(w.held.cap(w.stored))
	} else if !newPin && w.waiting.storedBy <= lsn(*found.replicated) {
		w.confirm(w.waiting.position)
		w.waiting.position, w.waiting.storedBy = confirmable, found.flushed
	}
	return err
}

// reloadCheckpoint is for a reader that only checks a position. The route may have stored a later one and moved its slot since
// that was loaded. A checkpoint is stored before the slot is confirmed, so one that is loaded after reading the slot is never behind it.
func (w *watcher) reloadCheckpoint(ctx context.Context, confirmed lsn) error {
	if w.options.Route != "" || confirmed <= w.stored {
		return nil
	}
	return w.db.Do(ctx, w.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT greatest(max((position->>'lsn')::pg_lsn), $2::pg_lsn) - '0/0' FROM relay.routes JOIN relay.slots USING (route)
			WHERE slot = $1 AND position->>'slot' = slot`, w.expected.Slot, w.stored.String()).Scan((*uint64)(&w.stored))
	})
}

func (w *watcher) checkAll(ctx context.Context) error {
	if err := w.check(ctx); err != nil {
		return err
	}
	found, err := w.source.readPublication(ctx, w.db, w.expected.Slot)
	if err != nil {
		return err
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if err := w.source.publicationDrift(&w.expected, found); err != nil {
		return err
	}
	w.expected.PublicationRow = found.row
	return nil
}

// publicationRow returns the latest version that was no gap. It changes with the publication's owner.
func (w *watcher) publicationRow() publicationRow {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.expected.PublicationRow
}

// run drops the stream at the first fault, since the server cannot shut down while it is attached.
func (w *watcher) run(ctx context.Context) {
	for backoff.Sleep(ctx, watchEvery) {
		if err := panics.Catch(func() error { return w.watchOnce(ctx) }); err != nil && ctx.Err() == nil {
			w.mutex.Lock()
			defer w.mutex.Unlock()
			if w.failure = err; w.stream != nil {
				w.stream.Abort()
			}
			w.options.Fail(err)
			return
		}
	}
}

// blame prefers the watcher's failure to the broken stream that follows from it.
func (w *watcher) blame(err error) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.failure != nil {
		return w.failure
	}
	return err
}

func (w *watcher) attach(stream *replication.Stream) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.stream = stream
	w.confirm(w.confirmed)
}

func (w *watcher) confirm(at lsn) {
	if w.confirmed = max(w.confirmed, at); w.stream != nil {
		w.stream.Confirm(uint64(w.confirmed))
	}
}

// Commit implements relay.Reader. A position inside a transaction is where
// its commit starts, so the slot keeps all of it.
func (w *watcher) Commit(committed relay.Committed) {
	position := committed.Position
	var at struct{ LSN lsn }
	if json.Unmarshal([]byte(position), &at) != nil {
		return
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.stored = max(w.stored, at.LSN); !w.paced {
		w.confirm(w.held.cap(w.stored))
	}
}

// snapshotBefore returns a snapshot that sees only transactions before the position, or "".
func (w *watcher) snapshotBefore(at lsn) (snapshot string) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.sample != nil && w.sample.inserted <= at {
		snapshot, w.sample = w.sample.snapshot, nil
	}
	return snapshot
}
