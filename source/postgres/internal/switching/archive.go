package switching

import (
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// history is what polling with a cursor and the WAL both offer.
type history interface {
	Reached(at, end relay.Position) bool
	relay.History
}

// typeOf returns the type that makes a kind of position, or else the configured one.
func (s shared) typeOf(kind string) history {
	if kind == wal.Kind || kind != poll.Kind && s.configured == wal.Kind {
		return s.types.WAL
	}
	return s.types.Poll
}

var errNotSwitched = errors.New("the route's checkpoint was made with `progress: delete` or `mark`, which keep no history; try again once `relay run` has switched it")

// resolve returns the type that can answer a request, and the request in that type's terms. That is the type of the route's
// checkpoint, unless a point was made by the other one. Then the outbox's rows answer, since both types have a place among them.
func (s shared) resolve(ctx context.Context, request relay.RangeRequest) (_ history, _ relay.RangeRequest, approximate bool, err error) {
	live := kindOf(request.Live)
	if live == tablequeue.Kind {
		if request.From.Named == relay.AtCheckpoint || request.To.Named == relay.AtCheckpoint {
			return nil, request, false, errNotSwitched
		}
		live = poll.Kind
	}
	answers := s.typeOf(live)
	if kindOf(request.From.Position) == poll.Kind || kindOf(request.To.Position) == poll.Kind {
		answers = s.types.Poll
	}
	original := request
	original.Pins = slices.DeleteFunc(slices.Clone(request.Pins), func(pin relay.Savepoint) bool { return kindOf(pin.Position) == poll.Kind })
	if answers == history(s.types.WAL) {
		return answers, original, false, nil
	}
	for _, point := range []*relay.Bound{&request.From, &request.To} {
		if given := original.Position(*point); kindOf(given) == wal.Kind {
			cut, exact, err := s.types.WAL.RowCut(ctx, original, given, point == &request.To)
			if err == nil {
				given, err = s.types.Poll.PositionAt(ctx, cut)
			}
			if err != nil {
				return nil, request, false, err
			}
			*point, approximate = relay.Bound{Position: given}, approximate || !exact
		}
	}
	return answers, request, approximate, nil
}

// Plan implements relay.History.
func (s shared) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	// The status of a route asks for all that follows its checkpoint.
	if kindOf(request.Live) == tablequeue.Kind && request.From.Named == relay.AtCheckpoint && request.Endless() {
		return relay.Range{Position: request.Live}, nil
	}
	answers, request, approximate, err := s.resolve(ctx, request)
	if err != nil {
		return relay.Range{}, err
	}
	excerpt, err := answers.Plan(ctx, request)
	excerpt.Approximate = excerpt.Approximate || approximate
	return excerpt, err
}

// Move implements relay.History. If the position is of the other type, the route switches again from there.
func (s shared) Move(ctx context.Context, request relay.RangeRequest, stop func() error) (relay.Position, error) {
	answers, request, _, err := s.resolve(ctx, request)
	if err != nil {
		return "", err
	}
	return answers.Move(ctx, request, stop)
}

// Read implements relay.History.
func (s shared) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	kind := kindOf(options.From)
	if kind != tablequeue.Kind {
		return s.typeOf(kind).Read(ctx, options)
	}
	options.Route = "" // Only the route's own reader may remove rows.
	table, err := s.openTable(ctx, options)
	if err != nil {
		return nil, err
	}
	return table.Reader, nil
}

// Progress implements relay.History.
func (s shared) Progress(at relay.Position) float64 { return s.typeOf(kindOf(at)).Progress(at) }

// Pin implements relay.History.
func (s shared) Pin(ctx context.Context, route, holder string) error {
	kind, err := s.storedKind(ctx, route)
	if err != nil {
		return err
	}
	if kind == tablequeue.Kind {
		return errNotSwitched
	}
	if kind == "" && s.configured != wal.Kind {
		// The saved checkpoint will be the route's first position, which may be in a slot.
		first, _, err := s.types.WAL.SlotOrigin(ctx, route, relay.Latest)
		if err != nil {
			return err
		}
		kind = kindOf(first)
	}
	return s.typeOf(kind).Pin(ctx, route, holder)
}

// Cost implements relay.History.
func (s shared) Cost(ctx context.Context, pin relay.Savepoint) (relay.SavepointCost, error) {
	return s.typeOf(kindOf(pin.Position)).Cost(ctx, pin)
}
