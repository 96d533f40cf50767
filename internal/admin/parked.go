package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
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
	// Deferred is set for an event that was not rejected, and that the route sends by itself once it can.
	Deferred bool `json:"deferred,omitempty"`

	// aggregateKey is the same for all of a route's events that wait for each other.
	aggregateKey string
	route        *storedRoute
	ordinal      uint64
}

func (r *storedRoute) describeParked(event storedEvent) ParkedEvent {
	parked := ParkedEvent{
		Route:         r.config.Name,
		ID:            event.ID,
		AggregateType: event.AggregateType,
		AggregateID:   event.AggregateID,
		EventType:     event.EventType,
		ParkedAt:      event.ParkedAt,
		Reason:        event.Reason,
		Deferred:      event.deferred,
		aggregateKey:  event.Aggregate,
		route:         r,
		ordinal:       event.Ordinal,
	}
	if event.deferred && parked.Reason == "" {
		parked.Reason = waitText(event.Deferred)
	}
	return parked
}

// waitText is empty for an event that only waits for an earlier one.
func waitText(wait *state.Wait) string {
	switch {
	case wait == nil || wait.Reason == "":
		return ""
	case wait.Target:
		if strings.HasPrefix(wait.Reason, "dead-letter target ") {
			return "it waits for the " + wait.Reason
		}
		return "it waits for the dead-letter target: " + wait.Reason
	}
	return wait.Reason
}

// Unlisted counts the stored events that a listing has left out.
type Unlisted struct {
	// Filtered are those that the route's filter now leaves out.
	Filtered int `json:"filtered,omitempty"`
	// Deferred would have been listed if the selection had Deferred.
	Deferred int `json:"deferred,omitempty"`
	// Others do not meet the selection's other conditions.
	Others int `json:"-"`
}

// ParkedList has parked events, each route's in order.
type ParkedList struct {
	Entries []ParkedEvent
	Unlisted
}

// ListParked returns all the parked events that EachParked visits.
func (c *Client) ListParked(ctx context.Context, routeNames ...string) (list ParkedList, err error) {
	list.Unlisted, err = c.EachParked(ctx, routeNames, ParkedSelection{}, func(event ParkedEvent) error {
		list.Entries = append(list.Entries, event)
		return nil
	})
	if err != nil {
		return ParkedList{}, err
	}
	return list, nil
}

// EachParked visits the selected events of the named routes or replays, or of all routes if there are no names.
// A route's events are followed by those of its unfinished replays. It returns an error if no event has one of the ids.
func (c *Client) EachParked(ctx context.Context, routeNames []string, selection ParkedSelection, visit func(ParkedEvent) error) (Unlisted, error) {
	ctx = access.AcceptReadOnly(ctx)
	var unlisted Unlisted
	picker, err := selection.newPicker()
	if err != nil {
		return unlisted, err
	}
	routes, err := c.findRoutesOrReplays(ctx, routeNames)
	if err != nil {
		return unlisted, err
	}
	for _, r := range routes {
		replays, err := r.unfinishedReplays(ctx)
		if err != nil {
			return unlisted, fmt.Errorf("%s: %w", r.config.Name, err)
		}
		for _, each := range append([]*storedRoute{r}, replays...) {
			if err := each.pickParked(ctx, picker, &unlisted, visit); err != nil {
				return unlisted, err
			}
		}
	}
	return unlisted, picker.check()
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

// pickParked reads no further once it has found every id of the selection.
func (r *storedRoute) pickParked(ctx context.Context, picker *picker, unlisted *Unlisted, visit func(ParkedEvent) error) error {
	picker.inRoute = 0
	err := r.withConfig(func(settings route.Config) error {
		return scanParked(ctx, settings, func(stored storedEvent) (err error) {
			if stored.Filtered {
				unlisted.Filtered++
				return nil
			}
			event := r.describeParked(stored)
			switch picked, matches := picker.pick(event); {
			case picked:
				err = visit(event)
			case matches:
				unlisted.Deferred++
			case !event.Deferred || picker.selection.Deferred:
				unlisted.Others++
			}
			if err == nil && picker.routeDone() {
				return errStopReading
			}
			return err
		})
	})
	if err != nil {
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

// ShowParked returns the first parked or deferred event that has the id, less what the config keeps from being sent.
// It looks where EachParked does.
func (c *Client) ShowParked(ctx context.Context, id string, routeNames ...string) (ParkedEvent, *relay.Event, error) {
	ctx = access.AcceptReadOnly(ctx)
	var found []ParkedEvent
	_, err := c.EachParked(ctx, routeNames, ParkedSelection{IDs: []string{id}, Deferred: true}, func(event ParkedEvent) error {
		found = append(found, event)
		return nil
	})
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
	return parked.route.describeParked(storedEvent{shown[0], parked.Deferred}), shown[0].Event, nil
}
