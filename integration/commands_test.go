package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
)

func TestShorthand(t *testing.T) {
	d := newDeployment(t, testbed.SharedPostgres(t))
	flags := []string{"--source", d.URL, "--sink", "stdout"}
	drain := append([]string{"run", "--drain", "--listen=off"}, flags...)
	testkit.Check(t, contains(d.expect(1, drain...).Log(), "relay init"))
	d.expect(0, append(flags, "init")...)
	d.expect(0, append(flags, "init")...)
	d.expectOnce(d.insert("a1", "b1", "a2"), d.expect(0, drain...))
	d.expectOnce(d.insert("a3"), d.expect(0, drain...))

	// Another sink has a checkpoint of its own, and a queue outside AWS is its own endpoint.
	t.Setenv("AWS_ENDPOINT_URL", "")
	queue, _ := fakeQueue(t, "events.fifo")
	if d.expect(0, "run", "--drain", "--listen=off", "--source", d.URL, "--sink", queue.URL); len(queue.Stored()) != 4 {
		t.Errorf("the queue has %d events", len(queue.Stored()))
	}
}

func TestPrintedSQLDoesWhatInitDoes(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.configure(polling(testbed.PostgresURL(testbed.FreePort(), "none")), printed)
	script := d.expect(0, "init", "--print").Output()
	d.Exec(script)
	d.Exec(script)
	d.configure(polling(d.URL), printed)
	d.expectOnce(d.insert("a1"), d.drain())
}

func TestBadUsageExitsTwo(t *testing.T) {
	t.Parallel()
	d := &deployment{t: t, dir: t.TempDir()}
	testkit.Check(t, contains(d.expect(2, "run").Log(), "relay.yaml: no such file"))
	d.configure(polling("postgres://127.0.0.1:1/none"), destination{yaml: "type: sqs, queue: x"})
	for _, command := range []string{"check", "run", "init"} {
		testkit.Check(t, contains(d.expect(2, command).Log(), `relay.yaml:7: pipelines.app.sinks.s1: unknown key "queue"; did you mean "queue_url"?`))
	}
	d.configure(polling("postgres://127.0.0.1:1/none"), printed)
	for arguments, fix := range map[string]string{
		"rn":                                    "run",
		"run --drian":                           "--help",
		"run --timeout 1s":                      "needs --drain",
		"run --sink stdout":                     "--source",
		"run -c x --sink stdout":                "not both",
		"checkpoint reset":                      "--help",
		"checkpoint reset app/s1 --yes":         "earliest, latest",
		"checkpoint reset s1 --to latest --yes": "app/s1",
		"teardown app/s1":                       "--yes",
	} {
		if refused := d.expect(2, strings.Fields(arguments)...); refused.Output() != "" || !strings.Contains(refused.Log(), fix) {
			t.Errorf("relay %s: stdout %q, stderr %q", arguments, refused.Output(), refused.Log())
		}
	}
}

func TestExampleConfigsLoad(t *testing.T) {
	t.Setenv("DATABASE_URL", "postgres://127.0.0.1:1/none")
	t.Setenv("KAFKA_PASSWORD", "dummy")
	d := &deployment{t: t, dir: t.TempDir()}
	examples := testkit.Must(filepath.Glob("../configs/*.yaml"))(t)
	for _, example := range examples {
		var report struct {
			Names []string `json:"route_names"`
		}
		output := d.expect(0, "check", "--json", "-c", testkit.Must(filepath.Abs(example))(t)).Output()
		if err := json.Unmarshal([]byte(output), &report); err != nil || len(report.Names) == 0 {
			t.Errorf("%s: %s", example, output)
		}
	}
	if len(examples) == 0 {
		t.Error("no examples")
	}
	testkit.Check(t, contains(d.expect(0, "version", "--json").Output(), `"version":"`))
}

func TestUnreachableServicesFailInitAndAreRetriedByRun(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events.fifo")
	d := deploy(t, sink)
	committed := d.insert("a1")
	database, sinkProxy := testbed.Own(testbed.StartProxy(d.Server.Port))(t), testbed.Own(testbed.StartProxy(queue.Port))(t)
	sink.yaml = strings.Replace(sink.yaml, `endpoint: "`+queue.Endpoint, `endpoint: "http://`+testbed.Loopback(sinkProxy.Port), 1)
	d.configure(polling(strings.Replace(testbed.PostgresURL(database.Port, d.Name), "postgres@", "postgres:hunter2@", 1)), sink)
	database.Set(testbed.Refusing)
	sinkProxy.Set(testbed.Refusing)

	daemon, noDatabase := d.daemon(), d.expect(1, "init")
	testkit.Check(t, contains(noDatabase.Log(), "cannot connect to Postgres at"))
	daemon.awaitReadiness(http.StatusServiceUnavailable, "cannot connect to Postgres at")
	timedOut := d.expect(1, "run", "--drain", "--timeout=300ms")
	testkit.Check(t, contains(timedOut.Log(), "not drained within 300ms"))
	if status, _, err := testbed.Get(daemon.port, "/healthz"); status != http.StatusOK {
		t.Errorf("/healthz: %d, %v", status, err)
	}

	database.Set(testbed.Healthy)
	testkit.Check(t, contains(d.expect(1, "init").Log(), "app/s1: queue "+queue.URL))
	daemon.awaitLog("queue " + queue.URL)
	sinkProxy.Set(testbed.Healthy)
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
	daemon.awaitReadiness(http.StatusOK, "app/s1 running")
	d.judge(committed, testkit.Must(sink.read())(t))
	if strings.Contains(daemon.Log()+noDatabase.Log()+timedOut.Log(), "hunter2") {
		t.Error("the password reached a log")
	}
}

func TestRejectedEventHaltsItsRouteUntilRepaired(t *testing.T) {
	t.Parallel()
	topic := sharedTopic(t)
	topic.yaml += ", on_reject: halt"
	d := deploy(t, topic, printed)
	committed := d.insert("a1", "a2", "a3")
	d.Exec("UPDATE outbox SET payload = to_jsonb(repeat('x', 2000000)), aggregate_type = E'\\x1b[2J' WHERE event_type = 'a2'; UPDATE outbox SET aggregate_type = E'\\x1b[2J'")
	drain := d.expect(1, "run", "--drain")
	d.expectOnce(committed, drain)
	if log := drain.Log(); !strings.Contains(log, committed[1].ID) || !strings.Contains(log, "MESSAGE_TOO_LARGE") || strings.Contains(log, "\x1b") {
		t.Errorf("log: %q", log)
	}
	d.judge(committed[:1], testkit.Must(topic.read())(t))

	daemon := d.daemon()
	daemon.awaitReadiness(http.StatusServiceUnavailable, committed[1].ID)
	daemon.awaitMetric("relay_halted", atLeast(1), "s1")
	d.Exec("UPDATE outbox SET payload = '{}'")
	daemon.awaitReadiness(http.StatusOK, "app/s1 running")
	d.drain()
	if d.judge(committed, testkit.Must(topic.read())(t)) > 0 {
		t.Error("the halt repeated events")
	}
}

func TestRestoredDatabaseIsAGapUntilReset(t *testing.T) {
	t.Parallel()
	old := deploy(t, printed, printed)
	delivered := old.insert("a1")
	before := testkit.Must(testbed.EnvelopeMessages(old.drain().Output()))(t)
	pending := old.insert("a2")

	d := newDeployment(t, testbed.Own(testbed.StartPostgres())(t))
	testkit.Check(t, old.Server.CopyDatabase(old.URL, d.URL))
	d.configure(polling(d.URL), printed, printed)
	pending = append(pending, d.insert("a3")...)
	d.expect(0, "init")
	if refused := d.expect(3, "run", "--drain"); refused.Output() != "" || !strings.Contains(refused.Log(), "relay checkpoint reset app/s1") {
		t.Fatalf("printed %q", refused.Output())
	}
	testkit.Check(t, contains(d.expect(2, "checkpoint", "reset", "app/s1", "--to", "earliest").Log(), "Nothing was changed"))
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	after := d.expectOnce(slices.Concat(delivered, pending), d.expect(3, "run", "--drain"))
	if after[0].Headers["sequence"] <= before[0].Headers["sequence"] {
		t.Error("accepting the gap did not raise the sequence")
	}

	d.expect(0, "checkpoint", "reset", "app/s2", "--to", "latest", "--yes")
	// The two routes' sequences may differ, since a reset takes its generation from the clock.
	last, output := d.insert("a4")[0], d.drain().Output()
	if strings.Count(output, last.ID) != 2 || strings.Count(output, "\n") != 2 {
		t.Errorf("the two routes did not each print just the new event:\n%s", output)
	}
}

func TestResetGetsPastAQueuesDeduplication(t *testing.T) {
	t.Parallel()
	queue := emulatedQueue(t)
	d := deploy(t, queue)
	committed, daemon := d.insert("a1", "a2"), d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", atLeast(2))
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.drain()
	if repeated := d.judge(committed, testkit.Must(queue.read())(t)); repeated != 2 {
		t.Errorf("%d events came again, want 2", repeated)
	}
}

func TestStartLatest(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	d.configure(polling(d.URL)+", start: latest", printed)
	if d.insert("a1"); d.drain().Output() != "" {
		t.Error("an old event was sent")
	}
	d.expectOnce(d.insert("a2"), d.drain())
}

func TestRetentionWaitsForEveryRoute(t *testing.T) {
	t.Parallel()
	queue, stuck := fakeQueue(t, "events.fifo")
	d := deploy(t, printed)
	expectRows := func(want int64) {
		t.Helper()
		if got := d.Number("SELECT count(*) FROM outbox"); got != want {
			t.Fatalf("%d rows, want %d", got, want)
		}
	}
	committed := d.insert("a1", "a2")
	d.Exec("UPDATE outbox SET created_at = '2001-01-01'")
	d.drain()
	expectRows(2)

	// The second route is new, was never seen by init, and cannot deliver.
	d.configure(polling(d.URL)+", retention: 1h", printed, stuck)
	// While it cannot take its lease, it cannot register by itself.
	d.Exec("INSERT INTO relay.routes (route, holder, expires_at) VALUES ('app/s2', 'other', 'infinity')")
	daemon := d.daemon()
	testkit.Eventually(t, "it has a hold", func() bool { return d.Number("SELECT count(*) FROM relay.holds WHERE route = 'app/s2'") == 1 })
	daemon.stopCleanly()
	d.Exec("UPDATE relay.routes SET expires_at = '-infinity'")
	queue.Behave(fakesqs.Behaviour{OnRequest: func(*http.Request, []fakesqs.Entry) fakesqs.Fault {
		return fakesqs.Fault{Code: "AccessDenied", Status: 403}
	}})
	d.expect(1, "run", "--drain")
	expectRows(2)
	queue.Behave(fakesqs.Behaviour{})
	d.drain()
	expectRows(0)
	d.judge(committed, testkit.Must(stuck.read())(t))

	// A route that has left the config holds its rows until it is torn down.
	d.configure(polling(d.URL)+", retention: 1ms", printed)
	d.insert("a3")
	d.drain()
	expectRows(1)
	d.expect(0, "teardown", "app/s2", "--yes")
	d.expect(2, "teardown", "app/s2", "--yes")
	d.drain()
	expectRows(0)
}

func TestMetricsMatchTheManual(t *testing.T) {
	t.Parallel()
	_, standardQueue := fakeQueue(t, "events")
	d := deploy(t, standardQueue)
	d.configure(polling(d.URL)+", retention: 1h", standardQueue)
	d.insert("a1")
	daemon := d.daemon()
	daemon.awaitMetric("relay_delivery_latency_seconds_count", atLeast(1), `route="app/s1"`)
	daemon.awaitMetric("relay_hot_aggregate_share", atLeast(0))
	_, page, err := testbed.Get(daemon.port, "/metrics")
	testkit.Check(t, err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	var served []string
	for name, family := range testkit.Must(parser.TextToMetricFamilies(strings.NewReader(page)))(t) {
		var labels []string
		for _, label := range family.GetMetric()[0].GetLabel() {
			labels = append(labels, "`"+label.GetName()+"`")
		}
		if strings.HasPrefix(name, "relay_") {
			served = append(served, fmt.Sprint(name, " ", strings.ToLower(family.GetType().String()), " ", slices.Sorted(slices.Values(labels))))
		}
	}
	// The reference is made without running anything, so this holds it to a real daemon.
	reference := string(testkit.Must(os.ReadFile("../docs/reference/metrics.md"))(t))
	var documented []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (\\w+) \\| ([^|]*) \\|").FindAllStringSubmatch(reference, -1) {
		documented = append(documented, fmt.Sprint(row[1], " ", row[2], " ", slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(row[3], ",", "")))))
	}
	for _, metric := range served {
		if !slices.Contains(documented, metric) {
			t.Errorf("the reference does not have %s", metric)
		}
	}
	if len(served) == 0 {
		t.Error("nothing is served")
	}
}
