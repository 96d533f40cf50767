package poll

import (
	"cmp"
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// Kind is the field "kind" of a polling position.
const Kind = cursorKind

// CutOf returns the rows that lie before a polling position.
func CutOf(position relay.Position) (outbox.Cut, error) {
	at, err := parseCursor(position)
	return at.cut(), err
}

// PositionAt returns the polling position at a cut that another source type has found in the same table.
func (s *Source) PositionAt(ctx context.Context, cut outbox.Cut) (relay.Position, error) {
	latest, err := s.Locate(ctx, relay.Latest)
	if err != nil {
		return "", err
	}
	at, err := parseCursor(latest)
	// These describe the table as of now, which is later than the cut. The reader works them out again.
	at.Numbers, at.Partitions = nil, nil
	if cut.Old == "" {
		at.New, at.After = cmp.Or(cut.New, at.Old), cut.After
	}
	at.Old, at.Origin, at.Floor = cut.Old, cmp.Or(cut.Origin, at.Origin), cmp.Or(cut.Floor, at.Floor)
	return at.position(), err
}
