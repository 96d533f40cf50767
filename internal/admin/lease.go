package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/state"
)

const (
	// pollEvery is the pause between two looks at something that another process changes.
	pollEvery = 100 * time.Millisecond
	// longestLeaseWait bounds the wait for the lease of a process that has died.
	longestLeaseWait = 10 * time.Second
)

func (r *storedRoute) leaseWait() time.Duration { return min(r.config.LeaseTTL, longestLeaseWait) }

func isLeaseHeld(err error) bool {
	_, held := errors.AsType[*relay.LeaseHeldError](err)
	return held
}

func routeIsRunning(held error) error {
	return fmt.Errorf("%w; stop that instance, or remove the route from its config, first", held)
}

func replayIsRunning(pin Pin, held error) error {
	return fmt.Errorf("%s is running, and %w; stop it first", pin.Name, held)
}

// pollRecord loads a key's record until done accepts it or the timeout has passed.
// It returns what there is of a damaged record without an error, since such a record can still be dropped.
func (r *storedRoute) pollRecord(
	ctx context.Context, key string, timeout time.Duration, done func(relay.RouteRecord) bool,
) (relay.RouteRecord, error) {
	store := r.config.Source.Store(key)
	defer store.Close()
	deadline := time.Now().Add(timeout)
	for {
		late := time.Now().After(deadline)
		record, err := store.Load(ctx)
		if err != nil && record.Renewal == "" {
			return record, err
		}
		if done(record) || late {
			return record, nil
		}
		if !backoff.Sleep(ctx, pollEvery) {
			return record, context.Cause(ctx)
		}
	}
}

// awaitFreeLease returns a record once its lease is free, or has been renewed, or has had the time to expire.
func (r *storedRoute) awaitFreeLease(ctx context.Context, key string) (relay.RouteRecord, error) {
	var firstRenewal string
	return r.pollRecord(ctx, key, r.leaseWait(), func(record relay.RouteRecord) bool {
		firstRenewal = cmp.Or(firstRenewal, record.Renewal)
		return record.Holder == "" || record.Renewal != firstRenewal
	})
}

// awaitNoInstance is awaitFreeLease for the route itself. A standby writes nothing while it waits, so a free
// lease shows that no instance has the route only after a standby has had the time to take it.
func (r *storedRoute) awaitNoInstance(ctx context.Context) (relay.RouteRecord, error) {
	first, _ := r.loadRecord(ctx, r.config.Key) // The next call meets any error again.
	record, err := r.awaitFreeLease(ctx, r.config.Key)
	if err != nil || record.Holder != "" || record.Position == "" {
		return record, err
	}
	takeoverTime := lease.TakeoverTime(record.Notes, first.Holder != "")
	return r.pollRecord(ctx, r.config.Key, takeoverTime, func(record relay.RouteRecord) bool { return record.Holder != "" })
}

// withLease does no work if an instance has started the route since the plan was made, and keeps one from starting it meanwhile.
// It renews the lease until the work ends, and cancels the work if the lease is lost.
func (r *storedRoute) withLease(ctx context.Context, action string, work func(context.Context) error) error {
	return r.withStore(r.config.Key, func(store relay.Store) error {
		asked := time.Now()
		lease, err := acquireUnlessLive(ctx, store, "the "+action+" by "+operator(), r.leaseWait())
		if isLeaseHeld(err) {
			return routeIsRunning(err)
		}
		// A damaged checkpoint gives a lease along with the error.
		if lease.Holder == "" {
			return err
		}
		workErr := state.Extension{Store: store, Lease: lease, Renewed: asked}.During(ctx, work)
		if workErr == nil {
			_ = droplog.ExpectEpoch(ctx, store) // Otherwise the records count as complete only from the next term on.
		}
		return cmp.Or(workErr, store.Release(context.WithoutCancel(ctx), lease))
	})
}

// acquireUnlessLive returns a *relay.LeaseHeldError only for a lease that has not expired.
// DynamoDB grants a dead holder's lease only to a store that has watched it for its whole length.
func acquireUnlessLive(ctx context.Context, store relay.Store, holder string, ttl time.Duration) (relay.Lease, error) {
	for {
		lease, _, err := store.Acquire(ctx, holder, ttl)
		if !isLeaseHeld(err) {
			return lease, err
		}
		if record, _ := store.Load(ctx); record.Holder != "" || record.Renewal == "" {
			return lease, err
		}
		if !backoff.Sleep(ctx, pollEvery) {
			return lease, context.Cause(ctx)
		}
	}
}
