// Package bus implements the EventBridge sink.
package bus

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/eventbridge"
	"github.com/aws/aws-sdk-go-v2/service/eventbridge/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/awssink"
)

// MaxDetailType is in characters.
const MaxDetailType = 128

const (
	maxEntries     = 10
	maxRequestSize = 1<<20 - 1
	timeSize       = 14
)

// Sink implements relay.Sink.
type Sink struct {
	Bus        awssink.Destination
	Source     string
	DetailType format.Template
	// SkipBusCheck assumes that the bus exists.
	SkipBusCheck bool
}

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.Bus.Format.NeedsTypedChanges()}
}

// Connect proves that the bus exists, because PutEvents accepts and drops events for one that does not.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, encoder, err := s.Bus.Load(ctx, options)
	if err != nil {
		return nil, err
	}
	b := &bus{sink: s, confirmation: confirmation{lock: make(chan struct{}, 1)}}
	b.client = eventbridge.NewFromConfig(config, func(client *eventbridge.Options) { awsx.SetEndpoint(&client.BaseEndpoint, s.Bus.Endpoint) })
	if b.confirmation.created, err = b.creationTime(ctx); err != nil {
		return nil, err
	}
	settings := awssink.NewRecheck(func(ctx context.Context) error {
		_, err := b.creationTime(ctx)
		return err
	})
	s.Bus.WarnIfNoEventID(options, "EventBridge")
	return &awssink.Writer[entry]{
		API: b, Destination: s.Bus, Encoder: encoder, Settings: settings, Optional: relay.WriterFeatures{Confirm: b.confirm},
	}, nil
}

type entry = types.PutEventsRequestEntry

// bus implements awssink.API.
type bus struct {
	sink         *Sink
	client       *eventbridge.Client
	confirmation confirmation
}

// creationTime describes the bus. The time is zero if it is not known.
func (b *bus) creationTime(ctx context.Context) (time.Time, error) {
	if b.sink.SkipBusCheck {
		return time.Time{}, nil
	}
	reply, err := b.client.DescribeEventBus(ctx, &eventbridge.DescribeEventBusInput{Name: &b.sink.Bus.Name})
	if awsx.Denied(err) {
		return time.Time{}, fmt.Errorf("%w, or set skip_bus_check", b.sink.Bus.Explain(relay.Misconfigured, err))
	}
	if err != nil {
		return time.Time{}, b.sink.Bus.Explain(awsx.Outcome(err), err)
	}
	return aws.ToTime(reply.CreationTime), nil
}

func (b *bus) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: maxRequestSize}
}

var errNotAnObject = errors.New("EventBridge takes only a JSON object, and its payload is not one; use format: envelope")

func (b *bus) NewEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	name, err := b.sink.DetailType.Append(nil, event)
	if err != nil {
		return entry{}, 0, err
	}
	if !b.sink.Bus.Format.SelfContained() && !isObject(encoded.Body) {
		return entry{}, 0, errNotAnObject
	}
	detailType := awssink.Label(string(name), MaxDetailType)
	size := len(b.sink.Source) + len(detailType) + len(encoded.Body) + timeSize
	if size > maxRequestSize {
		return entry{}, 0, fmt.Errorf("it takes %d bytes as an entry, and EventBridge takes less than 1 MiB", size)
	}
	built := entry{EventBusName: &b.sink.Bus.Name, Source: &b.sink.Source, DetailType: &detailType, Detail: new(string(encoded.Body))}
	if event.Time.Unix() > 0 {
		built.Time = &event.Time
	}
	return built, size, nil
}

func isObject(text []byte) bool {
	return utf8.Valid(text) && json.Valid(text) && bytes.TrimSpace(text)[0] == '{'
}

func (b *bus) Send(ctx context.Context, entries []entry) ([]error, error) {
	reply, err := b.client.PutEvents(ctx, &eventbridge.PutEventsInput{Entries: entries})
	if err != nil {
		return nil, err
	}
	b.confirmation.puts.Add(1)
	errs := make([]error, len(reply.Entries))
	for i, result := range reply.Entries {
		errs[i] = awssink.PositionalError(result.EventId, result.ErrorCode, result.ErrorMessage, entryOutcome(aws.ToString(result.ErrorCode)))
	}
	return errs, nil
}

func (b *bus) BlamesEntry(err error) bool { return awsx.Code(err) == "ValidationException" }

func entryOutcome(code string) relay.Outcome {
	switch code {
	case "MalformedDetail", "InvalidArgument", "RedactionFailure":
		return relay.Rejected
	case "InvalidAccountIdException", "ResourceNotFoundException":
		return relay.Misconfigured
	}
	return relay.Retry
}
