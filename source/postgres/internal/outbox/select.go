package outbox

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Select describes a query for events.
type Select struct {
	// Lead are expressions that come first in each row, before the event's own values.
	Lead []string
	// Identity is a text from which a row without an id gets one.
	Identity string
	// Rest follows the table's name. It must have a LIMIT or an OFFSET, which keeps the planner from repeating the conversions to text.
	Rest string
	// Raw selects text in the database's encoding, for a row that Postgres cannot send as UTF-8. See Statement.Transcode.
	Raw bool
}

// Statement is a Select for one table. Querier.Select runs it, and Decode reads its rows, one at a time.
type Statement struct {
	sql    string
	layout *Layout
	limit  int

	conversion Conversion
	// notUTF8 is set by Transcode.
	notUTF8 bool
	// uuid is where to print an id that comes in binary form, and is otherwise nil.
	uuid *[36]byte
	// binary asks for a binary cursor, since a bytea is twice as long as text.
	binary bool
	// manyRows keeps the statement from being prepared. EXECUTE copies its result, which costs more than planning does.
	manyRows bool
	// writes is for a statement with a small result, whose commit must wait for the disk.
	writes bool
}

// In a row of a Statement, the time and the largest size come between the Lead and the values.
const firstValue = 2

// The places of some values.
const idAt, payloadAt, headersAt, firstExtra = 0, 4, 5, 6

// unreadHeaders is selected in place of headers that are too large, to tell them from NULL.
const unreadHeaders = "?"

// Statement leaves out any value of more than limit bytes.
func (t Table) Statement(query Select, limit int) Statement {
	text := func(part Part) string {
		if t.Has(part) {
			return t.Column(part).printedSQL()
		}
		return "NULL::text"
	}
	id, written, payload := text(ID), "now()", text(Payload)
	created := t.Column(CreatedAt)
	if created.kind() == timestamptzKind {
		written = "coalesce(" + created.SQL + ", now())"
	} else if created.kind().holdsTime() {
		written = created.timeValueSQL()
	}
	// Row.Event would derive an id from the time, which must then be the same on every read.
	derivesID := !created.IsTimestamp() && created.Type != "bigint" || !created.NotNull || !t.Has(ID)
	if derivesID {
		id = t.Column(ID).orDerivedSQL(id, query.Identity)
	}
	values := []string{id, text(AggregateType), text(AggregateID), text(EventType), payload, text(Headers)}
	for _, extra := range t.Layout.Extra {
		values = append(values, t.named(extra.Column).printedSQL())
	}
	statement := Statement{layout: t.Layout, limit: limit, conversion: t.conversion(), binary: t.Column(Payload).kind() == byteaKind}
	if statement.binary {
		// The payload arrives as bytes, and needs no conversion.
		values[payloadAt], statement.conversion.kinds[Payload] = t.Column(Payload).SQL, printedKind
	}
	// A uuid needs no cast to text, and no check of its size.
	if t.Column(ID).Type == "uuid" && !derivesID && !query.Raw {
		values[idAt], statement.uuid = t.Column(ID).SQL, new([36]byte)
	}
	var inner, outer, sizes, bounded []string
	for i, expression := range query.Lead {
		inner, outer = append(inner, fmt.Sprintf("%s AS lead%d", expression, i)), append(outer, fmt.Sprintf("lead%d", i))
	}
	for i, expression := range values {
		if i == idAt && statement.uuid != nil {
			inner, bounded = append(inner, expression+" AS id"), append(bounded, "id")
			continue
		}
		leftOut := "NULL" // of the value's own type, which may be bytea
		if i == headersAt && t.Has(Headers) {
			leftOut = Literal(unreadHeaders)
		}
		if query.Raw && (i != payloadAt || !statement.binary) {
			expression = "convert_to(" + expression + ", getdatabaseencoding())"
		}
		inner, sizes = append(inner, fmt.Sprintf("%s AS value%d", expression, i)), append(sizes, fmt.Sprintf("octet_length(value%d)", i))
		bounded = append(bounded, fmt.Sprintf("CASE WHEN octet_length(value%[1]d) > %[2]d THEN %[3]s ELSE value%[1]d END", i, limit, leftOut))
	}
	outer = append(outer, "written", "greatest("+strings.Join(sizes, ", ")+")")
	statement.sql = fmt.Sprintf("SELECT %s FROM (SELECT %s, %s AS written FROM %s AS source %s) page",
		strings.Join(slices.Concat(outer, bounded), ", "), strings.Join(inner, ", "), written, t.Name, query.Rest)
	return statement
}

// orDerivedSQL is the printed id, or one that is derived from the identity if the id is NULL or empty.
func (c Column) orDerivedSQL(printed, identity string) string {
	derived, empty := "md5("+identity+")::uuid::text", ""
	switch c.kind() {
	case byteaKind:
		derived, empty = "convert_to("+derived+", 'UTF8')::text", format.HexPrefix
	case paddedKind:
		printed = c.SQL + "::text"
	default:
	}
	return fmt.Sprintf("coalesce(nullif(%s, %s), %s)", printed, Literal(empty), derived)
}

// InOrder names a column in the ORDER BY of a Select's Rest, where a bare name could mean one of the results.
func (c Column) InOrder() string { return "source." + c.SQL }

// Decode takes the values that follow a Select's Lead. With an error, the event is only good for a stub.
func (s *Statement) Decode(values [][]byte, sequence []byte, mark relay.Mark) (*relay.Event, error) {
	row := Row{ID: values[2], AggregateType: values[3], AggregateID: values[4], EventType: values[5], Payload: values[6], Headers: values[7]}
	largest := 0
	if values[1] != nil {
		largest = int(binary.BigEndian.Uint32(values[1]))
	}
	if largest > s.limit && string(row.Headers) == unreadHeaders {
		row.Headers, row.HeadersUnread = nil, true
	}
	if s.uuid != nil && len(row.ID) == 16 {
		row.ID = appendUUID(s.uuid[:0], row.ID)
	}
	s.conversion.setSelectedTime(&row, values[0])
	conversionErr := s.conversion.Apply(&row)
	event, err := s.layout.Event(&row, values[firstValue+firstExtra:], sequence, mark)
	if err = cmp.Or(conversionErr, err); s.notUTF8 {
		s.conversion.DropBadText(event)
		err = ErrNotUTF8
	}
	if size := max(event.Size()-relay.SequenceSize, largest); size > s.limit {
		err = TooLarge(size, s.limit)
	}
	return event, err
}

func appendUUID(text, id []byte) []byte {
	for _, group := range [...][]byte{id[:4], id[4:6], id[6:8], id[8:10]} {
		text = append(hex.AppendEncode(text, group), '-')
	}
	return hex.AppendEncode(text, id[10:])
}

// Int64 reads a bigint in binary form.
func Int64(value []byte) int64 { return int64(binary.BigEndian.Uint64(value)) }

// timestamp reads a timestamptz in binary form. NULL and infinity give the zero time.
func timestamp(value []byte) time.Time {
	if value == nil || Int64(value) == math.MaxInt64 || Int64(value) == math.MinInt64 {
		return time.Time{}
	}
	return pgoutput.Time(Int64(value))
}
