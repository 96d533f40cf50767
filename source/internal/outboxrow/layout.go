package outboxrow

import (
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// Layout is a Mapping fitted to a table's columns.
type Layout struct {
	// Columns are as the table spells them.
	Columns Names
	Extra   []Extra
	// Problem, if set, is why the rows cannot become events, worded to follow the table's name.
	Problem string

	// A text part with no column has a fixed value, which a header may replace.
	fixed      [PartCount][]byte
	fromHeader Names
	envelope   Envelope
	// topicIsType is set if the aggregate's type is the topic that the envelope names.
	topicIsType bool
	// typeIsMissing is set if the table lacks the column that the config names for the aggregate's type.
	typeIsMissing bool
	// plain is set if an event is only the values of its columns.
	plain bool
	// used says which columns make an event, and origin is its stored form.
	used   usedColumns
	origin *relay.Origin
}

// Fit returns the layout of a table, given its bare name and the names of its columns.
func (m Mapping) Fit(table string, columns []string) *Layout {
	l := &Layout{envelope: m.Preset.Envelope}
	var missing []string
	lacks := func(format string, arguments ...any) {
		missing = append(missing, fmt.Sprintf(format, arguments...))
		l.Problem = strings.Join(missing, ". It also ") + fmt.Sprintf(". Its columns are %.500q", columns)
	}
	for part := range PartCount {
		switch given := m.Columns[part]; {
		case m.Constants[part] != "":
			l.fixed[part] = []byte(m.Constants[part])
		case given != "":
			if !l.assign(part, given, columns) {
				lacks("has no column %q; correct columns.%s", given, part)
				l.typeIsMissing = l.typeIsMissing || part == AggregateType
			}
		default:
			if !l.assign(part, m.Preset.Columns[part], columns) {
				l.assign(part, part.String(), columns)
			}
		}
	}
	for _, part := range textParts {
		switch {
		case l.Columns[part] != "" || l.fixed[part] != nil:
		case part == AggregateType:
			l.fixed[part] = []byte(table)
			l.topicIsType = true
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
	lacksText := slices.ContainsFunc(textParts, func(part Part) bool { return l.Columns[part] == "" })
	l.plain = l.Problem == "" && l.Extra == nil && l.envelope == NoEnvelope && !lacksText
	l.used = usedColumns{Table: table, All: columns, Parts: l.Columns, FromHeader: l.fromHeader, Extra: l.Extra, Envelope: l.envelope}
	l.origin = l.used.origin(m.ID())
	return l
}

// assign gives a part the column or the "header.NAME" that has the name. It reports whether there is one.
func (l *Layout) assign(part Part, name string, columns []string) bool {
	l.Columns[part] = findColumn(columns, name)
	if l.Columns[part] != "" {
		return true
	}
	if header, isHeader := strings.CutPrefix(name, "header."); isHeader && slices.Contains(textParts, part) {
		l.fromHeader[part] = header
	}
	return l.fromHeader[part] != ""
}

// findColumn ignores letter case, unless two columns differ in nothing else. It returns "" if no column matches.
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
	return slices.Contains(l.Columns[ID:TxID], column) ||
		slices.ContainsFunc(l.Extra, func(extra Extra) bool { return extra.Column == column })
}

// Naming returns the columns that may say which aggregate a row belongs to.
func (l *Layout) Naming() []string {
	return []string{l.Columns[AggregateType], l.Columns[AggregateID], l.Columns[Headers]}
}

// Reads reports whether a part's value comes from the row, through a column or a header.
func (l *Layout) Reads(part Part) bool { return l.Columns[part] != "" || l.fromHeader[part] != "" }

// Shape is what the table's columns say of its events.
func (l *Layout) Shape(table string) relay.Shape {
	// Watermill's envelope has the topic and the headers inside the payload.
	if l.envelope == Watermill {
		return relay.Shape{}
	}
	shape := relay.Shape{Cause: "the columns that table " + table + " has"}
	if !l.Reads(AggregateType) {
		shape.AggregateTypes = []string{string(l.fixed[AggregateType])}
	}
	if !l.Reads(EventType) {
		shape.EventTypes = []string{string(l.fixed[EventType])}
	}
	if l.Reads(Headers) {
		return shape
	}
	shape.Headers = map[string][]string{}
	for _, extra := range l.Extra {
		names := traceHeaders
		if extra.Header != "" {
			names = []string{extra.Header}
		}
		for _, name := range names {
			shape.Headers[name] = nil
		}
	}
	return shape
}

// Decode is Row.Decode for a row of this layout, whose Extra columns have the given values. It changes the row.
func (l *Layout) Decode(row *Row, extra [][]byte, sequence []byte, mark relay.Mark) Decoded {
	if l.plain {
		decoded := row.Decode(sequence, mark)
		decoded.Event.Origin = l.origin
		return decoded
	}
	for i, field := range [...]*[]byte{&row.AggregateType, &row.AggregateID, &row.EventType} {
		if l.Columns[textParts[i]] == "" {
			*field = l.fixed[textParts[i]]
		}
	}
	row.needsHeaders = l.fromHeader[AggregateType] != "" || l.fromHeader[AggregateID] != ""
	envelopeErr := l.applyEnvelope(row)
	decoded := row.Decode(sequence, mark)
	event := decoded.Event
	event.Origin = l.originOf(event, extra)

	// An unknown type stays empty. Otherwise a filter would judge the stub by the table's name, and might drop it.
	stillWrapped := l.envelope == Watermill && envelopeErr != nil
	if l.typeIsMissing || stillWrapped && l.topicIsType || l.fromHeader[AggregateType] != "" && !decoded.AllHeaders {
		event.AggregateType = ""
	}
	if stillWrapped {
		event.Headers = nil // They are the envelope's, not the message's.
	}
	// A NULL may stand for a value that was not loaded.
	if l.Problem != "" || envelopeErr != nil || slices.ContainsFunc(extra, func(value []byte) bool { return value == nil }) {
		decoded.AllHeaders = false
	}
	l.addHeaders(event, extra)
	l.takeNamesFromHeaders(event)
	switch {
	case l.Problem != "":
		decoded.Err = fmt.Errorf("when it was written, its table %s", l.Problem)
	case envelopeErr != nil:
		decoded.Err = envelopeErr
	}
	return decoded
}

func (l *Layout) addHeaders(event *relay.Event, extra [][]byte) {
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
}

func (l *Layout) takeNamesFromHeaders(event *relay.Event) {
	if l.fromHeader[AggregateID] != "" {
		event.AggregateID = event.ID // An event that lacks the header is ordered with no other event.
	}
	for i, field := range [...]*string{&event.AggregateType, &event.AggregateID, &event.Type} {
		if name := l.fromHeader[textParts[i]]; name != "" {
			if at := headerIndex(event, name); at >= 0 {
				*field = event.Headers[at].Value
			}
		}
	}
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
