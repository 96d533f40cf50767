package shards

import (
	"context"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// Open implements relay.Source.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	from, err := parsePosition(options.From, s.Kind)
	if err != nil {
		return nil, err
	}
	service, err := s.Connect(ctx)
	if err != nil {
		return nil, err
	}
	r := newReader(&client{Source: s, service: service, report: options.Report}, from, options)
	if options.Until != "" {
		until, err := parsePosition(options.Until, s.Kind)
		if err != nil {
			return nil, err
		}
		r.until = &until.Drained
	}
	if from.Stretch != nil {
		r.until = &from.Stretch.Until
	}
	first := r.look(ctx, nil)
	if first.err != nil {
		return nil, first.err
	}
	// A route first delivers what an ended stream still has.
	if first.ended != nil && options.Route == "" {
		return nil, first.ended
	}
	if err := r.seekWitness(ctx, first.shards, from.oldestOwed()); err != nil {
		return nil, err
	}
	r.opened = stampOf(service.Now()) + 1
	r.learn(first)
	r.reportTimeLeft(from.oldestOwed()) // A route that cannot connect to its sink gets no further.
	if r.fetchers, err = r.resume(ctx); err != nil {
		return nil, blame(err, r.ended)
	}
	return r, nil
}

func newReader(c *client, from position, options relay.ReadOptions) *Reader {
	const leastBudget, leastLedger = 256 << 10, 4 << 20
	r := &Reader{
		client: c, options: options, start: from.header, head: from.header,
		salt:        digest(string(c.Capture.Mode), c.Capture.Attribute).Major,
		budgetBytes: max(2*options.BatchBytes, leastBudget),
		pages:       make(chan fetched), surveys: make(chan survey), hurry: make(chan []string, 1),
		hold:   hold{remembered: max(options.BatchBytes/64, 1000)},
		ledger: ledger{confirmed: from.Batch, limit: max(4*options.BatchBytes, leastLedger)},
	}
	r.budget, r.lineage = semaphore.NewWeighted(int64(r.budgetBytes)), newLineage(&r.head, from.Shards)
	r.lineage.sorted = c.viaKinesis()
	r.retention.Store(retentionOf(from.header))
	r.confirmed.Store(&options.From)
	return r
}

func segmentID(segment int) string { return "segment-" + strconv.Itoa(segment) }

// resume checks that history follows on from the position, and returns the work to start.
func (r *Reader) resume(ctx context.Context) (work []func(context.Context), err error) {
	if r.head.Segments > 0 {
		return r.resumeScan()
	}
	r.lineage.adopt()
	opening, checking := errgroup.WithContext(ctx)
	opening.SetLimit(parallelOpens)
	for _, s := range r.lineage.shards {
		f := r.newFetcher(s)
		open := func() error {
			if !s.owed() {
				return nil
			}
			if err := f.checkAge(); err != nil || s.ended {
				return err
			}
			return f.explain(checking, f.open(checking, s.After))
		}
		opening.Go(func() error { return panics.Catch(open) })
		if !s.ended {
			work = append(work, func(ctx context.Context) { f.run(ctx, f.nextOfShard) })
		}
	}
	return work, opening.Wait()
}

func (r *Reader) resumeScan() (work []func(context.Context), err error) {
	for segment := range r.head.Segments {
		s := r.lineage.byID[segmentID(segment)]
		if s == nil {
			s = r.lineage.add(progress{ID: segmentID(segment)})
		}
		f := r.newFetcher(s)
		if f.aged(r.head.Began) {
			return nil, relay.StickyGapf("the scan that began at %s has outlasted the stream's records of that time; raise scan_rate", r.head.Began)
		}
		if !s.ended {
			work = append(work, func(ctx context.Context) { f.run(ctx, f.nextOfSegment(segment)) })
		}
	}
	return work, nil
}

// begin starts the goroutines at the first Next, so that a reader which only
// checks a position reads nothing.
func (r *Reader) begin() {
	r.background, r.stop = context.WithCancel(context.Background())
	r.ticker = time.NewTicker(min(r.Interval, 50*time.Millisecond))
	r.readers.Add(1)
	context.AfterFunc(r.background, func() { r.readers.Add(-1) })
	r.report(throttlesMetric, 0)
	r.report(ignoredMetric, 0)
	if r.viaKinesis() {
		r.report(lateMetric, 0)
		r.report(repeatsMetric, 0)
	}
	for _, work := range slices.Concat(r.fetchers, []func(context.Context){r.discover, r.watch}) {
		r.spawn(work)
	}
	r.fetchers = nil
	r.review()
}

func (r *Reader) spawn(work func(context.Context)) {
	r.running.Go(func() {
		if err := panics.Catch(func() error { work(r.background); return nil }); err != nil {
			r.options.Fail(err)
		}
	})
}

// Close implements relay.Reader.
func (r *Reader) Close() {
	if r.stop != nil {
		r.stop()
		r.ticker.Stop()
		r.running.Wait()
	}
}

func send[Message any](ctx context.Context, channel chan<- Message, message Message) bool {
	select {
	case channel <- message:
		return true
	case <-ctx.Done():
		return false
	}
}
