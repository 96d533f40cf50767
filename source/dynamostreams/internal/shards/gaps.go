package shards

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/relay/relay"
)

func (f *fetcher) aged(since stamp) bool {
	kept := f.retention.Load()
	return since < kept.trimmed || f.service.Now().Sub(since.time()) > kept.period
}

// checkAge finds the losses of which no error tells: Kinesis skips trimmed
// records in silence, and so does any read from the start of a shard.
func (f *fetcher) checkAge() error {
	owed := f.at.Seen
	switch {
	case f.at.After != "" && !f.viaKinesis():
		return nil
	case f.at.After == "", f.service.Now().Sub(f.start.Began.time()) < settling:
		owed = max(owed, f.start.Began)
	}
	if f.aged(owed) {
		return f.tooOld(f.at.ID, owed)
	}
	return nil
}

func (r *Reader) tooOld(shard string, seen stamp) error {
	kept := r.retention.Load()
	reason := fmt.Sprintf("the stream keeps records for %s", kept.period)
	if seen < kept.trimmed {
		reason = fmt.Sprintf("records from before %s may have aged out before the retention was raised", kept.trimmed)
	}
	return relay.StickyGapf("shard %s of %s has been read only up to %s, and %s", shard, r.start.Stream, seen, reason)
}

// explain turns a failed call into a gap if it is one. Nil means that the shard has vanished harmlessly.
func (f *fetcher) explain(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, ErrGone) && f.at.After == "" && f.at.Seen <= f.start.Began && !f.start.Latest && f.shard.closed.Load():
		// The oldest shards age out while a new route gets to them. Two witnesses must agree on that.
		listed, listErr := f.list(ctx, f.start.Stream)
		if listErr != nil || slices.ContainsFunc(listed, func(entry Shard) bool { return entry.ID == f.at.ID }) {
			return err
		}
		return f.checkAge()
	case errors.Is(err, ErrGone):
		return relay.StickyGapf("shard %s of %s is gone, and was read only up to %s", f.at.ID, f.start.Stream, f.at.Seen)
	case errors.Is(err, ErrTrimmed):
		return relay.StickyGapf("records of shard %s of %s were trimmed before they were delivered; it was read up to %s", f.at.ID, f.start.Stream, f.at.Seen)
	}
	return err
}
