package relay

import (
	"context"
	"errors"
	"time"
)

// Store keeps the state of one route: its checkpoint, its lease, its notes and its parked events.
//
// The store owns the lease. Each takeover raises the lease's epoch and each write names the epoch,
// so a deposed leader cannot move the checkpoint.
//
// A Store is used by one goroutine at a time, apart from Extend.
// Each method bounds its wait for an answer, but takes as long as a slow link needs for its data.
type Store interface {
	// Acquire begins a term if the lease is free, expired or already the
	// holder's, and otherwise returns a *LeaseHeldError.
	Acquire(ctx context.Context, holder string, ttl time.Duration) (Lease, RouteRecord, error)
	// Renew extends the term and durably stores what it is given. After an error
	// the write may still land, but never on top of a later one.
	Renew(ctx context.Context, lease Lease, write StoreWrite) (Notes, error)
	// Extend extends the term and stores nothing. Another goroutine may call it while Acquire,
	// Renew, ListParked or ReadParked runs, and it does not wait for their data.
	Extend(ctx context.Context, lease Lease) (Notes, error)
	// Release ends the term, so that a standby need not wait for it to expire.
	Release(ctx context.Context, lease Lease) error
	// Assign gives the lease to a holder for a time, if the term with this holder and epoch is the
	// latest. Otherwise it does nothing. It is only for a term that will write no more.
	Assign(ctx context.Context, term Lease, holder string, ttl time.Duration) error
	// List returns the routes that are stored beside this one, by key, without those that have an @ in it.
	// It may leave out one that has no Identity note, unless it is given its key. It returns none before `relay init` has run.
	List(ctx context.Context, keys ...string) ([]RouteEntry, error)
	// Load reads the record without taking the lease.
	Load(ctx context.Context) (RouteRecord, error)
	// Note sets a note, whoever holds the lease, and even before the route has run. The empty value removes it.
	Note(ctx context.Context, key NoteKey, value string) error
	// ListParked returns some of the events that count and follow an ordinal, in
	// order and with no Body. It returns none only if there are no more.
	ListParked(ctx context.Context, after uint64) ([]ParkedEvent, error)
	// ReadParked returns those of the events that are there, whole and in order.
	ReadParked(ctx context.Context, ordinals []uint64) ([]ParkedEvent, error)
	// SkipParked removes an event, whoever holds the lease.
	SkipParked(ctx context.Context, ordinal uint64) error
	// Reset replaces the checkpoint and ends the current term. The generation
	// never falls, and LastParked and the notes stay as they are.
	Reset(ctx context.Context, checkpoint Checkpoint) error
	// Drop removes the route's state, with its parked events, and reports whether there was any. It
	// returns a *LeaseHeldError while an instance leads the route.
	Drop(ctx context.Context) (bool, error)
	// Close frees the connection. A later call makes a new one.
	Close()
}

// Checkpoint is a route's stored progress. A new route's has no Position.
type Checkpoint struct {
	// Position has only settled events before it.
	Position Position
	// Settled lists the settled events after Position, in ascending order; see EncodeMarks.
	Settled []Mark
	// Generation leads every event's sequence. Accepting a gap raises it.
	Generation uint32
	// Scope is drawn at the first start and at every reset; see WriteOptions.
	Scope string
	// Gap is the stored form of a sticky GapError, which only a reset may clear.
	Gap string
	// LastParked is the highest Ordinal that counts. A parked event is written
	// first and joins the checkpoint by this, so the two change as one.
	LastParked uint64
	// Pending is the next checkpoint, which holds if the sink has committed it.
	Pending []byte
}

// StoreWrite is what a renewal takes along. The store does the parts in this order.
type StoreWrite struct {
	// Park replaces any event with the same Ordinal.
	Park       []ParkedEvent
	Unpark     []uint64
	Checkpoint *Checkpoint
}

// Parking is Park with each event once, as its last mention leaves it.
func (w StoreWrite) Parking() (events []ParkedEvent) {
	places := map[uint64]int{}
	for _, parked := range w.Park {
		if at, again := places[parked.Ordinal]; again {
			parked.Amends = parked.Amends && events[at].Amends
			events[at] = parked
		} else {
			places[parked.Ordinal], events = len(events), append(events, parked)
		}
	}
	return events
}

// ParkedEvent is an event that waits in the store.
type ParkedEvent struct {
	// Ordinal rises with each event that a route parks.
	Ordinal uint64
	// Ref is the Ref of the event's Fault, if it has one.
	Ref string
	// Summary is a few kilobytes at most. Body is the whole event.
	Summary, Body []byte
	// Amends is for a StoreWrite: the event is stored only in place of itself, and so not if it has been skipped.
	Amends bool
}

// NoteKey names a note: a short text that one process leaves with a route's record for other processes.
type NoteKey string

// IdentityNote is the only note that a Store must know, for its List.
const IdentityNote NoteKey = "identity"

// Notes are a route's, by key.
type Notes map[NoteKey]string

// RouteRecord is all that is stored for a route, apart from its parked events.
type RouteRecord struct {
	Checkpoint
	Notes Notes
	// Holder is empty unless the lease is live, and Renewal changes each time that it is renewed.
	Holder, Renewal string
}

// RouteEntry is one route in a listing.
type RouteEntry struct {
	// Key is the name under which the route is stored, and Identity its IdentityNote.
	Key, Identity string
	// Generation is zero until the route has a checkpoint.
	Generation uint32
	// Holder is empty unless the lease is live.
	Holder string
}

// Lease is one holder's term as the leader of a route.
type Lease struct {
	Holder string
	Epoch  int64
	TTL    time.Duration
	// Boot identifies the run of the database in which the term began.
	Boot string
}

// ErrLeaseLost means that a write was refused because the term is over.
var ErrLeaseLost = errors.New("the lease has ended: another instance took over, the checkpoint was reset, or the database restarted")

// LeaseHeldError means that another instance leads the route.
type LeaseHeldError struct {
	Holder string
	Notes  Notes
}

func (e *LeaseHeldError) Error() string { return "the lease is held by " + e.Holder }
