package poll

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// CheckSetup returns what would make Setup fail. It changes nothing.
func (s *Source) CheckSetup(ctx context.Context, routes []string, survey *relay.Survey) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	err := s.Table.CheckSetup(ctx, db, s.Limits.Timeout, outbox.Readers{Routes: routes}, survey, func(outbox.Location) error {
		_, err := s.Inspect(ctx, db)
		return err
	})
	if !outbox.CanGoOn(err) {
		return err
	}
	needs := outbox.SetupNeeds{Tables: []outbox.Name{s.Table.Name}, CreatesTable: !s.Table.Foreign()}
	return needs.Explain(ctx, db, s.Limits.Timeout, err, pgdb.TryMigration(ctx, s.Connection, s.Table.SetupSQL()+outbox.TryHoldsSQL))
}

// PlanTeardown is part of the adapter's features.
func (s *Source) PlanTeardown(ctx context.Context, names []string) (relay.TeardownPlan, error) {
	return s.Slots.PlanTeardown(ctx, names)
}
