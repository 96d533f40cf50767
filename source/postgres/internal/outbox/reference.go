package outbox

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
)

// Reference is a stub's RefOrigin. A stub's Ref is only a key, which another row can have
// too: in another table, after a restore, or once the key is reused. A Reference and the stub's
// own id, aggregate and time tell them apart. The first release stored none, which gives the zero value.
type Reference struct {
	// Origin is the Table's.
	Origin string `json:"origin"`
	// Key is the column that Ref is a value of, if that is not the table's seq.
	Key string `json:"key,omitempty"`
	Version
}

// Version is what Postgres says of a row. A zero field is not known.
type Version struct {
	// TxID is the low half of the column txid, which an UPDATE leaves alone.
	TxID uint32 `json:"txid,omitempty"`
	// Xmin changes with each UPDATE, and Storage with a TRUNCATE or a rewrite of the table.
	Xmin    uint32 `json:"xmin,omitempty"`
	Storage uint32 `json:"storage,omitempty"`
}

func (r Reference) String() string {
	text, _ := json.Marshal(r) // Strings and numbers always encode.
	return string(text)
}

// ReferenceOf returns the zero value for a stub that has none.
func ReferenceOf(stub *relay.Event) Reference {
	var r Reference
	if stub.Fault == nil || json.Unmarshal([]byte(stub.Fault.RefOrigin), &r) != nil {
		return Reference{}
	}
	return r
}

// OfAnotherTable is false if the reference does not name its table.
func (r Reference) OfAnotherTable(t Table) bool { return r.Origin != "" && r.Origin != t.Origin }

// KeyedRow describes the row that has a stub's key now, without its contents.
type KeyedRow struct {
	Found bool
	Version
	key Column
	// hasID is set if the column id has a value, and sameID if that is the stub's.
	hasID, sameID bool
	// written is nil if the row has no time.
	written *time.Time
}

// FindRows returns a KeyedRow for each stub, whose Ref must be a value of the key.
func (t Table) FindRows(ctx context.Context, db *pgdb.DB, timeout time.Duration, key Column, stubs []*relay.Event) ([]KeyedRow, error) {
	id, sameID, written, txid := "NULL", "false", t.Column(CreatedAt).timeValueSQL(), "NULL"
	if t.Has(ID) {
		id = t.Column(ID).SQL
		sameID = fmt.Sprintf("relay_id IN (%s::text, %s)", id, t.Column(ID).printedSQL())
	}
	if t.Column(ID).kind() == byteaKind {
		sameID += " OR convert_to(relay_id, 'UTF8') = " + id
	}
	if t.Column(TxID).Type == "xid8" {
		txid = t.Column(TxID).SQL
	}
	sql := fmt.Sprintf(`
		SELECT relay_number, found.* FROM unnest($1::%[3]s[], $2::text[]) WITH ORDINALITY stubs (relay_key, relay_id, relay_number), LATERAL (
			SELECT (%[4]s::text <> '') IS TRUE, (%[7]s) IS TRUE, %[5]s, coalesce(%[6]s::xid8, '0'), xmin, coalesce(pg_relation_filenode(tableoid), 0)
			FROM %[1]s WHERE %[2]s = relay_key LIMIT 1) found`, t.Name, key.SQL, key.Type, id, written, txid, sameID)
	keys, ids := make([]string, len(stubs)), make([]string, len(stubs))
	for i, stub := range stubs {
		keys[i], ids[i] = stub.Ref(), strings.ToValidUTF8(stub.ID, "")
	}
	rows, conversion := make([]KeyedRow, len(stubs)), t.conversion()
	return rows, (&Querier{DB: db, Table: t.Name}).Query(ctx, timeout, sql, []string{Array(keys), Array(ids)}, func(values [][]byte) {
		row := KeyedRow{Found: true, key: key, hasID: values[1][0] != 0, sameID: values[2][0] != 0}
		var timed Row
		if conversion.setSelectedTime(&timed, values[3]); timed.HasTime() {
			row.written = &timed.Time
		}
		row.Version = Version{uint32(Int64(values[4])), binary.BigEndian.Uint32(values[5]), binary.BigEndian.Uint32(values[6])}
		rows[Int64(values[0])-1] = row
	})
}

// Refer gives each stub among the events its RefOrigin. It makes no query if there is no stub.
func (t Table) Refer(ctx context.Context, db *pgdb.DB, timeout time.Duration, key Column, events []*relay.Event) error {
	var stubs []*relay.Event
	for _, event := range events {
		if event.Ref() != "" {
			stubs = append(stubs, event)
		}
	}
	if stubs == nil {
		return nil
	}
	rows, err := t.FindRows(ctx, db, timeout, key, stubs)
	for i, stub := range stubs {
		stub.Fault.RefOrigin = t.ReferenceTo(key, rows[i].Version).String()
	}
	return err
}

// ReferenceTo returns the reference to one of the table's rows.
func (t Table) ReferenceTo(key Column, version Version) Reference {
	reference := Reference{Origin: t.Origin, Version: version}
	if key.Name != t.Column(Seq).Name {
		reference.Key = key.Name
	}
	return reference
}

// IsKeyedBy reports whether the stub's Ref may be a value of the key.
func (t Table) IsKeyedBy(stub *relay.Event, key Column) bool {
	reference := ReferenceOf(stub)
	return reference.Origin != t.Origin || reference.Key == t.ReferenceTo(key, Version{}).Key
}

// knowsID is false for a stub whose id could not be read, and was cut short or derived instead.
func knowsID(stub *relay.Event) bool {
	blank := stub.Type == "" && (stub.AggregateID == "" || stub.AggregateID == stub.ID)
	return !blank && len(stub.ID) < relay.MaxKeySize && stub.ID != standInID(stub)
}

// standInID is the id of a stub whose own id could not be read.
func standInID(stub *relay.Event) string {
	return dedupe.EventID(stub.AggregateType, stub.AggregateID, stub.Type, string(format.AppendTime(nil, stub.Time)), "")
}

// sameTime also accepts a stub that was parked while the column's timestamps were taken as UTC.
func (t Table) sameTime(stub *relay.Event, written time.Time) bool {
	zone := t.Zone()
	return written.Equal(stub.Time) || zone != nil && written.Equal(inZone(stub.Time, zone))
}

// knowsTime is false if the row has no time, or if the stub's time was its defect.
func (r KeyedRow) knowsTime(stub *relay.Event) bool {
	return r.written != nil && !stub.Time.IsZero() && stub.Time.Year() >= 1 && stub.Time.Year() <= 9999
}

// hasUniqueID is false for an integer id, which a restarted sequence or another table issues again.
func (t Table) hasUniqueID(row KeyedRow) bool { return row.hasID && !t.Column(ID).IsInteger() }

// isSurelyAnother reports whether the row cannot be the stub's, whatever repair was made to it.
func (t Table) isSurelyAnother(stub *relay.Event, row KeyedRow) bool {
	reference := ReferenceOf(stub)
	elsewhere, otherID := reference.OfAnotherTable(t), t.hasUniqueID(row) && knowsID(stub)
	switch {
	case t.hasUniqueID(row) && row.sameID:
		return false
	case reference.TxID != 0 && row.TxID != 0 && (reference.TxID != row.TxID || !elsewhere):
		return reference.TxID != row.TxID
	case elsewhere && otherID:
		return true
	case row.knowsTime(stub):
		return !t.sameTime(stub, *row.written)
	}
	return otherID || elsewhere
}

// Difference says why a row is not the stub's, or is empty if it is. The event is the row's, whole or as a stub.
// A row that an UPDATE has repaired is still the stub's, and so is its exact copy in a restored table.
func (t Table) Difference(stub, event *relay.Event, row KeyedRow) string {
	reference := ReferenceOf(stub)
	sameTable := reference.Origin == t.Origin
	if sameTable && row.Xmin != 0 && reference.Xmin == row.Xmin && reference.Storage == row.Storage {
		return ""
	}
	row.sameID = row.hasID && (row.sameID || Stub(event, nil).ID == stub.ID)
	// An id that is the key says no more than the key does.
	provenByID := t.hasUniqueID(row) && row.sameID && t.Column(ID).Name != row.key.Name
	provenByTxID := reference.TxID != 0 && reference.TxID == row.TxID
	replaced := reference.Storage != 0 && reference.Storage != row.Storage && reference.Xmin != row.Xmin
	switch {
	case row.hasID && knowsID(stub) && !row.sameID:
		return "has another id"
	case sameTable && (provenByID || provenByTxID):
		return ""
	case t.differs(AggregateID, stub, event) || t.differs(AggregateType, stub, event):
		return "belongs to another aggregate"
	case reference.Origin == "" && provenByID:
		return ""
	case t.differs(EventType, stub, event):
		return "has another event type"
	case row.knowsTime(stub) && !t.sameTime(stub, *row.written):
		return "was written at another time"
	case t.isSurelyAnother(stub, row), replaced && !row.knowsTime(stub) && (!t.hasUniqueID(row) || !row.sameID):
		return "was written after the parked one"
	}
	return ""
}

// differs leaves out a value that the stub could not read, and one that does not come from the row.
func (t Table) differs(part Part, stub, event *relay.Event) bool {
	was, is := stub.Type, event.Type
	switch part {
	case AggregateID:
		if was, is = stub.AggregateID, event.AggregateID; was == ownAggregate(stub.ID) {
			return false // Its key was NULL, or too large to load.
		}
	case AggregateType:
		was, is = stub.AggregateType, event.AggregateType
	default:
	}
	fromRow := t.Has(part) || part != AggregateType && t.Layout.fromHeader[part] != "" && was != stub.ID && is != event.ID && is != ""
	return fromRow && was != "" && len(was) < relay.MaxKeySize && was != is
}

// KeyedRowOf describes a row that was found by a key of any shape, from its event alone.
func (t Table) KeyedRowOf(event *relay.Event, key []string) KeyedRow {
	row := KeyedRow{Found: true, hasID: t.Has(ID)}
	if slices.Contains(key, t.Column(ID).Name) {
		row.key = t.Column(ID)
	}
	if t.Column(CreatedAt).kind().holdsTime() {
		row.written = &event.Time
	}
	return row
}

// stubKeySQL is the key that a row of relay.parked refers to, which is the seq in a reference to the WAL.
const stubKeySQL = `CASE WHEN starts_with(ref, '` + ChangePrefix + `{') THEN substring(ref FROM '"seq":"([^"]*)"') ELSE ref END`

// stubVersionSQL names a row of relay.parked, and changes when the row does.
const stubVersionSQL = `concat_ws(' ', ordinal, xmin, route)`

// StubVersionsSQL selects the Ref and the version of each stub that route $1 has parked.
const StubVersionsSQL = `SELECT ref, ` + stubVersionSQL + ` FROM relay.parked WHERE route = $1 AND ref IS NOT NULL`

// LoadStubs returns the parked stubs by version, each with its row's key as its Ref. One that cannot be decoded has only that.
func LoadStubs(ctx context.Context, db *pgdb.DB, timeout time.Duration, versions []string) (map[string]*relay.Event, error) {
	stubs := map[string]*relay.Event{}
	if len(versions) == 0 {
		return stubs, nil
	}
	return stubs, db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		// Only the body's first line is needed.
		batch.Queue(`SELECT `+stubVersionSQL+`, `+stubKeySQL+`, substr(body, 1, position('\x0a'::bytea IN body))
			FROM relay.parked WHERE ref IS NOT NULL AND `+stubVersionSQL+` IN (SELECT unnest($1::text[]))`, versions).Query(func(rows pgx.Rows) error {
			var version string
			var parked relay.ParkedEvent
			_, err := pgx.ForEachRow(rows, []any{&version, &parked.Ref, &parked.Body}, func() error {
				stubs[version] = &relay.Event{Fault: &relay.Fault{Ref: parked.Ref}}
				if stub, unreadable := state.Event(parked); unreadable == nil {
					stubs[version] = stub
				}
				return nil
			})
			return err
		})
	})
}

// foreignStubs returns those of the versions whose seq now belongs to another row.
func (t Table) foreignStubs(ctx context.Context, db *pgdb.DB, timeout time.Duration, versions []string) (foreign []string, err error) {
	loaded, err := LoadStubs(ctx, db, timeout, versions)
	if err != nil || len(loaded) == 0 {
		return nil, err
	}
	var stubs []*relay.Event
	versions = nil
	for version, stub := range loaded {
		versions, stubs = append(versions, version), append(stubs, stub)
	}
	rows, err := t.FindRows(ctx, db, timeout, t.Column(Seq), stubs)
	for i, row := range rows {
		if row.Found && t.isSurelyAnother(stubs[i], row) {
			foreign = append(foreign, versions[i])
		}
	}
	return foreign, err
}

// SeqIn returns the seq in a Ref that is one, or that points into the WAL.
func SeqIn(ref string) (seq int64, known bool) {
	var change struct{ Seq string }
	if body, inWAL := strings.CutPrefix(ref, ChangePrefix); inWAL && json.Unmarshal([]byte(body), &change) == nil {
		ref = change.Seq
	}
	seq, err := strconv.ParseInt(ref, 10, 64)
	return seq, err == nil
}

// Array writes values as the text of a Postgres array.
func Array(values []string) string {
	text := []byte{'{'}
	for i, value := range values {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(text, '"')
		for _, char := range []byte(value) {
			if char == '"' || char == '\\' {
				text = append(text, '\\')
			}
			text = append(text, char)
		}
		text = append(text, '"')
	}
	return string(append(text, '}'))
}
