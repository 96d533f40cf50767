package catalog

import (
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay/format"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// Column is one of a table's columns. The zero value stands for a column that the table lacks.
type Column struct {
	Name string
	// Number is its attnum, which a rename keeps.
	Number int16
	// SQL is the name, quoted if it has to be.
	SQL string
	// Type is that under any domain, without modifiers.
	Type string
	// Base is the OID of Type. Element is that of an array's elements under their domains, and otherwise Base.
	Base, Element uint32
	NotNull       bool
	// Indexed is set if it leads a whole index, and Unique if it has a unique one to itself.
	Indexed, Unique bool
	Default         string
	// DomainDefault applies if the column has no Default.
	DomainDefault string
	// Generated is set for GENERATED ALWAYS AS IDENTITY, which takes no value from a writer.
	Generated bool
	// Sequence is nil unless the column's default draws from one.
	Sequence *Sequence

	// zone is set only for created_at.
	zone zone
}

// Sequence is what a column draws its numbers from.
type Sequence struct {
	Name             string
	Cache, Increment int64
	// Ascending is set if it can neither fall nor be negative.
	Ascending bool
	// Last is the last number that it gave out, or nil if relay may not read it. If it
	// steps by more than 1, that is the end of the block that an ORM may make of the number.
	Last     *int64
	Readable bool
	// File is its relfilenode, which ALTER SEQUENCE changes and setval does not.
	File uint32

	// from is a FROM item with the sequence's last_value and is_called.
	from string
}

// LastSQL selects the sequence's Last. It needs a Readable sequence.
func (s *Sequence) LastSQL() string {
	return fmt.Sprintf(`SELECT CASE WHEN is_called THEN least(last_value::numeric + %d - 1, 9223372036854775807)::bigint
		ELSE last_value - 1 END FROM %s`, max(1, s.Increment), s.from)
}

// FirstColumn returns the first column that fits, or the zero value.
func FirstColumn(columns []Column, fits func(Column) bool) Column {
	if at := slices.IndexFunc(columns, fits); at >= 0 {
		return columns[at]
	}
	return Column{}
}

// IsInteger reports whether the column's values all fit a bigint.
func (c Column) IsInteger() bool {
	return c.Type == "bigint" || c.Type == "integer" || c.Type == "smallint"
}

// IsTimestamp reports whether the column is one, with or without a time zone.
func (c Column) IsTimestamp() bool {
	return c.Type == "timestamp with time zone" || c.Type == "timestamp without time zone"
}

// IsSerial reports whether every row gets an integer in the column from a sequence.
func (c Column) IsSerial() bool { return c.IsInteger() && c.NotNull && c.Sequence != nil }

// Countable reports whether the column's numbers come one by one from a sequence, so that a missing number can be noticed.
func (c Column) Countable() bool { return c.Sequence != nil && c.Sequence.Increment == 1 }

// IsBytea reports whether the column holds bytes.
func (c Column) IsBytea() bool { return c.kind() == byteaKind }

// HoldsTime reports whether the column's type can say when a row was written.
func (c Column) HoldsTime() bool { return c.kind().holdsTime() }

func (c Column) kind() Kind { return KindOf(c.Element, c.Element != c.Base) }

// PrintedSQL is the column as its type's output function prints it, which is what the WAL carries.
// A cast to text gives something else for some types, such as inet, and anyone can define more such casts.
func (c Column) PrintedSQL() string {
	switch c.Base {
	case pgtype.TextOID, pgtype.VarcharOID, pgtype.JSONOID, pgtype.JSONBOID, pgtype.UUIDOID,
		pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID:
		return c.SQL + "::text"
	}
	// IS NOT NULL would be false for a composite value that has a NULL field.
	return fmt.Sprintf("CASE WHEN num_nulls(%[1]s) = 0 THEN concat(%[1]s) END", c.SQL)
}

// OrDerivedSQL is the printed id, or one that is derived from the identity if the id is NULL or empty.
func (c Column) OrDerivedSQL(printed, identity string) string {
	derived := "md5(" + identity + ")::uuid::text"
	empty := ""
	switch c.kind() {
	case byteaKind:
		derived = "convert_to(" + derived + ", 'UTF8')::text"
		empty = format.HexPrefix
	case paddedKind:
		printed = c.SQL + "::text"
	default:
	}
	return fmt.Sprintf("coalesce(nullif(%s, %s), %s)", printed, pgquery.Literal(empty), derived)
}

// InOrder names the column in the ORDER BY of a query that calls the table "source". A bare name could mean one of the results.
func (c Column) InOrder() string { return "source." + c.SQL }

// AsUTCSQL is a timestamp column as a timestamptz. It takes one without a zone as UTC, which keeps the column's order.
func (c Column) AsUTCSQL() string {
	if c.kind() == timestampKind {
		return "(" + c.SQL + " AT TIME ZONE 'UTC')"
	}
	return c.SQL
}

// TimeSQL is the column as a timestamptz for comparisons in SQL, or "" if Postgres cannot safely read it as one.
// No value makes the expression fail.
func (c Column) TimeSQL() string {
	switch {
	case c.kind() == timestampKind && c.zone.location != nil:
		return fmt.Sprintf("(CASE WHEN %[1]s BETWEEN '0001-01-01' AND '9999-12-31' THEN %[1]s AT TIME ZONE %[2]s ELSE %[3]s END)",
			c.SQL, c.zone.sql, c.AsUTCSQL())
	case c.IsTimestamp():
		return c.AsUTCSQL()
	case c.kind() != numberKind:
		return ""
	}
	sql := fmt.Sprintf("(CASE WHEN %s IS NULL THEN NULL", c.SQL)
	for _, unit := range outboxrow.EpochUnits {
		sql += fmt.Sprintf(" WHEN %[1]s > -%[2]d AND %[1]s < %[2]d THEN to_timestamp((%[1]s::numeric - %[3]d) / %[4]d)",
			c.SQL, unit.Below, unit.Epoch, unit.PerSecond)
	}
	return sql + " ELSE timestamptz 'infinity' END)"
}

// TimeValueSQL selects the column for Conversion.SetSelectedTime.
func (c Column) TimeValueSQL() string {
	switch kind := c.kind(); {
	case c.IsTimestamp():
		return c.AsUTCSQL()
	case kind == numberKind:
		return c.SQL + "::text"
	case kind.holdsTime():
		// As a bytea, so that a byte that is not UTF-8 cannot fail the query.
		return fmt.Sprintf("convert_to(left(rtrim(%s::text), %d), getdatabaseencoding())", c.SQL, longestTime)
	}
	return "NULL::timestamptz"
}

// WrittenSQL is TimeValueSQL for an event's time. A row that has no time gets the time of reading.
func (c Column) WrittenSQL() string {
	switch {
	case c.kind() == timestamptzKind:
		return "coalesce(" + c.SQL + ", now())"
	case c.HoldsTime():
		return c.TimeValueSQL()
	}
	return "now()"
}
