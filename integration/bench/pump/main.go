// Command pump is the least program that copies outbox rows to Kafka as relay
// would write them. It has no ordering, lease, checkpoint, limit or metric, and
// its cursor loses late commits. It is the speed for relay to approach.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/twmb/franz-go/pkg/kgo"
)

const pageSQL = `SELECT seq, aggregate_id, payload, id, aggregate_type, event_type, created_at FROM outbox WHERE seq > $1 ORDER BY seq LIMIT 5000`

var (
	url    = flag.String("url", "", "the database")
	broker = flag.String("broker", "", "a Kafka broker's address")
	topic  = flag.String("topic", "", "the topic")
	slot   = flag.String("slot", "", "read this slot, through the publication of the same name, instead of polling")
	events = flag.Int("events", 0, "how many to copy at the best rate; 0 follows the outbox at the best latency")
	pause  = flag.Duration("pause", 2*time.Millisecond, "between two polls, when following the outbox")
)

func main() {
	flag.Parse()
	ctx := context.Background()
	options := []kgo.Opt{kgo.SeedBrokers(*broker), kgo.DefaultProduceTopic(*topic)}
	if *events == 0 {
		options = append(options, kgo.ProducerLinger(0))
	}
	client, err := kgo.NewClient(options...)
	check(err)
	copied, promise := 0, func(_ *kgo.Record, err error) { check(err) }
	produce := func(record *kgo.Record) {
		client.Produce(ctx, record, promise)
		if copied++; copied == *events {
			check(client.Flush(ctx))
			os.Exit(0)
		}
	}
	if *slot == "" {
		poll(ctx, produce)
	} else {
		stream(ctx, produce)
	}
}

func poll(ctx context.Context, produce func(*kgo.Record)) {
	conn, err := pgconn.Connect(ctx, *url)
	check(err)
	for last := []byte("0"); ; {
		rows := conn.ExecParams(ctx, pageSQL, [][]byte{last}, nil, nil, nil)
		for rows.NextRow() {
			record := newRecord(rows.Values())
			last = record.Headers[4].Value[len(sequencePadding):]
			produce(record)
		}
		_, err := rows.Close()
		if check(err); *events == 0 {
			time.Sleep(*pause)
		}
	}
}

// sequencePadding brings the header to about the length of relay's.
const sequencePadding = "00000001-1-000000000000000000"

func newRecord(values [][]byte) *kgo.Record {
	size := len(sequencePadding)
	for _, value := range values {
		size += len(value)
	}
	buffer := append(make([]byte, 0, size), sequencePadding...)
	keep := func(value []byte) []byte {
		buffer = append(buffer, value...)
		return buffer[len(buffer)-len(value):]
	}
	sequence := buffer[:len(sequencePadding)+len(keep(values[0]))]
	return &kgo.Record{Key: keep(values[1]), Value: keep(values[2]), Headers: []kgo.RecordHeader{
		{Key: "id", Value: keep(values[3])},
		{Key: "aggregate_type", Value: keep(values[4])},
		{Key: "event_type", Value: keep(values[5])},
		{Key: "time", Value: keep(values[6])},
		{Key: "sequence", Value: sequence},
	}}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
