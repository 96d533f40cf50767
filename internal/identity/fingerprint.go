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

// Hash returns the form in which a Fingerprint stores settings.
func Hash(settings ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q", settings)))
}

// Known reports whether this is a real fingerprint. An older release stored routes without one.
func (f Fingerprint) Known() bool { return f.Sink != "" }

// SameDestination reports whether two routes send to the same place. Two lists of brokers that have one in common count as one cluster.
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

// shortestToken is the length below which a token may be a word that someone could guess.
const shortestToken = 16

// IsLongToken reports whether a token is long enough to be checked. A scheme such as "Bearer" does not count.
func IsLongToken(token string) bool {
	return len(token)-(strings.LastIndexByte(token, ' ')+1) >= shortestToken
}

// LoginCheck returns a checksum that tells two logins to one destination apart. The checksum has only 16 bits, so it cannot
// confirm a guess of a long token. A short token has few likely values, so the checksum leaves it out, as it does a password.
func LoginCheck(destination string, users, tokens []string) string {
	long := slices.DeleteFunc(slices.Clone(tokens), func(token string) bool { return !IsLongToken(token) })
	login := slices.Compact(slices.Sorted(slices.Values(slices.Concat(users, long))))
	if len(login) == 0 {
		return ""
	}
	return Hash(append(login, destination)...)[:4]
}
