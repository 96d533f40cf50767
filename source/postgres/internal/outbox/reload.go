package outbox

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/wire"
)

// everything is a snapshot that sees every transaction.
const everything = "9223372036854775807:9223372036854775807:"

// ErrDeleted is in the Defect of an event whose row Reload did not find.
var ErrDeleted = errors.New("has been deleted")

// Reload reads the row whose seq is the stub's Ref. The event keeps the stub's place in its aggregate.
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
	if seq, notSeq := strconv.ParseInt(stub.Ref, 10, 64); notSeq == nil && table.Pageable {
		limits.Rows = 1
		pager := NewPager(db, table, limits, relay.ReadOptions{BatchBytes: 1}, wire.PhaseStream)
		if events, _, err = pager.Page(ctx, Selection{New: everything, Floor: NoSeq}, Span{seq, seq}); err != nil {
			return nil, err
		}
	}
	if len(events) == 0 || table.Has(ID) && tookPlaceOf(events[0], stub) {
		gone := *stub
		gone.Defect = fmt.Errorf("row %s of %s %w; drop it with `relay parked skip`", stub.Ref, table.Name, ErrDeleted)
		return &gone, nil
	}
	events[0].Sequence = stub.Sequence
	return events[0], nil
}

// tookPlaceOf tells a row that got the stub's seq, after the sequence was restarted, from the stub's own row
// after a repair, which may change its id or its time. Nothing is known of the id of a stub without a type.
func tookPlaceOf(row, stub *relay.Event) bool {
	return stub.Type != "" && Stub(row, nil).ID != stub.ID && !row.Time.Equal(stub.Time)
}
