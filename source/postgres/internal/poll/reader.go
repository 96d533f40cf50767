package poll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
)

const (
	shortestPause = 250 * time.Microsecond
	// Spans closer than this are fetched together: skipping the rows between
	// them costs less than a round trip.
	spanSlack = 256
	// longestListing is where a window's listing stops being given more time.
	longestListing = time.Hour
)

// reader reads one window after another. Only the goroutine that calls Next uses it.
type reader struct {
	source  *Source
	options relay.ReadOptions
	// querier lasts as long as the reader, so that it notices a restart of the database. describe replaces the fields after it.
	querier pgquery.Querier
	checker checker
	pager   *pager.Spans
	watch   *removals.Watch
	listSQL string

	at       cursor
	until    *cursor
	finished bool
	// delivered lists the rows after the first cursor that the route has settled.
	delivered []int64
	closer    serial.HoleCloser
	upkeep    upkeep

	// spans is what is left of the window, once it has been listed, and inWindow counts the events that were read from it.
	spans    []rowset.Span
	inWindow int
	// fresh is set if this reader took the window's snapshot.
	fresh bool
	// oldAt and newAt are times just before the cursor's two snapshots were taken. Each is zero unless this reader took the snapshot.
	oldAt, newAt time.Time
	// pause comes before the next window. useFastPath is set while windows are small enough to read in one query.
	pause       time.Duration
	useFastPath bool
}

// Open implements relay.Source.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	r := &reader{source: s, options: options, delivered: rowset.Seqs(options.Settled)}
	r.querier = pgquery.Querier{Session: s.Outbox.NewSession(), PlanOnce: true}
	if err := r.open(ctx, options); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (r *reader) open(ctx context.Context, options relay.ReadOptions) (err error) {
	if r.at, err = parseCursor(options.From); err != nil {
		return err
	}
	if options.Until != "" {
		until, err := parseCursor(options.Until)
		if err != nil {
			return err
		}
		r.until = &until
	}
	if err := r.querier.Session.DB.Prepare(ctx, r.querier.Session.Timeout); err != nil {
		return err
	}
	if err := r.describe(ctx); err != nil {
		return err
	}
	for _, advice := range r.checker.table.Advice {
		options.Log.Warn(advice)
	}
	if options.Route != "" {
		if err := r.register(ctx); err != nil {
			return err
		}
	}
	if err := r.checkCursor(ctx); err != nil {
		return err
	}
	r.noteResumed()
	return nil
}

// describe looks at the table afresh, and makes a pager for it.
func (r *reader) describe(ctx context.Context) error {
	session := r.querier.Session
	table, err := catalog.Inspect(ctx, session.DB, r.source.Outbox.Spec, session.Timeout)
	if err != nil {
		return err
	}
	if r.checker, err = newChecker(ctx, table); err != nil {
		return err
	}
	if r.options.Route == "" {
		r.checker.observed = r.options.From
	}
	r.querier.Table = cmp.Or(r.querier.Table, table.Name)
	r.pager = pager.NewSpans(&r.querier, table, r.source.Outbox.Limits, r.options, relay.PhaseStream)
	r.watch = r.checker.storage.Watch(&r.querier)
	r.listSQL = listSQL(table)
	// The first query fixes the database that all later ones must find.
	return r.querier.Run(ctx, pgquery.Query{SQL: "SELECT"}, nil)
}

// recheck describes a table that has changed, and makes sure that the change is no gap.
func (r *reader) recheck(ctx context.Context) error {
	if err := r.describe(ctx); err != nil {
		return err
	}
	return r.checkCursor(ctx)
}

func (r *reader) checkCursor(ctx context.Context) error {
	if err := r.checker.check(ctx, &r.at, r.delivered); err != nil {
		return err
	}
	if err := r.checker.table.CheckReplacedColumns(ctx, r.unreadSQL()); err != nil || r.options.Route == "" {
		return err
	}
	if err := r.checker.table.RecordColumns(ctx); err != nil {
		return err
	}
	return r.coverPartitions(ctx)
}

// unreadSQL is the condition on the rows after the cursor.
func (r *reader) unreadSQL() string {
	unread := r.checker.table.UnseenSQL(r.at.Old)
	if r.at.After != nil && r.at.New != "" {
		unread += fmt.Sprintf(" AND (%s > %d OR %s)", r.checker.table.Seq().SQL, *r.at.After, r.checker.table.UnseenSQL(r.at.New))
	}
	return unread
}

// listSQL returns a window's new snapshot, with the first and last seq in each block of
// 1,024 that it touches. Fetching in seq order directly would walk the whole primary key.
func listSQL(table catalog.Table) string {
	return fmt.Sprintf(`
		WITH w AS MATERIALIZED (SELECT $1::pg_snapshot AS old, coalesce($2::pg_snapshot, pg_current_snapshot()) AS new)
		SELECT CASE WHEN row_number() OVER (ORDER BY first) = 1 THEN w.new::text END, first, last
		FROM w LEFT JOIN LATERAL (
			SELECT min(seq)::bigint AS first, max(seq)::bigint AS last FROM (%s) selected GROUP BY seq::bigint >> 10
		) blocks ON true ORDER BY first`, table.NewRowsSQL("w.old", "w.new"))
}

// Next implements relay.Reader.
func (r *reader) Next(ctx context.Context) (relay.Batch, error) {
	if len(r.spans) == 0 {
		if err := r.awaitWindow(ctx); err != nil {
			return relay.Batch{}, err
		}
	}
	for {
		from := r.at
		if from.New == "" {
			r.newAt = time.Now()
		}
		r.watch.Since(from.removalsSince())
		events, err := r.read(ctx)
		if err == nil && !r.watch.Changed {
			return r.finishRead(ctx, from, events)
		}
		if err != nil && !errors.Is(err, pgquery.ErrColumnsChanged) {
			return relay.Batch{}, err
		}
		// The table was truncated or rewritten, or its partitions or columns changed. Unless that is a gap, the read is repeated.
		r.at = from
		r.spans = nil
		r.upkeep.resumed = nil
		r.useFastPath = false
		if err := r.recheck(ctx); err != nil {
			return relay.Batch{}, err
		}
	}
}

// finishRead checks the events that were read from a cursor, and waits until they are on disk.
func (r *reader) finishRead(ctx context.Context, from cursor, events []*relay.Event) (relay.Batch, error) {
	if err := r.checkRead(ctx, from, events); err != nil {
		return relay.Batch{}, err
	}
	if len(events) > 0 && r.options.Route != "" {
		if err := r.querier.FlushSnapshot(ctx, r.at.New); err != nil {
			return relay.Batch{}, err
		}
	}
	r.inWindow += len(events)
	return r.batch(events), nil
}

// checkRead makes sure that a read from a cursor missed no row and met no reused seq. A row that
// was removed before the read has a record by the time of the read's guard, which follows it.
func (r *reader) checkRead(ctx context.Context, from cursor, events []*relay.Event) error {
	table := r.checker.table
	seq := table.Seq()
	if err := r.watch.Sequence.Check(table, seq, r.at.High); err != nil {
		return err
	}
	if r.watch.Removals {
		read := rowset.WithSeqsOf(r.delivered, events)
		if err := r.checker.unlessRouteMoves(ctx, r.checker.storage.CheckRecords(ctx, from.unread(read))); err != nil {
			return err
		}
		r.upkeep.removals = true
	}
	numbers := r.at.Numbers
	if numbers == nil || from.Old == "" {
		return nil
	}
	for _, event := range events {
		if !numbers.Expects(rowset.SeqOf(event)) {
			return serial.Restarted(table, seq, numbers.Top, rowset.SeqOf(event))
		}
		numbers.Add(rowset.SeqOf(event), seq)
	}
	return nil
}

// awaitWindow does the periodic work that falls between two windows, and then pauses.
func (r *reader) awaitWindow(ctx context.Context) error {
	if r.finished {
		return io.EOF
	}
	if err := r.runUpkeep(ctx); err != nil {
		return err
	}
	if r.at.Numbers != nil {
		if err := r.closer.Look(ctx, r.checker.table, r.checker.table.Seq(), r.at.Numbers, r.watch.Sequence.Last); err != nil {
			return err
		}
	}
	if r.pause > 0 && !backoff.Sleep(ctx, r.pause) {
		return ctx.Err()
	}
	return nil
}

// read returns the window's next page, and begins a window if none is open.
func (r *reader) read(ctx context.Context) ([]*relay.Event, error) {
	if len(r.spans) > 0 {
		return r.page(ctx)
	}
	if r.useFastPath {
		events, snapshot, err := r.pager.ReadSmallWindow(ctx, r.selection())
		if err != nil {
			return nil, err
		}
		if snapshot != "" {
			r.at.New = snapshot
			r.fresh = true
			if len(events) > 0 {
				r.at.High = max(r.at.High, rowset.SeqOf(events[len(events)-1]))
			}
			return events, nil
		}
	}
	if err := r.beginWindow(ctx); err != nil {
		return nil, err
	}
	return r.page(ctx)
}

func (r *reader) selection() rowset.Selection {
	return rowset.Selection{Old: r.at.Old, New: r.at.New, Floor: rowset.OrNoSeq(r.at.Floor)}
}

func (r *reader) page(ctx context.Context) ([]*relay.Event, error) {
	if len(r.spans) == 0 {
		return nil, nil
	}
	events, through, err := r.pager.Page(ctx, r.selection(), r.spans[0])
	if err != nil {
		return nil, err
	}
	r.at.After = &through
	r.at.High = max(r.at.High, through)
	r.dropThrough(through)
	return events, nil
}

// batch closes the window if nothing is left of it, and chooses when and how to read the next.
func (r *reader) batch(events []*relay.Event) relay.Batch {
	notBefore := r.oldAt
	if len(r.spans) > 0 {
		return relay.Batch{Events: events, Position: r.at.position(), NotBefore: notBefore}
	}
	r.oldAt = r.newAt
	if r.at.Old == "" {
		r.at.Partitions = r.checker.storage.Partitions(nil)
	}
	if r.fresh && r.at.Numbers != nil {
		r.closer.Close(r.at.Numbers, r.checker.table.Seq())
	}
	r.at.Old = r.at.New
	r.at.New = ""
	r.at.After = nil
	if r.at.Accepted != "" && mvcc.Covers(r.at.Old, r.at.Accepted) {
		r.at.Accepted = ""
	}
	r.finished = r.until != nil && r.at.reached(*r.until)
	switch {
	case r.inWindow == 0:
		r.pause = min(max(2*r.pause, shortestPause), r.source.Interval)
		// An empty listing costs less than an empty small window.
		r.useFastPath = r.useFastPath && r.pause < r.source.Interval
	case r.inWindow == len(events) && r.pager.IsSmallWindow(events):
		// A poll at once would find nothing, and take the processor from the events just read.
		r.pause = min(shortestPause, r.source.Interval)
		r.useFastPath = true
	default:
		r.pause = 0
		r.useFastPath = false
	}
	r.inWindow = 0
	return relay.Batch{Events: events, Position: r.at.position(), CaughtUp: r.fresh, NotBefore: notBefore}
}

// beginWindow lists the window that the cursor is in, or else a new one.
func (r *reader) beginWindow(ctx context.Context) error {
	r.fresh = r.at.New == ""
	if r.at.Old == "" {
		// The first window is nearly the whole table, so listing it saves nothing.
		r.spans = []rowset.Span{{First: rowset.NoSeq, Last: r.at.High}}
	} else if err := r.list(ctx); err != nil {
		return err
	}
	if r.at.After != nil {
		r.dropThrough(*r.at.After)
	}
	return nil
}

// list gives a slow listing more time, since a window cannot be split without
// breaking order, and after a long outage it can be of any size.
func (r *reader) list(ctx context.Context) error {
	for timeout := r.source.Outbox.Limits.Timeout; ; timeout *= 2 {
		var snapshot string
		r.spans = nil
		query := pgquery.Query{SQL: r.listSQL, Arguments: []string{r.at.Old, r.at.New}, Timeout: timeout}
		err := r.querier.Run(ctx, query, func(values [][]byte) {
			if values[0] != nil {
				snapshot = string(values[0])
			}
			if values[1] != nil {
				r.addSpan(rowset.Span{First: pgquery.Int64(values[1]), Last: pgquery.Int64(values[2])})
			}
		})
		if err == nil {
			r.at.New = snapshot
		}
		if !pgdb.IsSlow(err) || timeout >= longestListing {
			return err
		}
		r.options.Log.Warn("listing the backlog timed out; trying again with twice the time", "timeout", timeout)
	}
}

func (r *reader) addSpan(span rowset.Span) {
	if last := len(r.spans) - 1; last >= 0 && span.First <= r.spans[last].Last+spanSlack {
		r.spans[last].Last = span.Last
		return
	}
	r.spans = append(r.spans, span)
}

func (r *reader) dropThrough(seq int64) {
	for len(r.spans) > 0 && r.spans[0].Last <= seq {
		r.spans = r.spans[1:]
	}
	if len(r.spans) > 0 {
		r.spans[0].First = max(r.spans[0].First, seq+1)
	}
}

func (r *reader) Close() { r.querier.Session.DB.Close() }

// Commit does nothing, because pruning reads the stored checkpoints of all routes.
func (*reader) Commit(relay.Committed) {}

func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
