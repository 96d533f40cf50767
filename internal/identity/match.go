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
		stored[i] = Stored{entry, Parse(entry.Key, entry.Identity)}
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
func (m *matcher) candidates(meets func(Stored) bool) (indexes []int) {
	for i, s := range m.stored {
		if !m.taken[i] && meets(s) {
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
			m.found[i], m.taken[indexes[0]] = indexes[0], true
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
		alike := m.candidates(func(other Stored) bool { return other.SameEvents(route.Fingerprint) })
		namesakes := m.candidates(func(other Stored) bool { return other.Name == route.Name })
		// A route that has state under its name leaves it only when names are swapped.
		swapped := slices.ContainsFunc(m.routes, func(other Naming) bool { return other.Name == s.Name })
		return len(alike) == 1 && (len(namesakes) == 0 || swapped)
	})
	return len(m.found) - before
}

// freeKey is the name, unless a renamed route is stored under it. No name has a ~.
func (m *matcher) freeKey(name string) string {
	key := name
	for number := 2; slices.ContainsFunc(m.stored, func(s Stored) bool { return s.Key == key }); number++ {
		key = fmt.Sprintf("%s~%d", name, number)
	}
	return key
}

func (m *matcher) beside(route Naming, own *Stored) (neighbours []Stored) {
	isNew := own == nil || own.Generation == 0
	for _, i := range m.candidates(func(s Stored) bool {
		if !isNew {
			return slices.Contains(own.Beside, s.Key)
		}
		pipeline, sink, _ := strings.Cut(route.Name, "/")
		return strings.HasPrefix(s.Name, pipeline+"/") || s.Reads == route.Reads || !s.Known() && strings.HasSuffix(s.Name, "/"+sink)
	}) {
		neighbours = append(neighbours, m.stored[i])
	}
	return neighbours[:min(len(neighbours), mostNeighbours)]
}

// NewRecord is for a route that has no checkpoint yet.
func NewRecord(route Naming, beside []Stored) Record {
	record := Record{Naming: route}
	for _, neighbour := range beside {
		record.Beside = append(record.Beside, neighbour.Key)
	}
	return record
}

// Find returns the stored route with this name, or else with this key or former name.
func Find(stored []Stored, name string) (Stored, bool) {
	for _, is := range []func(Stored) bool{
		func(s Stored) bool { return s.Name == name },
		func(s Stored) bool { return s.Key == name },
		func(s Stored) bool { return s.WasNamed(name) },
	} {
		if at := slices.IndexFunc(stored, is); at >= 0 {
			return stored[at], true
		}
	}
	return Stored{}, false
}
