package tablehistory

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/rowset"
)

// rowRange is the position of a reader of kept rows, which reads them in seq order.
type rowRange struct {
	positions.Header
	// Origin, Old and Floor are what pruning goes by. They and Since are those of the range's start; see rowset.Boundary.
	Origin string    `json:"origin"`
	Old    string    `json:"old,omitempty"`
	Floor  *int64    `json:"floor,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	// Parts is what is left, of the seqs that Whole spans.
	Parts []part      `json:"parts"`
	Whole rowset.Span `json:"whole"`
	// Planned is a snapshot of the time of planning. With Partitions, it shows whether rows were removed since.
	Planned    string               `json:"planned,omitempty"`
	Partitions []removals.Partition `json:"partitions,omitempty"`
}

// part is the rows of a span that New sees and Old does not.
type part struct {
	rowset.Span
	Old string `json:"old,omitempty"`
	New string `json:"new"`
}

func parseRange(position relay.Position) (rowRange, error) {
	return positions.Decode[rowRange](position, positions.Rows)
}

// Progress returns the share of a range that has been read. It reports false for a position that Plan did not make.
func Progress(position relay.Position) (float64, bool) {
	at, err := parseRange(position)
	if len(at.Parts) == 0 {
		return 1, err == nil
	}
	return archive.Fraction(at.Parts[0].First, at.Whole.First, at.Whole.Last+1), true
}

// Plan finds the rows that lie between two boundaries.
func (h *History) Plan(ctx context.Context, from, to rowset.Boundary) (relay.Range, error) {
	if err := h.Check(from); err != nil {
		return relay.Range{}, err
	}
	at := rowRange{
		Header: positions.New(positions.Rows), Origin: h.Table.Origin, Planned: h.Snapshot,
		Old: from.Old, Floor: cmp.Or(from.Floor, to.Floor, h.Floor), Since: from.Since,
	}
	// Each boundary has one snapshot up to its After and another beyond, so there are up to three parts.
	ends := []int64{min(rowset.OrNoSeq(from.After), to.High), min(rowset.OrNoSeq(to.After), to.High), to.High}
	slices.Sort(ends)
	first := int64(rowset.NoSeq)
	for _, last := range slices.Compact(ends) {
		next := part{rowset.Span{First: first, Last: last}, from.SnapshotAt(last), to.SnapshotAt(last)}
		first = last + 1
		if last == rowset.NoSeq || next.New == "" || next.Old == mvcc.Everything {
			continue
		}
		found, err := h.narrow(ctx, &next)
		if err != nil {
			return relay.Range{}, err
		}
		if found {
			at.Parts = append(at.Parts, next)
			at.Whole = rowset.Span{First: at.Parts[0].First, Last: next.Last}
		}
	}
	storage, err := removals.Describe(ctx, h.Table)
	if err != nil {
		return relay.Range{}, err
	}
	if at.Partitions, err = storage.PartitionsToRead(ctx, h.High); err != nil {
		return relay.Range{}, err
	}
	partial := from.Old != "" || from.After != nil || !h.Gone.IsZero()
	return relay.Range{Position: positions.Encode(at), Omissions: relay.Omissions{Partial: partial, Gone: h.Gone}}, nil
}

// narrow shrinks a part's span to its first and last row, and reports whether it has any.
func (h *History) narrow(ctx context.Context, into *part) (found bool, err error) {
	rows := h.Table.NormalizedSQL() + " WHERE seq BETWEEN $1::bigint AND $2::bigint"
	arguments := []any{into.First, into.Last}
	if into.Old != "" {
		// OFFSET 0 makes Postgres use the txid index, instead of walking the primary key.
		rows = fmt.Sprintf(`(SELECT seq FROM %s
			WHERE txid >= pg_snapshot_xmin($3::pg_snapshot) AND txid < pg_snapshot_xmax($4::pg_snapshot)
				AND pg_visible_in_snapshot(txid, $4::pg_snapshot) AND NOT pg_visible_in_snapshot(txid, $3::pg_snapshot) OFFSET 0) selected
			WHERE seq BETWEEN $1::bigint AND $2::bigint`, h.Table.NormalizedSQL())
		arguments = append(arguments, into.Old, into.New)
	}
	var first, last *int64
	err = h.Table.Session.Search(ctx, "SELECT min(seq)::bigint, max(seq)::bigint FROM "+rows, arguments...).Scan(&first, &last)
	if first != nil {
		into.Span = rowset.Span{First: *first, Last: *last}
	}
	return first != nil, err
}

// unread needs a range with parts left.
func (e rowRange) unread(read []int64) removals.Unread {
	floor := rowset.OrNoSeq(e.Floor)
	conditions := make([]string, len(e.Parts))
	for i, part := range e.Parts {
		selection := rowset.Selection{Old: part.Old, New: part.New, Floor: floor}
		conditions[i] = fmt.Sprintf("seq BETWEEN %d AND %d AND %s", part.First, part.Last, selection.SQL())
	}
	return removals.Unread{
		Where: "(" + strings.Join(conditions, " OR ") + ")", Read: read, Since: e.Planned, Newest: e.Planned,
		Partitions: e.Partitions, Floor: floor, After: e.Parts[0].First - 1, Closed: true,
	}
}

type rangeReader struct {
	history *History
	spans   *pager.Spans
	at      rowRange

	// These are set for a replay, which must not pass over a removed row.
	storage   removals.Storage
	watch     *removals.Watch
	delivered []int64
}

// Read opens a position for which Progress reports true. Closing the reader closes the history.
func (h *History) Read(ctx context.Context, limits outboxrow.Limits, phase relay.Phase, options relay.ReadOptions) (relay.Reader, error) {
	at, err := parseRange(options.From)
	if err != nil {
		return nil, err
	}
	if err := h.Check(rowset.Boundary{Origin: at.Origin, Old: at.Old, Since: at.Since}); err != nil {
		return nil, err
	}
	querier := &pgquery.Querier{Session: h.Table.Session, Table: h.Table.Name}
	r := &rangeReader{history: h, spans: pager.NewSpans(querier, h.Table, limits, options, phase), at: at, delivered: rowset.Seqs(options.Settled)}
	if options.Route == "" {
		return r, nil
	}
	// The range's snapshots were taken before now, so one flush covers all its rows.
	flusher := pgquery.Querier{Session: h.Table.Session, Table: h.Table.Name}
	if err := flusher.Flush(ctx); err != nil {
		return nil, err
	}
	if at.Planned == "" || len(at.Parts) == 0 {
		return r, nil
	}
	if r.storage, err = removals.Describe(ctx, h.Table); err != nil {
		return nil, err
	}
	if err := r.storage.Check(ctx, at.unread(r.delivered)); err != nil {
		return nil, err
	}
	r.at.Partitions = r.storage.Partitions(at.Partitions)
	r.watch = r.storage.Watch(querier)
	r.watch.Since(at.Planned)
	return r, nil
}

// checkRead makes sure that the page which was just read lacks no row.
func (r *rangeReader) checkRead(ctx context.Context, events []*relay.Event) error {
	switch {
	case r.watch == nil:
	case r.watch.Changed:
		return pgquery.ErrChanged
	case r.watch.Removals:
		return r.storage.CheckRecords(ctx, r.at.unread(rowset.WithSeqsOf(r.delivered, events)))
	}
	return nil
}

// Next implements relay.Reader.
func (r *rangeReader) Next(ctx context.Context) (relay.Batch, error) {
	if len(r.at.Parts) == 0 {
		return relay.Batch{}, io.EOF
	}
	next := &r.at.Parts[0]
	events, through, err := r.spans.Page(ctx, rowset.Selection{Old: next.Old, New: next.New, Floor: rowset.OrNoSeq(r.at.Floor)}, next.Span)
	if err == nil {
		err = r.checkRead(ctx, events)
	}
	if err != nil {
		return relay.Batch{}, err
	}
	next.First = through + 1
	if through >= next.Last {
		r.at.Parts = r.at.Parts[1:]
	}
	return relay.Batch{Events: events, Position: positions.Encode(r.at), CaughtUp: len(r.at.Parts) == 0, Old: true}, nil
}

func (r *rangeReader) Close() { r.history.Close() }

func (*rangeReader) Commit(relay.Committed) {}

func (*rangeReader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
