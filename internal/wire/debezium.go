package wire

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/relay/relay"
)

// A source that writes Debezium's change envelope gives each event these two headers.
// So they are parked with it, and a destination's name can use them.
const (
	// ChangeKey is the record's key, or empty for a null one.
	ChangeKey = "__relay.key"
	// ChangeTable is "schema.table", as it ends the topic that Debezium would choose.
	ChangeTable = "__relay.table"
)

// IsChangeHeader reports whether a source must leave a writer's header out, since with
// it a row would pass for a change and choose its own key.
func IsChangeHeader(name string) bool { return name == ChangeKey || name == ChangeTable }

// debeziumTypeHeader is the name that Debezium's manual gives the event's type.
const debeziumTypeHeader = "eventType"

// The values of a sink's "converter" key.
const (
	stringConverter   = "string"
	JSONConverter     = "json"
	expandedConverter = "json-expanded"
	schemaConverter   = "json-schema"
)

// debezium writes what the outbox router and a Kafka Connect converter would.
type debezium struct {
	converter string
	columns   relay.OutboxColumns
}

func parseConverter(name string) (debezium, error) {
	switch name = cmp.Or(name, stringConverter); name {
	case stringConverter, JSONConverter, expandedConverter, schemaConverter:
		return debezium{name, UsualColumns}, nil
	}
	return debezium{}, &relay.ConfigError{Key: "converter", Problem: fmt.Sprintf("unknown converter %q; use string, json, json-expanded or json-schema", name)}
}

// ErrNeedsColumns is wrapped by the error of a sink that could not learn the Columns.
var ErrNeedsColumns = errors.New("the converter needs the types of the outbox's columns")

// UsualColumns are those of Debezium's example, and of the table that relay makes.
var UsualColumns = relay.OutboxColumns{Key: relay.OutboxColumn{Type: "text"}, Payload: relay.OutboxColumn{Type: "jsonb", Nullable: true}}

var connectTypes = map[string]struct{ name, logical string }{
	"smallint": {"int16", ""}, "integer": {"int32", ""}, "bigint": {"int64", ""}, "bytea": {"bytes", ""},
	"uuid": {"string", "io.debezium.data.Uuid"}, "json": {"string", "io.debezium.data.Json"}, "jsonb": {"string", "io.debezium.data.Json"},
}

// NeedsColumns reports whether the format's bytes depend on the types of the outbox's columns.
func (f Format) NeedsColumns() bool {
	return f.name == DebeziumName && f.debezium.converter != stringConverter
}

// WithColumns returns the format for an outbox that may not have the UsualColumns.
func (f Format) WithColumns(columns relay.OutboxColumns) Format {
	f.debezium.columns = columns
	return f
}

// changeKey also reports whether the event's payload is a change envelope.
func changeKey(event *relay.Event) (string, bool) {
	return headerValue(event.Headers, ChangeKey)
}

func (d debezium) appendKey(buffer []byte, event *relay.Event) ([]byte, bool) {
	if key, isChange := changeKey(event); isChange {
		return append(buffer, key...), key != ""
	}
	if d.converter == stringConverter {
		return append(buffer, event.AggregateID...), true
	}
	return d.appendValue(buffer, d.columns.Key, append([]byte{}, event.AggregateID...)), true
}

func (d debezium) message(event *relay.Event, binding Binding) Message {
	message := Message{Headers: usualHeaders(event, binding), Body: event.Payload}
	if _, isChange := changeKey(event); isChange {
		message.Headers = slices.DeleteFunc(message.Headers, func(header relay.Header) bool { return IsChangeHeader(header.Name) })
		message.ContentType = jsonType
		return message
	}
	if _, given := headerValue(event.Headers, debeziumTypeHeader); !given {
		message.Headers = append(message.Headers, relay.Header{Name: debeziumTypeHeader, Value: event.Type})
	}
	if d.converter != stringConverter {
		message.Body, message.ContentType = d.convert(event.Payload), jsonType
	}
	return message
}

func (d debezium) convert(payload []byte) []byte {
	// Debezium expands only objects.
	if d.converter == expandedConverter && d.columns.Payload.Type != "bytea" &&
		bytes.HasPrefix(bytes.TrimSpace(payload), []byte("{")) && utf8.Valid(payload) {
		var compact bytes.Buffer
		if _, tooDeep := Shallow(payload); !tooDeep && json.Compact(&compact, payload) == nil {
			return compact.Bytes()
		}
	}
	return d.appendValue(make([]byte, 0, len(payload)+len(payload)/4+128), d.columns.Payload, payload)
}

// appendValue writes a column's value, or nil for NULL, as the JSON converter does.
func (d debezium) appendValue(out []byte, column relay.OutboxColumn, value []byte) []byte {
	connect := connectTypes[column.Type]
	if d.converter == schemaConverter {
		out = fmt.Appendf(out, `{"schema":{"type":"%s","optional":%t`, cmp.Or(connect.name, "string"), column.Nullable)
		if connect.logical != "" {
			out = fmt.Appendf(out, `,"name":"%s","version":1`, connect.logical)
		}
		out = append(out, `},"payload":`...)
	}
	switch {
	case value == nil:
		out = append(out, "null"...)
	case connect.name == "bytes" || !utf8.Valid(value):
		out = append(base64.StdEncoding.AppendEncode(append(out, '"'), value), '"')
	case connect.name != "" && connect.name != "string" && json.Valid(value):
		out = append(out, value...)
	default:
		out = AppendJavaString(out, value)
	}
	if d.converter == schemaConverter {
		out = append(out, '}')
	}
	return out
}

// AppendJavaString quotes UTF-8 text byte for byte as Kafka Connect's JSON converter does. In a key, any other
// spelling would hash to another partition.
func AppendJavaString(out, text []byte) []byte {
	const escaped, letters = "\"\\\b\t\n\f\r", `"\btnfr`
	out = append(out, '"')
	for len(text) > 0 {
		char, size := utf8.DecodeRune(text)
		switch {
		case char > 0xffff:
			high, low := utf16.EncodeRune(char)
			out = fmt.Appendf(out, `\u%04X\u%04X`, high, low)
		case char >= ' ' && char != '"' && char != '\\':
			out = append(out, text[:size]...)
		default:
			if at := bytes.IndexByte([]byte(escaped), text[0]); at >= 0 {
				out = append(out, '\\', letters[at])
			} else {
				out = fmt.Appendf(out, `\u%04X`, char)
			}
		}
		text = text[size:]
	}
	return append(out, '"')
}
