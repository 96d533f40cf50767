package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
)

// fates lists the fates on the only route, with their reasons.
func (d *deployment) fates(arguments ...string) (fates, reasons string) {
	d.t.Helper()
	type explanation struct {
		Events []struct {
			Routes []struct{ Fate, Reason string }
		}
	}
	for _, event := range decode[explanation](d.expect(0, append([]string{"explain", "--json"}, arguments...)...)).Events {
		fates += " " + event.Routes[0].Fate
		reasons += event.Routes[0].Reason + "\n"
	}
	return strings.TrimSpace(fates), reasons
}

func (d *deployment) expectFates(want, reason string, arguments ...string) {
	d.t.Helper()
	if fates, reasons := d.fates(arguments...); fates != want || !strings.Contains(reasons, reason) {
		d.t.Fatalf("%v: got %s for\n%s\nwant %s for %q", arguments, fates, reasons, want, reason)
	}
}

func TestExplainOnDynamoDB(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := newDynamoDeployment(t)
	d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", empty_pages: 3"), sink)
	d.expect(0, "init")
	queue.Behave(refuse("a-1"))
	for range 4 {
		testkit.Check(t, d.put("a"))
	}
	d.drain()
	d.expect(0, "parked", "skip", "app/s1", "a-1", "a-2", "--yes")
	testkit.Check(t, d.put("a"))
	d.expectFates("delivered skipped skipped parked pending", "InvalidMessageContents", "--aggregate", "a")

	d.expect(0, "teardown", "app/s1", "--yes")
	d.expectFates("pending", "has not run yet", "a-1")
	if output := d.expect(0, "explain", "a-1").Output(); strings.Contains(output, "skipped") {
		t.Errorf("a record has outlasted the teardown:\n%s", output)
	}
}

func TestExplainKnowsWhenTheFirstReleaseLed(t *testing.T) {
	t.Parallel()
	d, old := newUpgrade(t)
	queue, sink := fakeQueue(t, "events")
	_, target := fakeQueue(t, "dead")
	sink.yaml += ", on_reject: dead_letter, dead_letter: dead"
	d.pipelineKeys = "targets: {dead: {" + target.yaml + "}}"
	d.configure(polling(d.URL), sink)
	old.expect(0, "init")
	deadLetter := func(release *deployment, name string) string {
		id := d.insert(name)[0].ID
		queue.Behave(refuse(id))
		release.drain()
		return id
	}
	first := deadLetter(old, "a1")
	d.expectFates("unknown", "keeps no records", first)

	// The new release needs no init.
	deadLetter(d, "a2")
	d.insert("a3")
	d.drain()
	d.expectFates("unknown dead_lettered delivered", "complete only from", "--aggregate", "a")

	afterRollback := deadLetter(old, "b1")
	d.expectFates("unknown", "keeps no records", afterRollback)
	d.drain()
	d.expectFates("unknown", "complete only from", afterRollback)
}

func TestExplainUsesAnIndexOnTheID(t *testing.T) {
	t.Parallel()
	d := deployWith(t, polling, "", printed)
	d.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n, 'many' FROM generate_series(1, 50000) n;
		CREATE INDEX by_id ON outbox (id); ANALYZE outbox`)
	id := d.insert("a1")[0].ID
	count := func(sql string) int64 { return testbed.Column[int64](d.Database, sql)[0] }
	const rowsRead = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'outbox'"
	d.Exec("SELECT pg_stat_force_next_flush()")
	before := count(rowsRead)
	d.expectFates("pending", "", id)
	testkit.Eventually(t, "the index has been used", func() bool {
		return count("SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'by_id'") > 0
	})
	if read := count(rowsRead) - before; read > 100 {
		t.Errorf("explain read %d rows", read)
	}
}

func TestParkedCommandsWithVeryManyEvents(t *testing.T) {
	t.Parallel()
	const behind = 120_000
	queue, sink := fakeQueue(t, "events")
	d := deployWith(t, polling, "", sink)
	committed := d.insert("a1", "a2")
	queue.Behave(refuse(committed[0].ID))
	d.drain()
	d.Exec(fmt.Sprintf(`INSERT INTO relay.parked (route, ordinal, summary, body)
		SELECT route, ordinal + n, convert_to(replace(convert_from(summary, 'UTF8'), '%s', 'copy' || n), 'UTF8'), body
		FROM relay.parked, generate_series(1, %d) n WHERE ordinal = 2;
		UPDATE relay.routes SET last_parked = last_parked + %[2]d WHERE route = 'app/s1'; ANALYZE relay.parked`, committed[1].ID, behind))

	if list := d.expect(0, "parked", "list").Output(); strings.Count(list, "\n") != 2 || !strings.Contains(list, fmt.Sprint(" ", behind+2, " ")) {
		t.Fatalf("the list is\n%.1000s", list)
	}
	if listed := len(d.parked()); listed != behind+2 {
		t.Fatalf("the JSON has %d events", listed)
	}
	d.expect(0, "parked", "skip", "app/s1", committed[0].ID)
	d.expectFates("skipped", "InvalidMessageContents", committed[0].ID)
	testkit.Check(t, contains(d.expect(0, "parked", "skip", "app/s1", "--all", "--yes").Output(), fmt.Sprint("will never send ", behind+1, " events")))
	d.expectParked("")

	// The skip had more events than a log keeps records.
	d.expectFates("skipped", "waited for an earlier event", committed[1].ID)
	d.expectFates("unknown", "has dropped some", committed[0].ID)
}

func TestExplainBesideARouteThatDefers(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	sink.yaml += ", max_attempts: 1000000"
	d := deployWith(t, polling, "", sink)
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["aggregate_id"].StringValue == "a" {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}})
	committed := d.insert("a1", "a2")
	daemon := d.daemon()
	await := func(want string) {
		testkit.Eventually(t, "the fates are "+want, func() bool {
			d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('flight', gen_random_uuid(), 'healthy')")
			fates, _ := d.fates("--aggregate", "a")
			return fates == want
		})
	}
	await("deferred deferred")
	d.expect(0, "parked", "skip", "app/s1", committed[0].ID, "--deferred")
	queue.Behave(fakesqs.Behaviour{})
	await("skipped delivered")
	daemon.stopCleanly()
}
