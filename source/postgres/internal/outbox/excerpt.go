package outbox

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/pgdb"
)

const (
	excerptKind    = "postgres-rows"
	excerptVersion = 1
)

// excerpt is the position of a reading of kept rows, in seq order.
type excerpt struct {
	Kind    string `json:"kind"`
	Version int    `json:"version"`
	// Origin, Old and Floor are for Retention. They and Since are the start's; see Cut.
	Origin string    `json:"origin"`
	Old    string    `json:"old,omitempty"`
	Floor  *int64    `json:"floor,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	// Parts is what is left, of the seqs that Whole spans.
	Parts []part `json:"parts"`
	Whole Span   `json:"whole"`
	// Planned is a snapshot of the time of planning. With Partitions, it shows whether rows were removed since.
	Planned    string      `json:"planned,omitempty"`
	Partitions []Partition `json:"partitions,omitempty"`
}

// part is the rows of a span that New sees and Old does not.
type part struct {
	Span
	Old string `json:"old,omitempty"`
	New string `json:"new"`
}

func (e excerpt) position() relay.Position {
	text, _ := json.Marshal(e) // Strings, numbers and a time that was parsed always encode.
	return relay.Position(text)
}

func parseExcerpt(position relay.Position) (e excerpt, isOne bool) {
	err := json.Unmarshal([]byte(position), &e)
	return e, err == nil && e.Kind == excerptKind && e.Version == excerptVersion
}

// ExcerptProgress reports false for a position that is not of Past.Plan's making.
func ExcerptProgress(position relay.Position) (float64, bool) {
	e, isOne := parseExcerpt(position)
	if len(e.Parts) == 0 {
		return 1, isOne
	}
	return archive.Fraction(e.Parts[0].First, e.Whole.First, e.Whole.Last+1), isOne
}

// Plan finds the rows that lie after one cut and before another.
func (p *Past) Plan(ctx context.Context, from, to Cut) (relay.Range, error) {
	e := excerpt{Kind: excerptKind, Version: excerptVersion, Origin: p.Table.Origin, Old: from.Old, Floor: cmp.Or(from.Floor, to.Floor, p.Floor), Since: from.Since}
	if err := p.Check(from); err != nil {
		return relay.Range{}, err
	}
	// Each cut has one snapshot up to its After and another beyond, so there are up to three parts.
	first := int64(NoSeq)
	for _, last := range slices.Compact(slices.Sorted(slices.Values([]int64{min(from.after(), to.High), min(to.after(), to.High), to.High}))) {
		next := part{Span{first, last}, from.snapshotAt(last), to.snapshotAt(last)}
		if first = last + 1; last == NoSeq || next.New == "" || next.Old == everything {
			continue
		}
		if found, err := p.narrow(ctx, &next); err != nil {
			return relay.Range{}, err
		} else if found {
			e.Parts = append(e.Parts, next)
			e.Whole = Span{e.Parts[0].First, next.Last}
		}
	}
	storage, err := p.Table.Storage(ctx, p.db, p.timeout)
	if err != nil {
		return relay.Range{}, err
	}
	e.Planned = p.Snapshot
	if e.Partitions, err = storage.PartitionsToRead(ctx, p.db, p.timeout, p.High); err != nil {
		return relay.Range{}, err
	}
	partial := from.Old != "" || from.After != nil || !p.Gone.IsZero()
	return relay.Range{Position: e.position(), Omissions: relay.Omissions{Partial: partial, Gone: p.Gone}}, nil
}

// narrow spares the reader the rows on either side of a part's own.
func (p *Past) narrow(ctx context.Context, into *part) (found bool, err error) {
	rows, arguments := p.Table.Log()+" WHERE seq BETWEEN $1::bigint AND $2::bigint", []any{into.First, into.Last}
	if into.Old != "" {
		// OFFSET 0 has it use the txid index, instead of walking the primary key.
		rows, arguments = fmt.Sprintf(`(SELECT seq FROM %s
			WHERE txid >= pg_snapshot_xmin($3::pg_snapshot) AND txid < pg_snapshot_xmax($4::pg_snapshot)
				AND pg_visible_in_snapshot(txid, $4::pg_snapshot) AND NOT pg_visible_in_snapshot(txid, $3::pg_snapshot) OFFSET 0) selected
			WHERE seq BETWEEN $1::bigint AND $2::bigint`, p.Table.Log()), append(arguments, into.Old, into.New)
	}
	var first, last *int64
	err = p.search(ctx, "SELECT min(seq)::bigint, max(seq)::bigint FROM "+rows, arguments, &first, &last)
	if found = first != nil; found {
		into.Span = Span{*first, *last}
	}
	return found, err
}

type excerptReader struct {
	db    *pgdb.DB
	pager *Pager
	at    excerpt
	// These are set for a replay, which must not pass over a removed row.
	storage   Storage
	watch     *Watch
	delivered []int64
}

// ReadExcerpt opens a position for which ExcerptProgress reports true.
func (s *Retention) ReadExcerpt(ctx context.Context, limits Limits, phase relay.Phase, options relay.ReadOptions) (relay.Reader, error) {
	at, _ := parseExcerpt(options.From)
	past, err := s.OpenPast(ctx, options.Route)
	if err != nil {
		return nil, err
	}
	if err := past.Check(Cut{Origin: at.Origin, Old: at.Old, Since: at.Since}); err != nil {
		past.Close()
		return nil, err
	}
	r := &excerptReader{db: past.db, pager: NewPager(past.db, past.Table, limits, options, phase), at: at, delivered: Seqs(options.Settled)}
	// The excerpt's snapshots were taken before now, so one flush covers all its rows.
	if options.Route != "" {
		if err := new(Flusher).Flush(ctx, &Querier{DB: r.db, Table: past.Table.Name}, limits.Timeout); err != nil {
			past.Close()
			return nil, err
		}
	}
	if options.Route == "" || at.Planned == "" || len(at.Parts) == 0 {
		return r, nil
	}
	if r.storage, err = past.Table.Storage(ctx, r.db, limits.Timeout); err == nil {
		err = r.storage.Check(ctx, r.db, limits.Timeout, at.unread(r.delivered))
	}
	if err != nil {
		past.Close()
		return nil, err
	}
	r.at.Partitions, r.watch = r.storage.Partitions(at.Partitions), r.pager.Watch(r.storage)
	r.watch.Since(at.Planned)
	return r, nil
}

// Seqs gives the seq of each event that a Pager marked.
func Seqs(marks []relay.Mark) []int64 {
	seqs := make([]int64, len(marks))
	for i, mark := range marks {
		seqs[i] = int64(mark.Minor)
	}
	return seqs
}

// WithSeqsOf returns a copy of the seqs, followed by those of a Pager's events.
func WithSeqsOf(seqs []int64, events []*relay.Event) []int64 {
	seqs = slices.Clone(seqs)
	for _, event := range events {
		seqs = append(seqs, int64(event.Mark.Minor))
	}
	return seqs
}

// unread needs an excerpt with parts left.
func (e excerpt) unread(read []int64) Unread {
	floor := *cmp.Or(e.Floor, new(int64(NoSeq)))
	conditions := make([]string, len(e.Parts))
	for i, part := range e.Parts {
		conditions[i] = fmt.Sprintf("seq BETWEEN %d AND %d AND %s", part.First, part.Last, Selection{Old: part.Old, New: part.New, Floor: floor}.where())
	}
	return Unread{
		Where: "(" + strings.Join(conditions, " OR ") + ")", Read: read, Since: e.Planned, Newest: e.Planned,
		Partitions: e.Partitions, Floor: floor, After: e.Parts[0].First - 1, Closed: true,
	}
}

// checkRead makes sure that the page which was just read lacks no row.
func (r *excerptReader) checkRead(ctx context.Context, events []*relay.Event) error {
	switch {
	case r.watch == nil:
	case r.watch.Changed:
		return ErrChanged
	case r.watch.Removals:
		return r.storage.CheckRemovals(ctx, r.db, r.pager.limits.Timeout, r.at.unread(WithSeqsOf(r.delivered, events)))
	}
	return nil
}

// Next implements relay.Reader.
func (r *excerptReader) Next(ctx context.Context) (relay.Batch, error) {
	if len(r.at.Parts) == 0 {
		return relay.Batch{}, io.EOF
	}
	next, floor := &r.at.Parts[0], int64(NoSeq)
	if r.at.Floor != nil {
		floor = *r.at.Floor
	}
	events, through, err := r.pager.Page(ctx, Selection{Old: next.Old, New: next.New, Floor: floor}, next.Span)
	if err == nil {
		err = r.checkRead(ctx, events)
	}
	if err != nil {
		return relay.Batch{}, err
	}
	if next.First = through + 1; through >= next.Last {
		r.at.Parts = r.at.Parts[1:]
	}
	return relay.Batch{Events: events, Position: r.at.position(), CaughtUp: len(r.at.Parts) == 0, Old: true}, nil
}

// Close implements relay.Reader.
func (r *excerptReader) Close() { r.db.Close() }

// search runs a query that may have to look at every row.
func (p *Past) search(ctx context.Context, sql string, arguments []any, into ...any) error {
	return Search(ctx, p.db, p.timeout, sql, arguments, into...)
}

// Commit implements relay.Reader. This reader discards nothing.
func (*excerptReader) Commit(relay.Committed) {}

// Features implements relay.Reader.
func (*excerptReader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
