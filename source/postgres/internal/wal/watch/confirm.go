package watch

import (
	"cmp"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Hold finds the parked stubs whose events only one slot has. The slot must not be confirmed past the first of them.
type Hold struct {
	// Slot and Database are as in position.Plan, and ParkedBefore as in server.SlotRecord. A stub holds nothing if it came through a
	// slot of another name or database, or through an earlier slot of this name, whose LSNs may be those of another cluster.
	Slot, Database string
	ParkedBefore   uint64

	parked []relay.ParkedStub
	// held is in the order of the WAL.
	held []Held
}

// Held is a parked event that a slot keeps.
type Held struct {
	Commit position.LSN
	ID     string
}

// SetParked replaces the list of the route's parked stubs.
func (h *Hold) SetParked(parked []relay.ParkedStub) {
	if slices.Equal(parked, h.parked) {
		return
	}
	h.parked = parked
	h.held = nil
	for _, stub := range parked {
		ref, inWAL := position.ParseChangeRef(stub.Ref)
		if inWAL && ref.Slot == h.Slot && (ref.Database == "" || ref.Database == h.Database) && stub.Ordinal > h.ParkedBefore {
			h.held = append(h.held, Held{Commit: ref.Commit, ID: stub.ID})
		}
	}
	slices.SortStableFunc(h.held, func(a, b Held) int { return cmp.Compare(a.Commit, b.Commit) })
}

// First returns the earliest event that a slot with this confirmed position still has. An event whose WAL is gone holds nothing.
func (h *Hold) First(confirmed position.LSN) (Held, bool) {
	i, _ := slices.BinarySearchFunc(h.held, confirmed, func(held Held, at position.LSN) int { return cmp.Compare(held.Commit, at) })
	if i == len(h.held) {
		return Held{}, false
	}
	return h.held[i], true
}

// Link is the replication connection that holds the slot. Neither method blocks.
type Link interface {
	Confirm(lsn uint64)
	Abort()
}

// confirmer decides how far a slot is confirmed. It does no I/O but through the link, and Watcher's mutex guards it.
//
// It confirms no LSN past the stored checkpoint or past a held event. A stub that was read but is not parked yet needs no
// hold: the checkpoint cannot pass the stub until the stub is parked, and the route reports both in one Commit.
// A checkpoint inside a transaction has the LSN at which its commit record starts, so the slot keeps all of that transaction.
type confirmer struct {
	// link is nil while nothing is streaming.
	link Link
	hold Hold
	// stored is the LSN of the route's checkpoint.
	stored position.LSN
	// confirmed is the highest LSN that the server may be told, and slotAt is where the slot was last seen to be.
	confirmed, slotAt position.LSN
	// paced is set if standbys synchronize the slot. A standby that had the slot's position before it
	// had the checkpoint would show a gap, so an LSN then waits until the standbys have its checkpoint.
	paced bool
	// waiting is that LSN, and storedBy is where in the WAL its checkpoint had been written.
	waiting, storedBy position.LSN
}

// confirmable returns the highest LSN that the checkpoint and the parked events allow.
func (c *confirmer) confirmable() position.LSN {
	if first, found := c.hold.First(c.slotAt); found {
		return min(c.stored, first.Commit)
	}
	return c.stored
}

func (c *confirmer) confirm(at position.LSN) {
	c.confirmed = max(c.confirmed, at)
	if c.link != nil {
		c.link.Confirm(uint64(c.confirmed))
	}
}

// commit takes a checkpoint that is stored, with the stubs that are parked as of that checkpoint.
func (c *confirmer) commit(at position.LSN, parked []relay.ParkedStub) {
	if at < c.stored {
		return
	}
	c.stored = at
	c.hold.SetParked(parked)
	if !c.paced {
		c.confirm(c.confirmable())
	}
}

// observation is one look at the server.
type observation struct {
	// confirmable was taken before flushed was read, so a standby that has the WAL up to flushed has that checkpoint.
	confirmable, flushed position.LSN
	slotAt               position.LSN
	// replicated is how far the standbys have got. It is nil unless they synchronize the slot.
	replicated *uint64
	// newPin keeps a paced slot where it is, so that the standbys can synchronize a new copy of it.
	newPin bool
}

func (c *confirmer) observe(seen observation) {
	c.slotAt = seen.slotAt
	c.paced = seen.replicated != nil
	// Reporting a position below the slot's could move the slot back.
	c.confirm(min(seen.slotAt, c.stored))
	if !c.paced {
		c.confirm(c.confirmable())
	} else if !seen.newPin && c.storedBy <= position.LSN(*seen.replicated) {
		c.confirm(c.waiting)
		c.waiting = seen.confirmable
		c.storedBy = seen.flushed
	}
}
