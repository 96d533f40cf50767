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
	// quietPages in a row show that a shard which was read to its tip is still there.
	quietPages = 3
	// farBehind is the age of a record after which empty pages may hide more.
	farBehind = time.Minute
	// settling is how long a new route may take to get ahead of the trimming.
	settling = 10 * time.Minute
	// slack, in seconds, allows for the times of records being approximate.
	slack = 60
)

// fetched is a page on its way to the reader, or the error that ended a shard.
type fetched struct {
	shard   *shard
	records []*record
	// read has no unfetched record before it. It is zero if the page proves nothing.
	read time.Time
	// base is the shard's progress.Base, and weight what the page has of the budget.
	base   uint64
	weight int64
	ended  bool
	// vanished says that the shard aged out with nothing in it that the route is owed.
	vanished bool
	err      error
}

// fetcher reads one shard, or one segment of the scan.
type fetcher struct {
	*Reader
	shard *shard
	// at is like the shard's progress, but counts what has been fetched.
	at       progress
	iterator string

	limit, recordBytes int
	// atTip is false while empty pages may hide records. Empties counts them, and asked has the last ones' times.
	atTip          bool
	empties, lulls int
	renewals       int // of the iterator, since the last record
	asked          [quietPages]time.Time
	// extraPause grows when Kinesis throttles a read, and shrinks with each read that it serves.
	extraPause time.Duration
}

func (r *Reader) newFetcher(s *shard) *fetcher {
	at := s.progress
	at.Ahead = slices.Clone(at.Ahead)
	return &fetcher{Reader: r, shard: s, at: at, limit: smallPage, recordBytes: 1 << 10}
}

// run hands over pages until the shard ends or fails.
func (f *fetcher) run(ctx context.Context, next func(context.Context, *fetched) (time.Duration, error)) {
	for {
		page := fetched{shard: f.shard, weight: f.weight()}
		if f.budget.Acquire(ctx, page.weight) != nil {
			return
		}
		var pause time.Duration
		page.err = panics.Catch(func() (err error) {
			pause, err = next(ctx, &page)
			return err
		})
		page.base = f.at.Base
		last := page.ended || page.err != nil
		if !send(ctx, f.pages, page) || last {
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

// weight is the memory that the next page is expected to take.
func (f *fetcher) weight() int64 {
	largest := streamsPageBytes
	if f.viaKinesis() {
		largest = kinesisPageBytes
	}
	return int64(min(f.limit*f.recordBytes, largest, f.budgetBytes))
}

// adapt fits the next page to the last one.
func (f *fetcher) adapt(records []capture.Record) (size int) {
	for i := range records {
		size += records[i].Size()
	}
	if f.limit = smallPage; len(records) > 0 {
		f.recordBytes = max(256, size/len(records))
	}
	if len(records) >= smallPage/2 {
		f.limit = largePage * f.sharers()
	}
	f.limit = min(f.limit, max(10, f.budgetBytes/f.recordBytes))
	return size
}

// open gets an iterator just after the last record fetched.
func (f *fetcher) open(ctx context.Context, after string) error {
	var since time.Time
	if f.start.Latest && f.at.After == "" {
		since = f.start.Began.time().Add(-time.Second)
	}
	// Iterators that keep expiring on an idle shard must not restart the count for ever.
	if f.renewals++; f.renewals <= 2 {
		f.atTip, f.empties = false, 0
	}
	err := f.retry(ctx, func() (err error) {
		f.iterator, err = f.service.Iterator(ctx, f.start.Stream, f.at.ID, after, since)
		return err
	})
	// An idle shard's last record ages out too, and takes nothing unread with it.
	if errors.Is(err, ErrTrimmed) && after != "" && f.aged(f.at.At-slack) && !f.aged(f.at.Seen-slack) && f.believable(f.at.At) {
		return f.open(ctx, "")
	}
	return err
}

// believable is false for a record's time that the stream could not have held when the route began.
func (f *fetcher) believable(at stamp) bool {
	return at > stampOf(f.start.Began.time().Add(-f.retention.Load().period))-slack
}

// read returns the next page and when it was asked for, renewing the iterator if need be.
func (f *fetcher) read(ctx context.Context) (page Page, asked time.Time, err error) {
	for range failedTries {
		if f.iterator == "" {
			if err := f.open(ctx, f.at.After); err != nil {
				return page, asked, err
			}
		}
		err = f.retry(ctx, func() error {
			asked = f.service.Now()
			f.report(readsMetric, 1)
			page, err = f.service.Read(ctx, f.iterator, f.limit)
			f.noteThrottling(err)
			return err
		})
		// A trimmed iterator may still have been just after the last record. A new one will tell.
		if !errors.Is(err, ErrExpired) && !errors.Is(err, ErrTrimmed) {
			break
		}
		f.iterator = ""
	}
	return page, asked, err
}

// nextOfShard fetches a page, and says how long to wait before the next.
func (f *fetcher) nextOfShard(ctx context.Context, into *fetched) (time.Duration, error) {
	page, asked, err := f.read(ctx)
	if err != nil {
		err = f.explain(ctx, err)
		into.ended, into.vanished = err == nil, err == nil
		return 0, err
	}
	if err := f.checkAge(); err != nil {
		return 0, err
	}
	f.iterator, into.ended = page.Next, page.Next == ""
	for i := range page.Records {
		if next := &page.Records[i]; capture.CompareSequences(next.Sequence, f.at.After) > 0 || f.at.After == "" {
			into.records = append(into.records, f.convert(next))
			// A time in the future says nothing of what has been read.
			if !next.Arrived.After(f.service.Now().Add(2 * time.Second)) {
				into.read = next.Arrived
			}
		}
	}
	var pause time.Duration
	if len(page.Records) > 0 {
		pause = f.afterRecords(page, asked)
	} else {
		into.read, pause = f.afterNothing(page, asked)
		f.at.Seen = max(f.at.Seen, stampOf(into.read))
	}
	if f.adapt(page.Records); f.viaKinesis() {
		pause = max(pause, f.kinesisPause())
	}
	return pause, nil
}

func (f *fetcher) afterRecords(page Page, asked time.Time) time.Duration {
	newest := page.Records[len(page.Records)-1].Arrived
	f.empties, f.lulls, f.renewals = 0, 0, 0
	f.atTip = asked.Sub(newest) < farBehind && (f.atTip || !newest.Before(f.opened.time()))
	if !f.atTip || f.shard.closed.Load() || len(page.Records) >= smallPage/2 || asked.Sub(newest) > 2*time.Second {
		return 0
	}
	return f.Interval / 4
}

// afterNothing follows empty pages at once while they may hide records, and then ever more slowly.
func (f *fetcher) afterNothing(page Page, asked time.Time) (read time.Time, pause time.Duration) {
	f.asked[f.empties%quietPages] = asked
	f.empties++
	switch {
	case page.Next == "":
		return time.Time{}, 0
	case f.viaKinesis():
		if read = asked.Add(-page.Behind); page.Behind > 0 {
			return read, 0
		}
	case f.shard.closed.Load():
		// It must end, but one that does not is not to be read without a pause for ever.
		return time.Time{}, min(f.Interval, time.Duration(f.empties/(10*f.EmptyPages))*f.Interval/4)
	case !f.atTip && f.empties < f.EmptyPages:
		return time.Time{}, 0
	case f.empties >= quietPages:
		read = f.asked[f.empties%quietPages]
	}
	f.atTip, f.lulls = true, min(f.lulls+1, 3)
	return read, f.Interval >> (3 - f.lulls)
}

// convert numbers a record and finds its events.
func (f *fetcher) convert(from *capture.Record) *record {
	if f.at.After == "" {
		// The oldest record is not the same for ever, so the numbers say which one they count from.
		if base := digest(f.start.Stream, f.at.ID, from.Sequence).Major; base != f.at.Base {
			f.at.Base, f.at.Ahead = base, nil
		}
	}
	f.at.After, f.at.Count = from.Sequence, f.at.Count+1
	if !from.Arrived.IsZero() {
		f.at.At, f.at.Seen = stampOf(from.Arrived), stampOf(from.Arrived)
	}
	r := &record{shard: f.shard, number: f.at.Count, sequence: from.Sequence, arrived: f.at.At.time(), changed: from.Time}
	if f.start.Latest && !from.Time.IsZero() && from.Time.Before(f.start.Began.time()) && f.believable(stampOf(from.Arrived)) {
		return r
	}
	if f.start.Stretch.excludes(f.at, from) {
		return r
	}
	r.events = f.Capture.Events(from, f.options.Generation)
	r.ignored = len(r.events) == 0 && f.Capture.IsNewItem(from)
	for i, event := range r.events {
		// Consecutive records make a run of marks. Another capture finds other events in them.
		event.Mark = relay.Mark{Major: f.at.Base + f.salt + uint64(i), Minor: r.number}
	}
	if f.viaKinesis() && len(r.events) > 0 {
		r.identity, r.arrived = digest(from.Identity()), from.Arrived
	}
	_, r.passed = slices.BinarySearch(f.at.Ahead, r.number)
	return r
}

func digest(parts ...string) relay.Mark {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return relay.Mark{Major: binary.BigEndian.Uint64(sum[:]), Minor: binary.BigEndian.Uint64(sum[8:])}
}

// nextOfSegment fetches a page of the scan.
func (f *fetcher) nextOfSegment(segment int) func(context.Context, *fetched) (time.Duration, error) {
	return func(ctx context.Context, into *fetched) (time.Duration, error) {
		var page Page
		err := f.retry(ctx, func() (err error) {
			page, err = f.service.Scan(ctx, segment, f.start.Segments, f.at.After, f.limit)
			return err
		})
		if err != nil {
			return 0, err
		}
		f.at.After, into.ended = page.Next, page.Next == ""
		for i := range page.Records {
			item := &page.Records[i]
			item.Scan = int64(f.start.Began)
			r := &record{shard: f.shard, sequence: item.Sequence, arrived: item.Arrived, events: f.Capture.Events(item, f.options.Generation)}
			for _, event := range r.events {
				// An item that has changed since an earlier session sent it is another event.
				event.Mark = digest(event.ID)
			}
			into.records = append(into.records, r)
		}
		// Each segment has an equal share of the rate.
		share := float64(f.ScanRate) / float64(f.start.Segments)
		return time.Duration(float64(f.adapt(page.Records)) / share * float64(time.Second)), nil
	}
}
