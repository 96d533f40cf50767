package capture

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/snapshot"
	"github.com/relay/relay/source/postgres/internal/wal/stream"
)

// The OIDs of two tables that are captured, and of one that is not.
const flights, crews, unlisted = 16430, 16440, 16450

func layoutOf(table string) *rowchange.Layout {
	return &rowchange.Layout{Table: table, Relation: [2]string{"public", table}, KeyOrder: []string{"id"}, Columns: []rowchange.Column{
		{Name: "id", Type: relay.ColumnType{Kind: relay.KindInt32}, Key: true}, {Name: "notes", Type: relay.ColumnType{Kind: relay.KindJSON}},
	}}
}

// words writes a kind of message, and then big-endian numbers.
func words(kind string, numbers ...uint32) string {
	data := []byte(kind)
	for _, number := range numbers {
		data = binary.BigEndian.AppendUint32(data, number)
	}
	return string(data)
}

// tuple takes "n" for NULL and "u" for a large value that did not change.
func tuple(tag, id, notes string) string {
	if len(notes) > 1 {
		notes = words("t", uint32(len(notes))) + notes
	}
	return tag + "\x00\x02" + words("t", uint32(len(id))) + id + notes
}

// oneFrame is a stream.Link on which the frame has always arrived.
type oneFrame struct {
	stream.Link
	frame replication.Frame
}

func (l *oneFrame) Next(context.Context) (replication.Frame, bool, error) { return l.frame, true, nil }

// oneFlight is a snapshot.Database with one row.
type oneFlight struct{}

func (oneFlight) Table(context.Context, config.Table) (changes.Table, error) {
	return changes.Table{OID: flights}, nil
}

func (oneFlight) ReadChunk(context.Context, columns.PagedTable, changes.Range) (changes.Chunk, error) {
	row := relay.Row{{State: relay.ValueText, Text: []byte("4")}, {State: relay.ValueText, Text: []byte("{}")}}
	return changes.Chunk{Layout: layoutOf("flights"), Rows: []relay.Row{row}}, nil
}

func (oneFlight) CommitMarker(context.Context, string) error { return nil }

// readMixedTransaction ends with a snapshot's chunk, which takes its marker's place.
func readMixedTransaction(t *testing.T, options relay.ChangeOptions) (events []*relay.Event) {
	cfg := &config.Config{
		Connection: testkit.Must(pgdb.ParseURL("postgres://127.0.0.1/shop"))(t), Tables: []config.Table{{}}, Limits: outboxrow.Limits{EventSize: 1000},
	}
	decoder := NewChanges(Options{Conn: &server.Conn{Config: cfg}, Changes: options}, snapshot.New(snapshot.Options{}))
	decoder.layouts = map[uint32]*rowchange.Layout{flights: layoutOf("flights"), crews: layoutOf("crews"), unlisted: nil}
	link := &oneFrame{}
	s := stream.New(link, stream.Options{Generation: 2})
	const committed = 825_676_496_780_000 // 2026-03-01T10:34:56.78Z
	for i, data := range []string{
		words("B", 1, 0x16B3748, committed>>32, committed&0xffffffff, 812),
		words("I", flights) + tuple("N", "1", `{"seat": "12A"}`),
		words("U", flights) + tuple("N", "1", "u"),
		words("U", flights) + tuple("O", "1", `{"seat": "12A"}`) + tuple("N", "1", "null"),
		words("U", flights) + tuple("K", "1", "n") + tuple("N", "2", "n"),
		words("D", flights) + tuple("K", "2", "n"),
		words("D", unlisted) + tuple("K", "2", "n"),
		words("M\x01", 0, 0) + words("other\x00", 0),
		words("T", 3) + words("\x00", flights, unlisted, crews),
		words("I", crews) + tuple("N", "3", "n"),
	} {
		link.frame = replication.Frame{Start: 0x1016B3000 + 64*uint64(i), Data: []byte(data)}
		if item := testkit.Must(s.Peek(t.Context()))(t); stream.IsChange(item.Message) {
			events = testkit.Must(decoder.Decode(t.Context(), events, item.Message, s.Place()))(t)
		}
		s.Consume()
	}
	rows := snapshot.New(snapshot.Options{
		Config: cfg, Database: oneFlight{}, Tables: &position.TableEditor{All: position.Tables{{OID: flights, Pending: true}}},
		Scan: &position.Scan{Began: 0x16B0000, Table: flights}, ReferToRow: new(position.Position).ReferToRow,
		Read: relay.ReadOptions{Changes: options, Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}},
	})
	testkit.Check(t, rows.ReadChunk(t.Context()))
	return append(events, rows.FinishChunk(s.Place())...)
}

// sendingTime is the only part of Debezium's envelope that the WAL does not decide.
var sendingTime = regexp.MustCompile(`"ts_ms":\d+,"ts_us":\d+,"ts_ns":\d+}$`)

// A stored position's skip, a stored mark, an id and a sequence all depend on how changes are counted.
func TestReleasedChangesOfAMixedTransaction(t *testing.T) {
	for file, options := range map[string]relay.ChangeOptions{"wire/changes.txt": {}, "wire/changes-debezium.txt": {Typed: true, Pipeline: "app"}} {
		var sent strings.Builder
		for _, event := range readMixedTransaction(t, options) {
			event = format.Render(event)
			fmt.Fprintf(&sent, "\n%s %s %q at %s\n  id: %s\n  sequence: %s\n  mark: %x %x\n",
				event.Type, event.AggregateType, event.AggregateID, event.Time.Format(time.RFC3339Nano), event.ID, event.Sequence, event.Mark.Major, event.Mark.Minor)
			for _, header := range event.Headers {
				fmt.Fprintf(&sent, "  %s: %#q\n", header.Name, header.Value)
			}
			if event.Payload == nil {
				sent.WriteString("  no body\n")
			} else {
				fmt.Fprintf(&sent, "  body %#q\n", sendingTime.ReplaceAll(event.Payload, []byte(`"ts_ms":0,"ts_us":0,"ts_ns":0}`)))
			}
		}
		released.Expect(t, file, sent.String())
	}
}
