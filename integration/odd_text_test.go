package integration

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

// oddTexts each mean something to SQL, a URL, HTTP, a log, a terminal, a template or Prometheus. All have the word "odd".
var oddTexts = []string{
	`odd'); SELECT 1/0; --`, `odd"}, {NULL,\`, `$1 $relay$ odd %s %!d`,
	"a/odd..?a=b&c#d", "odd%2F@:", "odd\r\nX-Added: 1\r\n\r\n",
	"odd\ntime=now level=ERROR msg=forged", "odd\x1b[2J\a\u009b2J\x7f", "odd\u202e\u2028é😀",
	"{aggregate_type}odd{header.h}", `odd",route="x"} 1`,
}

// expectInert fails if a terminal would obey the text, or take a part of an event for a line of relay's.
func expectInert(t *testing.T, what, text string) {
	t.Helper()
	for line := range strings.Lines(text) {
		if strings.ContainsFunc(strings.TrimSuffix(line, "\n"), unicode.IsControl) || strings.HasPrefix(line, "time=now") || strings.HasPrefix(line, "X-Added") {
			t.Errorf("%s has the line %q", what, line)
		}
	}
}

// insertOdd writes an event for each text, with that in every field but the payload.
func (d *deployment) insertOdd() {
	session := d.Session()
	for _, text := range oddTexts {
		testkit.Must(session.Conn.Exec(d.t.Context(), `INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, headers)
			VALUES ($1, $1, $1, $1, '{}', jsonb_build_object('h', $1::text, $1::text, 'named'))`, text))(d.t)
	}
}

func expectOdd(t *testing.T, messages []testbed.Message) {
	t.Helper()
	var got []string
	for _, message := range messages {
		h := message.Headers
		if text := h["id"]; h["aggregate_type"] != text || h["aggregate_id"] != text || h["event_type"] != text || h["h"] != text || h[text] != "named" {
			t.Errorf("arrived as %q", h)
		}
		got = append(got, h["id"])
	}
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(oddTexts))) {
		t.Errorf("these arrived: %q", got)
	}
}

func TestOddTextStaysTextInNamesRequestsLogsAndMetrics(t *testing.T) {
	t.Parallel()
	broker, prefix, receiver := testbed.SharedKafka(t), testbed.Name(t), hooktest.Start(t)
	templated := destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: '%s.{aggregate_type}'", broker.Address, prefix)}
	halting, topic := destination{yaml: templated.yaml + ", on_reject: halt"}, sharedTopic(t)
	hook := destination{fmt.Sprintf(`type: webhook, url: "%s/in/{aggregate_type}?h={header.h}", secret: %s`, receiver.URL, hooktest.Secret), receiver.Read}
	d := deploy(t, templated, halting, topic, hook, printed)
	d.Exec("ALTER TABLE outbox ALTER id TYPE text")
	d.insertOdd()
	count := float64(len(oddTexts))

	daemon := d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", equals(3*count))
	daemon.awaitMetric("relay_parked_events", equals(count))
	daemon.awaitMetric("relay_halted", equals(1))
	daemon.awaitMetric("relay_hot_aggregate_share", atLeast(0.01))
	_, metrics, err := testbed.Get(daemon.port, "/metrics")
	testkit.Check(t, err)
	if at := strings.Index(metrics, "odd"); at >= 0 {
		t.Errorf("an event's text is in the metrics: %.200s", metrics[max(0, at-100):])
	}
	_, readiness, err := testbed.Get(daemon.port, "/readyz")
	testkit.Check(t, err)
	expectInert(t, "/readyz", readiness)
	daemon.stopCleanly()
	expectInert(t, "the daemon's output", daemon.Output()+daemon.Log())

	expectOdd(t, testkit.Must(topic.read())(t))
	expectOdd(t, testkit.Must(hook.read())(t))
	expectOdd(t, testkit.Must(testbed.EnvelopeMessages(daemon.Output()))(t))
	for _, request := range receiver.Stored() {
		target := testkit.Must(url.ParseRequestURI(request.Target))(t)
		text := target.Query().Get("h")
		if !slices.Contains(oddTexts, text) || target.Path != "/in/"+text || strings.Count(request.Target, "/") != 2 || len(target.Query()) != 1 || request.Header.Get("X-Added") != "" {
			t.Errorf("posted to %s with %q", request.Target, request.Header)
		}
	}
	for _, parked := range d.parked() {
		testkit.Check(t, contains(parked.Reason, "a topic's name is"))
	}

	// An event that is sent again shows in what verify prints.
	d.expect(0, "checkpoint", "reset", "app/s3", "--to", "earliest", "--yes")
	escapes := oddTexts[7]
	for _, command := range [][]string{
		{"run", "--drain"}, {"status"}, {"doctor"}, {"verify", "app/s3"}, {"tail", "--from", "earliest", "-n", fmt.Sprint(count)},
		{"parked", "list"}, {"parked", "show", escapes}, {"replay", "app/s5", "--from", "earliest", "--aggregate", escapes},
	} {
		for _, arguments := range [][]string{command, append(command, "--json")} {
			p := d.start(arguments...)
			p.Wait()
			expectInert(t, strings.Join(arguments, " "), p.Output()+p.Log())
			testkit.Check(t, contains(p.Output()+p.Log(), "odd"))
		}
	}
	skipped := d.expect(0, "parked", "skip", "app/s1", escapes, "--json").Output()
	var entry parkedEntry
	if expectInert(t, "parked skip", skipped); json.Unmarshal([]byte(skipped), &entry) != nil || entry.ID != escapes {
		t.Errorf("skipped %q", skipped)
	}
}

// Deleting names each row by its key, a stub keeps that key in the store, and a snapshot goes on from one.
func TestOddKeyStaysTextInSQL(t *testing.T) {
	t.Parallel()
	const table = `CREATE TABLE outbox (id text PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload jsonb, headers jsonb, created_at timestamptz DEFAULT now())`
	t.Run("delete", func(t *testing.T) {
		d := newDeployment(t, testbed.SharedPostgres(t))
		d.Exec(table)
		d.configure(polling(d.URL)+", progress: delete, max_event_size: 1KiB", printed)
		d.expect(0, "init")
		d.insertOdd()
		d.Exec("UPDATE outbox SET payload = to_jsonb(repeat('x', 2000))")
		expectInert(t, "the log", d.drain().Log())
		if parked := d.parked(); len(parked) != len(oddTexts) {
			t.Fatalf("parked %q", parked)
		}
		d.Exec("UPDATE outbox SET payload = '{}'")
		expectOdd(t, testkit.Must(testbed.EnvelopeMessages(d.drain().Output()))(t))
		testkit.Eventually(t, "the rows are deleted", func() bool {
			return d.drain().Output() == "" && d.Number("SELECT count(*) FROM outbox") == 0
		})
	})
	t.Run("backfill", func(t *testing.T) {
		d := newDeployment(t, testbed.SharedPostgres(t))
		d.Exec(table)
		d.insertOdd()
		d.configure(streaming(d.URL)+", backfill: true, batch_size: 1", printed)
		d.expect(0, "init")
		expectOdd(t, testkit.Must(testbed.EnvelopeMessages(d.drain().Output()))(t))
	})
}

// Only a message can hold a NUL, which Postgres would refuse in the state's text and JSON.
func TestNULInARejectedEventReachesNoStatement(t *testing.T) {
	t.Parallel()
	d := deployWith(t, streaming, ", capture: messages", printed, destination{yaml: "type: stdout, on_reject: halt"})
	d.Exec(`SELECT pg_logical_emit_message(true, 'outbox', '{"id": "odd\u0000", "aggregate_type": "\u0000", "aggregate_id": "\u0000", "event_type": "e", "\u0000": 1}')`)
	expectInert(t, "the log", d.expect(1, "run", "--drain").Log())
	if parked := d.parked(); len(parked) != 1 || parked[0].ID != "odd\x00" {
		t.Errorf("parked %q", parked)
	}
	testkit.Check(t, contains(d.expect(0, "status").Output(), `event "odd\x00"`))
}
