package checkup

import (
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres/internal/slot"
)

func TestLongTransactionsAreNamed(t *testing.T) {
	database := testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres("max_prepared_transactions=1"))(t))
	database.Session().Exec("BEGIN; SELECT pg_current_xact_id()")
	database.Exec("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s'")
	c := New(&relay.Report{}, slot.Registry{Connection: testkit.Must(pgdb.ParseURL(database.URL))(t), Timeout: testkit.Patience})
	defer c.DB.Close()
	c.transactions(t.Context(), 0)
	if found := c.Findings(); len(found) != 2 || !strings.Contains(found[0].Fix, "ROLLBACK PREPARED 'it''s'") || !strings.Contains(found[1].Fix, "pg_terminate_backend") {
		t.Errorf("found %q", found)
	}
}

func TestEncryptionIsJudgedByTheWorstThatTheURLAllows(t *testing.T) {
	for url, want := range map[string]relay.Level{
		"postgres://127.0.0.1/app?sslmode=disable":           relay.LevelOK,
		"host=/run/postgresql":                               relay.LevelOK,
		"postgres://db.invalid/app?sslmode=verify-full":      relay.LevelOK,
		"postgres://db.invalid/app?sslmode=verify-ca":        relay.LevelOK,
		"postgres://db.invalid/app?sslmode=require":          relay.LevelWarning,
		"postgres://localhost,db.invalid/app?sslmode=prefer": relay.LevelWarning,
	} {
		config, err := pgdb.ParseURL(url)
		if err != nil {
			t.Fatal(err)
		}
		var report relay.Report
		if encryption(&report, config); report.Findings()[0].Level != want {
			t.Errorf("%s: %v", url, report.Findings())
		}
	}
}
