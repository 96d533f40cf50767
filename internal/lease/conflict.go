package lease

import (
	"context"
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
	// After an outage of the store, that instance may first have to finish its pause.
	comebackTimeAfterOutage = LongestRetryPause + 2*time.Second

	conflictFix = "if both configs are meant to run, give one of the sinks another name"
)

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

func (c *Candidate) conflictWith(notes relay.Notes, leader string) string {
	return ConflictWith(c.Key, c.Identity, notes, leader)
}

// rival is a leader whose config disagrees with this instance's.
type rival struct {
	held *relay.LeaseHeldError
	// waitUntil is when this instance may take the lease, if nobody holds it until then.
	waitUntil time.Time
	// outage is set from an error of the store until its next answer.
	outage bool
}

// waitForRival returns a *relay.LeaseHeldError until any rival has stopped, and has had the time to come back.
func (c *Candidate) waitForRival(ctx context.Context) error {
	if c.rival == nil {
		return nil
	}
	record, err := c.Store.Load(ctx)
	if err != nil {
		c.rival.outage = true
		return err
	}
	if c.rival.outage {
		c.rival.outage = false
		c.rival.waitUntil = time.Now().Add(comebackTimeAfterOutage)
	}
	switch {
	case record.Holder != "" && c.conflictWith(record.Notes, record.Holder) == "":
		return nil
	case record.Holder != "":
		return &relay.LeaseHeldError{Holder: record.Holder, Notes: record.Notes}
	case time.Now().Before(c.rival.waitUntil):
		return c.rival.held
	}
	return nil
}

// CheckLeader takes the error of Acquire, and compares the leader's config with this instance's.
// If they are in conflict, it leaves a note for the leader and returns a description.
func (c *Candidate) CheckLeader(ctx context.Context, held *relay.LeaseHeldError) (conflict string) {
	conflict = c.conflictWith(held.Notes, held.Holder)
	if conflict == "" {
		c.endRivalry(ctx)
		return ""
	}
	// While the lease is free, waitForRival returns the same error again. That must not prolong the wait.
	if c.rival == nil || held != c.rival.held {
		c.rival = &rival{held: held, waitUntil: time.Now().Add(comebackTime)}
	}
	if time.Since(c.conflictNotedAt) >= conflictNoteEvery {
		c.conflictNotedAt = time.Now()
		difference := c.Identity.Difference(identity.In(c.Key, held.Notes).Fingerprint)
		note, _ := json.Marshal(conflictNote{c.Holder, difference, time.Now().UTC()}) // It has no type that can fail.
		_ = c.Store.Note(ctx, state.Conflict, string(note))                           // It is written again in a moment.
	}
	return conflict
}

// endRivalry withdraws this instance's Conflict note. If that fails, the note expires.
func (c *Candidate) endRivalry(ctx context.Context) {
	if c.rival != nil {
		c.rival = nil
		_ = c.Store.Note(ctx, state.Conflict, "")
	}
}
