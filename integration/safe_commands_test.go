package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// relayObjects describes all that relay's commands can create, change or drop in the database, apart from leases.
func (d *deployment) relayObjects() string {
	d.t.Helper()
	objects := testbed.Column[string](d.Database, `
		SELECT 'slot ' || slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary
		UNION ALL SELECT 'publication ' || pubname FROM pg_publication
		UNION ALL SELECT 'schema ' || nspname FROM pg_namespace WHERE nspname !~ '^pg_'
		UNION ALL SELECT 'table ' || tablename FROM pg_tables WHERE schemaname NOT IN ('pg_catalog', 'information_schema') ORDER BY 1`)
	if slices.Contains(objects, "schema relay") {
		objects = append(objects, testbed.Column[string](d.Database, `
			SELECT concat_ws(' ', 'route', route, generation, position IS NULL, notes - 'report' - 'reserved') FROM relay.routes
			UNION ALL SELECT concat_ws(' ', 'parked', route, ordinal) FROM relay.parked
			UNION ALL SELECT concat_ws(' ', 'hold', route, outbox) FROM relay.holds
			UNION ALL SELECT concat_ws(' ', 'record of slot', route, slot) FROM relay.slots ORDER BY 1`)...)
	}
	return strings.Join(objects, "\n")
}

// expectNoChange runs a command that must exit with the status, say each of the texts, and change nothing.
func (d *deployment) expectNoChange(status int, command string, texts ...string) *process {
	d.t.Helper()
	before := d.relayObjects()
	refused := d.expect(status, strings.Fields(command)...)
	if after := d.relayObjects(); after != before {
		d.t.Errorf("relay %s changed the database from\n%s\nto\n%s", command, before, after)
	}
	for _, text := range texts {
		testkit.Check(d.t, contains(refused.Log()+refused.Output(), text))
	}
	return refused
}

// writePipelines takes each pipeline's source by its name. Each gets the sink s1, which prints.
func (d *deployment) writePipelines(sources ...[2]string) {
	config := "listen: off\nlease: 1s\npipelines:\n"
	for _, source := range sources {
		config += fmt.Sprintf("  %s: {source: {%s}, sinks: {s1: {type: stdout}}}\n", source[0], source[1])
	}
	testkit.Check(d.t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(config), 0o600))
}

// parkThreeAndSave leaves app/s1 with three parked events and the saved checkpoint "monday".
func (d *deployment) parkThreeAndSave(source string) {
	d.t.Helper()
	d.configure(source+", max_event_size: 1KiB", printed)
	d.expect(0, "init")
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', 'a', 'a1', to_jsonb(repeat('x', 5000)))")
	d.insert("a2", "a3")
	d.drain()
	d.expect(0, "checkpoint", "save", "app/s1", "monday")
}

// daemonUser makes a role with the privileges of a daemon, and returns its name and URL.
func (d *deployment) daemonUser() (user, url string) {
	user = "user_" + d.Name
	d.Exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN; GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT SELECT ON outbox TO %[1]s;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`, user))
	return user, strings.Replace(d.URL, "postgres@", user+"@", 1)
}

func TestRefusedTeardownChangesNothing(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.parkThreeAndSave(streaming(d.URL))
	user, url := d.daemonUser()

	d.configure(streaming(url), printed)
	d.expectNoChange(1, "teardown app/s1 --yes", "may not drop replication slot")
	d.expectNoChange(1, "checkpoint drop app/s1 monday", "may not drop replication slot")
	preview := d.expectNoChange(2, "teardown app/s1", "3 parked events", "1 saved checkpoint: monday", "would be refused")
	d.Exec(advice(t, preview.Log(), "ALTER ROLE"))
	d.expectNoChange(1, "teardown app/s1 --yes", "as the user who ran `relay init`")
	d.expectNoChange(2, "checkpoint reset app/s1 --to latest", "would be refused")
	d.expectNoChange(1, "checkpoint reset app/s1 --to latest --yes", "needs the user who ran `relay init`")

	d.Exec("REVOKE DELETE ON relay.parked FROM " + user)
	d.Exec(advice(t, d.expectNoChange(1, "checkpoint drop app/s1 monday", "parked").Log(), "GRANT"))
	d.Exec("REVOKE UPDATE ON relay.routes FROM " + user)
	d.expectNoChange(1, "parked skip app/s1 "+testbed.Column[string](d.Database, "SELECT id::text FROM outbox ORDER BY seq")[0])

	// The route's pipeline is gone from the config, so any database may have it.
	d.writePipelines([2]string{"one", streaming(d.URL)}, [2]string{"two", polling(testbed.PostgresURL(testbed.FreePort(), "none"))})
	d.expectNoChange(1, "teardown app/s1 --yes", "pipeline two may have the route too")

	d.writePipelines([2]string{"one", streaming(d.URL)}, [2]string{"two", polling(url)})
	planned := d.expectNoChange(2, "teardown app/s1 --json", `"parked":3,"saved":["monday"]`).Output()
	done := d.expect(0, "teardown", "app/s1", "--yes", "--json").Output()
	withoutWAL := func(report string) string {
		before, _, _ := strings.Cut(report, `"wal_bytes"`)
		return before
	}
	if withoutWAL(strings.Replace(planned, `"applied":false`, `"applied":true`, 1)) != withoutWAL(done) {
		t.Errorf("the preview said %s and the teardown %s", planned, done)
	}
	if left := d.relayObjects(); strings.Contains(left, "app") {
		t.Errorf("the teardown left\n%s", left)
	}
}

func TestTeardownThatFailsKeepsParkedEventsAndCanBeFinished(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.parkThreeAndSave(streaming(d.URL))
	// No check can foresee a trigger.
	d.Exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not now''; END';
		CREATE TRIGGER refuse BEFORE DELETE ON relay.slots EXECUTE FUNCTION refuse()`)
	d.expectNoChange(1, "teardown app/s1 --yes", "not now")
	d.Exec("DROP TRIGGER refuse ON relay.slots; CREATE TRIGGER refuse BEFORE DELETE ON relay.holds EXECUTE FUNCTION refuse()")
	testkit.Check(t, contains(d.expect(1, "teardown", "app/s1", "--yes").Log(), "again to finish"))
	if parked := d.Number("SELECT count(*) FROM relay.parked"); parked != 3 {
		t.Errorf("%d events are parked", parked)
	}
	d.Exec("DROP TRIGGER refuse ON relay.holds")
	testkit.Check(t, contains(d.expect(0, "teardown", "app/s1", "--yes").Output(), "Dropped 3 parked events"))
	if left := d.relayObjects(); strings.Contains(left, "app") {
		t.Errorf("the teardown left\n%s", left)
	}
}

func TestTeardownIsRefusedWhileTheRouteOrAReplayRuns(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.parkThreeAndSave(polling(d.URL))
	d.Exec("UPDATE relay.routes SET holder = 'elsewhere', expires_at = 'infinity' WHERE route = 'app/s1'")
	d.expectNoChange(1, "teardown app/s1 --yes", "held by elsewhere")
	d.Exec(`UPDATE relay.routes SET expires_at = '-infinity', notes = notes || jsonb_build_object('kept:replay-1', '{"created":"2099-01-01T00:00:00Z"}')
		WHERE route = 'app/s1'; INSERT INTO relay.routes (route, holder, expires_at) VALUES ('app/s1@replay-1', 'elsewhere', 'infinity')`)
	d.expectNoChange(1, "teardown app/s1 --yes", "replay-1 is running")
}

func TestCommandsWorkOnAReadOnlyPrimary(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"polling": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.parkThreeAndSave(source(d.URL))
			d.insert("b1")
			d.expect(0, "checkpoint", "save", "app/s1", "tuesday")
			// A crash empties relay.boot, and a full disk often causes one.
			d.Exec("DELETE FROM relay.boot; ALTER DATABASE " + d.Name + " SET default_transaction_read_only = on")

			if status := d.expectNoChange(0, "status --json", `"parked":3`).Output(); strings.Contains(status, "lag_error") {
				t.Errorf("status: %s", status)
			}
			d.expectNoChange(0, "parked list", "flight a")
			d.expectNoChange(0, "checkpoint list", "monday")
			d.expectNoChange(0, "tail app/s1 --from checkpoint -n 1", "b1")
			d.expectNoChange(0, "replay app/s1 --from monday --to latest --dry-run", "1 event")
			d.expectNoChange(2, "checkpoint reset app/s1 --to latest", "1 event")
			d.expectNoChange(2, "teardown app/s1", "3 parked events", "Add --yes")
			for _, command := range []string{"doctor", "init", "pause app/s1", "checkpoint save app/s1 friday", "checkpoint reset app/s1 --to latest --yes"} {
				d.expectNoChange(1, command, "default_transaction_read_only is on")
			}
			daemon := d.daemon()
			daemon.awaitLog("default_transaction_read_only is on")
			daemon.stopCleanly()

			d.expect(0, "checkpoint", "drop", "app/s1", "tuesday")
			d.expect(0, "teardown", "app/s1", "--yes")
			if left := d.relayObjects(); strings.Contains(left, "app") {
				t.Errorf("the teardown left\n%s", left)
			}
		})
	}
}

func TestCommandsPreferAWritablePrimaryAndNeverUseAStandby(t *testing.T) {
	t.Parallel()
	primary := testbed.Own(testbed.StartPostgres())(t)
	d := deployOn(t, primary, printed)
	other := testbed.Own(primary.StartStandby(primary.Port))(t)
	through := func(first, second *testbed.Postgres) {
		d.configure(polling(fmt.Sprintf("postgres://postgres@%s,%s/%s?target_session_attrs=read-write", testbed.Loopback(first.Port), testbed.Loopback(second.Port), d.Name)), printed)
	}
	d.configure(polling(other.URL(d.Name)), printed)
	testkit.Check(t, contains(d.expect(1, "status").Output(), "is a standby"))

	testkit.Check(t, primary.Set("default_transaction_read_only", "on"))
	through(other, primary)
	d.expect(0, "teardown", "app/s1", "--yes")
	if holds := d.Number("SELECT count(*) FROM relay.holds"); holds != 0 {
		t.Errorf("the primary has %d holds", holds)
	}

	testkit.Check(t, other.Promote())
	through(primary, other)
	d.expect(0, "pause", "app/s1")
}

func TestInitCreatesNoSchemaAndNamesWhatItCreates(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	for _, keys := range []string{polling(d.URL), polling(d.URL) + ", progress: mark", streaming(d.URL)} {
		d.configure(keys+", table: t1.outbx", printed)
		d.expectNoChange(1, "init", `schema "t1" does not exist`, "correct the source's table", `CREATE SCHEMA "t1"`)
	}
	d.Exec("CREATE SCHEMA t1")
	created := d.expect(0, "init").Output()
	for _, object := range []string{"table t1.outbx", "schema relay", "table relay.parked", "publication relay_app_s1_", "replication slot relay_app_s1_"} {
		testkit.Check(t, contains(created, "Created "+object))
	}
	if again := d.expect(0, "init").Output(); strings.Contains(again, "Created") {
		t.Errorf("a second init said %q", again)
	}

	d.writePipelines([2]string{"more", polling(d.URL)}, [2]string{"audit", streaming(d.URL) + ", capture: changes, tables: [outbox]"})
	type object struct{ Kind, Name, Pipeline string }
	var report struct{ Created []object }
	testkit.Check(t, json.Unmarshal([]byte(d.expect(0, "init", "--json").Output()), &report))
	if !slices.Contains(report.Created, object{"table", "public.outbox", "more"}) || slices.Contains(report.Created, object{"schema", "relay", "more"}) {
		t.Errorf("created: %v", report.Created)
	}
}

func TestInitChecksTheWholeConfigFirst(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres("max_replication_slots=3", "max_wal_senders=2"))(t)
	d, other := newDeployment(t, server), testbed.NewDatabase(t, server)
	first := [2]string{"first", streaming(d.URL)}
	refused := func(text string, rest ...string) {
		t.Helper()
		sources := [][2]string{first}
		for i, source := range rest {
			sources = append(sources, [2]string{fmt.Sprint("p", i), source})
		}
		d.writePipelines(sources...)
		d.expectNoChange(1, "init", text)
	}
	refused("4 more replication slots are needed and 3 are free", streaming(d.URL), streaming(other.URL), streaming(other.URL))
	refused("3 more are needed and 2 are free", streaming(d.URL), streaming(other.URL))
	refused("cannot connect", polling(testbed.PostgresURL(testbed.FreePort(), "none")))
	refused("absent", streaming(other.URL)+", capture: changes, tables: [absent]")
	refused("can serve only one", polling(d.URL)+", progress: delete")
	other.Exec("CREATE TABLE outbox (payload jsonb, aggregate_id text, event_type text); CREATE ROLE plain LOGIN")
	refused("txid", polling(other.URL))
	refused("permission denied", polling(strings.Replace(d.URL, "postgres@", "plain@", 1)))

	// The last slot and the last sender are enough.
	d.writePipelines(first, [2]string{"second", streaming(other.URL)})
	d.expect(0, "init")
}

func TestInitWithTheNextConfigLeavesTheRunningReleaseAlone(t *testing.T) {
	t.Parallel()
	t.Run("a table is no longer captured", func(t *testing.T) {
		t.Parallel()
		d := newDeployment(t, testbed.SharedPostgres(t))
		d.Exec("CREATE TABLE flights (id int PRIMARY KEY); CREATE TABLE crews (id int PRIMARY KEY); CREATE TABLE gates (id int PRIMARY KEY)")
		capture := func(tables string) { d.configure(streaming(d.URL)+", capture: changes, tables: "+tables, printed) }
		published := func() string {
			return strings.Join(testbed.Column[string](d.Database, "SELECT tablename::text FROM pg_publication_tables ORDER BY 1"), " ")
		}
		capture("[flights, crews]")
		d.expect(0, "init")
		d.drain()
		capture("[flights, gates]")
		d.expect(0, "init")
		d.Exec("INSERT INTO crews VALUES (7); INSERT INTO gates VALUES (1)")
		capture("[flights, crews]")
		if sent := d.drain().Output(); !strings.Contains(sent, `"aggregate_id":"7"`) || strings.Contains(sent, "gates") {
			t.Errorf("the running release sent %q", sent)
		}

		// A publication for changes has deletes, which fail on a table with no replica identity.
		d.Exec("CREATE TABLE outbox (payload jsonb, aggregate_type text, aggregate_id text, event_type text)")
		d.configure(streaming(d.URL), printed)
		d.expect(0, "init")
		d.Exec("DELETE FROM outbox")

		capture("[flights, gates]")
		d.drain()
		if d.expect(0, "init"); published() != "flights gates" {
			t.Errorf("once the next release has run, these are published: %s", published())
		}
	})
	t.Run("the outbox is another", func(t *testing.T) {
		t.Parallel()
		d := deployWAL(t, testbed.SharedPostgres(t), printed)
		d.drain()
		d.configure(streaming(d.URL)+", table: outbox_v2", printed)
		d.expect(0, "init")
		d.Exec("INSERT INTO outbox_v2 (aggregate_type, aggregate_id, event_type) VALUES ('flight', 'b', 'b1')")
		d.configure(streaming(d.URL), printed)
		d.expectOnce(d.insert("a1"), d.drain())
	})
	t.Run("a second reader of a table whose rows are deleted", func(t *testing.T) {
		t.Parallel()
		d := newDeployment(t, testbed.SharedPostgres(t))
		d.configure(polling(d.URL)+", progress: delete", printed)
		d.expect(0, "init")
		d.drain()
		d.Exec("UPDATE relay.routes SET holder = 'elsewhere', expires_at = 'infinity'")
		d.expect(0, "init")
		d.configure(polling(d.URL), printed, printed)
		d.expectNoChange(1, "init", "route app/s1 is running")
	})
}
