package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

const (
	// StandbyPause is the time between two attempts of a standby to take the lease.
	StandbyPause = 200 * time.Millisecond
	// LongestRetryPause bounds an instance's pause after a failure, so that a long outage does not delay its own recovery.
	LongestRetryPause = 5 * time.Second

	releaseTimeout = 4 * time.Second
	// reservationFormat is that of the Reserved note: a term's holder and epoch.
	reservationFormat = "%q %d"
)

// Candidate is one instance's claim to one route, across all of its terms. It is not safe for concurrent use.
type Candidate struct {
	Store relay.Store
	// Key, Name and Identity are the route's.
	Key, Name string
	Identity  identity.Fingerprint
	Holder    string
	TTL       time.Duration
	// Load is shared by the routes of the process.
	Load *Load

	uploads uploads
	// ended is the last term, if it ended cleanly and this instance may still have its lease.
	ended *relay.Lease
	// triedReservation is the last Reserved note that this instance has acted on.
	triedReservation string

	// rival is nil unless this instance stands by for a leader with another config.
	rival           *rival
	conflictNotedAt time.Time

	lastBidAt time.Time
	// yieldedAt has when the route was last handed to each instance.
	yieldedAt map[string]time.Time
}

// Acquire begins a term, and returns its writer and the stored checkpoint. It returns a *relay.LeaseHeldError while another instance leads.
func (c *Candidate) Acquire(ctx context.Context) (*Writer, relay.Checkpoint, error) {
	asked := time.Now()
	if err := c.waitForRival(ctx); err != nil {
		return nil, relay.Checkpoint{}, err
	}
	term, record, err := c.Store.Acquire(ctx, c.Holder, c.TTL)
	if held, isHeld := errors.AsType[*relay.LeaseHeldError](err); isHeld {
		c.ended = nil
		term, record, err = c.takeReservation(ctx, held)
	}
	if err != nil {
		return nil, relay.Checkpoint{}, err
	}
	c.ended = nil
	c.endRivalry(ctx)
	return newWriter(c.Store, term, record, asked, &c.uploads), record.Checkpoint, nil
}

// takeReservation takes the lease from a holder with the same config that has reserved it and is waiting to try again.
// For any other holder, it returns the error that it is given.
func (c *Candidate) takeReservation(ctx context.Context, held *relay.LeaseHeldError) (relay.Lease, relay.RouteRecord, error) {
	note := held.Notes[state.Reserved]
	var reserved relay.Lease
	_, err := fmt.Sscanf(note, reservationFormat, &reserved.Holder, &reserved.Epoch)
	if err != nil || reserved.Holder != held.Holder || note == c.triedReservation || c.conflictWith(held.Notes, held.Holder) != "" {
		return relay.Lease{}, relay.RouteRecord{}, held
	}
	if err := c.Store.Assign(ctx, reserved, c.Holder, c.TTL); err != nil {
		return relay.Lease{}, relay.RouteRecord{}, err
	}
	c.triedReservation = note
	return c.Store.Acquire(ctx, c.Holder, c.TTL)
}

// TermEnded takes the writer of a term that has stored all it had and will write no more. Only such a term is reserved or released.
func (c *Candidate) TermEnded(writer *Writer) { c.ended = new(writer.lease) }

// Reserve keeps the lease through the pause before the next attempt. If reserving fails, the lease expires.
func (c *Candidate) Reserve(ctx context.Context, pause time.Duration) {
	if c.ended == nil || pause == 0 {
		return
	}
	term := *c.ended
	// The note comes first. A kill after the other write alone would leave a long lease that no standby may take.
	if c.Store.Note(ctx, state.Reserved, fmt.Sprintf(reservationFormat, term.Holder, term.Epoch)) == nil {
		_ = c.Store.Assign(ctx, term, term.Holder, pause+term.TTL)
	}
}

// Release gives the lease up when the route stops. If releasing fails, the lease expires.
func (c *Candidate) Release() {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	c.endRivalry(ctx)
	if c.ended != nil {
		_ = c.Store.Release(ctx, *c.ended)
	}
}
