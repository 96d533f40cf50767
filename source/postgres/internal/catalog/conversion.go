package catalog

import (
	"bytes"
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
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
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

// holdsTime reports whether a column of this kind can say when its row was written.
func (k Kind) holdsTime() bool {
	return k == timestamptzKind || k == timestampKind || k == numberKind || k == textKind || k == paddedKind
}

func (k Kind) needsZone() bool { return k == timestampKind || k == textKind || k == paddedKind }

// Conversion turns the values that Postgres prints into an event's fields. Every way of reading an outbox uses it.
type Conversion struct {
	kinds [outboxrow.PartCount]Kind
	// Zone is that of a time that names none. Nil is UTC.
	Zone *time.Location
	// Problem, if set, is why a column cannot be sent, worded to follow the table's name.
	Problem string

	largeObjects []string
}

// NewConversion takes a function that gives the Kind of a column of the layout.
func NewConversion(layout *outboxrow.Layout, kindOf func(column string) Kind) Conversion {
	var c Conversion
	noteLargeObject := func(column string) {
		if kindOf(column) == largeObjectKind && !slices.Contains(c.largeObjects, column) {
			c.largeObjects = append(c.largeObjects, column)
		}
	}
	for part := outboxrow.ID; part <= outboxrow.CreatedAt; part++ {
		column := layout.Columns[part]
		if column == "" {
			continue
		}
		c.kinds[part] = kindOf(column)
		if part != outboxrow.CreatedAt {
			noteLargeObject(column)
		}
	}
	for _, extra := range layout.Extra {
		noteLargeObject(extra.Column)
	}
	c.Problem = c.largeObjectProblem("")
	return c
}

// largeObjectProblem is empty if no column holds a large object. alterTable begins the statement that converts them all.
func (c *Conversion) largeObjectProblem(alterTable string) string {
	if c.largeObjects == nil {
		return ""
	}
	var names, changes []string
	for _, column := range c.largeObjects {
		name := pgx.Identifier{column}.Sanitize()
		names = append(names, "column "+name)
		changes = append(changes, fmt.Sprintf("ALTER COLUMN %[1]s TYPE bytea USING lo_get(%[1]s)", name))
	}
	return fmt.Sprintf("has the type oid in %s, which holds the number of a large object and not its content. "+
		"Have the application store the content itself (in Hibernate, remove @Lob), and convert the stored values with `%s%s`. "+
		"If the number is what you want to send, change the type to bigint",
		strings.Join(names, " and in "), alterTable, strings.Join(changes, ", "))
}

// Conversion returns the conversion for rows that a query reads from the table.
func (t Table) Conversion() Conversion {
	c := NewConversion(t.Layout, func(column string) Kind { return t.Named(column).kind() })
	c.Zone = t.Zone()
	c.Problem = c.largeObjectProblem("ALTER TABLE " + t.Name + " ")
	return c
}

// KeepPayload makes Apply leave the payload alone, for a query that selects a bytea in binary form.
func (c *Conversion) KeepPayload() { c.kinds[outboxrow.Payload] = printedKind }

// Apply converts all of a row but its time. It does not write to the memory that the row's values had.
func (c *Conversion) Apply(row *outboxrow.Row) (err error) {
	for i, field := range [...]*[]byte{&row.ID, &row.AggregateType, &row.AggregateID, &row.EventType, &row.Payload, &row.Headers} {
		part := outboxrow.ID + outboxrow.Part(i)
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
			content, notHex := pgquery.DecodeBytea([]byte{}, *field)
			switch {
			case notHex != nil:
				err = fmt.Errorf("its %s cannot be read: %w", part, notHex)
			case part == outboxrow.AggregateID, part == outboxrow.Payload, isPlainText(content), part == outboxrow.Headers && utf8.Valid(content):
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

// DropInvalidText is outboxrow.Decoded.DropInvalidText for a row of this conversion.
func (c *Conversion) DropInvalidText(decoded *outboxrow.Decoded) {
	decoded.DropInvalidText(c.kinds[outboxrow.AggregateID] == byteaKind)
}

// NeedsZone reports whether created_at may hold times that name no zone.
func (c *Conversion) NeedsZone() bool { return c.kinds[outboxrow.CreatedAt].needsZone() }

// longestTime is more bytes than any time has as text.
const longestTime = 64

// SetTime takes created_at as Postgres prints it. If that is no time, the row's Time is zero.
func (c *Conversion) SetTime(row *outboxrow.Row, text []byte) {
	switch kind := c.kinds[outboxrow.CreatedAt]; {
	case !kind.holdsTime() || text == nil:
	case kind == timestamptzKind || kind == timestampKind:
		c.setTimestamp(row, parsePrinted(text))
	default:
		text = bytes.TrimRight(text, " ")
		if len(text) < longestTime {
			row.Time = outboxrow.ParseTime(string(text), c.Zone)
		}
	}
}

// setTimestamp takes a timestamptz, or a timestamp that was read as if it were in UTC.
func (c *Conversion) setTimestamp(row *outboxrow.Row, value time.Time) {
	row.Time = value
	if c.Zone != nil && c.kinds[outboxrow.CreatedAt] == timestampKind && outboxrow.UsableTime(value) {
		row.Time = outboxrow.InZone(value, c.Zone)
		row.ZoneOffset = value.Sub(row.Time)
	}
}

// SetSelectedTime is SetTime for the result of TimeValueSQL, in binary form.
func (c *Conversion) SetSelectedTime(row *outboxrow.Row, value []byte) {
	if kind := c.kinds[outboxrow.CreatedAt]; kind == timestamptzKind || kind == timestampKind || !kind.holdsTime() {
		c.setTimestamp(row, pgquery.Timestamp(value))
	} else {
		c.SetTime(row, value)
	}
}

// parsePrinted respells a timestamp in RFC 3339, for which Go has a much faster parser.
func parsePrinted(text []byte) (parsed time.Time) {
	date, clock, _ := bytes.Cut(bytes.TrimSuffix(text, []byte("+00")), []byte(" "))
	var buffer [len(time.RFC3339Nano)]byte
	if parsed.UnmarshalText(append(append(append(append(buffer[:0], date...), 'T'), clock...), 'Z')) != nil {
		return time.Time{}
	}
	return parsed
}
