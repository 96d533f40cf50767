package route

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/state"
)

const (
	// checkpointEvery bounds what a crash repeats while events flow.
	checkpointEvery = 200 * time.Millisecond
	// longestRenewalPause is the limit of relay.Lease.RenewalPause.
	longestRenewalPause = time.Second
	// One write parks or unparks no more than this, so that a failed one has little to repeat.
	parkedPerWrite, parkedBytesPerWrite = 100, 4 << 20
	// A checkpoint with more settled events than this may take longer to store than a renewal can wait.
	largeSettled = 1000
)

// keeper renews one term of a lease, and stores checkpoints with the renewals.
type keeper struct {
	lease relay.Lease
	// renewed is when the last successful write was asked for. The store
	// counts from later than that, so this side always gives up first.
	renewed atomic.Pointer[time.Time]
	notes   atomic.Pointer[relay.Notes]
	// committer is set while a reader is to be told of each checkpoint that has been stored.
	committer atomic.Pointer[committer]
	// hurry asks for a renewal ahead of time, and written tells of each success.
	hurry, written chan struct{}

	// storeTurn is a lock. A simulated clock would stand still while anything waited for a mutex.
	storeTurn chan struct{}
	store     relay.Store
	// uploads is the route's, and is used only by write.
	uploads *uploads

	mutex sync.Mutex
	// latest is the last checkpoint that was offered, and next has it until it is taken up as current.
	latest        relay.Checkpoint
	next, current *offer
	// partial is set once current has needed more than one write, and unsure while a write that failed may have landed.
	partial, unsure bool
}

// offer is one or more writes merged.
type offer struct {
	relay.StoreWrite
	stored chan struct{}
}

func newKeeper(store relay.Store, lease relay.Lease, record relay.RouteRecord, asked time.Time, uploads *uploads) *keeper {
	uploads.begin(lease, record.Checkpoint)
	k := &keeper{
		store: store, uploads: uploads, lease: lease, latest: record.Checkpoint,
		storeTurn: make(chan struct{}, 1), hurry: make(chan struct{}, 1), written: make(chan struct{}, 1),
	}
	k.renewed.Store(&asked)
	k.notes.Store(&record.Notes)
	return k
}

// maySend reports whether the term is sure to last a little longer.
func (k *keeper) maySend() bool {
	return time.Since(*k.renewed.Load()) < k.lease.TTL*9/10
}

func (k *keeper) note(topic relay.NoteKey) string { return (*k.notes.Load())[topic] }

// withStore takes turns with the renewals, so the work must be brief.
func (k *keeper) withStore(ctx context.Context, work func(context.Context, relay.Store) error) error {
	k.storeTurn <- struct{}{}
	defer func() { <-k.storeTurn }()
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	return work(ctx, k.store)
}

// withStoreAtLength is withStore for work that may move much data. It sets no deadline, and extends the lease meanwhile.
func (k *keeper) withStoreAtLength(ctx context.Context, work func(context.Context, relay.Store) error) error {
	k.storeTurn <- struct{}{}
	defer func() { <-k.storeTurn }()
	extension := state.Extension{Store: k.store, Lease: k.lease, Renewed: *k.renewed.Load(), Extended: func(asked time.Time, notes relay.Notes) {
		// A retry follows a skip. It waits for the renewal, since the route may still have the skipped event in memory until then.
		notes[state.Retry] = k.note(state.Retry)
		k.notes.Store(&notes)
		k.noteRenewal(asked)
		signal(k.written)
	}}
	return extension.During(ctx, func(ctx context.Context) error { return work(ctx, k.store) })
}

// noteRenewal keeps the latest time, since a long write ends after the extensions that were asked for during it.
func (k *keeper) noteRenewal(asked time.Time) {
	for last := k.renewed.Load(); asked.After(*last) && !k.renewed.CompareAndSwap(last, &asked); {
		last = k.renewed.Load()
	}
}

// offer hands over a write with a checkpoint, and returns a channel that is closed
// once it is stored. One that is not urgent waits for the renewal, or relay's own
// writes would keep an idle route busy.
func (k *keeper) offer(write relay.StoreWrite, urgent bool) <-chan struct{} {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if k.next == nil {
		k.next = &offer{stored: make(chan struct{})}
	}
	k.next.Park, k.next.Unpark = append(k.next.Park, write.Park...), append(k.next.Unpark, write.Unpark...)
	if k.latest, k.next.Checkpoint = *write.Checkpoint, write.Checkpoint; urgent {
		signal(k.hurry)
	}
	return k.next.stored
}

// flush returns once the write is stored. The context must end with the term.
func (k *keeper) flush(ctx context.Context, write relay.StoreWrite) error {
	select {
	case <-k.offer(write, true):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (k *keeper) lastOffered() relay.Checkpoint {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	return k.latest
}

func signal(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}

// run renews until stop is closed, or returns why the term is over. A write
// under way is left to finish, unless the context ends.
func (k *keeper) run(ctx context.Context, stop <-chan struct{}, renewed func()) error {
	usual := state.RenewalPause(k.lease)
	// Extensions can keep the lease while every write fails, so the failures are timed as well.
	var firstFailure time.Time
	for pause := usual; ; {
		select {
		case <-stop:
			return nil
		case <-k.hurry:
		case <-time.After(pause):
		}
		switch err := k.write(ctx); {
		case err == nil:
			pause, firstFailure = usual, time.Time{}
			signal(k.written)
			renewed()
			k.reportSkips(ctx)
		case errors.Is(err, relay.ErrLeaseLost), isHalt(err):
			return err
		case !k.maySend():
			return fmt.Errorf("cannot renew the lease: %w", err)
		case firstFailure.IsZero():
			pause, firstFailure = usual*2/5, time.Now()
		case time.Since(firstFailure) > k.lease.TTL:
			return fmt.Errorf("cannot store the checkpoint: %w", err)
		}
	}
}

// write renews the lease, and stores as much of what was offered as one write may hold.
func (k *keeper) write(ctx context.Context) error {
	var part relay.StoreWrite
	if k.takeUp() {
		part = k.current.firstPart()
	}
	var asked time.Time
	withStore := k.withStore
	if mayBeSlow(part) {
		withStore = k.withStoreAtLength
	}
	err := withStore(ctx, func(ctx context.Context, store relay.Store) error {
		if k.unsure && part.Checkpoint != nil && len(part.Park) > 0 {
			if err := k.respectSkips(ctx, store, part.Park); err != nil {
				return err
			}
		}
		remaining := k.uploads.remaining(part)
		asked = time.Now()
		notes, err := store.Renew(ctx, k.lease, remaining)
		if err == nil {
			k.uploads.record(remaining)
			k.notes.Store(&notes)
		}
		return err
	})
	if k.unsure = err != nil; err != nil {
		return err
	}
	k.noteRenewal(asked)
	if k.current == nil {
		return nil
	}
	if c := k.committer.Load(); c != nil {
		c.stored(part)
	}
	if k.current.Park, k.current.Unpark = k.current.Park[len(part.Park):], k.current.Unpark[len(part.Unpark):]; part.Checkpoint == nil {
		k.partial = true
		signal(k.hurry)
		return nil
	}
	close(k.current.stored)
	// The call to hurry for the next offer may have been used up on this one.
	if k.current = nil; k.partial {
		k.partial = false
		signal(k.hurry)
	}
	return nil
}

// mayBeSlow reports a write whose time depends on the link's speed or the store's capacity.
func mayBeSlow(write relay.StoreWrite) bool {
	c := write.Checkpoint
	return len(write.Park) > 0 || len(write.Unpark) > 0 || c != nil && (len(c.Settled) > largeSettled || len(c.Position)+len(c.Pending) > state.LargeCheckpoint)
}

// respectSkips keeps a write that is repeated from parking again what an operator has skipped since it first landed.
func (k *keeper) respectSkips(ctx context.Context, store relay.Store, parking []relay.ParkedEvent) error {
	// After this renewal, the first write can no longer land.
	if _, err := store.Renew(ctx, k.lease, relay.StoreWrite{}); err != nil {
		return err
	}
	record, err := store.Load(ctx)
	for i, parked := range parking {
		parking[i].Amends = parked.Amends || parked.Ordinal <= record.LastParked
	}
	return err
}

// takeUp reports whether there is anything to store.
func (k *keeper) takeUp() bool {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if k.current == nil {
		k.current, k.next = k.next, nil
	}
	return k.current != nil
}

// firstPart keeps the order of a relay.StoreWrite: its checkpoint comes with the last part.
func (o *offer) firstPart() (part relay.StoreWrite) {
	count, bytes := 0, 0
	for ; count < min(len(o.Park), parkedPerWrite) && bytes < parkedBytesPerWrite; count++ {
		bytes += len(o.Park[count].Body)
	}
	// A full part goes without the checkpoint, so that a failure to store that does not repeat the bodies.
	if part.Park = o.Park[:count]; count < len(o.Park) || bytes >= parkedBytesPerWrite {
		return part
	}
	if part.Unpark = o.Unpark[:min(len(o.Unpark), parkedPerWrite)]; len(part.Unpark) == len(o.Unpark) {
		part.Checkpoint = o.Checkpoint
	}
	return part
}

// finish stores what is left to store. It is called once run has returned.
func (k *keeper) finish(ctx context.Context) error {
	var err error
	for err == nil && k.takeUp() {
		// The first try may only have found that the connection was dead.
		if err = k.write(ctx); err != nil && !errors.Is(err, relay.ErrLeaseLost) && backoff.Sleep(ctx, min(k.lease.TTL/30, 100*time.Millisecond)) {
			err = k.write(ctx)
		}
	}
	return err
}
