package postgres_test

import (
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	table "github.com/relay/relay/source/postgres/internal/outbox"
)

func TestPlansAreKeptOnlyWithoutAPooler(t *testing.T) {
	d := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	d.Exec(pgdb.SchemaSQL() + "CREATE TABLE outbox ()")
	kept := func(port int) (statements int64) {
		db := pgdb.New(testkit.Must(pgdb.ParseURL(testbed.PostgresURL(port, d.Name)))(t))
		defer db.Close()
		querier := table.Querier{DB: db, Table: "outbox", PlanOnce: true}
		for range 3 {
			testkit.Check(t, querier.Query(t.Context(), testkit.Patience, "SELECT count(*) FROM pg_prepared_statements", nil,
				func(values [][]byte) { statements = table.Int64(values[0]) }))
		}
		return statements
	}
	if direct, pooled := kept(d.Server.Port), kept(testbed.Own(testbed.StartPooler(d.Server))(t).Port); direct == 0 || pooled > 0 {
		t.Errorf("%d statements on a direct connection, and %d through a pooler", direct, pooled)
	}
}
