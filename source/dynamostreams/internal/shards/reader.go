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

	"golang.org/x/time/rate"

	"github.com/relay/relay"
)

// childWait is how many poll intervals a drain waits for a closed shard's child to be listed.
const childWait = 30

// IdleWait is the time between two empty batches.
func (c *Config) IdleWait() time.Duration { return 5 * c.Interval }

// reader merges the fetchers' pages into batches. Its memory is at most about nine times BatchBytes:
// two for the pages being fetched, one for the buffer (three with Kinesis), and four for positions.
type reader struct {
	config    *Config
	client    *client
	shared    *shared
	lister    *lister
	options   relay.ReadOptions
	committed atomic.Pointer[relay.Position]

	// Only the caller of Next and Close uses the fields from here on.
	background context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup
	ticker     *time.Ticker
	unstarted  []func(context.Context)

	head    header
	until   *stamp
	lineage *lineage
	// lineageChanged is set when a shard may have become ready.
	lineageChanged bool
	buffer         buffer
	positions      positionBudget
	// A change before horizon has waited long enough for older ones. The paused shards are too far past it.
	horizon time.Time
	paused  []*shard
	// ended is the gap at the end of a stream that was turned off, and endedAt when the reader noticed that.
	ended   error
	endedAt time.Time
	failure error

	caughtUp, finished bool
	// waitingSince is when the reader began to wait for a shard to be listed, and gaveUp is set once a drain has stopped waiting.
	waitingSince time.Time
	gaveUp       bool
	// The next batch is due at eventsDue if it has events, and otherwise at idleDue.
	eventsDue, idleDue time.Time
	noEventWarnings    rate.Sometimes
}

var _ relay.Reader = (*reader)(nil)

func (r *reader) Commit(committed relay.Committed) { r.committed.Store(&committed.Position) }

func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }

// partialBatch has the events of the next batch so far, and the bytes that are left of BatchBytes.
type partialBatch struct {
	events []*relay.Event
	room   int
	// changed is the earliest time of the events' records, by the service's clock.
	changed time.Time
}

func (r *reader) Next(ctx context.Context) (relay.Batch, error) {
	if r.finished {
		return relay.Batch{}, cmp.Or(r.failure, io.EOF)
	}
	if r.stop == nil {
		r.startGoroutines()
	}
	batch := partialBatch{room: r.options.BatchBytes}
	var eventsDue <-chan time.Time
	for {
		full := r.fill(&batch)
		switch {
		case r.failure != nil && !errors.Is(r.failure, relay.ErrGap):
			return relay.Batch{}, r.failure
		case full, r.failure != nil, r.isDue(batch):
			// What was fetched before a gap may be the only copy, so the route gets it before the gap.
			r.finished = r.failure != nil && !full
			finished := r.finishBatch(batch.events)
			if !batch.changed.IsZero() && !finished.Old {
				finished.NotBefore = time.Now().Add(batch.changed.Sub(r.client.service.Now()))
			}
			return finished, nil
		case len(batch.events) > 0 && eventsDue == nil:
			eventsDue = time.After(time.Until(r.eventsDue))
		}
		pages := r.shared.pages
		if r.buffer.full() {
			pages = nil
		}
		select {
		case page := <-pages:
			r.addPage(page)
		case next := <-r.lister.listings:
			r.applyListing(next)
		case <-r.ticker.C:
			r.update()
		case <-eventsDue:
		case <-ctx.Done():
			return relay.Batch{}, context.Cause(ctx)
		}
	}
}

func (r *reader) isDue(batch partialBatch) bool {
	if len(batch.events) > 0 {
		return !time.Now().Before(r.eventsDue)
	}
	// An empty batch would pass for an idle stream, and hide from the route that a call is not getting through.
	idle := time.Now().After(r.idleDue) && r.client.slowCalls.Load() == 0
	return r.reachedEnd() || !r.caughtUp && r.head.Drained >= r.shared.opened || idle
}

func (r *reader) reachedEnd() bool {
	return r.until != nil && (r.head.Drained >= *r.until || r.gaveUp && r.buffer.empty())
}

func (r *reader) finishBatch(events []*relay.Event) relay.Batch {
	if len(events) > 0 {
		r.head.Batch++
		r.head.Ignored = 0
	}
	r.shared.retention.Load().storeIn(&r.head)
	at := encodePosition(r.head, r.lineage.shards)
	if len(events) > 0 && r.options.Route != "" {
		r.positions.add(at)
	}
	r.caughtUp = r.head.Drained >= r.shared.opened
	r.finished = r.finished || r.failure == nil && r.reachedEnd()
	r.warnOfNoEvents()
	r.eventsDue = time.Now().Add(r.positions.pause(len(at)))
	// Each new position is a billed write, so an idle stream gives few.
	r.idleDue = time.Now().Add(r.config.IdleWait())
	return relay.Batch{Events: events, Position: at, CaughtUp: r.caughtUp, Old: r.head.Segments > 0}
}

// addPage puts a page's records in their shard's queue, and those that have events in the buffer.
func (r *reader) addPage(page fetched) {
	r.shared.budget.Release(page.weight)
	if page.err != nil {
		r.failure = cmp.Or(r.failure, explainByEnd(page.err, r.ended))
		return
	}
	s := page.shard
	if page.base != s.Base {
		s.Base = page.base
		s.Ahead = nil
		s.encoded = nil
	}
	for _, next := range page.records {
		switch {
		case next.returned:
			r.buffer.remember(next)
			next.events = nil
		case len(next.events) > 0:
			r.buffer.add(next)
		default:
			next.blank = true
			if next.ignored {
				r.countIgnored(next)
			}
		}
		s.enqueue(next)
	}
	if page.read.After(s.read) {
		s.read = page.read
	}
	s.ended = page.ended
	s.Followed = s.Followed || page.vanished
	s.advance(stampOf(r.client.service.Now()))
	if s.ended {
		r.lineageChanged = true
	} else if !r.resumeFetching(s) {
		r.paused = append(r.paused, s)
	}
}

// resumeFetching lets a shard fetch its next page. It reports false if memory is short and slower shards have to catch up first.
func (r *reader) resumeFetching(s *shard) bool {
	if r.config.viaKinesis() && r.buffer.bytes > r.buffer.limit/3 && s.read.After(r.horizon.Add(2*r.config.Window)) {
		return false
	}
	s.resume <- struct{}{}
	return true
}

// fill moves the records whose turn has come from the buffer to a batch, and reports whether that is full.
func (r *reader) fill(batch *partialBatch) (full bool) {
	if r.positions.full() && r.failure == nil {
		return false
	}
	now := stampOf(r.client.service.Now())
	for !r.buffer.empty() {
		next := r.buffer.first()
		if next.rank != 0 && next.rank >= r.horizon.UnixMicro() && !r.buffer.full() && r.failure == nil {
			break
		}
		switch {
		case r.buffer.isRepeat(next):
			r.client.report(repeatsMetric, 1)
		case len(batch.events) > 0 && next.bytes > batch.room:
			return true
		default:
			if r.buffer.isLate(next, r.config.Window) {
				r.client.report(lateMetric, 1)
			}
			r.buffer.newest = max(r.buffer.newest, next.rank)
			r.buffer.remember(next)
			batch.events = append(batch.events, next.events...)
			batch.room -= next.bytes
			if len(next.events) > 0 && (batch.changed.IsZero() || next.changed.Before(batch.changed)) {
				batch.changed = next.changed
			}
		}
		r.buffer.removeFirst()
		next.events = nil
		next.returned = true
		next.shard.encoded = nil
		next.shard.advance(now)
		r.lineageChanged = r.lineageChanged || next.shard.Done != 0
	}
	return false
}

func (r *reader) applyListing(next listing) {
	if next.err != nil {
		r.failure = cmp.Or(r.failure, next.err)
		return
	}
	now := r.client.service.Now()
	if next.ended != nil && r.ended == nil {
		r.ended = next.ended
		r.endedAt = now
	}
	r.lineage.merge(next.shards, next.gone, now)
	r.lineageChanged = true
}

// update does the work that needs a look at every shard: it starts the shards that are ready, and works out how far the stream is read.
func (r *reader) update() {
	now := r.client.service.Now()
	r.positions.commit(*r.committed.Load())
	if r.head.Segments > 0 {
		r.client.report(segmentsMetric, float64(r.lineage.unended()))
		if r.lineage.unended() > 0 || !r.buffer.empty() {
			return
		}
		r.endScan()
	}
	if r.lineageChanged {
		r.lineageChanged = false
		for _, s := range r.lineage.addReady() {
			r.lister.foundShard.Store(true)
			r.spawn(r.newFetcher(s).runShard)
		}
		r.lineage.prune(now)
		r.client.report(shardsMetric, float64(r.lineage.unended()))
	}
	watermark, waiting := r.lineage.watermark(now, r.ended != nil)
	if waiting {
		r.awaitListing(now)
	} else {
		r.waitingSince = time.Time{}
	}
	r.horizon = watermark.Add(-r.config.Window)
	r.paused = slices.DeleteFunc(r.paused, r.resumeFetching)
	if r.ended != nil {
		if !watermark.Before(r.endedAt) {
			r.failure = cmp.Or(r.failure, r.ended)
		}
		return
	}
	drained := r.horizon
	for _, buffered := range r.buffer.records {
		if buffered.changed.Before(drained) {
			drained = buffered.changed
		}
	}
	r.head.Drained = max(r.head.Drained, stampOf(drained))
}

// endScan removes the segments from the position, so that the stream's shards take their place.
func (r *reader) endScan() {
	r.head.Segments = 0
	r.lineage.shards = nil
	clear(r.lineage.byID)
	r.lineageChanged = true
	r.options.Log.Info("the table has been scanned; reading its stream")
}

// awaitListing asks for a listing soon, because the last one lacks a shard. A drain gives up once nothing else is left.
func (r *reader) awaitListing(now time.Time) {
	select {
	case r.lister.requests <- r.lineage.missing:
	default:
	}
	if r.waitingSince.IsZero() {
		r.waitingSince = time.Now()
	} else if time.Since(r.waitingSince) > time.Minute {
		r.waitingSince = time.Now()
		r.options.Log.Warn("the stream's listing still lacks a shard's child or parent; its items wait", "stream", r.head.Stream)
	}
	draining := r.until != nil && r.head.End == nil
	if !draining || r.gaveUp || time.Since(r.waitingSince) <= childWait*r.config.Interval {
		return
	}
	if others, _ := r.lineage.watermark(now, true); stampOf(others) >= *r.until && r.buffer.empty() {
		r.gaveUp = true
		r.options.Log.Warn("a closed shard has no child in the stream's listing yet, so whatever that holds is left to the next run",
			"stream", r.head.Stream)
	}
}
