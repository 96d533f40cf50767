package shards

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
)

const (
	// slack, in seconds, allows for the times of records being approximate.
	slack = 60
	// startupTime is how long a new route may take to get ahead of the trimming.
	startupTime = 10 * time.Minute
)

// retention is how far back the stream is known to be complete. Raising its period brings nothing back.
type retention struct {
	period time.Duration
	// Records before trimmed may have aged out under a shorter period.
	trimmed stamp
	// assumed is set until the service or a position has given the period.
	assumed bool
}

func retentionOf(head header) *retention {
	if head.Retention <= 0 {
		return &retention{period: 24 * time.Hour, assumed: true}
	}
	return &retention{period: time.Duration(head.Retention) * time.Second, trimmed: head.Trimmed}
}

func (r *retention) storeIn(head *header) {
	if !r.assumed {
		head.Retention = int64(r.period.Seconds())
		head.Trimmed = r.trimmed
	}
}

// withPeriod assumes that a longer period has begun only now.
func (r *retention) withPeriod(period time.Duration, now time.Time) *retention {
	next := &retention{period: period, trimmed: r.trimmed}
	if period > r.period && !r.assumed {
		next.trimmed = max(r.trimmed, stampOf(now.Add(-r.period)))
	}
	return next
}

// agedOut reports whether records of a time may have left the stream.
func (r *retention) agedOut(written stamp, now time.Time) bool {
	return written < r.trimmed || now.Sub(written.time()) > r.period
}

// lowerTrimmed is for a period that was raised at an unknown time. Trimming goes by age
// alone, so a record that any shard still has shows that no younger record is lost.
func (r *reader) lowerTrimmed(ctx context.Context, listed []Shard, needed stamp) error {
	kept := *r.shared.retention.Load()
	for i := 0; i < len(listed) && needed < kept.trimmed; i++ {
		oldest, err := r.client.oldestRecord(ctx, r.head.Stream, listed[i].ID, needed)
		if err != nil && !errors.Is(err, ErrGone) {
			return err
		}
		if oldest != 0 {
			kept.trimmed = min(kept.trimmed, oldest)
		}
	}
	r.shared.retention.Store(&kept)
	return nil
}

// oldestRecord returns the time of a shard's oldest record, or zero if it finds none. Kinesis can give
// any number of empty pages before that record, so oldestRecord follows them until they have passed a time.
func (c *client) oldestRecord(ctx context.Context, stream, shard string, until stamp) (stamp, error) {
	iterator, err := c.iterator(ctx, stream, shard, "", time.Time{})
	for err == nil && iterator != "" {
		var page Page
		page, err = retry(ctx, c, func() (Page, error) { return c.service.Read(ctx, iterator, 1) })
		if len(page.Records) > 0 {
			return stampOf(page.Records[0].Arrived), nil
		}
		if page.Behind == 0 || stampOf(c.service.Now().Add(-page.Behind)) > until+slack {
			break
		}
		iterator = page.Next
	}
	return 0, err
}

func (f *fetcher) agedOut(written stamp) bool {
	return f.shared.retention.Load().agedOut(written, f.client.service.Now())
}

// isPlausible is false for a record's time that the stream could not have held when the route began.
func (f *fetcher) isPlausible(written stamp) bool {
	return written > stampOf(f.shared.start.Began.time().Add(-f.shared.retention.Load().period))-slack
}

// checkAge finds the losses that cause no error: Kinesis skips trimmed records silently, and so does any read from the start of a shard.
func (f *fetcher) checkAge() error {
	start := &f.shared.start
	needed := f.at.Seen
	switch {
	case f.at.After != "" && !f.config.viaKinesis():
		return nil
	case f.at.After == "", f.client.service.Now().Sub(start.Began.time()) < startupTime:
		needed = max(needed, start.Began)
	}
	if !f.agedOut(needed) {
		return nil
	}
	kept := f.shared.retention.Load()
	reason := fmt.Sprintf("the stream keeps records for %s", kept.period)
	if needed < kept.trimmed {
		reason = fmt.Sprintf("records from before %s may have aged out before the retention was raised", kept.trimmed)
	}
	return relay.StickyGapf("shard %s of %s has been read only up to %s, and %s", f.at.ID, start.Stream, needed, reason)
}

// classify turns a call's error into a gap if it is one. It returns nil if the shard is gone and had nothing that the route needs.
func (f *fetcher) classify(ctx context.Context, err error) error {
	start := &f.shared.start
	switch {
	case errors.Is(err, ErrGone) && f.at.After == "" && f.at.Seen <= start.Began && !start.Latest && f.shard.closed.Load():
		// The oldest shards age out while a new route gets to them. The listing must confirm that.
		listed, listErr := f.client.list(ctx, start.Stream)
		if listErr != nil || isListed(listed, f.at.ID) {
			return err
		}
		return f.checkAge()
	case errors.Is(err, ErrGone):
		return relay.StickyGapf("shard %s of %s is gone, and was read only up to %s", f.at.ID, start.Stream, f.at.Seen)
	case errors.Is(err, ErrTrimmed):
		return relay.StickyGapf("records of shard %s of %s were trimmed before they were delivered; it was read up to %s",
			f.at.ID, start.Stream, f.at.Seen)
	}
	return err
}

func isListed(listed []Shard, id string) bool {
	return slices.ContainsFunc(listed, func(entry Shard) bool { return entry.ID == id })
}
