// Package serial keeps track of which numbers of a sequence a reader has seen. A reader uses that to notice
// a sequence that was restarted, and to show that a truncated table or a dropped partition had no unread row.
package serial

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/rowset"
)

const (
	// maxHoles bounds a position's size.
	maxHoles = 64
	// maxLateHoles is how many holes outlive their transactions where writers may supply the number.
	maxLateHoles = 16
)

// Numbers says which of a sequence's numbers a reader may still meet. A row that commits late fills
// a hole, but a row from a restarted sequence has a number that was read or given up before.
type Numbers struct {
	// Top is the highest number that was read.
	Top int64 `json:"top"`
	// Final is a number up to which every transaction that drew one has ended, and its row was read.
	Final int64 `json:"final"`
	// Unsure is a number up to which Holes is incomplete: any number between Final and Unsure may be unread.
	Unsure int64 `json:"unsure,omitempty"`
	// Holes are the unread numbers below Top, in ascending order.
	Holes []rowset.Span `json:"holes,omitempty"`
}

// Expects reports whether a row with this number can be one that has not been read.
func (n *Numbers) Expects(number int64) bool {
	return number > n.Top || n.Final < number && number <= n.Unsure || n.holeOf(number) >= 0
}

// Expected lists the numbers below Top that Expects.
func (n *Numbers) Expected() []rowset.Span {
	return append([]rowset.Span{{First: n.Final + 1, Last: n.Unsure}}, n.Holes...)
}

func (n *Numbers) holeOf(number int64) int {
	return slices.IndexFunc(n.Holes, func(hole rowset.Span) bool { return hole.First <= number && number <= hole.Last })
}

// Add notes that a row was read.
func (n *Numbers) Add(number int64, column catalog.Column) {
	if number > n.Top {
		if number <= n.Final {
			n.Final = n.Top // The sequence was set back to a number above Top.
		}
		first := n.Top + 1
		// In any other column, a writer may yet insert a number that it drew in an earlier transaction.
		if column.Generated {
			first = max(first, n.Final+1)
		}
		if first < number {
			n.Holes = append(n.Holes, rowset.Span{First: first, Last: number - 1})
		}
		n.Top = number
	} else if at := n.holeOf(number); at >= 0 {
		hole := n.Holes[at]
		rest := []rowset.Span{{First: hole.First, Last: number - 1}, {First: number + 1, Last: hole.Last}}
		rest = slices.DeleteFunc(rest, func(s rowset.Span) bool { return s.First > s.Last })
		n.Holes = slices.Replace(n.Holes, at, at+1, rest...)
	}
	if len(n.Holes) > maxHoles {
		n.Unsure = max(n.Unsure, n.Holes[0].Last)
		n.Holes = slices.Delete(n.Holes, 0, 1)
	}
}

// finish gives up the numbers up to last. Unless the column is Generated, a writer
// may have drawn a number in an earlier transaction, so the newest holes stay.
func (n *Numbers) finish(last int64, column catalog.Column) {
	n.Final = last
	if n.Unsure <= last {
		n.Unsure = 0
	}
	finished := 0
	for finished < len(n.Holes) && n.Holes[finished].Last <= last {
		finished++
	}
	if !column.Generated {
		finished = max(0, finished-maxLateHoles)
	}
	n.Holes = slices.Delete(n.Holes, 0, finished)
}

// Unread lists the numbers up to last that may belong to a row that has not been read.
func (n *Numbers) Unread(last int64) (spans []rowset.Span) {
	all := slices.Concat([]rowset.Span{{First: rowset.NoSeq, Last: n.Unsure}}, n.Holes, []rowset.Span{{First: n.Top + 1, Last: last}})
	for _, span := range all {
		span.First = max(span.First, n.Final+1)
		span.Last = min(span.Last, last)
		if span.First <= span.Last {
			spans = append(spans, span)
		}
	}
	return spans
}

// ReusedSQL is the condition that the column has a number which was read or given up before.
func (n *Numbers) ReusedSQL(column catalog.Column) string {
	condition := fmt.Sprintf("%s <= %d", column.SQL, n.Top)
	for _, span := range n.Expected() {
		condition += fmt.Sprintf(" AND %s NOT BETWEEN %d AND %d", column.SQL, span.First, span.Last)
	}
	return condition
}

// NumbersAt is for a new position whose snapshot was taken after the table was described, and sees rows up to high.
func NumbersAt(ctx context.Context, table catalog.Table, snapshot string, high int64) (*Numbers, error) {
	numbers := &Numbers{Top: high, Unsure: max(0, high-1)}
	last := max(high, rowset.OrNoSeq(table.LastSeq))
	writers, err := Writers(ctx, table, table.Seq())
	if err != nil || len(writers) > 0 {
		return numbers, err
	}
	var late bool
	newRows := table.NewRowsSQL("$1::pg_snapshot", "(SELECT pg_current_snapshot())")
	err = table.Session.Search(ctx, "SELECT EXISTS (SELECT FROM ("+newRows+" OFFSET 0) late WHERE seq <= $2::bigint)", snapshot, last).Scan(&late)
	if !late {
		numbers.finish(last, table.Seq())
	}
	return numbers, err
}

// prepared names every prepared transaction among the writers, since PREPARE gives a transaction a new virtual id.
const prepared = "prepared"

// Writers lists the open transactions that have drawn from the column's sequence or written to the table.
func Writers(ctx context.Context, table catalog.Table, column catalog.Column) ([]string, error) {
	return table.Session.Texts(ctx, `
		SELECT DISTINCT CASE WHEN pid IS NULL THEN '`+prepared+`' ELSE virtualtransaction END FROM pg_locks
		WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
			AND relation IN (to_regclass($1), to_regclass($2)) AND mode = 'RowExclusiveLock'`, table.Name, column.Sequence.Name)
}

// StillOpen returns those of the earlier writers that may not have ended.
func StillOpen(earlier, now []string) []string {
	return slices.DeleteFunc(now, func(writer string) bool { return writer != prepared && !slices.Contains(earlier, writer) })
}

// HoleCloser finds out when a hole can no longer be filled. A transaction keeps a lock on a sequence from
// nextval until it ends, so unlike a snapshot this is not held up by transactions that write elsewhere.
type HoleCloser struct {
	// upTo is the last number that writers could have drawn, while waiting is set.
	upTo    int64
	writers []string
	waiting bool
	// lookAt limits the queries of pg_locks, which briefly hold up all other locking.
	lookAt time.Time
}

// Look must come before the snapshot whose rows are read next. The sequence has given out last, or 0 if that is unknown.
func (c *HoleCloser) Look(ctx context.Context, table catalog.Table, column catalog.Column, numbers *Numbers, last int64) error {
	const burst = 10
	interval := 500 * time.Millisecond
	// A partition that is dropped while a rollback's hole is still open counts as a gap.
	if table.HasPartitions && table.Pageable {
		interval = 50 * time.Millisecond
	}
	if last > 0 && last < numbers.Final {
		// The sequence was set back over numbers that no row had.
		numbers.Final = last
		c.waiting = false
	}
	last = max(last, numbers.Top)
	if c.ready() || time.Now().Before(c.lookAt) || len(numbers.Unread(last)) == 0 {
		return nil
	}
	if earliest := time.Now().Add(-burst * interval); c.lookAt.Before(earliest) {
		c.lookAt = earliest
	}
	c.lookAt = c.lookAt.Add(interval)
	writers, err := Writers(ctx, table, column)
	switch {
	case err != nil:
		return err
	case c.waiting && len(writers) > 0:
		c.writers = StillOpen(c.writers, writers)
	default:
		c.upTo = last
		c.writers = writers
		c.waiting = true
	}
	return nil
}

func (c *HoleCloser) ready() bool { return c.waiting && len(c.writers) == 0 }

// Close is called once all the rows of a snapshot that was taken after Look have been read.
func (c *HoleCloser) Close(numbers *Numbers, column catalog.Column) {
	if c.ready() {
		numbers.finish(c.upTo, column)
		c.waiting = false
	}
}
