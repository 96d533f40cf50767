package history

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/tablehistory"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// errNoRows means that there is no table to stand in for the WAL.
var errNoRows = errors.New("the outbox keeps no rows")

func (p *planner) openRows(ctx context.Context) (*tablehistory.History, error) {
	if p.conn.Config.Capture != config.Outbox {
		return nil, errNoRows
	}
	past, err := p.conn.Config.OutboxTable().OpenHistory(ctx, "")
	if errors.Is(err, tablehistory.ErrUnpageable) {
		return nil, errNoRows
	}
	if err == nil && past.Oldest.IsZero() && past.Gone.IsZero() {
		past.Close()
		return nil, errNoRows
	}
	return past, err
}

// planRows is approximate: the rows may have been changed or deleted since they were inserted.
// It returns errNoRows if the range starts at a pin that no row is older than.
func (p *planner) planRows(ctx context.Context, start retainedPosition) (planned relay.Range, err error) {
	past, err := p.openRows(ctx)
	if err != nil {
		return planned, err
	}
	defer past.Close()
	request := p.request
	if request.From.Named == relay.Earliest && start.savepoint != "" && !past.Oldest.Before(start.since) {
		return planned, errNoRows
	}
	var from, to rowset.Boundary
	if request.From.Position != "" {
		at, _ := position.Parse(request.From.Position) // The search for a slot has checked it.
		from = boundaryBefore(at, past)
	} else if from, err = past.Start(ctx, request.From); err != nil {
		return planned, err
	}
	exact := true
	if given := request.Position(request.To); given != "" {
		to, exact, err = p.boundaryAtEnd(ctx, given, past)
	} else {
		to, err = past.End(ctx, request.To)
	}
	if err != nil {
		return planned, err
	}
	planned, err = past.Plan(ctx, from, to)
	planned.Approximate = true
	planned.Overlong = !exact
	return planned, err
}

// boundaryBefore returns a boundary among the outbox's rows that lies at a position or earlier.
func boundaryBefore(at position.Position, past *tablehistory.History) rowset.Boundary {
	boundary := rowset.Boundary{High: past.High, Origin: at.Origin, Floor: at.Floor}
	if at.Backfill == nil {
		boundary.Old = at.Old
		return boundary
	}
	boundary.New = at.Backfill.Snapshot
	// During a merge the slot may still have events with a lower seq.
	if !at.Merging() {
		boundary.After = at.Backfill.After
	}
	return boundary
}

// boundaryAtEnd returns a boundary among the outbox's rows that lies at the request's last point, which is the given
// position, or later. It is exact if a slot can say which transactions follow that point, and there are not too many.
func (p *planner) boundaryAtEnd(
	ctx context.Context, given relay.Position, past *tablehistory.History,
) (_ rowset.Boundary, exact bool, _ error) {
	at, err := position.Parse(given)
	boundary := boundaryBefore(at, past)
	if err != nil || at.Backfill != nil && !at.Merging() {
		return boundary, true, err
	}
	var later []uint32
	if at.Backfill == nil {
		later, exact = p.transactionsAfter(ctx, p.request.To)
	}
	if !exact {
		bound := relay.Bound{Named: relay.Latest}
		for _, pin := range p.request.Pins {
			if pin.Position == given && past.Table.Column(outboxrow.CreatedAt).TimeSQL() != "" {
				bound = relay.Bound{Time: pin.Saved}
			}
		}
		boundary, err = past.End(ctx, bound)
		return boundary, false, cmp.Or(err, ctx.Err())
	}
	visible, err := mvcc.ParseSnapshot(past.Snapshot)
	for _, low := range later {
		if xid := visible.Widen(low); visible.Sees(xid) {
			i, _ := slices.BinarySearch(visible.Open, xid)
			visible.Open = slices.Insert(visible.Open, i, xid)
			visible.Xmin = min(visible.Xmin, xid)
		}
	}
	boundary.Old = visible.String()
	return boundary, true, err
}

// transactionsAfter lists the transactions that follow a point, and reports false if it cannot list them all.
func (p *planner) transactionsAfter(ctx context.Context, point relay.Bound) (xids []uint32, complete bool) {
	const limit = 10_000
	start, err := p.find(ctx, point)
	if err != nil {
		return nil, false
	}
	rest := start.toRange()
	rest.Range.Loose = start.savepoint == ""
	if rest.Range.End, err = p.conn.EmitWatermark(ctx); err != nil {
		return nil, false
	}
	_, err = p.readers.Walk(ctx, rest, func(at position.Place) bool {
		xids = append(xids, at.XID)
		return len(xids) <= limit
	})
	return xids, err == nil && len(xids) <= limit
}

// moveByRows is a reset to the earliest point that leaves out the rows before a time.
func (p *planner) moveByRows(ctx context.Context, stop func() error) (relay.Position, error) {
	if p.request.From.Time.IsZero() {
		return "", errNoRows
	}
	past, err := p.openRows(ctx)
	if err != nil {
		return "", err
	}
	defer past.Close()
	from, err := past.Start(ctx, p.request.From)
	if err != nil {
		return "", err
	}
	restarted, err := setup.Provisioner{Config: p.conn.Config}.Restart(ctx, p.request.Route, relay.Earliest, stop)
	if err != nil {
		return "", err
	}
	at, err := position.Parse(restarted)
	if at.Backfill != nil {
		at.Backfill.After = from.After
	}
	return at.Encode(), err
}

// RowBoundary finds a WAL position among the outbox's rows. If the WAL cannot say exactly where it is, the
// boundary errs towards more rows: it lies earlier for the start of a range, and later for its end.
func (h History) RowBoundary(
	ctx context.Context, request relay.RangeRequest, given relay.Position, isEnd bool,
) (boundary rowset.Boundary, exact bool, err error) {
	at, err := position.Parse(given)
	if err != nil {
		return boundary, false, err
	}
	conn := server.New(h.Config)
	defer conn.Close()
	request.Live = cmp.Or(request.Live, given) // With no Live, the planner would start the route.
	request.To = relay.Bound{Position: given}
	p, err := h.newPlanner(ctx, conn, request)
	if err != nil {
		return boundary, false, err
	}
	past, err := h.Config.OutboxTable().OpenHistory(ctx, "")
	if err != nil {
		return boundary, false, err
	}
	defer past.Close()
	boundary, exact, err = p.boundaryAtEnd(ctx, given, past)
	if !exact && !isEnd {
		boundary = boundaryBefore(at, past)
	}
	return boundary, exact, err
}
