package position

import (
	"maps"
	"slices"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Table is what a position keeps of a published table.
type Table struct {
	Name string `json:"name"`
	OID  uint32 `json:"oid"`
	// Relation is the schema and name that the config's name stands for today.
	Relation [2]string `json:"-"`
	// Member is the OID of the table's row in pg_publication_rel, which changes if the table ever left the publication.
	Member uint32 `json:"member"`
	// Key and Excluded are stored because a renamed column shows in the catalog before it shows in the stream.
	Key      []string           `json:"key,omitempty"`
	Excluded map[string][]int16 `json:"excluded,omitempty"`
	// KeyNumbers are the numbers of the Key's columns, if the table has include_columns.
	KeyNumbers []int16 `json:"key_numbers,omitempty"`
	// Pending is set until a snapshot has sent the table's rows.
	Pending bool `json:"pending,omitempty"`
	TableHistory
	// StreamedAfter is for a pending table without a key. It is a snapshot, and the stream has every transaction that it does not see.
	StreamedAfter string `json:"streamed_after,omitempty"`
	// Truncated is set once one of those transactions has truncated the table.
	Truncated bool `json:"truncated,omitempty"`
}

// TableHistory is the part of a table's definition that the catalog may have lost by the time that a change is read.
// Copies of a plan share its slices and maps, so they are replaced and never changed in place.
type TableHistory struct {
	// Keys has the primary key at the position, and then the later ones that relay has seen.
	Keys  []PrimaryKey        `json:"keys,omitempty"`
	Types changes.StoredTypes `json:"types,omitempty"`
	// Fields has, by outboxrow.Field.Key, the columns of an outbox that the route has read that field from, latest first.
	Fields map[string][]changes.KnownColumn `json:"fields,omitempty"`
}

// PrimaryKey is a key that a table had. It has no columns for a time when the table had none.
type PrimaryKey struct {
	// Columns are in the order of the key's index. A Number is 0 if only the name is known.
	Columns []changes.KnownColumn `json:"columns,omitempty"`
	// Added is the transaction that added the key. The catalog does not say which transaction dropped a key.
	Added uint64 `json:"added,omitempty"`
	// Seen is the Definition.NextXID at which relay first saw the key. No transaction from there on wrote under an earlier key.
	Seen uint64 `json:"seen,omitempty"`
}

// AwaitsKeylessSnapshot reports whether the table has no key, and its rows have yet to be sent.
func (t *Table) AwaitsKeylessSnapshot() bool { return t.Pending && len(t.Key) == 0 }

// RememberPrimaryKey adds today's primary key to Keys, unless it is the last of them.
func (t *Table) RememberPrimaryKey(today changes.Definition) {
	if len(t.Keys) == 0 && len(t.Key) > 0 && len(today.Primary) > 0 {
		// The checkpoint is from a release that stored only the names.
		var first PrimaryKey
		for _, name := range t.Key {
			first.Columns = append(first.Columns, changes.KnownColumn{Number: today.Number(name), Name: name})
		}
		t.Keys = []PrimaryKey{first}
	}
	var key PrimaryKey
	if len(t.Keys) > 0 {
		sameNumber := func(column changes.KnownColumn, number int16) bool { return column.Number == number }
		if slices.EqualFunc(t.Keys[len(t.Keys)-1].Columns, today.Primary, sameNumber) {
			return
		}
		key = PrimaryKey{Added: today.PrimaryXID, Seen: today.NextXID}
	}
	for _, number := range today.Primary {
		key.Columns = append(key.Columns, changes.KnownColumn{Number: number, Name: today.Name(number)})
	}
	t.Keys = append(slices.Clone(t.Keys), key)
}

// RememberFields adds today's column for each field to the history of an outbox that fits the config.
func (t *Table) RememberFields(today []outboxrow.Field) {
	const maxPerField = 8
	fields := map[string][]changes.KnownColumn{}
	maps.Copy(fields, t.Fields)
	for _, field := range today {
		if field.Number == 0 {
			continue
		}
		column := changes.KnownColumn{Number: field.Number, Name: field.Name}
		earlier := slices.DeleteFunc(slices.Clone(fields[field.Key]), func(other changes.KnownColumn) bool { return other == column })
		fields[field.Key] = append([]changes.KnownColumn{column}, earlier[:min(len(earlier), maxPerField-1)]...)
	}
	t.Fields = fields
}

// Tables are a plan's, in the config's order.
type Tables []Table

// IndexOfOID returns -1 if no table has the OID.
func (t Tables) IndexOfOID(oid uint32) int {
	return slices.IndexFunc(t, func(table Table) bool { return table.OID == oid })
}

// IndexOfRelation returns the table that a Relation message describes, or -1. It also matches
// by name, because after a reset the slot may still have changes of an earlier table of that name.
func (t Tables) IndexOfRelation(relation *pgoutput.Relation) int {
	if i := t.IndexOfOID(relation.ID); i >= 0 {
		return i
	}
	return slices.IndexFunc(t, func(table Table) bool { return table.Relation == [2]string{relation.Schema, relation.Name} })
}

// FirstPending returns the first table that awaits its snapshot, or -1.
func (t Tables) FirstPending() int {
	return slices.IndexFunc(t, func(table Table) bool { return table.Pending })
}

// TableEditor is how the parts of an open reader reach the position's tables. It tells the reader when to encode its plan again.
type TableEditor struct {
	// All is only for reading.
	All Tables
	// Edited is set by Edit, and cleared by the reader.
	Edited bool
}

// Edit returns a table for the caller to change.
func (e *TableEditor) Edit(index int) *Table {
	e.Edited = true
	return &e.All[index]
}
