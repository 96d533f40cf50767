package outbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/wire"
)

// everything is a snapshot that sees every transaction.
const everything = "9223372036854775807:9223372036854775807:"

// ErrDeleted is in the Defect of an event whose row Reload did not find.
var ErrDeleted = errors.New("has been deleted")

// ErrForeignRef is the Defect of a stub that the route's present source cannot look up.
var ErrForeignRef = errors.New("it was parked while the route had another source or `progress`, which alone can read it again; go back to that, or drop it with `relay parked skip`")

// ChangePrefix starts the Ref of a stub in the WAL. JSON follows, with the seq of its row if it has one.
const ChangePrefix = "wal:"

// Reload reads the row whose seq the stub's Ref has. The event keeps the stub's place in its aggregate.
func Reload(ctx context.Context, connection *pgx.ConnConfig, spec Spec, limits Limits, stub *relay.Event) (*relay.Event, error) {
	db := pgdb.New(connection)
	defer db.Close()
	table, err := Describe(ctx, db, spec, limits.Timeout)
	if err != nil {
		return nil, err
	}
	if err := table.Refuse(table.MappingFlaw()); err != nil {
		return nil, err
	}
	var events []*relay.Event
	seq, known := seqIn(stub.Ref)
	if known && table.Pageable {
		limits.Rows = 1
		pager := NewPager(db, table, limits, relay.ReadOptions{BatchBytes: 1}, wire.PhaseStream)
		if events, _, err = pager.Page(ctx, Selection{New: everything, Floor: NoSeq}, Span{seq, seq}); err != nil {
			return nil, err
		}
	}
	if len(events) > 0 && (!table.Has(ID) || !tookPlaceOf(events[0], stub)) {
		events[0].Sequence = stub.Sequence
		return events[0], nil
	}
	gone := *stub
	switch {
	case len(events) > 0:
		gone.Defect = fmt.Errorf("row %d of %s has another id now; if you changed it, change it back; if the row %w, drop it with `relay parked skip`", seq, table.Name, ErrDeleted)
	case !known || strings.HasPrefix(stub.Ref, ChangePrefix):
		gone.Defect = ErrForeignRef
	default:
		gone.Defect = fmt.Errorf("row %d of %s %w; drop it with `relay parked skip`", seq, table.Name, ErrDeleted)
	}
	return &gone, nil
}

func seqIn(ref string) (seq int64, known bool) {
	var change struct{ Seq string }
	if body, inWAL := strings.CutPrefix(ref, ChangePrefix); inWAL && json.Unmarshal([]byte(body), &change) == nil {
		ref = change.Seq
	}
	seq, err := strconv.ParseInt(ref, 10, 64)
	return seq, err == nil
}

// tookPlaceOf tells a row that got the stub's seq, after the sequence was restarted, from the stub's own row
// after a repair, which may change its id or its time. Nothing is known of the id of a stub without a type.
func tookPlaceOf(row, stub *relay.Event) bool {
	return stub.Type != "" && Stub(row, nil).ID != stub.ID && !row.Time.Equal(stub.Time)
}
