// Package state defines how a route's checkpoint and lease are stored.
//
// The store owns the lease. Each takeover raises its epoch and each write names
// the epoch, so a deposed holder cannot move the checkpoint. It may still finish
// a call to the sink, which consumers see as a repeat.
package state

import (
	"context"
	"errors"
	"time"

	"github.com/relay/relay/internal/ordering"
)

// Checkpoint is a route's stored progress. A new route's has no Position.
type Checkpoint struct {
	ordering.Checkpoint
	// Generation leads every event's sequence. Accepting a gap raises it.
	Generation uint32
	// Scope is drawn at the first start and at every reset; see relay.WriteOptions.
	Scope string
	// Gap is the text of a custody.ErrFadingGap that only a reset may clear.
	Gap string
	// LastParked is the highest Ordinal that counts. A parked event is written
	// first and joins the checkpoint by this, so the two change as one.
	LastParked uint64
	// Pending is the next checkpoint, which holds if the sink has committed it; see EncodePending.
	Pending []byte
}

// Write is what a renewal takes along. The store does the parts in this order.
type Write struct {
	// Park replaces any event with the same Ordinal.
	Park       []Parked
	Unpark     []uint64
	Checkpoint *Checkpoint
}

// Parking is Park with each event once, as its last mention leaves it.
func (w Write) Parking() (events []Parked) {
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

// Topic names a note that one process leaves for the others.
type Topic string

// A note's value is new each time that it is to be acted on.
const (
	// Breaker is Paused, or else the last resume.
	Breaker Topic = "breaker"
	// Retry is the last request to retry the parked events.
	Retry Topic = "retry"
	// Load is how many routes the leader's instance is running, and Bid a standby's offer to take this one.
	Load Topic = "load"
	Bid  Topic = "bid"
	// Report is the route's state, as its last leader saw it.
	Report Topic = "report"
	// Began is when a route that left out all earlier events first ran.
	Began Topic = "began"
	// Earliest is where a route that has not run yet would have begun when `relay init` first saw it.
	Earliest Topic = "earliest"
	// Identity is the route's present name, and what it reads and sends.
	Identity Topic = "identity"
	// Reserved says that the lease's holder is between two attempts, and who may take the lease from it.
	Reserved Topic = "reserved"
	// Conflict is left by a standby whose config gives the route's name another meaning than the leader's.
	Conflict Topic = "conflict"
)

// Paused is the Breaker note of a route that an operator has stopped.
const Paused = "paused"

// Notes are a route's, by topic.
type Notes map[Topic]string

// Record is all that is stored for a route, apart from its parked events.
type Record struct {
	Checkpoint
	Notes Notes
	// Holder is empty unless the lease is live, and Renewal changes each time that it is renewed.
	Holder, Renewal string
}

// Entry is one route in a listing.
type Entry struct {
	// Key is the name under which the route is stored, and Identity its note of that topic.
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

// HeldError means that another instance leads the route.
type HeldError struct {
	Holder string
	Notes  Notes
}

func (e *HeldError) Error() string { return "the lease is held by " + e.Holder }

// Store keeps the state of one route. It is used by one goroutine at a time, apart from Extend.
// Each method bounds its wait for an answer, but takes as long as a slow link needs for its data.
type Store interface {
	// Acquire begins a term if the lease is free, expired or already the
	// holder's, and otherwise returns a *HeldError.
	Acquire(ctx context.Context, holder string, ttl time.Duration) (Lease, Record, error)
	// Renew extends the term and durably stores what it is given. After an error
	// the write may still land, but never on top of a later one.
	Renew(ctx context.Context, lease Lease, write Write) (Notes, error)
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
	List(ctx context.Context, keys ...string) ([]Entry, error)
	// Load reads the record without taking the lease.
	Load(ctx context.Context) (Record, error)
	// Note sets a note, whoever holds the lease, and even before the route has run. The empty value removes it.
	Note(ctx context.Context, topic Topic, value string) error
	// ListParked returns some of the events that count and follow an ordinal, in
	// order and with no Body. It returns none only if there are no more.
	ListParked(ctx context.Context, after uint64) ([]Parked, error)
	// ReadParked returns those of the events that are there, whole and in order.
	ReadParked(ctx context.Context, ordinals []uint64) ([]Parked, error)
	// SkipParked removes an event, whoever holds the lease.
	SkipParked(ctx context.Context, ordinal uint64) error
	// Reset replaces the checkpoint and ends the current term. The generation
	// never falls, and LastParked and the notes stay as they are.
	Reset(ctx context.Context, checkpoint Checkpoint) error
	// Drop removes the route's state, with its parked events, and reports whether there was any. It
	// returns a *HeldError while an instance leads the route.
	Drop(ctx context.Context) (bool, error)
	// Close frees the connection. A later call makes a new one.
	Close()
}
