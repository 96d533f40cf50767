package lease

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

// Two instances are in conflict if their configs give one route name different meanings.
const (
	// A standby in conflict writes its Conflict note every conflictNoteEvery. A note counts for conflictNoteLife.
	conflictNoteEvery = 5 * time.Second
	conflictNoteLife  = 20 * time.Second
	// comebackTime is how long a standby in conflict leaves a free lease alone, so that an instance with the leader's config gets it first.
	comebackTime = time.Second

	conflictFix = "if both configs are meant to run, give one of the sinks another name"
)

// StandbyPause is the time between two attempts of a standby to take the lease.
const StandbyPause = 200 * time.Millisecond

// conflictNote is the state.Conflict note.
type conflictNote struct {
	Holder     string    `json:"holder"`
	Difference string    `json:"difference"`
	At         time.Time `json:"at"`
}

// ConflictIn describes a standby whose config disagrees with the leader's. It returns "" if there is none.
func ConflictIn(notes relay.Notes, leader string) string {
	var note conflictNote
	text := notes[state.Conflict]
	if text == "" || json.Unmarshal([]byte(text), &note) != nil {
		return ""
	}
	if note.Holder == leader || time.Since(note.At) > conflictNoteLife {
		return ""
	}
	return fmt.Sprintf("conflict: %s has a route of this name with %s, and takes over if the leader stops; %s",
		note.Holder, note.Difference, conflictFix)
}

// ConflictWith describes a leader whose config disagrees with the caller's. It returns "" if there is none.
func ConflictWith(key string, own identity.Fingerprint, notes relay.Notes, leader string) string {
	difference := own.Difference(identity.In(key, notes).Fingerprint)
	if difference == "" || leader == "" {
		return ""
	}
	return fmt.Sprintf("conflict: %s leads a route of this name with %s, and this config applies only once it stops; %s",
		leader, difference, conflictFix)
}

// TakeoverTime is how long a standby may need to take a lease that has become free, with room for a slow machine.
// A standby in conflict waits longer, and its note may be missing if the leader has only just gone.
func TakeoverTime(notes relay.Notes, leaderJustGone bool) time.Duration {
	const usual = 5 * StandbyPause
	if leaderJustGone || ConflictIn(notes, "") != "" {
		return 2*usual + comebackTime
	}
	return usual
}
