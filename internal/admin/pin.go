package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

const (
	// pinNotePrefix begins the key of a pin's note, and replayPrefix the name of a replay's pin.
	pinNotePrefix = "kept:"
	replayPrefix  = "replay-"
	// maxPins bounds a route's notes, which come back with every renewal of its lease.
	maxPins = 32
)

// Pin is the stored form of a savepoint or an unfinished replay. Both make the source keep events.
//
// A pin has a record of its own, like a route, under the key "ROUTE@NAME". A note on the real route has the pin's JSON.
// The note is written first and removed last, so whatever a crash leaves behind expires.
type Pin struct {
	Name    string    `json:"-"`
	Created time.Time `json:"created"`
	By      string    `json:"by"`
	Expires time.Time `json:"expires"`
	// These are set only for a replay. Command is how it was asked for.
	Command     string        `json:"command,omitempty"`
	Approximate bool          `json:"approximate,omitempty"`
	Pause       RequiredPause `json:"pause,omitzero"`

	// key is the name under which the store and the source know the pin.
	key string
	// These come from the pin's own record. runner is the process that is running a replay.
	position   relay.Position
	generation uint32
	runner     string
}

func (p Pin) isReplay() bool { return strings.HasPrefix(p.Name, replayPrefix) }

func (p Pin) savepoint() relay.Savepoint {
	return relay.Savepoint{Name: p.Name, Holder: p.key, Position: p.position, Saved: p.Created}
}

// PinsIn returns the pins that a route's notes list, the oldest first.
func PinsIn(routeKey string, notes relay.Notes) []Pin {
	var pins []Pin
	for key, note := range notes {
		name, isPin := strings.CutPrefix(string(key), pinNotePrefix)
		pin := Pin{Name: name, key: routeKey + "@" + name}
		if isPin && json.Unmarshal([]byte(note), &pin) == nil {
			pins = append(pins, pin)
		}
	}
	slices.SortFunc(pins, func(a, b Pin) int { return cmp.Or(a.Created.Compare(b.Created), strings.Compare(a.Name, b.Name)) })
	return pins
}

func (r *storedRoute) findPin(name string) (Pin, bool) {
	if at := slices.IndexFunc(r.pins, func(pin Pin) bool { return pin.Name == name }); at >= 0 {
		return r.pins[at], true
	}
	return Pin{}, false
}

func (r *storedRoute) newPin(name string, lifetime time.Duration) (Pin, error) {
	if len(r.pins) >= maxPins {
		return Pin{}, fmt.Errorf("%s already has %d saved checkpoints and unfinished replays; see `relay checkpoint list`, and drop one",
			r.config.Name, maxPins)
	}
	now := time.Now().UTC()
	return Pin{Name: name, key: r.config.Key + "@" + name, Created: now, By: operator(), Expires: now.Add(lifetime)}, nil
}

func (r *storedRoute) notePin(ctx context.Context, pin Pin) error {
	note, _ := json.Marshal(pin) // Only a time past the year 9999 could fail.
	return r.setNote(ctx, relay.NoteKey(pinNotePrefix+pin.Name), string(note))
}

// pinCost says what the source keeps for a savepoint. It is zero for a replay.
func (r *storedRoute) pinCost(ctx context.Context, pin Pin) (relay.SavepointCost, error) {
	history := r.config.Source.Features().History
	switch {
	case pin.isReplay():
		return relay.SavepointCost{}, nil
	case pin.position == "":
		return relay.SavepointCost{Lost: "its saving did not finish"}, nil
	case history == nil:
		return relay.SavepointCost{Lost: ErrNoHistory.Error()}, nil
	}
	return history.Cost(ctx, pin.savepoint())
}

// removePin changes nothing if a replay is running, or if this user may not drop all that is kept for the pin.
// It drops the record after the source's objects, so that a failure leaves a replay's parked events.
func (r *storedRoute) removePin(ctx context.Context, pin Pin) error {
	record, err := r.awaitFreeLease(ctx, pin.key)
	if err != nil {
		return err
	}
	if record.Holder != "" {
		return replayIsRunning(pin, &relay.LeaseHeldError{Holder: record.Holder})
	}
	plan, err := r.planSourceTeardown(ctx, []string{pin.key}, readerExitTime)
	if err := cmp.Or(err, plan.Refusal); err != nil {
		return err
	}
	if provisioner := r.config.Source.Features().Provisioner; provisioner != nil {
		if _, err := provisioner.Teardown(ctx, pin.key); err != nil {
			return err
		}
	}
	_, err = r.dropRecord(ctx, pin.key)
	if isLeaseHeld(err) {
		return replayIsRunning(pin, err)
	}
	if err != nil {
		return err
	}
	if pin.isReplay() {
		if err := r.dropLogs(ctx, pin.key); err != nil {
			return err
		}
	}
	return r.setNote(ctx, relay.NoteKey(pinNotePrefix+pin.Name), "")
}

// PinCost is a pin and what the source keeps for it.
type PinCost struct {
	Pin  Pin
	Cost relay.SavepointCost
}

// ExpirePins drops a route's pins that are past their time, and returns the others. The config must have the route's key.
func ExpirePins(ctx context.Context, settings route.Config, log *slog.Logger) ([]PinCost, error) {
	r := &storedRoute{config: settings, log: log}
	if err := r.load(ctx); err != nil {
		return nil, err
	}
	var remaining []PinCost
	for _, pin := range r.pins {
		if !r.dropIfExpired(ctx, pin) {
			remaining = append(remaining, PinCost{Pin: pin})
		}
	}
	for i := range remaining {
		cost, err := r.pinCost(ctx, remaining[i].Pin)
		if err != nil {
			return nil, err
		}
		remaining[i].Cost = cost
	}
	return remaining, nil
}

// dropIfExpired reports whether it has dropped the pin. It logs a failure, which must not keep other pins from expiring.
func (r *storedRoute) dropIfExpired(ctx context.Context, pin Pin) bool {
	if time.Now().Before(pin.Expires) || pin.runner != "" {
		return false
	}
	err := r.removePin(ctx, pin)
	if err == nil {
		r.log.Warn("a saved checkpoint or an unfinished replay has expired, and nothing is kept for it any longer",
			"route", r.config.Name, "name", pin.Name)
	} else if ctx.Err() == nil {
		r.log.Warn("cannot tend the saved checkpoints", "route", r.config.Name, "reason", err)
	}
	return err == nil
}
