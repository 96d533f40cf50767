// Package identity tells which stored route a route of the config is.
//
// A route's state is stored under a key, which is the name that the route first had. A
// note on that state gives the route's present name, and a fingerprint of what it reads,
// where it sends and what it sends. A rename changes only the note, so the checkpoint,
// the lease, the parked events, the holds, the slot and Kafka's transactional id all
// carry over in one write.
package identity

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
)

// Fingerprint says what a route does. Apart from the two types, each part is a hash, and only Login depends on a secret.
type Fingerprint struct {
	// Source and Sink are the types.
	Source string `json:"source"`
	Sink   string `json:"sink"`
	// Reads stands for the table or tables, whichever way they are read.
	Reads string `json:"reads"`
	// Destination stands for the topic, queue or URL, and Servers for each broker or endpoint that leads to it.
	Destination string   `json:"destination"`
	Servers     []string `json:"servers,omitempty"`
	// Content stands for the filter, the format and the columns.
	Content string `json:"content"`
	// Login is the result of LoginCheck, for a sink whose login may decide who gets the events.
	Login string `json:"login,omitempty"`
}

// Hash is how a Fingerprint keeps settings.
func Hash(settings ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q", settings)))
}

// Known is false for a route that was stored without a fingerprint.
func (f Fingerprint) Known() bool { return f.Sink != "" }

// SameDestination takes two lists of brokers that have one in common for the same cluster.
func (f Fingerprint) SameDestination(other Fingerprint) bool {
	shared := func(server string) bool { return slices.Contains(other.Servers, server) }
	return f.Destination == other.Destination && (len(f.Servers)+len(other.Servers) == 0 || slices.ContainsFunc(f.Servers, shared))
}

// SameEvents reports whether two routes send the same events to the same place.
func (f Fingerprint) SameEvents(other Fingerprint) bool {
	return f.Reads == other.Reads && f.SameDestination(other) && f.Content == other.Content && f.Login == other.Login
}

// Difference says how two configs disagree on a route. It is empty if they agree, or if either is not Known.
func (f Fingerprint) Difference(other Fingerprint) string {
	if !f.Known() || !other.Known() {
		return ""
	}
	var parts []string
	if f.Reads != other.Reads || f.Source != other.Source {
		parts = append(parts, "another source")
	}
	if !f.SameDestination(other) {
		parts = append(parts, "another destination")
	} else if f.Login != other.Login {
		parts = append(parts, "another login")
	}
	if f.Content != other.Content {
		parts = append(parts, "another filter, format or set of columns")
	}
	return strings.Join(parts, " and ")
}
