package relay

import (
	"context"
	"errors"
	"time"
)

// Store keeps the state of one route: its checkpoint, its lease, its notes and its parked events.
// The package source/sourcetest checks an implementation, and has one in memory.
//
// One instance at a time holds the route's lease. A term lasts from one successful Acquire until the next, or until
// Release, Reset or Drop. Each term has its own epoch, and each write names its term, so a deposed leader cannot move
// the checkpoint. A term whose lease has expired may still be renewed, until another term begins.
//
// One goroutine at a time uses a Store, apart from Extend. Every write must be durable when its method returns.
// Each method bounds its wait for an answer, but takes as long as a slow link needs for its data.
// relay retries after an error, and reports the route as halted if the error was wrapped by Misconfigured.Wrap.
type Store interface {
	// Acquire begins a term if the lease is free, has expired or is already this holder's. Otherwise it returns a
	// *LeaseHeldError. It creates the route's state if there is none. The record is read after the term has begun.
	// The holder counts ttl from before the call, so the store must not let the lease expire sooner, whatever the hosts' clocks say.
	Acquire(ctx context.Context, holder string, ttl time.Duration) (Lease, RouteRecord, error)
	// Renew extends the lease by its TTL, applies the write, and returns the notes. It returns ErrLeaseLost if the term is over.
	// After another error the write may still be applied, in whole or in part, but never on top of a later write.
	Renew(ctx context.Context, lease Lease, write StoreWrite) (Notes, error)
	// Extend is Renew with an empty write. Another goroutine may call it while Acquire, Renew,
	// ListParked or ReadParked runs, and it must not wait for their data.
	Extend(ctx context.Context, lease Lease) (Notes, error)
	// Release ends the term and frees the lease, so that a standby need not wait for it. It does nothing if the term is over.
	Release(ctx context.Context, lease Lease) error
	// Assign gives the lease to a holder for ttl, and keeps the epoch. It does nothing unless the term's Holder
	// and Epoch are the stored ones. relay calls it only for a term that will write no more.
	Assign(ctx context.Context, term Lease, holder string, ttl time.Duration) error

	// List returns the routes that are stored beside this one, sorted by key. It leaves out each key that has an @ in it.
	// It may leave out a route that has no IdentityNote, unless that is among keys. Before `relay init` has run, it returns none.
	List(ctx context.Context, keys ...string) ([]RouteEntry, error)
	// Load reads the record without taking the lease. A route with no state has a zero Checkpoint. If the checkpoint
	// cannot be decoded, Load returns a Misconfigured error along with the fields that it could read, Renewal among them.
	Load(ctx context.Context) (RouteRecord, error)
	// Note sets a note, whoever holds the lease, and even before the route has run. The empty value removes the note.
	Note(ctx context.Context, key NoteKey, value string) error

	// ListParked returns a page of the events whose Ordinal is above after and at most the checkpoint's
	// LastParked, by Ordinal and with no Body. It returns none only if there are no more.
	ListParked(ctx context.Context, after uint64) ([]ParkedEvent, error)
	// ReadParked returns those of the events that exist, whole and by Ordinal.
	ReadParked(ctx context.Context, ordinals []uint64) ([]ParkedEvent, error)
	// SkipParked removes an event if it exists, whoever holds the lease.
	SkipParked(ctx context.Context, ordinal uint64) error

	// Reset replaces the checkpoint, whoever holds the lease, and even before the route has run. It keeps the higher
	// Generation, the stored LastParked and the notes, and clears Pending. It ends the term by raising the epoch, and
	// leaves the lease with its holder, so that no other instance starts before that holder has noticed.
	Reset(ctx context.Context, checkpoint Checkpoint) error
	// Drop removes the route's state, with its parked events, and reports whether there was any. It
	// returns a *LeaseHeldError while an instance holds the lease.
	Drop(ctx context.Context) (bool, error)
	// Close frees the connection. A later call makes a new one.
	Close()
}

// BulkSkipper is a Store that removes many parked events faster than one call of SkipParked for each would.
type BulkSkipper interface {
	// SkipManyParked removes events, whoever holds the lease, and returns the ordinals of those that existed, in any order.
	// After an error it may have removed more than it returns.
	SkipManyParked(ctx context.Context, ordinals []uint64) (removed []uint64, err error)
}

// Checkpoint is a route's stored progress. A new route's has no Position. A store keeps every field as it is given,
// except that it may reorder the keys of the Position and change its spacing.
type Checkpoint struct {
	// Position has only settled events before it. An event is settled once it is delivered or parked.
	Position Position
	// Settled lists the settled events after Position, in ascending order. EncodeMarks packs it for storing.
	Settled []Mark
	// Generation is the first part of every event's sequence. Accepting a gap raises it.
	Generation uint32
	// Scope is a random text that is new at the first start and at every reset; see WriteOptions.
	Scope string
	// Gap is the stored form of a sticky GapError, which only a reset may clear.
	Gap string
	// LastParked is the highest Ordinal of an event that counts as parked. The route stores
	// an event first and raises LastParked afterwards, so the two need no common transaction.
	LastParked uint64
	// Pending is an encoded next checkpoint, which applies if the sink has committed its transaction.
	Pending []byte
}

// StoreWrite is what Store.Renew stores. The store applies the fields in this order.
type StoreWrite struct {
	// Park replaces any event with the same Ordinal. It may list an Ordinal more than once; see Parking.
	Park []ParkedEvent
	// Unpark has the ordinals of events to remove.
	Unpark []uint64
	// Checkpoint is nil if it has not changed.
	Checkpoint *Checkpoint
}

// Parking returns Park with one event for each Ordinal. Storing those has the same effect as storing all of Park in order.
func (w StoreWrite) Parking() (events []ParkedEvent) {
	indexes := map[uint64]int{}
	for _, parked := range w.Park {
		index, repeated := indexes[parked.Ordinal]
		if !repeated {
			indexes[parked.Ordinal] = len(events)
			events = append(events, parked)
			continue
		}
		parked.Amends = parked.Amends && events[index].Amends
		events[index] = parked
	}
	return events
}

// ParkedEvent is an event that waits in the store.
type ParkedEvent struct {
	// Ordinal begins at 1, and rises with each event that a route parks.
	Ordinal uint64
	// Ref is the Ref of the event's Fault, if it has one.
	Ref string
	// Summary has a few kilobytes at most. Body is the whole event, and may be as large as the source's largest. Both are opaque bytes.
	Summary, Body []byte
	// Amends is not stored. It tells Renew to store the event only if its Ordinal exists, so that a skipped event does not come back.
	Amends bool
}

// NoteKey names a note: a short text that one process leaves with a route's record for other processes.
type NoteKey string

// IdentityNote is the only note that a Store must know, for its List.
const IdentityNote NoteKey = "identity"

// Notes are one route's notes, by key.
type Notes map[NoteKey]string

// RouteRecord is all that is stored for a route, apart from its parked events.
type RouteRecord struct {
	Checkpoint
	Notes Notes
	// Holder is empty if the lease is free or has expired.
	Holder string
	// Renewal is a text that changes each time that the lease is acquired or renewed. It is not empty for a route that has state.
	Renewal string
}

// RouteEntry is one route in a listing.
type RouteEntry struct {
	// Key is the name under which the route is stored, and Identity its IdentityNote.
	Key, Identity string
	// Generation is zero until the route has a checkpoint.
	Generation uint32
	// Holder is empty if the lease is free or has expired.
	Holder string
}

// Lease is one holder's term as the leader of a route.
type Lease struct {
	Holder string
	// Epoch is one more than the route's last epoch. The first may have any positive value.
	Epoch int64
	TTL   time.Duration
	// Boot is for a store that ends every term when its database restarts. It identifies that run of the database.
	Boot string
}

// ErrLeaseLost means that a write was refused because the term is over.
var ErrLeaseLost = errors.New("the lease has ended: another instance took over, the checkpoint was reset, or the database restarted")

// LeaseHeldError means that another instance leads the route.
type LeaseHeldError struct {
	Holder string
	// Notes are the route's, so that a standby sees them without a second call.
	Notes Notes
}

func (e *LeaseHeldError) Error() string { return "the lease is held by " + e.Holder }
