package poll

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/outbox"
)

const upkeepInterval = time.Second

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

// register records the route's hold and the database's history. It comes before the checks, so that no pruning can slip in after them.
func (r *reader) register(ctx context.Context) error {
	err := r.db.Transact(ctx, r.timeout, func(batch *pgx.Batch) {
		outbox.QueueHolds(batch, r.table, []string{r.options.Route})
		// A horizon from another server would turn into a gap once this one's transaction ids reached it.
		batch.Queue("UPDATE relay.horizons SET txid = '0' WHERE origin = $1 AND txid >= pg_snapshot_xmax(pg_current_snapshot())", r.table.Origin)
	})
	if err != nil {
		return err
	}
	r.upkeep = upkeep{high: r.at.High, removals: true}
	return r.table.RecordHistory(ctx, r.db, r.timeout)
}

// coverPartitions gives new partitions the triggers that their table has.
func (r *reader) coverPartitions(ctx context.Context) error {
	added, _, err := r.storage.AddTriggers(ctx, r.db, r.timeout, false)
	for _, name := range added {
		r.log.Info("added a trigger by which relay notices removed rows", "trigger", name)
	}
	if advice := r.storage.TriggerAdvice(); len(added) == 0 && advice != "" && r.storage.ShouldHaveTriggers() {
		r.log.Warn(advice)
	}
	return err
}

func (r *reader) keepUp(ctx context.Context) (err error) {
	if r.options.Route == "" || time.Now().Before(r.upkeep.due) {
		return nil
	}
	r.upkeep.due = time.Now().Add(upkeepInterval)
	var subscribed bool
	err = r.db.Do(ctx, r.timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_subscription_rel)").Scan(&subscribed)
	})
	if err == nil {
		err = r.followInherits(ctx)
	}
	if err == nil && subscribed {
		err = r.checkForeignRows(ctx, r.at)
	}
	if err == nil && r.upkeep.high != r.at.High {
		r.upkeep.high = r.at.High
		err = r.table.RecordHistory(ctx, r.db, r.timeout)
	}
	if err == nil && r.upkeep.removals && time.Now().After(r.upkeep.dropAt) {
		r.dropRemovals(ctx)
	}
	return err
}

// dropRemovals never stops the route, and takes at most a tenth of its time. Another route that is stopped can keep any number of records.
func (r *reader) dropRemovals(ctx context.Context) {
	began := time.Now()
	left, err := r.storage.DropRemovals(ctx, r.db, r.timeout)
	pause := 10 * time.Since(began)
	if err == nil {
		r.upkeep.removals = left
	} else if pause = max(pause, time.Minute); ctx.Err() == nil {
		r.log.Warn("cannot delete the rows of relay.removals that every checkpoint has passed; relay will try again", "reason", err)
	}
	r.upkeep.dropAt = time.Now().Add(pause)
}
