package testbed

import (
	"bytes"
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/eventbridge"
	bustypes "github.com/aws/aws-sdk-go-v2/service/eventbridge/types"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	queuetypes "github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func clientConfig(t testing.TB, endpoint string) aws.Config {
	config := testkit.Must(awsx.Load(t.Context(), awsx.Options{Region: "us-east-1"}))(t)
	config.BaseEndpoint = &endpoint
	return config
}

func queueARN(t testing.TB, client *sqs.Client, url string) *string {
	reply := testkit.Must(client.GetQueueAttributes(t.Context(), &sqs.GetQueueAttributesInput{QueueUrl: &url, AttributeNames: []queuetypes.QueueAttributeName{"QueueArn"}}))(t)
	return new(reply.Attributes["QueueArn"])
}

// NewTopic creates an SNS topic, FIFO if the suffix says so, and a like queue that gets its messages raw.
func (s *SQS) NewTopic(t testing.TB, suffix string) (arn, queueURL string) {
	t.Helper()
	name, client := Name(t)+suffix, sns.NewFromConfig(clientConfig(t, s.Endpoint))
	queueURL = testkit.Must(s.CreateQueue(name))(t)
	input := &sns.CreateTopicInput{Name: &name}
	if strings.HasSuffix(name, ".fifo") {
		input.Attributes = map[string]string{"FifoTopic": "true"}
	}
	topic := testkit.Must(client.CreateTopic(t.Context(), input))(t)
	testkit.Must(client.Subscribe(t.Context(), &sns.SubscribeInput{
		TopicArn: topic.TopicArn, Protocol: new("sqs"), Endpoint: queueARN(t, s.client, queueURL), Attributes: map[string]string{"RawMessageDelivery": "true"},
	}))(t)
	return *topic.TopicArn, queueURL
}

// NewBus creates an EventBridge bus with one rule. The function consumes the envelopes that the rule has matched.
func (m *Moto) NewBus(t testing.TB, pattern string) (name string, read func() ([]Message, error)) {
	t.Helper()
	name, config := Name(t), clientConfig(t, m.Endpoint)
	buses, queues := eventbridge.NewFromConfig(config), sqs.NewFromConfig(config)
	queueURL := *testkit.Must(queues.CreateQueue(t.Context(), &sqs.CreateQueueInput{QueueName: &name}))(t).QueueUrl
	testkit.Must(buses.CreateEventBus(t.Context(), &eventbridge.CreateEventBusInput{Name: &name}))(t)
	testkit.Must(buses.PutRule(t.Context(), &eventbridge.PutRuleInput{Name: &name, EventBusName: &name, EventPattern: &pattern}))(t)
	targets := []bustypes.Target{{Id: new("queue"), Arn: queueARN(t, queues, queueURL)}}
	testkit.Must(buses.PutTargets(t.Context(), &eventbridge.PutTargetsInput{Rule: &name, EventBusName: &name, Targets: targets}))(t)
	return name, func() ([]Message, error) {
		deliveries, err := consume(queues, queueURL)
		if err != nil {
			return nil, err
		}
		// moto spaces and escapes the JSON in its own way.
		var lines bytes.Buffer
		encoder := json.NewEncoder(&lines)
		encoder.SetEscapeHTML(false)
		for _, delivery := range deliveries {
			var event struct{ Detail any }
			if err := json.Unmarshal(delivery.Body, &event); err != nil {
				return nil, err
			}
			_ = encoder.Encode(event.Detail) // What was decoded encodes.
		}
		return EnvelopeMessages(lines.String())
	}
}

// Records returns all that a stream holds, shard by shard in the order of their making.
func (k *Kinesalite) Records(stream string) (records []types.Record, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	shards, err := k.Client.ListShards(ctx, &kinesis.ListShardsInput{StreamName: &stream})
	if err != nil {
		return nil, err
	}
	for _, shard := range shards.Shards {
		start, err := k.Client.GetShardIterator(ctx, &kinesis.GetShardIteratorInput{StreamName: &stream, ShardId: shard.ShardId, ShardIteratorType: types.ShardIteratorTypeTrimHorizon})
		if err != nil {
			return nil, err
		}
		for iterator := start.ShardIterator; iterator != nil; {
			page, err := k.Client.GetRecords(ctx, &kinesis.GetRecordsInput{ShardIterator: iterator})
			if err != nil {
				return nil, err
			}
			if records, iterator = append(records, page.Records...), page.NextShardIterator; len(page.Records) == 0 {
				break
			}
		}
	}
	return records, nil
}

// Read decodes Records as envelopes.
func (k *Kinesalite) Read(stream string) ([]Message, error) {
	records, err := k.Records(stream)
	if err != nil {
		return nil, err
	}
	var lines strings.Builder
	for _, record := range records {
		lines.WriteString(string(record.Data) + "\n")
	}
	return EnvelopeMessages(lines.String())
}
