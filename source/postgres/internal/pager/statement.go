package pager

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// Select describes a query for events.
type Select struct {
	// Lead are expressions that come first in each row, before the event's own values.
	Lead []string
	// Identity is an expression that tells the rows apart. A row without an id gets one from it.
	Identity string
	// Rest follows the table's name. It must have a LIMIT or an OFFSET, which keeps the planner from repeating the conversions to text.
	Rest string
}

// Statement is a Select for one table. It decodes its rows one at a time.
type Statement struct {
	query      pgquery.Query
	layout     *outboxrow.Layout
	conversion catalog.Conversion
	// limit is the size past which a value is not loaded.
	limit int
	// notUTF8 is set by transcode.
	notUTF8 bool
	// uuid is where to print an id that comes in binary form, and is otherwise nil.
	uuid *[36]byte
}

// In a row of a Statement, the time and the largest size come between the Lead and the values.
const firstValue = 2

// The indexes of some values.
const idAt, payloadAt, headersAt, firstExtra = 0, 4, 5, 6

// unreadHeaders is selected in place of headers that are too large, to tell them from NULL.
const unreadHeaders = "?"

// newStatement leaves out any value of more than limit bytes. With raw, it selects text in the database's encoding; see transcode.
func newStatement(t catalog.Table, query Select, limit int, raw bool) *Statement {
	s := &Statement{layout: t.Layout, limit: limit, conversion: t.Conversion()}
	var values []string
	for part := outboxrow.ID; part <= outboxrow.Headers; part++ {
		value := "NULL::text"
		if t.Has(part) {
			value = t.Column(part).PrintedSQL()
		}
		values = append(values, value)
	}
	for _, extra := range t.Layout.Extra {
		values = append(values, t.Named(extra.Column).PrintedSQL())
	}
	id, created, payload := t.Column(outboxrow.ID), t.Column(outboxrow.CreatedAt), t.Column(outboxrow.Payload)
	switch {
	// Row.Decode would derive a missing id from the time, which must then be the same on every read.
	case !created.IsTimestamp() && created.Type != "bigint" || !created.NotNull || id.Name == "":
		// The identity has names and not OIDs, which a restore would change.
		identity := "current_database()::text || " + pgquery.Literal("/"+t.Name+"/") + " || " + query.Identity
		values[idAt] = id.OrDerivedSQL(values[idAt], identity)
	// A uuid needs no cast to text, and no check of its size.
	case id.Type == "uuid" && !raw:
		values[idAt] = id.SQL
		s.uuid = new([36]byte)
	}
	if payload.IsBytea() {
		s.query.Binary = true
		s.conversion.KeepPayload()
		values[payloadAt] = payload.SQL
	}

	var inner, outer, sizes, bounded []string
	for i, expression := range query.Lead {
		inner = append(inner, fmt.Sprintf("%s AS lead%d", expression, i))
		outer = append(outer, fmt.Sprintf("lead%d", i))
	}
	for i, expression := range values {
		if i == idAt && s.uuid != nil {
			inner = append(inner, expression+" AS id")
			bounded = append(bounded, "id")
			continue
		}
		leftOut := "NULL" // of the value's own type, which may be bytea
		if i == headersAt && t.Has(outboxrow.Headers) {
			leftOut = pgquery.Literal(unreadHeaders)
		}
		if raw && (i != payloadAt || !s.query.Binary) {
			expression = "convert_to(" + expression + ", getdatabaseencoding())"
		}
		inner = append(inner, fmt.Sprintf("%s AS value%d", expression, i))
		sizes = append(sizes, fmt.Sprintf("octet_length(value%d)", i))
		bounded = append(bounded, fmt.Sprintf("CASE WHEN octet_length(value%[1]d) > %[2]d THEN %[3]s ELSE value%[1]d END", i, limit, leftOut))
	}
	outer = append(outer, "written", "greatest("+strings.Join(sizes, ", ")+")")
	s.query.SameColumnsSQL = t.SameColumnsSQL()
	s.query.SQL = fmt.Sprintf("SELECT %s FROM (SELECT %s, %s AS written FROM %s AS source %s) page",
		strings.Join(slices.Concat(outer, bounded), ", "), strings.Join(inner, ", "), created.WrittenSQL(), t.Name, query.Rest)
	return s
}

// transcode converts to UTF-8 the values of a raw statement that follow its Lead.
func (s *Statement) transcode(ctx context.Context, table catalog.Table, values [][]byte) (err error) {
	transcoder := pgquery.Transcoder{DB: table.Session.DB, Timeout: table.Session.Timeout, Encoding: table.Encoding}
	for i := firstValue; i < len(values) && err == nil; i++ {
		if i != firstValue+payloadAt || !s.query.Binary {
			values[i], err = transcoder.ToUTF8(ctx, values[i])
			s.notUTF8 = s.notUTF8 || !utf8.Valid(values[i])
		}
	}
	return err
}

// Decode takes the values that follow a Select's Lead.
func (s *Statement) Decode(values [][]byte, sequence []byte, mark relay.Mark) outboxrow.Decoded {
	row := outboxrow.Row{
		ID: values[2], AggregateType: values[3], AggregateID: values[4], EventType: values[5], Payload: values[6], Headers: values[7],
	}
	largest := 0
	if values[1] != nil {
		largest = int(binary.BigEndian.Uint32(values[1]))
	}
	if largest > s.limit && string(row.Headers) == unreadHeaders {
		row.Headers = nil
		row.HeadersUnread = true
	}
	if s.uuid != nil && len(row.ID) == 16 {
		row.ID = appendUUID(s.uuid[:0], row.ID)
	}
	s.conversion.SetSelectedTime(&row, values[0])
	conversionErr := s.conversion.Apply(&row)
	decoded := s.layout.Decode(&row, values[firstValue+firstExtra:], sequence, mark)
	decoded.Err = cmp.Or(conversionErr, decoded.Err)
	if s.notUTF8 {
		s.conversion.DropInvalidText(&decoded)
	}
	if size := max(decoded.Event.Size()-relay.SequenceSize, largest); size > s.limit {
		decoded.Err = outboxrow.TooLarge(size, s.limit)
	}
	return decoded
}

func appendUUID(text, id []byte) []byte {
	for _, group := range [...][]byte{id[:4], id[4:6], id[6:8], id[8:10]} {
		text = append(hex.AppendEncode(text, group), '-')
	}
	return hex.AppendEncode(text, id[10:])
}

// Stub returns the stub of a row that could not be decoded. Its Ref is the row's key, and its error begins with the row's name.
func Stub(decoded outboxrow.Decoded, key, rowName string) *relay.Event {
	decoded.Err = fmt.Errorf("%s: %w", rowName, decoded.Err)
	stub := decoded.Stub()
	stub.Fault.Ref = key
	return stub
}
