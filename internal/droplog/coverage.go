package droplog

import (
	"context"
	"encoding/json"
	"time"

	"github.com/relay/relay"
)

// CoverageNote is the note of a route that has its Coverage. It is all of this package that a renewal of the lease returns.
const CoverageNote relay.NoteKey = "recording"

// longestPosition keeps the note small. Without a position, a reader goes by the time.
const longestPosition = 1000

// Coverage says from when on a route's leaders have written records. Each such leader notes its term,
// so an epoch that is not noted shows a leader of a release that writes none.
type Coverage struct {
	// Since is zero if the route has had no other leader. From is the route's position at that time, if it is short enough.
	Since time.Time      `json:"since,omitzero"`
	From  relay.Position `json:"from,omitempty"`
	// First is when the route made its first checkpoint. It is zero if a release without records made that.
	First time.Time `json:"first,omitzero"`
	// Start is the first position of a route that began at the latest point, if it is known and short enough.
	Start relay.Position `json:"start,omitempty"`
	// Epoch and Holder are those of the last term that was noted. Reporter is the instance whose report the route had then.
	Epoch    int64  `json:"epoch"`
	Holder   string `json:"holder"`
	Reporter string `json:"reporter,omitempty"`
	// Target is set if the route has ever had a dead-letter target.
	Target bool `json:"target,omitempty"`
}

// CoverageIn reports false for a route whose leaders have never written records.
func CoverageIn(notes relay.Notes) (coverage Coverage, found bool) {
	if json.Unmarshal([]byte(notes[CoverageNote]), &coverage) != nil {
		return Coverage{}, false
	}
	return coverage, true
}

// Encode returns the note.
func (c Coverage) Encode() string {
	note, _ := json.Marshal(c) // Only a time past the year 9999 could fail.
	return string(note)
}

// Term is a term that has just begun.
type Term struct {
	Lease relay.Lease
	Notes relay.Notes
	// Position is the stored checkpoint's, and Reporter the holder in the stored report.
	Position relay.Position
	Reporter string
	Target   bool
}

// Coverage returns what the term's leader must note before it sends anything.
func (t Term) Coverage(now time.Time) Coverage {
	c, found := CoverageIn(t.Notes)
	c.Target = c.Target || t.Target
	switch {
	case t.Position == "":
		c.Since, c.From, c.First = time.Time{}, "", now.UTC()
	// A leader with no target has nothing to record.
	case !found, c.Target && t.Lease.Epoch > c.Epoch+1:
		c.Since, c.From = now.UTC(), ShortPosition(t.Position)
	}
	c.Epoch, c.Holder, c.Reporter = t.Lease.Epoch, t.Lease.Holder, t.Reporter
	return c
}

// ShortPosition returns "" for a position that is too long for a Coverage.
func ShortPosition(position relay.Position) relay.Position {
	if len(position) > longestPosition {
		return ""
	}
	return position
}

// ExpectEpoch is for a command that raises the route's epoch, and sends nothing.
func ExpectEpoch(ctx context.Context, store relay.Store) error {
	record, _ := store.Load(ctx) // A damaged checkpoint leaves the notes readable, and any other error recurs in the command.
	coverage, found := CoverageIn(record.Notes)
	if !found {
		return nil
	}
	coverage.Epoch++
	return store.Note(ctx, CoverageNote, coverage.Encode())
}
