// Package state has the forms in which the engine stores notes, parked events and pending checkpoints in a relay.Store.
package state

import "github.com/relay/relay"

// A note's value is new each time that it is to be acted on.
const (
	// Breaker is Paused, or else the last resume.
	Breaker relay.NoteKey = "breaker"
	// Retry is the last request to retry the parked events.
	Retry relay.NoteKey = "retry"
	// Load is how many routes the leader's instance is running, and Bid a standby's offer to take this one.
	Load relay.NoteKey = "load"
	Bid  relay.NoteKey = "bid"
	// Report is the route's state, as its last leader saw it.
	Report relay.NoteKey = "report"
	// Began is when a route that left out all earlier events first ran.
	Began relay.NoteKey = "began"
	// Earliest is where a route that has not run yet would have begun when `relay init` first saw it.
	Earliest relay.NoteKey = "earliest"
	// Reserved says that the lease's holder is between two attempts, and who may take the lease from it.
	Reserved relay.NoteKey = "reserved"
	// Conflict is left by a standby whose config gives the route's name another meaning than the leader's.
	Conflict relay.NoteKey = "conflict"
)

// Paused is the Breaker note of a route that an operator has stopped.
const Paused = "paused"
