package switching

import (
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// bothHistories passes each request to the history of the cursor or to that of the WAL.
type bothHistories struct{ source *Source }

var _ relay.History = bothHistories{}

var errNotSwitched = errors.New("the route's checkpoint was made with `progress: delete` or `mark`, which keep no history; " +
	"try again once `relay run` has switched it")

func (h bothHistories) of(kind string) relay.History { return h.source.typeOf(kind).Features().History }

// resolve returns the history that can answer a request, and puts the request into that history's terms. It is the history
// of the route's checkpoint, unless polling made one of the points. The outbox's rows then answer, since both types have a place among them.
func (h bothHistories) resolve(ctx context.Context, request *relay.RangeRequest) (_ relay.History, approximate bool, _ error) {
	types := h.source.types
	kind := kindOf(request.Live)
	if kind == tablequeue.Kind && (request.From.Named == relay.AtCheckpoint || request.To.Named == relay.AtCheckpoint) {
		return nil, false, errNotSwitched
	}
	inWAL := *request
	inWAL.Pins = slices.DeleteFunc(slices.Clone(request.Pins), func(pin relay.Savepoint) bool { return kindOf(pin.Position) == poll.Kind })
	routeStreams := kind == position.Kind || !polls(kind) && h.source.kind == position.Kind
	if routeStreams && kindOf(request.From.Position) != poll.Kind && kindOf(request.To.Position) != poll.Kind {
		*request = inWAL
		return types.WAL.History, false, nil
	}
	for _, bound := range []*relay.Bound{&request.From, &request.To} {
		given := inWAL.Position(*bound)
		if kindOf(given) != position.Kind {
			continue
		}
		boundary, exact, err := types.WAL.History.RowBoundary(ctx, inWAL, given, bound == &request.To)
		if err != nil {
			return nil, false, err
		}
		converted, err := types.Poll.PositionAt(ctx, boundary)
		if err != nil {
			return nil, false, err
		}
		*bound = relay.Bound{Position: converted}
		approximate = approximate || !exact
	}
	return h.of(poll.Kind), approximate, nil
}

// Plan implements relay.History.
func (h bothHistories) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	// The status of a route asks for all that follows its checkpoint.
	if kindOf(request.Live) == tablequeue.Kind && request.From.Named == relay.AtCheckpoint && request.Endless() {
		return relay.Range{Position: request.Live}, nil
	}
	answers, approximate, err := h.resolve(ctx, &request)
	if err != nil {
		return relay.Range{}, err
	}
	planned, err := answers.Plan(ctx, request)
	planned.Approximate = planned.Approximate || approximate
	return planned, err
}

// Move implements relay.History. If the position is of the other type, the route switches again from there.
func (h bothHistories) Move(ctx context.Context, request relay.RangeRequest, stop func() error) (relay.Position, error) {
	answers, _, err := h.resolve(ctx, &request)
	if err != nil {
		return "", err
	}
	return answers.Move(ctx, request, stop)
}

// Read implements relay.History.
func (h bothHistories) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if kind := kindOf(options.From); kind != tablequeue.Kind {
		return h.of(kind).Read(ctx, options)
	}
	options.Route = "" // Only the route's own reader may remove rows.
	table, err := h.source.openTable(ctx, options)
	if err != nil {
		return nil, err
	}
	return table.Reader, nil
}

// Progress implements relay.History.
func (h bothHistories) Progress(at relay.Position) float64 { return h.of(kindOf(at)).Progress(at) }

// Pin implements relay.History.
func (h bothHistories) Pin(ctx context.Context, route, holder string) error {
	streaming := h.source.types.WAL
	checkpoint, err := server.Slots(streaming.Config).Checkpoint(ctx, route)
	if err != nil {
		return err
	}
	at := checkpoint.Position
	if kindOf(at) == tablequeue.Kind {
		return errNotSwitched
	}
	if at == "" && h.source.kind == poll.Kind {
		// The saved checkpoint will be the route's first position, which may be in a slot.
		if at, _, err = slotOrigin(ctx, streaming, route, relay.Latest); err != nil {
			return err
		}
	}
	return h.of(kindOf(at)).Pin(ctx, route, holder)
}

// Cost implements relay.History.
func (h bothHistories) Cost(ctx context.Context, savepoint relay.Savepoint) (relay.SavepointCost, error) {
	return h.of(kindOf(savepoint.Position)).Cost(ctx, savepoint)
}
