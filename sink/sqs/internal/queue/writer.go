// Package queue implements the SQS sink.
package queue

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/awssink"
)

const (
	maxEntries     = 10
	maxRequestSize = 1 << 20
)

// Sink implements relay.Sink.
type Sink struct {
	Queue awssink.Destination
	FIFO  bool
	// FallbackEndpoint is used if neither the config nor the environment gives an endpoint.
	FallbackEndpoint string
}

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.Queue.Format.NeedsTypedChanges()}
}

// Connect proves that the queue exists and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, encoder, err := s.Queue.Load(ctx, options)
	if err != nil {
		return nil, err
	}
	q := &queue{url: s.Queue.Name, messages: awssink.Builder{Kind: s.Queue.Kind, FIFO: s.FIFO, Scope: options.Scope}}
	q.messages.MaxSize.Store(maxRequestSize)
	q.client = sqs.NewFromConfig(config, func(client *sqs.Options) {
		awsx.SetEndpoint(&client.BaseEndpoint, cmp.Or(s.Queue.Endpoint, aws.ToString(client.BaseEndpoint), s.FallbackEndpoint))
	})
	settings, err := s.Queue.WatchSizeLimit(ctx, options, q.readLimit,
		"may not read the queue's size limit, so assuming 1 MiB; allow sqs:GetQueueAttributes")
	if err != nil {
		return nil, err
	}
	if !s.FIFO {
		options.Warn("unordered_queue", "a standard queue keeps no order and drops no repeats; use a .fifo queue if consumers need either")
	}
	return &awssink.Writer[entry]{API: q, Destination: s.Queue, Encoder: encoder, Settings: settings}, nil
}

type entry = types.SendMessageBatchRequestEntry

// queue implements awssink.API.
type queue struct {
	url      string
	client   *sqs.Client
	messages awssink.Builder
}

func (q *queue) readLimit(ctx context.Context) error {
	const name = types.QueueAttributeNameMaximumMessageSize
	input := &sqs.GetQueueAttributesInput{QueueUrl: &q.url, AttributeNames: []types.QueueAttributeName{name}}
	reply, err := q.client.GetQueueAttributes(ctx, input)
	if err != nil {
		return err
	}
	if size, err := strconv.ParseInt(reply.Attributes[string(name)], 10, 64); err == nil && size > 0 {
		q.messages.MaxSize.Store(min(size, maxRequestSize))
	}
	return nil
}

// Limits are not Serial: SQS may store an entry after refusing the one before it.
func (q *queue) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: maxRequestSize, GroupByID: true}
}

func (q *queue) NewEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	message, size, err := q.messages.Build(event, encoded)
	return entry{
		MessageBody: &message.Body, MessageGroupId: message.GroupID, MessageDeduplicationId: message.DeduplicationID,
		MessageAttributes: awssink.AttributeMap(message, func(dataType, text *string) types.MessageAttributeValue {
			return types.MessageAttributeValue{DataType: dataType, StringValue: text}
		}),
	}, size, err
}

func (q *queue) Send(ctx context.Context, entries []entry) ([]error, error) {
	for i := range entries {
		entries[i].Id = awssink.EntryID(i)
	}
	reply, err := q.client.SendMessageBatch(ctx, &sqs.SendMessageBatchInput{QueueUrl: &q.url, Entries: entries})
	if err != nil {
		return nil, err
	}
	errs := awssink.NewEntryErrors(len(entries))
	for _, stored := range reply.Successful {
		errs.Set(stored.Id, nil)
	}
	for _, failed := range reply.Failed {
		errs.Set(failed.Id, awssink.Refusal(failed.Code, failed.Message, failed.SenderFault, q.BlamesEntry))
	}
	return errs, nil
}

func (q *queue) BlamesEntry(err error) bool {
	switch strings.TrimPrefix(awsx.Code(err), "AWS.SimpleQueueService.") {
	case "InvalidMessageContents", "BatchRequestTooLong", "InvalidParameterValue", "InvalidParameterValueException", "MessageTooLong":
		return true
	}
	return false
}
