package outbox

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay/format"
)

// Kind groups the types whose values become an event's field in the same way.
type Kind uint8

const (
	// printedKind is every type that is sent as Postgres prints it and that holds no time.
	printedKind Kind = iota
	textKind
	numberKind
	paddedKind
	booleanKind
	byteaKind
	timestamptzKind
	timestampKind
	largeObjectKind
)

// KindOf takes the OID of a type under all its domains. For an array, that is the type of its elements.
func KindOf(base uint32, isArray bool) Kind {
	if isArray && base != pgtype.OIDOID {
		return printedKind
	}
	switch base {
	case pgtype.TextOID, pgtype.VarcharOID:
		return textKind
	case pgtype.Int4OID, pgtype.Int8OID, pgtype.NumericOID, pgtype.Float8OID:
		return numberKind
	case pgtype.BPCharOID:
		return paddedKind
	case pgtype.BoolOID:
		return booleanKind
	case pgtype.ByteaOID:
		return byteaKind
	case pgtype.TimestamptzOID:
		return timestamptzKind
	case pgtype.TimestampOID:
		return timestampKind
	case pgtype.OIDOID:
		return largeObjectKind
	}
	return printedKind
}

func (c Column) kind() Kind { return KindOf(c.Element, c.Element != c.Base) }

// printedSQL is the column as its type's output function prints it, which is what the WAL carries.
// A cast to text gives something else for some types, such as inet, and anyone can define more such casts.
func (c Column) printedSQL() string {
	switch c.Base {
	case pgtype.TextOID, pgtype.VarcharOID, pgtype.JSONOID, pgtype.JSONBOID, pgtype.UUIDOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID:
		return c.SQL + "::text"
	}
	// IS NOT NULL would be false for a composite value that has a NULL field.
	return fmt.Sprintf("CASE WHEN num_nulls(%[1]s) = 0 THEN concat(%[1]s) END", c.SQL)
}

// Conversion turns the values that Postgres prints into an event's fields. Every way of reading an outbox uses it.
type Conversion struct {
	kinds [partCount]Kind
	// Zone is that of a time that names none. Nil is UTC.
	Zone *time.Location
	// Flaw, if set, is why a column cannot be sent, worded to follow the table's name.
	Flaw string

	largeObjects []string
}

// NewConversion takes a function that gives the Kind of a column of the layout.
func NewConversion(layout *Layout, kindOf func(column string) Kind) Conversion {
	var c Conversion
	check := func(column string) {
		if kindOf(column) == largeObjectKind && !slices.Contains(c.largeObjects, column) {
			c.largeObjects = append(c.largeObjects, column)
		}
	}
	for part := ID; part <= CreatedAt; part++ {
		if column := layout.Columns[part]; column != "" {
			if c.kinds[part] = kindOf(column); part != CreatedAt {
				check(column)
			}
		}
	}
	for _, extra := range layout.Extra {
		check(extra.Column)
	}
	c.Flaw = c.largeObjectFlaw("")
	return c
}

// largeObjectFlaw is empty if no column holds a large object. alterTable begins the statement that converts them all.
func (c *Conversion) largeObjectFlaw(alterTable string) string {
	if c.largeObjects == nil {
		return ""
	}
	var names, changes []string
	for _, column := range c.largeObjects {
		name := pgx.Identifier{column}.Sanitize()
		names, changes = append(names, "column "+name), append(changes, fmt.Sprintf("ALTER COLUMN %[1]s TYPE bytea USING lo_get(%[1]s)", name))
	}
	return fmt.Sprintf("has the type oid in %s, which holds the number of a large object and not its content. "+
		"Have the application store the content itself (in Hibernate, remove @Lob), and convert the stored values with `%s%s`. "+
		"If the number is what you want to send, change the type to bigint", strings.Join(names, " and in "), alterTable, strings.Join(changes, ", "))
}

func (t Table) conversion() Conversion {
	c := NewConversion(t.Layout, func(column string) Kind { return t.named(column).kind() })
	c.Zone = t.Zone()
	if c.largeObjects != nil {
		c.Flaw = c.largeObjectFlaw("ALTER TABLE " + t.Name + " ")
	}
	return c
}

// Apply converts all of a row but its time. It does not write to the memory that the row's values had.
func (c *Conversion) Apply(row *Row) (err error) {
	for i, field := range [...]*[]byte{&row.ID, &row.AggregateType, &row.AggregateID, &row.EventType, &row.Payload, &row.Headers} {
		part := ID + Part(i)
		if *field == nil {
			continue
		}
		switch c.kinds[part] {
		case paddedKind:
			*field = (*field)[:len(bytes.TrimRight(*field, " "))]
		case booleanKind:
			if len(*field) == 1 { // A derived id is longer.
				*field = strconv.AppendBool(nil, (*field)[0] == 't')
			}
		case byteaKind:
			content, notHex := DecodeBytea([]byte{}, *field)
			switch {
			case notHex != nil:
				err = fmt.Errorf("its %s cannot be read: %w", part, notHex)
			case part == AggregateID || part == Payload || isPlainText(content) || part == Headers && utf8.Valid(content):
				*field = content
			}
			// Any other value stays in hex, because every sink needs text for an id, a type or a header.
		default:
		}
	}
	return err
}

// isPlainText is false for text that could be taken for another value's hex.
func isPlainText(value []byte) bool {
	return utf8.Valid(value) && !bytes.ContainsFunc(value, unicode.IsControl) && !bytes.HasPrefix(value, []byte(format.HexPrefix))
}

var errNotHex = errors.New("the server did not print a bytea in hex; check that nothing between relay and Postgres changes the setting bytea_output")

// DecodeBytea appends the bytes of a bytea that was printed with bytea_output hex.
func DecodeBytea(buffer, text []byte) ([]byte, error) {
	digits, isHex := bytes.CutPrefix(text, []byte(format.HexPrefix))
	decoded, err := hex.AppendDecode(buffer, digits)
	if !isHex || err != nil {
		return buffer, errNotHex
	}
	return decoded, nil
}
