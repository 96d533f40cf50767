package route

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// freshCheckpoint starts a route anew. Its new scope keeps a broker from
// dropping events that are sent again on purpose.
func freshCheckpoint(position relay.Position, generation uint32) relay.Checkpoint {
	checkpoint := relay.Checkpoint{Generation: max(1, generation), Scope: rand.Text()}
	checkpoint.Position = position
	return checkpoint
}

// FirstPosition is where a route with no checkpoint would begin now.
func FirstPosition(ctx context.Context, config Config) (relay.Position, error) {
	return config.Source.Start(ctx, config.Key, config.Start)
}

// fadingGap is the value of relay.Checkpoint.Gap for a session's error.
func fadingGap(err error) string {
	if gap := relay.GapOf(err); gap.Sticky {
		return gap.Stored()
	}
	return ""
}

// UnfinishedReset is the stored gap of a route that a reset has stopped.
const UnfinishedReset = "a reset has begun and not finished; run it again, or reset to `checkpoint` to stay"

// ResetPlan is a checked move of a route's checkpoint that has not been made yet.
type ResetPlan struct {
	// Gap is the gap that the move accepts, or nil.
	Gap error

	config Config
	point  relay.Point
	stored relay.Checkpoint
}

// HasUnreadablePosition takes the results of a store's Load. It is true if the store answered, and not even the position could be decoded.
func HasUnreadablePosition(record relay.RouteRecord, err error) bool {
	return err != nil && record.Position == "" && record.Renewal != "" && relay.ResultOf(err).Outcome == relay.Misconfigured
}

// PlanReset works out what moving the route to a point takes. It changes nothing.
func PlanReset(ctx context.Context, config Config, point relay.Point) (ResetPlan, error) {
	record, err := config.Store.Load(ctx)
	stored := record.Checkpoint
	plan := ResetPlan{Gap: stored.StoredGap(), config: config, point: point, stored: stored}
	if HasUnreadablePosition(record, err) {
		plan.Gap = relay.Gapf("the stored checkpoint is damaged")
		return plan, nil
	}
	if stored.Position == "" && err == nil {
		stored.Position, err = GapBeforeFirstRun(ctx, config, record.Notes[state.Earliest])
	}
	if stored.Position == "" {
		return plan, err
	}
	if stored.Gap != "" {
		return plan, nil
	}
	reader, err := config.Source.Open(ctx, relay.ReadOptions{
		From: stored.Position, Settled: stored.Settled, Lease: config.LeaseTTL, Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: func(error) {},
	})
	switch {
	case errors.Is(err, relay.ErrGap):
		plan.Gap = err
	case err != nil:
		return plan, err
	default:
		reader.Close()
	}
	return plan, nil
}

// Apply moves the checkpoint. A running leader notices at its next write.
func (p ResetPlan) Apply(ctx context.Context) error {
	return p.ApplyBy(ctx, func(stop func() error) (relay.Position, error) {
		if restart := p.config.Source.Features().Restart; restart != nil {
			return restart(ctx, p.config.Key, p.point, stop)
		}
		return p.config.Source.Start(ctx, p.config.Key, p.point)
	})
}

// ApplyBy is Apply for a position that the caller finds, as SourceFeatures.Restart would.
func (p ResetPlan) ApplyBy(ctx context.Context, find func(stop func() error) (relay.Position, error)) error {
	position, err := p.locate(ctx, find)
	if err != nil {
		return err
	}
	generation := p.stored.Generation
	if p.Gap != nil || changesSourceType(p.config.Source, p.stored.Position, position) {
		// The stored generation may itself come from an old backup, so the clock has a say.
		generation = max(generation+1, uint32(time.Now().Unix()))
	}
	return p.config.Store.Reset(ctx, freshCheckpoint(position, generation))
}

func (p ResetPlan) locate(ctx context.Context, find func(stop func() error) (relay.Position, error)) (relay.Position, error) {
	// A stored gap makes every instance let go of the anchor, and keeps it so if this process dies.
	halted, stopped := p.stored, false
	position, err := find(func() error {
		if now, err := p.config.Store.Load(ctx); err == nil {
			halted = now.Checkpoint
		}
		halted.Position, halted.Gap, stopped = cmp.Or(halted.Position, "{}"), UnfinishedReset, true
		return p.config.Store.Reset(ctx, halted)
	})
	if err != nil && stopped {
		err = fmt.Errorf("%w; the route is halted until a reset succeeds", err)
	}
	return position, err
}
