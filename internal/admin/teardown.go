package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
)

// Inventory lists what the store and the source keep for a route.
type Inventory struct {
	Checkpoint bool `json:"checkpoint"`
	Parked     int  `json:"parked"`
	Deferred   int  `json:"deferred,omitempty"`
	// Saved and Replays have the names of the savepoints and the unfinished replays.
	Saved   []string `json:"saved"`
	Replays []string `json:"replays"`
	// ReplayParked counts the events that those replays have parked or deferred.
	ReplayParked int            `json:"replay_parked"`
	Objects      []relay.Object `json:"objects"`
	// WALBytes is the WAL that the route's replication slots keep.
	WALBytes int64 `json:"wal_bytes"`
}

func inventoryOf(teardowns ...storeTeardown) Inventory {
	all := Inventory{Saved: []string{}, Replays: []string{}, Objects: []relay.Object{}}
	for _, t := range teardowns {
		all.Checkpoint = all.Checkpoint || t.record.Position != "" || t.record.Generation > 0
		all.Parked += t.parked
		all.Deferred += t.deferred
		all.ReplayParked += t.replayParked
		all.WALBytes += t.source.WALBytes
		all.Objects = append(all.Objects, t.source.Objects...)
		for _, pin := range t.pins {
			if pin.isReplay() {
				all.Replays = append(all.Replays, pin.Name)
			} else {
				all.Saved = append(all.Saved, pin.Name)
			}
		}
	}
	return all
}

// IsEmpty reports whether nothing is kept.
func (i Inventory) IsEmpty() bool {
	return !i.Checkpoint && i.Parked+i.Deferred+len(i.Saved)+len(i.Replays)+len(i.Objects) == 0 && i.WALBytes == 0
}

// TeardownPlan is a checked removal of a route that has not been made yet.
type TeardownPlan struct {
	Drops Inventory
	// Refusal is why Apply would do nothing, or nil.
	Refusal error

	client *Client
	name   string
	// stores has an entry for each store that may have the route.
	stores []storeTeardown
}

// PlanTeardown lists what is kept for a route, which may be gone from the config. It changes nothing.
// It waits for the lease of a leader that has just died to expire, and for a standby to take over.
func (c *Client) PlanTeardown(ctx context.Context, name string) *TeardownPlan {
	plan := &TeardownPlan{client: c, name: name}
	plan.stores, plan.Refusal = c.planStoreTeardowns(access.AcceptReadOnly(ctx), name)
	plan.Drops = inventoryOf(plan.stores...)
	return plan
}

// CheckKnown returns a UsageError if neither the config nor a store knows the route.
func (p *TeardownPlan) CheckKnown() error {
	if p.Drops.IsEmpty() && p.Refusal == nil && !p.client.hasRoute(p.name) {
		return p.client.nothingStored(p.name)
	}
	return nil
}

// Apply drops what the plan lists. After an error, a new plan finishes the work.
func (p *TeardownPlan) Apply(ctx context.Context) error {
	if p.Refusal != nil {
		return fmt.Errorf("%s: %w\nNothing was changed.", p.name, p.Refusal) //nolint:staticcheck,revive // The last line is a sentence.
	}
	known := p.client.hasRoute(p.name)
	for _, teardown := range p.stores {
		found, err := teardown.apply(access.OverrideReadOnly(ctx))
		if err != nil {
			return fmt.Errorf("%s: %w\nRun the same command again to finish the teardown", p.name, err)
		}
		known = known || found
	}
	if !known {
		return p.client.nothingStored(p.name)
	}
	return nil
}

// planStoreTeardowns returns a teardown for each store that may have the route, and every reason why none of them may be applied.
func (c *Client) planStoreTeardowns(ctx context.Context, name string) (teardowns []storeTeardown, refusal error) {
	owners := c.possibleOwners(name)
	for _, pipeline := range owners {
		var teardown storeTeardown
		listing, err := matching.Read(ctx, c.config, pipeline, name)
		if err == nil {
			key, usageErr := keyToTearDown(listing, name)
			if usageErr != nil {
				return nil, usageErr
			}
			teardown, err = c.newUnlistedRoute(pipeline, name, key).planTeardown(ctx)
		}
		sameStore := slices.IndexFunc(teardowns, func(other storeTeardown) bool { return other.source.Store == teardown.source.Store })
		switch {
		case err != nil && len(owners) > 1:
			refusal = errors.Join(refusal, fmt.Errorf("pipeline %s may have the route too: %w", pipeline.Name, err))
		case err != nil:
			refusal = err
		case sameStore < 0:
			teardowns = append(teardowns, teardown)
		case teardown.refusal == nil:
			// Pipelines that share a database may log in as different users, of whom only one may drop it all.
			teardowns[sameStore] = teardown
		}
	}
	for _, teardown := range teardowns {
		refusal = errors.Join(refusal, teardown.refusal)
	}
	return teardowns, refusal
}

// keyToTearDown refuses a name on which the config and the store disagree, since the other name still uses that state.
func keyToTearDown(listing matching.Result, name string) (string, error) {
	stored, found := identity.Find(listing.Stored, name)
	if match, listed := listing.Matches[name]; listed {
		if match.Stored == nil || match.Stored.Name == name || !match.Stored.WasNamed(name) {
			return match.Key, nil
		}
		stored = *match.Stored
	} else if !found {
		return name, nil
	}
	for other, match := range listing.Matches {
		if match.Key == stored.Key && other != name {
			return "", Usagef("the config has this route under the name %s, which uses the same state", other)
		}
	}
	if stored.Name != name {
		return "", Usagef("this route has been renamed to %s, and nothing is kept under the old name", stored.Name)
	}
	return stored.Key, nil
}
