package route

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// acquire takes the lease if it is free, or if its holder has reserved it and is waiting to try again.
func (r *Route) acquire(ctx context.Context) (relay.Lease, relay.RouteRecord, error) {
	store, holder, ttl := r.config.Store, r.host.Holder, r.config.LeaseTTL
	if r.rival != nil {
		if err := r.waitForRival(ctx); err != nil {
			return relay.Lease{}, relay.RouteRecord{}, err
		}
	}
	lease, record, err := store.Acquire(ctx, holder, ttl)
	held, isHeld := errors.AsType[*relay.LeaseHeldError](err)
	if err == nil || isHeld {
		r.ended = nil
	}
	if !isHeld || held.Notes[state.Reserved] == r.triedReservation || ConflictWith(r.config, held.Notes, held.Holder) != "" {
		return lease, record, err
	}
	var term relay.Lease
	if _, noteErr := fmt.Sscanf(held.Notes[state.Reserved], "%q %d", &term.Holder, &term.Epoch); noteErr != nil || term.Holder != held.Holder {
		return lease, record, err
	}
	if err := store.Assign(ctx, term, holder, ttl); err != nil {
		return lease, record, err
	}
	r.triedReservation = held.Notes[state.Reserved]
	return store.Acquire(ctx, holder, ttl)
}

// reserve keeps the lease through the pause before the next attempt. Commands then see that the
// route is in use, and a standby with the same config can still take it at once. If reserving fails, the lease expires.
func (r *Route) reserve(ctx context.Context, pause time.Duration) {
	if r.ended == nil || pause == 0 {
		return
	}
	term := *r.ended
	// The note comes first. A kill after the other write alone would leave a long lease that no standby may take.
	if r.config.Store.Note(ctx, state.Reserved, fmt.Sprintf("%q %d", term.Holder, term.Epoch)) == nil {
		_ = r.config.Store.Assign(ctx, term, term.Holder, pause+term.TTL)
	}
}

// release gives the lease up when the route stops. If releasing fails, the lease expires.
func (r *Route) release() {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	if r.endRivalry(ctx); r.ended != nil {
		_ = r.config.Store.Release(ctx, *r.ended)
	}
}

// TakeoverTime is how long a standby may need to take a lease that has become free, with room for a slow machine.
// A standby in conflict waits longer, and its note may be missing if the leader has only just gone.
func TakeoverTime(notes relay.Notes, leaderJustGone bool) time.Duration {
	const usual = 5 * standbyPause
	if leaderJustGone || ConflictIn(notes, "") != "" {
		return 2*usual + comebackTime
	}
	return usual
}
