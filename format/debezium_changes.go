package format

import (
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// debeziumOperations are the values of an envelope's "op".
var debeziumOperations = map[string]string{
	relay.ChangeInsert: "c", relay.ChangeUpdate: "u", relay.ChangeDelete: "d", relay.ChangeTruncate: "t", relay.ChangeSnapshot: "r",
}

// encodeChange writes a row change as Debezium does through the JSON converter, without schemas.
func encodeChange(buffer *Buffer, event *relay.Event, binding Binding) Message {
	message := Message{Headers: buffer.standardHeaders(event, binding), Body: event.Payload, ContentType: jsonType}
	if event.Change != nil {
		message.Body = changeEnvelope(event)
	}
	if binding == Kafka {
		message.Key = appendKeyOfChange(nil, event)
	}
	if isRendered(event) {
		message.Headers = slices.DeleteFunc(message.Headers, func(header relay.Header) bool { return IsChangeHeader(header.Name) })
	} else if header, moved := otherKeyHeader(event); moved && binding != NoHeaders {
		message.Headers = append(message.Headers, header)
	}
	return message
}

// isChange reports whether the event is a typed change, or one that an older release parked in Debezium's envelope.
func isChange(event *relay.Event) bool { return event.Change != nil || isRendered(event) }

// appendKeyOfChange takes an event for which isChange is true.
func appendKeyOfChange(out []byte, event *relay.Event) []byte {
	if event.Change != nil {
		return appendChangeKey(out, event.Change, event.Change.Key, false)
	}
	stored, _ := headerValue(event.Headers, HeaderChangeKey)
	return append(out, stored...)
}

// otherKeyHeader returns the header of the events that a change of key makes.
func otherKeyHeader(event *relay.Event) (_ relay.Header, moved bool) {
	if event.Change.OtherKey == nil {
		return relay.Header{}, false
	}
	name := headerNewKey
	if event.Type == relay.ChangeInsert {
		name = headerOldKey
	}
	return relay.Header{Name: name, Value: string(appendChangeKey(nil, event.Change, event.Change.OtherKey, true))}, true
}

// topicSuffix is "schema.table", with an underscore for each character that Kafka refuses.
func topicSuffix(table *relay.Table) string {
	return strings.Map(func(char rune) rune {
		if IsNameChar(char) {
			return char
		}
		return '_'
	}, table.Schema+"."+table.Name)
}

// appendChangeKey appends nothing for a nil key. In a header, Kafka Connect writes a decimal of fixed scale as a plain number.
func appendChangeKey(out []byte, change *relay.Change, key relay.Row, inHeader bool) []byte {
	if key == nil {
		return out
	}
	out = append(slices.Grow(out, 64), '{')
	for i, column := range change.Table.Key {
		out = appendMemberName(out, i, column.Name)
		if inHeader && column.Type.Kind == relay.KindDecimal && column.Type.Scale >= 0 {
			out = AppendValue(out, column.Type, key[i].Text)
		} else {
			out = appendDebeziumValue(out, column.Type, key[i])
		}
	}
	return append(out, '}')
}

// changeEnvelope returns nil for a tombstone.
func changeEnvelope(event *relay.Event) []byte {
	if event.Type == relay.ChangeTombstone {
		return nil
	}
	change := event.Change
	out := append(make([]byte, 0, event.Size()), `{"before":`...)
	out = appendDebeziumRow(out, change.Table, change.Before, change.KeyOnly)
	out = append(out, `,"after":`...)
	out = appendDebeziumRow(out, change.Table, change.After, false)
	out = append(out, `,"source":`...)
	out = appendSourceBlock(out, event)
	return fmt.Appendf(out, `,"transaction":null,"op":"%s","ts_ms":%d,"ts_us":%d,"ts_ns":%d}`,
		debeziumOperations[event.Type], change.ReadAt.UnixMilli(), change.ReadAt.UnixMicro(), change.ReadAt.UnixNano())
}

// appendSourceBlock writes the fields of Debezium's Postgres connector.
func appendSourceBlock(out []byte, event *relay.Event) []byte {
	source, table := &event.Change.Source, event.Change.Table
	out = appendJavaText(append(out, `{"version":"relay","connector":`...), source.Connector)
	out = appendJavaText(append(out, `,"name":`...), source.Name)
	out = fmt.Appendf(out, `,"ts_ms":%d,"snapshot":"%t"`, event.Time.UnixMilli(), event.Type == relay.ChangeSnapshot)
	out = appendJavaText(append(out, `,"db":`...), source.Database)
	out = fmt.Appendf(out, `,"sequence":"[\"%d\",\"%d\"]","ts_us":%d,"ts_ns":%d`,
		source.Commit, source.Record, event.Time.UnixMicro(), event.Time.UnixNano())
	out = appendJavaText(append(out, `,"schema":`...), table.Schema)
	out = appendJavaText(append(out, `,"table":`...), table.Name)
	return fmt.Appendf(out, `,"txId":%d,"lsn":%d,"xmin":null,"origin":null,"origin_lsn":null}`, source.Transaction, source.Record)
}

func appendDebeziumRow(out []byte, table *relay.Table, row relay.Row, keyOnly bool) []byte {
	if row == nil {
		return append(out, "null"...)
	}
	out = append(out, '{')
	for i, value := range row {
		column := &table.Columns[i]
		out = appendMemberName(out, i, column.Name)
		if keyOnly && value.State == relay.ValueNull && column.NotNull {
			out = appendZero(out, column.Type)
		} else {
			out = appendDebeziumValue(out, column.Type, value)
		}
	}
	return append(out, '}')
}

// appendMemberName begins the member of a JSON object that has the given index.
func appendMemberName(out []byte, index int, name string) []byte {
	if index > 0 {
		out = append(out, ',')
	}
	return append(appendJavaText(out, name), ':')
}

func appendJavaText(out []byte, text string) []byte { return appendJavaString(out, []byte(text)) }
