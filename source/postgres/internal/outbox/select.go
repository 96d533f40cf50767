package outbox

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/wire"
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
	// Blank leaves all text out, for a row that Postgres cannot send as UTF-8.
	Blank bool
}

// Statement is a Select for one table. Querier.Select runs it, and Decode reads its rows, one at a time.
type Statement struct {
	sql    string
	layout *Layout
	limit  int
	// uuid is where to print an id that comes in binary form, and is otherwise nil.
	uuid *[36]byte
	// binary asks for a binary cursor, since a bytea is twice as long as text.
	binary bool
	// manyRows keeps the statement from being prepared. EXECUTE copies its result, which costs more than planning does.
	manyRows bool
	// writes is for a statement with a small result, whose commit must wait for the disk.
	writes bool
}

// Statement leaves out any value of more than limit bytes.
func (t Table) Statement(query Select, limit int) Statement {
	text := func(part Part) string {
		if t.Has(part) {
			return t.Column(part).SQL + "::text"
		}
		return "NULL::text"
	}
	id, written, payload := text(ID), "now()", text(Payload)
	created := t.Column(CreatedAt)
	if created.TimeSQL() != "" {
		written = "coalesce(" + created.TimeSQL() + ", now())"
	}
	// Row.Event would derive an id from the time, which must then be the same on every read.
	derivesID := created.TimeSQL() == "" || !created.NotNull || !t.Has(ID)
	if derivesID {
		id = fmt.Sprintf("coalesce(nullif(%s, ''), md5(%s)::uuid::text)", id, query.Identity)
	}
	values := []string{id, text(AggregateType), text(AggregateID), text(EventType), payload, text(Headers)}
	const idAt, payloadAt, headersAt = 0, 4, 5
	for _, extra := range t.Layout.Extra {
		// Unlike a cast, concat prints a value as the WAL does.
		values = append(values, fmt.Sprintf("CASE WHEN %[1]s IS NOT NULL THEN concat(%[1]s) END", t.named(extra.Column).SQL))
	}
	statement := Statement{layout: t.Layout, limit: limit, binary: t.Column(Payload).Type == "bytea"}
	if statement.binary {
		values[payloadAt] = t.Column(Payload).SQL
	}
	// A uuid needs no cast to text, and no check of its size.
	if t.Column(ID).Type == "uuid" && !derivesID && !query.Blank {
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
			leftOut = Literal(UnreadHeaders)
		}
		if query.Blank {
			expression = leftOut + "::text"
		}
		inner, sizes = append(inner, fmt.Sprintf("%s AS value%d", expression, i)), append(sizes, fmt.Sprintf("octet_length(value%d)", i))
		bounded = append(bounded, fmt.Sprintf("CASE WHEN octet_length(value%[1]d) > %[2]d THEN %[3]s ELSE value%[1]d END", i, limit, leftOut))
	}
	outer = append(outer, "written", "greatest("+strings.Join(sizes, ", ")+")")
	statement.sql = fmt.Sprintf("SELECT %s FROM (SELECT %s, %s AS written FROM %s AS source %s) page",
		strings.Join(slices.Concat(outer, bounded), ", "), strings.Join(inner, ", "), written, t.Name, query.Rest)
	return statement
}

// InOrder names a column in the ORDER BY of a Select's Rest, where a bare name could mean one of the results.
func (c Column) InOrder() string { return "source." + c.SQL }

// Decode takes the values that follow a Select's Lead. With an error, the event is only good for a stub.
func (s *Statement) Decode(values [][]byte, sequence []byte, mark relay.Mark) (*relay.Event, error) {
	row := Row{
		Time: timestamp(values[0]),
		ID:   values[2], AggregateType: values[3], AggregateID: values[4], EventType: values[5], Payload: values[6], Headers: values[7],
	}
	if s.uuid != nil && len(row.ID) == 16 {
		row.ID = appendUUID(s.uuid[:0], row.ID)
	}
	event, err := s.layout.Event(&row, values[8:], sequence, mark)
	size := event.Size() - wire.SequenceSize
	if values[1] != nil {
		size = max(size, int(binary.BigEndian.Uint32(values[1])))
	}
	if size > s.limit {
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
