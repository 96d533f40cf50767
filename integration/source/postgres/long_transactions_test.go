package postgres_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestLongTransactionsAreNamed(t *testing.T) {
	database := testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres("max_prepared_transactions=1"))(t))
	// This database's clock runs an hour ahead, so every open transaction looks old.
	database.Exec(`ALTER FUNCTION pg_catalog.now() RENAME TO real_now;
		CREATE FUNCTION pg_catalog.now() RETURNS timestamptz STABLE LANGUAGE sql AS $$ SELECT real_now() + interval '1 hour' $$`)
	database.Session().Exec("BEGIN; SELECT pg_current_xact_id()")
	database.Exec("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s'")

	var report relay.Report
	source := testkit.Must(postgres.NewPoll(postgres.PollConfig{URL: database.URL}))(t)
	source.Features().Check(t.Context(), &report, relay.Usage{})
	found := slices.DeleteFunc(report.Findings(), func(finding relay.Finding) bool { return finding.Check != "long_transactions" })
	if len(found) != 2 || !strings.Contains(found[0].Fix, "ROLLBACK PREPARED 'it''s'") || !strings.Contains(found[1].Fix, "pg_terminate_backend") {
		t.Errorf("found %q", found)
	}
}
