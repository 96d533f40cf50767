package outbox

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// Limits bound one query.
type Limits struct {
	Rows      int
	EventSize int
	Timeout   time.Duration
}

// NoSeq is below every seq.
const NoSeq = math.MinInt64

// Selection is the rows whose transactions are visible in snapshot New and not
// in Old, which may be empty.
//
// Rows up to Floor came from another cluster, so their txids mean nothing here.
// They count as older than every snapshot.
type Selection struct {
	Old, New string
	Floor    int64
}

// Span is a range of seq, with both ends included.
type Span struct {
	First int64 `json:"first"`
	Last  int64 `json:"last"`
}

// Pager reads an outbox in pages, each in a short transaction of its own.
type Pager struct {
	Querier
	table      Table
	limits     Limits
	generation uint32
	phase      relay.Phase

	query             Select
	statement, glance Statement
	length            PageLength
}

// NewPager returns a pager whose pages have a Footprint of at most options.BatchBytes.
func NewPager(db *pgdb.DB, table Table, limits Limits, options relay.ReadOptions, phase relay.Phase) *Pager {
	// No index serves the tests on txid, so the plan can only walk the span.
	seq, txid := table.Column(Seq), table.Column(TxID)
	query := Select{Lead: []string{seq.SQL + "::bigint"}, Identity: table.Identity(txid.SQL + " || '/' || " + seq.SQL), Rest: fmt.Sprintf(`
		WHERE %[1]s BETWEEN $1::bigint AND $2::bigint AND CASE
			WHEN %[1]s <= $3::bigint THEN $4::pg_snapshot IS NULL
			ELSE pg_visible_in_snapshot(%[2]s, $5::pg_snapshot) AND pg_visible_in_snapshot(%[2]s, $4::pg_snapshot) IS NOT TRUE END
		ORDER BY %[3]s LIMIT $6::bigint`, seq.SQL, txid.SQL, seq.InOrder())}
	p := &Pager{
		Querier: Querier{DB: db, Table: table.Name}, table: table, limits: limits, generation: options.Generation, phase: phase,
		query: query, statement: table.Statement(query, limits.EventSize), length: NewPageLength(limits.Rows, options.BatchBytes),
	}
	p.glance = p.glanceStatement()
	return p
}

// Page returns the span's first selected rows in seq order, and the seq up to
// which the span has now been read.
func (p *Pager) Page(ctx context.Context, selection Selection, span Span) ([]*relay.Event, int64, error) {
	events, through, err := p.page(ctx, selection, span)
	if err == nil {
		err = p.table.Refer(ctx, p.DB, p.limits.Timeout, p.table.Column(Seq), events)
	}
	return events, through, err
}

func (p *Pager) page(ctx context.Context, selection Selection, span Span) ([]*relay.Event, int64, error) {
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	arguments := []string{number(span.First), number(span.Last), number(selection.Floor), selection.Old, selection.New, strconv.Itoa(p.length.Rows)}
	var events []*relay.Event
	var last int64
	bytes, overflowed := 0, false
	const manyRows = 500
	statement := p.statement
	statement.manyRows = uint64(span.Last-span.First) >= manyRows
	err := p.Select(ctx, p.limits.Timeout, statement, arguments, func(values [][]byte) {
		if overflowed {
			return
		}
		event := p.decode(&p.statement, values)
		if overflowed = len(events) > 0 && bytes+event.Footprint() > p.length.Bytes; !overflowed {
			events, bytes, last = append(events, event), bytes+event.Footprint(), Int64(values[0])
		}
	})
	if p.length.Shrink(p.length.Rows, err) {
		return p.page(ctx, selection, span)
	}
	if pgdb.IsBadEncoding(err) {
		return p.readRaw(ctx, arguments, err)
	}
	if err != nil {
		return nil, 0, err
	}
	if !overflowed && len(events) < p.length.Rows {
		return events, span.Last, nil
	}
	p.length.Fit(len(events), bytes)
	return events, last, nil
}

// readRaw reads a page's one row, which Postgres cannot send as UTF-8.
func (p *Pager) readRaw(ctx context.Context, arguments []string, cause error) ([]*relay.Event, int64, error) {
	query := p.query
	query.Raw = true
	statement := p.table.Statement(query, p.limits.EventSize)
	var row [][]byte
	err := p.Select(ctx, p.limits.Timeout, statement, arguments, func(values [][]byte) { row = CopyValues(values) })
	if err != nil || row == nil {
		return nil, NoSeq, cmp.Or(err, cause) // If the row has gone, another attempt will get further.
	}
	if err := statement.Transcode(ctx, p.table.Transcoder(p.DB, p.limits.Timeout), row[1:]); err != nil {
		return nil, NoSeq, err
	}
	return []*relay.Event{p.decode(&statement, row)}, Int64(row[0]), nil
}

func (p *Pager) decode(statement *Statement, values [][]byte) *relay.Event {
	seq := Int64(values[0])
	var buffer [relay.SequenceSize]byte
	sequence := relay.AppendSequence(buffer[:0], p.generation, p.phase, uint64(seq), 0)
	event, err := statement.Decode(values[1:], sequence, relay.Mark{Minor: uint64(seq)})
	if err != nil {
		event = Stub(event, fmt.Errorf("%s: %w", p.rowName(seq), err))
		event.Fault.Ref = strconv.FormatInt(seq, 10)
	}
	return event
}

func (p *Pager) rowName(seq int64) string {
	return fmt.Sprintf("row %s=%d of %s", p.table.Column(Seq).SQL, seq, p.table.Name)
}
