package admin

import (
	"cmp"
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/identity"
)

// readerExitTime is how much longer than its lease the server may keep a dead process's replication connection.
const readerExitTime = 3 * time.Second

// storeTeardown is all that one store and its source keep for a route.
type storeTeardown struct {
	route  *storedRoute
	record relay.RouteRecord
	pins   []Pin
	source relay.TeardownPlan
	// parked and deferred count the route's stored events, and replayParked all those of its unfinished replays.
	parked, deferred, replayParked int
	// refusal is why the teardown must not be applied.
	refusal error
}

func (r *storedRoute) planTeardown(ctx context.Context) (t storeTeardown, err error) {
	t.route = r
	if t.record, err = r.awaitNoInstance(ctx); err != nil {
		return t, err
	}
	if t.record.Holder != "" {
		t.refusal = routeIsRunning(&relay.LeaseHeldError{Holder: t.record.Holder})
	}
	if t.parked, t.deferred, err = r.countStored(ctx, r.config.Key); err != nil {
		return t, err
	}
	t.pins = PinsIn(r.config.Key, t.record.Notes)
	keys := []string{r.config.Key}
	for _, pin := range t.pins {
		keys = append(keys, pin.key)
		if !pin.isReplay() {
			continue
		}
		if err := t.addReplay(ctx, pin); err != nil {
			return t, err
		}
	}
	wait := r.leaseWait() + readerExitTime
	if t.refusal != nil {
		wait = 0
	}
	t.source, err = r.planSourceTeardown(ctx, keys, wait)
	t.refusal = cmp.Or(t.refusal, t.source.Refusal)
	return t, err
}

func (t *storeTeardown) addReplay(ctx context.Context, pin Pin) error {
	record, err := t.route.awaitFreeLease(ctx, pin.key)
	if err != nil {
		return err
	}
	if record.Holder != "" && t.refusal == nil {
		t.refusal = replayIsRunning(pin, &relay.LeaseHeldError{Holder: record.Holder})
	}
	parked, err := t.route.countParked(ctx, pin.key)
	t.replayParked += parked
	return err
}

// planSourceTeardown asks the source what it keeps for the keys. An object that is still in use after the wait is a refusal.
// A source that has been reconfigured to keep no history may still hold some.
func (r *storedRoute) planSourceTeardown(ctx context.Context, keys []string, wait time.Duration) (relay.TeardownPlan, error) {
	provisioner := r.config.Source.Features().Provisioner
	if provisioner == nil {
		return relay.TeardownPlan{}, nil
	}
	deadline := time.Now().Add(wait)
	for {
		plan, err := provisioner.PlanTeardown(ctx, keys)
		if err != nil || plan.Refusal != nil || plan.InUse == nil {
			return plan, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 2*pollEvery) {
			plan.Refusal = plan.InUse
			return plan, nil
		}
	}
}

// apply reports whether there was anything to drop. The route's record goes last,
// since its notes list the rest, and its parked events may be the only copies.
func (t storeTeardown) apply(ctx context.Context) (found bool, err error) {
	r := t.route
	key := r.config.Key
	if found, err = t.dropFromSource(ctx); err != nil {
		return false, err
	}
	for _, pin := range t.pins {
		if err := r.removePin(ctx, pin); err != nil {
			return false, err
		}
	}
	for _, suffix := range []string{resetLogSuffix, identity.ChangeSuffix} {
		if _, err := r.dropRecord(ctx, key+suffix); err != nil {
			return false, err
		}
	}
	if err := r.dropLogs(ctx, key); err != nil {
		return false, err
	}
	if err := r.stores().Retire(ctx, key, t.record); err != nil {
		return false, err
	}
	dropped, err := r.dropRecord(ctx, key)
	if isLeaseHeld(err) {
		err = routeIsRunning(err)
	}
	return found || dropped, err
}

func (t storeTeardown) dropFromSource(ctx context.Context) (found bool, err error) {
	r := t.route
	provisioner := r.config.Source.Features().Provisioner
	if provisioner == nil {
		return false, nil
	}
	if len(t.source.Objects) == 0 {
		return provisioner.Teardown(ctx, r.config.Key)
	}
	err = r.withLease(ctx, "teardown", func(ctx context.Context) (err error) {
		found, err = provisioner.Teardown(ctx, r.config.Key)
		return err
	})
	return found, err
}
