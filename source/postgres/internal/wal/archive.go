package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

var quiet = slog.New(slog.DiscardHandler)

// foothold is a position whose WAL a slot keeps: a pin's, or the route's own.
type foothold struct {
	position
	slot, name string
	confirmed  lsn
	// since is a time that no commit before the position is newer than.
	since time.Time
}

// planner works out one request.
type planner struct {
	*Source
	relay.RangeRequest
	db *pgdb.DB
	// footholds are in the WAL's order. The route's own is missing if its slot is.
	footholds []foothold
	own       *foothold
}

func (s *Source) newPlanner(ctx context.Context, db *pgdb.DB, request relay.RangeRequest) (*planner, error) {
	p := &planner{Source: s, RangeRequest: request, db: db}
	if request.Live == "" {
		// A route that has not run has had its slot since `init`.
		made, err := s.recordedBirth(ctx, p.db, request.Route)
		if err == nil && made.slot == "" {
			err = errors.New("the route has no slot yet; run `relay init`")
		}
		if err == nil {
			p.Live, err = s.Begin(ctx, request.Route, request.Start)
		}
		if err != nil {
			return p, err
		}
	}
	for _, pin := range append(slices.Clone(request.Pins), relay.Savepoint{Position: p.Live, Saved: time.Now()}) {
		at, unusable := parsePosition(pin.Position)
		held := foothold{position: at, slot: s.Name(pin.Holder), name: pin.Name, since: pin.Saved}
		if pin.Holder == "" {
			held.slot = at.Slot
		}
		state, err := s.readSlot(ctx, p.db, held.slot)
		if err != nil {
			return p, err
		}
		if held.confirmed = lsn(state.Confirmed); unusable == nil && slotGap(held.slot, state) == nil {
			if p.footholds = append(p.footholds, held); pin.Holder == "" {
				p.own = &held
			}
		}
	}
	slices.SortStableFunc(p.footholds, func(a, b foothold) int { return cmp.Compare(a.LSN, b.LSN) })
	return p, nil
}

// errNoFoothold means that no slot reaches back to a point.
var errNoFoothold = errors.New("no slot keeps the WAL from there")

// start returns the position of the request's first point, and the slot that keeps it.
func (p *planner) start(ctx context.Context) (foothold, error) {
	switch from := p.From; {
	case from.Named == relay.AtCheckpoint, from.Named == relay.Latest:
		if p.own == nil {
			at, err := parsePosition(p.Live)
			return foothold{}, cmp.Or(err, relay.Gapf("replication slot %s is gone or invalidated", at.Slot))
		}
		if held := *p.own; from.Named == relay.Latest {
			found, err := p.describeServer(ctx, p.db)
			held.progress, held.Timeline = progress{LSN: found.flushed}, found.timeline
			return held, err
		}
		return *p.own, nil
	case from.Position != "":
		at, err := parsePosition(from.Position)
		if err != nil {
			return foothold{}, err
		}
		// A pin is the safer choice, since it stays where it is.
		for _, own := range []bool{false, true} {
			for _, held := range slices.Backward(p.footholds) {
				if held.confirmed <= at.LSN && (held.name == "") == own {
					held.position = at
					return held, nil
				}
			}
		}
	case len(p.footholds) == 0:
	case from.Named == relay.Earliest:
		if p.footholds[0].name != "" {
			return p.footholds[0], nil
		}
	default:
		return p.startAt(ctx, from.Time)
	}
	return foothold{}, errNoFoothold
}

// startAt reads up to the first commit from a time on. Only a slot that has an older one is sure to have them all.
func (p *planner) startAt(ctx context.Context, t time.Time) (foothold, error) {
	held := p.footholds[0]
	for _, later := range p.footholds {
		if !later.since.After(t) {
			held = later
		}
	}
	end, err := mark(ctx, p.db, p.Timeout)
	if err != nil {
		return held, err
	}
	from, reaches := held.excerpt(), !held.since.After(t)
	from.Backfill, from.Stretch.End, from.Stretch.EndTime, from.Stretch.Loose = nil, end, t, held.name == ""
	r, err := p.walk(ctx, from, func(place) bool { reaches = true; return true })
	if err != nil || !reaches {
		return held, cmp.Or(err, errNoFoothold)
	}
	held.LSN, held.Skip, held.Backfill = r.at.LSN, r.at.Skip, nil
	return held, nil
}

// excerpt has no end yet. It leaves out an unfinished snapshot, whose rows are not in the WAL.
func (f foothold) excerpt() position {
	at := f.position
	at.Scan, at.Tables, at.Stretch = nil, slices.Clone(at.Tables), &stretch{Base: f.slot, First: at.LSN}
	for i := range at.Tables {
		at.Tables[i].Pending = false
	}
	return at
}

// Plan implements relay.History. It reads the WAL if a slot keeps it, and otherwise the outbox's rows.
func (s *Source) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	p, err := s.newPlanner(ctx, db, request)
	if err != nil {
		return relay.Range{}, err
	}
	if excerpt, planned, err := p.planRepeats(ctx); planned || err != nil {
		return excerpt, err
	}
	held, err := p.start(ctx)
	if (errors.Is(err, errNoFoothold) || request.From.Named == relay.Earliest) && !request.Endless() {
		if excerpt, rowsErr := p.planRows(ctx, held); !errors.Is(rowsErr, errNoRows) {
			return excerpt, rowsErr
		}
	}
	if err != nil {
		return relay.Range{}, p.explain(err)
	}
	at := held.excerpt()
	at.Stretch.Loose = request.From.Named == relay.AtCheckpoint || request.From.Named == relay.Latest
	err = p.end(ctx, &at)
	omitted := relay.Omissions{Partial: true}
	if request.From.Named == relay.Earliest {
		omitted.Before = held.since
	}
	if held.Scan != nil {
		omitted.Gone = time.Now() // A snapshot's events are woven in among the others.
	}
	return relay.Range{Position: at.encode(), Omissions: omitted}, err
}

func (p *planner) explain(err error) error {
	switch {
	case !errors.Is(err, errNoFoothold):
		return err
	case len(p.footholds) > 0 && p.footholds[0].name != "":
		return archive.Unreachable(err.Error(), fmt.Sprintf("the saved checkpoint `%s`, of %s", p.footholds[0].name, archive.Moment(p.footholds[0].since)))
	}
	return archive.Unreachable(err.Error(), "the route's own `checkpoint`; `relay checkpoint save` keeps a point for later")
}

func (p *planner) end(ctx context.Context, at *position) (err error) {
	s := at.Stretch
	switch given := p.Position(p.To); {
	case p.Endless():
	case p.To.Named == relay.Earliest:
		s.End, at.Backfill = at.LSN, nil
	case given == "":
		if s.End, err = mark(ctx, p.db, p.Timeout); !p.To.Time.IsZero() {
			s.EndTime = p.To.Time.Add(time.Microsecond)
		}
	default:
		end, err := parsePosition(given)
		if err == nil && end.Database != at.Database {
			err = errors.New("the last point belongs to another database than the first")
		}
		if s.End, s.EndSkip = end.LSN, end.Skip; at.Backfill != nil && end.Backfill != nil {
			if end.Backfill.Rows <= at.Backfill.Rows {
				at.Backfill = nil
			} else if end.Backfill.After != nil {
				at.Backfill.High = *end.Backfill.After
			}
		}
		return err
	}
	return err
}

// Read implements relay.History.
func (s *Source) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if _, ofRows := outbox.ExcerptProgress(options.From); ofRows && s.Capture == Outbox {
		return s.retention().ReadExcerpt(ctx, s.Limits, relay.PhaseBackfill, options)
	}
	if at, err := parsePosition(options.From); err == nil && options.Route != "" && at.Stretch != nil && at.Stretch.Loose {
		if err := s.pinReplay(ctx, options.Route, &at); err != nil {
			return nil, err
		}
		options.From = at.encode()
	}
	// Reload needs the plan for the events that a replay has parked.
	if at, err := parsePosition(options.From); err == nil && at.Stretch != nil && options.Route != "" {
		s.plans.LoadOrStore(at.Stretch.Base, at.forReload())
	}
	options.Start = relay.Latest
	return s.Open(ctx, options)
}

// pinReplay is for a replay that starts wherever the route is. A running route moves its slot
// at any time, even if only other tables are written, so the replay reads a copy that stays put.
func (s *Source) pinReplay(ctx context.Context, holder string, at *position) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	name := s.Name(holder)
	state, err := s.readSlot(ctx, db, name)
	if err == nil && !state.Exists {
		found, err := s.describeServer(ctx, db)
		// Reading the copy takes another slot. Without room for both, the replay reads the route's slot for as long as that stays.
		if err != nil || found.freeSlots < 2 || at.LSN != at.Stretch.First {
			return err
		}
		if err := s.Registry.Pin(ctx, at.Stretch.Base, holder); err != nil {
			return err
		}
		return s.pinReplay(ctx, holder, at)
	}
	if confirmed := lsn(state.Confirmed); confirmed > at.LSN {
		at.LSN, at.Skip = confirmed, 0
	}
	at.Stretch.Base, at.Stretch.Loose = name, false
	return err
}

// Progress implements relay.History.
func (*Source) Progress(position relay.Position) float64 {
	if at, err := parsePosition(position); err == nil && at.Stretch != nil {
		return archive.Fraction(at.LSN, at.Stretch.First, at.Stretch.End)
	}
	progress, _ := outbox.ExcerptProgress(position)
	return progress
}

// Pin implements relay.History. A checkpoint is stored before its slot is confirmed, so none is behind the copy.
func (s *Source) Pin(ctx context.Context, route, holder string) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	made, err := s.recordedBirth(ctx, db, route)
	if err != nil {
		return err
	}
	name := cmp.Or(made.slot, s.Name(route))
	state, err := s.readSlot(ctx, db, name)
	if err == nil {
		err = slotGap(name, state)
	}
	if err == nil {
		// The rows are needed for an unfinished backfill, and if the copy is lost.
		err = s.Hold(ctx, []string{holder})
	}
	if err != nil {
		return err
	}
	return s.Registry.Pin(ctx, name, holder)
}

// Cost implements relay.History.
func (s *Source) Cost(ctx context.Context, pin relay.Savepoint) (relay.SavepointCost, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	state, err := s.readSlot(ctx, db, s.Name(pin.Holder))
	if gap := slotGap(s.Name(pin.Holder), state); err == nil && gap != nil {
		return relay.SavepointCost{Lost: gap.Error()}, nil
	}
	return relay.SavepointCost{WALBytes: &state.Retained}, err
}

// Move implements relay.History. A slot cannot go back, so a copy of a pin takes its place.
func (s *Source) Move(ctx context.Context, request relay.RangeRequest, stop func() error) (relay.Position, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	p, err := s.newPlanner(ctx, db, request)
	if err != nil {
		return "", err
	}
	held, err := p.start(ctx)
	if errors.Is(err, errNoFoothold) {
		if position, rowsErr := p.moveByRows(ctx, stop); !errors.Is(rowsErr, errNoRows) {
			return position, rowsErr
		}
	}
	if err != nil {
		return "", p.explain(err)
	}
	if held.Slot != s.Name(request.Route) && (p.own == nil || held.Slot != p.own.Slot) {
		return "", errors.New("that position is another route's")
	}
	if request.From.Named == relay.AtCheckpoint && held.confirmed > held.LSN {
		// The leader got a little further before the unfinished reset stopped it.
		held.LSN, held.Skip = held.confirmed, 0
	}
	trial := held.excerpt()
	trial.Backfill, trial.Stretch.End = nil, trial.LSN
	found, err := s.checkAll(ctx, p.db)
	if err == nil {
		_, err = s.walk(ctx, trial, nil)
	}
	if err == nil {
		err = stop()
	}
	if err != nil {
		return "", err
	}
	return held.encode(), s.withRoute(ctx, p.db, request.Route, func(ctx context.Context, conn *pgx.Conn, _ birth) error {
		return s.rewindSlot(ctx, conn, held, found)
	})
}

func (s *Source) rewindSlot(ctx context.Context, conn *pgx.Conn, to foothold, found server) error {
	state, err := slot.AwaitFree(ctx, conn, to.Slot, s.Timeout)
	if err != nil {
		return err
	}
	if gone := checkSlot(to.Slot, state, to.LSN); gone != nil {
		if to.slot == to.Slot {
			return errors.New("the route has passed that point meanwhile")
		}
		if _, err = s.Drop(ctx, conn, to.Slot); err == nil {
			_, err = slot.Copy(ctx, conn.PgConn(), to.slot, to.Slot, false)
		}
	}
	if err == nil && s.Failover && found.version >= failoverVersion {
		err = s.FollowFailovers(ctx, to.Slot)
	}
	return err
}
