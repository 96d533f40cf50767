package tablequeue

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// CheckSetup returns what would make Setup fail. It changes nothing.
func (s *Source) CheckSetup(ctx context.Context, routes []string, survey *relay.Survey) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	readers := outbox.Readers{Routes: routes, ConsumedBy: s.ConsumedBy()}
	err := s.Table.CheckSetup(ctx, db, s.Timeout, readers, survey, func(found outbox.Location) error {
		table, err := s.inspect(ctx, db)
		// The queries below need the schema "relay". Without it, Setup rehearses once it has made the schema.
		if err != nil || !found.HasState {
			return err
		}
		if _, err := s.rehearse(ctx, db, table); err != nil {
			return err
		}
		return s.checkRivals(ctx, db, table, routes)
	})
	if !outbox.CanGoOn(err) {
		return err
	}
	needs := outbox.SetupNeeds{Tables: []outbox.Name{s.Table.Name}, CreatesTable: !s.Table.Foreign(), Privileges: []string{"SELECT", "DELETE"}}
	if s.Progress == Mark {
		needs.Privileges = []string{"SELECT", "UPDATE"}
	}
	return needs.Explain(ctx, db, s.Timeout, err, pgdb.TryMigration(ctx, s.Connection, s.schemaSQL()+outbox.TryHoldsSQL))
}

// checkRivals returns the error that claim would.
func (s *Source) checkRivals(ctx context.Context, db *pgdb.DB, table *shape, routes []string) error {
	for _, route := range routes {
		var rival *string
		err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT "+outbox.RivalSQL("$1", "$2", "$3"), table.Name, table.Origin, route).Scan(&rival)
		})
		if err != nil {
			return err
		}
		if err := s.refuseRival(table, rival); err != nil {
			return err
		}
	}
	return nil
}
