package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
)

const (
	// resetLogSuffix follows a route's key in the key of the record whose notes are its resets. No savepoint's name begins with a dot.
	resetLogSuffix  = "@.resets"
	maxLoggedResets = 20
)

// Reset is an entry in a route's log of resets. It is stored as JSON.
type Reset struct {
	At time.Time `json:"at"`
	By string    `json:"by"`
	// To is the point as it was given, and From is a token for the position that was left.
	To   string `json:"to"`
	From string `json:"from,omitempty"`
	// Reached is a token for the position that a finished reset has stored.
	Reached string `json:"reached,omitempty"`
	// AcceptedGap is the text of the gap, if there was one.
	AcceptedGap string `json:"accepted_gap,omitempty"`
	// Finished is false if the reset failed or was cut short.
	Finished bool `json:"finished"`
}

// logReset adds an unfinished reset, for which the oldest entries make room, or marks that reset as finished.
func (r *storedRoute) logReset(ctx context.Context, reset Reset) error {
	return r.withStore(r.config.Key+resetLogSuffix, func(store relay.Store) error {
		log, err := store.Load(ctx)
		if err != nil {
			return err
		}
		keys := slices.Sorted(maps.Keys(log.Notes))
		for !reset.Finished && len(keys) >= maxLoggedResets {
			if err := store.Note(ctx, keys[0], ""); err != nil {
				return err
			}
			keys = keys[1:]
		}
		note, _ := json.Marshal(reset) // It has no type that can fail.
		return store.Note(ctx, relay.NoteKey(fmt.Sprintf("%020d", reset.At.UnixNano())), string(note))
	})
}

// listResets leaves out each entry's Reached, which only Explain needs.
func (r *storedRoute) listResets(ctx context.Context) ([]Reset, error) {
	resets, err := r.readResets(ctx)
	for i := range resets {
		resets[i].Reached = ""
	}
	return resets, err
}

func (r *storedRoute) readResets(ctx context.Context) ([]Reset, error) {
	log, err := r.loadRecord(ctx, r.config.Key+resetLogSuffix)
	resets := []Reset{}
	for _, key := range slices.Sorted(maps.Keys(log.Notes)) {
		var reset Reset
		if json.Unmarshal([]byte(log.Notes[key]), &reset) == nil {
			resets = append(resets, reset)
		}
	}
	return resets, err
}
