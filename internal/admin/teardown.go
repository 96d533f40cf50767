package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

const (
	// longestLeaseWait bounds the wait for the lease of a process that has died.
	longestLeaseWait = 10 * time.Second
	// readerExitTime is how much longer than its lease the server may keep a dead process's replication connection.
	readerExitTime = 3 * time.Second
)

// TeardownPlan is all that one store and its source keep for a route.
type TeardownPlan struct {
	// Removal's Refusal is why Apply would do nothing.
	relay.TeardownPlan
	HasCheckpoint bool
	// Parked counts the route's parked events, and ReplayParked those of its unfinished replays.
	Parked, ReplayParked int
	Kept                 []Kept

	line   Timeline
	record relay.RouteRecord
}

// PlanTeardown changes nothing. It waits for the lease of a leader that has just died to expire, and for a standby to take over.
func (t Timeline) PlanTeardown(ctx context.Context) (TeardownPlan, error) {
	plan := TeardownPlan{line: t}
	record, err := t.awaitNoInstance(ctx)
	if err != nil {
		return plan, err
	}
	plan.record = record
	var running error
	if record.Holder != "" {
		running = routeIsRunning(&relay.LeaseHeldError{Holder: record.Holder})
	}
	plan.HasCheckpoint = record.Position != "" || record.Generation > 0
	plan.Kept = KeptIn(t.Key, record.Notes)
	if plan.Parked, err = t.countParked(ctx, t.Key); err != nil {
		return plan, err
	}
	names := []string{t.Key}
	for _, kept := range plan.Kept {
		names = append(names, kept.Holder)
		if !kept.IsReplay() {
			continue
		}
		replay, err := t.awaitNoHolder(ctx, kept.Holder)
		if err != nil {
			return plan, err
		}
		if replay.Holder != "" && running == nil {
			running = replayIsRunning(kept, &relay.LeaseHeldError{Holder: replay.Holder})
		}
		parked, err := t.countParked(ctx, kept.Holder)
		if err != nil {
			return plan, err
		}
		plan.ReplayParked += parked
	}
	patience := min(t.LeaseTTL, longestLeaseWait) + readerExitTime
	if running != nil {
		patience = 0
	}
	plan.TeardownPlan, err = t.planRemoval(ctx, names, patience)
	plan.Refusal = cmp.Or(running, plan.Refusal)
	return plan, err
}

func routeIsRunning(held error) error {
	return fmt.Errorf("%w; stop that instance, or remove the route from its config, first", held)
}

func replayIsRunning(kept Kept, held error) error {
	return fmt.Errorf("%s is running, and %w; stop it first", kept.Name, held)
}

// awaitNoHolder returns a record once its lease is free, or has been renewed, or has had the time to expire.
// It returns what there is of a damaged record, which can still be dropped.
func (t Timeline) awaitNoHolder(ctx context.Context, name string) (relay.RouteRecord, error) {
	store := t.Stores(name)
	defer store.Close()
	deadline := time.Now().Add(min(t.LeaseTTL, longestLeaseWait))
	var firstRenewal string
	for {
		late := time.Now().After(deadline)
		record, err := store.Load(ctx)
		if err != nil && record.Renewal == "" {
			return record, err
		}
		firstRenewal = cmp.Or(firstRenewal, record.Renewal)
		if record.Holder == "" || record.Renewal != firstRenewal || late {
			return record, nil
		}
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			return record, context.Cause(ctx)
		}
	}
}

// countParked counts damaged events too.
func (t Timeline) countParked(ctx context.Context, name string) (count int, err error) {
	err = t.withStore(name, func(store relay.Store) error {
		for after := uint64(0); ; {
			page, err := store.ListParked(ctx, after)
			if err != nil || len(page) == 0 {
				return err
			}
			count += len(page)
			after = page[len(page)-1].Ordinal
		}
	})
	return count, err
}

// planRemoval asks the source what it keeps for the names. Something that is still in use after the patience is a refusal.
// A source that has been reconfigured to keep no history may still hold some.
func (t Timeline) planRemoval(ctx context.Context, names []string, patience time.Duration) (relay.TeardownPlan, error) {
	source := t.Source.Features().Provisioner
	if source == nil {
		return relay.TeardownPlan{}, nil
	}
	for deadline := time.Now().Add(patience); ; {
		removal, err := source.PlanTeardown(ctx, names)
		if err != nil || removal.Refusal != nil || removal.InUse == nil {
			return removal, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 200*time.Millisecond) {
			removal.Refusal = removal.InUse
			return removal, nil
		}
	}
}

// Apply drops what the plan lists, and reports whether there was anything. After an error, a new plan finishes the work.
// The route's record goes last, since its notes list the rest, and its parked events may be the only copies.
func (p TeardownPlan) Apply(ctx context.Context) (found bool, err error) {
	if p.Refusal != nil {
		return false, p.Refusal
	}
	t := p.line
	if source := t.Source.Features().Provisioner; source != nil {
		drop := func(ctx context.Context) (err error) {
			found, err = source.Teardown(ctx, t.Key)
			return err
		}
		if len(p.Objects) > 0 {
			err = t.withLease(ctx, "teardown", drop)
		} else {
			err = drop(ctx)
		}
		if err != nil {
			return false, err
		}
	}
	for _, kept := range p.Kept {
		if err := t.remove(ctx, kept); err != nil {
			return false, err
		}
	}
	for _, suffix := range []string{resetsSuffix, identity.ChangeSuffix} {
		if _, err := t.dropRecord(ctx, t.Key+suffix); err != nil {
			return false, err
		}
	}
	if err := t.Stores.Retire(ctx, t.Key, p.record); err != nil {
		return false, err
	}
	dropped, err := t.dropRecord(ctx, t.Key)
	if _, running := errors.AsType[*relay.LeaseHeldError](err); running {
		err = routeIsRunning(err)
	}
	return found || dropped, err
}

// withLease does no work if an instance has started the route since the plan was made, and keeps one from starting it meanwhile.
// It renews the lease until the work ends, and cancels the work if the lease is lost.
func (t Timeline) withLease(ctx context.Context, command string, work func(context.Context) error) error {
	return t.withStore(t.Key, func(store relay.Store) error {
		asked := time.Now()
		lease, err := acquireUnlessLive(ctx, store, "the "+command+" by "+operator(), min(t.LeaseTTL, longestLeaseWait))
		if _, running := errors.AsType[*relay.LeaseHeldError](err); running {
			return routeIsRunning(err)
		}
		// A damaged checkpoint gives a lease along with the error.
		if lease.Holder == "" {
			return err
		}
		workErr := state.Extension{Store: store, Lease: lease, Renewed: asked}.During(ctx, work)
		return cmp.Or(workErr, store.Release(context.WithoutCancel(ctx), lease))
	})
}

// acquireUnlessLive returns a *relay.LeaseHeldError only for a lease that has not expired.
// DynamoDB grants a dead holder's lease only to a store that has watched it for its whole length.
func acquireUnlessLive(ctx context.Context, store relay.Store, holder string, ttl time.Duration) (relay.Lease, error) {
	for {
		lease, _, err := store.Acquire(ctx, holder, ttl)
		if _, held := errors.AsType[*relay.LeaseHeldError](err); !held {
			return lease, err
		}
		if record, _ := store.Load(ctx); record.Holder != "" || record.Renewal == "" {
			return lease, err
		}
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			return lease, context.Cause(ctx)
		}
	}
}

func (t Timeline) dropRecord(ctx context.Context, name string) (dropped bool, err error) {
	err = t.withStore(name, func(store relay.Store) error {
		dropped, err = store.Drop(ctx)
		return err
	})
	return dropped, err
}
