package lease

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// Committer tells one reader what the store has: the checkpoint, and the parked stubs that it counts.
// After Writer.Attach, only the writer may use it.
type Committer struct {
	reader     relay.Reader
	checkpoint relay.Checkpoint
	// stubs has the stored stubs by ordinal, including those that the checkpoint does not count yet.
	stubs map[uint64]relay.ParkedStub
	// listed has the stubs that count. It is built again only if stale is set.
	listed []relay.ParkedStub
	stale  bool
	// retryNote is the Retry note from before the stubs were last compared with the store. Every skip changes that note.
	retryNote string
	// unverified is set if stubs has one that may have left the store although the note has not changed since.
	unverified atomic.Bool
}

// NewCommitter takes the stored checkpoint, and reads the parked stubs with these ordinals.
// The caller must list all that the checkpoint counts, and must park nothing until it has called Attach.
func (w *Writer) NewCommitter(ctx context.Context, checkpoint relay.Checkpoint, stubs []uint64) (*Committer, error) {
	c := &Committer{checkpoint: checkpoint, stubs: map[uint64]relay.ParkedStub{}, retryNote: w.Control().Retry}
	for ordinals := range slices.Chunk(stubs, parkedPerWrite) {
		found, err := w.ReadParked(ctx, ordinals)
		if err != nil {
			return nil, err
		}
		c.apply(relay.StoreWrite{Park: found})
	}
	return c, nil
}

// Attach has the writer call the reader's Commit for each checkpoint that is stored from now on.
func (w *Writer) Attach(committer *Committer, reader relay.Reader) {
	committer.reader = reader
	w.committer.Store(committer)
}

// Detach undoes Attach.
func (w *Writer) Detach() { w.committer.Store(nil) }

// RecheckStubs has the next renewal compare the reader's stubs with the store.
// It is for a parked event that has left the store with no Retry note, such as one that was deleted by hand.
func (w *Writer) RecheckStubs() {
	if c := w.committer.Load(); c != nil {
		c.unverified.Store(true)
	}
}

// Stubs returns the stubs that count, by ordinal. It never changes a slice that it has returned.
func (c *Committer) Stubs() []relay.ParkedStub {
	if c.stale {
		all := slices.SortedFunc(maps.Values(c.stubs), func(a, b relay.ParkedStub) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
		c.listed = slices.DeleteFunc(all, func(stub relay.ParkedStub) bool { return stub.Ordinal > c.checkpoint.LastParked })
		c.stale = false
	}
	return c.listed
}

// stored takes a write that has succeeded, and commits its checkpoint if it has one.
func (c *Committer) stored(write relay.StoreWrite) {
	c.apply(write)
	if write.Checkpoint == nil {
		return
	}
	if write.Checkpoint.LastParked != c.checkpoint.LastParked && len(c.stubs) > len(c.listed) {
		c.stale = true // More of the stubs may count now.
	}
	c.checkpoint = *write.Checkpoint
	c.commit()
}

func (c *Committer) commit() {
	c.reader.Commit(relay.Committed{Position: c.checkpoint.Position, Settled: c.checkpoint.Settled, Parked: c.Stubs()})
}

func (c *Committer) apply(write relay.StoreWrite) {
	for _, parked := range write.Park {
		if parked.Ref == "" {
			c.remove(parked.Ordinal)
			continue
		}
		if _, known := c.stubs[parked.Ordinal]; parked.Amends && !known {
			c.unverified.Store(true) // The store has ignored the write if the stub was skipped.
		}
		c.stubs[parked.Ordinal] = stubOf(parked)
		c.stale = true
	}
	for _, ordinal := range write.Unpark {
		c.remove(ordinal)
	}
}

func (c *Committer) remove(ordinal uint64) {
	if _, known := c.stubs[ordinal]; known {
		delete(c.stubs, ordinal)
		c.stale = true
	}
}

func stubOf(parked relay.ParkedEvent) relay.ParkedStub {
	event, err := state.Event(parked)
	if err != nil {
		event = &relay.Event{Fault: &relay.Fault{Err: err, Ref: parked.Ref}} // The retry of the event reports the error.
	}
	event.Payload = nil
	return relay.ParkedStub{Ordinal: parked.Ordinal, Ref: parked.Ref, ID: state.Abridge(event.ID), Event: event}
}

// commitSkips commits the stored checkpoint again if an operator has skipped a stub. It follows
// a successful write, so the store counts the same events as the committer does.
func (w *Writer) commitSkips(ctx context.Context) {
	c := w.committer.Load()
	if c == nil {
		return
	}
	note := w.Control().Retry
	// The flag is cleared before the listing, so that a RecheckStubs during the listing leads to another.
	unverified := c.unverified.Swap(false)
	if note == c.retryNote && !unverified {
		return
	}
	var skipped []uint64
	var page []relay.ParkedEvent
	for _, stub := range c.Stubs() {
		if len(page) == 0 || page[len(page)-1].Ordinal < stub.Ordinal {
			var err error
			if page, err = w.ListParked(ctx, stub.Ordinal-1); err != nil {
				c.unverified.Store(true) // The next renewal tries again.
				return
			}
		}
		if !slices.ContainsFunc(page, func(parked relay.ParkedEvent) bool { return parked.Ordinal == stub.Ordinal }) {
			skipped = append(skipped, stub.Ordinal)
		}
	}
	c.retryNote = note
	if len(skipped) > 0 {
		c.apply(relay.StoreWrite{Unpark: skipped})
		c.commit()
	}
}
