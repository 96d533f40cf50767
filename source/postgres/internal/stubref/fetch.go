package stubref

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
)

// ErrDeleted is in the fault of a stub whose row was not found.
var ErrDeleted = errors.New("has been deleted")

// ErrForeignRef is the fault of a stub that the route's present source cannot look up.
var ErrForeignRef = errors.New("it was parked while the route had another source or `progress`, which alone can read it again; " +
	"go back to that, or drop it with `relay parked skip`")

// Lookup reads the rows of a table's stubs again, by one key column.
type Lookup struct {
	Table catalog.Table
	Key   catalog.Column
	// Read returns the event or the stub of the row that has a key now, or nil.
	Read func(key string) (*relay.Event, error)
	// RowName is how an error names a row, and Missing is the fault of a stub whose row Read did not find.
	RowName func(key string) string
	Missing func(rowName string) error
}

// Fetch returns the event of the stub's row, with the stub's sequence. If the
// row is gone, or another row has taken its key, Fetch returns the stub with the reason.
func (l Lookup) Fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	parked := IdentityOf(stub)
	if !parked.IsKeyedBy(l.Table, l.Key) {
		return WithError(stub, ErrForeignRef), nil
	}
	ref := Parse(stub.Ref())
	if seq, known := ref.Seq(); known && ref.Kind == Change {
		parked.Key = strconv.FormatInt(seq, 10)
	}
	event, err := l.Read(parked.Key)
	if err != nil {
		return nil, err
	}
	name := l.RowName(parked.Key)
	elsewhere := parked.Reference.OfAnotherTable(l.Table)
	switch {
	case event != nil:
	case elsewhere:
		return WithError(stub, l.notInTable()), nil
	case parked.Key != stub.Ref():
		return WithError(stub, ErrForeignRef), nil // The WAL may still have the event.
	default:
		return WithError(stub, l.Missing(name)), nil
	}
	rows, err := FindRows(ctx, l.Table, l.Key, []Identity{parked})
	if err != nil {
		return nil, err
	}
	difference := Difference(l.Table, parked, IdentityOf(event), rows[0])
	switch {
	case !rows[0].Found:
		return WithError(stub, RowDeleted(name)), nil
	case difference == "":
		event.Sequence = stub.Sequence
		return event, nil
	case elsewhere:
		return WithError(stub, l.notInTable()), nil
	}
	return WithError(stub, fmt.Errorf("%s %s, so it is not the parked event; if you changed that, change it back; "+
		"if the event's row is in another table or %w, drop the event with `relay parked skip`", name, difference, ErrDeleted)), nil
}

// notInTable is the fault of a stub that was read from another table.
func (l Lookup) notInTable() error {
	return fmt.Errorf("its row was in another table or database than %s, which has no copy of it, or %w; "+
		"write the event again if you need it, and drop this one with `relay parked skip`", l.Table.Name, ErrDeleted)
}

// RowDeleted is the fault of a stub whose row is gone.
func RowDeleted(name string) error {
	return fmt.Errorf("%s %w; drop it with `relay parked skip`", name, ErrDeleted)
}

// Unreadable is the fault of a stub whose reading failed. An error would stop the whole route, and this holds back only the aggregate.
func Unreadable(cause error) error {
	return fmt.Errorf("it was parked without its contents, and cannot be read again: %w; "+
		"if you cannot fix that, drop it with `relay parked skip`", cause)
}

// WithError returns a copy of the stub that has another error.
func WithError(stub *relay.Event, err error) *relay.Event {
	again := *stub
	again.SetFault(err)
	return &again
}
