package admin

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/relay/relay/internal/state"
)

// ParkedSelection picks the events that meet all of its conditions. The zero value picks every parked event.
type ParkedSelection struct {
	// IDs each stand for a route's first stored event that has the id.
	IDs []string
	Selection
	// Deferred picks among the deferred events too.
	Deferred bool
}

// picker applies a ParkedSelection to events, which must come route by route.
type picker struct {
	selection              ParkedSelection
	ids, aggregates, types map[string]bool
	// lastRoute has, for each id that was found, the last route that has it. inRoute counts those of the present route.
	lastRoute map[string]string
	inRoute   int
	// deferredIDs has the ids of events that were left out for being deferred.
	deferredIDs map[string]bool
}

func (s ParkedSelection) newPicker() (*picker, error) {
	// A ParkedEvent has only the start of a longer text, which other aggregates or types may share.
	const longest = 900
	if slices.ContainsFunc(slices.Concat(s.AggregateIDs, s.EventTypes), func(text string) bool { return len(text) > longest }) {
		return nil, Usagef("an aggregate id or event type of more than %d bytes cannot select parked events; give the events' ids", longest)
	}
	ids := map[string]bool{}
	for _, id := range s.IDs {
		ids[idKey(state.Abridge(id))] = true
	}
	return &picker{
		selection: s, ids: ids, aggregates: abridgedSet(s.AggregateIDs), types: abridgedSet(s.EventTypes),
		lastRoute: map[string]string{}, deferredIDs: map[string]bool{},
	}, nil
}

// pick reports whether the event is selected, and whether it would be if the selection had Deferred.
func (p *picker) pick(event ParkedEvent) (picked, matches bool) {
	allows := func(set map[string]bool, value string) bool { return len(set) == 0 || set[value] }
	id := idKey(event.ID)
	leftOut := event.Deferred && !p.selection.Deferred
	switch {
	case len(p.ids) == 0:
	case !p.ids[id] || p.lastRoute[id] == event.Route:
		return false, false
	case leftOut:
		p.deferredIDs[id] = true
	default:
		p.lastRoute[id] = event.Route
		p.inRoute++
	}
	matches = allows(p.aggregates, event.AggregateID) && allows(p.types, event.EventType)
	return matches && !leftOut, matches
}

// routeDone reports that no later event of the present route can be picked.
func (p *picker) routeDone() bool { return len(p.ids) > 0 && p.inRoute == len(p.ids) }

// check returns an error if no event had one of the ids.
func (p *picker) check() error {
	for _, id := range p.selection.IDs {
		switch short := idKey(state.Abridge(id)); {
		case p.lastRoute[short] != "":
		case p.deferredIDs[short]:
			return fmt.Errorf("event %.100q is deferred, not parked, and the route sends it by itself once it can; add --deferred to select it", id)
		default:
			return notParkedError{id}
		}
	}
	return nil
}

type notParkedError struct{ id string }

func (e notParkedError) Error() string {
	return fmt.Sprintf("no event %.100q is parked; see `relay parked list`", e.id)
}

var uuidPattern = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

// idKey is the same for a UUID in either letter case. Any other id must match exactly.
func idKey(id string) string {
	if lower := strings.ToLower(id); lower != id && uuidPattern.MatchString(id) {
		return lower
	}
	return id
}

// abridgedSet cuts the texts as those of a ParkedEvent are cut.
func abridgedSet(texts []string) map[string]bool {
	set := map[string]bool{}
	for _, text := range texts {
		set[state.Abridge(text)] = true
	}
	return set
}

// ParkedAggregate sums up the selected events of one aggregate.
type ParkedAggregate struct {
	First  ParkedEvent
	Events int
}

// ParkedTotals sums events up, and takes memory only for each aggregate.
type ParkedTotals struct {
	// Aggregates are in the order of their first events.
	Aggregates []ParkedAggregate
	// Of the Events, Deferred are deferred, and Waiting are parked only because an earlier event is.
	Events, Deferred, Waiting int

	indexes map[[2]string]int
}

// Add reports whether the event is the first of its aggregate.
func (t *ParkedTotals) Add(event ParkedEvent) (first bool) {
	t.Events++
	if event.Deferred {
		t.Deferred++
	} else if event.Reason == "" {
		t.Waiting++
	}
	key := [2]string{event.Route, event.aggregateKey}
	if index, known := t.indexes[key]; known {
		t.Aggregates[index].Events++
		return false
	}
	if t.indexes == nil {
		t.indexes = map[[2]string]int{}
	}
	t.indexes[key] = len(t.Aggregates)
	t.Aggregates = append(t.Aggregates, ParkedAggregate{First: event, Events: 1})
	return true
}
