package shards

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/relay/relay"
)

// childPatience is how many poll intervals a drain waits for a closed shard's child to be listed.
const childPatience = 30

// Reader implements relay.Reader. It takes at most about nine times BatchBytes:
// two for the pages being fetched, one for the records held (three from
// Kinesis), and four for positions.
type Reader struct {
	// These are shared with the reader's goroutines, and are constant or safe for that.
	*client
	options relay.ReadOptions
	start   header
	// opened has every change committed before Open before it.
	opened      stamp
	salt        uint64
	budget      *semaphore.Weighted
	budgetBytes int
	pages       chan fetched
	surveys     chan survey
	hurry       chan []string
	found       atomic.Bool
	retention   atomic.Pointer[retention]
	confirmed   atomic.Pointer[relay.Position]

	background context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup
	ticker     *time.Ticker
	fetchers   []func(context.Context)

	head    header
	until   *stamp
	lineage *lineage
	// stale is set when a shard may have become ready.
	stale bool
	hold  hold
	// Changes before horizon are due. Paused shards are too far past it.
	horizon time.Time
	paused  []*shard
	ledger  ledger
	// ended is the gap at the end of a stream that was turned off, and endedAt when that was noticed.
	ended   error
	endedAt time.Time
	failure error

	caughtUp, finished bool
	// gaveUp is set once a drain has stopped waiting for a shard to be listed.
	gaveUp bool
	// The next batch is due at gathered if it has events, and otherwise at idle.
	gathered, idle time.Time
	waitingSince   time.Time
	// nextWarning is when the reader may warn again that it finds no events.
	nextWarning time.Time
}

// Next implements relay.Reader.
func (r *Reader) Next(ctx context.Context) (relay.Batch, error) {
	if r.finished {
		return relay.Batch{}, cmp.Or(r.failure, io.EOF)
	}
	if r.stop == nil {
		r.begin()
	}
	var events []*relay.Event
	var gathered <-chan time.Time
	for room := r.options.BatchBytes; ; {
		full := r.release(&events, &room)
		switch {
		case r.failure != nil && !errors.Is(r.failure, relay.ErrGap):
			return relay.Batch{}, r.failure
		case full, r.failure != nil, r.isDue(len(events) > 0):
			// What was fetched before a gap may be the only copy, so it goes first.
			r.finished = r.failure != nil && !full
			return r.batch(events), nil
		case len(events) > 0 && gathered == nil:
			gathered = time.After(time.Until(r.gathered))
		}
		pages := r.pages
		if r.hold.bytes >= r.holdLimit() {
			pages = nil
		}
		select {
		case page := <-pages:
			r.take(page)
		case next := <-r.surveys:
			r.learn(next)
		case <-r.ticker.C:
			r.review()
		case <-gathered:
		case <-ctx.Done():
			return relay.Batch{}, context.Cause(ctx)
		}
	}
}

func (r *Reader) holdLimit() int {
	if r.viaKinesis() {
		return max(3*r.options.BatchBytes, 1<<20)
	}
	return max(r.options.BatchBytes, 1)
}

func (r *Reader) isDue(hasEvents bool) bool {
	if hasEvents {
		return !time.Now().Before(r.gathered)
	}
	return r.reachedEnd() || !r.caughtUp && r.head.Drained >= r.opened || time.Now().After(r.idle)
}

func (r *Reader) reachedEnd() bool {
	return r.until != nil && (r.head.Drained >= *r.until || r.gaveUp && r.hold.Len() == 0)
}

func (r *Reader) batch(events []*relay.Event) relay.Batch {
	if len(events) > 0 {
		r.head.Batch, r.head.Ignored = r.head.Batch+1, 0
	}
	r.retention.Load().record(&r.head)
	at := encodePosition(r.head, r.lineage.shards)
	if len(events) > 0 && r.options.Route != "" {
		r.ledger.add(at)
	}
	r.caughtUp = r.head.Drained >= r.opened
	r.finished = r.finished || r.failure == nil && r.reachedEnd()
	r.warnOfNoEvents()
	// Each new position is a billed write, so an idle stream gives few.
	r.gathered, r.idle = time.Now().Add(r.ledger.pause(len(at))), time.Now().Add(5*r.Interval)
	return relay.Batch{Events: events, Position: at, CaughtUp: r.caughtUp, Old: r.head.Segments > 0}
}

// take puts a page's records on hold.
func (r *Reader) take(page fetched) {
	r.budget.Release(page.weight)
	if page.err != nil {
		r.failure = cmp.Or(r.failure, blame(page.err, r.ended))
		return
	}
	s := page.shard
	if page.base != s.Base {
		s.Base, s.Ahead, s.encoded = page.base, nil, nil
	}
	for _, next := range page.records {
		switch last := len(s.queue) - 1; {
		case next.passed:
			r.hold.note(next)
			next.events = nil
		case len(next.events) > 0:
			r.hold.add(next)
		default:
			if next.ignored {
				r.noteIgnored(next)
			}
			// Of a run of records without events, only the last matters.
			if next.blank = true; last >= 0 && s.queue[last].blank {
				s.queue = s.queue[:last]
			}
		}
		s.queue = append(s.queue, next)
	}
	if page.read.After(s.read) {
		s.read = page.read
	}
	s.ended, s.Followed = page.ended, s.Followed || page.vanished
	s.advance(stampOf(r.service.Now()))
	if s.ended {
		r.stale = true
	} else if !r.letOn(s) {
		r.paused = append(r.paused, s)
	}
}

// letOn lets a shard fetch again, unless memory is short and slower shards have to catch up first.
func (r *Reader) letOn(s *shard) bool {
	if r.viaKinesis() && r.hold.bytes > r.holdLimit()/3 && s.read.After(r.horizon.Add(2*r.Window)) {
		return false
	}
	s.resume <- struct{}{}
	return true
}

// release moves the records whose turn has come into a batch, and reports whether that is full.
func (r *Reader) release(events *[]*relay.Event, room *int) (full bool) {
	if r.ledger.full() && r.failure == nil {
		return false
	}
	now := stampOf(r.service.Now())
	for r.hold.Len() > 0 {
		next := r.hold.first()
		if next.rank != 0 && next.rank >= r.horizon.UnixMicro() && r.hold.bytes < r.holdLimit() && r.failure == nil {
			break
		}
		switch {
		case r.hold.repeats(next):
			r.report(repeatsMetric, 1)
		case len(*events) > 0 && next.bytes > *room:
			return true
		default:
			if r.hold.note(next); r.hold.late(next, r.Window) {
				r.report(lateMetric, 1)
			}
			*events, *room = append(*events, next.events...), *room-next.bytes
		}
		r.hold.removeFirst()
		next.events, next.passed, next.shard.encoded = nil, true, nil
		next.shard.advance(now)
		r.stale = r.stale || next.shard.Done != 0
	}
	return false
}

func (r *Reader) learn(next survey) {
	if next.err != nil {
		r.failure = cmp.Or(r.failure, next.err)
		return
	}
	if next.ended != nil && r.ended == nil {
		r.ended, r.endedAt = next.ended, r.service.Now()
	}
	r.lineage.learn(next.shards, next.gone, r.service.Now())
	r.stale = true
}

// review does what takes a look at every shard: it starts those that are
// ready, and works out how far the stream has been read.
func (r *Reader) review() {
	now := r.service.Now()
	r.ledger.confirm(*r.confirmed.Load())
	if r.head.Segments > 0 && r.scanning() {
		return
	}
	if r.stale {
		r.stale = false
		for _, s := range r.lineage.adopt() {
			f := r.newFetcher(s)
			r.found.Store(true)
			r.spawn(func(ctx context.Context) { f.run(ctx, f.nextOfShard) })
		}
		r.lineage.prune(now)
		r.report(shardsMetric, float64(r.unended()))
	}
	mark, waiting := r.lineage.watermark(now, r.ended != nil)
	if r.awaitListing(waiting); waiting && r.until != nil && r.start.Stretch == nil && !r.gaveUp && time.Since(r.waitingSince) > childPatience*r.Interval {
		if rest, _ := r.lineage.watermark(now, true); stampOf(rest) >= *r.until && r.hold.Len() == 0 {
			r.gaveUp = true
			r.options.Log.Warn("a closed shard has no child in the stream's listing yet, so whatever that holds is left to the next run", "stream", r.start.Stream)
		}
	}
	r.horizon = mark.Add(-r.Window)
	r.paused = slices.DeleteFunc(r.paused, r.letOn)
	if r.ended != nil {
		if !mark.Before(r.endedAt) {
			r.failure = cmp.Or(r.failure, r.ended)
		}
		return
	}
	drained := r.horizon
	for _, held := range r.hold.records {
		if held.changed.Before(drained) {
			drained = held.changed
		}
	}
	r.head.Drained = max(r.head.Drained, stampOf(drained))
}

func (r *Reader) unended() (count int) {
	for _, s := range r.lineage.shards {
		if !s.ended {
			count++
		}
	}
	return count
}

// scanning ends the scan once all of it has been handed over.
func (r *Reader) scanning() bool {
	r.report(segmentsMetric, float64(r.unended()))
	if r.unended() > 0 || r.hold.Len() > 0 {
		return true
	}
	r.head.Segments, r.lineage.shards, r.stale = 0, nil, true
	clear(r.lineage.byID)
	r.options.Log.Info("the table has been scanned; reading its stream")
	return false
}

func (r *Reader) awaitListing(waiting bool) {
	if !waiting {
		r.waitingSince = time.Time{}
		return
	}
	select {
	case r.hurry <- r.lineage.missing:
	default:
	}
	if r.waitingSince.IsZero() {
		r.waitingSince = time.Now()
	} else if time.Since(r.waitingSince) > time.Minute {
		r.waitingSince = time.Now()
		r.options.Log.Warn("the stream's listing still lacks a shard's child or parent; its items wait", "stream", r.start.Stream)
	}
}
