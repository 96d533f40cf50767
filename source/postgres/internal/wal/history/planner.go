package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/postgres/internal/wal/backfill"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/reader"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// retainedPosition is a position whose later WAL a slot keeps: a saved checkpoint's pin, or the route's own slot.
type retainedPosition struct {
	at        position.Position
	slot      string
	confirmed position.LSN
	// savepoint is the saved checkpoint's name, or "" for the route's own slot.
	savepoint string
	// since is a time that no commit before the position is newer than.
	since time.Time
}

func (r retainedPosition) toRange() position.Position { return r.at.RangeFrom(r.slot) }

// errNotRetained means that no slot reaches back to a point.
var errNotRetained = errors.New("no slot keeps the WAL from there")

// planner answers one request.
type planner struct {
	conn    *server.Conn
	readers *reader.Opener
	request relay.RangeRequest
	// retained is in the order of the WAL. It includes own, which is nil if the route's slot cannot be read.
	retained []retainedPosition
	own      *retainedPosition
}

func (h History) newPlanner(ctx context.Context, conn *server.Conn, request relay.RangeRequest) (*planner, error) {
	if request.Live == "" {
		// A route that has not run has had its slot since `init`.
		record, err := conn.Record(ctx, request.Route)
		if err != nil {
			return nil, err
		}
		if record.Slot == "" {
			return nil, errors.New("the route has no slot yet; run `relay init`")
		}
		if request.Live, err = setup.Start(ctx, conn, request.Route, request.Start); err != nil {
			return nil, err
		}
	}
	p := &planner{conn: conn, readers: h.Readers, request: request}
	for _, pin := range append(slices.Clone(request.Pins), relay.Savepoint{Position: request.Live, Saved: time.Now()}) {
		at, err := position.Parse(pin.Position)
		if err != nil {
			continue // find returns the error if the request needs this position.
		}
		name := at.Slot
		if pin.Holder != "" {
			name = conn.Slots.Name(pin.Holder)
		}
		found, err := conn.ReadableSlot(ctx, name)
		if errors.Is(err, relay.ErrGap) {
			continue
		}
		if err != nil {
			return nil, err
		}
		retained := retainedPosition{at: at, slot: name, confirmed: found.Confirmed, savepoint: pin.Name, since: pin.Saved}
		p.retained = append(p.retained, retained)
		if pin.Holder == "" {
			p.own = &retained
		}
	}
	slices.SortStableFunc(p.retained, func(a, b retainedPosition) int { return cmp.Compare(a.at.LSN, b.at.LSN) })
	return p, nil
}

// find returns the position of a range's first point, and the slot that retains it.
func (p *planner) find(ctx context.Context, from relay.Bound) (retainedPosition, error) {
	switch {
	case from.Named == relay.AtCheckpoint || from.Named == relay.Latest:
		return p.findInOwnSlot(ctx, from.Named)
	case from.Position != "":
		return p.findPosition(from.Position)
	case len(p.retained) == 0:
	case from.Named != relay.Earliest:
		return p.findTime(ctx, from.Time)
	case p.retained[0].savepoint != "":
		return p.retained[0], nil
	}
	return retainedPosition{}, errNotRetained
}

func (p *planner) findInOwnSlot(ctx context.Context, point relay.Point) (retainedPosition, error) {
	if p.own == nil {
		at, err := position.Parse(p.request.Live)
		return retainedPosition{}, cmp.Or(err, relay.Gapf("replication slot %s is gone or invalidated", at.Slot))
	}
	found := *p.own
	if point != relay.Latest {
		return found, nil
	}
	info, err := p.conn.Info(ctx)
	found.at.Progress = position.Progress{LSN: info.Flushed}
	found.at.Timeline = info.Timeline
	return found, err
}

// findPosition prefers a pin to the route's own slot, since a pin stays where it is.
func (p *planner) findPosition(given relay.Position) (retainedPosition, error) {
	at, err := position.Parse(given)
	if err != nil {
		return retainedPosition{}, err
	}
	for _, wantPin := range []bool{true, false} {
		for _, found := range slices.Backward(p.retained) {
			if isPin := found.savepoint != ""; isPin == wantPin && found.confirmed <= at.LSN {
				found.at = at
				return found, nil
			}
		}
	}
	return retainedPosition{}, errNotRetained
}

// findTime reads up to the first commit from a time on. Only a slot that has an older commit is sure to have all the later ones.
func (p *planner) findTime(ctx context.Context, t time.Time) (retainedPosition, error) {
	found := p.retained[0]
	for _, later := range p.retained {
		if !later.since.After(t) {
			found = later
		}
	}
	end, err := p.conn.EmitWatermark(ctx)
	if err != nil {
		return found, err
	}
	older := found.toRange()
	older.Backfill = nil
	older.Range.End = end
	older.Range.EndTime = t
	older.Range.Loose = found.savepoint == ""
	reachesBack := !found.since.After(t)
	reached, err := p.readers.Walk(ctx, older, func(position.Place) bool {
		reachesBack = true
		return true
	})
	if err != nil || !reachesBack {
		return found, cmp.Or(err, errNotRetained)
	}
	found.at.LSN = reached.LSN
	found.at.Skip = reached.Skip
	found.at.Backfill = nil
	return found, nil
}

// explain adds to errNotRetained the earliest point that can be reached.
func (p *planner) explain(err error) error {
	if !errors.Is(err, errNotRetained) {
		return err
	}
	earliest := "the route's own `checkpoint`; `relay checkpoint save` keeps a point for later"
	if len(p.retained) > 0 && p.retained[0].savepoint != "" {
		earliest = fmt.Sprintf("the saved checkpoint `%s`, of %s", p.retained[0].savepoint, archive.Moment(p.retained[0].since))
	}
	return archive.Unreachable(err.Error(), earliest)
}

// setEnd ends a range at the request's last point.
func (p *planner) setEnd(ctx context.Context, at *position.Position) (err error) {
	to := p.request.To
	given := p.request.Position(to)
	switch {
	case p.request.Endless():
		return nil
	case to.Named == relay.Earliest:
		at.Range.End = at.LSN
		at.Backfill = nil
		return nil
	case given == "":
		if !to.Time.IsZero() {
			at.Range.EndTime = to.Time.Add(time.Microsecond)
		}
		at.Range.End, err = p.conn.EmitWatermark(ctx)
		return err
	}
	end, err := position.Parse(given)
	if err != nil {
		return err
	}
	if end.Database != at.Database {
		return errors.New("the last point belongs to another database than the first")
	}
	at.Range.End = end.LSN
	at.Range.EndSkip = end.Skip
	switch {
	case at.Backfill == nil || end.Backfill == nil:
	case end.Backfill.Rows <= at.Backfill.Rows:
		at.Backfill = nil
	case end.Backfill.After != nil:
		at.Backfill.High = *end.Backfill.After
	}
	return nil
}

// planRepeats returns what a reset to the earliest point would send again: the backfill that it would plan, and then the slot
// up to the checkpoint. It returns no position for another request, or if the reset would replace the slot or begin a snapshot.
func (p *planner) planRepeats(ctx context.Context) (relay.Range, error) {
	captured := p.conn.Config.Capture
	if !p.request.Reset || p.request.From.Named != relay.Earliest || captured == config.Changes ||
		p.own == nil || p.own.at.Backfill != nil || p.own.at.Capture != captured {
		return relay.Range{}, nil
	}
	at := p.own.toRange()
	if drift := publication.Sync(ctx, p.conn, &at); drift != nil {
		return relay.Range{}, nil //nolint:nilerr // After a gap, the rows are all that can be counted.
	}
	at.Range.Loose = true
	at.Range.End = at.LSN
	at.Range.EndSkip = at.Skip
	at.Progress = position.Progress{LSN: min(at.LSN, p.own.confirmed)}
	if captured == config.Outbox {
		now, err := p.conn.CurrentSnapshot(ctx)
		if err != nil {
			return relay.Range{}, err
		}
		if err := backfill.Plan(ctx, p.conn, &at, now.String(), relay.Earliest); err != nil {
			return relay.Range{}, err
		}
		if err := backfill.ExcludeSlot(ctx, p.conn, &at, true); err != nil {
			return relay.Range{}, err
		}
	}
	return relay.Range{Position: at.Encode()}, nil
}
