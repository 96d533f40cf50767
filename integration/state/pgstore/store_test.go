package pgstore_test

import (
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state/pgstore"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/sourcetest"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func storesAt(t *testing.T, url string) func(route string) relay.Store {
	config := testkit.Must(pgdb.ParseURL(url))(t)
	return func(route string) relay.Store { return pgstore.New(config, route) }
}

func migrated(t *testing.T) *testbed.Database {
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	database.Exec(pgdb.SchemaSQL())
	return database
}

func TestConformance(t *testing.T) {
	database := migrated(t)
	database.Exec("ALTER DATABASE " + database.Name + " SET default_transaction_isolation = serializable")
	sourcetest.RunStore(t, storesAt(t, database.URL))
}

func TestConformanceThroughAPooler(t *testing.T) {
	database := migrated(t)
	pooler := testbed.Own(testbed.StartPooler(database.Server))(t)
	sourcetest.RunStore(t, storesAt(t, testbed.PostgresURL(pooler.Port, database.Name)))
}

func TestSchemaOfAnotherVersionIsRefused(t *testing.T) {
	for change, fix := range map[string]string{
		"DROP SCHEMA relay CASCADE":                           "relay init",
		"DELETE FROM relay.migrations":                        "relay init",
		"INSERT INTO relay.migrations (version) VALUES (999)": "upgrade relay",
	} {
		database := migrated(t)
		database.Exec(change)
		store := storesAt(t, database.URL)("route")
		_, _, err := store.Acquire(t.Context(), "a", time.Second)
		if store.Close(); relay.ResultOf(err).Outcome != relay.Misconfigured || !strings.Contains(err.Error(), fix) {
			t.Errorf("after %s: %v", change, err)
		}
	}
}

// A table without one would make relay's own updates fail under FOR ALL TABLES publications.
func TestEveryTableHasAPrimaryKey(t *testing.T) {
	if tables := testbed.Column[string](migrated(t), `SELECT relname::text FROM pg_class c WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r'
		AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)`); len(tables) > 0 {
		t.Error(tables)
	}
}

func TestCheckpointSurvivesACrashWithAsynchronousCommit(t *testing.T) {
	server := testbed.Own(testbed.StartPostgres("synchronous_commit=off", "wal_writer_delay=10s"))(t)
	database := testbed.NewDatabase(t, server)
	database.Exec(pgdb.SchemaSQL() + "CHECKPOINT")
	store := storesAt(t, database.URL)("route")
	defer store.Close()
	lease, checkpoint, err := store.Acquire(t.Context(), "a", time.Hour)
	testkit.Check(t, err)
	checkpoint.Position = "{}"
	testkit.Must(store.Renew(t.Context(), lease, relay.StoreWrite{Checkpoint: &checkpoint.Checkpoint}))(t)

	server.Crash()
	testkit.Check(t, server.Start())
	if kept := database.Number("SELECT count(position) FROM relay.routes"); kept != 1 {
		t.Error("the checkpoint was lost")
	}
}
