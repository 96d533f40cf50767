package admin

import (
	"context"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/state"
)

// ParkedSelection picks the parked events that meet all of its conditions. The zero value picks every event.
type ParkedSelection struct {
	// IDs each stand for a route's first parked event that has the id.
	IDs []string
	Selection
}

// Pick keeps the events' order. It returns an error if no event has one of the IDs.
func (s ParkedSelection) Pick(events []ParkedEvent) ([]ParkedEvent, error) {
	// A ParkedEvent has only the start of a longer text, which other aggregates or types may share.
	const longest = 900
	if slices.ContainsFunc(slices.Concat(s.AggregateIDs, s.EventTypes), func(text string) bool { return len(text) > longest }) {
		return nil, Usagef("an aggregate id or event type of more than %d bytes cannot select parked events; give the events' ids", longest)
	}
	ids := abridgedSet(s.IDs)
	aggregates := abridgedSet(s.AggregateIDs)
	types := abridgedSet(s.EventTypes)
	allows := func(set map[string]bool, value string) bool { return len(set) == 0 || set[value] }

	// lastRoute has, for each id that was found, the last route that has it.
	lastRoute := map[string]string{}
	picked := []ParkedEvent{}
	for _, event := range events {
		if len(ids) > 0 {
			if !ids[event.ID] || lastRoute[event.ID] == event.Route {
				continue
			}
			lastRoute[event.ID] = event.Route
		}
		if allows(aggregates, event.AggregateID) && allows(types, event.EventType) {
			picked = append(picked, event)
		}
	}
	for _, id := range s.IDs {
		if lastRoute[state.Abridge(id)] == "" {
			return nil, fmt.Errorf("no event %.100q is parked; see `relay parked list`", id)
		}
	}
	return picked, nil
}

// abridgedSet cuts the texts as those of a ParkedEvent are cut.
func abridgedSet(texts []string) map[string]bool {
	set := map[string]bool{}
	for _, text := range texts {
		set[state.Abridge(text)] = true
	}
	return set
}

// SelectParked picks among the parked events of one route or one replay.
func (c *Client) SelectParked(ctx context.Context, routeName string, selection ParkedSelection) ([]ParkedEvent, error) {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.findRouteOrReplay(ctx, routeName)
	if err != nil {
		return nil, err
	}
	var list ParkedList
	if err := r.addParked(ctx, &list); err != nil {
		return nil, err
	}
	picked, err := selection.Pick(list.Entries)
	if err != nil {
		// The advice is optional, so an error in finding the replays is not reported.
		if replays, _ := r.unfinishedReplays(ctx); len(replays) > 0 {
			return nil, fmt.Errorf("%w; for an event of a replay, give the replay's name as the route, such as %s", err, replays[0].config.Name)
		}
	}
	return picked, err
}

// SkipParked drops a parked event for good, and then lets its aggregate's later events go on.
func (c *Client) SkipParked(ctx context.Context, routeName, id string) (ParkedEvent, error) {
	events, err := c.SelectParked(ctx, routeName, ParkedSelection{IDs: []string{id}})
	if err != nil {
		return ParkedEvent{}, err
	}
	return events[0], SkipSelected(ctx, events)
}

// SkipSelected is SkipParked for the events that one call of SelectParked has returned. There must be at least one.
func SkipSelected(ctx context.Context, events []ParkedEvent) error {
	ctx = access.AcceptReadOnly(ctx)
	r := events[0].route
	return r.withStore(r.config.Key, func(store relay.Store) error {
		// Removing a note that does not exist shows whether this user may write the note that releases the later events.
		if err := store.Note(ctx, "skip", ""); err != nil {
			return err
		}
		// The newest goes first. Otherwise a running route could send a selected event as soon as the one before it is gone.
		for i, event := range slices.Backward(events) {
			err := store.SkipParked(ctx, event.ordinal)
			if dropped := len(events) - 1 - i; err != nil && dropped > 0 {
				return fmt.Errorf("only the last %d of %d events were dropped: %w; skip the others again", dropped, len(events), err)
			}
			if err != nil {
				return err
			}
		}
		if err := RequestRetry(ctx, store); err != nil {
			return fmt.Errorf("the skip is done, but the later events still wait: %w; run `relay parked retry %s` to finish", err, r.config.Name)
		}
		return nil
	})
}
