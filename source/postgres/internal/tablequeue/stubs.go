package tablequeue

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// The row of a stub stays in the table while the stub is parked, and an UPDATE may repair it. So its xmin
// does not identify it, and relay has to tell a repaired row from another row that has taken its key.

// stubVersion is added to the xmin in the mark that says which version of a row is known to be a stub's.
const stubVersion = 1 << 32

func stubVersionMark(xmin uint32, number uint64) relay.Mark {
	return relay.Mark{Major: stubVersion | uint64(xmin), Minor: number}
}

// stubRow is an entry's, if its row was read as a stub. Only a sweep changes it.
type stubRow struct {
	// xmin is that of the last version that was found to be the stub's row, and event is that version as a stub.
	xmin  atomic.Uint32
	event *relay.Event
	// keptBy is the version of the parked stub that refers to it, if one was found.
	keptBy string
}

// stubOf returns a row as a stub with its Ref, whether or not it has a defect.
func (t *shape) stubOf(row fetched) *relay.Event {
	stub := outbox.Stub(row.event, nil)
	stub.Fault.Ref = row.key
	if row.event.Fault != nil {
		stub.Fault.RefOrigin = row.event.Fault.RefOrigin
	}
	if stub.Fault.RefOrigin == "" {
		stub.Fault.RefOrigin = t.ReferenceTo(t.key, outbox.Version{Xmin: row.xmin}).String()
	}
	return stub
}

// markStubs gives a stub's mark to each row that has a defect, and to each that was settled as a stub and has been repaired since.
func (r *reader) markStubs(ctx context.Context, rows []fetched) error {
	for i := range rows {
		row, settled := &rows[i], r.options.Settled
		number := row.event.Mark.Minor
		usual, exact := relay.Mark{Major: anyVersion, Minor: number}, stubVersionMark(row.xmin, number)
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
		r.stubKeys[number], row.stub = struct{}{}, &stubRow{event: r.table.stubOf(*row)}
		row.stub.xmin.Store(row.xmin)
	}
	return nil
}

// isSettledStub is for a row whose key the checkpoint has as a stub's, but not in this version.
func (r *reader) isSettledStub(ctx context.Context, row fetched) (bool, error) {
	if r.parkedAtOpen == nil {
		parked, err := r.parkedVersions(ctx, r.DB)
		if err != nil {
			return false, err
		}
		r.parkedAtOpen = parked
	}
	keptBy, others, err := r.findKeeper(ctx, r.DB, r.table.stubOf(row), r.parkedAtOpen[row.key])
	// A row that has changed since its stub was skipped is a new one. The first release stored no versions.
	changed := slices.ContainsFunc(r.options.Settled, func(mark relay.Mark) bool { return mark.Major >= stubVersion && mark.Minor == row.event.Mark.Minor })
	return keptBy != "" || !others && !changed, err
}

// parkedVersions lists the route's parked stubs by Ref.
func (r *reader) parkedVersions(ctx context.Context, db *pgdb.DB) (map[string][]string, error) {
	parked := map[string][]string{}
	return parked, db.Read(ctx, r.limits.Timeout, pgdb.Read{
		Query: outbox.StubVersionsSQL, Arguments: []any{r.options.Route},
		Visit: func(row pgx.Rows) error {
			var ref, version string
			err := row.Scan(&ref, &version)
			parked[ref] = append(parked[ref], version)
			return err
		},
	})
}

// findKeeper returns the one of the parked stubs that refers to a row, and whether any refers to another row of this table.
func (r *reader) findKeeper(ctx context.Context, db *pgdb.DB, row *relay.Event, versions []string) (keptBy string, others bool, err error) {
	stubs, err := outbox.LoadStubs(ctx, db, r.limits.Timeout, versions)
	if err != nil {
		return "", false, err
	}
	if len(stubs) < len(versions) {
		// A retry has rewritten one meanwhile.
		parked, err := r.parkedVersions(ctx, db)
		if err != nil {
			return "", false, err
		}
		return r.findKeeper(ctx, db, row, parked[row.Ref()])
	}
	for version, stub := range stubs {
		if same, err := r.isRowOf(ctx, db, stub, row); same || err != nil {
			return version, false, err
		}
		others = others || !outbox.ReferenceOf(stub).OfAnotherTable(r.table.Table)
	}
	return "", others, nil
}

// isRowOf is also true for a row that has gone, since no other row has taken its key.
func (r *reader) isRowOf(ctx context.Context, db *pgdb.DB, stub, row *relay.Event) (bool, error) {
	t := r.table
	found, err := t.FindRows(ctx, db, r.limits.Timeout, t.key, []*relay.Event{stub})
	return err == nil && (!found[0].Found || t.IsKeyedBy(stub, t.key) && t.Difference(stub, row, found[0]) == ""), err
}

// reviewStubs takes the places of the settled entries, and returns those whose rows are to be removed. It leaves out
// the rows of parked stubs. It forgets a stub whose key another row has taken, so that the reader lists that row.
func (r *remover) reviewStubs(ctx context.Context, entries []entry, settled []int) (due []int, err error) {
	var places, replaced []int
	var stubs []*relay.Event
	for _, at := range settled {
		if stub := entries[at].stub; stub != nil {
			places, stubs = append(places, at), append(stubs, stub.event)
		} else {
			due = append(due, at)
		}
	}
	// This is read after the checkpoint that parked them was stored.
	parked, err := r.parkedVersions(ctx, r.db)
	if err != nil {
		return nil, err
	}
	rows, err := r.table.FindRows(ctx, r.db, r.limits.Timeout, r.table.key, stubs)
	if err != nil {
		return nil, err
	}
	for i, at := range places {
		stub, versions, same := entries[at].stub, parked[entries[at].key], true
		switch {
		case rows[i].Found && rows[i].Xmin != stub.xmin.Load():
			same, err = r.reviewChange(ctx, stub, versions)
		case !slices.Contains(versions, stub.keptBy):
			stub.keptBy, _, err = r.findKeeper(ctx, r.db, stub.event, versions)
		}
		switch {
		case err != nil:
			return nil, err
		case !same:
			replaced = append(replaced, at)
		case stub.keptBy == "":
			due = append(due, at)
		}
	}
	if len(replaced) > 0 {
		r.rewritten.Store(true)
	}
	r.ledger.strike(replaced)
	return due, nil
}

// reviewChange reads a row that has been written since it was last read, and reports whether it is still the stub's.
func (r *remover) reviewChange(ctx context.Context, stub *stubRow, versions []string) (same bool, err error) {
	rows, _, err := newFetcher(r.db, r.table, r.limits, relay.ReadOptions{}).fetch(ctx, []string{stub.event.Ref()})
	if err != nil {
		return false, err
	}
	if len(rows) == 0 {
		// It is not pending now. The entry stays while a stub has its key, in case it becomes pending again.
		if stub.keptBy = ""; len(versions) > 0 {
			stub.keptBy = versions[0]
		}
		return true, nil
	}
	now := r.table.stubOf(rows[0])
	keptBy, others, err := r.findKeeper(ctx, r.db, now, versions)
	if same = keptBy != ""; err == nil && !same && !others {
		same, err = r.isRowOf(ctx, r.db, stub.event, now)
	}
	if same && err == nil {
		stub.event, stub.keptBy = now, keptBy
		stub.xmin.Store(rows[0].xmin)
	}
	return same, err
}
