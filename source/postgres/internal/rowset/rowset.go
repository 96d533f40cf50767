// Package rowset describes sets of an outbox's rows by their seq and txid, and gives the SQL conditions for them.
// The conditions call the two columns "seq" and "txid", as catalog.Table.NormalizedSQL does.
package rowset

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// NoSeq is below every seq.
const NoSeq = math.MinInt64

// OrNoSeq returns the seq, or NoSeq for nil.
func OrNoSeq(seq *int64) int64 {
	if seq == nil {
		return NoSeq
	}
	return *seq
}

// Seqs returns the seq of each row whose event has one of the marks.
func Seqs(marks []relay.Mark) []int64 {
	seqs := make([]int64, len(marks))
	for i, mark := range marks {
		seqs[i] = int64(mark.Minor)
	}
	return seqs
}

// SeqOf returns the seq of an event that was read by span.
func SeqOf(event *relay.Event) int64 { return int64(event.Mark.Minor) }

// WithSeqsOf returns a copy of the seqs, followed by those of the events.
func WithSeqsOf(seqs []int64, events []*relay.Event) []int64 {
	seqs = slices.Clone(seqs)
	for _, event := range events {
		seqs = append(seqs, SeqOf(event))
	}
	return seqs
}

// Span is a range of seq, with both ends included.
type Span struct {
	First int64 `json:"first"`
	Last  int64 `json:"last"`
}

// SpanArrays gives spans as the two arguments of an unnest.
func SpanArrays(spans []Span) (firsts, lasts []int64) {
	for _, span := range spans {
		firsts = append(firsts, span.First)
		lasts = append(lasts, span.Last)
	}
	return firsts, lasts
}

// Selection is the rows whose transactions are visible in snapshot New and not
// in Old, which may be empty.
//
// Rows up to Floor came from another cluster, so their txids mean nothing here.
// They count as older than every snapshot.
type Selection struct {
	Old, New string
	Floor    int64
}

func snapshotSQL(snapshot string) string { return pgquery.Literal(snapshot) + "::pg_snapshot" }

// SQL is the condition on a selected row.
func (s Selection) SQL() string {
	if s.Old == "" {
		return fmt.Sprintf("(seq <= %d OR pg_visible_in_snapshot(txid, %s))", s.Floor, snapshotSQL(s.New))
	}
	const sql = "seq > %d AND txid >= pg_snapshot_xmin(%[2]s) AND NOT pg_visible_in_snapshot(txid, %[2]s) AND pg_visible_in_snapshot(txid, %[3]s)"
	return fmt.Sprintf(sql, s.Floor, snapshotSQL(s.Old), snapshotSQL(s.New))
}

// Boundary divides an outbox's rows. Before it lie those that Old sees, and those up
// to After that New sees. Its zero value is before them all.
type Boundary struct {
	Old, New string
	After    *int64
	// High is a seq that no row before the boundary is above.
	High int64
	// Origin is empty for a boundary that was made just now, and Floor is as in Selection.
	Origin string
	Floor  *int64
	// Since is the time that the boundary stands for, if it does.
	Since time.Time
}

// SnapshotAt returns the snapshot that decides whether the row with this seq lies before the boundary.
func (b Boundary) SnapshotAt(seq int64) string {
	if seq <= OrNoSeq(b.After) {
		return b.New
	}
	return b.Old
}

// AfterSQL is the condition on a row that lies after the boundary.
func (b Boundary) AfterSQL() string {
	floor := OrNoSeq(b.Floor)
	where := Selection{Old: b.Old, New: mvcc.Everything, Floor: floor}.SQL()
	if b.After != nil && b.New != "" {
		where += fmt.Sprintf(" AND NOT (seq <= %d AND (seq <= %d OR pg_visible_in_snapshot(txid, %s)))", *b.After, floor, snapshotSQL(b.New))
	}
	return where
}
