package format

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/jsondepth"
)

// debeziumTypeHeader is the name that Debezium's manual gives the event's type.
const debeziumTypeHeader = "eventType"

// The values of a sink's "converter" key.
const (
	stringConverter   = "string"
	JSONConverter     = "json"
	expandedConverter = "json-expanded"
	schemaConverter   = "json-schema"
)

// ErrNeedsColumns is wrapped by the error of a sink that could not learn the types of the outbox's columns.
var ErrNeedsColumns = errors.New("the converter needs the types of the outbox's columns")

// UsualColumns are those of Debezium's example, and of the table that relay makes.
var UsualColumns = relay.OutboxColumns{
	Key:     relay.OutboxColumn{Type: "text"},
	Payload: relay.OutboxColumn{Type: "jsonb", Nullable: true},
}

// connectTypes has Kafka Connect's type, and its logical name, for each Postgres type that is not a plain string there.
var connectTypes = map[string]struct{ name, logical string }{
	"smallint": {"int16", ""}, "integer": {"int32", ""}, "bigint": {"int64", ""}, "bytea": {"bytes", ""},
	"uuid": {"string", "io.debezium.data.Uuid"}, "json": {"string", "io.debezium.data.Json"}, "jsonb": {"string", "io.debezium.data.Json"},
}

// debeziumEncoder writes what Debezium and a Kafka Connect converter would: the change envelope for a
// row change, and what the outbox router sends for any other event.
type debeziumEncoder struct {
	binding   Binding
	converter string
	columns   relay.OutboxColumns
}

func parseConverter(name string) (string, error) {
	switch name {
	case "":
		return stringConverter, nil
	case stringConverter, JSONConverter, expandedConverter, schemaConverter:
		return name, nil
	}
	problem := fmt.Sprintf("unknown converter %q; use string, json, json-expanded or json-schema", name)
	return "", &relay.ConfigError{Key: "converter", Problem: problem}
}

// newDebeziumEncoder looks up the columns' types only for Kafka, where the bytes of a key decide its partition.
func newDebeziumEncoder(ctx context.Context, converter string, binding Binding, options relay.WriteOptions) (Encoder, error) {
	encoder := &debeziumEncoder{binding: binding, converter: converter, columns: UsualColumns}
	if binding != Kafka || converter == stringConverter || options.OutboxColumns == nil {
		return encoder, nil
	}
	columns, err := options.OutboxColumns(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNeedsColumns, err)
	}
	encoder.columns = columns
	return encoder, nil
}

func (d *debeziumEncoder) AppendKey(_ context.Context, key []byte, event *relay.Event) ([]byte, error) {
	return d.appendKey(key, event), nil
}

func (d *debeziumEncoder) appendKey(key []byte, event *relay.Event) []byte {
	if isChange(event) {
		return appendKeyOfChange(key, event)
	}
	if d.converter == stringConverter {
		return append(key, event.AggregateID...)
	}
	return d.appendValue(key, d.columns.Key, append([]byte{}, event.AggregateID...))
}

func (d *debeziumEncoder) Encode(ctx context.Context, event *relay.Event) (Message, error) {
	return d.EncodeInto(ctx, new(Buffer), event)
}

func (d *debeziumEncoder) EncodeInto(_ context.Context, buffer *Buffer, event *relay.Event) (Message, error) {
	if isChange(event) {
		return encodeChange(buffer, event, d.binding), nil
	}
	message := Message{Headers: buffer.standardHeaders(event, d.binding), Body: event.Payload}
	if d.binding == Kafka {
		message.Key = d.appendKey([]byte{}, event)
	}
	if _, given := headerValue(event.Headers, debeziumTypeHeader); !given && d.binding != NoHeaders {
		message.Headers = append(message.Headers, relay.Header{Name: debeziumTypeHeader, Value: event.Type})
	}
	if d.converter != stringConverter {
		message.Body = d.convert(event.Payload)
		message.ContentType = jsonType
	}
	return message, nil
}

// convert writes an outbox's payload as a JSON converter does.
func (d *debeziumEncoder) convert(payload []byte) []byte {
	// Debezium expands only objects.
	if d.converter == expandedConverter && d.columns.Payload.Type != "bytea" &&
		bytes.HasPrefix(bytes.TrimSpace(payload), []byte("{")) && utf8.Valid(payload) {
		var compact bytes.Buffer
		if !jsondepth.Exceeded(payload) && json.Compact(&compact, payload) == nil {
			return compact.Bytes()
		}
	}
	return d.appendValue(make([]byte, 0, len(payload)+len(payload)/4+128), d.columns.Payload, payload)
}

// appendValue writes a column's value, or nil for NULL, as the JSON converter does.
func (d *debeziumEncoder) appendValue(out []byte, column relay.OutboxColumn, value []byte) []byte {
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
		out = appendBase64(out, value)
	case connect.name != "" && connect.name != "string" && json.Valid(value):
		out = append(out, value...)
	default:
		out = appendJavaString(out, value)
	}
	if d.converter == schemaConverter {
		out = append(out, '}')
	}
	return out
}

// appendJavaString quotes UTF-8 text byte for byte as Kafka Connect's JSON converter does. In a key, any other
// spelling would hash to another partition.
func appendJavaString(out, text []byte) []byte {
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
