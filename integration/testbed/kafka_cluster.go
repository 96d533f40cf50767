package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay/internal/testkit"
)

const clusterSize = 3

// KafkaCluster is three real brokers, each also a controller. It keeps every acknowledged record while one is down.
type KafkaCluster struct {
	// Brokers are in the order of their ids, from 0.
	Brokers []*Kafka
	// Networks has, for each client, a proxy to each broker. A client that enters by one of its own is told only of those.
	Networks [][]*Proxy
}

const clusterSettings = `process.roles=broker,controller
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
log.dirs=data
auto.create.topics.enable=false
default.replication.factor=3
min.insync.replicas=2
offsets.topic.num.partitions=1
transaction.state.log.num.partitions=3
broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
replica.fetch.backoff.ms=200
log.cleaner.dedupe.buffer.size=8000000
log.index.size.max.bytes=1000000
num.network.threads=1
num.io.threads=4
`

// StartKafkaCluster gives each of so many clients a network that can fail by itself.
func StartKafkaCluster(clients int) (*KafkaCluster, error) {
	libraries, err := kafkaLibraries()
	if err != nil {
		return nil, err
	}
	c := &KafkaCluster{Networks: make([][]*Proxy, clients)}
	if err = c.configure(libraries); err == nil {
		// No broker is ready until most of them run.
		var starting errgroup.Group
		for _, broker := range c.Brokers {
			starting.Go(func() error {
				if err := runToEnd(broker.java("kafka.tools.StorageTool", "format", "-t", "cmVsYXktdGVzdGJlZC0wMw", "-c", "server.properties")); err != nil {
					return err
				}
				return broker.Start()
			})
		}
		err = starting.Wait()
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *KafkaCluster) configure(libraries string) error {
	var controllers, voters []string
	for id := range clusterSize {
		controllers = append(controllers, Loopback(FreePort()))
		voters = append(voters, fmt.Sprintf("%d@%s", id, controllers[id]))
	}
	for id, controller := range controllers {
		dir, err := os.MkdirTemp("", "relay-kafka-")
		if err != nil {
			return err
		}
		broker := &Kafka{Address: Loopback(FreePort()), libraries: libraries, javaFlags: append([]string{"-Xmx320m"}, frugalJava...), dir: dir}
		c.Brokers = append(c.Brokers, broker)
		listeners := fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s", broker.Address, controller)
		advertised, protocols := listeners, "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT"
		for client := range c.Networks {
			port := FreePort()
			proxy, err := StartProxy(port)
			if err != nil {
				return err
			}
			c.Networks[client] = append(c.Networks[client], proxy)
			listeners += fmt.Sprintf(",CLIENT%d://%s", client, Loopback(port))
			advertised += fmt.Sprintf(",CLIENT%d://%s", client, Loopback(proxy.Port))
			protocols += fmt.Sprintf(",CLIENT%d:PLAINTEXT", client)
		}
		settings := clusterSettings + fmt.Sprintf("node.id=%d\ncontroller.quorum.voters=%s\nlisteners=%s\nadvertised.listeners=%s\nlistener.security.protocol.map=%s\n",
			id, strings.Join(voters, ","), listeners, advertised, protocols)
		if err := os.WriteFile(filepath.Join(dir, "server.properties"), []byte(settings), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// CreateTopics puts a replica of each partition on every broker.
func (c *KafkaCluster) CreateTopics(partitions int32, topics ...string) error {
	return c.Brokers[0].Admin(func(ctx context.Context, admin *kadm.Client) error {
		if err := awaitBrokers(ctx, admin); err != nil {
			return err
		}
		created, err := admin.CreateTopics(ctx, partitions, clusterSize, nil, topics...)
		if err != nil {
			return err
		}
		return created.Error()
	})
}

func awaitBrokers(ctx context.Context, admin *kadm.Client) error {
	return testkit.Until(func() error {
		brokers, err := admin.ListBrokers(ctx)
		if err == nil && len(brokers) < clusterSize {
			err = fmt.Errorf("only %d brokers have joined", len(brokers))
		}
		return err
	})
}

// CreateTopicOn takes the ids of each partition's brokers, with the leader first. It returns once the partitions answer.
func (c *KafkaCluster) CreateTopicOn(topic string, replicas ...[]int32) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(c.Brokers[0].Address))
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	if err := awaitBrokers(ctx, kadm.NewClient(client)); err != nil {
		return err
	}
	wanted := kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: -1, ReplicationFactor: -1}
	for partition, brokers := range replicas {
		wanted.ReplicaAssignment = append(wanted.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: int32(partition), Replicas: brokers})
	}
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = append(request.Topics, wanted)
	reply, err := request.RequestWith(ctx, client)
	if err == nil {
		err = kerr.ErrorForCode(reply.Topics[0].ErrorCode)
	}
	if err != nil {
		return err
	}
	return testkit.Until(func() error {
		_, err := c.Brokers[0].endOffsets(topic)
		return err
	})
}

// Leader returns the id of the broker that leads a partition.
func (c *KafkaCluster) Leader(topic string, partition int32) (id int, err error) {
	err = c.Brokers[0].Admin(func(ctx context.Context, admin *kadm.Client) error {
		topics, err := admin.ListTopics(ctx, topic)
		found, listed := topics[topic].Partitions[partition]
		if id = int(found.Leader); err == nil && (!listed || id < 0) {
			err = fmt.Errorf("partition %d of %s has no leader", partition, topic)
		}
		return err
	})
	return id, err
}

// InSync returns nil if every replica of every partition is in sync.
func (c *KafkaCluster) InSync() error {
	return c.Brokers[0].Admin(func(ctx context.Context, admin *kadm.Client) error {
		topics, err := admin.ListTopicsWithInternal(ctx)
		topics.EachPartition(func(partition kadm.PartitionDetail) {
			if len(partition.ISR) < len(partition.Replicas) {
				err = fmt.Errorf("partition %d of %s is in sync only on %v", partition.Partition, partition.Topic, partition.ISR)
			}
		})
		return err
	})
}

// RestoreLeaders hands each partition back to its first leader, where that is in sync.
func (c *KafkaCluster) RestoreLeaders() error {
	return c.Brokers[0].Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.ElectLeaders(ctx, kadm.ElectPreferredReplica, nil)
		return err
	})
}

// SaveLogs copies the log of every run of each broker into dir.
func (c *KafkaCluster) SaveLogs(dir string) error {
	for id, broker := range c.Brokers {
		if err := saveLogs(broker.dir, filepath.Join(dir, fmt.Sprintf("kafka-%d.log", id))); err != nil {
			return err
		}
	}
	return nil
}

// Close ends the brokers and removes their files.
func (c *KafkaCluster) Close() {
	for _, network := range c.Networks {
		for _, proxy := range network {
			proxy.Close()
		}
	}
	for _, broker := range c.Brokers {
		if broker.process != nil {
			broker.Crash()
		}
		_ = os.RemoveAll(broker.dir)
	}
}
