package changes

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Tombstone is the type of the event that follows a delete in Debezium's format.
const Tombstone = "tombstone"

// The headers by which the insert and the delete that a change of key makes name each other's key.
const (
	OldKeyHeader = "__debezium.oldkey"
	NewKeyHeader = "__debezium.newkey"
)

var operations = map[string]string{Insert: "c", Update: "u", Delete: "d", Truncate: "t", Snapshot: "r"}

// Envelope writes changes as Debezium does through the JSON converter, without schemas.
type Envelope struct {
	// Prefix is Debezium's topic.prefix.
	Prefix, Database string
}

// Origin is where in the WAL a change is.
type Origin struct {
	Commit, Record uint64
	XID            uint32
}

// DebeziumHeaders carry a change's key and table.
func (l *Layout) DebeziumHeaders(change Change) []relay.Header {
	keyed, movedHeader := change.After, OldKeyHeader
	if change.Type == Delete {
		keyed, movedHeader = change.Before, NewKeyHeader
	}
	headers := []relay.Header{{Name: format.ChangeKey, Value: l.debeziumKey(keyed, false)}, {Name: format.ChangeTable, Value: l.topicSuffix()}}
	if len(change.Moved) > 0 {
		headers = append(headers, relay.Header{Name: movedHeader, Value: l.debeziumKey(change.Moved, true)})
	}
	return headers
}

// Wrap replaces the payload of a change's event, which has its time and is no stub, and gives it its key and table.
func (e *Envelope) Wrap(event *relay.Event, layout *Layout, change Change, origin Origin) {
	event.Headers = layout.DebeziumHeaders(change)
	out := make([]byte, 0, len(event.Payload)+512)
	out = layout.appendDebeziumRow(append(out, `{"before":`...), change.Before, change.KeyOnly)
	out = layout.appendDebeziumRow(append(out, `,"after":`...), change.After, false)
	out = appendName(append(out, `,"source":{"version":"relay","connector":"postgresql","name":`...), e.Prefix)
	out = fmt.Appendf(out, `,"ts_ms":%d,"snapshot":"%t","db":`, event.Time.UnixMilli(), change.Type == Snapshot)
	out = fmt.Appendf(appendName(out, e.Database), `,"sequence":"[\"%d\",\"%d\"]","ts_us":%d,"ts_ns":%d,"schema":`,
		origin.Commit, origin.Record, event.Time.UnixMicro(), event.Time.UnixNano())
	out = appendName(append(appendName(out, layout.Relation[0]), `,"table":`...), layout.Relation[1])
	now := time.Now()
	event.Payload = fmt.Appendf(out, `,"txId":%d,"lsn":%d,"xmin":null,"origin":null,"origin_lsn":null},"transaction":null,"op":"%s","ts_ms":%d,"ts_us":%d,"ts_ns":%d}`,
		origin.XID, origin.Record, operations[change.Type], now.UnixMilli(), now.UnixMicro(), now.UnixNano())
}

func appendName(out []byte, name string) []byte { return format.AppendJavaString(out, []byte(name)) }

func (l *Layout) topicSuffix() string {
	return strings.Map(func(char rune) rune {
		if format.IsNameChar(char) {
			return char
		}
		return '_'
	}, l.Relation[0]+"."+l.Relation[1])
}

// debeziumKey is empty for no row, and for a table without a key. In a header, Kafka Connect writes a decimal as a plain number.
func (l *Layout) debeziumKey(row Row, inHeader bool) string {
	if len(row) == 0 || l.Keyless {
		return ""
	}
	var keys []int
	for i := range l.Columns {
		if l.Columns[i].Key {
			keys = append(keys, i)
		}
	}
	slices.SortStableFunc(keys, func(a, b int) int {
		return cmp.Compare(slices.Index(l.KeyOrder, l.Columns[a].Name), slices.Index(l.KeyOrder, l.Columns[b].Name))
	})
	out := append(make([]byte, 0, 64), '{')
	for _, i := range keys {
		column := &l.Columns[i]
		if len(out) > 1 {
			out = append(out, ',')
		}
		if out = append(appendName(out, column.Name), ':'); inHeader && column.Type.Base == pgtype.NumericOID && column.Detail.Modifier >= 0 {
			out = appendValue(out, column.Type, row[i].Text)
		} else {
			out = column.appendDebezium(out, row[i])
		}
	}
	return string(append(out, '}'))
}

func (l *Layout) appendDebeziumRow(out []byte, row Row, keyOnly bool) []byte {
	if len(row) == 0 {
		return append(out, "null"...)
	}
	out = append(out, '{')
	start := len(out)
	for i, value := range row {
		column := &l.Columns[i]
		if column.Hidden {
			continue
		}
		if len(out) > start {
			out = append(out, ',')
		}
		if out = append(appendName(out, column.Name), ':'); keyOnly && value.State == pgoutput.Null && column.Detail.NotNull {
			out = column.appendZero(out)
		} else {
			out = column.appendDebezium(out, value)
		}
	}
	return append(out, '}')
}
