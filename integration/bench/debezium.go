package main

import (
	"fmt"
	"path"
	"strings"

	"github.com/relay/relay/integration/testbed"
)

// debezium is one way to set Debezium up.
type debezium struct {
	name              string
	jvm               []string
	worker, connector string
}

// connectJVM is what Kafka's own start script gives a worker.
var connectJVM = strings.Fields("-Xms256M -Xmx2G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35 -XX:MaxInlineLevel=15")

var (
	debeziumDefaults = debezium{name: "Debezium, defaults", jvm: connectJVM, connector: "poll.interval.ms=500"}
	debeziumForRate  = debezium{
		name: "Debezium, tuned for rate", jvm: []string{"-Xmx2g", "-XX:+UseParallelGC"},
		worker:    "producer.batch.size=262144\nproducer.linger.ms=20\nproducer.compression.type=lz4",
		connector: "max.batch.size=4096\nmax.queue.size=16384\npoll.interval.ms=50",
	}
	debeziumForLatency = debezium{
		name: "Debezium, tuned for latency", jvm: []string{"-Xmx2g", "-XX:+UseParallelGC"},
		worker: "producer.linger.ms=0", connector: "poll.interval.ms=1",
	}
)

// equalWorker gives relay's durability, and puts back a default that the testbed changes.
const equalWorker = `key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.storage.StringConverter
producer.acks=all
producer.enable.idempotence=true
offset.flush.interval.ms=60000
`

// equalConnector makes relay's records.
const equalConnector = `publication.name=bench
snapshot.mode=no_data
status.update.interval.ms=10000
table.include.list=public.outbox
extended.headers.enabled=false
transforms=outbox
transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
transforms.outbox.table.field.event.key=aggregate_id
transforms.outbox.route.by.field=aggregate_type
transforms.outbox.route.topic.replacement=%s
transforms.outbox.table.fields.additional.placement=aggregate_type:header,event_type:header,created_at:header:time,seq:header:sequence
`

// publish makes the slot "bench" for the pump to read and for Debezium to copy.
func publish(url string) error {
	if err := testbed.Exec(url, "CREATE PUBLICATION bench FOR TABLE outbox WITH (publish = 'insert')"); err != nil {
		return err
	}
	return testbed.Exec(url, "SELECT pg_create_logical_replication_slot('bench', 'pgoutput')")
}

func (r *rig) startDebezium(d debezium, url, topic string) (program, error) {
	slot := strings.ReplaceAll(topic, "-", "_")
	if err := testbed.Exec(url, fmt.Sprintf("SELECT pg_copy_logical_replication_slot('bench', '%s')", slot)); err != nil {
		return program{}, err
	}
	database, _, _ := strings.Cut(path.Base(url), "?")
	worker, err := testbed.Worker{JVM: d.jvm, Settings: equalWorker + d.worker}.Start(r.kafka, testbed.Connector{
		Name: slot, Database: &testbed.Database{Server: r.postgres, Name: database}, Settings: fmt.Sprintf(equalConnector, topic) + d.connector,
	})
	if err != nil {
		return program{}, err
	}
	return program{worker.Process, worker.Close}, nil
}
