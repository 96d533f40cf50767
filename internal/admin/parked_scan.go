package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// These bound the bodies that a listing has in memory at once.
const (
	parkedPageEvents = 200
	parkedPageBytes  = 8 << 20
)

// storedEvent is a parked or a deferred event, as the present config lets it be seen.
type storedEvent struct {
	route.Shown
	deferred bool
}

// scanParked visits the events in the route's store, in order, until visit returns an error or errStopReading.
// It reads a body only if the config may hide something that the summary shows.
func scanParked(ctx context.Context, config route.Config, visit func(storedEvent) error) error {
	deferrals := state.Deferrals{}
	needsBody := config.NeedsBody()
	var waiting []storedEvent
	var ordinals []uint64
	var bytes int
	flush := func() error {
		err := visitWithBodies(ctx, config, waiting, ordinals, visit)
		waiting, ordinals, bytes = waiting[:0], ordinals[:0], 0
		return err
	}
	for after := uint64(0); ; {
		page, err := config.Store.ListParked(ctx, after)
		if err != nil || len(page) == 0 {
			return err
		}
		for i, parked := range page {
			summary, err := state.Describe(parked)
			if err != nil {
				return err
			}
			waiting = append(waiting, storedEvent{route.Shown{Ordinal: parked.Ordinal, Summary: summary}, deferrals.Deferred(summary)})
			if needsBody(summary) {
				ordinals = append(ordinals, parked.Ordinal)
				bytes += summary.Size
			}
			if len(ordinals) == 0 || len(ordinals) == parkedPageEvents || bytes >= parkedPageBytes || i == len(page)-1 {
				err = flush()
			}
			if errors.Is(err, errStopReading) {
				return nil
			}
			if err != nil {
				return err
			}
		}
		after = page[len(page)-1].Ordinal
	}
}

// visitWithBodies first screens the events that have these ordinals. It leaves out one that has just left the store.
func visitWithBodies(ctx context.Context, config route.Config, events []storedEvent, ordinals []uint64, visit func(storedEvent) error) error {
	shown, err := readParked(ctx, config, ordinals)
	if err != nil {
		return err
	}
	for _, event := range events {
		if _, wasRead := slices.BinarySearch(ordinals, event.Ordinal); wasRead {
			if len(shown) == 0 || shown[0].Ordinal != event.Ordinal {
				continue
			}
			event.Shown, shown = shown[0], shown[1:]
		}
		if err := visit(event); err != nil {
			return err
		}
	}
	return nil
}

// VisitParked visits the parked and the deferred events in the route's store, in order, as the present config lets them be seen.
func VisitParked(ctx context.Context, config route.Config, visit func(route.Shown)) error {
	return scanParked(ctx, config, func(event storedEvent) error {
		visit(event.Shown)
		return nil
	})
}

// readParked returns whole events, less what the config keeps from being sent.
func readParked(ctx context.Context, config route.Config, ordinals []uint64) ([]route.Shown, error) {
	if len(ordinals) == 0 {
		return nil, nil
	}
	parked, err := config.Store.ReadParked(ctx, ordinals)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(parked, func(a, b relay.ParkedEvent) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
	return config.Show(ctx, parked)
}

// eachParked visits a store's parked and deferred events in order, without their bodies.
func eachParked(ctx context.Context, store relay.Store, visit func(relay.ParkedEvent, state.Summary)) error {
	return route.EachParked(func(after uint64) ([]relay.ParkedEvent, error) { return store.ListParked(ctx, after) }, visit)
}

// countParked counts parked and deferred events together.
func (r *storedRoute) countParked(ctx context.Context, key string) (int, error) {
	parked, deferred, err := r.countStored(ctx, key)
	return parked + deferred, err
}

// countStored counts a damaged event as parked.
func (r *storedRoute) countStored(ctx context.Context, key string) (parked, deferred int, err error) {
	deferrals := state.Deferrals{}
	err = r.withStore(key, func(store relay.Store) error {
		for after := uint64(0); ; {
			page, err := store.ListParked(ctx, after)
			if err != nil || len(page) == 0 {
				return err
			}
			for _, event := range page {
				if summary, err := state.Describe(event); err == nil && deferrals.Deferred(summary) {
					deferred++
				} else {
					parked++
				}
			}
			after = page[len(page)-1].Ordinal
		}
	})
	return parked, deferred, err
}
