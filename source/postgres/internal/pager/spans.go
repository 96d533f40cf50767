package pager

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// Spans reads a Pageable table in seq order. An event's Mark has its seq; see rowset.SeqOf.
type Spans struct {
	pager       *Pager[*relay.Event]
	smallWindow *Statement
	generation  uint32
	phase       relay.Phase
}

// NewSpans returns a reader whose pages have a Footprint of at most options.BatchBytes. If querier is nil, it makes one.
func NewSpans(querier *pgquery.Querier, table catalog.Table, limits outboxrow.Limits, options relay.ReadOptions, phase relay.Phase) *Spans {
	if querier == nil {
		querier = &pgquery.Querier{Session: table.Session, Table: table.Name}
	}
	seq, txid := table.Seq(), table.TxID()
	// No index serves the tests on txid, so the plan can only walk the span.
	query := Select{Lead: []string{seq.SQL + "::bigint"}, Identity: txid.SQL + " || '/' || " + seq.SQL, Rest: fmt.Sprintf(`
		WHERE %[1]s BETWEEN $1::bigint AND $2::bigint AND CASE
			WHEN %[1]s <= $3::bigint THEN $4::pg_snapshot IS NULL
			ELSE pg_visible_in_snapshot(%[2]s, $5::pg_snapshot) AND pg_visible_in_snapshot(%[2]s, $4::pg_snapshot) IS NOT TRUE END
		ORDER BY %[3]s LIMIT $6::bigint`, seq.SQL, txid.SQL, seq.InOrder())}
	s := &Spans{smallWindow: smallWindowStatement(table, query, limits.EventSize), generation: options.Generation, phase: phase}
	s.pager = New(querier, table, Selector[*relay.Event]{Select: query, Key: seq, Decode: s.decode}, limits, options.BatchBytes)
	return s
}

func (s *Spans) decode(statement *Statement, values [][]byte) (row, event *relay.Event) {
	seq := pgquery.Int64(values[0])
	var buffer [relay.SequenceSize]byte
	sequence := relay.AppendSequence(buffer[:0], s.generation, s.phase, uint64(seq), 0)
	decoded := statement.Decode(values[1:], sequence, relay.Mark{Minor: uint64(seq)})
	event = decoded.Event
	if decoded.Err != nil {
		table := s.pager.table
		event = Stub(decoded, number(seq), fmt.Sprintf("row %s=%d of %s", table.Seq().SQL, seq, table.Name))
	}
	return event, event
}

func number(n int64) string { return strconv.FormatInt(n, 10) }

// Page returns the span's first selected rows, and the seq up to which the span has now been read.
func (s *Spans) Page(ctx context.Context, selection rowset.Selection, span rowset.Span) ([]*relay.Event, int64, error) {
	const manyRows = 500
	page, err := s.pager.Read(ctx, Unknown, func(query pgquery.Query, rows int) pgquery.Query {
		query.Arguments = []string{number(span.First), number(span.Last), number(selection.Floor), selection.Old, selection.New, strconv.Itoa(rows)}
		query.ManyRows = uint64(span.Last-span.First) >= manyRows
		return query
	})
	switch {
	case err != nil:
		return nil, 0, err
	case !page.Overflowed && len(page.Rows) < page.Asked:
		return page.Rows, span.Last, nil
	}
	return page.Rows, rowset.SeqOf(page.Rows[len(page.Rows)-1]), nil
}

// smallWindowStatement has at least one row, and each begins with the snapshot.
func smallWindowStatement(table catalog.Table, query Select, limit int) *Statement {
	// As a subquery the snapshot is taken once. A bare call would copy and sort it for each row and open transaction.
	const now = "(SELECT pg_current_snapshot())"
	// OFFSET 0 keeps the planner from walking the index on seq.
	query.Rest = fmt.Sprintf(`
		WHERE %[1]s = ANY (ARRAY(SELECT seq FROM (%[3]s OFFSET 0) selected WHERE seq > $2::bigint LIMIT $3::bigint))
			AND NOT pg_visible_in_snapshot(%[2]s, $1::pg_snapshot) AND pg_visible_in_snapshot(%[2]s, %[4]s)
		LIMIT $3::bigint`, table.Seq().SQL, table.TxID().SQL, table.NewRowsSQL("$1::pg_snapshot", now), now)
	s := newStatement(table, query, limit, false)
	s.query.SQL = "SELECT (SELECT pg_current_snapshot()::text), found.* FROM (SELECT) one LEFT JOIN (" + s.query.SQL + ") found ON true"
	// For a few rows, a kept plan saves more than the binary form does. But Postgres cannot print a bytea of 512 MiB.
	s.query.Binary = s.query.Binary && limit > 256<<20
	return s
}

// smallWindowRows bounds what ReadSmallWindow reads. If there are that many rows, the query is wasted.
func (s *Spans) smallWindowRows() int { return min(64, s.pager.length.Rows) }

// IsSmallWindow reports whether ReadSmallWindow could read twice as much as these events.
func (s *Spans) IsSmallWindow(events []*relay.Event) bool {
	if len(events) >= s.smallWindowRows()/2 {
		return false
	}
	bytes := 0
	for _, event := range events {
		bytes += event.Footprint()
	}
	return bytes <= s.pager.length.Bytes/2
}

// ReadSmallWindow takes a snapshot and reads all that is new in it since selection.Old, in seq order and in one query.
// The snapshot is empty if the rows do not fit one query. The caller must then list them and use Page.
func (s *Spans) ReadSmallWindow(ctx context.Context, selection rowset.Selection) (events []*relay.Event, snapshot string, err error) {
	p := s.pager
	page := Page[*relay.Event]{Asked: s.smallWindowRows()}
	query := s.smallWindow.query
	query.Arguments = []string{selection.Old, number(selection.Floor), strconv.Itoa(page.Asked)}
	err = p.querier.Run(ctx, query, func(values [][]byte) {
		if snapshot == "" {
			snapshot = string(values[0])
		}
		if values[1] != nil {
			p.add(&page, s.smallWindow, values[1:])
		}
	})
	switch {
	case pgdb.IsSlow(err) || pgdb.IsBadEncoding(err):
		return nil, "", nil
	case err != nil || len(page.Rows) == page.Asked || page.Overflowed || page.bytes > p.length.Bytes:
		return nil, "", err
	}
	slices.SortFunc(page.Rows, func(a, b *relay.Event) int { return cmp.Compare(rowset.SeqOf(a), rowset.SeqOf(b)) })
	return page.Rows, snapshot, stubref.SetOrigins(ctx, p.table, p.selector.Key, page.stubs)
}
