// Package queue is the machinery of the SQS sink.
package queue

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
)

const (
	maxEntries     = 10
	maxRequestSize = 1 << 20
)

// Sink implements relay.Sink.
type Sink struct {
	URL  string
	FIFO bool
	// Endpoint overrides the environment's, and FallbackEndpoint yields to it.
	Endpoint, FallbackEndpoint string
	Format                     format.Format
	AWS                        awsx.Options
	RecheckEvery               time.Duration
}

type writer struct {
	*Sink
	encoder        format.Encoder
	client         *sqs.Client
	scope          string
	maxMessageSize atomic.Int64
	// recheck is nil if the queue's attributes may not be read.
	recheck *awsx.Recheck
}

// Connect proves that the queue exists and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	settings := s.AWS
	settings.Connections = options.Calls
	config, err := awsx.Load(ctx, settings)
	if err != nil {
		return nil, err
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{Sink: s, encoder: encoder, scope: options.Scope}
	w.maxMessageSize.Store(maxRequestSize)
	w.client = sqs.NewFromConfig(config, func(client *sqs.Options) {
		if endpoint := cmp.Or(s.Endpoint, aws.ToString(client.BaseEndpoint), s.FallbackEndpoint); endpoint != "" {
			client.BaseEndpoint = &endpoint
		}
	})
	switch err := w.readLimit(ctx); {
	case awsx.Denied(err):
		options.Warn("unknown_size_limit", "may not read the queue's size limit, so assuming 1 MiB; allow sqs:GetQueueAttributes")
	case err != nil:
		return nil, s.explain(awsx.Outcome(err), err)
	default:
		w.recheck = awsx.NewRecheck(s.RecheckEvery, w.readLimit)
	}
	if !s.FIFO {
		options.Warn("unordered_queue", "a standard queue keeps no order and drops no repeats; use a .fifo queue if consumers need either")
	}
	return w, nil
}

func (w *writer) readLimit(ctx context.Context) error {
	const sizeAttribute = types.QueueAttributeNameMaximumMessageSize
	reply, err := w.client.GetQueueAttributes(ctx, &sqs.GetQueueAttributesInput{QueueUrl: &w.URL, AttributeNames: []types.QueueAttributeName{sizeAttribute}})
	if err != nil {
		return err
	}
	if size, err := strconv.ParseInt(reply.Attributes[string(sizeAttribute)], 10, 64); err == nil && size > 0 {
		w.maxMessageSize.Store(min(size, maxRequestSize))
	}
	return nil
}

// Limits are not Serial: SQS may store an entry after refusing the one before it.
func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: maxRequestSize, GroupByID: true}
}

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w *writer) Close() {}

type entry = types.SendMessageBatchRequestEntry

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	if w.recheck != nil {
		_ = w.recheck.Fault(ctx) // It only lets a parked event find the limit raised.
	}
	return awsx.Batcher[entry]{
		RequestBytes: maxRequestSize, Encoder: w.encoder, NewEntry: w.newEntry, Send: w.send, Explain: w.explain,
		BlamesAnEntry: func(err error) bool { return blamesAnEntry(awsx.Code(err), "") },
	}.Publish(ctx, events)
}

func (w *writer) newEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	message := awsx.NewMessage(encoded)
	size := message.Size()
	if limit := int(w.maxMessageSize.Load()); size > limit {
		return entry{}, 0, fmt.Errorf("it takes %d bytes with its attributes, and the queue's MaximumMessageSize is %d", size, limit)
	}
	built := entry{
		MessageBody:       &message.Body,
		MessageAttributes: make(map[string]types.MessageAttributeValue, len(message.Attributes)),
	}
	dataType := aws.String(awsx.AttributeType)
	for i, attribute := range message.Attributes {
		built.MessageAttributes[attribute.Name] = types.MessageAttributeValue{DataType: dataType, StringValue: &message.Attributes[i].Value}
	}
	if w.FIFO {
		built.MessageGroupId = aws.String(awsx.GroupID(event.AggregateID))
		built.MessageDeduplicationId = aws.String(dedupe.TransportID(w.scope, event.Sequence, event.ID))
	}
	return built, size, nil
}

func (w *writer) send(ctx context.Context, request []entry) ([]error, error) {
	for i := range request {
		request[i].Id = aws.String(awsx.EntryID(i))
	}
	reply, err := w.client.SendMessageBatch(ctx, &sqs.SendMessageBatchInput{QueueUrl: &w.URL, Entries: request})
	if err != nil {
		return nil, err
	}
	var receipt awsx.Receipt
	for _, stored := range reply.Successful {
		receipt.Stored = append(receipt.Stored, aws.ToString(stored.Id))
	}
	for _, failed := range reply.Failed {
		receipt.Refused = append(receipt.Refused, awsx.Refusal{
			ID: aws.ToString(failed.Id), Code: aws.ToString(failed.Code), Message: aws.ToString(failed.Message), SenderFault: failed.SenderFault,
		})
	}
	return receipt.Errors(len(request), blamesAnEntry), nil
}

func blamesAnEntry(code, _ string) bool {
	switch strings.TrimPrefix(code, "AWS.SimpleQueueService.") {
	case "InvalidMessageContents", "BatchRequestTooLong", "InvalidParameterValue", "InvalidParameterValueException", "MessageTooLong":
		return true
	}
	return false
}

func (s *Sink) explain(outcome relay.Outcome, err error) error {
	return awsx.Destination{Kind: "queue", Name: s.URL, Rights: "sqs:SendMessage"}.Explain(outcome, err)
}

// Features implements relay.Sink.
func (*Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{}
}

// Features implements relay.Writer.
func (*writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{}
}
