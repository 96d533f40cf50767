// Package stubref reads and writes the Ref of a parked stub, and decides whether the row that has a stub's key is still the stub's row.
package stubref

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
)

// Kind says where a Ref points. Its value is the prefix of the stored form.
type Kind string

const (
	// Key is the value of an outbox row's key column, which for a cursor is its seq.
	Key Kind = ""
	// Change is JSON that locates a change in the WAL. It has the seq of the change's row, if an outbox has that row too.
	Change Kind = "wal:"
	// Row is JSON that has the table and the primary key of a row that a snapshot could not load.
	Row Kind = "row:"
)

// Ref is a parsed relay.Fault.Ref.
type Ref struct {
	Kind Kind
	// Data is the stored form without the kind's prefix.
	Data string
}

// Parse takes any text. A key may begin like another kind, so those kinds need valid JSON.
func Parse(text string) Ref {
	for _, kind := range [...]Kind{Change, Row} {
		if data, found := strings.CutPrefix(text, string(kind)); found && json.Valid([]byte(data)) {
			return Ref{kind, data}
		}
	}
	return Ref{Key, text}
}

// Encode returns the stored form of a Ref whose kind has JSON.
func Encode[T any](kind Kind, data T) string {
	text, _ := json.Marshal(data) // Strings and numbers always encode.
	return string(kind) + string(text)
}

// Decode is the reverse of Encode. It reports false for a Ref of another kind.
func Decode[T any](text string, kind Kind) (data T, matches bool) {
	ref := Parse(text)
	matches = ref.Kind == kind && json.Unmarshal([]byte(ref.Data), &data) == nil
	return data, matches
}

// Seq returns the seq of the row that the Ref points at, if it has one.
func (r Ref) Seq() (seq int64, known bool) {
	data := struct{ Seq string }{r.Data}
	if r.Kind == Row || r.Kind == Change && json.Unmarshal([]byte(r.Data), &data) != nil {
		return 0, false
	}
	seq, err := strconv.ParseInt(data.Seq, 10, 64)
	return seq, err == nil
}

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

// OfAnotherTable is false if the reference does not name its table.
func (r Reference) OfAnotherTable(t catalog.Table) bool {
	return r.Origin != "" && r.Origin != t.Origin
}

// ReferenceTo returns the reference to one of the table's rows.
func ReferenceTo(t catalog.Table, key catalog.Column, version Version) Reference {
	reference := Reference{Origin: t.Origin, Version: version}
	if key.Name != t.Column(outboxrow.Seq).Name {
		reference.Key = key.Name
	}
	return reference
}

// Identity is what tells a stub's row from another row with the same key.
type Identity struct {
	// Key is the stub's Ref.
	Key       string
	Reference Reference

	ID, AggregateType, AggregateID, Type string
	Time                                 time.Time
}

// IdentityOf takes a stub or a whole event. The result shares no memory with the event's payload.
func IdentityOf(event *relay.Event) Identity {
	identity := Identity{
		Key: event.Ref(), ID: outboxrow.Shorten(event.ID), Type: outboxrow.Shorten(event.Type), Time: event.Time,
		AggregateType: outboxrow.Shorten(event.AggregateType), AggregateID: outboxrow.Shorten(event.AggregateID),
	}
	if event.Fault == nil || json.Unmarshal([]byte(event.Fault.RefOrigin), &identity.Reference) != nil {
		identity.Reference = Reference{}
	}
	return identity
}

// IsKeyedBy reports whether the stub's Ref may be a value of the table's column.
func (i Identity) IsKeyedBy(table catalog.Table, key catalog.Column) bool {
	return i.Reference.Origin != table.Origin || i.Reference.Key == ReferenceTo(table, key, Version{}).Key
}

// knowsID is false for a stub whose id could not be read, and was cut short or derived instead.
func (i Identity) knowsID() bool {
	blank := i.Type == "" && (i.AggregateID == "" || i.AggregateID == i.ID)
	return !blank && len(i.ID) < relay.MaxKeySize && i.ID != outboxrow.StandInID(i.AggregateType, i.AggregateID, i.Type, i.Time)
}
