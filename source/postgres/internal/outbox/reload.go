package outbox

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// everything is a snapshot that sees every transaction.
const everything = "9223372036854775807:9223372036854775807:"

// ErrDeleted is in the fault of an event whose row Reload did not find.
var ErrDeleted = errors.New("has been deleted")

// ErrForeignRef is the fault of a stub that the route's present source cannot look up.
var ErrForeignRef = errors.New("it was parked while the route had another source or `progress`, which alone can read it again; go back to that, or drop it with `relay parked skip`")

// ChangePrefix starts the Ref of a stub in the WAL. JSON follows, with the seq of its row if it has one.
const ChangePrefix = "wal:"

// Reload reads the stub's row again by its seq. The event keeps the stub's place in its aggregate.
// If the row cannot be read, the result is the stub with the reason, and the only error is the context's.
func Reload(ctx context.Context, connection *pgdb.Config, spec Spec, limits Limits, stub *relay.Event) (*relay.Event, error) {
	db := pgdb.New(connection)
	defer db.Close()
	event, err := reload(ctx, db, spec, limits, stub)
	if err != nil {
		return WithDefect(stub, Unreadable(err)), ctx.Err()
	}
	return event, nil
}

func reload(ctx context.Context, db *pgdb.DB, spec Spec, limits Limits, stub *relay.Event) (*relay.Event, error) {
	table, err := Describe(ctx, db, spec, limits.Timeout)
	if err != nil {
		return nil, err
	}
	if err := table.Refuse(table.MappingFlaw()); err != nil {
		return nil, err
	}
	seq, known := SeqIn(stub.Ref())
	if !known || !table.Pageable || !table.IsKeyedBy(stub, table.Column(Seq)) {
		return WithDefect(stub, ErrForeignRef), nil
	}
	limits.Rows = 1
	pager := NewPager(db, table, limits, relay.ReadOptions{BatchBytes: 1}, relay.PhaseStream)
	events, _, err := pager.Page(ctx, Selection{New: everything, Floor: NoSeq}, Span{seq, seq})
	if err != nil {
		return nil, err
	}
	name := fmt.Sprintf("row %d of %s", seq, table.Name)
	switch {
	case len(events) > 0:
		return table.Replace(ctx, db, limits, stub, Candidate{Event: events[0], Key: table.Column(Seq), Value: strconv.FormatInt(seq, 10), Name: name})
	case ReferenceOf(stub).OfAnotherTable(table):
		return WithDefect(stub, table.NotInTable()), nil
	case strings.HasPrefix(stub.Ref(), ChangePrefix):
		return WithDefect(stub, ErrForeignRef), nil
	}
	return WithDefect(stub, rowDeleted(name)), nil
}

func rowDeleted(name string) error {
	return fmt.Errorf("%s %w; drop it with `relay parked skip`", name, ErrDeleted)
}

// Candidate is the event of the row that has a stub's key now.
type Candidate struct {
	Event *relay.Event
	Key   Column
	// Value is the key's, and Name is how an error names the row.
	Value, Name string
}

// Replace returns the candidate's event in the stub's place if it is the stub's own row. Otherwise it returns the stub with the reason.
func (t Table) Replace(ctx context.Context, db *pgdb.DB, limits Limits, stub *relay.Event, found Candidate) (*relay.Event, error) {
	rows, err := t.FindRows(ctx, db, limits.Timeout, found.Key, []*relay.Event{{Fault: &relay.Fault{Ref: found.Value}, ID: stub.ID}})
	if err != nil {
		return nil, err
	}
	difference := t.Difference(stub, found.Event, rows[0])
	switch {
	case !rows[0].Found:
		return WithDefect(stub, rowDeleted(found.Name)), nil
	case difference == "":
		found.Event.Sequence = stub.Sequence
		return found.Event, nil
	case ReferenceOf(stub).OfAnotherTable(t):
		return WithDefect(stub, t.NotInTable()), nil
	}
	return WithDefect(stub, fmt.Errorf("%s %s, so it is not the parked event; if you changed that, change it back; "+
		"if the event's row is in another table or %w, drop the event with `relay parked skip`", found.Name, difference, ErrDeleted)), nil
}

// NotInTable is the fault of a stub that was read from another table.
func (t Table) NotInTable() error {
	return fmt.Errorf("its row was in another table or database than %s, which has no copy of it, or %w; "+
		"write the event again if you need it, and drop this one with `relay parked skip`", t.Name, ErrDeleted)
}

// Unreadable is the fault of a stub whose reading failed. An error would stop the whole route, and this holds back only the aggregate.
func Unreadable(cause error) error {
	return fmt.Errorf("it was parked without its contents, and cannot be read again: %w; if you cannot fix that, drop it with `relay parked skip`", cause)
}

// WithDefect returns a copy of the stub that has another defect.
func WithDefect(stub *relay.Event, defect error) *relay.Event {
	again := *stub
	again.SetFault(defect)
	return &again
}
