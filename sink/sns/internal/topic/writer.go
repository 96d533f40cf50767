// Package topic implements the SNS sink.
package topic

import (
	"context"
	"regexp"
	"strconv"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/sns"
	"github.com/aws/aws-sdk-go-v2/service/sns/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/awssink"
)

const (
	maxEntries = 10
	// A topic has one size limit, for a message and for a batch alike.
	defaultMaxSize, greatestMaxSize = 256 << 10, 1 << 20
)

// Sink implements relay.Sink.
type Sink struct {
	Topic awssink.Destination
	FIFO  bool
}

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.Topic.Format.NeedsTypedChanges()}
}

// Connect proves that the topic exists and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, encoder, err := s.Topic.Load(ctx, options)
	if err != nil {
		return nil, err
	}
	t := &topic{arn: s.Topic.Name, messages: awssink.Builder{Kind: s.Topic.Kind, FIFO: s.FIFO, Scope: options.Scope}}
	t.messages.MaxSize.Store(defaultMaxSize)
	t.client = sns.NewFromConfig(config, func(client *sns.Options) { awsx.SetEndpoint(&client.BaseEndpoint, s.Topic.Endpoint) })
	settings, err := s.Topic.WatchSizeLimit(ctx, options, t.readLimit,
		"may not read the topic's size limit, so assuming 256 KiB; allow sns:GetTopicAttributes")
	if err != nil {
		return nil, err
	}
	if !s.FIFO {
		options.Warn("unordered_topic", "a standard topic keeps no order and drops no repeats; use a .fifo topic if consumers need either")
	}
	return &awssink.Writer[entry]{API: t, Destination: s.Topic, Encoder: encoder, Settings: settings, MayBlameEntry: mayBeDataProtection}, nil
}

type entry = types.PublishBatchRequestEntry

// topic implements awssink.API.
type topic struct {
	arn      string
	client   *sns.Client
	messages awssink.Builder
}

func (t *topic) readLimit(ctx context.Context) error {
	reply, err := t.client.GetTopicAttributes(ctx, &sns.GetTopicAttributesInput{TopicArn: &t.arn})
	if err != nil {
		return err
	}
	size, err := strconv.ParseInt(reply.Attributes["MaximumMessageSize"], 10, 64)
	if err != nil || size <= 0 {
		size = defaultMaxSize
	}
	t.messages.MaxSize.Store(min(size, greatestMaxSize))
	return nil
}

// Limits are not Serial: SNS may store an entry after refusing the one before it.
func (t *topic) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: int(t.messages.MaxSize.Load()), GroupByID: true}
}

func (t *topic) NewEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	message, size, err := t.messages.Build(event, encoded)
	return entry{
		Message: &message.Body, MessageGroupId: message.GroupID, MessageDeduplicationId: message.DeduplicationID,
		MessageAttributes: awssink.AttributeMap(message, func(dataType, text *string) types.MessageAttributeValue {
			return types.MessageAttributeValue{DataType: dataType, StringValue: text}
		}),
	}, size, err
}

func (t *topic) Send(ctx context.Context, entries []entry) ([]error, error) {
	for i := range entries {
		entries[i].Id = awssink.EntryID(i)
	}
	reply, err := t.client.PublishBatch(ctx, &sns.PublishBatchInput{TopicArn: &t.arn, PublishBatchRequestEntries: entries})
	if err != nil {
		return nil, err
	}
	errs := awssink.NewEntryErrors(len(entries))
	for _, stored := range reply.Successful {
		errs.Set(stored.Id, nil)
	}
	for _, failed := range reply.Failed {
		errs.Set(failed.Id, awssink.Refusal(failed.Code, failed.Message, failed.SenderFault, t.BlamesEntry))
	}
	return errs, nil
}

// BlamesEntry reads the error's text too, since SNS has the same code for a bad topic.
func (t *topic) BlamesEntry(err error) bool {
	switch strings.TrimSuffix(awsx.Code(err), "Exception") {
	case "InvalidParameter", "InvalidParameterValue", "ParameterValueInvalid", "BatchRequestTooLong":
		return !strings.Contains(err.Error(), "TopicArn") && !strings.Contains(err.Error(), "Topic Name")
	case authorizationError:
		return namesDataProtection.MatchString(err.Error())
	}
	return false
}

// authorizationError is the code for a missing privilege, and also for a message that the topic's data protection policy denies.
const authorizationError = "AuthorizationError"

var namesDataProtection = regexp.MustCompile(`(?i)data (protection|identifier)`)

// mayBeDataProtection is false for an error with IAM's own words for a missing privilege.
func mayBeDataProtection(err error) bool {
	return strings.HasPrefix(awsx.Code(err), authorizationError) && !strings.Contains(err.Error(), "not authorized to perform")
}
