package capture

import (
	"slices"

	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Under REPLICA IDENTITY FULL a Relation message marks every column as part of the key, and the WAL has no
// message for DDL. So the checkpoint lists the primary keys that relay has seen, each with the transaction that added it.
// The server sends a new Relation message after any DDL, and the id of the transaction that follows selects the key.

// neverHadPrimaryKey reports whether a table whose first stored key this is has had none since the route began to read it.
func neverHadPrimaryKey(first position.PrimaryKey) bool {
	return len(first.Columns) == 0 && first.Seen == 0
}

// widen returns the full id of a transaction near the one at which a key was seen. The stream gives only the low half.
func widen(xid uint32, key position.PrimaryKey) uint64 {
	return mvcc.Snapshot{Xmax: key.Seen}.Widen(xid)
}

// keyNames returns what a key's columns are called in a relation whose columns have these numbers, and false if it lacks one.
func keyNames(key position.PrimaryKey, relation *pgoutput.Relation, numbers []int16) ([]string, bool) {
	var names []string
	for _, column := range key.Columns {
		i := slices.Index(numbers, column.Number)
		if column.Number == 0 {
			i = slices.IndexFunc(relation.Columns, func(other pgoutput.Column) bool { return other.Name == column.Name })
		}
		if i < 0 {
			return nil, false
		}
		names = append(names, relation.Columns[i].Name)
	}
	return names, true
}

// describedRelation is a table's latest Relation message.
type describedRelation struct {
	relation *pgoutput.Relation
	// nextKeyFrom, unless it is nil, is the lowest transaction id to which the table's next key applies without a new Relation message.
	nextKeyFrom *uint32
}

func (d describedRelation) hasNextKeyAt(xid uint32) bool {
	return d.nextKeyFrom != nil && int32(xid-*d.nextKeyFrom) >= 0
}

// repeatedBy reports whether a new Relation message says the same. The DDL that caused such a message may have dropped the key.
func (d describedRelation) repeatedBy(next *pgoutput.Relation) bool {
	last := d.relation
	return last != nil && last != next && last.Name == next.Name && last.Schema == next.Schema &&
		last.FullIdentity == next.FullIdentity && slices.Equal(last.Columns, next.Columns)
}

// primaryKeyAt returns the primary key that a table had in a transaction, in the order of its index, and forgets the earlier keys.
// The key is nil if the table had none, or one that relay never saw. It also returns the numbers of the relation's columns.
func (c *Changes) primaryKeyAt(
	xid uint32, relation *pgoutput.Relation, today changes.Definition, stored *position.Table,
) (key []string, numbers []int16) {
	if len(today.Attributes) > 0 && relation.ID == stored.OID {
		stored.RememberPrimaryKey(today)
	}
	var known []changes.KnownColumn
	for _, key := range stored.Keys {
		known = append(known, key.Columns...)
	}
	numbers = today.Match(relation.Columns, known)
	if relation.ID != stored.OID || len(stored.Keys) == 0 {
		return nil, numbers // The changes are those of an earlier table of the same name.
	}
	fits := func(key position.PrimaryKey) bool {
		_, hasColumns := keyNames(key, relation, numbers)
		return hasColumns
	}
	repeated := c.relations[relation.ID].repeatedBy(relation)
	for i := len(stored.Keys) - 1; i > 0; i-- {
		next := stored.Keys[i]
		earlierFits := fits(stored.Keys[i-1])
		// The transaction that replaces a key usually corrects rows first, so its changes keep the earlier key.
		fullXID := widen(xid, next)
		applies := fullXID > next.Added || fullXID == next.Added && !earlierFits
		if len(next.Columns) == 0 {
			applies = fullXID >= next.Seen || i == 1 && (repeated || !earlierFits)
		}
		if applies && fits(next) {
			stored.Keys = stored.Keys[i:]
			break
		}
	}
	described := describedRelation{relation: relation}
	if len(stored.Keys) > 1 && fits(stored.Keys[1]) {
		// A transaction can get its id before the DDL and write after it. It then comes with the only Relation message for that DDL.
		next := stored.Keys[1]
		described.nextKeyFrom = new(uint32(next.Seen))
		if next.Added != 0 && (repeated || widen(xid, next) == next.Added) {
			described.nextKeyFrom = new(uint32(next.Added + 1))
		}
	}
	c.relations[relation.ID] = described
	key, _ = keyNames(stored.Keys[0], relation, numbers)
	return key, numbers
}

// keyOrder returns the columns of a change's key in the order of their index, if relay knows it, and else in the table's order.
// The candidates are keys in the order of their indexes.
func keyOrder(key []string, candidates ...[]string) []string {
	for _, candidate := range candidates {
		if len(candidate) == len(key) && containsAll(candidate, key) {
			return candidate
		}
	}
	return key
}

func containsAll(names, wanted []string) bool {
	return !slices.ContainsFunc(wanted, func(name string) bool { return !slices.Contains(names, name) })
}

// pastNames returns the names that today's columns have in a relation whose columns have the given numbers.
func pastNames(names []string, today changes.Definition, relation *pgoutput.Relation, numbers []int16) (past []string) {
	for _, name := range names {
		if i := slices.Index(numbers, today.Number(name)); i >= 0 {
			past = append(past, relation.Columns[i].Name)
		}
	}
	return past
}
