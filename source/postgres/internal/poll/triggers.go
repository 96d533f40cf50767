package poll

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// setUpTriggers adds the triggers where init may, and returns advice that has the statements for the rest.
func (s *Source) setUpTriggers(ctx context.Context, db *pgdb.DB, table outbox.Table) (advice []string, err error) {
	storage, err := table.SetUpTriggers(ctx, db, s.Limits.Timeout)
	if err != nil {
		return nil, err
	}
	if missing := cmp.Or(storage.TriggerAdvice(), storage.LateInsertAdvice()); missing != "" {
		advice = []string{missing}
	}
	return advice, nil
}

// Retention's deletes are counted in a row of relay.horizons, whose txid column holds the number.
// The count starts at the table's statistics if retention had run before it was kept.
const (
	prunedName = `'@pruned ' || $1`
	prunedSQL  = `coalesce((SELECT txid::text::bigint FROM relay.horizons WHERE origin = ` + prunedName + `),
		(SELECT $2::bigint FROM relay.horizons WHERE origin = $1 AND txid > '0'), 0)`
)

// Pruner is outbox.Retention's, and also counts the rows, so that `relay doctor` can tell them from other deletes.
func (s *Source) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	age, prune := s.Retention.Pruner()
	counting := false
	return age, func(ctx context.Context) (int64, string, error) {
		if !counting {
			counting = s.countPruned(ctx, 0) == nil // Pruning reports any lasting error.
		}
		rows, holder, err := prune(ctx)
		if rows > 0 && err == nil {
			err = s.countPruned(ctx, rows)
		}
		return rows, holder, err
	}
}

func (s *Source) countPruned(ctx context.Context, rows int64) error {
	return s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) error {
		storage, err := table.Storage(ctx, db, s.Limits.Timeout)
		if err != nil {
			return err
		}
		return db.Transact(ctx, s.Limits.Timeout, func(batch *pgx.Batch) {
			batch.Queue(`INSERT INTO relay.horizons AS h (origin, txid) VALUES (`+prunedName+`, (`+prunedSQL+` + $3::bigint)::text::xid8)
				ON CONFLICT (origin) DO UPDATE SET txid = (h.txid::text::bigint + $3::bigint)::text::xid8`, table.Origin, storage.Deleted(), rows)
		})
	})
}

// examineDeletes reports the deletes that no trigger would record.
func (s *Source) examineDeletes(ctx context.Context, report *relay.Report, db *pgdb.DB, table outbox.Table) {
	const check = "deletes"
	if !table.Pageable || !table.HasState {
		return
	}
	var pruned int64
	storage, err := table.Storage(ctx, db, s.Limits.Timeout)
	if err == nil {
		err = db.Do(ctx, s.Limits.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT "+prunedSQL, table.Origin, storage.Deleted()).Scan(&pruned)
		})
	}
	if report.Failed(check, err) {
		return
	}
	switch advice, foreign := storage.TriggerAdvice(), storage.Deleted()-pruned; {
	case advice == "":
		report.Pass(check, "triggers on %s record any unread row that is deleted", table.Name)
	case foreign > 0:
		report.Warn(check, "the statistics of %s count %d rows that something other than relay's retention deleted, and %s", table.Name, foreign, advice)
	case storage.ShouldHaveTriggers() || !storage.Recorded:
		report.Warn(check, "%s", advice)
	default:
		report.Pass(check, "%s lacks the triggers that `relay init` prints, but its statistics count no deletes other than retention's", table.Name)
	}
}
