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

// mostExamined keeps a template that matches a whole cluster from burying the report.
const mostExamined = 20

type topic = kmsg.MetadataResponseTopic

func (e *examiner) topic(ctx context.Context, name string) (topic, error) {
	reply, err := metadataRequest([]kmsg.MetadataRequestTopic{{Topic: &name}}).RequestWith(ctx, e.client)
	if err == nil && len(reply.Topics) != 1 {
		err = errors.New("the broker's reply does not describe it")
	}
	if err == nil {
		err = kerr.ErrorForCode(reply.Topics[0].ErrorCode)
	}
	if err != nil {
		return topic{}, explain(fmt.Errorf("topic %s: %w", name, err))
	}
	reply.Topics[0].Topic = &name
	return reply.Topics[0], nil
}

// mayCreate is true if the broker's setting cannot be read.
func (e *examiner) mayCreate() bool {
	return e.sink.CreateTopics && e.settings["auto.create.topics.enable"] != "false"
}

func (e *examiner) fixedTopic(ctx context.Context, name string) {
	switch found, err := e.topic(ctx, name); {
	case errors.Is(err, kerr.UnknownTopicOrPartition) && e.mayCreate():
		e.Warn("topic", "topic %s does not exist, so relay will ask the broker for one with the broker's defaults; create it with the partitions and replicas that it needs", name)
	case !e.Failed("topic", err):
		e.eventTopic(ctx, found, e.Fail)
	}
}

// templatedTopics only warns, since a topic that matches may be none that an event names.
func (e *examiner) templatedTopics(ctx context.Context) {
	reply, err := metadataRequest(nil).RequestWith(ctx, e.client)
	if e.Failed("topic", err) {
		return
	}
	pattern := e.sink.Topic.Pattern()
	topics := slices.DeleteFunc(reply.Topics, func(t topic) bool {
		return t.Topic == nil || t.IsInternal || t.ErrorCode != 0 || *t.Topic == e.sink.TokenTopic || !pattern.MatchString(*t.Topic)
	})
	slices.SortFunc(topics, func(a, b topic) int { return strings.Compare(*a.Topic, *b.Topic) })
	for _, found := range topics[:min(len(topics), mostExamined)] {
		e.eventTopic(ctx, found, e.Warn)
	}
	switch {
	case len(topics) > mostExamined:
		e.Skip("topic", "%d more topics match the template", len(topics)-mostExamined)
	case len(topics) == 0 && e.mayCreate():
		e.Warn("topic", "no topic matches the template, so relay will ask the broker for each with the broker's defaults; create them with the partitions and replicas that they need")
	case len(topics) == 0:
		e.Warn("topic", "no topic matches the template and none will be created, so every event will be rejected; create the topics, or correct the sink's topic")
	}
}

type complaint func(check, format string, arguments ...any)

func (e *examiner) eventTopic(ctx context.Context, found topic, fail complaint) {
	config := e.describe(ctx, kmsg.ConfigResourceTypeTopic, *found.Topic)
	e.writable(found, config, fail, "topic", kmsg.ACLOperationWrite)
	if strings.Contains(config["cleanup.policy"], "compact") {
		e.Warn("compaction", "topic %s is compacted, so Kafka drops all but each aggregate's last event; set cleanup.policy=delete, unless every event carries the whole state", *found.Topic)
	}
}

func (e *examiner) tokenTopic(ctx context.Context) {
	const check = "transactions_topic"
	name := e.sink.TokenTopic
	switch found, err := e.topic(ctx, name); {
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		e.Warn(check, "topic %s, which exactly_once needs, does not exist yet; run `relay init` with the right to create it, or create it with cleanup.policy=compact", name)
	case !e.Failed(check, err):
		config := e.describe(ctx, kmsg.ConfigResourceTypeTopic, name)
		e.writable(found, config, e.Fail, check, kmsg.ACLOperationWrite, kmsg.ACLOperationRead)
		if strings.Contains(config["cleanup.policy"], "delete") {
			e.Warn(check, "topic %s deletes old records, so a transaction can be sent twice after a long outage; set cleanup.policy=compact", name)
		}
	}
}

// writable judges whether a write to the topic would be accepted, and would last.
func (e *examiner) writable(found topic, config settings, fail complaint, check string, rights ...kmsg.ACLOperation) {
	name, needed := *found.Topic, config.number("min.insync.replicas")
	replicas, leaderless, thin := math.MaxInt, 0, 0
	for _, partition := range found.Partitions {
		if replicas = min(replicas, len(partition.Replicas)); partition.Leader < 0 {
			leaderless++
		} else if len(partition.ISR) < min(needed, len(partition.Replicas)) {
			thin++
		}
	}
	// An old broker says nothing of rights, and leaves the lowest number there.
	denied := slices.IndexFunc(rights, func(right kmsg.ACLOperation) bool {
		return found.AuthorizedOperations > 0 && found.AuthorizedOperations&(1<<right) == 0
	})
	switch {
	case denied >= 0:
		fail(check, "relay's principal lacks the right %s on topic %s; add that ACL", rights[denied], name)
	case leaderless > 0:
		fail(check, "topic %s has no leader for %d of its partitions; bring their brokers back", name, leaderless)
	case thin > 0:
		fail(check, "topic %s has fewer than min.insync.replicas in sync for %d of its partitions, which refuse writes; bring their brokers back", name, thin)
	default:
		e.Pass(check, "%s takes writes (partitions: %d, replicas: %d)", name, len(found.Partitions), replicas)
	}
	switch {
	case config == nil:
		e.Warn("topic_settings", "relay may not read the settings of topic %s, so it guesses the size limit and cannot judge min.insync.replicas; allow DescribeConfigs on it", name)
	case needed == 0 && replicas >= 2:
		e.Skip("min_insync_replicas", "the broker reports no min.insync.replicas for topic %s; Redpanda, for one, waits for a majority of replicas instead", name)
	case needed == 1 && replicas >= leastGuardedReplicas:
		e.Pass("min_insync_replicas", "%s has min.insync.replicas=1, so relay itself waits until 2 brokers have each write", name)
	case min(needed, replicas) < 2:
		e.Warn("min_insync_replicas", lowReplicasAdvice, name)
	default:
		e.Pass("min_insync_replicas", "%s acknowledges a write once %d brokers have it", name, min(needed, replicas))
	}
	if config["unclean.leader.election.enable"] == "true" {
		e.Warn("unclean_election", "topic %s lets a replica that is behind become its leader, which loses acknowledged events; set unclean.leader.election.enable=false", name)
	}
}
