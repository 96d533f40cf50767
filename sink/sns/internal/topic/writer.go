// Package topic is the machinery of the SNS sink.
package topic

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"
	"github.com/aws/aws-sdk-go-v2/service/sns/types"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
)

const (
	maxEntries = 10
	// A topic has one limit, for a message and for a batch alike.
	defaultMaxSize, greatestMaxSize = 256 << 10, 1 << 20
)

// Sink implements relay.Sink.
type Sink struct {
	awsx.Destination
	FIFO         bool
	Format       format.Format
	RecheckEvery time.Duration
}

type writer struct {
	*Sink
	encoder format.Encoder
	client  *sns.Client
	options relay.WriteOptions
	maxSize atomic.Int64
	// recheck is nil if the topic's attributes may not be read.
	recheck *awsx.Recheck
}

// Connect proves that the topic exists and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, err := s.Load(ctx, options.Calls)
	if err != nil {
		return nil, err
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{Sink: s, encoder: encoder, options: options, client: sns.NewFromConfig(config, func(client *sns.Options) { s.Override(&client.BaseEndpoint) })}
	w.maxSize.Store(defaultMaxSize)
	switch err := w.readLimit(ctx); {
	case awsx.Denied(err):
		options.Warn("unknown_size_limit", "may not read the topic's size limit, so assuming 256 KiB; allow sns:GetTopicAttributes")
	case err != nil:
		return nil, s.Explain(awsx.Outcome(err), err)
	default:
		w.recheck = awsx.NewRecheck(s.RecheckEvery, w.readLimit)
	}
	if !s.FIFO {
		options.Warn("unordered_topic", "a standard topic keeps no order and drops no repeats; use a .fifo topic if consumers need either")
	}
	return w, nil
}

func (w *writer) readLimit(ctx context.Context) error {
	reply, err := w.client.GetTopicAttributes(ctx, &sns.GetTopicAttributesInput{TopicArn: &w.Name})
	if err != nil {
		return err
	}
	size, err := strconv.ParseInt(reply.Attributes["MaximumMessageSize"], 10, 64)
	if err != nil || size <= 0 {
		size = defaultMaxSize
	}
	w.maxSize.Store(min(size, greatestMaxSize))
	return nil
}

// Limits are not Serial: SNS may store an entry after refusing the one before it.
func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: int(w.maxSize.Load()), GroupByID: true}
}

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w *writer) Close() {}

type entry = types.PublishBatchRequestEntry

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	if w.recheck != nil {
		_ = w.recheck.Fault(ctx) // It only lets a parked event find the limit raised.
	}
	return awsx.Batcher[entry]{
		RequestBytes: int(w.maxSize.Load()), Encoder: w.encoder, NewEntry: w.newEntry, Send: w.send, Explain: w.Explain,
		BlamesAnEntry:   func(err error) bool { return blamesAnEntry(awsx.Code(err), err.Error()) },
		MayBlameAnEntry: mayBeDataProtection,
	}.Publish(ctx, events)
}

// newEntry keeps to SQS's rules, since SNS silently drops what a subscribed queue would refuse.
func (w *writer) newEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	message := awsx.NewMessage(encoded)
	size := message.Size()
	if limit := int(w.maxSize.Load()); size > limit {
		return entry{}, 0, fmt.Errorf("it takes %d bytes with its attributes, and the topic's MaximumMessageSize is %d", size, limit)
	}
	built := entry{Message: &message.Body, MessageAttributes: make(map[string]types.MessageAttributeValue, len(message.Attributes))}
	dataType := aws.String(awsx.AttributeType)
	for i, attribute := range message.Attributes {
		built.MessageAttributes[attribute.Name] = types.MessageAttributeValue{DataType: dataType, StringValue: &message.Attributes[i].Value}
	}
	if w.FIFO {
		built.MessageGroupId = aws.String(awsx.GroupID(event.AggregateID))
		built.MessageDeduplicationId = aws.String(dedupe.TransportID(w.options.Scope, event.Sequence, event.ID))
	}
	return built, size, nil
}

func (w *writer) send(ctx context.Context, request []entry) ([]error, error) {
	for i := range request {
		request[i].Id = aws.String(awsx.EntryID(i))
	}
	reply, err := w.client.PublishBatch(ctx, &sns.PublishBatchInput{TopicArn: &w.Name, PublishBatchRequestEntries: request})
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

// blamesAnEntry reads the message too, since SNS has the same code for a bad topic.
func blamesAnEntry(code, message string) bool {
	switch strings.TrimSuffix(code, "Exception") {
	case "InvalidParameter", "InvalidParameterValue", "ParameterValueInvalid", "BatchRequestTooLong":
		return !strings.Contains(message, "TopicArn") && !strings.Contains(message, "Topic Name")
	case authorizationError:
		return namesDataProtection.MatchString(message)
	}
	return false
}

// authorizationError is the code for a missing privilege, and also for a message that the topic's data protection policy denies.
const authorizationError = "AuthorizationError"

var namesDataProtection = regexp.MustCompile(`(?i)data (protection|identifier)`)

// mayBeDataProtection leaves out IAM's own words for a missing privilege.
func mayBeDataProtection(err error) bool {
	return strings.HasPrefix(awsx.Code(err), authorizationError) && !strings.Contains(err.Error(), "not authorized to perform")
}

// Features implements relay.Sink.
func (*Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{}
}

// Features implements relay.Writer.
func (*writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{}
}
