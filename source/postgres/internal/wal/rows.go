package wal

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// errNoRows means that there is no table to stand in for the WAL.
var errNoRows = errors.New("the outbox keeps no rows")

func (p *planner) openRows(ctx context.Context) (*outbox.Past, error) {
	if p.Capture != Outbox {
		return nil, errNoRows
	}
	past, err := p.retention().OpenPast(ctx, "")
	if err == nil && past.Oldest.IsZero() && past.Gone.IsZero() {
		past.Close()
		return nil, errNoRows
	}
	if errors.Is(err, outbox.ErrUnpageable) {
		return nil, errNoRows
	}
	return past, err
}

// planRows is approximate: the rows may have been changed or deleted since they were inserted.
// It gives way to a pin, if there is one, that no row is older than.
func (p *planner) planRows(ctx context.Context, pin foothold) (excerpt relay.Range, err error) {
	past, err := p.openRows(ctx)
	if err != nil {
		return excerpt, err
	}
	defer past.Close()
	if p.From.Named == relay.Earliest && pin.name != "" && !past.Oldest.Before(pin.since) {
		return excerpt, errNoRows
	}
	var from, to outbox.Cut
	exact := true
	if p.From.Position != "" {
		at, _ := parsePosition(p.From.Position) // The search for a slot has checked it.
		from = at.cut(past)
	} else if from, err = past.Start(ctx, p.From); err != nil {
		return excerpt, err
	}
	if given := p.Position(p.To); given != "" {
		to, exact, err = p.cutAt(ctx, given, past)
	} else {
		to, err = past.End(ctx, p.To)
	}
	if err == nil {
		excerpt, err = past.Plan(ctx, from, to)
	}
	excerpt.Approximate, excerpt.Overlong = true, !exact
	return excerpt, err
}

// cut has only rows before it that are before the position, though perhaps not all of them.
func (p *position) cut(past *outbox.Past) outbox.Cut {
	cut := outbox.Cut{Old: p.Old, High: past.High, Origin: p.Origin, Floor: p.Floor}
	if p.Backfill != nil {
		cut.Old, cut.New, cut.After = "", p.Backfill.Snapshot, p.Backfill.After
	}
	if p.merging() != nil {
		cut.After = nil // The slot may still have events with a lower seq.
	}
	return cut
}

// cutAt has all the rows before it that are before the position. It has no others if
// the WAL can be asked which transactions follow, and there are not too many.
func (p *planner) cutAt(ctx context.Context, given relay.Position, past *outbox.Past) (cut outbox.Cut, exact bool, err error) {
	at, err := parsePosition(given)
	if cut = at.cut(past); err != nil || at.Backfill != nil && at.merging() == nil {
		return cut, true, err
	}
	var later []uint32
	var known bool
	if at.Backfill == nil {
		later, known = p.transactionsAfterEnd(ctx)
	}
	if !known {
		bound := relay.Bound{Named: relay.Latest}
		for _, pin := range p.Pins {
			if pin.Position == given && past.Table.Column(outbox.CreatedAt).TimeSQL() != "" {
				bound = relay.Bound{Time: pin.Saved}
			}
		}
		cut, err = past.End(ctx, bound)
		return cut, false, cmp.Or(err, ctx.Err())
	}
	now, err := outbox.ParseSnapshot(past.Snapshot)
	for _, low := range later {
		// The stream gives only the low half of a transaction's id.
		if xid := now.Xmax + uint64(int32(low-uint32(now.Xmax))); now.Sees(xid) {
			place, _ := slices.BinarySearch(now.Open, xid)
			now.Xmin, now.Open = min(now.Xmin, xid), slices.Insert(now.Open, place, xid)
		}
	}
	cut.Old = now.String()
	return cut, true, err
}

func (p *planner) transactionsAfterEnd(ctx context.Context) (xids []uint32, known bool) {
	const most = 10_000
	after := *p
	after.From, after.To = p.To, relay.Bound{Named: relay.Latest}
	held, err := after.start(ctx)
	if err != nil {
		return nil, false
	}
	rest := held.excerpt()
	rest.Stretch.Loose = held.name == ""
	if err = after.end(ctx, &rest); err == nil {
		_, err = p.walk(ctx, rest, func(begun place) bool {
			xids = append(xids, begun.xid)
			return len(xids) <= most
		})
	}
	return xids, err == nil && len(xids) <= most
}

// moveByRows is a reset to the earliest point that leaves out the rows before a time.
func (p *planner) moveByRows(ctx context.Context, stop func() error) (relay.Position, error) {
	if p.From.Time.IsZero() {
		return "", errNoRows
	}
	past, err := p.openRows(ctx)
	if err != nil {
		return "", err
	}
	defer past.Close()
	from, err := past.Start(ctx, p.From)
	if err != nil {
		return "", err
	}
	restarted, err := p.Restart(ctx, p.Route, relay.Earliest, stop)
	if err != nil {
		return "", err
	}
	at, err := parsePosition(restarted)
	if at.Backfill != nil {
		at.Backfill.After = from.After
	}
	return at.encode(), err
}
