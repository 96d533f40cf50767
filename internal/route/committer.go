package route

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// committer tells one reader what the store has: the checkpoint, and the parked stubs that count.
// Once the keeper has it, only the goroutine that writes to the store uses it.
type committer struct {
	reader     relay.Reader
	checkpoint relay.Checkpoint
	// stubs has the stored stubs by ordinal, including those that the checkpoint does not count yet.
	stubs map[uint64]relay.ParkedStub
	// listed has the stubs that count. It is built again only if stale is set.
	listed []relay.ParkedStub
	stale  bool
	// retryNote is the Retry note from before the stubs were last compared with the store. Every skip changes that note.
	retryNote string
	// unverified is set if stubs has one that may have been skipped although the note has not changed since.
	unverified bool
}

// newCommitter reads the parked stubs that a stored checkpoint counts. Nothing may be parked until the keeper has the committer.
func (k *keeper) newCommitter(ctx context.Context, checkpoint relay.Checkpoint) (*committer, error) {
	c := &committer{checkpoint: checkpoint, stubs: map[uint64]relay.ParkedStub{}, retryNote: k.note(state.Retry)}
	var ordinals []uint64
	for after := uint64(0); after < checkpoint.LastParked; {
		page, err := k.listParked(ctx, after)
		if err != nil {
			return nil, err
		}
		if len(page) == 0 {
			break
		}
		for _, parked := range page {
			if parked.Ref != "" {
				ordinals = append(ordinals, parked.Ordinal)
			}
		}
		after = page[len(page)-1].Ordinal
	}
	for chunk := range slices.Chunk(ordinals, parkedPerWrite) {
		err := k.withStoreAtLength(ctx, func(ctx context.Context, store relay.Store) error {
			found, err := store.ReadParked(ctx, chunk)
			c.apply(relay.StoreWrite{Park: found})
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (k *keeper) listParked(ctx context.Context, after uint64) (page []relay.ParkedEvent, err error) {
	err = k.withStoreAtLength(ctx, func(ctx context.Context, store relay.Store) error {
		page, err = store.ListParked(ctx, after)
		return err
	})
	return page, err
}

// stored takes a write that has succeeded, and commits its checkpoint if it has one.
func (c *committer) stored(write relay.StoreWrite) {
	c.apply(write)
	if write.Checkpoint != nil {
		c.stale = c.stale || write.Checkpoint.LastParked != c.checkpoint.LastParked && len(c.stubs) > len(c.listed)
		c.checkpoint = *write.Checkpoint
		c.commit()
	}
}

func (c *committer) apply(write relay.StoreWrite) {
	for _, parked := range write.Park {
		if parked.Ref == "" {
			c.remove(parked.Ordinal)
			continue
		}
		if _, known := c.stubs[parked.Ordinal]; parked.Amends && !known {
			c.unverified = true // The store has ignored the write if the stub was skipped.
		}
		c.stubs[parked.Ordinal] = stubOf(parked)
		c.stale = true
	}
	for _, ordinal := range write.Unpark {
		c.remove(ordinal)
	}
}

func (c *committer) remove(ordinal uint64) {
	if _, known := c.stubs[ordinal]; known {
		delete(c.stubs, ordinal)
		c.stale = true
	}
}

func stubOf(parked relay.ParkedEvent) relay.ParkedStub {
	event, err := state.Event(parked)
	if err != nil {
		event = &relay.Event{Fault: &relay.Fault{Ref: parked.Ref}} // The retry of the event reports the error.
	}
	event.Payload = nil
	return relay.ParkedStub{Ordinal: parked.Ordinal, Ref: parked.Ref, ID: state.Abridge(event.ID), Event: event}
}

// list returns the stubs that count, by ordinal. It never changes a slice that it has returned.
func (c *committer) list() []relay.ParkedStub {
	if c.stale {
		all := slices.SortedFunc(maps.Values(c.stubs), func(a, b relay.ParkedStub) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
		c.listed = slices.DeleteFunc(all, func(stub relay.ParkedStub) bool { return stub.Ordinal > c.checkpoint.LastParked })
		c.stale = false
	}
	return c.listed
}

func (c *committer) commit() {
	c.reader.Commit(relay.Committed{Position: c.checkpoint.Position, Settled: c.checkpoint.Settled, Parked: c.list()})
}

// reportSkips commits the stored checkpoint again if an operator has skipped a stub. It follows
// a successful write, so the store counts the same events as the committer does.
func (k *keeper) reportSkips(ctx context.Context) {
	c := k.committer.Load()
	note := k.note(state.Retry)
	if c == nil || note == c.retryNote && !c.unverified {
		return
	}
	var skipped []uint64
	var page []relay.ParkedEvent
	for _, stub := range c.list() {
		if len(page) == 0 || page[len(page)-1].Ordinal < stub.Ordinal {
			var err error
			if page, err = k.listParked(ctx, stub.Ordinal-1); err != nil {
				return // The next renewal tries again.
			}
		}
		if !slices.ContainsFunc(page, func(parked relay.ParkedEvent) bool { return parked.Ordinal == stub.Ordinal }) {
			skipped = append(skipped, stub.Ordinal)
		}
	}
	c.retryNote = note
	c.unverified = false
	if len(skipped) > 0 {
		c.apply(relay.StoreWrite{Unpark: skipped})
		c.commit()
	}
}
