package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/state"
)

const (
	// One write parks or unparks parkedPerWrite events at most, so that a failed one has little to repeat.
	// The number doubles after each full write that succeeds, up to mostParkedPerWrite.
	parkedPerWrite      = 100
	mostParkedPerWrite  = 3200
	parkedBytesPerWrite = 4 << 20
	// A checkpoint with more settled events than this may take longer to store than a renewal can wait.
	largeSettled = 1000
)

// offer is one or more offered writes, merged.
type offer struct {
	remaining relay.StoreWrite
	// split is set once the offer has needed more than one write.
	split  bool
	stored chan struct{}
}

// Offer hands over a write, which must have a checkpoint. Unless it is urgent it waits
// for the next renewal, or relay's own writes would keep an idle route busy.
func (w *Writer) Offer(write relay.StoreWrite, urgent bool) { w.offer(write, urgent) }

// Flush offers an urgent write, and returns once it is stored. The context must end with the term.
func (w *Writer) Flush(ctx context.Context, write relay.StoreWrite) error {
	select {
	case <-w.offer(write, true):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (w *Writer) offer(write relay.StoreWrite, urgent bool) (stored <-chan struct{}) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.next == nil {
		w.next = &offer{stored: make(chan struct{})}
	}
	merged := &w.next.remaining
	merged.Park = append(merged.Park, write.Park...)
	merged.Unpark = append(merged.Unpark, write.Unpark...)
	merged.Checkpoint = write.Checkpoint
	w.lastOffered = *write.Checkpoint
	if urgent {
		signal(w.hurry)
	}
	return w.next.stored
}

// LastOffered returns the checkpoint that was last offered, or else the one with which the term began.
func (w *Writer) LastOffered() relay.Checkpoint {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	return w.lastOffered
}

// Run renews the lease and stores what is offered, and calls afterRenewal after each success. It returns nil once stop
// is closed, and otherwise why the term is over. It lets a write that is under way finish, unless the context ends.
func (w *Writer) Run(ctx context.Context, stop <-chan struct{}, afterRenewal func()) error {
	// Extensions can keep the lease while every write fails, so the failures are timed as well.
	var firstFailure time.Time
	for {
		pause := state.RenewalPause(w.lease)
		if !firstFailure.IsZero() {
			pause = pause * 2 / 5
		}
		select {
		case <-stop:
			return nil
		case <-w.hurry:
		case <-time.After(pause):
		}
		err := w.write(ctx)
		switch {
		case err == nil:
			firstFailure = time.Time{}
			signal(w.renewed)
			afterRenewal()
			w.commitSkips(ctx)
		case errors.Is(err, relay.ErrLeaseLost), resilience.NeedsOperator(err):
			return err
		case !w.MaySend():
			return fmt.Errorf("cannot renew the lease: %w", err)
		case firstFailure.IsZero():
			firstFailure = time.Now()
		case time.Since(firstFailure) > w.lease.TTL:
			return fmt.Errorf("cannot store the checkpoint: %w", err)
		}
	}
}

// Finish stores what is left of the offers, once Run has returned.
func (w *Writer) Finish(ctx context.Context) error {
	for w.takeOffer() {
		err := w.write(ctx)
		// The first try may only have found that the connection was dead.
		if err != nil && !errors.Is(err, relay.ErrLeaseLost) && backoff.Sleep(ctx, min(w.lease.TTL/30, 100*time.Millisecond)) {
			err = w.write(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// takeOffer makes the next offer the current one if there is none, and reports whether there is anything to store.
func (w *Writer) takeOffer() bool {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.current == nil {
		w.current = w.next
		w.next = nil
	}
	return w.current != nil
}

// write renews the lease, and stores as much of the current offer as one write may hold.
func (w *Writer) write(ctx context.Context) error {
	var part relay.StoreWrite
	if w.takeOffer() {
		part = firstPart(w.current.remaining, w.perWrite)
	}
	if err := w.storePrerequisite(ctx, part); err != nil {
		return err
	}
	withStore := w.withStore
	if mayBeSlow(part) {
		withStore = w.withStoreExtending
	}
	err := withStore(ctx, func(ctx context.Context) error { return w.renew(ctx, part) })
	w.lastFailed = err != nil
	if err != nil {
		w.perWrite = parkedPerWrite
	} else if len(part.Park) == w.perWrite || len(part.Unpark) == w.perWrite {
		w.perWrite = min(2*w.perWrite, mostParkedPerWrite)
	}
	if err == nil && w.current != nil {
		w.partStored(part)
	}
	return err
}

// renew must have the store's turn.
func (w *Writer) renew(ctx context.Context, part relay.StoreWrite) error {
	if w.lastFailed && part.Checkpoint != nil && len(part.Park) > 0 {
		if err := w.respectSkips(ctx, part.Park); err != nil {
			return err
		}
	}
	write := w.uploads.remaining(part)
	asked := time.Now()
	notes, err := w.store.Renew(ctx, w.lease, write)
	if err != nil {
		return err
	}
	w.uploads.record(write)
	if write.Checkpoint != nil {
		// This comes before the notes, so that a route that hears of a skip no longer keeps the skipped event in memory.
		w.lastParked.Store(write.Checkpoint.LastParked)
	}
	w.notes.Store(&notes)
	w.recordRenewal(asked)
	return nil
}

// respectSkips keeps a write that is repeated from parking again what an operator has skipped since it first landed.
func (w *Writer) respectSkips(ctx context.Context, parking []relay.ParkedEvent) error {
	// After this renewal, the first write can no longer land.
	if _, err := w.store.Renew(ctx, w.lease, relay.StoreWrite{}); err != nil {
		return err
	}
	record, err := w.store.Load(ctx)
	for i, parked := range parking {
		parking[i].Amends = parked.Amends || parked.Ordinal <= record.LastParked
	}
	return err
}

// partStored takes the part of the current offer that the store has confirmed.
func (w *Writer) partStored(part relay.StoreWrite) {
	current := w.current
	current.remaining.Park = current.remaining.Park[len(part.Park):]
	current.remaining.Unpark = current.remaining.Unpark[len(part.Unpark):]
	if committer := w.committer.Load(); committer != nil {
		committer.stored(part)
	}
	if part.Checkpoint == nil {
		current.split = true
	} else {
		close(current.stored)
		w.current = nil
	}
	// The next part follows at once. So does the next offer, whose own signal may have been used up on a part of this one.
	if current.split {
		signal(w.hurry)
	}
}

// firstPart keeps the order of a relay.StoreWrite: its checkpoint comes with the last part.
func firstPart(whole relay.StoreWrite, most int) (part relay.StoreWrite) {
	var count, bytes int
	for count < min(len(whole.Park), most) && bytes < parkedBytesPerWrite {
		bytes += len(whole.Park[count].Body)
		count++
	}
	part.Park = whole.Park[:count]
	// A full part goes without the checkpoint, so that a failure to store the checkpoint does not repeat the bodies.
	if count < len(whole.Park) || bytes >= parkedBytesPerWrite {
		return part
	}
	part.Unpark = whole.Unpark[:min(len(whole.Unpark), most)]
	if len(part.Unpark) == len(whole.Unpark) {
		part.Checkpoint = whole.Checkpoint
	}
	return part
}

// mayBeSlow reports a write whose time depends on the link's speed or the store's capacity.
func mayBeSlow(write relay.StoreWrite) bool {
	if len(write.Park) > 0 || len(write.Unpark) > 0 {
		return true
	}
	c := write.Checkpoint
	return c != nil && (len(c.Settled) > largeSettled || len(c.Position)+len(c.Pending) > state.LargeCheckpoint)
}
