package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/internal/testkit"
)

// Kafka is one throwaway broker that creates no topic by itself.
type Kafka struct {
	Address string
	// Fake is nil for a real broker.
	Fake *kfake.Cluster
	// Proxy is the way to a real broker at ProxiedAddress, a listener of its own.
	Proxy          *Proxy
	ProxiedAddress string

	libraries string
	javaFlags []string
	dir       string
	process   *Process
}

// StartFakeKafka starts franz-go's in-process broker, which needs no Java.
func StartFakeKafka(options ...kfake.Opt) (*Kafka, error) {
	cluster, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1)}, options...)...)
	if err != nil {
		return nil, err
	}
	return &Kafka{Address: cluster.ListenAddrs()[0], Fake: cluster}, nil
}

// mavenLibraries returns a class path with the artifacts, each "group:name:version", and what they need.
func mavenLibraries(name string, artifacts ...string) (string, error) {
	if err := Require("java", "mvn"); err != nil {
		return "", err
	}
	dir, err := installed(name, func(dir string) error {
		pom := "<project><modelVersion>4.0.0</modelVersion><groupId>relay</groupId><artifactId>testbed</artifactId><version>1</version><dependencies>"
		for _, artifact := range artifacts {
			parts := strings.Split(artifact, ":")
			pom += fmt.Sprintf("<dependency><groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version></dependency>", parts[0], parts[1], parts[2])
		}
		if err := os.WriteFile(filepath.Join(dir, "pom.xml"), []byte(pom+"</dependencies></project>"), 0o644); err != nil {
			return err
		}
		return runToEnd(exec.Command("mvn", "-q", "-B", "-f", dir, "dependency:copy-dependencies", "-DoutputDirectory=libs"))
	})
	return filepath.Join(dir, "libs", "*"), err
}

func kafkaLibraries() (string, error) {
	return mavenLibraries("kafka-4.4.0", "org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")
}

const brokerSettings = `process.roles=broker,controller
node.id=1
controller.quorum.voters=1@%[2]s
listeners=PLAINTEXT://%[1]s,CONTROLLER://%[2]s,PROXIED://%[4]s
advertised.listeners=PLAINTEXT://%[1]s,CONTROLLER://%[2]s,PROXIED://%[5]s
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT
log.dirs=%[3]s
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=500
log.cleaner.dedupe.buffer.size=8000000
`

// frugalJava lets brokers start often on two cores.
var frugalJava = []string{
	"-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote",
	"-Dorg.slf4j.simpleLogger.showDateTime=true", "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
}

// StartKafka starts Apache Kafka, tuned to start cheaply.
func StartKafka() (*Kafka, error) { return startKafka(frugalJava, unchanged) }

// StartKafkaForSpeed leaves the JVM on its defaults, as a benchmark needs.
func StartKafkaForSpeed() (*Kafka, error) { return startKafka(nil, unchanged) }

func unchanged(settings string) string { return settings }

// startKafka takes a change to the usual settings, and further arguments for formatting the storage.
func startKafka(javaFlags []string, change func(settings string) string, formatting ...string) (*Kafka, error) {
	libraries, err := kafkaLibraries()
	if err != nil {
		return nil, err
	}
	k := &Kafka{Address: Loopback(FreePort()), libraries: libraries, javaFlags: javaFlags}
	if k.dir, err = os.MkdirTemp("", "relay-kafka-"); err != nil {
		return nil, err
	}
	behindProxy := FreePort()
	if k.Proxy, err = StartProxy(behindProxy); err != nil {
		return nil, err
	}
	k.ProxiedAddress = Loopback(k.Proxy.Port)
	settings := fmt.Sprintf(brokerSettings, k.Address, Loopback(FreePort()), filepath.Join(k.dir, "data"), Loopback(behindProxy), k.ProxiedAddress)
	err = os.WriteFile(filepath.Join(k.dir, "server.properties"), []byte(change(settings)), 0o644)
	if err == nil {
		err = runToEnd(k.java(append([]string{"kafka.tools.StorageTool", "format", "-t", "cmVsYXktdGVzdGJlZC0wMQ", "-c", "server.properties"}, formatting...)...))
	}
	if err == nil {
		err = k.Start()
	}
	if err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

func (k *Kafka) java(arguments ...string) *exec.Cmd {
	command := exec.Command("java", slices.Concat([]string{"-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", k.libraries}, k.javaFlags, arguments)...)
	command.Dir = k.dir
	return command
}

// Start brings a real broker back after Crash.
func (k *Kafka) Start() (err error) {
	if k.process, err = start(k.java("kafka.Kafka", "server.properties"), k.dir); err != nil {
		return err
	}
	return k.process.Await(func() error {
		if err := dialable(k.Address); err != nil {
			return err
		}
		return k.Admin(func(ctx context.Context, admin *kadm.Client) error {
			_, err := admin.ListTopics(ctx)
			return err
		})
	})
}

// Crash kills a real broker.
func (k *Kafka) Crash() { k.process.Stop(syscall.SIGKILL) }

// Close ends the broker and removes its files.
func (k *Kafka) Close() {
	if k.Fake != nil {
		k.Fake.Close()
		return
	}
	if k.process != nil {
		k.Crash()
	}
	k.Proxy.Close()
	_ = os.RemoveAll(k.dir)
}

// Admin runs work with a client of its own.
func (k *Kafka) Admin(work func(context.Context, *kadm.Client) error) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Address))
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	return work(ctx, kadm.NewClient(client))
}

// CreateTopic returns once the topic's partitions answer. Each setting is "name=value".
func (k *Kafka) CreateTopic(topic string, partitions int32, settings ...string) error {
	configs := map[string]*string{}
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		configs[name] = &value
	}
	err := k.Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.CreateTopic(ctx, partitions, 1, configs, topic)
		return err
	})
	if err != nil {
		return err
	}
	return testkit.Until(func() error {
		_, err := k.endOffsets(topic)
		return err
	})
}

// DeleteTopic returns once the controller has accepted the deletion.
func (k *Kafka) DeleteTopic(topic string) error {
	return k.Admin(func(ctx context.Context, client *kadm.Client) error {
		_, err := client.DeleteTopic(ctx, topic)
		return err
	})
}

// SetMessageLimit returns once the broker reports the topic's new max.message.bytes.
func (k *Kafka) SetMessageLimit(topic string, bytes int) error {
	const key = "max.message.bytes"
	return testkit.Until(func() error {
		return k.Admin(func(ctx context.Context, admin *kadm.Client) error {
			if _, err := admin.AlterTopicConfigs(ctx, []kadm.AlterConfig{{Name: key, Value: new(strconv.Itoa(bytes))}}, topic); err != nil {
				return err
			}
			described, err := admin.DescribeTopicConfigs(ctx, topic)
			if err == nil && !slices.ContainsFunc(described[0].Configs, func(c kadm.Config) bool { return c.Key == key && c.MaybeValue() == strconv.Itoa(bytes) }) {
				err = errors.New("the limit has not changed yet")
			}
			return err
		})
	})
}

// endOffsets leaves out the partitions that have never had a record.
func (k *Kafka) endOffsets(topic string) (ends map[int32]int64, err error) {
	err = k.Admin(func(ctx context.Context, admin *kadm.Client) error {
		listed, err := admin.ListEndOffsets(ctx, topic)
		if err != nil {
			return err
		}
		ends = map[int32]int64{}
		listed.Each(func(end kadm.ListedOffset) {
			if end.Offset > 0 {
				ends[end.Partition] = end.Offset
			}
		})
		return listed.Error()
	})
	return ends, err
}

// AwaitRecords returns once so many have been appended to the topic. It bears any wait while the number grows.
func (k *Kafka) AwaitRecords(topic string, least int) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Address))
	if err != nil {
		return err
	}
	defer client.Close()
	for count := 0; err == nil && count < least; {
		before := count
		err = testkit.Until(func() error {
			ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
			defer cancel()
			time.Sleep(50 * time.Millisecond) // Asking must cost the broker little.
			ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
			count = 0
			if ends.Each(func(end kadm.ListedOffset) { count += int(end.Offset) }); err == nil && count <= before {
				err = fmt.Errorf("topic %s has %d of %d records", topic, count, least)
			}
			return err
		})
	}
	return err
}

// Scan visits every committed record that the topic has now, in order within each partition.
func (k *Kafka) Scan(topic string, visit func(*kgo.Record)) error {
	var ends map[int32]int64
	err := testkit.Until(func() (err error) {
		ends, err = k.endOffsets(topic)
		return err
	})
	if err != nil {
		return err
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Address), kgo.ConsumeTopics(topic), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords())
	if err != nil {
		return err
	}
	defer client.Close()
	for len(ends) > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
		fetches := client.PollFetches(ctx)
		cancel()
		if err := fetches.Err(); err != nil {
			return fmt.Errorf("reading %s up to the offsets %v: %w", topic, ends, err)
		}
		for record := range fetches.RecordsAll() {
			if record.Offset < ends[record.Partition] && !record.Attrs.IsControl() {
				visit(record)
			}
			if record.Offset+1 >= ends[record.Partition] {
				delete(ends, record.Partition)
			}
		}
	}
	return nil
}

// Read returns what the topic has now.
func (k *Kafka) Read(topic string) ([]Message, error) {
	var messages []Message
	err := k.Scan(topic, func(record *kgo.Record) { messages = append(messages, KafkaMessage(record)) })
	return messages, err
}
