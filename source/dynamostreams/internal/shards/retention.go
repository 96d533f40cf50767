package shards

import (
	"context"
	"errors"
	"time"
)

// retention is how far back the stream is known to be whole. Raising its period brings nothing back.
type retention struct {
	period time.Duration
	// Records before trimmed may have aged out under a shorter period.
	trimmed stamp
	// assumed is set while nothing has told the period.
	assumed bool
}

func retentionOf(head header) *retention {
	if head.Retention <= 0 {
		return &retention{period: 24 * time.Hour, assumed: true}
	}
	return &retention{period: time.Duration(head.Retention) * time.Second, trimmed: head.Trimmed}
}

func (r *retention) record(head *header) {
	if !r.assumed {
		head.Retention, head.Trimmed = int64(r.period.Seconds()), r.trimmed
	}
}

// changed takes a longer period to have begun only now.
func (r *retention) changed(period time.Duration, now time.Time) *retention {
	next := &retention{period: period, trimmed: r.trimmed}
	if period > r.period && !r.assumed {
		next.trimmed = max(r.trimmed, stampOf(now.Add(-r.period)))
	}
	return next
}

// seekWitness is for a period that was raised at an unknown time. Trimming goes by age alone, so a
// record that any shard still has shows that no younger one is lost.
func (r *Reader) seekWitness(ctx context.Context, listed []Shard, owed stamp) error {
	kept := *r.retention.Load()
	for i := 0; i < len(listed) && owed < kept.trimmed; i++ {
		oldest, err := r.oldestRecord(ctx, listed[i].ID, owed)
		if err != nil && !errors.Is(err, ErrGone) {
			return err
		}
		if oldest != 0 {
			kept.trimmed = min(kept.trimmed, oldest)
		}
	}
	r.retention.Store(&kept)
	return nil
}

// oldestRecord returns zero if it finds none. Kinesis can give any number of empty pages before
// that record, so it follows them until they have passed the time that is of interest.
func (r *Reader) oldestRecord(ctx context.Context, shard string, until stamp) (stamp, error) {
	var page Page
	err := r.retry(ctx, func() (err error) {
		page.Next, err = r.service.Iterator(ctx, r.start.Stream, shard, "", time.Time{})
		return err
	})
	for err == nil && page.Next != "" {
		iterator := page.Next
		err = r.retry(ctx, func() (err error) {
			page, err = r.service.Read(ctx, iterator, 1)
			return err
		})
		if len(page.Records) > 0 {
			return stampOf(page.Records[0].Arrived), nil
		}
		if page.Behind == 0 || stampOf(r.service.Now().Add(-page.Behind)) > until+slack {
			break
		}
	}
	return 0, err
}
