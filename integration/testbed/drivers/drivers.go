// Package drivers runs a test of the libraries on each way that an application may reach Postgres.
package drivers

import (
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib" // The driver "pgx".
	_ "github.com/lib/pq"              // The driver "postgres".

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// Client has one of the two.
type Client struct {
	Pgx *pgxpool.Pool
	SQL *sql.DB
}

// Each gives every run a database of its own.
func Each(t *testing.T, test func(*testing.T, *testbed.Database, Client)) {
	const simple = "&default_query_exec_mode=simple_protocol"
	for name, way := range map[string]struct{ driver, options string }{
		"pgx": {}, "pgx simple": {"", simple}, "pgx exec": {"", "&default_query_exec_mode=exec"},
		"stdlib": {"pgx", ""}, "stdlib simple": {"pgx", simple}, "pq": {"postgres", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, client := testbed.NewDatabase(t, testbed.SharedPostgres(t)), Client{}
			if way.driver == "" {
				client.Pgx = testbed.Own(pgxpool.New(t.Context(), db.URL+way.options))(t)
			} else {
				client.SQL = testkit.Must(sql.Open(way.driver, db.URL+way.options))(t)
				defer client.SQL.Close()
			}
			test(t, db, client)
		})
	}
}
