package poll

import (
	"cmp"
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/tablehistory"
)

// boundaryAt returns the boundary of a point. find, which is a History's Start or End, handles the points that are not positions.
func boundaryAt(ctx context.Context, request relay.RangeRequest, point relay.Bound,
	find func(context.Context, relay.Bound) (rowset.Boundary, error),
) (rowset.Boundary, error) {
	if position := request.Position(point); position != "" {
		return BoundaryOf(position)
	}
	return find(ctx, point)
}

// Plan implements relay.History. A range with no end has an ordinary cursor.
func (s *Source) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	history, err := s.Outbox.OpenHistory(ctx, "")
	if err != nil {
		return relay.Range{}, err
	}
	defer history.Close()
	from, err := boundaryAt(ctx, request, request.From, history.Start)
	if err != nil {
		return relay.Range{}, err
	}
	if request.From.Named == relay.AtCheckpoint && from.Origin != "" && from.Origin != history.Table.Origin {
		return relay.Range{}, history.Table.OtherOrigin(from.Origin)
	}
	if position := request.From.Position; position != "" {
		if err := checkKept(ctx, history, position); err != nil {
			return relay.Range{}, err
		}
	}
	// Restored rows are told by their txids only until this cluster's own have caught up.
	if live, err := parseCursor(request.Live); err == nil && live.Origin == history.Table.Origin {
		from.Floor = cmp.Or(from.Floor, live.Floor)
	}
	if request.Endless() {
		if position := request.Position(request.From); position != "" {
			return relay.Range{Position: position}, history.Check(from)
		}
		at := cursor{
			Header: positions.New(Kind), Origin: history.Table.Origin,
			Old: from.Old, After: from.After, High: history.High, Floor: from.Floor,
		}
		if history.Floor != nil && *history.Floor > rowset.OrNoSeq(at.Floor) {
			at.Floor = history.Floor
		}
		if from.Old == "" {
			at.New = history.Snapshot
		}
		err := at.complete(ctx, history.Table)
		return relay.Range{Position: at.position()}, cmp.Or(history.Check(from), err)
	}
	to, err := boundaryAt(ctx, request, request.To, history.End)
	if err == nil {
		err = history.Check(rowset.Boundary{Origin: to.Origin})
	}
	if err != nil {
		return relay.Range{}, err
	}
	return history.Plan(ctx, from, to)
}

// checkKept makes sure that the table has all the rows that follow a saved position.
func checkKept(ctx context.Context, history *tablehistory.History, position relay.Position) error {
	at, err := parseCursor(position)
	if err != nil {
		return err
	}
	if err := history.Check(at.boundary()); err != nil {
		return err
	}
	c, err := newChecker(ctx, history.Table)
	if err != nil {
		return err
	}
	err = c.check(ctx, &at, nil)
	if errors.Is(err, relay.ErrGap) {
		return archive.Unreachable(relay.GapOf(err).Stored(), history.Earliest())
	}
	return err
}

// Read implements relay.History.
func (s *Source) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if _, hasEnd := tablehistory.Progress(options.From); hasEnd {
		return s.Outbox.ReadRange(ctx, relay.PhaseStream, options)
	}
	return s.Open(ctx, options)
}

// Progress implements relay.History.
func (*Source) Progress(at relay.Position) float64 {
	progress, _ := tablehistory.Progress(at)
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
	history, err := s.Outbox.OpenHistory(ctx, "")
	if err != nil {
		return cost, err
	}
	defer history.Close()
	switch err := checkKept(ctx, history, pin.Position); {
	case errors.Is(err, relay.ErrGap):
		return relay.SavepointCost{Lost: err.Error()}, nil
	case err != nil:
		return cost, err
	}
	if at.Old == "" {
		at.High = 0
	}
	return relay.SavepointCost{Rows: new(max(0, history.High-at.High))}, nil
}

// Move implements relay.History.
func (s *Source) Move(ctx context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	request.To = relay.Bound{}
	planned, err := s.Plan(ctx, request)
	return planned.Position, err
}
