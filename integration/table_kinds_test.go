package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
)

func TestColumnGrantsAreEnoughForSnapshots(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	user := d.Name + "_reader"
	d.Exec(`CREATE TABLE users (id int PRIMARY KEY, name text, ssn text); INSERT INTO users VALUES (1, 'small', 'secret'), (2, repeat('large', 1000), 'secret');
		CREATE TABLE visits (page text, ssn text); ALTER TABLE visits REPLICA IDENTITY FULL; INSERT INTO visits VALUES (repeat('page', 1000), 'secret')`)
	const keys = ", capture: changes, tables: [users, visits], exclude_columns: [users.ssn, visits.ssn]"
	d.configure(walSource(d.URL, keys), printed)
	d.expect(0, "init")
	d.Exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN REPLICATION; GRANT USAGE ON SCHEMA relay TO %[1]s;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s; GRANT SELECT (id) ON users TO %[1]s; GRANT SELECT (page) ON visits TO %[1]s`, user))
	url := strings.Replace(d.URL, "postgres@", user+"@", 1)
	d.configure(walSource(url, keys+", max_event_size: 2KiB"), printed)
	found := d.doctor(0)
	found.has(`rights warning: .*GRANT SELECT \(name\) ON public.users`)
	found.has(`rights warning: .*GRANT SELECT \(ctid, tableoid, xmin\) ON public.visits`)

	d.Exec(fmt.Sprintf("GRANT SELECT (name) ON users TO %[1]s; GRANT SELECT (ctid, tableoid, xmin) ON visits TO %[1]s", user))
	d.doctor(0).has("rights ok")
	running := d.daemon()
	running.awaitMetric("relay_parked_events", atLeast(2))
	running.stopCleanly()
	// The parked rows are read again under the higher limit.
	d.configure(walSource(url, keys), printed)
	output := running.Output() + d.drain().Output()
	for text, want := range map[string]int{`"small"`: 1, `"largelarge`: 1, `"pagepage`: 1, "secret": 0, "ctid": 0} {
		if got := strings.Count(output, text); got != want {
			t.Errorf("%s was sent %d times, want %d", text, got, want)
		}
	}
}

func TestDaemonAndDoctorReportWritesThatAPublicationFails(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		d := newDeployment(t, server)
		d.Exec("CREATE TABLE a (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * id) STORED); ALTER TABLE a REPLICA IDENTITY FULL")
		d.configure(walSource(d.URL, ", capture: changes, tables: [a]"), printed)
		d.expect(0, "init")
		statement := "ALTER TABLE a ADD v int GENERATED ALWAYS AS (id) VIRTUAL"
		if d.Number("SELECT current_setting('server_version_num')::bigint") < 180000 {
			found := d.doctor(0)
			found.has(`generated_columns warning: column "twice"`)
			found.has("replica_identity warning: .*after an upgrade to Postgres 18")
			statement = "ALTER TABLE a REPLICA IDENTITY NOTHING"
		}
		running := d.daemon()
		d.awaitCheckpoint()
		d.Exec(statement)
		running.awaitLog("Postgres fails the application's updates and deletes on table a")
		running.awaitMetric("relay_wal_blocked_tables", atLeast(1))
		d.doctor(1).has("replica_identity failure: Postgres fails")

		d.Exec("ALTER TABLE a REPLICA IDENTITY DEFAULT")
		running.awaitMetric("relay_wal_blocked_tables", func(tables float64) bool { return tables == 0 })
		running.stopCleanly()
	})
}
