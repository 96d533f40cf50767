// Package history implements relay.History for the WAL.
//
// A slot cannot go back, so past WAL is kept by pins: lasting copies of a route's slot, one for each saved checkpoint or replay.
// Where no slot keeps the WAL, an outbox's rows stand in for it.
package history

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/tablehistory"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/reader"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// History is that of one source.
type History struct {
	Config  *config.Config
	Readers *reader.Opener
}

var _ relay.History = History{}

// Plan implements relay.History.
func (h History) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	conn := server.New(h.Config)
	defer conn.Close()
	p, err := h.newPlanner(ctx, conn, request)
	if err != nil {
		return relay.Range{}, err
	}
	if repeats, err := p.planRepeats(ctx); repeats.Position != "" || err != nil {
		return repeats, err
	}
	from := request.From
	start, err := p.find(ctx, from)
	if (errors.Is(err, errNotRetained) || from.Named == relay.Earliest) && !request.Endless() {
		if rows, rowsErr := p.planRows(ctx, start); !errors.Is(rowsErr, errNoRows) {
			return rows, rowsErr
		}
	}
	if err != nil {
		return relay.Range{}, p.explain(err)
	}
	at := start.toRange()
	at.Range.Loose = from.Named == relay.AtCheckpoint || from.Named == relay.Latest
	if err := p.setEnd(ctx, &at); err != nil {
		return relay.Range{}, err
	}
	omitted := relay.Omissions{Partial: true}
	if from.Named == relay.Earliest {
		omitted.Before = start.since
	}
	if start.at.Scan != nil {
		omitted.Gone = time.Now() // A snapshot's events lie among the others.
	}
	return relay.Range{Position: at.Encode(), Omissions: omitted}, nil
}

// Read implements relay.History.
func (h History) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if _, ofRows := tablehistory.Progress(options.From); ofRows && h.Config.Capture == config.Outbox {
		return h.Config.OutboxTable().ReadRange(ctx, relay.PhaseBackfill, options)
	}
	if at, err := position.Parse(options.From); err == nil && options.Route != "" && at.Range != nil && at.Range.Loose {
		if err := h.pinReplay(ctx, options.Route, &at); err != nil {
			return nil, err
		}
		options.From = at.Encode()
	}
	options.Start = relay.Latest
	return h.Readers.Open(ctx, options)
}

// pinReplay is for a replay that starts wherever the route is. A running route moves its slot
// at any time, even if only other tables are written, so the replay reads a copy that stays put.
func (h History) pinReplay(ctx context.Context, holder string, at *position.Position) error {
	conn := server.New(h.Config)
	defer conn.Close()
	pin, err := conn.Slot(ctx, conn.Slots.Name(holder))
	if err != nil {
		return err
	}
	if !pin.Exists {
		info, err := conn.Info(ctx)
		// Reading the copy takes another slot. Without room for both, the replay reads the route's slot for as long as that stays.
		if err != nil || info.FreeSlots < 2 || at.LSN != at.Range.First {
			return err
		}
		if err := conn.Slots.Pin(ctx, at.Range.Base, holder); err != nil {
			return err
		}
		if pin, err = conn.Slot(ctx, pin.Name); err != nil {
			return err
		}
	}
	at.Advance(pin.Confirmed)
	at.Range.Base = pin.Name
	at.Range.Loose = false
	return nil
}

// Progress implements relay.History.
func (History) Progress(stored relay.Position) float64 {
	if at, err := position.Parse(stored); err == nil && at.Range != nil {
		return archive.Fraction(at.LSN, at.Range.First, at.Range.End)
	}
	progress, _ := tablehistory.Progress(stored)
	return progress
}

// Pin implements relay.History. A checkpoint is stored before its slot is confirmed, so no checkpoint is behind the copy.
func (h History) Pin(ctx context.Context, route, holder string) error {
	conn := server.New(h.Config)
	defer conn.Close()
	record, err := conn.Record(ctx, route)
	if err != nil {
		return err
	}
	original, err := conn.ReadableSlot(ctx, cmp.Or(record.Slot, conn.Slots.Name(route)))
	if err != nil {
		return err
	}
	// The rows are needed for an unfinished backfill, and if the copy is lost.
	if err := h.Config.HoldRows(ctx, holder); err != nil {
		return err
	}
	return conn.Slots.Pin(ctx, original.Name, holder)
}

// Cost implements relay.History.
func (h History) Cost(ctx context.Context, savepoint relay.Savepoint) (relay.SavepointCost, error) {
	conn := server.New(h.Config)
	defer conn.Close()
	pin, err := conn.ReadableSlot(ctx, conn.Slots.Name(savepoint.Holder))
	if errors.Is(err, relay.ErrGap) {
		return relay.SavepointCost{Lost: err.Error()}, nil
	}
	return relay.SavepointCost{WALBytes: &pin.Retained}, err
}

// Move implements relay.History. If the route's slot has passed the point, a copy of a pin takes its place.
func (h History) Move(ctx context.Context, request relay.RangeRequest, stop func() error) (relay.Position, error) {
	conn := server.New(h.Config)
	defer conn.Close()
	p, err := h.newPlanner(ctx, conn, request)
	if err != nil {
		return "", err
	}
	to, err := p.find(ctx, request.From)
	if errors.Is(err, errNotRetained) {
		if moved, rowsErr := p.moveByRows(ctx, stop); !errors.Is(rowsErr, errNoRows) {
			return moved, rowsErr
		}
	}
	if err != nil {
		return "", p.explain(err)
	}
	if to.at.Slot != conn.Slots.Name(request.Route) && (p.own == nil || to.at.Slot != p.own.at.Slot) {
		return "", errors.New("that position is another route's")
	}
	if request.From.Named == relay.AtCheckpoint {
		to.at.Advance(to.confirmed) // The leader may have got a little further before an unfinished reset stopped it.
	}
	info, err := setup.CheckAll(ctx, conn)
	if err != nil {
		return "", err
	}
	// Opening an empty range finds a gap before the route is stopped.
	trial := to.toRange()
	trial.Backfill = nil
	trial.Range.End = trial.LSN
	if _, err := h.Readers.Walk(ctx, trial, nil); err != nil {
		return "", err
	}
	if err := stop(); err != nil {
		return "", err
	}
	err = conn.WithRouteLock(ctx, request.Route, func(ctx context.Context, locked *pgx.Conn, _ server.SlotRecord) error {
		if err := rewindSlot(ctx, conn.Slots, locked, to); err != nil || !h.Config.Failover || !info.HasFailoverSlots() {
			return err
		}
		return conn.Slots.FollowFailovers(ctx, to.at.Slot)
	})
	return to.at.Encode(), err
}

// rewindSlot replaces a route's slot with a copy of the one that retains a position, unless it has not passed that position.
func rewindSlot(ctx context.Context, slots slot.Registry, locked *pgx.Conn, to retainedPosition) error {
	own, err := slot.AwaitFree(ctx, locked, to.at.Slot, slots.Timeout)
	if usable := own.GapAt(to.at.LSN) == nil; err != nil || usable {
		return err
	}
	if to.slot == own.Name {
		return errors.New("the route has passed that point meanwhile")
	}
	if _, err := slots.Drop(ctx, locked, own.Name); err != nil {
		return err
	}
	_, err = slot.Copy(ctx, locked.PgConn(), to.slot, own.Name, false)
	return err
}
