package admin

import (
	"cmp"
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// These bound the parked events that a listing has in memory at once.
const (
	parkedPageEvents = 200
	parkedPageBytes  = 8 << 20
)

// VisitParked visits the parked events in the route's store, in order, as the present config lets them be seen.
func VisitParked(ctx context.Context, config route.Config, visit func(route.Shown)) error {
	var pages [][]uint64
	var pageBytes int
	mayScreen := config.MayScreen()
	list := func(after uint64) ([]relay.ParkedEvent, error) { return config.Store.ListParked(ctx, after) }
	err := route.EachParked(list, func(parked relay.ParkedEvent, summary state.Summary) {
		// Once one event's body has to be read, so do all later ones. That keeps them in order.
		if len(pages) == 0 && !mayScreen(summary) {
			visit(route.Shown{Ordinal: parked.Ordinal, Summary: summary})
			return
		}
		if len(pages) == 0 || len(pages[len(pages)-1]) == parkedPageEvents || pageBytes+summary.Size > parkedPageBytes {
			pages = append(pages, nil)
			pageBytes = 0
		}
		pageBytes += summary.Size
		pages[len(pages)-1] = append(pages[len(pages)-1], parked.Ordinal)
	})
	if err != nil {
		return err
	}
	for _, ordinals := range pages {
		shown, err := readParked(ctx, config, ordinals)
		if err != nil {
			return err
		}
		for _, each := range shown {
			visit(each)
		}
	}
	return nil
}

// readParked returns whole events, less what the config keeps from being sent.
func readParked(ctx context.Context, config route.Config, ordinals []uint64) ([]route.Shown, error) {
	parked, err := config.Store.ReadParked(ctx, ordinals)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(parked, func(a, b relay.ParkedEvent) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
	return config.Show(ctx, parked)
}
