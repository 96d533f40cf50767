package admin

import (
	"context"
	"errors"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

// RenamePlan is a checked move of a route's state to another name that has not been made yet.
type RenamePlan struct {
	// Replaced is what is stored under the new name, which the rename drops.
	Replaced TeardownPlan

	line Timeline
	name string
}

// PlanRename changes nothing. The key is that of the state which the new name has of its own, or is empty if it can have none.
func (t Timeline) PlanRename(ctx context.Context, name, key string) (RenamePlan, error) {
	plan := RenamePlan{line: t, name: name}
	record, err := t.awaitNoInstance(ctx)
	if err != nil {
		return plan, err
	}
	if record.Holder != "" {
		return plan, fmt.Errorf("%s is running: %w", t.Name, routeIsRunning(&relay.LeaseHeldError{Holder: record.Holder}))
	}
	if key == "" {
		return plan, nil
	}
	replaced := t
	replaced.Name, replaced.Key = name, key
	if plan.Replaced, err = replaced.PlanTeardown(ctx); err == nil && plan.Replaced.Refusal != nil {
		err = fmt.Errorf("%s has state of its own, which cannot be dropped: %w", name, plan.Replaced.Refusal)
	}
	return plan, err
}

// Apply holds the route's lease throughout, so that no instance runs it under either name meanwhile.
// After an error, a new plan finishes the work.
func (p RenamePlan) Apply(ctx context.Context) error {
	t := p.line
	return t.withLease(ctx, "rename", func(ctx context.Context) error {
		if p.Replaced.line.Key != "" {
			if _, err := p.Replaced.Apply(ctx); err != nil {
				return err
			}
		}
		return t.withStore(t.Key, func(store relay.Store) error {
			record, err := store.Load(ctx)
			if record.Notes == nil {
				return errors.Join(err, errors.New("the route's state has gone"))
			}
			before := identity.In(t.Key, record.Notes)
			// The fingerprint stays, so that the route's next leader sees what else has changed.
			after := before.As(identity.Naming{Name: p.name, Fingerprint: before.Fingerprint})
			after.Renamed = true
			return store.Note(ctx, state.Identity, after.Encode())
		})
	})
}
