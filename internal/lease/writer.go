package lease

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// WriteTimeout bounds a call to the store that moves little data.
const WriteTimeout = 5 * time.Second

// safetyMargin is the last part of a term, in which the leader starts no call; see the package comment.
func safetyMargin(ttl time.Duration) time.Duration { return ttl / 10 }

// Writer is the leader's access to the store during one term. One goroutine calls Run and then Finish.
// Any goroutine may call the other methods.
type Writer struct {
	lease relay.Lease
	// renewedAt is when the last successful write was asked for.
	renewedAt atomic.Pointer[time.Time]
	notes     atomic.Pointer[relay.Notes]
	// lastParked is that of the stored checkpoint.
	lastParked atomic.Uint64
	committer  atomic.Pointer[Committer]
	// hurry asks for a renewal ahead of time, and renewed tells of each success.
	hurry, renewed chan struct{}

	// storeTurn is a lock on the store. It is a channel because a simulated clock stands still while anything waits for a mutex.
	storeTurn chan struct{}
	store     relay.Store

	// mutex guards lastOffered and next.
	mutex       sync.Mutex
	lastOffered relay.Checkpoint
	next        *offer

	// Only Run and Finish use the rest. The current offer is the one that is being stored.
	current *offer
	// lastFailed is set after a write that failed, and so may have landed.
	lastFailed bool
	// perWrite is how many events the next write may park, and unpark.
	perWrite int
	uploads  *uploads
	// prerequisite may be nil.
	prerequisite Prerequisite
}

func newWriter(store relay.Store, lease relay.Lease, record relay.RouteRecord, asked time.Time, uploads *uploads) *Writer {
	uploads.begin(lease, record.Checkpoint)
	w := &Writer{
		store: store, uploads: uploads, lease: lease, lastOffered: record.Checkpoint, perWrite: parkedPerWrite,
		storeTurn: make(chan struct{}, 1), hurry: make(chan struct{}, 1), renewed: make(chan struct{}, 1),
	}
	w.renewedAt.Store(&asked)
	w.notes.Store(&record.Notes)
	w.lastParked.Store(record.LastParked)
	return w
}

// MaySend reports whether the term is sure to last a little longer.
func (w *Writer) MaySend() bool {
	return time.Since(*w.renewedAt.Load()) < w.lease.TTL-safetyMargin(w.lease.TTL)
}

// Renewed has a value after each renewal, which may have brought new notes or let sending go on. It is for one receiver.
func (w *Writer) Renewed() <-chan struct{} { return w.renewed }

// Notes are those that the last renewal brought. The caller must not change them.
func (w *Writer) Notes() relay.Notes { return *w.notes.Load() }

// Control is short for ControlIn(w.Notes()).
func (w *Writer) Control() Control { return ControlIn(w.Notes()) }

// StoredLastParked is the LastParked of the last checkpoint that the store has confirmed.
func (w *Writer) StoredLastParked() uint64 { return w.lastParked.Load() }

// SetNote stores a note.
func (w *Writer) SetNote(ctx context.Context, key relay.NoteKey, value string) error {
	return w.withStore(ctx, func(ctx context.Context) error { return w.store.Note(ctx, key, value) })
}

// TrySetNote is SetNote for a note that may be lost. If the store is failing, the next renewal shows that.
func (w *Writer) TrySetNote(key relay.NoteKey, value string) {
	_ = w.withStore(context.Background(), func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, w.lease.TTL/2)
		defer cancel()
		return w.store.Note(ctx, key, value)
	})
}

// ListParked is that of relay.Store.
func (w *Writer) ListParked(ctx context.Context, after uint64) (page []relay.ParkedEvent, err error) {
	err = w.withStoreExtending(ctx, func(ctx context.Context) error {
		page, err = w.store.ListParked(ctx, after)
		return err
	})
	return page, err
}

// ReadParked is that of relay.Store.
func (w *Writer) ReadParked(ctx context.Context, ordinals []uint64) (found []relay.ParkedEvent, err error) {
	if len(ordinals) == 0 {
		return nil, nil
	}
	err = w.withStoreExtending(ctx, func(ctx context.Context) error {
		found, err = w.store.ReadParked(ctx, ordinals)
		return err
	})
	return found, err
}

// withStore takes turns with the renewals, so the work must be brief.
func (w *Writer) withStore(ctx context.Context, work func(context.Context) error) error {
	w.storeTurn <- struct{}{}
	defer func() { <-w.storeTurn }()
	ctx, cancel := context.WithTimeout(ctx, WriteTimeout)
	defer cancel()
	return work(ctx)
}

// withStoreExtending is withStore for work that may move much data. It sets no deadline, and extends the lease meanwhile.
func (w *Writer) withStoreExtending(ctx context.Context, work func(context.Context) error) error {
	w.storeTurn <- struct{}{}
	defer func() { <-w.storeTurn }()
	extension := state.Extension{Store: w.store, Lease: w.lease, Renewed: *w.renewedAt.Load(), Extended: w.extended}
	return extension.During(ctx, work)
}

func (w *Writer) extended(asked time.Time, notes relay.Notes) {
	// A Retry note may follow a skip. It waits for the next renewal, since until then the route may have the skipped event in memory.
	notes[state.Retry] = w.Control().Retry
	w.notes.Store(&notes)
	w.recordRenewal(asked)
	signal(w.renewed)
}

// recordRenewal keeps the latest time, since a long write ends after the extensions that were asked for during it.
func (w *Writer) recordRenewal(asked time.Time) {
	for {
		last := w.renewedAt.Load()
		if !asked.After(*last) || w.renewedAt.CompareAndSwap(last, &asked) {
			return
		}
	}
}

func signal(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}
