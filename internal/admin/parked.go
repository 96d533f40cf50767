package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// These bound the parked events that a listing has in memory at once.
const (
	parkedPageEvents = 200
	parkedPageBytes  = 8 << 20
)

// ParkedEvent describes an event that waits in a route's store. Long texts are cut short.
type ParkedEvent struct {
	Route         string    `json:"route"`
	ID            string    `json:"id"`
	AggregateType string    `json:"aggregate_type"`
	AggregateID   string    `json:"aggregate_id"`
	EventType     string    `json:"event_type"`
	ParkedAt      time.Time `json:"parked_at"`
	// Reason is empty for an event that only waits for an earlier one.
	Reason string `json:"reason"`
	// AggregateKey is the same for all of a route's events that wait for each other.
	AggregateKey string `json:"-"`

	route   *storedRoute
	ordinal uint64
}

func (r *storedRoute) describeParked(shown route.Shown) ParkedEvent {
	return ParkedEvent{
		Route:         r.config.Name,
		ID:            shown.ID,
		AggregateType: shown.AggregateType,
		AggregateID:   shown.AggregateID,
		EventType:     shown.EventType,
		ParkedAt:      shown.ParkedAt,
		Reason:        shown.Reason,
		AggregateKey:  shown.Aggregate,
		route:         r,
		ordinal:       shown.Ordinal,
	}
}

// ParkedList has parked events, each route's in order.
type ParkedList struct {
	Entries []ParkedEvent `json:"entries"`
	// Filtered counts the events that are not listed because the route's filter now leaves them out.
	Filtered int `json:"filtered,omitempty"`
}

// ListParked lists the parked events of the named routes or replays, or of all routes if there are no names.
// A route's events are followed by those of its unfinished replays.
func (c *Client) ListParked(ctx context.Context, routeNames ...string) (ParkedList, error) {
	ctx = access.AcceptReadOnly(ctx)
	routes, err := c.findRoutesOrReplays(ctx, routeNames)
	if err != nil {
		return ParkedList{}, err
	}
	list := ParkedList{Entries: []ParkedEvent{}}
	for _, r := range routes {
		replays, err := r.unfinishedReplays(ctx)
		if err != nil {
			return ParkedList{}, fmt.Errorf("%s: %w", r.config.Name, err)
		}
		for _, each := range append([]*storedRoute{r}, replays...) {
			if err := each.addParked(ctx, &list); err != nil {
				return ParkedList{}, err
			}
		}
	}
	return list, nil
}

// unfinishedReplays returns the route's unfinished replays, each as a route with the name "ROUTE@REPLAY".
func (r *storedRoute) unfinishedReplays(ctx context.Context) (replays []*storedRoute, _ error) {
	record, err := r.loadRecord(ctx, r.config.Key)
	// A checkpoint that cannot be decoded leaves the notes readable.
	if err != nil && record.Renewal == "" {
		return nil, err
	}
	for _, pin := range PinsIn(r.config.Key, record.Notes) {
		if pin.isReplay() {
			replays = append(replays, r.withName(r.config.Name+"@"+pin.Name, pin.key))
		}
	}
	return replays, nil
}

func (r *storedRoute) addParked(ctx context.Context, list *ParkedList) error {
	visit := func(shown route.Shown) {
		if shown.Filtered {
			list.Filtered++
		} else {
			list.Entries = append(list.Entries, r.describeParked(shown))
		}
	}
	if err := r.withConfig(func(settings route.Config) error { return VisitParked(ctx, settings, visit) }); err != nil {
		return fmt.Errorf("%s: %w", r.config.Name, err)
	}
	return nil
}

func (c *Client) findRoutesOrReplays(ctx context.Context, names []string) ([]*storedRoute, error) {
	if len(names) == 0 {
		matched := c.matchAll(ctx)
		return c.routesOf(matched), unmatchedError(matched)
	}
	var routes []*storedRoute
	for _, name := range names {
		r, err := c.findRouteOrReplay(ctx, name)
		if err != nil {
			return nil, err
		}
		routes = append(routes, r)
	}
	return routes, nil
}

// ShowParked returns the first parked event that has the id, less what the config keeps from being sent.
// It looks where ListParked does.
func (c *Client) ShowParked(ctx context.Context, id string, routeNames ...string) (ParkedEvent, *relay.Event, error) {
	ctx = access.AcceptReadOnly(ctx)
	list, err := c.ListParked(ctx, routeNames...)
	if err != nil {
		return ParkedEvent{}, nil, err
	}
	found, err := ParkedSelection{IDs: []string{id}}.Pick(list.Entries)
	if err != nil {
		return ParkedEvent{}, nil, err
	}
	parked := found[0]
	var shown []route.Shown
	err = parked.route.withConfig(func(settings route.Config) error {
		shown, err = readParked(ctx, settings, []uint64{parked.ordinal})
		return err
	})
	if err != nil {
		return parked, nil, err
	}
	if len(shown) == 0 || shown[0].Filtered {
		return parked, nil, fmt.Errorf("event %.100q has just been released", parked.ID)
	}
	return parked.route.describeParked(shown[0]), shown[0].Event, nil
}

// countParked counts damaged events too.
func (r *storedRoute) countParked(ctx context.Context, key string) (count int, err error) {
	err = r.withStore(key, func(store relay.Store) error {
		var after uint64
		for {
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

// eachParked visits a store's parked events in order, without their bodies.
func eachParked(ctx context.Context, store relay.Store, visit func(relay.ParkedEvent, state.Summary)) error {
	return route.EachParked(func(after uint64) ([]relay.ParkedEvent, error) { return store.ListParked(ctx, after) }, visit)
}

// VisitParked visits the parked events in the route's store, in order, as the present config lets them be seen.
func VisitParked(ctx context.Context, config route.Config, visit func(route.Shown)) error {
	var pages [][]uint64
	var pageBytes int
	mayScreen := config.MayScreen()
	err := eachParked(ctx, config.Store, func(parked relay.ParkedEvent, summary state.Summary) {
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
