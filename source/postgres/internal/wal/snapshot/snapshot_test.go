package snapshot

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

const tableOID = 16400

var layout = &rowchange.Layout{Table: "t", KeyOrder: []string{"id"}, Columns: []rowchange.Column{{Name: "id", Key: true}, {Name: "a"}, {Name: "big"}}}

// row takes values with spaces between them. "?" is a large value that Postgres left out because it did not change.
func row(text string) (values relay.Row) {
	for value := range strings.FieldsSeq(text) {
		if value == "?" {
			values = append(values, relay.Value{State: relay.ValueUnchanged})
		} else {
			values = append(values, relay.Value{State: relay.ValueText, Text: []byte(value)})
		}
	}
	return values
}

// script is a Database whose queries give prepared answers, with the snapshot that reads it.
type script struct {
	t        *testing.T
	snapshot *Snapshot
	tables   position.TableEditor
	keyless  bool
	answers  []changes.Chunk
	queries  []changes.Range
	marker   string
}

func newScript(t *testing.T, answers ...changes.Chunk) *script {
	s := &script{t: t, answers: answers, tables: position.TableEditor{All: position.Tables{{Name: "t", OID: tableOID, Pending: true}}}}
	s.snapshot = New(Options{
		Config:     &config.Config{Tables: []config.Table{{}}, Limits: outboxrow.Limits{EventSize: 1000}},
		Database:   s,
		Tables:     &s.tables,
		Scan:       &position.Scan{Began: 1},
		ReferToRow: new(position.Position).ReferToRow,
		Read:       relay.ReadOptions{Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}},
	})
	return s
}

// answer is a last chunk, whose query saw the transactions below xmax.
func answer(xmax uint64, rows ...string) changes.Chunk {
	read := changes.Chunk{Layout: layout, Snapshot: mvcc.Snapshot{Xmin: xmax, Xmax: xmax}}
	for _, text := range rows {
		read.Rows = append(read.Rows, row(text))
	}
	return read
}

func (s *script) Table(context.Context, config.Table) (changes.Table, error) {
	if s.keyless {
		return changes.Table{OID: tableOID, FullIdentity: true}, nil
	}
	return changes.Table{OID: tableOID, Key: []string{"id"}}, nil
}

func (s *script) ReadChunk(_ context.Context, _ columns.PagedTable, selected changes.Range) (changes.Chunk, error) {
	s.queries = append(s.queries, selected)
	next := s.answers[0]
	s.answers = s.answers[1:]
	return next, nil
}

func (s *script) CommitMarker(_ context.Context, content string) error {
	s.marker = content
	return nil
}

func (s *script) read() { testkit.Check(s.t, s.snapshot.ReadChunk(s.t.Context())) }

func (s *script) stream(xid uint32, change rowchange.Change) {
	s.snapshot.Observe(&relay.Event{}, layout, change, position.Place{XID: xid, Table: tableOID})
}

func (s *script) awaitsMarker() bool {
	return s.snapshot.Awaits(&pgoutput.Message{Kind: pgoutput.Logical, Prefix: []byte(server.MarkerPrefix), Content: relay.Value{Text: []byte(s.marker)}})
}

// expect lets the marker arrive, and compares the rows that are sent in its place.
func (s *script) expect(want ...string) []*relay.Event {
	s.t.Helper()
	if !s.awaitsMarker() {
		s.t.Fatal("no chunk waits for the last marker")
	}
	events := s.snapshot.FinishChunk(position.Place{Commit: position.LSN(100 + len(s.queries))})
	var got []string
	for _, event := range events {
		var payload struct{ After struct{ ID, A, Big string } }
		testkit.Check(s.t, json.Unmarshal(event.Payload, &payload))
		got = append(got, strings.Join([]string{payload.After.ID, payload.After.A, payload.After.Big}, " "))
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("sent %q, want %q", got, want)
	}
	return events
}

func update(after string) rowchange.Change {
	return rowchange.Change{Type: relay.ChangeUpdate, After: row(after)}
}

func TestChangeBeforeTheMarker(t *testing.T) {
	const seen, unseen = 9, 10
	for name, test := range map[string]struct {
		xid    uint32
		change rowchange.Change
		want   []string
	}{
		"that the query saw":      {seen, update("1 older x"), []string{"1 a x", "2 b y"}},
		"to another row":          {unseen, update("3 c z"), []string{"1 a x", "2 b y"}},
		"with the whole row":      {unseen, update("1 newer x"), []string{"2 b y"}},
		"without the large value": {unseen, update("1 newer ?"), []string{"1 newer x", "2 b y"}},
		"that deletes":            {unseen, rowchange.Change{Type: relay.ChangeDelete, Before: row("2 b y")}, []string{"1 a x"}},
		"that truncates":          {unseen, rowchange.Change{Type: relay.ChangeTruncate}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, answer(unseen, "1 a x", "2 b y"))
			s.read()
			s.stream(test.xid, test.change)
			s.expect(test.want...)
			if s.snapshot.Progress() != nil || s.tables.All[0].Pending || !s.tables.Edited {
				t.Errorf("the snapshot is not over: %+v, %+v", s.snapshot.Progress(), s.tables)
			}
		})
	}
}

func TestChunkWaitsUntilStreamedTransactionsAreVisible(t *testing.T) {
	first := answer(10, "1 a x")
	first.More = true
	first.Reached = []string{"1"}
	s := newScript(t, first, answer(10, "2 stale y"), answer(11, "2 fresh y"))
	s.read()
	s.expect("1 a x")
	s.stream(10, update("2 fresh y"))
	for len(s.answers) > 0 {
		s.read()
	}
	s.expect("2 fresh y")
	if after := s.queries[2].After; !slices.Equal(after, first.Reached) {
		t.Errorf("the last chunk was read after %q", after)
	}
}

func TestRowThatChangesItsKeyWithoutItsLargeValueIsReadAgain(t *testing.T) {
	s := newScript(t, answer(10, "5 a x"), answer(11, "0 a x"))
	s.read()
	deleted, inserted := rowchange.Change{Before: row("5 a x"), After: row("0 a ?")}.SplitKeyChange()
	s.stream(10, deleted)
	s.stream(10, inserted)
	s.expect()
	s.read()
	s.expect("0 a x")
	if keys := s.queries[1].Keys; len(keys) != 1 || keys[0][0] != "0" || s.snapshot.Progress() != nil {
		t.Errorf("read the keys %q, and the progress is %+v", keys, s.snapshot.Progress())
	}
}

func TestRowKeepsItsIDAndMarkAtAnotherMarker(t *testing.T) {
	before, after := newScript(t, answer(10, "1 a x")), newScript(t, answer(20, "0 z z", "1 a x"))
	before.read()
	after.read()
	first, again := before.expect("1 a x")[0], after.expect("0 z z", "1 a x")[1]
	if first.ID != again.ID || first.Mark != again.Mark {
		t.Errorf("%+v was sent again as %+v", first, again)
	}
}

func TestChunkWithoutAKeyIsReadAgainAfterAnUnseenChange(t *testing.T) {
	s := newScript(t, answer(10, "1 a x"), answer(11, "2 b y"))
	s.keyless = true
	s.read()
	s.stream(10, update("1 newer x"))
	if s.awaitsMarker() {
		t.Fatal("the chunk was kept")
	}
	s.read()
	s.expect("2 b y")
}
