package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/route"
)

// unfinishedReset is the stored gap of a route that a reset has stopped.
const unfinishedReset = "a reset has begun and not finished; run it again, or reset to `checkpoint` to stay"

// findPosition returns the position that a reset moves to. It calls stop before it discards anything that the route reads.
type findPosition func(stop func() error) (relay.Position, error)

// ResetCheckpoint moves a checked route's checkpoint to Earliest or Latest. A running leader notices at its next write.
func ResetCheckpoint(ctx context.Context, config route.Config, check route.GapCheck, to relay.Point) error {
	return moveCheckpoint(ctx, config, check, findEnd(ctx, config, to))
}

// findEnd is for Earliest or Latest.
func findEnd(ctx context.Context, config route.Config, to relay.Point) findPosition {
	return func(stop func() error) (relay.Position, error) {
		if restart := config.Source.Features().Restart; restart != nil {
			return restart(ctx, config.Key, to, stop)
		}
		return config.Source.Start(ctx, config.Key, to)
	}
}

func moveCheckpoint(ctx context.Context, config route.Config, check route.GapCheck, find findPosition) error {
	stopped := false
	position, err := find(func() error {
		stopped = true
		return haltRoute(ctx, config.Store, check.Stored)
	})
	if err != nil && stopped {
		return fmt.Errorf("%w; the route is halted until a reset succeeds", err)
	}
	if err != nil {
		return err
	}
	generation := check.Stored.Generation
	if check.Gap != nil || changesSourceType(config.Source, check.Stored.Position, position) {
		// The stored generation may come from an old backup, so the new one is at least the clock's seconds.
		generation = max(generation+1, uint32(time.Now().Unix()))
	}
	// The new scope keeps a broker from dropping events that are sent again on purpose.
	return resetStore(ctx, config.Store, relay.Checkpoint{Position: position, Generation: max(1, generation), Scope: rand.Text()})
}

// haltRoute stores a gap. Every instance then closes its reader, and the route stays halted if this process dies.
func haltRoute(ctx context.Context, store relay.Store, lastKnown relay.Checkpoint) error {
	halted := lastKnown
	if now, err := store.Load(ctx); err == nil {
		halted = now.Checkpoint
	}
	halted.Position = cmp.Or(halted.Position, "{}")
	halted.Gap = unfinishedReset
	return resetStore(ctx, store, halted)
}

// resetStore is Store.Reset for a route. The route's records stay complete, although the reset raises its epoch.
func resetStore(ctx context.Context, store relay.Store, checkpoint relay.Checkpoint) error {
	if err := droplog.ExpectEpoch(ctx, store); err != nil {
		return err
	}
	return store.Reset(ctx, checkpoint)
}

// changesSourceType reports whether a move between two positions needs a new generation to keep sequences rising.
func changesSourceType(source relay.Source, from, to relay.Position) bool {
	sameType := source.Features().SameType
	return sameType != nil && from != "" && !sameType(from, to)
}
