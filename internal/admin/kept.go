package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

const (
	keptPrefix, replayPrefix = "kept:", "replay-"
	// mostKept bounds a route's notes, which come back with every renewal of its lease.
	mostKept = 32
)

// Kept is a saved checkpoint or an unfinished replay. Its JSON is its note.
type Kept struct {
	Created time.Time `json:"created"`
	By      string    `json:"by"`
	Expires time.Time `json:"expires"`
	// Command is how a replay was asked for.
	Command     string `json:"command,omitempty"`
	Approximate bool   `json:"approximate,omitempty"`
	Pause       Pause  `json:"pause,omitzero"`

	Name string `json:"-"`
	// Holder is the name under which the store and the source keep things for it.
	Holder string `json:"-"`
	// Only a View has Position, and Runner, the process that is running a replay.
	Position   relay.Position `json:"-"`
	Runner     string         `json:"-"`
	generation uint32
}

// IsReplay tells the two kinds apart.
func (k Kept) IsReplay() bool { return strings.HasPrefix(k.Name, replayPrefix) }

func (k Kept) pin() relay.Savepoint {
	return relay.Savepoint{Name: k.Name, Holder: k.Holder, Position: k.Position, Saved: k.Created}
}

// KeptIn reads a route's notes.
func KeptIn(route string, notes relay.Notes) (all []Kept) {
	for topic, note := range notes {
		name, isKept := strings.CutPrefix(string(topic), keptPrefix)
		if kept := (Kept{Name: name, Holder: route + "@" + name}); isKept && json.Unmarshal([]byte(note), &kept) == nil {
			all = append(all, kept)
		}
	}
	slices.SortFunc(all, func(a, b Kept) int { return cmp.Or(a.Created.Compare(b.Created), strings.Compare(a.Name, b.Name)) })
	return all
}

func (v View) find(name string) (Kept, bool) {
	if at := slices.IndexFunc(v.Kept, func(kept Kept) bool { return kept.Name == name }); at >= 0 {
		return v.Kept[at], true
	}
	return Kept{}, false
}

func (v View) newKept(name string, life time.Duration) (Kept, error) {
	if len(v.Kept) >= mostKept {
		return Kept{}, fmt.Errorf("%s already has %d saved checkpoints and unfinished replays; see `relay checkpoint list`, and drop one", v.Name, mostKept)
	}
	now := time.Now().UTC()
	return Kept{Name: name, Holder: v.Key + "@" + name, Created: now, By: operator(), Expires: now.Add(life)}, nil
}

func (t Timeline) note(ctx context.Context, kept Kept) error {
	note, _ := json.Marshal(kept) // Its times are within a century of now.
	return t.withStore(t.Key, func(store relay.Store) error {
		return store.Note(ctx, relay.NoteKey(keptPrefix+kept.Name), string(note))
	})
}

var savedName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$`)

// Save names the route's checkpoint, and has the source keep all that follows it.
func (v View) Save(ctx context.Context, name string, life time.Duration) (Kept, error) {
	past, err := v.archive()
	if err != nil {
		return Kept{}, err
	}
	_, isPoint := fixedPoint(name)
	switch _, taken := v.find(name); {
	case !savedName.MatchString(name):
		return Kept{}, mistakef("%.100q is not a usable name; use up to 64 of A-Z a-z 0-9 _ . -", name)
	case isPoint, strings.HasPrefix(name, replayPrefix):
		return Kept{}, mistakef("%q would be taken for another kind of point, or for a replay; choose another name", name)
	case taken:
		return Kept{}, fmt.Errorf("%s already has a checkpoint named %s; choose another name, or give that one up for good with `relay checkpoint drop %[1]s %[2]s`", v.Name, name)
	}
	kept, err := v.newKept(name, life)
	if err == nil {
		err = v.note(ctx, kept)
	}
	if err != nil {
		return kept, err
	}
	if err = past.Pin(ctx, v.Key, kept.Holder); err == nil {
		err = v.fill(ctx, &kept)
	}
	if err != nil {
		_ = v.remove(context.WithoutCancel(ctx), kept) // Failing that, it expires.
	}
	return kept, err
}

// fill takes the checkpoint after the pin, so that the pin is not ahead of it.
func (t Timeline) fill(ctx context.Context, kept *Kept) error {
	record, err := t.load(ctx, t.Key)
	if kept.Position = record.Position; err == nil && kept.Position == "" {
		kept.Position, err = route.FirstCheckpoint(ctx, t.Config, record.Notes[state.Earliest])
	}
	if err != nil {
		return err
	}
	if record.Gap != "" {
		return relay.Gapf("%s; there is no history to keep until a reset has accepted that", record.Gap)
	}
	checkpoint := relay.Checkpoint{Generation: record.Generation}
	checkpoint.Position, kept.Created = kept.Position, time.Now().UTC()
	if err := t.withStore(kept.Holder, func(store relay.Store) error { return store.Reset(ctx, checkpoint) }); err != nil {
		return err
	}
	return t.note(ctx, *kept)
}

// Cost says what a saved checkpoint keeps. A replay's is the zero Cost.
func (t Timeline) Cost(ctx context.Context, kept Kept) (relay.SavepointCost, error) {
	past, err := t.archive()
	switch {
	case kept.IsReplay():
		return relay.SavepointCost{}, nil
	case kept.Position == "":
		return relay.SavepointCost{Lost: "its saving did not finish"}, nil
	case err != nil:
		return relay.SavepointCost{Lost: err.Error()}, nil //nolint:nilerr // That is the answer.
	}
	return past.Cost(ctx, kept.pin())
}

// Drop forgets a saved checkpoint, or abandons a replay.
func (v View) Drop(ctx context.Context, name string) error {
	kept, found := v.find(name)
	if !found {
		return fmt.Errorf("%s has no checkpoint named %.100q; see `relay checkpoint list`", v.Name, name)
	}
	return v.remove(ctx, kept)
}

// remove changes nothing if a replay is running, or if this user may not drop all that is kept.
// The record goes after what the source keeps, so that a failure leaves a replay's parked events.
func (t Timeline) remove(ctx context.Context, kept Kept) error {
	record, err := t.awaitNoHolder(ctx, kept.Holder)
	if err != nil {
		return err
	}
	if record.Holder != "" {
		return replayIsRunning(kept, &relay.LeaseHeldError{Holder: record.Holder})
	}
	removal, err := t.planRemoval(ctx, []string{kept.Holder}, readerExitTime)
	if err := cmp.Or(err, removal.Refusal); err != nil {
		return err
	}
	if source := t.Source.Features().Provisioner; source != nil {
		if _, err := source.Teardown(ctx, kept.Holder); err != nil {
			return err
		}
	}
	_, err = t.dropRecord(ctx, kept.Holder)
	if _, running := errors.AsType[*relay.LeaseHeldError](err); running {
		return replayIsRunning(kept, err)
	}
	if err != nil {
		return err
	}
	return t.withStore(t.Key, func(store relay.Store) error { return store.Note(ctx, relay.NoteKey(keptPrefix+kept.Name), "") })
}

// Expire drops what is past its time, and returns the rest.
func (v View) Expire(ctx context.Context) (rest []Kept, err error) {
	for _, kept := range v.Kept {
		if time.Now().Before(kept.Expires) || kept.Runner != "" {
			rest = append(rest, kept)
		} else if failure := v.remove(ctx, kept); failure != nil {
			rest, err = append(rest, kept), errors.Join(err, failure)
		} else {
			v.Log.Warn("a saved checkpoint or an unfinished replay has expired, and nothing is kept for it any longer", "route", v.Name, "name", kept.Name)
		}
	}
	return rest, err
}
