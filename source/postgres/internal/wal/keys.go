package wal

import (
	"context"
	"slices"

	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Under REPLICA IDENTITY FULL a Relation message marks every column as part of the key, and the WAL has no
// message for DDL. So the checkpoint lists the primary keys that relay has seen, each with the transaction that added it.
// The server sends a new Relation message after any DDL, and the id of the transaction that follows selects the key.

// primaryKey is one that a table had. It has no columns for a time when the table had none.
type primaryKey struct {
	// Columns are in the order of the key's index. A Number is 0 if only the name is known.
	Columns []changes.KnownColumn `json:"columns,omitempty"`
	// Added is the transaction that added the key. The catalog does not say which one dropped a key.
	Added uint64 `json:"added,omitempty"`
	// Seen is the Definition.NextXID at which relay first saw the key. No transaction from there on wrote under an earlier key.
	Seen uint64 `json:"seen,omitempty"`
}

// neverHadOne reports whether the table has had no primary key since the route began to read it.
func (k primaryKey) neverHadOne() bool { return len(k.Columns) == 0 && k.Seen == 0 }

// widen takes the low half of a transaction's id, which is all that the stream gives.
func (k primaryKey) widen(xid uint32) uint64 { return k.Seen + uint64(int32(xid-uint32(k.Seen))) }

// names returns what the key's columns are called in a relation, and false if it lacks one.
func (k primaryKey) names(relation *pgoutput.Relation, numbers []int16) ([]string, bool) {
	var names []string
	for _, column := range k.Columns {
		at := slices.Index(numbers, column.Number)
		if column.Number == 0 {
			at = slices.IndexFunc(relation.Columns, func(other pgoutput.Column) bool { return other.Name == column.Name })
		}
		if at < 0 {
			return nil, false
		}
		names = append(names, relation.Columns[at].Name)
	}
	return names, true
}

// rememberPrimaryKey adds today's primary key to the table's Keys, unless it is the last of them.
func (s *storedTable) rememberPrimaryKey(today changes.Definition) {
	if len(s.Keys) == 0 && len(s.Key) > 0 && len(today.Primary) > 0 {
		// The checkpoint is from a release that stored only the names.
		var first primaryKey
		for _, name := range s.Key {
			first.Columns = append(first.Columns, changes.KnownColumn{Number: today.Number(name), Name: name})
		}
		s.Keys = []primaryKey{first}
	}
	sameNumber := func(column changes.KnownColumn, number int16) bool { return column.Number == number }
	if len(s.Keys) > 0 && slices.EqualFunc(s.Keys[len(s.Keys)-1].Columns, today.Primary, sameNumber) {
		return
	}
	var key primaryKey
	if len(s.Keys) > 0 {
		key.Added, key.Seen = today.PrimaryXID, today.NextXID
	}
	for _, number := range today.Primary {
		key.Columns = append(key.Columns, changes.KnownColumn{Number: number, Name: today.Name(number)})
	}
	s.Keys = append(slices.Clone(s.Keys), key)
}

// describedRelation is a table's latest Relation message.
type describedRelation struct {
	*pgoutput.Relation
	// nextKeyFrom, unless it is nil, is the lowest transaction id to which the table's next key applies without a new Relation message.
	nextKeyFrom *uint32
}

// keyAt returns the primary key that a table had in the current transaction, in the order of its index, and forgets the earlier ones.
// It returns nil if the table had none, or one that relay never saw. The numbers are those of the relation's columns.
func (c *changeCapture) keyAt(relation *pgoutput.Relation, today changes.Definition, stored *storedTable) (key []string, numbers []int16) {
	if len(today.Attributes) > 0 && relation.ID == stored.OID {
		stored.rememberPrimaryKey(today)
	}
	var known []changes.KnownColumn
	for _, key := range stored.Keys {
		known = append(known, key.Columns...)
	}
	numbers = today.Match(relation.Columns, known)
	if relation.ID != stored.OID || len(stored.Keys) == 0 {
		return nil, numbers // The changes are those of an earlier table of the same name.
	}
	before, repeated := c.relations[relation.ID]
	// DDL that left the columns and the name as they were may have dropped the key.
	unexplained := repeated && before.Relation != relation && before.Name == relation.Name && before.Schema == relation.Schema &&
		before.FullIdentity == relation.FullIdentity && slices.Equal(before.Columns, relation.Columns)
	for i := len(stored.Keys) - 1; i > 0; i-- {
		next := stored.Keys[i]
		_, possible := next.names(relation, numbers)
		_, earlierPossible := stored.Keys[i-1].names(relation, numbers)
		// The transaction that replaces a key usually corrects rows first, so its changes keep the earlier key.
		xid := next.widen(c.place.xid)
		began := xid > next.Added || xid == next.Added && !earlierPossible
		if len(next.Columns) == 0 {
			began = xid >= next.Seen || i == 1 && (unexplained || !earlierPossible)
		}
		if possible && began {
			stored.Keys = stored.Keys[i:]
			break
		}
	}
	described := describedRelation{Relation: relation}
	if len(stored.Keys) > 1 {
		// A transaction can get its id before the DDL and write after it. It then comes with the only Relation message for that DDL.
		next := stored.Keys[1]
		described.nextKeyFrom = new(uint32(next.Seen))
		if _, possible := next.names(relation, numbers); !possible {
			described.nextKeyFrom = nil
		} else if next.Added != 0 && (unexplained || next.widen(c.place.xid) == next.Added) {
			described.nextKeyFrom = new(uint32(next.Added + 1))
		}
	}
	c.relations[relation.ID] = described
	key, _ = stored.Keys[0].names(relation, numbers)
	return key, numbers
}

// applyNextKey describes a table again if its next key applies to the current transaction.
func (c *changeCapture) applyNextKey(ctx context.Context, table uint32) error {
	if described := c.relations[table]; described.nextKeyFrom != nil && int32(c.place.xid-*described.nextKeyFrom) >= 0 {
		return c.describe(ctx, described.Relation)
	}
	return nil
}

// keyOrder returns the columns of a change's key in the order of their index, if relay knows it, and else in the table's order.
// The candidates are keys in the order of their indexes.
func keyOrder(key []string, candidates ...[]string) []string {
	for _, candidate := range candidates {
		if len(candidate) == len(key) && !slices.ContainsFunc(key, func(name string) bool { return !slices.Contains(candidate, name) }) {
			return candidate
		}
	}
	return key
}

// pastNames returns the names that today's columns have in a relation whose columns have the given numbers.
func pastNames(names []string, today changes.Definition, relation *pgoutput.Relation, numbers []int16) (past []string) {
	for _, name := range names {
		if at := slices.Index(numbers, today.Number(name)); at >= 0 {
			past = append(past, relation.Columns[at].Name)
		}
	}
	return past
}
