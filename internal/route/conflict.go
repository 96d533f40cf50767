package route

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

const (
	// A standby repeats its Conflict note, which counts for conflictLife.
	conflictEvery, conflictLife = 5 * time.Second, 20 * time.Second
	// A standby in conflict leaves a free lease alone for comebackTime, so that an instance with the leader's config gets it first.
	comebackTime = time.Second
	// After an outage of the store, that instance may first have to sit out its pause.
	comebackTimeAfterOutage = longestReconnectPause + 2*time.Second
)

const conflictFix = "if both configs are meant to run, give one of the sinks another name"

// conflictNote is the state.Conflict note.
type conflictNote struct {
	Holder     string    `json:"holder"`
	Difference string    `json:"difference"`
	At         time.Time `json:"at"`
}

// ConflictIn describes a standby whose config disagrees with the leader's, or is empty.
func ConflictIn(notes relay.Notes, leader string) string {
	var note conflictNote
	if text := notes[state.Conflict]; text == "" || json.Unmarshal([]byte(text), &note) != nil || note.Holder == leader || time.Since(note.At) > conflictLife {
		return ""
	}
	return fmt.Sprintf("conflict: %s has a route of this name with %s, and takes over if the leader stops; %s", note.Holder, note.Difference, conflictFix)
}

// ConflictWith describes a leader whose config disagrees with this one, or is empty.
func ConflictWith(config Config, notes relay.Notes, leader string) string {
	difference := config.Identity.Difference(identity.In(config.Key, notes).Fingerprint)
	if difference == "" || leader == "" {
		return ""
	}
	return fmt.Sprintf("conflict: %s leads a route of this name with %s, and this config applies only once it stops; %s", leader, difference, conflictFix)
}

// rival is a leader whose config disagrees with this instance's.
type rival struct {
	held *relay.LeaseHeldError
	// waitUntil is when this instance may take the lease, if nobody holds it until then.
	waitUntil time.Time
	// outage is set from an error of the store until its next answer.
	outage bool
}

// waitForRival returns a *relay.LeaseHeldError until the rival has stopped, and has had the time to come back.
func (r *Route) waitForRival(ctx context.Context) error {
	record, err := r.config.Store.Load(ctx)
	if err != nil {
		r.rival.outage = true
		return err
	}
	if r.rival.outage {
		r.rival.outage, r.rival.waitUntil = false, time.Now().Add(comebackTimeAfterOutage)
	}
	switch {
	case record.Holder != "" && ConflictWith(r.config, record.Notes, record.Holder) == "":
		return nil
	case record.Holder != "":
		return &relay.LeaseHeldError{Holder: record.Holder, Notes: record.Notes}
	case time.Now().Before(r.rival.waitUntil):
		return r.rival.held
	}
	return nil
}

// checkLeader compares the leader's config with this one, and reports any conflict to both instances.
func (r *Route) checkLeader(ctx context.Context, held *relay.LeaseHeldError) {
	conflict := ConflictWith(r.config, held.Notes, held.Holder)
	if conflict == "" {
		r.endRivalry(ctx)
	} else if r.rival == nil || held != r.rival.held {
		r.rival = &rival{held: held, waitUntil: time.Now().Add(comebackTime)}
	}
	if r.showConflict(conflict); conflict != "" && r.due("conflict note", conflictEvery) {
		difference := r.config.Identity.Difference(identity.In(r.config.Key, held.Notes).Fingerprint)
		note, _ := json.Marshal(conflictNote{r.host.Holder, difference, time.Now().UTC()}) // It has no type that can fail.
		_ = r.config.Store.Note(ctx, state.Conflict, string(note))                         // It is written again in a moment.
	}
}

// endRivalry withdraws this instance's Conflict note. If that fails, the note expires.
func (r *Route) endRivalry(ctx context.Context) {
	if r.rival != nil {
		r.rival = nil
		_ = r.config.Store.Note(ctx, state.Conflict, "")
	}
}

// showConflict takes the empty text for none. Any goroutine may call it.
func (r *Route) showConflict(conflict string) {
	r.mutex.Lock()
	changed := r.status.Conflict != conflict
	r.status.Conflict = conflict
	r.mutex.Unlock()
	if r.metrics.conflict.Set(gaugeOf(conflict != "")); conflict != "" && (r.due("conflict", time.Minute) || changed) {
		r.log.Warn(conflict)
	}
}
