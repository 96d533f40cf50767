package tablequeue

import (
	"context"
	"io"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/serial"
)

const (
	// A listing goes this far past the rows that are held, so that passing over those is a small part of its cost.
	listedRows  = 100_000
	listedBytes = 4 << 20
	// Reading waits while so many settled rows are yet to be removed, which bounds the checkpoint and a stop.
	maxOverdue = 30_000
	// maxRemembered bounds a reader that removes nothing. It then waits for the route to remove rows.
	maxRemembered = 1_000_000

	shortestPause = time.Millisecond
	overduePause  = 5 * time.Millisecond
	// After a listing that took longer than cheapListing, the database is left alone for restFactor times as long.
	cheapListing = 10 * time.Millisecond
	restFactor   = 3
	longestRest  = 5 * time.Second
	// slowListing is worth a warning if it found little.
	slowListing = 500 * time.Millisecond
)

var headScanMetric = relay.Metric{Name: "relay_head_scan_seconds",
	Help: "How long the last search for pending rows took, with progress delete or mark. " +
		"It grows with the dead rows that an old snapshot keeps from vacuum."}

// reader returns the pending rows, and by itself changes nothing.
type reader struct {
	options  relay.ReadOptions
	interval time.Duration
	queue    *queue
	querier  *pgquery.Querier
	fetcher  *fetcher
	ledger   *ledger
	listSQL  string

	at       position
	until    *position
	finished bool
	// keys is what is left of the last listing, and listed its snapshot if it reached the end of the table.
	keys   []string
	listed string
	// listedAt is when the last listing began. completeAt is that of the last one that reached the end and was read.
	listedAt, completeAt time.Time
	// stubKeys has the number of each key that a stub has had since the reader was opened.
	stubKeys     map[uint64]struct{}
	parkedAtOpen map[string][]*relay.Event

	sequence serial.Watch
	closer   serial.HoleCloser
	// rewritten is set by the remover once it has met a row that changed after it was read.
	rewritten atomic.Bool

	pause       time.Duration
	listAt      time.Time
	slowWarning rate.Sometimes
}

// Open implements relay.Source. Only a route's reader removes rows.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (opened relay.Reader, err error) {
	session := s.Outbox.NewSession()
	r, err := s.newReader(ctx, session, options)
	switch {
	case err != nil:
	case options.Route == "":
		opened = r
		err = r.checkHead(ctx)
	default:
		opened, err = startRemover(ctx, r)
	}
	if err != nil {
		session.DB.Close()
		return nil, err
	}
	return opened, nil
}

func (s *Source) newReader(ctx context.Context, session pgquery.Session, options relay.ReadOptions) (_ *reader, err error) {
	r := &reader{
		options: options, interval: s.Interval, slowWarning: rate.Sometimes{Interval: 10 * time.Minute},
		ledger:   &ledger{held: map[uint64]struct{}{}, committed: relay.Committed{Settled: options.Settled, Parked: options.Parked}},
		stubKeys: map[uint64]struct{}{}, parkedAtOpen: byRef(options.Parked),
	}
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
	table, err := s.Outbox.Describe(ctx, session)
	if err != nil {
		return nil, err
	}
	if r.queue, err = s.newQueue(table); err != nil {
		return nil, err
	}
	r.at.followRenames(r.queue)
	if err := r.at.check(r.queue); err != nil {
		return nil, err
	}
	r.querier = r.queue.newQuerier()
	r.fetcher = r.queue.newFetcher(r.querier, options)
	r.listSQL = "SELECT NULL::text, pg_current_snapshot()::text UNION ALL SELECT *, NULL FROM (" + r.queue.headSQL("$1::bigint") + ") head"
	r.watchSequence()
	return r, table.CheckReplacedColumns(ctx, r.queue.pending)
}

// Next implements relay.Reader.
func (r *reader) Next(ctx context.Context) (batch relay.Batch, err error) {
	if r.finished {
		return batch, io.EOF
	}
	held, overdue := r.ledger.count()
	if overdue > maxOverdue {
		if !backoff.Sleep(ctx, overduePause) {
			return batch, ctx.Err()
		}
		return relay.Batch{Position: r.at.encode(), Blocked: true}, nil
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
	batch.NotBefore = r.completeAt
	if len(r.keys) == 0 && r.listed != "" {
		r.completeAt = r.listedAt
		r.closeHoles()
		r.at.Listed = r.listed
		batch.CaughtUp = true
		r.finished = r.until != nil && r.at.reached(*r.until)
	}
	batch.Position = r.at.encode()
	return batch, nil
}

func (r *reader) page(ctx context.Context) ([]*relay.Event, error) {
	rows, left, err := r.fetcher.fetch(ctx, r.keys)
	if err != nil {
		return nil, err
	}
	r.keys = left
	if err := r.markStubs(ctx, rows); err != nil {
		return nil, err
	}
	if err := r.checkSequence(rows); err != nil || len(rows) == 0 {
		return nil, err
	}
	r.at.Page++
	r.ledger.add(r.at.Page, rows)
	events := make([]*relay.Event, len(rows))
	for i, row := range rows {
		events[i] = row.event
		if r.queue.order.Sequence != nil {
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
		limit = min(limit, maxRemembered)
		present = make(map[uint64]bool, held)
	}
	began := time.Now()
	r.listedAt = began
	var rows, bytes int
	r.keys = nil
	err := r.querier.Run(ctx, pgquery.Query{SQL: r.listSQL, Arguments: []string{strconv.Itoa(limit)}}, func(values [][]byte) {
		key := values[0]
		if key == nil {
			r.listed = string(values[1])
			return
		}
		rows++
		if number := r.queue.number(key); !r.ledger.holds(number) {
			bytes += len(key)
			if bytes <= listedBytes {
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
	r.pause = min(max(2*r.pause, shortestPause), r.interval)
	if len(r.keys) > 0 {
		r.pause = 0
	}
	rest := r.pause
	if backlog := r.listed == "" && len(r.keys) > 0; !backlog && took > cheapListing {
		rest = max(rest, min(restFactor*took, longestRest))
	}
	r.listAt = time.Now().Add(rest)
	if r.options.Route == "" {
		return
	}
	r.options.Report(headScanMetric, took.Seconds())
	if took > slowListing && len(r.keys) < listedRows/10 {
		r.slowWarning.Do(func() {
			r.options.Log.Warn("finding the pending rows is slow; look for a missing index, "+
				"or for an old snapshot that keeps vacuum from the dead rows: "+
				"SELECT pid, xact_start FROM pg_stat_activity ORDER BY age(backend_xmin) DESC NULLS LAST",
				"table", r.queue.table.Name, "took", took.Round(time.Millisecond))
		})
	}
}

func (r *reader) Close() { r.queue.table.Session.DB.Close() }

func (*reader) Commit(relay.Committed) {}

func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
