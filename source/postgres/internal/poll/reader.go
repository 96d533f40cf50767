package poll

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/custody"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/wire"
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
	source  *Source
	db      *pgdb.DB
	pager   *outbox.Pager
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
}

// Open implements relay.Source.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	r := &reader{source: s, db: pgdb.New(s.Connection), log: options.Log}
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
	limits := r.source.Limits
	if err := r.db.Prepare(ctx, limits.Timeout); err != nil {
		return err
	}
	table, err := outbox.Inspect(ctx, r.db, r.source.Table, limits.Timeout)
	if err != nil {
		return err
	}
	for _, advice := range table.Advice {
		r.log.Warn(advice)
	}
	r.pager = outbox.NewPager(r.db, table, limits, options, wire.PhaseStream)
	r.pager.PlanOnce, r.listSQL = true, listSQL(table)
	// The first query fixes the database that all later ones must find.
	if err := r.pager.Query(ctx, limits.Timeout, "SELECT", nil, func([][]byte) {}); err != nil {
		return err
	}
	if options.Route != "" {
		if err := table.RecordHistory(ctx, r.db, limits.Timeout); err != nil {
			return err
		}
	}
	return r.checkHistory(ctx, table, options.Route)
}

// checkHistory registers the route's hold and makes sure that the table still
// has all that follows the cursor.
func (r *reader) checkHistory(ctx context.Context, table outbox.Table, route string) error {
	var now string
	var horizon uint64
	err := r.db.Transact(ctx, r.source.Limits.Timeout, func(batch *pgx.Batch) {
		if route != "" {
			outbox.QueueHolds(batch, table, []string{route})
		}
		batch.Queue(`SELECT pg_current_snapshot()::text, coalesce((SELECT txid::text::bigint FROM relay.horizons WHERE origin = $1), 0)`, table.Origin).
			QueryRow(func(row pgx.Row) error { return row.Scan(&now, &horizon) })
	})
	if err != nil {
		return err
	}
	current, err := outbox.ParseSnapshot(now)
	if err != nil {
		return err
	}
	newest, _ := r.at.newest() // parseCursor has checked it.
	old, noOld := outbox.ParseSnapshot(r.at.Old)
	switch {
	case r.at.Origin != table.Origin:
		return fmt.Errorf("%w: the checkpoint belongs to cluster/database/table %s, but %s is %s: the database was restored or upgraded, or the table was replaced",
			relay.ErrGap, r.at.Origin, table.Name, table.Origin)
	case newest.Xmax > current.Xmax:
		return fmt.Errorf("%w: the checkpoint is at transaction %d, but the database has only reached %d: it was restored to an earlier time",
			custody.ErrFadingGap, newest.Xmax, current.Xmax)
	case noOld == nil && horizon >= old.Xmin:
		return fmt.Errorf("%w: the checkpoint is at transaction %d, but rows of %s were pruned up to transaction %d",
			relay.ErrGap, old.Xmin, table.Name, horizon)
	case table.LastSeq != nil && *table.LastSeq < r.at.High:
		return fmt.Errorf("%w: %s has held seq %d, but its sequence is at %d: it was restarted; setval alone does not end the halt, so use it to move the sequence past any rows that remain, then reset the checkpoint",
			custody.ErrFadingGap, table.Name, r.at.High, *table.LastSeq)
	}
	return nil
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
	if len(r.spans) > 0 {
		return r.page(ctx)
	}
	if r.finished {
		return relay.Batch{}, io.EOF
	}
	if r.pause > 0 && !backoff.Sleep(ctx, r.pause) {
		return relay.Batch{}, ctx.Err()
	}
	if r.trickling {
		events, snapshot, err := r.pager.Glance(ctx, r.selection())
		if err != nil {
			return relay.Batch{}, err
		}
		if snapshot != "" {
			r.at.New, r.fresh, r.inWindow = snapshot, true, len(events)
			if len(events) > 0 {
				r.at.High = max(r.at.High, int64(events[len(events)-1].Mark.Minor)) // That is its seq.
			}
			return r.batch(events), nil
		}
	}
	if err := r.beginWindow(ctx); err != nil {
		return relay.Batch{}, err
	}
	return r.page(ctx)
}

func (r *reader) selection() outbox.Selection {
	return outbox.Selection{Old: r.at.Old, New: r.at.New, Floor: seqOrNone(r.at.Floor)}
}

func (r *reader) page(ctx context.Context) (relay.Batch, error) {
	if len(r.spans) == 0 {
		return r.batch(nil), nil
	}
	events, through, err := r.pager.Page(ctx, r.selection(), r.spans[0])
	if err != nil {
		return relay.Batch{}, err
	}
	r.at.After, r.at.High, r.inWindow = &through, max(r.at.High, through), r.inWindow+len(events)
	r.dropThrough(through)
	return r.batch(events), nil
}

// batch closes the window if nothing is left of it, and chooses when and how to read the next.
func (r *reader) batch(events []*relay.Event) relay.Batch {
	if len(r.spans) > 0 {
		return relay.Batch{Events: events, Position: r.at.position()}
	}
	r.at.Old, r.at.New, r.at.After = r.at.New, "", nil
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
