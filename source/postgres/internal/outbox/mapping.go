package outbox

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// Part is a job that a column can have.
type Part int

// The parts. Each is named after the column that has the job in relay's own outbox.
const (
	Seq Part = iota
	ID
	AggregateType
	AggregateID
	EventType
	Payload
	Headers
	CreatedAt
	TxID
	ProcessedAt
	partCount
)

func (p Part) String() string {
	return [...]string{"seq", "id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at", "txid", "processed_at"}[p]
}

// Names has a text, or "", for each part.
type Names [partCount]string

// textParts may come from a header or a constant instead of a column.
var textParts = []Part{AggregateType, AggregateID, EventType}

const headerPrefix = "header."

// Spec is an outbox as the config gives it.
type Spec struct {
	Name Name
	Mapping
}

// CreateSQL makes relay's own outbox, and runs the further statements on it, unless it
// exists. A mapped table is someone else's to make.
func (s Spec) CreateSQL(further ...string) string {
	if s.Foreign() {
		return fmt.Sprintf("-- relay neither makes nor alters table %s. `relay init` checks it, and prints what it suggests.\n", s.Name.SQL())
	}
	return s.Name.createSQL(further)
}

// Mapping says where a table keeps each part of an event. The zero value fits relay's own outbox.
type Mapping struct {
	// Columns must be there. A part that is not named has the preset's column or else its own, if the table has one.
	Columns   Names
	Constants Names
	// Extra columns become headers.
	Extra  []Extra
	Preset Preset
	// Accepted lists the keys under "columns" whose columns may be dropped or replaced. It changes no event, so it is no part of the ID.
	Accepted []string `json:"-"`
	// Zone, if set, is the time zone of the times in created_at that name none.
	Zone string `json:",omitempty"`
}

// Foreign reports whether the table is not of relay's making.
func (m Mapping) Foreign() bool {
	return m.Columns != Names{} || m.Extra != nil || m.Preset.Columns != Names{}
}

// Extra is a column that is sent as a header. In a Layout, the preset's TraceColumn is one with no Header.
type Extra struct{ Column, Header string }

// Preset is how another tool lays its outbox out.
type Preset struct {
	Columns Names
	// Optional lists the parts that are empty, not a fault, if the table has no column for them.
	Optional []Part
	// TraceColumn, if the table has it, holds the trace context as Java properties.
	TraceColumn string
	// WriterSetsTxID is set if every insert gives the txid, which so needs no default.
	WriterSetsTxID bool
	Envelope       Envelope
}

// Layout is a Mapping fitted to a table's columns.
type Layout struct {
	// Columns are as the table spells them.
	Columns Names
	Extra   []Extra
	// Flaw, if set, is why the rows cannot become events, worded to follow the table's name.
	Flaw string

	// A text part with no column has a fixed value, which a header may replace.
	fixed      [partCount][]byte
	fromHeader Names
	envelope   Envelope
	// topicIsType is set if the aggregate's type is the topic that the envelope names.
	topicIsType bool
	// typeIsMissing is set if the table lacks the column that the config names for the aggregate's type.
	typeIsMissing bool
	// plain is set if the columns are all there is to an event.
	plain bool

	// used says which columns make an event, and origin is its stored form.
	used   usedColumns
	origin *relay.Origin
	// sameColumnsSQL is set in the layout of a Table.
	sameColumnsSQL string
}

// Fit takes a table's bare name, and the names of its columns.
func (m Mapping) Fit(table string, columns []string) *Layout {
	l := &Layout{envelope: m.Preset.Envelope}
	var missing []string
	lacks := func(format string, arguments ...any) {
		missing = append(missing, fmt.Sprintf(format, arguments...))
		l.Flaw = strings.Join(missing, ". It also ") + fmt.Sprintf(". Its columns are %.500q", columns)
	}
	for part := range partCount {
		switch given := m.Columns[part]; {
		case m.Constants[part] != "":
			l.fixed[part] = []byte(m.Constants[part])
		case given != "":
			if !l.assign(part, given, columns) {
				lacks("has no column %q; correct columns.%s", given, part)
				l.typeIsMissing = l.typeIsMissing || part == AggregateType
			}
		case !l.assign(part, m.Preset.Columns[part], columns):
			l.assign(part, part.String(), columns)
		}
	}
	for _, part := range textParts {
		switch {
		case l.Columns[part] != "" || l.fixed[part] != nil:
		case part == AggregateType:
			l.fixed[part], l.topicIsType = []byte(table), true
		case l.fromHeader[part] != "" || slices.Contains(m.Preset.Optional, part):
			l.fixed[part] = []byte{}
		case m.Columns[part] == "":
			lacks("lacks the column %[1]s; name the one that has it in columns.%[1]s, or give a value in constants.%[1]s", part)
		}
	}
	for _, extra := range m.Extra {
		found := findColumn(columns, extra.Column)
		if found == "" {
			lacks("has no column %q; correct columns.extra_headers", extra.Column)
			continue
		}
		l.Extra = append(l.Extra, Extra{found, extra.Header})
	}
	if found := findColumn(columns, m.Preset.TraceColumn); found != "" {
		l.Extra = append(l.Extra, Extra{Column: found})
	}
	l.plain = l.Flaw == "" && l.Extra == nil && l.envelope == NoEnvelope && !slices.ContainsFunc(textParts, func(part Part) bool { return l.Columns[part] == "" })
	l.used = usedColumns{Table: table, All: columns, Parts: l.Columns, FromHeader: l.fromHeader, Extra: l.Extra, Envelope: l.envelope}
	l.origin = l.used.origin(m.ID())
	return l
}

func (l *Layout) assign(part Part, name string, columns []string) bool {
	if l.Columns[part] = findColumn(columns, name); l.Columns[part] != "" {
		return true
	}
	if header, isHeader := strings.CutPrefix(name, headerPrefix); isHeader && slices.Contains(textParts, part) {
		l.fromHeader[part] = header
	}
	return l.fromHeader[part] != ""
}

// findColumn lets letter case count only where two columns differ in nothing else.
func findColumn(columns []string, name string) string {
	if slices.Contains(columns, name) {
		return name
	}
	found := ""
	for _, column := range columns {
		if strings.EqualFold(column, name) {
			if found != "" {
				return ""
			}
			found = column
		}
	}
	return found
}

// Sends reports whether the column's value goes into an event.
func (l *Layout) Sends(column string) bool {
	return slices.Contains(l.Columns[ID:TxID], column) || slices.ContainsFunc(l.Extra, func(extra Extra) bool { return extra.Column == column })
}

// Naming returns the columns that may say which aggregate a row belongs to.
func (l *Layout) Naming() []string {
	return []string{l.Columns[AggregateType], l.Columns[AggregateID], l.Columns[Headers]}
}

// Event is Row.Event for a row of this layout, whose Extra columns have the given values. It changes the row.
func (l *Layout) Event(row *Row, extra [][]byte, sequence []byte, mark relay.Mark) (*relay.Event, error) {
	if l.plain {
		event, err := row.Event(sequence, mark)
		event.Origin = l.origin
		return event, err
	}
	for i, field := range [...]*[]byte{&row.AggregateType, &row.AggregateID, &row.EventType} {
		if l.Columns[textParts[i]] == "" {
			*field = l.fixed[textParts[i]]
		}
	}
	row.needsHeaders = l.fromHeader[AggregateType] != "" || l.fromHeader[AggregateID] != ""
	envelopeErr := l.convert(row)
	event, err := row.Event(sequence, mark)
	event.Origin = l.originOf(event, extra)
	_, headersUnread := errors.AsType[headersError](err)
	// A filter would judge a stub by the table's name, and drop an event that it should keep.
	if l.typeIsMissing || l.envelope == Watermill && l.topicIsType && envelopeErr != nil || l.fromHeader[AggregateType] != "" && headersUnread {
		event.AggregateType = ""
	}
	if l.envelope == Watermill && envelopeErr != nil {
		event.Headers = nil // They are the envelope's, not the message's.
	}
	// A NULL may stand for a value that was not loaded.
	if l.Flaw != "" || envelopeErr != nil || slices.ContainsFunc(extra, func(value []byte) bool { return value == nil }) {
		event.AllHeaders = false
	}
	if l.envelope == Watermill {
		setHeader(event, watermillIDHeader, event.ID)
	}
	for i, value := range extra {
		if header := l.Extra[i].Header; header == "" {
			addTraceContext(event, string(value))
		} else if value != nil {
			setHeader(event, header, string(value))
		}
	}
	if l.fromHeader[AggregateID] != "" {
		event.AggregateID = event.ID // With no key, the event is in order with no other.
	}
	for i, field := range [...]*string{&event.AggregateType, &event.AggregateID, &event.Type} {
		if name := l.fromHeader[textParts[i]]; name != "" {
			if at := headerIndex(event, name); at >= 0 {
				*field = event.Headers[at].Value
			}
		}
	}
	switch {
	case l.Flaw != "":
		err = fmt.Errorf("when it was written, its table %s", l.Flaw)
	case envelopeErr != nil:
		err = envelopeErr
	}
	return event, err
}

func headerIndex(event *relay.Event, name string) int {
	return slices.IndexFunc(event.Headers, func(header relay.Header) bool { return header.Name == name })
}

func setHeader(event *relay.Event, name, value string) {
	if at := headerIndex(event, name); at >= 0 {
		event.Headers[at].Value = value
		return
	}
	event.Headers = append(event.Headers, relay.Header{Name: name, Value: value})
}
