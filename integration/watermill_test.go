package integration

import (
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// topicLog is a message.Publisher that keeps what a subscriber to each topic would see.
type topicLog struct {
	mutex  sync.Mutex
	topics map[string][]string
	count  int
}

func (l *topicLog) Publish(topic string, messages ...*message.Message) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, m := range messages {
		l.topics[topic], l.count = append(l.topics[topic], fmt.Sprintf("%s %q %#v", m.UUID, map[string]string(m.Metadata), []byte(m.Payload))), l.count+1
	}
	return nil
}

func (*topicLog) Close() error { return nil }

func (l *topicLog) has(count int) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.count >= count
}

// asSubscriberSees decodes a record as Watermill's Kafka subscriber does, less the headers that relay adds.
func asSubscriberSees(record *kgo.Record) *message.Message {
	m := message.NewMessage("", record.Value)
	for _, header := range record.Headers {
		switch name, value := header.Key, string(header.Value); {
		case name == "_watermill_message_uuid":
			m.UUID = value
		case name == "id", name == "aggregate_type", name == "time", name == "sequence", name == "event_type" && value == "":
		default:
			m.Metadata.Set(name, value)
		}
	}
	return m
}

func TestWatermillRowsAreRelayedAsItsForwarderWould(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		d, broker, prefix := newDeployment(t, testbed.SharedPostgres(t)), testbed.SharedKafka(t), testbed.Name(t)
		topics := []string{prefix + ".orders", prefix + ".mail"}
		for _, topic := range topics {
			testkit.Check(t, broker.CreateTopic(topic, 3))
		}
		db := testkit.Must(sql.Open("pgx", d.URL))(t)
		defer db.Close()
		schema, quiet := watermillsql.DefaultPostgreSQLSchema{}, watermill.NopLogger{}
		subscriber := testkit.Must(watermillsql.NewSubscriber(watermillsql.BeginnerFromStdSQL(db), watermillsql.SubscriberConfig{
			SchemaAdapter: schema, OffsetsAdapter: watermillsql.DefaultPostgreSQLOffsetsAdapter{}, PollInterval: 20 * time.Millisecond,
		}, quiet))(t)
		testkit.Check(t, subscriber.SubscribeInitialize("forwarder_topic"))

		payloads := [][]byte{[]byte(`{"a": 1.10}`), {0, 0xff, '\n'}, {}, nil, []byte("é😀")}
		metadata := []message.Metadata{{}, {"name": "OrderPlaced", "empty": ""}, {"event_type": "Paid", "odd \"key\"": "é\n<"}}
		written, committed := 0, 0
		publish := func(commit bool) {
			tx := testkit.Must(db.Begin())(t)
			publisher := testkit.Must(watermillsql.NewPublisher(watermillsql.TxFromStdSQL(tx), watermillsql.PublisherConfig{SchemaAdapter: schema}, quiet))(t)
			for range 7 {
				m := message.NewMessage(watermill.NewUUID(), payloads[written%len(payloads)])
				m.Metadata = metadata[written%len(metadata)]
				testkit.Check(t, forwarder.NewPublisher(publisher, forwarder.PublisherConfig{}).Publish(topics[written%len(topics)], m))
				written++
			}
			if !commit {
				testkit.Check(t, tx.Rollback())
				return
			}
			testkit.Check(t, tx.Commit())
			committed += 7
		}
		// On the WAL, what is written before init is backfilled and the rest is streamed.
		publish(true)
		d.configure(source(d.URL)+", preset: watermill", destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: '{aggregate_type}'", broker.Address)})
		d.expect(0, "init")
		for round := range 5 {
			publish(round != 2)
		}
		d.drain()
		relayed := &topicLog{topics: map[string][]string{}}
		for _, topic := range topics {
			testkit.Check(t, broker.Scan(topic, func(record *kgo.Record) { _ = relayed.Publish(topic, asSubscriberSees(record)) }))
		}

		forwarded := &topicLog{topics: map[string][]string{}}
		theirs := testkit.Must(forwarder.NewForwarder(subscriber, forwarded, quiet, forwarder.Config{}))(t)
		var running sync.WaitGroup
		running.Go(func() { _ = theirs.Run(t.Context()) }) // If it fails, nothing is forwarded.
		testkit.Eventually(t, "Watermill has forwarded every message", func() bool { return forwarded.has(committed) })
		testkit.Check(t, theirs.Close())
		if running.Wait(); !maps.EqualFunc(relayed.topics, forwarded.topics, slices.Equal) {
			t.Errorf("relay sent\n%s\nWatermill sent\n%s", relayed.topics, forwarded.topics)
		}
	})
}
