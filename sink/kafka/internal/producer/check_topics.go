package producer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// maxCheckedTopics keeps a template that matches a whole cluster from burying the report.
const maxCheckedTopics = 20

func (c *checker) topic(ctx context.Context, name string) (topicMetadata, error) {
	found, err := onlyTopic(metadataRequest([]kmsg.MetadataRequestTopic{{Topic: &name}}).RequestWith(ctx, c.cluster.client))
	if err != nil {
		return found, explain(fmt.Errorf("topic %s: %w", name, err))
	}
	found.Topic = &name
	return found, nil
}

func (c *checker) fixedTopic(ctx context.Context, name string) {
	found, err := c.topic(ctx, name)
	switch {
	case errors.Is(err, kerr.UnknownTopicOrPartition) && c.sink.mayCreateTopics(c.cluster):
		c.report.Warn("topic", "topic %s does not exist, so relay will ask the broker for one with the broker's defaults; "+
			"create it with the partitions and replicas that it needs", name)
	case !c.report.Failed("topic", err):
		c.eventTopic(ctx, found, c.report.Fail)
	}
}

// templatedTopics only warns, since a topic that matches may be none that an event names.
func (c *checker) templatedTopics(ctx context.Context) {
	reply, err := metadataRequest(nil).RequestWith(ctx, c.cluster.client)
	if c.report.Failed("topic", err) {
		return
	}
	isEventTopic := c.sink.eventTopicMatcher()
	topics := slices.DeleteFunc(reply.Topics, func(t topicMetadata) bool { return t.ErrorCode != 0 || !isEventTopic(t) })
	slices.SortFunc(topics, func(a, b topicMetadata) int { return strings.Compare(*a.Topic, *b.Topic) })
	for _, found := range topics[:min(len(topics), maxCheckedTopics)] {
		c.eventTopic(ctx, found, c.report.Warn)
	}
	switch {
	case len(topics) > maxCheckedTopics:
		c.report.Skip("topic", "%d more topics match the template", len(topics)-maxCheckedTopics)
	case len(topics) == 0 && c.sink.mayCreateTopics(c.cluster):
		c.report.Warn("topic", "no topic matches the template, so relay will ask the broker for each with the broker's defaults; "+
			"create them with the partitions and replicas that they need")
	case len(topics) == 0:
		c.report.Warn("topic", "no topic matches the template and none will be created, so every event will be rejected; "+
			"create the topics, or correct the sink's topic")
	}
}

// reportFunc is a Report's Fail or Warn.
type reportFunc func(check, format string, arguments ...any)

func (c *checker) eventTopic(ctx context.Context, found topicMetadata, fail reportFunc) {
	config := readSettings(ctx, c.cluster.client, kmsg.ConfigResourceTypeTopic, *found.Topic)
	c.writable(found, config, fail, "topic", kmsg.ACLOperationWrite)
	if config.compacted() {
		c.report.Warn("compaction", "topic %s is compacted, so Kafka drops all but each aggregate's last event; "+
			"set cleanup.policy=delete, unless every event carries the whole state", *found.Topic)
	}
}

func (c *checker) tokenTopic(ctx context.Context) {
	const check = "transactions_topic"
	name := c.sink.TokenTopic
	found, err := c.topic(ctx, name)
	switch {
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		c.report.Warn(check, "topic %s, which exactly_once needs, does not exist yet; "+
			"run `relay init` with the permission to create it, or create it with cleanup.policy=compact", name)
	case !c.report.Failed(check, err):
		config := readSettings(ctx, c.cluster.client, kmsg.ConfigResourceTypeTopic, name)
		c.writable(found, config, c.report.Fail, check, kmsg.ACLOperationWrite, kmsg.ACLOperationRead)
		if strings.Contains(config[cleanupPolicy], "delete") {
			c.report.Warn(check, "topic %s deletes old records, so a transaction can be sent twice after a long outage; "+
				"set cleanup.policy=compact", name)
		}
	}
}

// writable checks whether a write to the topic would be accepted.
func (c *checker) writable(found topicMetadata, config settings, fail reportFunc, check string, privileges ...kmsg.ACLOperation) {
	name := *found.Topic
	replicas, leaderless, underMinISR := math.MaxInt, 0, 0
	for _, partition := range found.Partitions {
		replicas = min(replicas, len(partition.Replicas))
		if partition.Leader < 0 {
			leaderless++
		} else if len(partition.ISR) < min(config.number(minInSync), len(partition.Replicas)) {
			underMinISR++
		}
	}
	// An old broker reports no privileges, and leaves the lowest number there.
	denied := slices.IndexFunc(privileges, func(privilege kmsg.ACLOperation) bool {
		return found.AuthorizedOperations > 0 && found.AuthorizedOperations&(1<<privilege) == 0
	})
	switch {
	case denied >= 0:
		fail(check, "relay's principal lacks the permission %s on topic %s; add that ACL", privileges[denied], name)
	case leaderless > 0:
		fail(check, "topic %s has no leader for %d of its partitions; bring their brokers back", name, leaderless)
	case underMinISR > 0:
		fail(check, "topic %s has fewer than min.insync.replicas in sync for %d of its partitions, which refuse writes; "+
			"bring their brokers back", name, underMinISR)
	default:
		c.report.Pass(check, "%s takes writes (partitions: %d, replicas: %d)", name, len(found.Partitions), replicas)
	}
	c.durable(name, config, replicas)
}

// durable checks whether an acknowledged write to the topic would survive the loss of a broker.
func (c *checker) durable(name string, config settings, replicas int) {
	needed := config.number(minInSync)
	switch {
	case config == nil:
		c.report.Warn("topic_settings", "relay may not read the settings of topic %s, "+
			"so it guesses the size limit and cannot judge min.insync.replicas; allow DescribeConfigs on it", name)
	case needed == 0 && replicas >= 2:
		c.report.Skip("min_insync_replicas", "the broker reports no min.insync.replicas for topic %s; "+
			"Redpanda, for one, waits for a majority of replicas instead", name)
	case needed == 1 && replicas >= leastGuardedReplicas:
		c.report.Pass("min_insync_replicas", "%s has min.insync.replicas=1, so relay itself waits until 2 brokers have each write", name)
	case min(needed, replicas) < 2:
		c.report.Warn("min_insync_replicas", lowReplicasAdvice, name)
	default:
		c.report.Pass("min_insync_replicas", "%s acknowledges a write once %d brokers have it", name, min(needed, replicas))
	}
	if config["unclean.leader.election.enable"] == "true" {
		c.report.Warn("unclean_election", "topic %s lets a replica that is behind become its leader, which loses acknowledged events; "+
			"set unclean.leader.election.enable=false", name)
	}
}
