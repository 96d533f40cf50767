package shards

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

const (
	// A quiet shard is asked for few records, so that many shards fit in the budget at once.
	smallPage, largePage = 100, 1000
	// A reply is no larger than this, whatever its limit.
	streamsPageBytes, kinesisPageBytes = 1 << 20, 10 << 20
	// quietPages empty pages in a row show that a shard which was read to its newest record has no newer one.
	quietPages = 3
	// farBehind is the age of a record after which empty pages may hide more records.
	farBehind = time.Minute
)

// A Kinesis shard serves five reads a second, to all of its readers together.
const (
	// readSpacing keeps a source's readers to four of those reads.
	readSpacing = 250 * time.Millisecond
	// mostSharers keeps a page within the 10,000 records that Kinesis allows.
	mostSharers = 10
	// mostExtraPause is enough for five readers that do not know of each other.
	mostExtraPause = time.Second
)

// fetched is a page on its way to the reader, or the error that ended a shard.
type fetched struct {
	shard   *shard
	records []*record
	// read is a time before which the shard has no unfetched record. It is zero if the page proves nothing.
	read time.Time
	// base is the shard's progress.Base, and weight is the page's share of the budget.
	base   uint64
	weight int64
	ended  bool
	// vanished says that the shard aged out, and had nothing that the route needs.
	vanished bool
	err      error
}

// fetcher reads one shard, or one segment of the scan, on a goroutine of its own.
type fetcher struct {
	config *Config
	client *client
	shared *shared
	shard  *shard
	// at is like the shard's progress, but counts what has been fetched.
	at       progress
	iterator string
	// renewals counts the new iterators since the last record.
	renewals int

	limit, recordBytes int
	// atNewest is false while empty pages may hide records.
	atNewest bool
	// emptyPages counts those in a row, and requested has the times at which the last few were requested.
	emptyPages int
	requested  [quietPages]time.Time
	// idlePolls counts up to three pauses since the last record. Each doubles the next pause.
	idlePolls int
	// extraPause leaves room for readers that the source cannot count. It grows when Kinesis throttles a read.
	extraPause time.Duration
}

func (r *reader) newFetcher(s *shard) *fetcher {
	at := s.progress
	at.Ahead = slices.Clone(at.Ahead)
	return &fetcher{config: r.config, client: r.client, shared: r.shared, shard: s, at: at, limit: smallPage, recordBytes: 1 << 10}
}

func (f *fetcher) runShard(ctx context.Context) { f.run(ctx, f.fetchFromShard) }

func (f *fetcher) runSegment(ctx context.Context, segment int) {
	f.run(ctx, func(ctx context.Context, into *fetched) (time.Duration, error) {
		return f.fetchFromSegment(ctx, segment, into)
	})
}

// run sends pages to the reader until the shard ends or fails. fetch fills in one page, and returns the pause before the next.
func (f *fetcher) run(ctx context.Context, fetch func(context.Context, *fetched) (time.Duration, error)) {
	for {
		page := fetched{shard: f.shard, weight: f.expectedBytes()}
		if f.shared.budget.Acquire(ctx, page.weight) != nil {
			return
		}
		var pause time.Duration
		page.err = panics.Catch(func() (err error) {
			pause, err = fetch(ctx, &page)
			return err
		})
		page.base = f.at.Base
		if !send(ctx, f.shared.pages, page) || page.ended || page.err != nil {
			return
		}
		select {
		case <-f.shard.resume:
		case <-ctx.Done():
		}
		if !backoff.Sleep(ctx, pause) {
			return
		}
	}
}

// expectedBytes is the memory that the next page is expected to take.
func (f *fetcher) expectedBytes() int64 {
	largest := streamsPageBytes
	if f.config.viaKinesis() {
		largest = kinesisPageBytes
	}
	return int64(min(f.limit*f.recordBytes, largest, f.shared.budgetBytes))
}

// sharers is how many of the source's readers share a Kinesis shard's reads. Each reads that much less often, and takes larger pages.
func (f *fetcher) sharers() int {
	if !f.config.viaKinesis() {
		return 1
	}
	return min(max(int(f.shared.readers.Load()), 1), mostSharers)
}

// adjustLimit fits the next page to the last one, and returns the last one's size.
func (f *fetcher) adjustLimit(records []capture.Record) (size int) {
	for i := range records {
		size += records[i].Size()
	}
	if len(records) > 0 {
		f.recordBytes = max(256, size/len(records))
	}
	f.limit = smallPage
	if len(records) >= smallPage/2 {
		f.limit = largePage * f.sharers()
	}
	f.limit = min(f.limit, max(10, f.shared.budgetBytes/f.recordBytes))
	return size
}

// resume checks that the shard has all that follows the position, and gets its first iterator.
func (f *fetcher) resume(ctx context.Context) error {
	if err := f.checkAge(); err != nil || f.shard.ended {
		return err
	}
	return f.classify(ctx, f.openIterator(ctx, f.at.After))
}

// openIterator gets an iterator just after a record, or at the shard's start if after is empty.
func (f *fetcher) openIterator(ctx context.Context, after string) (err error) {
	start := &f.shared.start
	var since time.Time
	if start.Latest && f.at.After == "" {
		since = start.Began.time().Add(-time.Second)
	}
	// Iterators that keep expiring on an idle shard must not restart the count of empty pages for ever.
	f.renewals++
	if f.renewals <= 2 {
		f.atNewest = false
		f.emptyPages = 0
	}
	f.iterator, err = f.client.iterator(ctx, start.Stream, f.at.ID, after, since)
	// An idle shard's last record ages out too, and takes nothing unread with it.
	if errors.Is(err, ErrTrimmed) && after != "" && f.agedOut(f.at.At-slack) && !f.agedOut(f.at.Seen-slack) && f.isPlausible(f.at.At) {
		return f.openIterator(ctx, "")
	}
	return err
}

// read returns the next page and when it was requested. It renews the iterator if need be.
func (f *fetcher) read(ctx context.Context) (page Page, requested time.Time, err error) {
	for range mostFailures {
		if f.iterator == "" {
			if err := f.openIterator(ctx, f.at.After); err != nil {
				return page, requested, err
			}
		}
		page, err = retry(ctx, f.client, func() (Page, error) {
			requested = f.client.service.Now()
			f.client.report(readsMetric, 1)
			page, err := f.client.service.Read(ctx, f.iterator, f.limit)
			if err == nil {
				f.extraPause -= f.extraPause / 50
			} else if relay.ResultOf(err).Outcome == relay.Throttled {
				f.extraPause = min(f.extraPause+readSpacing, mostExtraPause)
			}
			return page, err
		})
		// A trimmed iterator may still have been just after the last record. A new one will tell.
		if !errors.Is(err, ErrExpired) && !errors.Is(err, ErrTrimmed) {
			break
		}
		f.iterator = ""
	}
	return page, requested, err
}

func (f *fetcher) fetchFromShard(ctx context.Context, into *fetched) (pause time.Duration, err error) {
	page, requested, err := f.read(ctx)
	if err != nil {
		err = f.classify(ctx, err)
		into.vanished = err == nil
		into.ended = into.vanished
		return 0, err
	}
	if err := f.checkAge(); err != nil {
		return 0, err
	}
	f.iterator = page.Next
	into.ended = page.Next == ""
	for i := range page.Records {
		next := &page.Records[i]
		if f.at.After != "" && capture.CompareSequences(next.Sequence, f.at.After) <= 0 {
			continue
		}
		into.records = append(into.records, f.convert(next))
		// A time in the future says nothing of what has been read.
		if !next.Arrived.After(f.client.service.Now().Add(2 * time.Second)) {
			into.read = next.Arrived
		}
	}
	if len(page.Records) > 0 {
		pause = f.afterRecords(page, requested)
	} else {
		into.read, pause = f.afterEmptyPage(page, requested)
		f.at.Seen = max(f.at.Seen, stampOf(into.read))
	}
	f.adjustLimit(page.Records)
	if f.config.viaKinesis() {
		pause = max(pause, time.Duration(f.sharers())*readSpacing+f.extraPause)
	}
	return pause, nil
}

func (f *fetcher) afterRecords(page Page, requested time.Time) (pause time.Duration) {
	newest := page.Records[len(page.Records)-1].Arrived
	age := requested.Sub(newest)
	f.emptyPages = 0
	f.idlePolls = 0
	f.renewals = 0
	f.atNewest = age < farBehind && (f.atNewest || !newest.Before(f.shared.opened.time()))
	if !f.atNewest || f.shard.closed.Load() || len(page.Records) >= smallPage/2 || age > 2*time.Second {
		return 0
	}
	return f.config.Interval / 4
}

// afterEmptyPage returns fetched.read and the pause. There is no pause while empty pages may hide records, and then it grows.
func (f *fetcher) afterEmptyPage(page Page, requested time.Time) (read time.Time, pause time.Duration) {
	interval := f.config.Interval
	f.requested[f.emptyPages%quietPages] = requested
	f.emptyPages++
	switch {
	case page.Next == "":
		return time.Time{}, 0
	case f.config.viaKinesis():
		read = requested.Add(-page.Behind)
		if page.Behind > 0 {
			return read, 0
		}
	case f.shard.closed.Load():
		// A closed shard must end soon. One that does not is read with a growing pause.
		return time.Time{}, min(interval, time.Duration(f.emptyPages/(10*f.config.EmptyPages))*interval/4)
	case !f.atNewest && f.emptyPages < f.config.EmptyPages:
		return time.Time{}, 0
	case f.emptyPages >= quietPages:
		read = f.requested[f.emptyPages%quietPages]
	}
	f.atNewest = true
	f.idlePolls = min(f.idlePolls+1, 3)
	return read, interval >> (3 - f.idlePolls)
}

// convert numbers a record and finds its events.
func (f *fetcher) convert(from *capture.Record) *record {
	start := &f.shared.start
	if f.at.After == "" {
		// A shard's oldest record changes as records age out, so Base says which record the numbers count from.
		if base := digest(start.Stream, f.at.ID, from.Sequence).Major; base != f.at.Base {
			f.at.Base = base
			f.at.Ahead = nil
		}
	}
	f.at.After = from.Sequence
	f.at.Count++
	if !from.Arrived.IsZero() {
		f.at.At = stampOf(from.Arrived)
		f.at.Seen = f.at.At
	}
	r := &record{shard: f.shard, number: f.at.Count, sequence: from.Sequence, arrived: f.at.At.time(), changed: from.Time}
	beforeStart := start.Latest && !from.Time.IsZero() && from.Time.Before(start.Began.time()) && f.isPlausible(stampOf(from.Arrived))
	if beforeStart || start.End.excludes(f.at, from) {
		return r
	}
	r.events = f.config.Capture.Events(from, f.shared.generation)
	r.ignored = len(r.events) == 0 && f.config.Capture.IsNewItem(from)
	for i, event := range r.events {
		// Consecutive records make a run of marks, which is stored compactly.
		event.Mark = relay.Mark{Major: f.at.Base + f.shared.salt + uint64(i), Minor: r.number}
	}
	if f.config.viaKinesis() && len(r.events) > 0 {
		r.identity = digest(from.Identity())
		r.arrived = from.Arrived
	}
	_, r.returned = slices.BinarySearch(f.at.Ahead, r.number)
	return r
}

func digest(parts ...string) relay.Mark {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return relay.Mark{Major: binary.BigEndian.Uint64(sum[:]), Minor: binary.BigEndian.Uint64(sum[8:])}
}

func (f *fetcher) fetchFromSegment(ctx context.Context, segment int, into *fetched) (pause time.Duration, err error) {
	start := &f.shared.start
	page, err := retry(ctx, f.client, func() (Page, error) { return f.client.service.Scan(ctx, segment, start.Segments, f.at.After, f.limit) })
	if err != nil {
		return 0, err
	}
	f.at.After = page.Next
	into.ended = page.Next == ""
	for i := range page.Records {
		item := &page.Records[i]
		item.Scan = int64(start.Began)
		events := f.config.Capture.Events(item, f.shared.generation)
		for _, event := range events {
			// An item that has changed since an earlier reader returned it is another event.
			event.Mark = digest(event.ID)
		}
		into.records = append(into.records, &record{shard: f.shard, sequence: item.Sequence, arrived: item.Arrived, events: events})
	}
	size := f.adjustLimit(page.Records)
	// Each segment has an equal share of the rate.
	share := float64(f.config.ScanRate) / float64(start.Segments)
	return time.Duration(float64(size) / share * float64(time.Second)), nil
}
