package producer

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// cluster is a connection that only reads. Connect would create topics, and take a transactional id.
type cluster struct {
	client *kgo.Client
	// id is nil if the cluster does not report one.
	id      *string
	brokers []kmsg.MetadataResponseBroker
	// settings are those of one broker, after readSettings.
	settings settings
	// loginWithoutTLS names the SASL mechanism, if there is one and the connection is not encrypted.
	loginWithoutTLS string
}

// inspect returns a cluster with at least one broker. The caller closes its client.
func (s *Sink) inspect(ctx context.Context, timeout time.Duration) (*cluster, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	connection, loginWithoutTLS, err := s.connectionOptions(ctx, timeout, new(gate))
	if err != nil {
		return nil, err
	}
	client, err := kgo.NewClient(append(connection, kgo.RequestRetries(0))...)
	if err != nil {
		return nil, err
	}
	// The client would prefer the brokers that it has discovered, whose addresses may be wrong.
	var reply *kmsg.MetadataResponse
	for _, seed := range client.SeedBrokers() {
		if reply, err = metadataRequest([]kmsg.MetadataRequestTopic{}).RequestWith(ctx, seed); err == nil {
			break
		}
	}
	if deadline, _ := ctx.Deadline(); err != nil && (isTimeout(err) || !time.Now().Before(deadline)) {
		err = errors.New("no answer in time")
	} else if err == nil && len(reply.Brokers) == 0 {
		err = errors.New("it lists no broker")
	}
	if err != nil {
		client.Close()
		return nil, s.cannotConnect(err)
	}
	return &cluster{client: client, id: reply.ClusterID, brokers: reply.Brokers, loginWithoutTLS: loginWithoutTLS}, nil
}

func (s *Sink) cannotConnect(err error) error {
	return explain(fmt.Errorf("cannot connect to Kafka at %s: %w", strings.Join(s.Seeds, ","), err))
}

func (c *cluster) readSettings(ctx context.Context, broker int) {
	c.settings = readSettings(ctx, c.client, kmsg.ConfigResourceTypeBroker, strconv.Itoa(broker))
}

// mayCreateTopics assumes that the broker is willing if its settings cannot be read.
func (s *Sink) mayCreateTopics(c *cluster) bool {
	return s.CreateTopics && c.settings["auto.create.topics.enable"] != "false"
}

type topicMetadata = kmsg.MetadataResponseTopic

// eventTopicMatcher returns a test of whether the sink could send events to a topic.
func (s *Sink) eventTopicMatcher() func(topicMetadata) bool {
	pattern := s.Topic.Pattern()
	return func(t topicMetadata) bool {
		return t.Topic != nil && !t.IsInternal && *t.Topic != s.TokenTopic && pattern.MatchString(*t.Topic)
	}
}

// metadataRequest creates no topic. Nil asks for all of them.
func metadataRequest(topics []kmsg.MetadataRequestTopic) *kmsg.MetadataRequest {
	return &kmsg.MetadataRequest{Topics: topics, IncludeTopicAuthorizedOperations: true}
}

// onlyTopic reads the reply to a metadata request for one topic.
func onlyTopic(reply *kmsg.MetadataResponse, err error) (topicMetadata, error) {
	if err != nil {
		return topicMetadata{}, err
	}
	if len(reply.Topics) != 1 {
		return topicMetadata{}, errors.New("the broker's reply does not describe it")
	}
	return reply.Topics[0], kerr.ErrorForCode(reply.Topics[0].ErrorCode)
}

// The topic settings that relay reads.
const (
	cleanupPolicy  = "cleanup.policy"
	maxMessageSize = "max.message.bytes"
	minInSync      = "min.insync.replicas"
)

// settings are a broker's or a topic's, or nil if they could not be read.
type settings map[string]string

// readSettings reads the named settings, or all if none is named. That takes a privilege of its own, which relay can do without.
func readSettings(ctx context.Context, client *kgo.Client, kind kmsg.ConfigResourceType, resource string, names ...string) settings {
	request := kmsg.NewPtrDescribeConfigsRequest()
	request.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kind, ResourceName: resource, ConfigNames: names}}
	reply, err := request.RequestWith(ctx, anyBroker{client})
	if err != nil || len(reply.Resources) != 1 || reply.Resources[0].ErrorCode != 0 {
		return nil
	}
	return settingsOf(reply.Resources[0])
}

func settingsOf(resource kmsg.DescribeConfigsResponseResource) settings {
	found := settings{}
	for _, setting := range resource.Configs {
		if setting.Value != nil {
			found[setting.Name] = *setting.Value
		}
	}
	return found
}

// number is 0 for a setting that is unknown.
func (s settings) number(name string) int {
	value, _ := strconv.Atoi(s[name])
	return value
}

func (s settings) compacted() bool { return strings.Contains(s[cleanupPolicy], "compact") }
