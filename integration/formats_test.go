package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestEachFormatIsReplayedAndVerifiedExactlyOnce(t *testing.T) {
	t.Parallel()
	for _, format := range []string{"cloudevents", "cloudevents, cloudevents: {mode: structured}", "debezium, converter: json-schema"} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			topic := transactionalTopic(t)
			topic.yaml += ", format: " + format
			d := deploy(t, topic)
			d.insert("a1", "b1", "a2")
			d.drain()
			d.expect(0, "replay", "app/s1", "--from", "earliest", "--aggregate", "a")
			d.expectVerdict(0, verdict{Expected: 3, Replayed: 2})
			replayed := 0
			for _, message := range testkit.Must(topic.read())(t) {
				if message.Headers["replay"] != "" {
					replayed++
				}
			}
			if replayed != 2 {
				t.Errorf("%d records have the header replay", replayed)
			}
		})
	}
}

// envelopes lists each record's key and op, with * before a replayed one.
func envelopes(t *testing.T, sink destination) string {
	var list []string
	for _, message := range testkit.Must(sink.read())(t) {
		_, op, _ := strings.Cut(string(message.Body), `"op":"`)
		list = append(list, fmt.Sprintf("%s%s%.1s", strings.Repeat("*", min(1, len(message.Headers["replay"]))), message.Headers["aggregate_id"], op))
	}
	return strings.Join(list, " ")
}

func TestChangeEnvelopesAreParkedReplayedAndVerified(t *testing.T) {
	t.Parallel()
	broker := testbed.SharedKafka(t)
	sink, topic, _ := onePartition(t, "max.message.bytes=2000")
	sink.yaml += ", format: debezium, exactly_once: true, compression: none"
	sink.read = func() ([]testbed.Message, error) { return broker.Read(topic) }
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec("CREATE TABLE a (id int PRIMARY KEY, v text)")
	d.pipelineKeys = "targets: {plain: {type: stdout}, wrapped: {type: stdout, format: debezium}}"
	d.configure(streaming(d.URL)+", capture: changes, tables: [a]", sink, printed)
	d.expect(0, "init")
	d.drain()
	d.expect(0, "checkpoint", "save", "app/s1", "before")
	d.expect(0, "checkpoint", "save", "app/s2", "before")
	expect := func(want string) {
		t.Helper()
		if got := envelopes(t, sink); got != want {
			t.Fatalf("the topic has %s, want %s", got, want)
		}
	}

	d.Exec("INSERT INTO a VALUES (1, repeat('x', 3000)); UPDATE a SET id = 2, v = ''")
	d.drain()
	expect(`{"id":2}c`)
	testkit.Check(t, broker.SetMessageLimit(topic, 100000))
	d.expect(0, "parked", "retry", "app/s1")
	d.drain()
	const live = `{"id":2}c {"id":1}c {"id":1}d {"id":1}`
	expect(live)

	d.expect(0, "replay", "app/s1", "--from", "before", "--aggregate", "1")
	expect(live + ` *{"id":1}c *{"id":1}d *{"id":1}`)
	d.expectVerdict(0, verdict{Expected: 4, Replayed: 3})

	// A replay takes the shape that its destination needs, whatever its route's is.
	testkit.Check(t, contains(d.expect(0, "replay", "app/s1", "--from", "before", "--into", "plain").Output(), `"payload":{"before":{"id":1},"after":null}}`))
	testkit.Check(t, contains(d.expect(0, "replay", "app/s2", "--from", "before", "--into", "wrapped").Output(), `"op":"d"`))
}

func TestKeySchemaFollowsTheColumnWhenPolling(t *testing.T) {
	t.Parallel()
	for _, progress := range []string{"cursor", "delete"} {
		t.Run(progress, func(t *testing.T) {
			t.Parallel()
			topic, d := sharedTopic(t), newDeployment(t, testbed.SharedPostgres(t))
			topic.yaml += ", converter: json-schema"
			d.Exec(`CREATE TABLE outbox (seq bigserial PRIMARY KEY, txid xid8 NOT NULL DEFAULT pg_current_xact_id(), id uuid,
				aggregatetype text, aggregateid int, type text, payload jsonb); CREATE INDEX ON outbox (txid);
				INSERT INTO outbox (id, aggregatetype, aggregateid, type) VALUES (gen_random_uuid(), 'Order', 42, 'Placed')`)
			d.configure(polling(d.URL)+", preset: debezium, progress: "+progress, topic)
			d.expect(0, "init")
			d.drain()
			const want = `{"schema":{"type":"int32","optional":true},"payload":42}`
			if key := testkit.Must(topic.read())(t)[0].Headers["aggregate_id"]; key != want {
				t.Errorf("the key is %s, want %s", key, want)
			}
		})
	}
}
