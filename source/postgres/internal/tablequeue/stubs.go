package tablequeue

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// The row of a stub stays in the table while the stub is parked, and an UPDATE may repair it. So its xmin
// does not identify it, and relay has to tell a repaired row from another row that has taken its key.

// stubVersion is added to the xmin in the mark that says which version of a row is known to be a stub's.
const stubVersion = 1 << 32

func stubVersionMark(xmin uint32, number uint64) relay.Mark {
	return relay.Mark{Major: stubVersion | uint64(xmin), Minor: number}
}

// stubRow is what the ledger knows of a row that was read as a stub. Only a sweep changes it.
type stubRow struct {
	// xmin and identity are those of the last version that was found to be the stub's row.
	xmin     atomic.Uint32
	identity stubref.Identity
	// parked is the parked stub that refers to the row, or nil. The route gives a new pointer when a retry rewrites the stub.
	parked *relay.Event
}

func byRef(parked []relay.ParkedStub) map[string][]*relay.Event {
	stubs := make(map[string][]*relay.Event, len(parked))
	for _, stub := range parked {
		stubs[stub.Ref] = append(stubs[stub.Ref], stub.Event)
	}
	return stubs
}

// identityOf takes any row, whether or not it was read as a stub.
func (q *queue) identityOf(row fetched) stubref.Identity {
	identity := stubref.IdentityOf(row.event)
	if row.event.Fault == nil {
		identity.Key = row.key
		identity.Reference = stubref.ReferenceTo(q.table, q.key, stubref.Version{Xmin: row.xmin})
	}
	return identity
}

// markStubs gives a stub's mark to each row that was read as a stub, and to each that was settled as a stub and has been repaired since.
func (r *reader) markStubs(ctx context.Context, rows []fetched) error {
	for i := range rows {
		row := &rows[i]
		settled := r.options.Settled
		number := row.event.Mark.Minor
		usual := relay.Mark{Major: anyVersion, Minor: number}
		exact := stubVersionMark(row.xmin, number)
		_, used := r.stubKeys[number]
		wasStub := !used && contains(settled, usual)
		isStub := !used && contains(settled, exact)
		if wasStub && !isStub {
			var err error
			if isStub, err = r.isSettledStub(ctx, *row); err != nil {
				return err
			}
		}
		switch {
		case isStub && wasStub, !isStub && !wasStub && !used && row.event.Fault != nil:
			row.event.Mark = usual
		case isStub, row.event.Fault != nil:
			// The checkpoint may still have the usual mark, for an earlier row with this key.
			row.event.Mark = exact
		default:
			if wasStub {
				r.stubKeys[number] = struct{}{}
			}
			continue
		}
		r.stubKeys[number] = struct{}{}
		row.stub = &stubRow{identity: r.queue.identityOf(*row)}
		row.stub.xmin.Store(row.xmin)
	}
	return nil
}

// isSettledStub is for a row whose key the checkpoint has as a stub's, but not in this version.
func (r *reader) isSettledStub(ctx context.Context, row fetched) (bool, error) {
	parked, others, err := r.queue.findParked(ctx, r.queue.identityOf(row), r.parkedAtOpen[row.key])
	// A row that has changed since its stub was skipped is a new one. The first release stored no versions.
	changed := slices.ContainsFunc(r.options.Settled, func(mark relay.Mark) bool {
		return mark.Major >= stubVersion && mark.Minor == row.event.Mark.Minor
	})
	return parked != nil || !others && !changed, err
}

// findParked takes the parked stubs that have a row's key. It returns the one that refers
// to that row, or else nil and whether any refers to another row of this table.
func (q *queue) findParked(ctx context.Context, row stubref.Identity, stubs []*relay.Event) (parked *relay.Event, others bool, err error) {
	for _, stub := range stubs {
		identity := stubref.IdentityOf(stub)
		if same, err := q.isRowOf(ctx, identity, row); same || err != nil {
			return stub, false, err
		}
		others = others || !identity.Reference.OfAnotherTable(q.table)
	}
	return nil, others, nil
}

// isRowOf is also true for a row that has gone, since no other row has taken its key.
func (q *queue) isRowOf(ctx context.Context, stub, row stubref.Identity) (bool, error) {
	found, err := stubref.FindRows(ctx, q.table, q.key, []stubref.Identity{stub})
	if err != nil {
		return false, err
	}
	return !found[0].Found || stub.IsKeyedBy(q.table, q.key) && stubref.Difference(q.table, stub, row, found[0]) == "", nil
}

// reviewStubs takes the indexes of the settled entries, and returns those whose rows are to be removed. It leaves out
// the rows of parked stubs. It forgets a stub whose key another row has taken, so that the reader lists that row.
func (r *remover) reviewStubs(ctx context.Context, entries []entry, settled []int, parked map[string][]*relay.Event) (due []int, err error) {
	var indexes, replaced []int
	var stubs []stubref.Identity
	for _, at := range settled {
		if !entries[at].isStub() {
			due = append(due, at)
			continue
		}
		indexes = append(indexes, at)
		stubs = append(stubs, entries[at].stub.identity)
	}
	rows, err := stubref.FindRows(ctx, r.queue.table, r.queue.key, stubs)
	if err != nil {
		return nil, err
	}
	for i, at := range indexes {
		stub := entries[at].stub
		candidates := parked[entries[at].key]
		same := true
		switch {
		case rows[i].Found && rows[i].Xmin != stub.xmin.Load():
			same, err = r.queue.reviewChange(ctx, stub, candidates)
		case !slices.Contains(candidates, stub.parked):
			stub.parked, _, err = r.queue.findParked(ctx, stub.identity, candidates)
		}
		switch {
		case err != nil:
			return nil, err
		case !same:
			replaced = append(replaced, at)
		case stub.parked == nil:
			due = append(due, at)
		}
	}
	if len(replaced) > 0 {
		r.reader.rewritten.Store(true)
	}
	r.reader.ledger.forget(replaced)
	return due, nil
}

// reviewChange reads a row that has been written since it was last read, and reports whether it is still the stub's.
func (q *queue) reviewChange(ctx context.Context, stub *stubRow, candidates []*relay.Event) (same bool, err error) {
	row, err := q.readOne(ctx, stub.identity.Key)
	if err != nil {
		return false, err
	}
	if row.event == nil {
		// The row is not pending now. The entry stays while a stub has its key, in case it becomes pending again.
		stub.parked = nil
		if len(candidates) > 0 {
			stub.parked = candidates[0]
		}
		return true, nil
	}
	now := q.identityOf(row)
	parked, others, err := q.findParked(ctx, now, candidates)
	same = parked != nil
	if err == nil && !same && !others {
		same, err = q.isRowOf(ctx, stub.identity, now)
	}
	if same && err == nil {
		stub.identity = now
		stub.parked = parked
		stub.xmin.Store(row.xmin)
	}
	return same, err
}
