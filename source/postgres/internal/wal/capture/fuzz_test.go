package capture

import (
	"bytes"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

func FuzzMessage(f *testing.F) {
	f.Add([]byte(`{"id": 1, "aggregate_type": "a", "aggregate_id": "b", "event_type": "c", "payload": [1], "headers": {"a": 1}, "created_at": "2001-02-03T04:05:06Z"}`))
	f.Add([]byte(`{"aggregate_type": null}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		event := parseMessage(content, position.Place{Commit: 1, Time: time.Unix(1, 0)})
		if event.ID == "" || event.Fault != nil && !bytes.Equal(event.Payload, content) || !bytes.Contains(content, event.Payload) {
			t.Fatalf("%+v", event)
		}
	})
}

func FuzzOutboxRow(f *testing.F) {
	f.Add("a", `\x00ff`, `{"h": 1}`, "2001-02-03 04:05:06.7+00")
	f.Add("", `\`, "[", "-9223372036854775808")
	f.Fuzz(func(t *testing.T, key, payload, headers, written string) {
		const limit = 200
		names, texts := []string{"aggregate_id", "event_type", "payload", "headers", "created_at"}, []string{key, key, payload, headers, written}
		for _, timeType := range []uint32{pgtype.TimestamptzOID, pgtype.TimestampOID, pgtype.Int8OID} {
			var columns []rowchange.Column
			var row relay.Row
			for i, oid := range []uint32{pgtype.TextOID, pgtype.TextOID, pgtype.ByteaOID, pgtype.TextOID, timeType} {
				columns = append(columns, rowchange.Column{Name: names[i], Type: relay.ColumnType{Native: oid}})
				row = append(row, relay.Value{State: relay.ValueText, Text: []byte(texts[i])})
			}
			layout := newOutboxLayout(outboxrow.Mapping{}.Fit("outbox", names), columns)
			event := layout.Event(row, func() (string, time.Time) { return "id", time.Unix(1, 0) }, make([]byte, relay.SequenceSize), relay.Mark{}, limit)
			if _, err := event.Time.MarshalText(); utf8.ValidString(key) && event.AggregateID != key || event.Fault == nil && (err != nil || event.Size() > limit+relay.SequenceSize) {
				t.Errorf("%+v", event)
			}
		}
	})
}
