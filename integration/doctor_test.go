package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

type finding struct {
	Kind, Name, Check, Level, Message string
	Fix                               string `json:"cure"`
}

// diagnosis is what one run of `relay doctor --json` found.
type diagnosis struct {
	d        *deployment
	Findings []finding
}

func (d *deployment) doctor(status int, arguments ...string) diagnosis {
	d.t.Helper()
	found, run := diagnosis{d: d}, d.start(append([]string{"doctor", "--json"}, arguments...)...)
	if got := run.Wait(); got != status {
		d.t.Fatalf("doctor exited %d, want %d:\n%s", got, status, strings.ReplaceAll(run.Output(), "},", "\n"))
	}
	testkit.Check(d.t, json.Unmarshal([]byte(run.Output()), &found))
	for _, each := range found.Findings {
		if complains := each.Level == "warning" || each.Level == "failure"; complains != (each.Fix != "") {
			d.t.Errorf("a fix belongs with each complaint and with nothing else: %+v", each)
		}
	}
	return found
}

// has returns the finding that matches a pattern, when written as "kind name check level: message => fix".
func (found diagnosis) has(pattern string) finding {
	found.d.t.Helper()
	var lines []string
	for _, f := range found.Findings {
		lines = append(lines, fmt.Sprintf("%s %s %s %s: %s => %s", f.Kind, f.Name, f.Check, f.Level, f.Message, f.Fix))
	}
	at := slices.IndexFunc(lines, regexp.MustCompile(pattern).MatchString)
	if at < 0 {
		found.d.t.Fatalf("nothing matches %s in:\n%s", pattern, strings.Join(lines, "\n"))
	}
	return found.Findings[at]
}

var fixSQL = regexp.MustCompile("run `?([A-Z]{4}[^`]*)")

// applyFix runs the SQL that a finding gives, as an operator would.
func (found diagnosis) applyFix(patterns ...string) {
	found.d.t.Helper()
	for _, pattern := range patterns {
		found.d.Exec(fixSQL.FindStringSubmatch(found.has(pattern + ".* => .*" + fixSQL.String()).Fix)[1])
	}
}

func TestDoctorsCuresHealAPolledOutbox(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed, printed)
	user := d.Name + "_user"
	d.Exec("CREATE ROLE " + user + " LOGIN CONNECTION LIMIT 3")
	d.Exec(`DROP INDEX outbox_txid_idx; ALTER SEQUENCE outbox_seq_seq CACHE 20;
		CREATE FUNCTION wake() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NOTIFY outbox; RETURN NULL; END';
		CREATE TRIGGER wake AFTER INSERT ON outbox EXECUTE FUNCTION wake();
		ALTER ROLE ` + user + ` SET synchronous_commit = off`)
	d.configure(polling(strings.Replace(d.URL, "postgres@", user+"@", 1))+", retention: 1d", printed)

	found := d.doctor(1)
	found.has("route app/s1 state skipped")
	found.has("sink app/s1 connection ok")
	found.has("durability warning: synchronous_commit is off")
	found.has("free_connections ok")
	found.applyFix("source app state failure", "table failure: .*CACHE 20", "polling warning: .*no index on txid",
		"rights failure: .*SELECT", "rights failure: .*DELETE.*retention", "triggers warning", "sequence warning: .*may not read")

	found = d.doctor(0)
	for _, check := range []string{"state", "table", "polling", "rights", "triggers", "sequence"} {
		found.has("source app " + check + " ok")
	}
	found.has("orphaned_routes warning: route app/s2 .*`relay teardown app/s2`")
	d.expect(0, "teardown", "app/s2", "--yes")
	d.Exec("ALTER SEQUENCE outbox_seq_seq MAXVALUE 100; SELECT setval('outbox_seq_seq', 90); ALTER ROLE " + user + " CONNECTION LIMIT 19")
	d.configure(polling(strings.Replace(d.URL, "postgres@", user+"@", 1)), slices.Repeat([]destination{printed}, 10)...)
	found = d.doctor(0)
	found.has("orphaned_routes ok")
	found.has("sequence warning: .*90 of its 100 numbers")
	found.has("free_connections warning: an instance needs 20 ")
}

func walSource(url, further string) string {
	return fmt.Sprintf("type: postgres-wal, url: %q%s", url, further)
}

func TestDoctorOnTheWAL(t *testing.T) {
	t.Parallel()
	testbed.OnEachOwnPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		d := newDeployment(t, server)
		d.configure(walSource(d.URL, ""), printed, printed)
		d.expect(0, "init")
		d.Exec("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")
		d.configure(walSource(d.URL, ", take_over: debezium"), printed, printed)
		found := d.doctor(0)
		found.has("take_over ok")
		found.has("orphaned_slots ok")

		d.configure(walSource(d.URL, ", take_over: absent"), printed)
		found = d.doctor(0)
		found.has("take_over warning: .*no slot absent")
		found.has("wal_cap warning: max_slot_wal_keep_size is unlimited.*ALTER SYSTEM")
		found.has("orphaned_slots warning: .*slot relay_app_s2.*`relay teardown app/s2`")
		found.has("route app/s1 slot ok")
		found.has("replication ok")
		found.has("standby_names ok")
		found.applyFix("orphaned_slots warning: nothing reads slot debezium")
		d.expect(0, "teardown", "app/s2", "--yes")

		testkit.Check(t, server.Set("max_slot_wal_keep_size", "64MB"))
		found = d.doctor(0)
		found.has("wal_cap ok")
		found.has("orphaned_slots ok")

		d.configure(walSource(d.URL, ""), printed, printed, printed, printed)
		testkit.Check(t, server.Set("synchronous_standby_names", "*"))
		found = d.doctor(1)
		found.has(`standby_names failure: synchronous_standby_names is "\*".* => list the real standbys by name`)
		found.has("synchronous_standby failure: .*every checkpoint will hang")
		found.has("free_slots failure: 3 more replication slots are needed and 2 are free")
		found.has("free_senders failure")
		found.has("route app/s2 slot warning: it has no slot yet")
		testkit.Check(t, server.Set("synchronous_standby_names", ""))

		d.configure(walSource(d.URL, ""), printed)
		for range 3 {
			d.Exec("SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()")
		}
		if d.Number("SELECT current_setting('server_version_num')::int") >= 180000 {
			testkit.Check(t, server.Set("idle_replication_slot_timeout", "1h"))
			d.doctor(0).has("slot_timeout warning: idle_replication_slot_timeout is 1h")
		}
		d.doctor(0).has("slot warning: .* is lost after")

		d.Exec("DO $$ BEGIN EXECUTE (SELECT 'ALTER PUBLICATION ' || pubname || ' DROP TABLE outbox' FROM pg_publication); END $$")
		d.doctor(1).has("route app/s1 history failure: gap: table outbox left publication")
		d.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
		d.doctor(1).has("history failure: gap: replication slot .* does not exist.* => .*relay checkpoint reset app/s1")
	}, "max_replication_slots=3", "max_wal_senders=3")
}

func TestDoctorOnAServerThatCannotBeRead(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.Own(testbed.StartPostgres("wal_level=replica"))(t))
	d.Exec("CREATE ROLE plain LOGIN; CREATE TABLE keyless (a int); CREATE TABLE flights (id int PRIMARY KEY)")
	d.configure(walSource(strings.Replace(d.URL, "postgres@", "plain@", 1), ", capture: changes, tables: [keyless, absent, flights]"), printed)
	found := d.doctor(1)
	found.has("state failure: .* => run `relay init`")
	found.has("wal_level failure: wal_level is replica => run ALTER SYSTEM SET wal_level = logical")
	found.has("replication failure: .* => run ALTER ROLE plain REPLICATION")
	found.has("tables failure: table public.keyless has no primary key")
	found.has("tables failure: table \"absent\" does not exist")
	found.has("tables ok: .*public.flights")
	found.has("rights warning: .*a snapshot")
}

func TestDoctorChangesNothingAndDisturbsNoLeader(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]string{"poll": "type: postgres-poll", "mark": "type: postgres-poll, progress: mark", "wal": "type: postgres-wal"} {
		t.Run(name, func(t *testing.T) {
			d, topic := newDeployment(t, testbed.SharedPostgres(t)), sharedTopic(t)
			topic.yaml += ", exactly_once: true, timeout: 60s, transactions_topic: " + testbed.Name(t)
			d.lease = "1m"
			d.configure(fmt.Sprintf("%s, url: %q", source, d.URL), topic)
			d.expect(0, "init")
			committed, daemon := d.insert("a1"), d.daemon()
			daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
			found := d.doctor(0)
			for _, check := range []string{"leader ok: led by", "history ok", "transactions_topic ok", "transactions ok"} {
				found.has("app/s1 " + check)
			}
			committed = append(committed, d.insert("a2")...)
			daemon.awaitMetric("relay_events_delivered_total", atLeast(2))
			if restarts := testkit.Must(testbed.Metric(daemon.port, "relay_restarts_total"))(t); restarts > 0 {
				t.Error("the route was disturbed")
			}
			daemon.stopCleanly()

			// As after a crash, when every other command would draw a new token.
			d.Exec("TRUNCATE relay.boot")
			everything := func() string {
				return testbed.Column[string](d.Database, `SELECT concat(
					ARRAY(SELECT query_to_xml(format('SELECT t::text FROM %I.%I t', schemaname, tablename), true, false, '')::text
						FROM pg_tables WHERE schemaname IN ('relay', 'public') ORDER BY tablename),
					ARRAY(SELECT (slot_name, confirmed_flush_lsn) FROM pg_replication_slots WHERE database = current_database()))`)[0]
			}
			testkit.Eventually(t, "the slot is free", func() bool {
				return d.Number("SELECT count(*) FROM pg_replication_slots WHERE active AND database = current_database()") == 0
			})
			before := everything()
			if d.doctor(0).has("leader warning: no instance is running it"); everything() != before {
				t.Errorf("before: %s\nafter: %s", before, everything())
			}
			if d.judge(committed, testkit.Must(topic.read())(t)) > 0 {
				t.Error("an event was repeated")
			}
		})
	}
}

func TestDoctorGoesOnPastSilenceAndShowsNoPassword(t *testing.T) {
	t.Parallel()
	silent := testkit.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer silent.Close()
	d, address := &deployment{t: t, dir: t.TempDir()}, silent.Addr().String()
	d.configure(polling("postgres://postgres:hunter2@"+address+"/none"),
		destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: t, sasl: {mechanism: plain, username: u, password: hunter2}", address)}, printed)
	found := d.doctor(1, "--timeout=1s")
	found.has("source app deadline failure")
	found.has("sink app/s1 connection failure: .*no answer in time")
	found.has("sink app/s2 connection ok")
	if strings.Contains(fmt.Sprint(found.Findings), "hunter2") {
		t.Errorf("the password shows: %v", found.Findings)
	}
}

func TestDoctorNamesWhoLocksTheOutbox(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(source(d.URL), printed)
			d.expectLine("", 0, "init")
			d.expectLine("", 0, "run", "--drain")
			migration := d.Session()
			migration.Exec("BEGIN; LOCK TABLE outbox; SELECT 'hunter2'")
			found := d.doctor(1)
			pid := migration.Conn.PgConn().PID()
			found.has(fmt.Sprintf(`table_lock failure: table outbox is locked by pid %d, .* open for \d+s => .*pg_terminate_backend\(%[1]d\)`, pid))
			for _, each := range found.Findings {
				if each.Level == "failure" && each.Check != "table_lock" || strings.Contains(each.Message+each.Fix, "hunter2") {
					t.Errorf("%+v", each)
				}
			}
			migration.Exec("COMMIT")
			d.doctor(0)
		})
	}
}
