package postgres

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state/pgstore"
)

const storesTimeout = 15 * time.Second

// StoresConfig names the database in which Stores keeps its state. A source's config can embed it with `yaml:",inline"`.
type StoresConfig struct {
	// URL is a libpq URL or keyword string, as for polling. Required.
	URL   string `yaml:"url"`
	Login `yaml:",inline"`
}

// Stores keeps the state of routes in the schema "relay" of a Postgres database, as the Postgres sources do. It is for a source
// that has no database of its own. Such a source returns Stores.Store from its own Store method, and uses Stores as its
// relay.Provisioner and Stores.Check as its relay.SourceFeatures.Check.
type Stores struct{ connection *pgdb.Config }

var _ relay.Provisioner = (*Stores)(nil)

// NewStores checks the config. It does not connect.
func NewStores(config StoresConfig) (*Stores, error) {
	connection, err := pgdb.ParseLogin(config.URL, pgdb.Login(config.Login))
	if err != nil {
		return nil, err
	}
	return &Stores{connection: connection}, nil
}

// Store returns a route's store. It does not connect.
func (s *Stores) Store(route string) relay.Store { return pgstore.New(s.connection, route) }

// CheckSetup runs the script of Setup, and rolls it back.
func (s *Stores) CheckSetup(ctx context.Context, _ []string, _ *relay.Survey) error {
	return pgdb.TryMigration(ctx, s.connection, pgdb.SchemaSQL())
}

// Setup creates or upgrades the schema "relay". It has no advice.
func (s *Stores) Setup(ctx context.Context, _ []string) (advice []string, err error) {
	return nil, pgdb.Migrate(ctx, s.connection, pgdb.SchemaSQL())
}

// SetupSQL is what Setup runs.
func (*Stores) SetupSQL([]string) string { return pgdb.SchemaSQL() }

// PlanTeardown identifies the database, and has a Refusal if the user may not write the routes' state.
func (s *Stores) PlanTeardown(ctx context.Context, _ []string) (plan relay.TeardownPlan, err error) {
	db := pgdb.New(s.connection)
	defer db.Close()
	var user string
	var denied []string
	err = db.Do(ctx, storesTimeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT concat_ws('/', system_identifier, extract(epoch FROM pg_postmaster_start_time()), current_database()), quote_ident(current_user),
				ARRAY(SELECT DISTINCT name FROM unnest('{routes,parked,boot}'::text[]) name, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) wanted
					WHERE NOT has_table_privilege('relay.' || name, wanted) ORDER BY 1)
			FROM pg_control_system()`).Scan(&plan.Store, &user, &denied)
	})
	if len(denied) > 0 {
		plan.Refusal = fmt.Errorf("user %[1]s lacks privileges on these tables of schema relay: %[2]s; "+
			"run `GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`", user, strings.Join(denied, ", "))
	}
	return plan, err
}

// Teardown drops nothing. `relay teardown` removes a route's rows with relay.Store.Drop, and other routes may use the schema.
func (*Stores) Teardown(context.Context, string) (bool, error) { return false, nil }

// Check reports whether the schema "relay" is up to date, and whether the user may write it.
func (s *Stores) Check(ctx context.Context, report *relay.Report, _ relay.Usage) {
	db := pgdb.New(s.connection)
	defer db.Close()
	if report.Failed(relay.CheckState, db.Prepare(ctx, storesTimeout)) {
		return
	}
	plan, err := s.PlanTeardown(ctx, nil)
	if !report.Failed(relay.CheckState, err) && !report.Failed(relay.CheckState, plan.Refusal) {
		report.Pass(relay.CheckState, "schema relay is up to date, and the user may write it")
	}
}
