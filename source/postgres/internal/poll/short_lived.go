package poll

import (
	"context"
	"slices"
	"time"

	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	// statisticsDelay is longer than an idle session takes to report its statistics.
	statisticsDelay = 15 * time.Second
	// longestPause is how long a reader may go without a poll before it counts as having been stopped.
	longestPause = 5 * time.Second
)

// resumed is what a reader had yet to read when it was opened. The statistics may only later show a partition that was dropped before then.
type resumed struct {
	storage outbox.Storage
	unread  outbox.Unread
	until   time.Time
}

// checkShortLived looks for the rows of a partition that was created and dropped since the cursor was made. It updates the cursor's Inherits.
func (c checker) checkShortLived(ctx context.Context, at *cursor, unread outbox.Unread) error {
	now, shortLived, err := c.storage.LookAtInherits(ctx, c.db, c.timeout, at.Inherits)
	if err == nil && shortLived {
		err = c.storage.CheckShortLived(ctx, c.db, c.timeout, unread)
	}
	if err == nil {
		at.Inherits = now
	}
	return err
}

// noteResumed follows the checks of a reader that has just been opened.
func (r *reader) noteResumed() {
	r.upkeep.looked = time.Now()
	if r.at.Inherits == nil || r.at.Numbers == nil {
		return
	}
	unread, numbers := r.at.unread(r.delivered), *r.at.Numbers
	numbers.Holes = slices.Clone(numbers.Holes)
	unread.Numbers = &numbers
	r.upkeep.resumed = &resumed{storage: r.storage, unread: unread, until: time.Now().Add(statisticsDelay)}
}

// followInherits keeps the cursor's Inherits current. A reader that polls steadily sees each partition of its own table, so it needs no further check.
func (r *reader) followInherits(ctx context.Context) error {
	if r.at.Inherits == nil {
		return nil
	}
	paused := time.Since(r.upkeep.looked) > longestPause
	now, shortLived, err := r.storage.LookAtInherits(ctx, r.db, r.timeout, r.at.Inherits)
	if err != nil {
		return err
	}
	if earlier := r.upkeep.resumed; earlier != nil && shortLived {
		if err := earlier.storage.CheckShortLived(ctx, r.db, r.timeout, earlier.unread); err != nil {
			return err
		}
	} else if earlier != nil && time.Now().After(earlier.until) {
		r.upkeep.resumed = nil
	}
	if paused && shortLived {
		if err := r.inspect(ctx); err != nil {
			return err
		}
		if err := r.checkCursor(ctx); err != nil {
			return err
		}
	}
	r.at.Inherits, r.upkeep.looked = now, time.Now()
	return nil
}
