package lease

import (
	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// Control has the notes in which an operator or a standby asks something of the leader.
// A request is a change of a field's value, so the leader compares a Control with the last that it applied.
type Control struct {
	// Breaker changes with each pause and each resume.
	Breaker string
	// Retry changes with each request to retry the parked events, which also follows each skip.
	Retry string
	// Bid changes with each offer of a standby to take the route; see Candidate.AcceptsBid.
	Bid string
}

// ControlIn reads a route's notes.
func ControlIn(notes relay.Notes) Control {
	return Control{Breaker: notes[state.Breaker], Retry: notes[state.Retry], Bid: notes[state.Bid]}
}

// Paused reports whether an operator has paused the route.
func (c Control) Paused() bool { return c.Breaker == state.Paused }
