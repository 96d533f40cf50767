package poll

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/retention"
)

const (
	upkeepInterval = time.Second
	// statisticsDelay is longer than an idle session takes to report its statistics.
	statisticsDelay = 15 * time.Second
	// longestPause is how long a reader may go without a poll before it counts as having been stopped.
	longestPause = 5 * time.Second
)

// upkeep is the state of what a route's reader does now and then, between two windows.
type upkeep struct {
	due time.Time
	// high is the cursor's at the last upkeep.
	high int64
	// removals is set while relay.removals may have records of the table.
	removals bool
	// dropAt is the earliest time at which to delete those records again.
	dropAt time.Time
	// looked is when the reader last looked at pg_inherits.
	looked  time.Time
	resumed *resumed
}

// resumed is what a reader had yet to read when it was opened.
// The statistics may only later show a partition that was dropped before then.
type resumed struct {
	storage removals.Storage
	unread  removals.Unread
	until   time.Time
}

// register records the route's hold and the database's history.
// It comes before the checks, so that no pruning can slip in after them.
func (r *reader) register(ctx context.Context) error {
	err := r.querier.Session.Transact(ctx, func(batch *pgx.Batch) {
		retention.Registration{}.Queue(batch, r.checker.table, []string{r.options.Route})
		// A horizon from another server would turn into a gap once this one's transaction ids reached it.
		batch.Queue("UPDATE relay.horizons SET txid = '0' WHERE origin = $1 AND txid >= pg_snapshot_xmax(pg_current_snapshot())",
			r.checker.table.Origin)
	})
	if err != nil {
		return err
	}
	r.upkeep = upkeep{high: r.at.High, removals: true}
	return r.checker.table.RecordHistory(ctx)
}

// coverPartitions gives new partitions the triggers that their table has.
func (r *reader) coverPartitions(ctx context.Context) error {
	added, _, err := r.checker.storage.AddTriggers(ctx, false)
	for _, name := range added {
		r.options.Log.Info("added a trigger by which relay notices removed rows", "trigger", name)
	}
	if advice := r.checker.storage.TriggerAdvice(); len(added) == 0 && advice != "" && r.checker.storage.ShouldHaveTriggers() {
		r.options.Log.Warn(advice)
	}
	return err
}

// runUpkeep does a route's periodic checks and clean-up, if they are due.
func (r *reader) runUpkeep(ctx context.Context) error {
	if r.options.Route == "" || time.Now().Before(r.upkeep.due) {
		return nil
	}
	r.upkeep.due = time.Now().Add(upkeepInterval)
	var subscribed bool
	if err := r.querier.Session.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_subscription_rel)").Scan(&subscribed); err != nil {
		return err
	}
	if err := r.followInherits(ctx); err != nil {
		return err
	}
	if subscribed {
		if err := r.checker.checkForeignRows(ctx, r.at); err != nil {
			return err
		}
	}
	if r.upkeep.high != r.at.High {
		r.upkeep.high = r.at.High
		if err := r.checker.table.RecordHistory(ctx); err != nil {
			return err
		}
	}
	if r.upkeep.removals && time.Now().After(r.upkeep.dropAt) {
		r.dropRemovals(ctx)
	}
	return nil
}

// dropRemovals never stops the route, and takes at most a tenth of its time.
// Another route that is stopped can keep any number of records.
func (r *reader) dropRemovals(ctx context.Context) {
	began := time.Now()
	left, err := r.checker.storage.DropRecords(ctx)
	pause := 10 * time.Since(began)
	if err == nil {
		r.upkeep.removals = left
	} else {
		pause = max(pause, time.Minute)
	}
	if err != nil && ctx.Err() == nil {
		r.options.Log.Warn("cannot delete the rows of relay.removals that every checkpoint has passed; relay will try again", "reason", err)
	}
	r.upkeep.dropAt = time.Now().Add(pause)
}

// noteResumed follows the checks of a reader that has just been opened.
func (r *reader) noteResumed() {
	r.upkeep.looked = time.Now()
	if r.at.Inherits == nil || r.at.Numbers == nil {
		return
	}
	unread := r.at.unread(r.delivered)
	numbers := *r.at.Numbers
	numbers.Holes = slices.Clone(numbers.Holes)
	unread.Numbers = &numbers
	r.upkeep.resumed = &resumed{storage: r.checker.storage, unread: unread, until: time.Now().Add(statisticsDelay)}
}

// followInherits keeps the cursor's Inherits current.
// A reader that polls steadily sees each partition of its own table, so it needs no further check.
func (r *reader) followInherits(ctx context.Context) error {
	if r.at.Inherits == nil {
		return nil
	}
	paused := time.Since(r.upkeep.looked) > longestPause
	now, shortLived, err := r.checker.storage.LookAtInherits(ctx, r.at.Inherits)
	if err != nil {
		return err
	}
	if earlier := r.upkeep.resumed; earlier != nil && shortLived {
		if err := earlier.storage.CheckShortLived(ctx, earlier.unread); err != nil {
			return err
		}
	} else if earlier != nil && time.Now().After(earlier.until) {
		r.upkeep.resumed = nil
	}
	if paused && shortLived {
		if err := r.recheck(ctx); err != nil {
			return err
		}
	}
	r.at.Inherits = now
	r.upkeep.looked = time.Now()
	return nil
}
