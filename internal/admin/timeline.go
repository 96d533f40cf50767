// Package admin is a route's history as an operator handles it: saved
// checkpoints, replays, resets, and reading without sending.
//
// A saved checkpoint or a replay is stored like a route of its own, named
// "pipeline/sink@name", and a note on the real route lists it. The note is
// written first and removed last, so whatever a crash leaves behind expires.
package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/user"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// Timeline is one route's. It connects to its store for each use, and never through Config.Store.
type Timeline struct {
	route.Config
	Log *slog.Logger
	// Unmatched is the pipeline's. While it is set, every use of the store fails with it.
	Unmatched error
}

// Of returns the timeline of a route that keeps its state where a pipeline does.
func Of(pipeline config.Pipeline, settings route.Config, log *slog.Logger) Timeline {
	settings.Stores = pipeline.Source.Store
	return Timeline{Config: settings, Log: log, Unmatched: pipeline.Unmatched}
}

// All returns the timeline of each of a config's routes.
func All(configuration config.Config, log *slog.Logger) (all []Timeline) {
	for _, pipeline := range configuration.Pipelines {
		for _, settings := range pipeline.Routes {
			all = append(all, Of(pipeline, settings, log))
		}
	}
	return all
}

// Mistake is a request that cannot be right, as opposed to one that failed.
type Mistake struct{ error }

func mistakef(format string, arguments ...any) error {
	return Mistake{fmt.Errorf(format, arguments...)}
}

// ErrNoHistory is for a source that keeps nothing of what it has delivered.
var ErrNoHistory = errors.New("this source keeps no history that relay can read again; that takes `progress: cursor`, the WAL or DynamoDB")

func (t Timeline) archive() (relay.History, error) {
	if past := t.Source.Features().History; past != nil {
		return past, nil
	}
	return nil, ErrNoHistory
}

func (t Timeline) withStore(name string, work func(relay.Store) error) error {
	if t.Unmatched != nil {
		return t.Unmatched
	}
	return t.Stores.With(name, work)
}

func (t Timeline) load(ctx context.Context, name string) (record relay.RouteRecord, err error) {
	err = t.withStore(name, func(store relay.Store) error {
		record, err = store.Load(ctx)
		return err
	})
	return record, err
}

// View is what was stored for a route at one moment.
type View struct {
	Timeline
	Record relay.RouteRecord
	// Kept are the saved checkpoints and the unfinished replays, the oldest first.
	Kept []Kept

	// resetting is set while the events that a reset would send are counted.
	resetting bool
}

// View changes nothing.
func (t Timeline) View(ctx context.Context) (v View, err error) {
	v.Timeline = t
	if v.Record, err = t.load(ctx, t.Key); err != nil {
		return v, err
	}
	v.Kept = KeptIn(t.Key, v.Record.Notes)
	for i := range v.Kept {
		record, err := t.load(ctx, v.Kept[i].Holder)
		if err != nil {
			return v, err
		}
		v.Kept[i].Position, v.Kept[i].Runner, v.Kept[i].generation = record.Position, record.Holder, record.Generation
		v.Kept[i].Command = t.withName(v.Kept[i].Command)
	}
	return v, nil
}

// Point reads a POINT. The flag is for the error.
func (v View) Point(flag, text string) (relay.Bound, error) {
	if point, known := fixedPoint(text); known {
		return point, nil
	}
	if position, err := archive.ParseToken(text); err != nil {
		return relay.Bound{}, mistakef("%s: %w", flag, err)
	} else if position != "" {
		return relay.Bound{Position: position}, nil
	}
	if kept, found := v.find(text); found && !kept.IsReplay() {
		if kept.Position == "" {
			return relay.Bound{}, fmt.Errorf("the saving of %s did not finish; drop it with `relay checkpoint drop %s %[1]s`", text, v.Name)
		}
		return relay.Bound{Position: kept.Position}, nil
	}
	return relay.Bound{}, mistakef("%s: %s has no point %.100q; give earliest, latest, checkpoint, a time like 2026-03-01T10:00:00Z, "+
		"a duration ago like 2h, or a name or position from `relay checkpoint list`", flag, v.Name, text)
}

// fixedPoint reads the points that mean the same on every route.
func fixedPoint(text string) (relay.Bound, bool) {
	if named := relay.Point(text); named == relay.Earliest || named == relay.Latest || named == relay.AtCheckpoint {
		return relay.Bound{Named: named}, true
	}
	if written, err := time.Parse(time.RFC3339Nano, text); err == nil && written.Year() > 1 && written.UTC().Year() <= 9999 {
		return relay.Bound{Time: written.UTC()}, true
	}
	ago, err := config.ParseDuration(text)
	return relay.Bound{Time: time.Now().Add(-ago).UTC()}, err == nil
}

func (v View) request(from, to relay.Bound) relay.RangeRequest {
	request := relay.RangeRequest{Route: v.Key, Live: v.Record.Position, Start: v.Start, From: from, To: to, Reset: v.resetting}
	for _, kept := range v.Kept {
		if kept.Position != "" && !kept.IsReplay() {
			request.Pins = append(request.Pins, kept.pin())
		}
	}
	return request
}

// Plan finds the events between two points, or from one on if the second is zero.
func (v View) Plan(ctx context.Context, from, to relay.Bound) (excerpt relay.Range, err error) {
	past, err := v.archive()
	if err != nil {
		return excerpt, err
	}
	request := v.request(from, to)
	// On the WAL, asking for the first checkpoint would create a replication slot. Its Plan needs none.
	if request.Live == "" && !v.Source.Features().SlotPerRoute && (from.Named == relay.AtCheckpoint || to.Named == relay.AtCheckpoint) {
		if request.Live, err = route.FirstCheckpoint(ctx, v.Config, v.Record.Notes[state.Earliest]); err != nil {
			return excerpt, err
		}
	}
	excerpt, err = past.Plan(ctx, request)
	v.date(&excerpt, from)
	return excerpt, err
}

// date fills in what the start of an excerpt says of the events around it. Where their
// generation is not known it takes the first, so that none can pass for newer than it is.
func (v View) date(excerpt *relay.Range, from relay.Bound) {
	before := from.Time
	if excerpt.Generation = 1; from.Named == relay.AtCheckpoint || from.Named == relay.Latest {
		excerpt.Generation = max(1, v.Record.Generation)
	}
	if before.IsZero() && from.Named != relay.Earliest {
		before = time.Now()
	}
	for _, kept := range v.Kept {
		if from.Position != "" && kept.Position == from.Position {
			excerpt.Generation, before = max(1, kept.generation), kept.Created
		}
	}
	if before.After(excerpt.Before) {
		excerpt.Before = before
	}
}

// operator is as the system names them. Nothing proves it.
func operator() string {
	name := os.Getenv("SUDO_USER")
	if current, err := user.Current(); err == nil && name == "" {
		name = current.Username
	}
	host, _ := os.Hostname() // Half a name is better than none.
	return fmt.Sprintf("%.64s@%.64s", name, host)
}
