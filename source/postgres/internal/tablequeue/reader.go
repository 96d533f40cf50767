package tablequeue

import (
	"context"
	"io"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	// A listing goes this far past the rows that are held, so that passing over those is a small part of its cost.
	listedRows, listedBytes = 100_000, 4 << 20
	// Reading waits while so many settled rows are yet to be removed, which bounds the checkpoint and a stop.
	mostOverdue = 30_000
	// mostRemembered bounds a reader that removes nothing. It then waits for the route to remove rows.
	mostRemembered = 1_000_000

	shortestPause = time.Millisecond
	overduePause  = 5 * time.Millisecond
	// After a listing that took longer than cheapListing, the database is left alone for restFactor times as long.
	cheapListing, restFactor, longestRest = 10 * time.Millisecond, 3, 5 * time.Second
	// slowListing is worth a warning if it found little.
	slowListing = 500 * time.Millisecond
)

var headScanMetric = relay.Metric{Name: "relay_head_scan_seconds",
	Help: "How long the last search for pending rows took, with progress delete or mark. It grows with the dead rows that an old snapshot keeps from vacuum."}

// reader gives the pending rows, and by itself changes nothing.
type reader struct {
	*fetcher
	interval time.Duration
	ledger   *ledger
	listSQL  string

	at    position
	until *position
	// keys is what is left of the last listing, and listed its snapshot if it reached the end of the table.
	keys   []string
	listed string

	// stubKeys has the number of each key that a stub has had since the reader was opened.
	stubKeys map[uint64]struct{}
	// parkedAtOpen is loaded when it is first needed; see parkedVersions.
	parkedAtOpen map[string][]string

	watch  *outbox.Watch
	closer outbox.HoleCloser
	// rewritten is set by the remover once it has met a row that changed after it was read.
	rewritten atomic.Bool

	pause            time.Duration
	listAt, warnedAt time.Time
	finished         bool
}

// Open implements relay.Source. Only a route's reader removes rows.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	db := pgdb.New(s.Connection)
	opened, err := s.open(ctx, db, options)
	if err != nil {
		db.Close()
	}
	return opened, err
}

func (s *Source) open(ctx context.Context, db *pgdb.DB, options relay.ReadOptions) (_ relay.Reader, err error) {
	r := &reader{interval: s.Interval, ledger: &ledger{held: map[uint64]struct{}{}, stored: options.Settled}, stubKeys: map[uint64]struct{}{}}
	if r.at, err = parsePosition(options.From); err != nil {
		return nil, err
	}
	if options.Until != "" {
		until, err := parsePosition(options.Until)
		if err != nil {
			return nil, err
		}
		r.until = &until
	}
	table, err := s.inspect(ctx, db)
	if err == nil {
		r.at.followRenames(table)
		err = r.at.check(table)
	}
	if err == nil {
		err = table.CheckReplacedColumns(ctx, db, s.Timeout, table.pending)
	}
	if err != nil {
		return nil, err
	}
	r.fetcher = newFetcher(db, table, s.Limits, options)
	r.listSQL = "SELECT NULL::text, pg_current_snapshot()::text UNION ALL SELECT *, NULL FROM (" + table.headSQL("$1::bigint") + ") head"
	r.watchSequence()
	if options.Route == "" {
		if err := r.checkHead(ctx); err != nil {
			return nil, err
		}
		return r, nil
	}
	advice, err := s.rehearse(ctx, db, table)
	if err == nil {
		err = s.claim(ctx, db, table, []string{options.Route}, false)
	}
	if err == nil {
		err = table.RecordHistory(ctx, db, s.Timeout)
	}
	// The first query fixes the database that all later ones must find.
	var boot string
	if err == nil {
		err = r.Query(ctx, s.Timeout, "SELECT "+pgdb.Boot, nil, func(values [][]byte) { boot = string(values[0]) })
	}
	if err != nil {
		return nil, err
	}
	for _, line := range advice {
		options.Log.Warn(line)
	}
	return startRemover(s, r, boot), nil
}

// Next implements relay.Reader.
func (r *reader) Next(ctx context.Context) (batch relay.Batch, err error) {
	if r.finished {
		return batch, io.EOF
	}
	held, overdue := r.ledger.count()
	if overdue > mostOverdue {
		if !backoff.Sleep(ctx, overduePause) {
			return batch, ctx.Err()
		}
		return relay.Batch{Position: r.at.encode()}, nil
	}
	if len(r.keys) == 0 {
		if err := r.lookAtHoles(ctx); err != nil {
			return batch, err
		}
		if err := r.list(ctx, held); err != nil {
			return batch, err
		}
		if err := r.checkSequence(nil); err != nil {
			return batch, err
		}
	}
	if len(r.keys) > 0 {
		if batch.Events, err = r.page(ctx); err != nil {
			return batch, err
		}
	}
	if len(r.keys) == 0 && r.listed != "" {
		r.closeHoles()
		r.at.Listed, batch.CaughtUp = r.listed, true
		r.finished = r.until != nil && r.at.reached(*r.until)
	}
	batch.Position = r.at.encode()
	return batch, nil
}

func (r *reader) page(ctx context.Context) ([]*relay.Event, error) {
	rows, left, err := r.fetch(ctx, r.keys)
	if err == nil {
		err = r.markStubs(ctx, rows)
	}
	if err == nil {
		err = r.checkSequence(rows)
	}
	if r.keys = left; len(rows) == 0 || err != nil {
		return nil, err
	}
	r.at.Page++
	r.ledger.add(r.at.Page, rows)
	events := make([]*relay.Event, len(rows))
	for i, row := range rows {
		if events[i] = row.event; r.table.order.Sequence != nil {
			r.at.High = max(r.at.High, row.place)
		}
	}
	return events, nil
}

// list finds the first pending rows that are not held.
func (r *reader) list(ctx context.Context, held int) error {
	if wait := time.Until(r.listAt); wait > 0 && !backoff.Sleep(ctx, wait) {
		return ctx.Err()
	}
	limit := held + listedRows
	var present map[uint64]bool
	if r.options.Route == "" {
		limit, present = min(limit, mostRemembered), make(map[uint64]bool, held)
	}
	began, rows, bytes := time.Now(), 0, 0
	r.keys = nil
	err := r.Query(ctx, r.limits.Timeout, r.listSQL, []string{strconv.Itoa(limit)}, func(values [][]byte) {
		key := values[0]
		if key == nil {
			r.listed = string(values[1])
			return
		}
		rows++
		if number := r.table.number(key); !r.ledger.holds(number) {
			if bytes += len(key); bytes <= listedBytes {
				r.keys = append(r.keys, string(key))
			}
		} else if present != nil {
			present[number] = true
		}
	})
	if err != nil {
		return err
	}
	if rows == limit || bytes > listedBytes {
		r.listed = ""
	}
	if present != nil {
		r.ledger.keepOnly(present)
	}
	r.pace(time.Since(began))
	return nil
}

// pace keeps listings that have grown costly from taking a whole core of the database.
func (r *reader) pace(took time.Duration) {
	if r.pause = min(max(2*r.pause, shortestPause), r.interval); len(r.keys) > 0 {
		r.pause = 0
	}
	rest := r.pause
	if backlog := r.listed == "" && len(r.keys) > 0; !backlog && took > cheapListing {
		rest = max(rest, min(restFactor*took, longestRest))
	}
	if r.listAt = time.Now().Add(rest); r.options.Route == "" {
		return
	}
	r.options.Report(headScanMetric, took.Seconds())
	if took > slowListing && len(r.keys) < listedRows/10 && time.Since(r.warnedAt) > 10*time.Minute {
		r.warnedAt = time.Now()
		r.options.Log.Warn("finding the pending rows is slow; look for a missing index, or for an old snapshot that keeps vacuum from the dead rows: "+
			"SELECT pid, xact_start FROM pg_stat_activity ORDER BY age(backend_xmin) DESC NULLS LAST", "table", r.table.Name, "took", took.Round(time.Millisecond))
	}
}

// Close implements relay.Reader.
func (r *reader) Close() { r.DB.Close() }

// Commit implements relay.Reader. This reader discards nothing.
func (*reader) Commit(relay.Committed) {}

// Features implements relay.Reader.
func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
