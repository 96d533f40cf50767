package stubref

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// KeyedRow describes the row that has a stub's key now, without its contents.
type KeyedRow struct {
	Found bool
	Version
	key catalog.Column
	// hasID is set if the column id has a value, and sameID if that is the stub's.
	hasID, sameID bool
	// written is nil if the row has no time.
	written *time.Time
}

// FindRows returns a KeyedRow for each stub, whose Key must be a value of the key column.
func FindRows(ctx context.Context, t catalog.Table, key catalog.Column, stubs []Identity) ([]KeyedRow, error) {
	id, sameID, txid := "NULL", "false", "NULL"
	if column := t.Column(outboxrow.ID); column.Name != "" {
		id = column.SQL
		sameID = fmt.Sprintf("relay_id IN (%s::text, %s)", id, column.PrintedSQL())
		if column.IsBytea() {
			sameID += " OR convert_to(relay_id, 'UTF8') = " + id
		}
	}
	if t.TxID().Type == "xid8" {
		txid = t.TxID().SQL
	}
	sql := fmt.Sprintf(`
		SELECT relay_number, found.* FROM unnest($1::%[3]s[], $2::text[]) WITH ORDINALITY stubs (relay_key, relay_id, relay_number), LATERAL (
			SELECT (%[4]s::text <> '') IS TRUE, (%[7]s) IS TRUE, %[5]s, coalesce(%[6]s::xid8, '0'), xmin,
				coalesce(pg_relation_filenode(tableoid), 0)
			FROM %[1]s WHERE %[2]s = relay_key LIMIT 1) found`,
		t.Name, key.SQL, key.Type, id, t.Column(outboxrow.CreatedAt).TimeValueSQL(), txid, sameID)
	keys, ids := make([]string, len(stubs)), make([]string, len(stubs))
	for i, stub := range stubs {
		keys[i] = stub.Key
		ids[i] = strings.ToValidUTF8(stub.ID, "")
	}
	rows := make([]KeyedRow, len(stubs))
	conversion := t.Conversion()
	querier := pgquery.Querier{Session: t.Session, Table: t.Name}
	err := querier.Run(ctx, pgquery.Query{SQL: sql, Arguments: []string{pgquery.Array(keys), pgquery.Array(ids)}}, func(values [][]byte) {
		row := KeyedRow{Found: true, key: key, hasID: values[1][0] != 0, sameID: values[2][0] != 0}
		var timed outboxrow.Row
		conversion.SetSelectedTime(&timed, values[3])
		if timed.HasTime() {
			row.written = &timed.Time
		}
		row.Version = Version{uint32(pgquery.Int64(values[4])), binary.BigEndian.Uint32(values[5]), binary.BigEndian.Uint32(values[6])}
		rows[pgquery.Int64(values[0])-1] = row
	})
	return rows, err
}

// SetOrigins gives each stub its RefOrigin. It makes no query if there is no stub.
func SetOrigins(ctx context.Context, t catalog.Table, key catalog.Column, stubs []*relay.Event) error {
	if len(stubs) == 0 {
		return nil
	}
	identities := make([]Identity, len(stubs))
	for i, stub := range stubs {
		identities[i] = IdentityOf(stub)
	}
	rows, err := FindRows(ctx, t, key, identities)
	for i, stub := range stubs {
		stub.Fault.RefOrigin = ReferenceTo(t, key, rows[i].Version).String()
	}
	return err
}

// sameTime also accepts a stub that was parked while the column's timestamps were taken as UTC.
func sameTime(t catalog.Table, stub Identity, written time.Time) bool {
	zone := t.Zone()
	return written.Equal(stub.Time) || zone != nil && written.Equal(outboxrow.InZone(stub.Time, zone))
}

// knowsTime is false if the row has no time, or if the stub's time could not be read.
func (r KeyedRow) knowsTime(stub Identity) bool {
	return r.written != nil && !stub.Time.IsZero() && stub.Time.Year() >= 1 && stub.Time.Year() <= 9999
}

// hasUniqueID is false for an integer id, which a restarted sequence or another table issues again.
func hasUniqueID(t catalog.Table, row KeyedRow) bool {
	return row.hasID && !t.Column(outboxrow.ID).IsInteger()
}

// IsSurelyAnother reports whether the row cannot be the stub's, whatever repair was made to it.
func IsSurelyAnother(t catalog.Table, stub Identity, row KeyedRow) bool {
	reference := stub.Reference
	elsewhere := reference.OfAnotherTable(t)
	otherID := hasUniqueID(t, row) && stub.knowsID()
	switch {
	case hasUniqueID(t, row) && row.sameID:
		return false
	case reference.TxID != 0 && row.TxID != 0 && (reference.TxID != row.TxID || !elsewhere):
		return reference.TxID != row.TxID
	case elsewhere && otherID:
		return true
	case row.knowsTime(stub):
		return !sameTime(t, stub, *row.written)
	}
	return otherID || elsewhere
}

// Difference says why a row is not the stub's, or is empty if it is. event is the identity of the row as it is now.
// A row that an UPDATE has repaired is still the stub's, and so is its exact copy in a restored table.
func Difference(t catalog.Table, stub, event Identity, row KeyedRow) string {
	reference := stub.Reference
	sameTable := reference.Origin == t.Origin
	if sameTable && row.Xmin != 0 && reference.Xmin == row.Xmin && reference.Storage == row.Storage {
		return ""
	}
	row.sameID = row.hasID && (row.sameID || event.ID == stub.ID)
	// An id that is the key says no more than the key does.
	provenByID := hasUniqueID(t, row) && row.sameID && t.Column(outboxrow.ID).Name != row.key.Name
	provenByTxID := reference.TxID != 0 && reference.TxID == row.TxID
	replaced := reference.Storage != 0 && reference.Storage != row.Storage && reference.Xmin != row.Xmin
	switch {
	case row.hasID && stub.knowsID() && !row.sameID:
		return "has another id"
	case sameTable && (provenByID || provenByTxID):
		return ""
	case differs(t, outboxrow.AggregateID, stub, event) || differs(t, outboxrow.AggregateType, stub, event):
		return "belongs to another aggregate"
	case reference.Origin == "" && provenByID:
		return ""
	case differs(t, outboxrow.EventType, stub, event):
		return "has another event type"
	case row.knowsTime(stub) && !sameTime(t, stub, *row.written):
		return "was written at another time"
	case IsSurelyAnother(t, stub, row), replaced && !row.knowsTime(stub) && (!hasUniqueID(t, row) || !row.sameID):
		return "was written after the parked one"
	}
	return ""
}

// differs leaves out a value that the stub could not read, and one that does not come from the row.
func differs(t catalog.Table, part outboxrow.Part, stub, event Identity) bool {
	was, is := stub.Type, event.Type
	switch part {
	case outboxrow.AggregateID:
		was, is = stub.AggregateID, event.AggregateID
		if was == outboxrow.OwnAggregate(stub.ID) {
			return false // Its key was NULL, or too large to load.
		}
	case outboxrow.AggregateType:
		was, is = stub.AggregateType, event.AggregateType
	default:
	}
	fromRow := t.Has(part) || part != outboxrow.AggregateType && t.Layout.Reads(part) && was != stub.ID && is != event.ID && is != ""
	return fromRow && was != "" && len(was) < relay.MaxKeySize && was != is
}

// DifferenceByKey is Difference for a row that was found by a key of any columns, and of which only its event is known.
func DifferenceByKey(t catalog.Table, stub, event *relay.Event, key []string) string {
	row := KeyedRow{Found: true, hasID: t.Has(outboxrow.ID)}
	if id := t.Column(outboxrow.ID); slices.Contains(key, id.Name) {
		row.key = id
	}
	if t.Column(outboxrow.CreatedAt).HoldsTime() {
		row.written = &event.Time
	}
	return Difference(t, IdentityOf(stub), IdentityOf(event), row)
}
