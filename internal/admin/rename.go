package admin

import (
	"context"
	"errors"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/spec"
)

// RenamePlan is a checked move of a route's state to another name that has not been made yet.
type RenamePlan struct {
	// Drops is what is stored under the new name, which the rename drops.
	Drops Inventory

	// route is nil if the rename has already been made.
	route   *storedRoute
	newName string
	// replaced is nil if the new name can have no state of its own.
	replaced *storeTeardown
}

// NewNameHasRun reports whether the rename would drop the progress of a route that has run under the new name.
func (p *RenamePlan) NewNameHasRun() bool {
	return p.Drops.Checkpoint || len(p.Drops.Saved) > 0 || len(p.Drops.Replays) > 0
}

// PlanRename checks a move of a route's state to another name. It changes nothing.
func (c *Client) PlanRename(ctx context.Context, from, to string) (*RenamePlan, error) {
	ctx = access.AcceptReadOnly(ctx)
	switch {
	case !spec.IsRouteName(to):
		return nil, Usagef("%.200q is not a usable name; write it as pipeline/sink, each of up to 100 letters, digits, _ . and -", to)
	case from == to:
		return nil, Usagef("the two names are the same")
	case c.hasRoute(from) && c.hasRoute(to):
		return nil, Usagef("the config has both routes, so %s would start afresh; remove it from the config first", from)
	}
	owners := c.possibleOwners(from)
	if c.hasRoute(to) {
		owners = c.possibleOwners(to)
	}
	for _, pipeline := range owners {
		listing, err := matching.Read(ctx, c.config, pipeline, from, to)
		if err != nil {
			return nil, fmt.Errorf("pipeline %s: %w", pipeline.Name, err)
		}
		old, found := identity.Find(listing.Stored, from)
		switch {
		case !found:
			continue
		case old.Name == to:
			return &RenamePlan{}, nil
		case old.Name != from && old.Key != from:
			return nil, Usagef("%s has been renamed to %s; give that name", from, old.Name)
		}
		return c.newUnlistedRoute(pipeline, old.Name, old.Key).planRename(ctx, to, ownKey(listing.Stored, to))
	}
	return nil, c.nothingStored(from)
}

// ownKey is the key under which a name may have state, or is empty if a renamed route has that key.
func ownKey(stored []identity.Stored, name string) string {
	found, exists := identity.Find(stored, name)
	switch {
	case exists && found.Name == name:
		return found.Key
	case exists && found.Key == name:
		return ""
	}
	return name
}

// planRename takes the new name and its ownKey.
func (r *storedRoute) planRename(ctx context.Context, name, key string) (*RenamePlan, error) {
	record, err := r.awaitNoInstance(ctx)
	if err != nil {
		return nil, err
	}
	if record.Holder != "" {
		return nil, fmt.Errorf("%s is running: %w", r.config.Name, routeIsRunning(&relay.LeaseHeldError{Holder: record.Holder}))
	}
	if key == "" {
		return &RenamePlan{route: r, newName: name}, nil
	}
	replaced, err := r.withName(name, key).planTeardown(ctx)
	if err != nil {
		return nil, err
	}
	if replaced.refusal != nil {
		return nil, fmt.Errorf("%s has state of its own, which cannot be dropped: %w", name, replaced.refusal)
	}
	return &RenamePlan{Drops: inventoryOf(replaced), route: r, newName: name, replaced: &replaced}, nil
}

// Apply holds the route's lease throughout, so that no instance runs it under either name meanwhile.
// After an error, a new plan finishes the work.
func (p *RenamePlan) Apply(ctx context.Context) error {
	if p.route == nil {
		return nil
	}
	if err := p.route.withLease(access.AcceptReadOnly(ctx), "rename", p.rename); err != nil {
		return fmt.Errorf("%w\nRun the same command again to finish the rename", err)
	}
	return nil
}

func (p *RenamePlan) rename(ctx context.Context) error {
	if p.replaced != nil {
		if _, err := p.replaced.apply(ctx); err != nil {
			return err
		}
	}
	key := p.route.config.Key
	record, err := p.route.loadRecord(ctx, key)
	if record.Notes == nil {
		return errors.Join(err, errors.New("the route's state has gone"))
	}
	before := identity.In(key, record.Notes)
	// The fingerprint stays, so that the route's next leader sees what else has changed.
	after := before.As(identity.Naming{Name: p.newName, Fingerprint: before.Fingerprint})
	after.Renamed = true
	return p.route.setNote(ctx, relay.IdentityNote, after.Encode())
}
