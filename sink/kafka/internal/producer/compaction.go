package producer

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
)

var _ relay.Compaction = (*Sink)(nil)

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

// ClusterID is empty if the cluster does not answer.
func (s *Sink) ClusterID(ctx context.Context, timeout time.Duration) string {
	e := &examiner{sink: s}
	if _, err := e.dial(ctx, relay.WriteOptions{Timeout: timeout}); err != nil {
		return ""
	}
	defer e.client.Close()
	if e.cluster.ClusterID == nil {
		return ""
	}
	return *e.cluster.ClusterID
}

// Policies implements relay.Compaction.
func (s *Sink) Policies(ctx context.Context, timeout time.Duration) (policies relay.TopicPolicies, err error) {
	e := &examiner{sink: s}
	if _, err := e.dial(ctx, relay.WriteOptions{Timeout: timeout}); err != nil {
		return policies, err
	}
	defer e.client.Close()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	topics, err := e.writableTopics(ctx)
	if err != nil {
		return policies, explain(err)
	}
	if policies.Existing, err = e.topicPolicies(ctx, topics); err != nil {
		return policies, explain(err)
	}
	if _, fixed := s.Topic.Literal(); fixed && len(topics) == 1 {
		return policies, nil
	}
	e.settings = e.describe(ctx, kmsg.ConfigResourceTypeBroker, strconv.Itoa(int(e.cluster.Brokers[0].NodeID)))
	if e.mayCreate() && strings.Contains(e.settings["log.cleanup.policy"], "compact") {
		policies.New = relay.Compacted
	}
	return policies, nil
}

// writableTopics lists the existing topics that the sink's topic or template names.
func (e *examiner) writableTopics(ctx context.Context) (names []string, _ error) {
	var asked []kmsg.MetadataRequestTopic
	if name, fixed := e.sink.Topic.Literal(); fixed {
		asked = []kmsg.MetadataRequestTopic{{Topic: &name}}
	}
	reply, err := metadataRequest(asked).RequestWith(ctx, e.client)
	if err != nil {
		return nil, err
	}
	pattern := e.sink.Topic.Pattern()
	for _, found := range reply.Topics {
		missing := isOneOf(kerr.ErrorForCode(found.ErrorCode), kerr.UnknownTopicOrPartition, kerr.TopicAuthorizationFailed)
		if !missing && found.Topic != nil && !found.IsInternal && *found.Topic != e.sink.TokenTopic && pattern.MatchString(*found.Topic) {
			names = append(names, *found.Topic)
		}
	}
	return names, nil
}

func (e *examiner) topicPolicies(ctx context.Context, topics []string) (map[string]relay.TopicPolicy, error) {
	const key = "cleanup.policy"
	policies, request := map[string]relay.TopicPolicy{}, kmsg.NewPtrDescribeConfigsRequest()
	if len(topics) == 0 {
		return policies, nil
	}
	for _, name := range topics {
		policies[name] = relay.PolicyUnreadable
		request.Resources = append(request.Resources, kmsg.DescribeConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: name, ConfigNames: []string{key}})
	}
	reply, err := request.RequestWith(ctx, e.client)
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
		for _, setting := range resource.Configs {
			if setting.Name == key && setting.Value != nil && strings.Contains(*setting.Value, "compact") {
				policies[resource.ResourceName] = relay.Compacted
			}
		}
	}
	return policies, nil
}
