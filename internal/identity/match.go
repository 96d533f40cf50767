package identity

import (
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// Stored is a route that has state.
type Stored struct {
	relay.RouteEntry
	Record
}

// Read parses a store's listing.
func Read(entries []relay.RouteEntry) []Stored {
	stored := make([]Stored, len(entries))
	for i, entry := range entries {
		stored[i] = Stored{RouteEntry: entry, Record: Parse(entry.Key, entry.Identity)}
	}
	return stored
}

// Match is where a route of the config keeps its state.
type Match struct {
	Key string
	// Stored is nil for a new route.
	Stored *Stored
	// Beside lists the stored routes that the config does not have, and that this route may have been meant to continue.
	Beside []Stored
}

// matcher pairs routes of the config with stored ones. Neither is in more than one pair.
type matcher struct {
	routes []Naming
	stored []Stored
	// found has each paired route's index in stored, and taken the indexes that are paired.
	found map[int]int
	taken map[int]bool
}

// MatchAll returns a Match for each of the routes, whose state is in one store. The others
// are the names of the config's remaining routes, which may use that store too.
func MatchAll(routes []Naming, others []string, stored []Stored) []Match {
	m := &matcher{routes: routes, stored: stored, found: map[int]int{}, taken: map[int]bool{}}
	for i, s := range stored {
		m.taken[i] = slices.Contains(others, s.Name)
	}
	// Pair by the strongest evidence first: name and fingerprint, a former name and its fingerprint, the fingerprint alone, the name alone.
	m.pair(func(route Naming, s Stored) bool { return s.fits(route) || s.Renamed && s.Name == route.Name })
	m.pair(func(route Naming, s Stored) bool {
		return slices.ContainsFunc(s.Former, func(former Naming) bool { return former.fits(route) })
	})
	// One rename may free the name that another needs.
	for m.pairRenames() > 0 {
		continue
	}
	m.pair(func(route Naming, s Stored) bool { return s.Name == route.Name })

	matches := make([]Match, len(routes))
	for i, route := range routes {
		if at, found := m.found[i]; found {
			matches[i] = Match{Key: stored[at].Key, Stored: &stored[at]}
		} else {
			matches[i].Key = m.freeKey(route.Name)
		}
		matches[i].Beside = m.beside(route, matches[i].Stored)
	}
	return matches
}

// candidates lists the indexes of the stored routes that are not paired and that meet a condition.
func (m *matcher) candidates(condition func(Stored) bool) (indexes []int) {
	for i, s := range m.stored {
		if !m.taken[i] && condition(s) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// pair gives each route that has no stored route yet the first that belongs to it.
func (m *matcher) pair(belongs func(Naming, Stored) bool) {
	for i, route := range m.routes {
		if _, found := m.found[i]; found {
			continue
		}
		if indexes := m.candidates(func(s Stored) bool { return belongs(route, s) }); len(indexes) > 0 {
			m.found[i] = indexes[0]
			m.taken[indexes[0]] = true
		}
	}
}

// pairRenames finds routes by their fingerprints, and returns how many it found.
func (m *matcher) pairRenames() int {
	before := len(m.found)
	m.pair(func(route Naming, s Stored) bool {
		// Each process has a stdout of its own, so two such sinks are never the same.
		if route.Sink == "stdout" || !s.SameEvents(route.Fingerprint) {
			return false
		}
		sameEvents := m.candidates(func(other Stored) bool { return other.SameEvents(route.Fingerprint) })
		sameName := m.candidates(func(other Stored) bool { return other.Name == route.Name })
		// A route that has state under its name leaves it only when names are swapped.
		swapped := slices.ContainsFunc(m.routes, func(other Naming) bool { return other.Name == s.Name })
		return len(sameEvents) == 1 && (len(sameName) == 0 || swapped)
	})
	return len(m.found) - before
}

// freeKey returns the key for a new route: its name, or NAME~2 and so on if a renamed route is stored under that. No name has a ~.
func (m *matcher) freeKey(name string) string {
	key := name
	for number := 2; slices.ContainsFunc(m.stored, func(s Stored) bool { return s.Key == key }); number++ {
		key = fmt.Sprintf("%s~%d", name, number)
	}
	return key
}

// beside lists the unpaired stored routes that a new route may have been meant to continue.
// For a route that has run, it lists those that were found when the route was new.
func (m *matcher) beside(route Naming, own *Stored) (neighbours []Stored) {
	pipeline, sink, _ := strings.Cut(route.Name, "/")
	related := func(s Stored) bool {
		if own != nil && own.Generation != 0 {
			return slices.Contains(own.Beside, s.Key)
		}
		return strings.HasPrefix(s.Name, pipeline+"/") || s.Reads == route.Reads || !s.Known() && strings.HasSuffix(s.Name, "/"+sink)
	}
	for _, i := range m.candidates(related) {
		neighbours = append(neighbours, m.stored[i])
	}
	return neighbours[:min(len(neighbours), maxNeighbours)]
}

// NewRecord returns the record of a route that has no checkpoint yet.
func NewRecord(route Naming, beside []Stored) Record {
	record := Record{Naming: route}
	for _, neighbour := range beside {
		record.Beside = append(record.Beside, neighbour.Key)
	}
	return record
}

// Find returns the stored route with this name, or else with this key or former name.
func Find(stored []Stored, name string) (Stored, bool) {
	for _, matches := range []func(Stored) bool{
		func(s Stored) bool { return s.Name == name },
		func(s Stored) bool { return s.Key == name },
		func(s Stored) bool { return s.WasNamed(name) },
	} {
		if at := slices.IndexFunc(stored, matches); at >= 0 {
			return stored[at], true
		}
	}
	return Stored{}, false
}

// RenameAdvice names the stored routes that nobody runs, and that a new route may have been meant to continue.
// A lease of the given holder does not count, since that process has just dropped the route from its config.
func RenameAdvice(name string, beside []Stored, holder string) (advice []string) {
	const text = "%[1]s is a new route, beside the stored route %[2]s, which this config does not have and no instance runs; " +
		"if %[1]s is meant to continue from where %[2]s stopped, stop any instance that runs %[1]s and run `relay route rename %[2]s %[1]s`"
	for _, other := range beside {
		if other.Holder == "" || other.Holder == holder {
			advice = append(advice, fmt.Sprintf(text, name, other.Name))
		}
	}
	return advice
}
