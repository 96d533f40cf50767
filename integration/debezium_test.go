package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// rival is a Debezium connector, and the test that runs beside it. Both write to the same topics.
type rival struct {
	name      string
	connector testbed.Connector
	test      func(*testing.T, *testbed.Connect)
}

// TestBesideDebezium has all its connectors in one worker, whose start takes most of the time.
func TestBesideDebezium(t *testing.T) {
	t.Parallel()
	server, broker := testbed.Own(testbed.StartPostgres())(t), testbed.SharedKafka(t)
	const usual = "aggregateid varchar(255) NOT NULL, payload jsonb"
	texts, numbers := `'42', '', 'é/<\u007F\u2028', '\t\u001F\b\f\r\n', '😀', '"\\'`, `'42', '-7', '9007199254740993'`
	rivals := []rival{
		outboxRival(t, server, "string", usual, texts),
		outboxRival(t, server, "json", usual, texts),
		outboxRival(t, server, "json-expanded", usual, texts),
		outboxRival(t, server, "json-schema", usual, texts),
		outboxRival(t, server, "json-schema", "aggregateid text, payload varchar(8000)", texts),
		outboxRival(t, server, "json-schema", "aggregateid bigint NOT NULL, payload json NOT NULL", numbers),
		outboxRival(t, server, "json-schema", "aggregateid uuid NOT NULL, payload bytea", `'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'`),
		changesRival(t, server),
		cutOverRival(t, server),
	}
	var connectors []testbed.Connector
	for _, each := range rivals {
		each.connector.Settings += guideBlocks(t, "properties")[0]
		connectors = append(connectors, each.connector)
	}
	worker := testbed.Own(testbed.StartConnect(broker, connectors...))(t)
	for _, each := range rivals {
		t.Run(each.name, func(t *testing.T) {
			testkit.Check(t, worker.Await(func() error {
				return testbed.Exec(server.URL("postgres"), fmt.Sprintf(`DO $$ BEGIN ASSERT EXISTS (SELECT FROM pg_replication_slots
					JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = '%s' AND state = 'streaming'); END $$`, each.connector.Name))
			}))
			each.test(t, worker)
		})
	}
}

// in is the deployment for a subtest.
func (d *deployment) in(t *testing.T) *deployment {
	inner := *d
	inner.t, inner.Database = t, d.For(t)
	return &inner
}

func connectorName(d *deployment) string { return fmt.Sprintf("debezium_%d_%s", d.Server.Port, d.Name) }

const outboxRouter = `snapshot.mode=no_data
transforms=outbox
transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
transforms.outbox.table.fields.additional.placement=type:header:eventType
`

var converterSettings = map[string]string{
	"string":        "key.converter=org.apache.kafka.connect.storage.StringConverter\nvalue.converter=org.apache.kafka.connect.storage.StringConverter",
	"json-expanded": "transforms.outbox.table.expand.json.payload=true",
	// A connector that names a converter gets none of the worker's settings for it, and schemas are on by default.
	"json-schema": "key.converter=org.apache.kafka.connect.json.JsonConverter\nvalue.converter=org.apache.kafka.connect.json.JsonConverter",
}

func outboxRival(t *testing.T, server *testbed.Postgres, converter, columns, keys string) rival {
	d, broker := newDeployment(t, server), testbed.SharedKafka(t)
	name := connectorName(d)
	topic := "outbox.event.Order_" + name
	testkit.Check(t, broker.CreateTopic(topic, 6))
	d.Exec("CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, type varchar(255) NOT NULL, " + columns + ")")
	connector := testbed.Connector{Name: name, Database: d.Database, Settings: outboxRouter + converterSettings[converter]}
	return rival{converter + " with " + columns, connector, func(t *testing.T, worker *testbed.Connect) {
		d := d.in(t)
		d.configure(streaming(d.URL)+", preset: debezium", destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], converter: %s", broker.Address, converter)})
		d.expect(0, "init")
		payloads := []string{`'{"a": 1, "b": {"c": [true, false]}, "d": 1.10}'`, `E'{"text": "é/<\u007F\u2028😀\\t\\u001F\\"\\\\"}'`, `'[1, 2]'`, `'"scalar"'`, `'{}'`}
		if !strings.HasSuffix(columns, "NOT NULL") {
			payloads = append(payloads, "NULL")
		}
		count := 0
		for key := range strings.SplitSeq(keys, ", ") {
			for _, payload := range payloads {
				if strings.HasSuffix(columns, "bytea") && payload != "NULL" {
					payload = "convert_to(" + payload + ", 'UTF8')"
				}
				// The update and the delete send nothing.
				count++
				d.Exec(fmt.Sprintf("INSERT INTO outbox VALUES (gen_random_uuid(), 'Order_%s', 'Placed', E%s, %s); UPDATE outbox SET type = 'x'; DELETE FROM outbox", name, key, payload))
			}
		}
		d.drain()
		theirs, ours := sideBySide(t, worker, topic)
		if len(ours) != count {
			t.Fatalf("%d records of %d events", len(ours), count)
		}
		for i := range ours {
			expectSameRecord(t, theirs[i], ours[i], "id", "eventType")
			if converter == "json-expanded" && sameJSON(t, theirs[i].Value, ours[i].Value) {
				continue
			}
			expectSameValue(t, theirs[i].Value, ours[i].Value)
		}
	}}
}

// sideBySide waits until Debezium has sent as many records as relay has. They are in order by partition, with null keys last.
func sideBySide(t *testing.T, worker *testbed.Connect, topic string) (theirs, ours []*kgo.Record) {
	t.Helper()
	testkit.Check(t, worker.Await(func() error {
		if _, cause, died := strings.Cut(worker.Log(), "unrecoverable exception"); died {
			t.Fatalf("a connector died%.4000s", cause)
		}
		theirs, ours = nil, nil
		err := testbed.SharedKafka(t).Scan(topic, func(record *kgo.Record) {
			if record.Key == nil {
				record = new(*record)
				record.Partition = 1000 // Debezium picks any.
			}
			if testbed.KafkaMessage(record).Headers["sequence"] == "" {
				theirs = append(theirs, record)
			} else {
				ours = append(ours, record)
			}
		})
		if err == nil && (len(theirs) != len(ours) || len(ours) == 0) {
			err = fmt.Errorf("%s has %d records from Debezium and %d from relay", topic, len(theirs), len(ours))
		}
		return err
	}))
	for _, records := range [][]*kgo.Record{theirs, ours} {
		slices.SortStableFunc(records, func(a, b *kgo.Record) int { return int(a.Partition - b.Partition) })
	}
	return theirs, ours
}

func expectSameRecord(t *testing.T, theirs, ours *kgo.Record, headers ...string) {
	t.Helper()
	if !reflect.DeepEqual(theirs.Key, ours.Key) || theirs.Partition != ours.Partition {
		t.Errorf("Debezium has key %q in partition %d, and relay %q in %d", theirs.Key, theirs.Partition, ours.Key, ours.Partition)
	}
	for _, name := range headers {
		if want, got := testbed.KafkaMessage(theirs).Headers[name], testbed.KafkaMessage(ours).Headers[name]; got != want {
			t.Errorf("key %s: Debezium has header %s %q, and relay %q", ours.Key, name, want, got)
		}
	}
}

func expectSameValue(t *testing.T, theirs, ours []byte) {
	t.Helper()
	if reflect.DeepEqual(theirs, ours) {
		return
	}
	at := 0
	for at < min(len(theirs), len(ours)) && theirs[at] == ours[at] {
		at++
	}
	at = max(0, at-60)
	t.Errorf("from byte %d, the values are\nDebezium %.200s (null: %t)\nrelay    %.200s (null: %t)", at, theirs[at:], theirs == nil, ours[at:], ours == nil)
}

func sameJSON(t *testing.T, first, second []byte) bool {
	var a, b any
	testkit.Check(t, json.Unmarshal(first, &a))
	testkit.Check(t, json.Unmarshal(second, &b))
	return reflect.DeepEqual(a, b)
}

var (
	// ownFields are the version, times and positions that each program has its own of. The commit's time and the row's LSN are not among them.
	ownFields = regexp.MustCompile(`"version":"[^"]*"|"sequence":"\[[^]]*]"|"ts_ms":\d+,"ts_us":\d+,"ts_ns":\d+}$`)
	// Each takes its snapshot at its own time, and Debezium marks the first and last rows.
	snapshotFields = regexp.MustCompile(`"(ts_.s|txId|lsn)":\d+|"snapshot":"(true|first|last)[a-z_]*"`)
)

func changesRival(t *testing.T, server *testbed.Postgres) rival {
	d, broker := newDeployment(t, server), testbed.SharedKafka(t)
	name, topics := connectorName(d), []string{"public.kinds", "public.seats", "billing.Line_Items", "public.strict", "public.odd_keys"}
	for _, topic := range topics {
		testkit.Check(t, broker.CreateTopic(name+"."+topic, 6))
	}
	script := func(t *testing.T, name string) string {
		return string(testkit.Must(os.ReadFile("testdata/debezium/" + name))(t))
	}
	d.Exec(script(t, "tables.sql"))
	connector := testbed.Connector{Name: name, Database: d.Database, Settings: "skipped.operations=none"}
	return rival{"changes", connector, func(t *testing.T, worker *testbed.Connect) {
		d := d.in(t)
		d.configure(streaming(d.URL)+", capture: changes, tables: [kinds, seats, billing.Line Items, strict, odd_keys], topic_prefix: "+name,
			destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], format: debezium, exactly_once: true", broker.Address)}, printed)
		d.expect(0, "init")
		d.drain()
		d.Exec(script(t, "changes.sql"))
		if err := contains(d.drain().Output(), `"payload":{"before":{"id":2},"after":null}}`); err != nil {
			t.Errorf("the pipeline's other sink should get plain changes: %.100v", err)
		}
		operations := map[string]int{}
		for _, topic := range topics {
			theirs, ours := sideBySide(t, worker, name+"."+topic)
			for i := range ours {
				expectSameRecord(t, theirs[i], ours[i], "__debezium.oldkey", "__debezium.newkey")
				expectSameValue(t, withoutOwnFields(theirs[i].Value), withoutOwnFields(ours[i].Value))
				operations[testbed.KafkaMessage(ours[i]).Headers["event_type"]]++
			}
		}
		if t.Log(operations); len(operations) != 6 {
			t.Error("some kind of change was not compared")
		}
	}}
}

func withoutOwnFields(value []byte) []byte {
	if bytes.Contains(value, []byte(`"op":"r"`)) {
		value = snapshotFields.ReplaceAll(ownFields.ReplaceAll(value, []byte("_")), []byte("_"))
	}
	return ownFields.ReplaceAll(value, []byte("_"))
}
