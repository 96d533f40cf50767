package poll

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/retention"
)

func (s *Source) checkTable(_ context.Context, table catalog.Table, _ bool, _ []string) error {
	return table.CheckCursor(s.Outbox.Retention > 0)
}

// setUpTable adds the triggers where `relay init` may, and returns advice that has the statements for the rest.
func (s *Source) setUpTable(ctx context.Context, table catalog.Table, routes []string) (advice []string, err error) {
	if err := table.CheckCursor(s.Outbox.Retention > 0); err != nil {
		return nil, err
	}
	advice = table.Advice
	storage, err := removals.SetUpTriggers(ctx, table)
	if err != nil {
		return advice, err
	}
	if missing := cmp.Or(storage.TriggerAdvice(), storage.LateInsertAdvice()); missing != "" {
		advice = append(advice, missing)
	}
	if err := table.Session.DB.Prepare(ctx, table.Session.Timeout); err != nil {
		return advice, err
	}
	return advice, retention.Registration{Init: true}.Register(ctx, table, routes)
}

func (s *Source) diagnose(ctx context.Context, c *checkup.Checkup, table catalog.Table, _ []string) {
	err := table.CheckCursor(s.Outbox.Retention > 0)
	if !c.Report.Failed("table", err) {
		c.Report.Pass("table", "%s has the columns and the sequence that polling needs", table.Name)
	}
	if err == nil || len(table.Advice) > 0 {
		c.Report.Advise("polling", table.Advice, "every poll can use an index, and reads in the order of writing")
	}
	needed := []checkup.Privilege{{Name: "SELECT", Purpose: "polling"}}
	if s.Outbox.Retention > 0 {
		needed = append(needed, checkup.Privilege{Name: "DELETE", Purpose: "retention"})
	}
	c.Privileges(ctx, table.Name, needed...)
	c.Outbox(ctx, table.Name)
	if table.Pageable && table.HasState {
		checkDeletes(ctx, c.Report, table)
	}
}

// checkDeletes reports the deletes that no trigger would record.
func checkDeletes(ctx context.Context, report *relay.Report, table catalog.Table) {
	const check = "deletes"
	var pruned int64
	storage, err := removals.Describe(ctx, table)
	if err == nil {
		err = table.Session.QueryRow(ctx, "SELECT "+prunedSQL, table.Origin, storage.Deleted()).Scan(&pruned)
	}
	if report.Failed(check, err) {
		return
	}
	switch advice, foreign := storage.TriggerAdvice(), storage.Deleted()-pruned; {
	case advice == "":
		report.Pass(check, "triggers on %s record any unread row that is deleted", table.Name)
	case foreign > 0:
		report.Warn(check, "the statistics of %s count %d rows that something other than relay's retention deleted, and %s",
			table.Name, foreign, advice)
	case storage.ShouldHaveTriggers() || !storage.Recorded:
		report.Warn(check, "%s", advice)
	default:
		report.Pass(check, "%s lacks the triggers that `relay init` prints, but its statistics count no deletes other than retention's",
			table.Name)
	}
}

// Hold implements relay.Retention.
func (s *Source) Hold(ctx context.Context, routes []string) error {
	return s.Outbox.Register(ctx, retention.Registration{}, routes)
}

// Retention's deletes are counted in a row of relay.horizons, whose txid column holds the number.
// The count starts at the table's statistics if retention had run before it was kept.
const (
	prunedName = `'@pruned ' || $1`
	prunedSQL  = `coalesce((SELECT txid::text::bigint FROM relay.horizons WHERE origin = ` + prunedName + `),
		(SELECT $2::bigint FROM relay.horizons WHERE origin = $1 AND txid > '0'), 0)`
)

// Pruner implements relay.Retention. It also counts the pruned rows, so that `relay doctor` can tell them from other deletes.
func (s *Source) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	age, prune := s.Outbox.Pruner()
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
	const sql = `INSERT INTO relay.horizons AS h (origin, txid) VALUES (` + prunedName + `, (` + prunedSQL + ` + $3::bigint)::text::xid8)
		ON CONFLICT (origin) DO UPDATE SET txid = (h.txid::text::bigint + $3::bigint)::text::xid8`
	return s.withChecker(ctx, func(c checker) error {
		return c.table.Session.Transact(ctx, func(batch *pgx.Batch) { batch.Queue(sql, c.table.Origin, c.storage.Deleted(), rows) })
	})
}
