package producer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
)

// TopicOf implements relay.Compaction.
func (s *Sink) TopicOf(event *relay.Event) string {
	name, err := s.Topic.Append(nil, event)
	if err != nil {
		return ""
	}
	return string(name)
}

// MayWrite implements relay.Compaction.
func (s *Sink) MayWrite(topic string) bool { return s.Topic.Pattern().MatchString(topic) }

// Brokers implements relay.Compaction.
func (s *Sink) Brokers() []string { return s.Seeds }

// ClusterID implements relay.Compaction.
func (s *Sink) ClusterID(ctx context.Context, timeout time.Duration) string {
	cluster, err := s.inspect(ctx, timeout)
	if err != nil {
		return ""
	}
	defer cluster.client.Close()
	if cluster.id == nil {
		return ""
	}
	return *cluster.id
}

// Policies implements relay.Compaction.
func (s *Sink) Policies(ctx context.Context, timeout time.Duration) (policies relay.TopicPolicies, err error) {
	cluster, err := s.inspect(ctx, timeout)
	if err != nil {
		return policies, err
	}
	defer cluster.client.Close()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	topics, err := s.writableTopics(ctx, cluster.client)
	if err != nil {
		return policies, explain(err)
	}
	if policies.Existing, err = topicPolicies(ctx, cluster.client, topics); err != nil {
		return policies, explain(err)
	}
	if _, fixed := s.Topic.Literal(); fixed && len(topics) == 1 {
		return policies, nil
	}
	cluster.readSettings(ctx, int(cluster.brokers[0].NodeID))
	if s.mayCreateTopics(cluster) && strings.Contains(cluster.settings["log.cleanup.policy"], "compact") {
		policies.New = relay.Compacted
	}
	return policies, nil
}

// writableTopics lists the existing topics that the sink's topic or template names.
func (s *Sink) writableTopics(ctx context.Context, client *kgo.Client) (names []string, _ error) {
	var asked []kmsg.MetadataRequestTopic
	if name, fixed := s.Topic.Literal(); fixed {
		asked = []kmsg.MetadataRequestTopic{{Topic: &name}}
	}
	reply, err := metadataRequest(asked).RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	isEventTopic := s.eventTopicMatcher()
	for _, found := range reply.Topics {
		missing := isOneOf(kerr.ErrorForCode(found.ErrorCode), kerr.UnknownTopicOrPartition, kerr.TopicAuthorizationFailed)
		if !missing && isEventTopic(found) {
			names = append(names, *found.Topic)
		}
	}
	return names, nil
}

func topicPolicies(ctx context.Context, client *kgo.Client, topics []string) (map[string]relay.TopicPolicy, error) {
	policies := map[string]relay.TopicPolicy{}
	if len(topics) == 0 {
		return policies, nil
	}
	request := kmsg.NewPtrDescribeConfigsRequest()
	for _, name := range topics {
		policies[name] = relay.PolicyUnreadable
		request.Resources = append(request.Resources, kmsg.DescribeConfigsRequestResource{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: name, ConfigNames: []string{cleanupPolicy},
		})
	}
	reply, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	for _, resource := range reply.Resources {
		err := kerr.ErrorForCode(resource.ErrorCode)
		if errors.Is(err, kerr.TopicAuthorizationFailed) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("topic %s: %w", resource.ResourceName, err)
		}
		policies[resource.ResourceName] = relay.NotCompacted
		if settingsOf(resource).compacted() {
			policies[resource.ResourceName] = relay.Compacted
		}
	}
	return policies, nil
}
