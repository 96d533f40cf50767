package admin

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/term"
)

// Savepoint is a named checkpoint. The source keeps the events that follow it, for a replay or a reset.
type Savepoint struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	By      string    `json:"by"`
	Expires time.Time `json:"expires"`
	// Position is a token that can be given as a point.
	Position string `json:"position"`
	// WALBytes and Rows are what the source keeps for the savepoint, where they apply.
	WALBytes *int64 `json:"wal_bytes,omitempty"`
	Rows     *int64 `json:"rows,omitempty"`
	// Lost says why the savepoint can no longer be used.
	Lost string `json:"lost,omitempty"`
}

// Holds says in words what the source keeps for the savepoint.
func (s Savepoint) Holds() string {
	switch {
	case s.WALBytes != nil:
		return term.Size(*s.WALBytes) + " of WAL"
	case s.Rows != nil:
		return fmt.Sprintf("about %d rows", *s.Rows)
	}
	return "nothing"
}

// ReplayJob is a replay that is running or was interrupted.
type ReplayJob struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	By      string    `json:"by"`
	Expires time.Time `json:"expires"`
	// Position is always empty, since a replay is no point.
	Position string `json:"position"`
	// Command resumes the replay.
	Command string `json:"command,omitempty"`
	// Runner is the process that is running the replay, if one is.
	Runner string `json:"runner,omitempty"`
}

// Checkpoints are one route's position, savepoints, unfinished replays and latest resets. Each list has the oldest first.
type Checkpoints struct {
	Route string `json:"route"`
	// Position is a token that can be given as a point. It is empty if the route has not run.
	Position string      `json:"position"`
	Saved    []Savepoint `json:"saved"`
	Replays  []ReplayJob `json:"replays"`
	Resets   []Reset     `json:"resets"`
}

// ListCheckpoints describes the named routes, or all routes if there are no names.
func (c *Client) ListCheckpoints(ctx context.Context, routeNames ...string) ([]Checkpoints, error) {
	ctx = access.AcceptReadOnly(ctx)
	routes, err := c.findRoutes(ctx, routeNames)
	if err != nil {
		return nil, err
	}
	all := make([]Checkpoints, len(routes))
	for i, r := range routes {
		if all[i], err = r.listCheckpoints(ctx); err != nil {
			return nil, fmt.Errorf("%s: %w", r.config.Name, err)
		}
	}
	return all, nil
}

func (r *storedRoute) listCheckpoints(ctx context.Context) (list Checkpoints, err error) {
	if err := r.load(ctx); err != nil {
		return list, err
	}
	list = Checkpoints{Route: r.config.Name, Position: archive.Token(r.record.Position), Saved: []Savepoint{}, Replays: []ReplayJob{}}
	for _, pin := range r.pins {
		if pin.isReplay() {
			job := ReplayJob{Name: pin.Name, Created: pin.Created, By: pin.By, Expires: pin.Expires, Command: pin.Command, Runner: pin.runner}
			list.Replays = append(list.Replays, job)
			continue
		}
		cost, err := r.pinCost(ctx, pin)
		if err != nil {
			return list, err
		}
		list.Saved = append(list.Saved, newSavepoint(pin, cost))
	}
	list.Resets, err = r.listResets(ctx)
	return list, err
}

func newSavepoint(pin Pin, cost relay.SavepointCost) Savepoint {
	savepoint := Savepoint{
		Name: pin.Name, Created: pin.Created, By: pin.By, Expires: pin.Expires, Position: archive.Token(pin.position),
		WALBytes: cost.WALBytes, Rows: cost.Rows, Lost: cost.Lost,
	}
	if !cost.Expires.IsZero() && cost.Expires.Before(pin.Expires) {
		savepoint.Expires = cost.Expires.UTC()
	}
	return savepoint
}

// SaveCheckpoint names a route's checkpoint. A running daemon drops the savepoint after its lifetime.
func (c *Client) SaveCheckpoint(ctx context.Context, routeName, name string, lifetime time.Duration) (Savepoint, error) {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.loadRoute(ctx, routeName)
	if err != nil {
		return Savepoint{}, err
	}
	history, err := r.history()
	if err != nil {
		return Savepoint{}, err
	}
	if err := r.checkSavepointName(name); err != nil {
		return Savepoint{}, err
	}
	pin, err := r.newPin(name, lifetime)
	if err != nil {
		return Savepoint{}, err
	}
	if err := r.notePin(ctx, pin); err != nil {
		return Savepoint{}, err
	}
	if err := r.pinCheckpoint(ctx, history, &pin); err != nil {
		_ = r.removePin(context.WithoutCancel(ctx), pin) // If this fails too, the pin expires.
		return Savepoint{}, err
	}
	cost, _ := r.pinCost(ctx, pin) // The checkpoint is saved, whether or not its cost is known.
	return newSavepoint(pin, cost), nil
}

var savepointName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$`)

func (r *storedRoute) checkSavepointName(name string) error {
	_, isPoint := fixedPoint(name)
	_, taken := r.findPin(name)
	switch {
	case !savepointName.MatchString(name):
		return Usagef("%.100q is not a usable name; use up to 64 of A-Z a-z 0-9 _ . -", name)
	case isPoint, strings.HasPrefix(name, replayPrefix):
		return Usagef("%q would be taken for another kind of point, or for a replay; choose another name", name)
	case taken:
		return fmt.Errorf("%s already has a checkpoint named %s; "+
			"choose another name, or give that one up for good with `relay checkpoint drop %[1]s %[2]s`", r.config.Name, name)
	}
	return nil
}

// pinCheckpoint makes the source keep events, and only then loads the checkpoint. What is kept therefore begins no later than it.
func (r *storedRoute) pinCheckpoint(ctx context.Context, history relay.History, pin *Pin) error {
	if err := history.Pin(ctx, r.config.Key, pin.key); err != nil {
		return err
	}
	record, err := r.loadRecord(ctx, r.config.Key)
	if err == nil && record.Position == "" {
		record.Position, err = route.FirstCheckpoint(ctx, r.config, record.Notes[state.Earliest])
	}
	if err != nil {
		return err
	}
	if record.Gap != "" {
		return relay.Gapf("%s; there is no history to keep until a reset has accepted that", record.Gap)
	}
	pin.position = record.Position
	pin.Created = time.Now().UTC()
	if err := r.setCheckpoint(ctx, pin.key, relay.Checkpoint{Position: record.Position, Generation: record.Generation}); err != nil {
		return err
	}
	return r.notePin(ctx, *pin)
}

// DropCheckpoint forgets a savepoint or an interrupted replay, and frees what the source keeps for it.
func (c *Client) DropCheckpoint(ctx context.Context, routeName, name string) error {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.loadRoute(ctx, routeName)
	if err != nil {
		return err
	}
	pin, found := r.findPin(name)
	if !found {
		return fmt.Errorf("%s has no checkpoint named %.100q; see `relay checkpoint list`", routeName, name)
	}
	return r.removePin(access.OverrideReadOnly(ctx), pin)
}
