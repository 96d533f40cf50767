package postgres_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const generatedTable = `CREATE TABLE a (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (2 * id) STORED);
	ALTER TABLE a REPLICA IDENTITY FULL; INSERT INTO a VALUES (1);`

func (w *wal) isVersion18() bool {
	return w.Number("SELECT current_setting('server_version_num')::bigint") >= 180000
}

// The metric must agree with Postgres on whether an update fails.
func TestBlockedWritesAreCounted(t *testing.T) {
	t.Parallel()
	const partitioned = "CREATE TABLE a (id int, n int) PARTITION BY LIST (id); ALTER TABLE a REPLICA IDENTITY FULL;"
	onWAL(t, generatedTable+strings.ReplaceAll(partitioned, "TABLE a", "TABLE b"), func(w *wal) {
		w.begin(changesOf("a", "b"), relay.Latest)
		statements := []string{
			"ALTER TABLE a REPLICA IDENTITY NOTHING",
			"ALTER TABLE a REPLICA IDENTITY DEFAULT",
			"ALTER TABLE a DROP CONSTRAINT a_pkey",
			"CREATE UNIQUE INDEX by_id ON a (id) INCLUDE (twice); ALTER TABLE a REPLICA IDENTITY USING INDEX by_id",
			"CREATE TABLE part PARTITION OF b DEFAULT; INSERT INTO b VALUES (1)",
			"ALTER TABLE part REPLICA IDENTITY FULL",
		}
		if w.isVersion18() {
			statements = append(statements, "ALTER TABLE a ADD v int GENERATED ALWAYS AS (id) VIRTUAL", "ALTER TABLE a REPLICA IDENTITY FULL")
		}
		for _, statement := range statements {
			w.Exec(statement)
			fails := testbed.Exec(w.URL, "UPDATE a SET n = 1; UPDATE b SET n = 1") != nil
			err := w.tryOpen() // A table that cannot be published may halt the route, but only after the count.
			if blocked := w.metric("relay_wal_blocked_tables"); fails != (blocked == 1) {
				w.t.Errorf("after %s: updates fail: %t; %v tables are counted; %v", statement, fails, blocked, err)
			}
			w.close()
		}
	})
}

func TestBlockedDeletesOfAPartitionedOutboxAreCounted(t *testing.T) {
	t.Parallel()
	onWAL(t, fmt.Sprintf(partitionedBySent, ", PRIMARY KEY (id, sent)"), func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		for _, statement := range []string{"ALTER TABLE outbox DROP CONSTRAINT outbox_pkey", "ALTER TABLE outbox ADD PRIMARY KEY (id, sent)"} {
			w.close()
			w.Exec(statement)
			fails := testbed.Exec(w.URL, "DELETE FROM outbox") != nil
			err := w.tryOpen()
			if blocked := w.metric("relay_wal_blocked_tables"); fails != (blocked > 0) || fails != strings.Contains(statement, "DROP") {
				w.t.Errorf("after %s: deletes fail: %t; %v tables are counted; %v", statement, fails, blocked, err)
			}
		}
	})
}

func TestRouteRepairsItsPublicationAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres())(t)
	testkit.Check(t, testbed.Exec(server.URL("postgres"), "ALTER SYSTEM SET wal_level = logical"))
	w := newWAL(t, testbed.NewDatabase(t, server))
	w.Exec(generatedTable)
	w.begin(changesOf("a"), relay.Latest)
	w.Exec("SELECT pg_drop_replication_slot(slot) FROM relay.slots")
	testkit.Check(t, server.UpgradeTo18())
	if err := w.tryOpen(); !errors.Is(err, relay.ErrGap) {
		t.Fatalf("got %v, want the gap of an upgrade", err)
	}
	w.Exec("UPDATE a SET n = 1")
}

func TestRepairOfAPublicationIsNoGap(t *testing.T) {
	t.Parallel()
	onWAL(t, generatedTable, func(w *wal) {
		if !w.isVersion18() {
			return
		}
		w.begin(changesOf("a"), relay.Latest)
		w.expect("")
		// A new owner is no gap, and hides the change of the option.
		w.Exec("CREATE ROLE " + w.Name + " SUPERUSER; ALTER PUBLICATION " + w.slot() + " OWNER TO " + w.Name +
			"; ALTER PUBLICATION " + w.slot() + " SET (publish_generated_columns = none)")
		testkit.Eventually(w.t, "updates succeed", func() bool { return testbed.Exec(w.URL, "UPDATE a SET n = 1") == nil })
		w.expect("update")
		w.close()
		w.expect("")
	})
}

func TestGeneratedColumnsThatCannotBeSentAreNamed(t *testing.T) {
	t.Parallel()
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, stored int GENERATED ALWAYS AS (id) STORED); INSERT INTO a VALUES (1)", func(w *wal) {
		unsent, row := "stored", `{"id":1}`
		if w.isVersion18() {
			w.Exec("ALTER TABLE a ADD virtual int GENERATED ALWAYS AS (id) VIRTUAL")
			unsent, row = "virtual", `{"id":1,"stored":1}`
		}
		config := changesOf("a")
		if advice := testkit.Must(w.trySetUp(config))(w.t); strings.Count(advice, "is generated") != 1 || !strings.Contains(advice, `column "`+unsent+`" of table public.a`) {
			w.t.Errorf("the advice is %q", advice)
		}
		config.IncludeColumns = []string{"a." + unsent}
		_, err := w.trySetUp(config)
		expectRefusal(w.t, err, "is generated")

		config.IncludeColumns, config.ExcludeColumns = nil, []string{"a." + unsent}
		if advice := testkit.Must(w.trySetUp(config))(w.t); strings.Contains(advice, "is generated") {
			w.t.Errorf("the advice is %q", advice)
		}
		w.begin(config, relay.Earliest)
		w.expectChanges(`snapshot 1 {"before":null,"after":` + row + `}`)
		w.Exec("UPDATE a SET id = 1")
		w.expectChanges(`update 1 {"before":null,"after":` + row + `}`)
	})
}
