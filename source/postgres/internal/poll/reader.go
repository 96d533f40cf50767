package poll

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	shortestPause = 250 * time.Microsecond
	// Spans closer than this are fetched together: skipping the rows between
	// them costs less than a round trip.
	spanSlack = 256
	// longestListing is where a window's listing stops being given more time.
	longestListing = time.Hour
)

type reader struct {
	checker
	source  *Source
	options relay.ReadOptions
	pager   *outbox.Pager
	watch   *outbox.Watch
	log     *slog.Logger
	listSQL string

	at       cursor
	until    *cursor
	spans    []outbox.Span // what is left of the window, once it has been listed
	fresh    bool          // the window's snapshot was taken by this reader
	pause    time.Duration
	finished bool
	inWindow int // events read
	// trickling is set while windows are small enough for a glance.
	trickling bool

	// delivered lists the rows after the first cursor that the route has settled.
	delivered []int64
	closer    outbox.HoleCloser
	upkeep    upkeep
	flusher   outbox.Flusher
}

// Open implements relay.Source.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	r := &reader{source: s, options: options, log: options.Log, delivered: outbox.Seqs(options.Settled)}
	r.db, r.timeout = pgdb.New(s.Connection), s.Limits.Timeout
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
	if err := r.db.Prepare(ctx, r.timeout); err != nil {
		return err
	}
	if err := r.inspect(ctx); err != nil {
		return err
	}
	for _, advice := range r.table.Advice {
		r.log.Warn(advice)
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

// inspect looks at the table afresh, and makes a pager for it.
func (r *reader) inspect(ctx context.Context) error {
	table, err := outbox.Inspect(ctx, r.db, r.source.Table, r.timeout)
	if err != nil {
		return err
	}
	if r.checker, err = newChecker(ctx, r.db, r.timeout, table); err != nil {
		return err
	}
	if r.options.Route == "" {
		r.observed = r.options.From
	}
	pager := outbox.NewPager(r.db, table, r.source.Limits, r.options, relay.PhaseStream)
	if r.pager != nil {
		pager.Querier = r.pager.Querier
	}
	pager.PlanOnce = true
	r.pager, r.watch, r.listSQL = pager, pager.Watch(r.storage), listSQL(table)
	// The first query fixes the database that all later ones must find.
	return r.pager.Query(ctx, r.timeout, "SELECT", nil, func([][]byte) {})
}

func (r *reader) checkCursor(ctx context.Context) error {
	if err := r.check(ctx, &r.at, r.delivered); err != nil {
		return err
	}
	if err := r.table.CheckReplacedColumns(ctx, r.db, r.timeout, r.unreadSQL()); err != nil || r.options.Route == "" {
		return err
	}
	if err := r.table.RecordColumns(ctx, r.db, r.timeout); err != nil {
		return err
	}
	return r.coverPartitions(ctx)
}

// unreadSQL is the condition on the rows after the cursor.
func (r *reader) unreadSQL() string {
	unread := r.table.UnseenSQL(r.at.Old)
	if r.at.After != nil && r.at.New != "" {
		unread += fmt.Sprintf(" AND (%s > %d OR %s)", r.table.Column(outbox.Seq).SQL, *r.at.After, r.table.UnseenSQL(r.at.New))
	}
	return unread
}

// listSQL returns a window's new snapshot, with the first and last seq in each block of
// 1,024 that it touches. Fetching in seq order directly would walk the whole primary key.
func listSQL(table outbox.Table) string {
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
		r.watch.Since(from.removalsSince())
		events, err := r.read(ctx)
		altered := errors.Is(err, outbox.ErrColumnsChanged)
		if err != nil && !altered {
			return relay.Batch{}, err
		}
		if !r.watch.Changed && !altered {
			if err := r.checkRead(ctx, from, events); err != nil {
				return relay.Batch{}, err
			}
			if len(events) > 0 && r.options.Route != "" {
				if err := r.flusher.FlushSnapshot(ctx, &r.pager.Querier, r.timeout, r.at.New); err != nil {
					return relay.Batch{}, err
				}
			}
			r.inWindow += len(events)
			return r.batch(events), nil
		}
		// The table was truncated or rewritten, or its partitions or columns changed. Unless that is a gap, the read is repeated.
		r.at, r.spans, r.upkeep.resumed = from, nil, nil
		if err := r.inspect(ctx); err != nil {
			return relay.Batch{}, err
		}
		if err := r.checkCursor(ctx); err != nil {
			return relay.Batch{}, err
		}
		r.trickling = false
	}
}

// awaitWindow does what comes before a window is listed.
func (r *reader) awaitWindow(ctx context.Context) error {
	if r.finished {
		return io.EOF
	}
	if err := r.keepUp(ctx); err != nil {
		return err
	}
	if r.at.Numbers != nil {
		if err := r.closer.Look(ctx, r.db, r.timeout, r.table, r.seq(), r.at.Numbers, r.watch.LastOrZero()); err != nil {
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
	if r.trickling {
		events, snapshot, err := r.pager.Glance(ctx, r.selection())
		if err != nil {
			return nil, err
		}
		if snapshot != "" {
			r.at.New, r.fresh = snapshot, true
			if len(events) > 0 {
				r.at.High = max(r.at.High, seqOf(events[len(events)-1]))
			}
			return events, nil
		}
	}
	if err := r.beginWindow(ctx); err != nil {
		return nil, err
	}
	return r.page(ctx)
}

func (r *reader) selection() outbox.Selection {
	return outbox.Selection{Old: r.at.Old, New: r.at.New, Floor: seqOrNone(r.at.Floor)}
}

func (r *reader) page(ctx context.Context) ([]*relay.Event, error) {
	if len(r.spans) == 0 {
		return nil, nil
	}
	events, through, err := r.pager.Page(ctx, r.selection(), r.spans[0])
	if err != nil {
		return nil, err
	}
	r.at.After, r.at.High = &through, max(r.at.High, through)
	r.dropThrough(through)
	return events, nil
}

// batch closes the window if nothing is left of it, and chooses when and how to read the next.
func (r *reader) batch(events []*relay.Event) relay.Batch {
	if len(r.spans) > 0 {
		return relay.Batch{Events: events, Position: r.at.position()}
	}
	if r.at.Old == "" {
		r.at.Partitions = r.storage.Partitions(nil)
	}
	if r.fresh && r.at.Numbers != nil {
		r.closer.Close(r.at.Numbers, r.seq())
	}
	r.at.Old, r.at.New, r.at.After = r.at.New, "", nil
	r.at.dropAccepted()
	r.finished = r.until != nil && r.at.reached(*r.until)
	switch {
	case r.inWindow == 0:
		r.pause = min(max(2*r.pause, shortestPause), r.source.Interval)
		// An empty listing costs less than an empty glance.
		r.trickling = r.trickling && r.pause < r.source.Interval
	case r.inWindow == len(events) && r.pager.SuitsGlance(events):
		// A poll at once would find nothing, and take the processor from the events just read.
		r.pause, r.trickling = min(shortestPause, r.source.Interval), true
	default:
		r.pause, r.trickling = 0, false
	}
	r.inWindow = 0
	return relay.Batch{Events: events, Position: r.at.position(), CaughtUp: r.fresh}
}

// beginWindow lists the window that the cursor is in, or else a new one.
func (r *reader) beginWindow(ctx context.Context) error {
	r.fresh = r.at.New == ""
	if r.at.Old == "" {
		// The first window is nearly the whole table, so listing it saves nothing.
		r.spans = []outbox.Span{{First: outbox.NoSeq, Last: r.at.High}}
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
	for timeout := r.source.Limits.Timeout; ; timeout *= 2 {
		var snapshot string
		r.spans = nil
		err := r.pager.Query(ctx, timeout, r.listSQL, []string{r.at.Old, r.at.New}, func(values [][]byte) {
			if values[0] != nil {
				snapshot = string(values[0])
			}
			if values[1] != nil {
				r.addSpan(outbox.Span{First: outbox.Int64(values[1]), Last: outbox.Int64(values[2])})
			}
		})
		if err == nil {
			r.at.New = snapshot
		}
		if !pgdb.IsSlow(err) || timeout >= longestListing {
			return err
		}
		r.log.Warn("listing the backlog timed out; trying again with twice the time", "timeout", timeout)
	}
}

func (r *reader) addSpan(span outbox.Span) {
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

// Close implements relay.Reader.
func (r *reader) Close() { r.db.Close() }

// Commit implements relay.Reader. This reader discards nothing.
func (*reader) Commit(relay.Committed) {}

// Features implements relay.Reader.
func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
