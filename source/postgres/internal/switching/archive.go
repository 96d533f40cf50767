package switching

import (
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/postgres/internal/pending"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// history is what polling with a cursor and the WAL both offer.
type history interface {
	relay.Source
	archive.Archive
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
func (s shared) resolve(ctx context.Context, request archive.Request) (_ history, _ archive.Request, approximate bool, err error) {
	live := kindOf(request.Live)
	if live == pending.Kind {
		if request.From.Named == archive.Checkpoint || request.To.Named == archive.Checkpoint {
			return nil, request, false, errNotSwitched
		}
		live = poll.Kind
	}
	answers := s.typeOf(live)
	if kindOf(request.From.Position) == poll.Kind || kindOf(request.To.Position) == poll.Kind {
		answers = s.types.Poll
	}
	original := request
	original.Pins = slices.DeleteFunc(slices.Clone(request.Pins), func(pin archive.Pin) bool { return kindOf(pin.Position) == poll.Kind })
	if answers == history(s.types.WAL) {
		return answers, original, false, nil
	}
	for _, point := range []*archive.Point{&request.From, &request.To} {
		if given := original.Position(*point); kindOf(given) == wal.Kind {
			cut, exact, err := s.types.WAL.RowCut(ctx, original, given, point == &request.To)
			if err == nil {
				given, err = s.types.Poll.PositionAt(ctx, cut)
			}
			if err != nil {
				return nil, request, false, err
			}
			*point, approximate = archive.Point{Position: given}, approximate || !exact
		}
	}
	return answers, request, approximate, nil
}

// Plan implements archive.Archive.
func (s shared) Plan(ctx context.Context, request archive.Request) (archive.Excerpt, error) {
	// The status of a route asks for all that follows its checkpoint.
	if kindOf(request.Live) == pending.Kind && request.From.Named == archive.Checkpoint && request.Endless() {
		return archive.Excerpt{Position: request.Live}, nil
	}
	answers, request, approximate, err := s.resolve(ctx, request)
	if err != nil {
		return archive.Excerpt{}, err
	}
	excerpt, err := answers.Plan(ctx, request)
	excerpt.Approximate = excerpt.Approximate || approximate
	return excerpt, err
}

// Move implements archive.Archive. If the position is of the other type, the route switches again from there.
func (s shared) Move(ctx context.Context, request archive.Request, stop func() error) (relay.Position, error) {
	answers, request, _, err := s.resolve(ctx, request)
	if err != nil {
		return "", err
	}
	return answers.Move(ctx, request, stop)
}

// Read implements archive.Archive.
func (s shared) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	kind := kindOf(options.From)
	if kind != pending.Kind {
		return s.typeOf(kind).Read(ctx, options)
	}
	options.Route = "" // Only the route's own reader may remove rows.
	table, err := s.openTable(ctx, options)
	if err != nil {
		return nil, err
	}
	return table.Reader, nil
}

// Progress implements archive.Archive.
func (s shared) Progress(at relay.Position) float64 { return s.typeOf(kindOf(at)).Progress(at) }

// Pin implements archive.Archive.
func (s shared) Pin(ctx context.Context, route, holder string) error {
	kind, err := s.storedKind(ctx, route)
	if err != nil {
		return err
	}
	if kind == pending.Kind {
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

// Cost implements archive.Archive.
func (s shared) Cost(ctx context.Context, pin archive.Pin) (archive.Cost, error) {
	return s.typeOf(kindOf(pin.Position)).Cost(ctx, pin)
}
