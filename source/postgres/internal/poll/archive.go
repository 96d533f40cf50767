package poll

import (
	"cmp"
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

func (c cursor) cut() outbox.Cut {
	return outbox.Cut{Old: c.Old, New: c.New, After: c.After, High: c.High, Origin: c.Origin, Floor: c.Floor}
}

// cutAt leaves the points that are not positions to find, which is a Past's Start or End.
func cutAt(ctx context.Context, request relay.RangeRequest, point relay.Bound, find func(context.Context, relay.Bound) (outbox.Cut, error)) (outbox.Cut, error) {
	if position := request.Position(point); position != "" {
		at, err := parseCursor(position)
		return at.cut(), err
	}
	return find(ctx, point)
}

// Plan implements relay.History. An excerpt with no end has an ordinary cursor.
func (s *Source) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	past, err := s.OpenPast(ctx, "")
	if err != nil {
		return relay.Range{}, err
	}
	defer past.Close()
	from, err := cutAt(ctx, request, request.From, past.Start)
	if err != nil {
		return relay.Range{}, err
	}
	if request.From.Named == relay.AtCheckpoint && from.Origin != "" && from.Origin != past.Table.Origin {
		return relay.Range{}, past.Table.OtherOrigin(from.Origin)
	}
	if position := request.From.Position; position != "" {
		if err := s.checkKept(ctx, past, position); err != nil {
			return relay.Range{}, err
		}
	}
	// Restored rows are told by their txids only until this cluster's own have caught up.
	if live, err := parseCursor(request.Live); err == nil && live.Origin == past.Table.Origin {
		from.Floor = cmp.Or(from.Floor, live.Floor)
	}
	if request.Endless() {
		if position := request.Position(request.From); position != "" {
			return relay.Range{Position: position}, past.Check(from)
		}
		at := cursor{Kind: cursorKind, Version: cursorVersion, Origin: past.Table.Origin, Old: from.Old, After: from.After, High: past.High, Floor: from.Floor}
		if past.Floor != nil && *past.Floor > seqOrNone(at.Floor) {
			at.Floor = past.Floor
		}
		if from.Old == "" {
			at.New = past.Snapshot
		}
		err := s.withChecker(ctx, past.Table, func(c checker) error { return c.begin(ctx, &at) })
		return relay.Range{Position: at.position()}, cmp.Or(past.Check(from), err)
	}
	to, err := cutAt(ctx, request, request.To, past.End)
	if err == nil {
		err = past.Check(outbox.Cut{Origin: to.Origin})
	}
	if err != nil {
		return relay.Range{}, err
	}
	return past.Plan(ctx, from, to)
}

// withChecker runs work on a connection that lasts no longer than the call.
func (s *Source) withChecker(ctx context.Context, table outbox.Table, work func(checker) error) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	c, err := newChecker(ctx, db, s.Limits.Timeout, table)
	if err != nil {
		return err
	}
	return work(c)
}

// checkKept makes sure that the table has all the rows that follow a saved position.
func (s *Source) checkKept(ctx context.Context, past *outbox.Past, position relay.Position) error {
	at, err := parseCursor(position)
	if err == nil {
		err = past.Check(at.cut())
	}
	if err != nil {
		return err
	}
	err = s.withChecker(ctx, past.Table, func(c checker) error { return c.check(ctx, &at, nil) })
	if errors.Is(err, relay.ErrGap) {
		return archive.Unreachable(relay.GapOf(err).Stored(), past.Earliest())
	}
	return err
}

// Read implements relay.History.
func (s *Source) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if _, hasEnd := outbox.ExcerptProgress(options.From); hasEnd {
		return s.ReadExcerpt(ctx, s.Limits, relay.PhaseStream, options)
	}
	return s.Open(ctx, options)
}

// Progress implements relay.History.
func (*Source) Progress(at relay.Position) float64 {
	progress, _ := outbox.ExcerptProgress(at)
	return progress
}

// Pin implements relay.History. Until the holder has a position, it holds every row.
func (s *Source) Pin(ctx context.Context, _, holder string) error {
	return s.Hold(ctx, []string{holder})
}

// Cost implements relay.History.
func (s *Source) Cost(ctx context.Context, pin relay.Savepoint) (cost relay.SavepointCost, err error) {
	at, err := parseCursor(pin.Position)
	if err != nil {
		return relay.SavepointCost{Lost: err.Error()}, nil
	}
	past, err := s.OpenPast(ctx, "")
	if err != nil {
		return cost, err
	}
	defer past.Close()
	switch err := s.checkKept(ctx, past, pin.Position); {
	case errors.Is(err, relay.ErrGap):
		return relay.SavepointCost{Lost: err.Error()}, nil
	case err != nil:
		return cost, err
	}
	if at.Old == "" {
		at.High = 0
	}
	return relay.SavepointCost{Rows: new(max(0, past.High-at.High))}, nil
}

// Move implements relay.History.
func (s *Source) Move(ctx context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	request.To = relay.Bound{}
	excerpt, err := s.Plan(ctx, request)
	return excerpt.Position, err
}
