package identity

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// The store returns a route's record with each renewal of the lease, so these limits keep the record small.
const maxFormerNames, maxNeighbours = 4, 4

// Naming is a route's name together with its fingerprint.
type Naming struct {
	Name string `json:"name"`
	Fingerprint
}

// Record is a route's relay.IdentityNote.
type Record struct {
	Naming
	// Former has the route's earlier names, the latest first. A config that is rolled back finds the route by them.
	Former []Naming `json:"former,omitempty"`
	// Renamed is set from `relay route rename` until the route first runs under its new name.
	Renamed bool `json:"renamed,omitempty"`
	// Beside has the keys of the stored routes that this one may have been meant to continue when it was new.
	Beside []string `json:"beside,omitempty"`
}

// Parse reads the note of the route with this key. Without a note, the name is the key up to any ~.
func Parse(key, note string) Record {
	var record Record
	if json.Unmarshal([]byte(note), &record) != nil || record.Name == "" {
		name, _, _ := strings.Cut(key, "~")
		return Record{Naming: Naming{Name: name}}
	}
	return record
}

// In is Parse for a route's notes.
func In(key string, notes relay.Notes) Record { return Parse(key, notes[relay.IdentityNote]) }

// Encode is the reverse of Parse.
func (r Record) Encode() string {
	note, _ := json.Marshal(r) // It has no type that can fail.
	return string(note)
}

// As returns the record of the route once it runs with this name and fingerprint.
func (r Record) As(next Naming) Record {
	if r.Name != next.Name {
		others := slices.DeleteFunc(slices.Clone(r.Former), func(former Naming) bool { return former.Name == next.Name })
		r.Former = append([]Naming{r.Naming}, others[:min(len(others), maxFormerNames-1)]...)
	}
	r.Naming = next
	r.Renamed = false
	return r
}

// WasNamed reports whether the route has had this name before its present one.
func (r Record) WasNamed(name string) bool {
	return slices.ContainsFunc(r.Former, func(former Naming) bool { return former.Name == name })
}

// fits reports whether a route of the config is the one that had this naming.
func (n Naming) fits(route Naming) bool {
	return n.Name == route.Name && (!n.Known() || n.SameEvents(route.Fingerprint))
}
