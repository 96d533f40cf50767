package route

import (
	"context"
	"errors"
	"log/slog"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// storedGap is the value of relay.Checkpoint.Gap for a session's error.
func storedGap(err error) string {
	if gap := relay.GapOf(err); gap.Sticky {
		return gap.Stored()
	}
	return ""
}

// HasUnreadablePosition takes the results of a store's Load.
// It is true if the store answered, and not even the position could be decoded.
func HasUnreadablePosition(record relay.RouteRecord, err error) bool {
	return err != nil && record.Position == "" && record.Renewal != "" && relay.ResultOf(err).Outcome == relay.Misconfigured
}

// GapCheck says whether a route can continue from its stored checkpoint.
type GapCheck struct {
	Stored relay.Checkpoint
	// Gap is the gap at which the route halts, or nil.
	Gap error
}

// CheckForGap loads the route's checkpoint, and asks the source whether it still has all that follows. It changes nothing.
func CheckForGap(ctx context.Context, config Config) (GapCheck, error) {
	record, err := config.Store.Load(ctx)
	check := GapCheck{Stored: record.Checkpoint, Gap: record.StoredGap()}
	if HasUnreadablePosition(record, err) {
		check.Gap = relay.Gapf("the stored checkpoint is damaged")
		return check, nil
	}
	at := record.Checkpoint
	if at.Position == "" && err == nil {
		at.Position, err = GapBeforeFirstRun(ctx, config, record.Notes[state.Earliest])
	}
	if at.Position == "" {
		return check, err
	}
	if check.Gap != nil {
		return check, nil //nolint:nilerr // The result carries the gap.
	}
	err = TryOpen(ctx, config, at)
	if errors.Is(err, relay.ErrGap) {
		check.Gap = err
		return check, nil
	}
	return check, err
}

// TryOpen opens a reader at a checkpoint and closes it. The reader names no route, so it takes nothing from the leader.
func TryOpen(ctx context.Context, config Config, at relay.Checkpoint) error {
	reader, err := config.Source.Open(ctx, relay.ReadOptions{
		From:    at.Position,
		Settled: at.Settled,
		Lease:   config.LeaseTTL,
		Log:     slog.New(slog.DiscardHandler),
		Report:  func(relay.Metric, float64) {},
		Fail:    func(error) {},
	})
	if err == nil {
		reader.Close()
	}
	return err
}
