package outbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

const (
	// mostHoles bounds a position's size.
	mostHoles = 64
	// mostLateHoles is how many holes outlive their transactions where writers may supply the number.
	mostLateHoles = 16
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
	Holes []Span `json:"holes,omitempty"`
}

// Countable reports whether the column's numbers come one by one from a sequence, as Numbers needs.
func (c Column) Countable() bool { return c.Sequence != nil && c.Sequence.Increment == 1 }

// Expects reports whether a row with this number can be one that has not been read.
func (n *Numbers) Expects(number int64) bool {
	return number > n.Top || n.Final < number && number <= n.Unsure || n.holeOf(number) >= 0
}

// Expected lists the numbers below Top that Expects.
func (n *Numbers) Expected() []Span { return append([]Span{{n.Final + 1, n.Unsure}}, n.Holes...) }

func (n *Numbers) holeOf(number int64) int {
	return slices.IndexFunc(n.Holes, func(hole Span) bool { return hole.First <= number && number <= hole.Last })
}

// Add notes that a row was read.
func (n *Numbers) Add(number int64, column Column) {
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
			n.Holes = append(n.Holes, Span{first, number - 1})
		}
		n.Top = number
	} else if at := n.holeOf(number); at >= 0 {
		hole := n.Holes[at]
		rest := slices.DeleteFunc([]Span{{hole.First, number - 1}, {number + 1, hole.Last}}, func(s Span) bool { return s.First > s.Last })
		n.Holes = slices.Replace(n.Holes, at, at+1, rest...)
	}
	if len(n.Holes) > mostHoles {
		n.Unsure = max(n.Unsure, n.Holes[0].Last)
		n.Holes = slices.Delete(n.Holes, 0, 1)
	}
}

// finish gives up the numbers up to last. Unless the column is Generated, a writer
// may have drawn a number in an earlier transaction, so the newest holes stay.
func (n *Numbers) finish(last int64, column Column) {
	n.Final = last
	if n.Unsure <= last {
		n.Unsure = 0
	}
	finished := 0
	for finished < len(n.Holes) && n.Holes[finished].Last <= last {
		finished++
	}
	if !column.Generated {
		finished = max(0, finished-mostLateHoles)
	}
	n.Holes = slices.Delete(n.Holes, 0, finished)
}

// open lists the numbers up to last that may belong to a row that has not been read.
func (n *Numbers) open(last int64) (spans []Span) {
	for _, span := range slices.Concat([]Span{{NoSeq, n.Unsure}}, n.Holes, []Span{{n.Top + 1, last}}) {
		if span = (Span{max(span.First, n.Final+1), min(span.Last, last)}); span.First <= span.Last {
			spans = append(spans, span)
		}
	}
	return spans
}

// NumbersAt is for a new position whose snapshot was taken after the table was described, and sees rows up to high.
func (t Table) NumbersAt(ctx context.Context, db *pgdb.DB, timeout time.Duration, snapshot string, high int64) (*Numbers, error) {
	numbers, last := &Numbers{Top: high, Unsure: max(0, high-1)}, high
	if t.LastSeq != nil {
		last = max(last, *t.LastSeq)
	}
	writers, err := t.writers(ctx, db, timeout, t.Column(Seq))
	if err != nil || len(writers) > 0 {
		return numbers, err
	}
	var late bool
	err = Search(ctx, db, timeout, fmt.Sprintf("SELECT EXISTS (SELECT FROM (%s OFFSET 0) late WHERE seq <= $2::bigint)",
		t.NewRowsSQL("$1::pg_snapshot", "(SELECT pg_current_snapshot())")), []any{snapshot, last}, &late)
	if !late {
		numbers.finish(last, t.Column(Seq))
	}
	return numbers, err
}

// SequenceFell is the gap of a sequence that now gives out numbers at or below one that was read.
func (t Table) SequenceFell(column Column, high, now int64) error {
	return relay.StickyGapf("%s has held %s %d, but "+sequenceFell+" to %d: it was restarted; "+
		"setval alone does not end the halt, so reset the checkpoint; if the sequence or the rows need a change first, the reset refuses and prints the statement; "+
		"with `progress: cursor`, first delete the rows that were delivered, or a reset to earliest sends them again",
		t.Name, column.SQL, high, now)
}

// writers lists the open transactions that have drawn from the column's sequence or written to the table.
// A prepared transaction gets a new virtual id, so all of those share one name.
func (t Table) writers(ctx context.Context, db *pgdb.DB, timeout time.Duration, column Column) (writers []string, err error) {
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT ARRAY(SELECT DISTINCT CASE WHEN pid IS NULL THEN '`+prepared+`' ELSE virtualtransaction END FROM pg_locks
				WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
					AND relation IN (to_regclass($1), to_regclass($2)) AND mode = 'RowExclusiveLock')`, t.Name, column.Sequence.Name).Scan(&writers)
	})
	return writers, err
}

const prepared = "prepared"

// stillOpen returns those of the earlier writers that may not have ended.
func stillOpen(earlier, now []string) []string {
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
func (c *HoleCloser) Look(ctx context.Context, db *pgdb.DB, timeout time.Duration, table Table, column Column, numbers *Numbers, last int64) error {
	const burst = 10
	interval := 500 * time.Millisecond
	// A partition that is dropped while a rollback's hole is still open counts as a gap.
	if table.hasPartitions && table.Pageable {
		interval = 50 * time.Millisecond
	}
	if last > 0 && last < numbers.Final {
		numbers.Final, c.waiting = last, false // The sequence was set back over numbers that no row had.
	}
	last = max(last, numbers.Top)
	if c.ready() || time.Now().Before(c.lookAt) || len(numbers.open(last)) == 0 {
		return nil
	}
	if earliest := time.Now().Add(-burst * interval); c.lookAt.Before(earliest) {
		c.lookAt = earliest
	}
	c.lookAt = c.lookAt.Add(interval)
	writers, err := table.writers(ctx, db, timeout, column)
	switch {
	case err != nil:
		return err
	case c.waiting && len(writers) > 0:
		c.writers = stillOpen(c.writers, writers)
	default:
		c.upTo, c.writers, c.waiting = last, writers, true
	}
	return nil
}

func (c *HoleCloser) ready() bool { return c.waiting && len(c.writers) == 0 }

// Close is called once all the rows of a snapshot that was taken after Look have been read.
func (c *HoleCloser) Close(numbers *Numbers, column Column) {
	if c.ready() {
		numbers.finish(c.upTo, column)
		c.waiting = false
	}
}
