package shards

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// parallelOpens bounds the iterators that are requested at once.
const parallelOpens = 32

// shared is what all goroutines of one reader use. Each field is constant once Open has returned, or safe for concurrent use.
type shared struct {
	// start is from the position at which the reader was opened.
	start      header
	generation uint32
	// opened is a time before which lies every change that was committed before Open.
	opened stamp
	// salt is added to every mark, since another capture finds other events in the same records.
	salt uint64
	// budget has budgetBytes in all, for the pages that are being fetched.
	budget      *semaphore.Weighted
	budgetBytes int
	pages       chan fetched
	retention   atomic.Pointer[retention]
	// readers is the source's count of its readers that are fetching.
	readers *atomic.Int32
}

// Open is relay.Source.Open.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	from, err := parsePosition(options.From, s.config.Kind)
	if err != nil {
		return nil, err
	}
	c, err := s.connect(ctx, options.Report)
	if err != nil {
		return nil, err
	}
	r := s.newReader(c, from, options)
	if options.Until != "" {
		until, err := parsePosition(options.Until, s.config.Kind)
		if err != nil {
			return nil, err
		}
		r.until = &until.Drained
	}
	if from.End != nil {
		r.until = &from.End.Until
	}
	first, err := r.lister.list(ctx, nil)
	if err != nil {
		return nil, err
	}
	// A route first delivers what an ended stream still has.
	if first.ended != nil && options.Route == "" {
		return nil, first.ended
	}
	if err := r.lowerTrimmed(ctx, first.shards, from.oldestUnread()); err != nil {
		return nil, err
	}
	r.shared.opened = stampOf(c.service.Now()) + 1
	r.applyListing(first)
	r.reportTimeLeft(from.oldestUnread()) // A route that cannot connect to its sink gets no further.
	if r.head.Segments > 0 {
		err = r.resumeScan()
	} else {
		err = r.resumeShards(ctx)
	}
	if err != nil {
		return nil, explainByEnd(err, r.ended)
	}
	return r, nil
}

func (s *Source) newReader(c *client, from position, options relay.ReadOptions) *reader {
	budgetBytes := max(2*options.BatchBytes, 256<<10)
	common := &shared{
		start: from.header, generation: options.Generation, readers: &s.readers,
		salt:   digest(string(s.config.Capture.Mode), s.config.Capture.Attribute).Major,
		budget: semaphore.NewWeighted(int64(budgetBytes)), budgetBytes: budgetBytes, pages: make(chan fetched),
	}
	common.retention.Store(retentionOf(from.header))
	r := &reader{
		config: s.config, client: c, shared: common, options: options, head: from.header,
		lister:          &lister{config: s.config, client: c, shared: common, listings: make(chan listing), requests: make(chan []string, 1)},
		buffer:          buffer{limit: max(options.BatchBytes, 1), remembered: max(options.BatchBytes/64, 1000)},
		positions:       positionBudget{committed: from.Batch, limit: max(4*options.BatchBytes, 4<<20)},
		noEventWarnings: rate.Sometimes{Interval: 10 * time.Minute},
	}
	if s.config.viaKinesis() {
		r.buffer.limit = max(3*options.BatchBytes, 1<<20)
	}
	r.lineage = newLineage(&r.head, from.Shards)
	r.lineage.sorted = s.config.viaKinesis()
	r.committed.Store(&options.From)
	return r
}

// resumeShards checks that the stream has all that follows the position, and prepares a fetcher for each shard.
func (r *reader) resumeShards(ctx context.Context) error {
	r.lineage.addReady()
	opening, ctx := errgroup.WithContext(ctx)
	opening.SetLimit(parallelOpens)
	for _, s := range r.lineage.shards {
		f := r.newFetcher(s)
		if s.hasMore() {
			opening.Go(func() error {
				return panics.Catch(func() error { return f.resume(ctx) })
			})
		}
		if !s.ended {
			r.unstarted = append(r.unstarted, f.runShard)
		}
	}
	return opening.Wait()
}

// resumeScan prepares a fetcher for each unfinished segment of the scan.
func (r *reader) resumeScan() error {
	if r.shared.retention.Load().agedOut(r.head.Began, r.client.service.Now()) {
		return relay.StickyGapf("the scan that began at %s has outlasted the stream's records of that time; raise scan_rate", r.head.Began)
	}
	for segment := range r.head.Segments {
		id := "segment-" + strconv.Itoa(segment)
		s := r.lineage.byID[id]
		if s == nil {
			s = r.lineage.add(progress{ID: id})
		}
		if !s.ended {
			f := r.newFetcher(s)
			r.unstarted = append(r.unstarted, func(ctx context.Context) { f.runSegment(ctx, segment) })
		}
	}
	return nil
}

// startGoroutines runs at the first Next, so that a reader which only checks a position reads nothing.
func (r *reader) startGoroutines() {
	r.background, r.stop = context.WithCancel(context.Background())
	r.ticker = time.NewTicker(min(r.config.Interval, 50*time.Millisecond))
	r.shared.readers.Add(1)
	context.AfterFunc(r.background, func() { r.shared.readers.Add(-1) })
	r.client.report(throttlesMetric, 0)
	r.client.report(ignoredMetric, 0)
	if r.config.viaKinesis() {
		r.client.report(lateMetric, 0)
		r.client.report(repeatsMetric, 0)
	}
	for _, work := range append(r.unstarted, r.lister.run, r.watchTimeLeft) {
		r.spawn(work)
	}
	r.unstarted = nil
	r.update()
}

func (r *reader) spawn(work func(context.Context)) {
	r.running.Go(func() {
		if err := panics.Catch(func() error { work(r.background); return nil }); err != nil {
			r.options.Fail(err)
		}
	})
}

func (r *reader) Close() {
	if r.stop != nil {
		r.stop()
		r.ticker.Stop()
		r.running.Wait()
	}
}

// send reports false if ctx ends first.
func send[Message any](ctx context.Context, channel chan<- Message, message Message) bool {
	select {
	case channel <- message:
		return true
	case <-ctx.Done():
		return false
	}
}
