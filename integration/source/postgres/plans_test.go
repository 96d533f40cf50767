package postgres_test

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/source/postgres"
)

func TestPlansAreKeptOnlyWithoutAPooler(t *testing.T) {
	server := testbed.SharedPostgres(t)
	// preparedPolls counts the polls after which the server's latest query from relay had run a prepared statement.
	preparedPolls := func(port int) (polls int64) {
		o := outboxIn(t, testbed.NewDatabase(t, server))
		o.configure(postgres.PollConfig{URL: testbed.PostgresURL(port, o.Name)})
		r := o.open(o.locate(relay.Earliest))
		for range 3 {
			r.next()
			polls += o.Number(`SELECT count(*) FROM pg_stat_activity
				WHERE datname = current_database() AND pid <> pg_backend_pid() AND query LIKE '%EXECUTE relay\_%'`)
		}
		return polls
	}
	direct := preparedPolls(server.Port)
	pooled := preparedPolls(testbed.Own(testbed.StartPooler(server))(t).Port)
	if direct == 0 || pooled > 0 {
		t.Errorf("%d polls ran prepared statements on a direct connection, and %d through a pooler", direct, pooled)
	}
}
