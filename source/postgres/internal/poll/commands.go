package poll

import (
	"context"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/provision"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

var _ provision.Remover = (*Source)(nil)

// CheckSetup returns what would make Setup fail. It changes nothing.
func (s *Source) CheckSetup(ctx context.Context, routes []string, survey *provision.Survey) error {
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

// PlanTeardown implements provision.Remover.
func (s *Source) PlanTeardown(ctx context.Context, names []string) (provision.Removal, error) {
	return s.Slots.PlanTeardown(ctx, names)
}
