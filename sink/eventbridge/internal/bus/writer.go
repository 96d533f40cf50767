// Package bus is the machinery of the EventBridge sink.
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
	awsx.Destination
	Source     string
	DetailType format.Template
	Format     format.Format
	// Unchecked takes it on trust that the bus exists.
	Unchecked    bool
	RecheckEvery time.Duration
	ConfirmEvery time.Duration
}

type writer struct {
	*Sink
	encoder      format.Encoder
	client       *eventbridge.Client
	recheck      *awsx.Recheck
	confirmation confirmation
}

// Connect proves that the bus exists, because PutEvents accepts and drops events for one that does not.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, err := s.Load(ctx, options.Calls)
	if err != nil {
		return nil, err
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{Sink: s, encoder: encoder, client: eventbridge.NewFromConfig(config, func(client *eventbridge.Options) { s.Override(&client.BaseEndpoint) })}
	w.confirmation.turn = make(chan struct{}, 1)
	if w.confirmation.created, err = w.describe(ctx); err != nil {
		return nil, err
	}
	w.recheck = awsx.NewRecheck(s.RecheckEvery, func(ctx context.Context) error {
		_, err := w.describe(ctx)
		return err
	})
	if !s.Format.SelfContained() {
		options.Warn("no_event_id", "EventBridge has no headers, so in this format consumers get no id by which to drop a repeat; use envelope or cloudevents")
	}
	return w, nil
}

// describe returns the time at which the bus was created, which is zero if it is not known.
func (w *writer) describe(ctx context.Context) (created time.Time, _ error) {
	if w.Unchecked {
		return created, nil
	}
	reply, err := w.client.DescribeEventBus(ctx, &eventbridge.DescribeEventBusInput{Name: &w.Name})
	if awsx.Denied(err) {
		return created, fmt.Errorf("%w, or set skip_bus_check", w.Explain(relay.Misconfigured, err))
	} else if err != nil {
		return created, w.Explain(awsx.Outcome(err), err)
	}
	return aws.ToTime(reply.CreationTime), nil
}

func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxEntries, Bytes: maxRequestSize}
}

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w *writer) Close() {}

type entry = types.PutEventsRequestEntry

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	if err := w.recheck.Fault(ctx); err != nil {
		return awsx.FailAll(events, err)
	}
	return awsx.Batcher[entry]{
		RequestBytes: maxRequestSize, Encoder: w.encoder, NewEntry: w.newEntry, Send: w.send, Explain: w.Explain,
		BlamesAnEntry: func(err error) bool { return awsx.Code(err) == "ValidationException" },
	}.Publish(ctx, events)
}

var errNotAnObject = errors.New("EventBridge takes only a JSON object, and its payload is not one; use format: envelope")

func (w *writer) newEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	name, err := w.DetailType.Append(nil, event)
	if err != nil {
		return entry{}, 0, err
	}
	detailType, detail := awsx.Label(string(name), MaxDetailType), encoded.Body
	if !w.Format.SelfContained() && !isObject(detail) {
		return entry{}, 0, errNotAnObject
	}
	size := len(w.Source) + len(detailType) + len(detail) + timeSize
	if size > maxRequestSize {
		return entry{}, 0, fmt.Errorf("it takes %d bytes as an entry, and EventBridge takes less than 1 MiB", size)
	}
	built := entry{EventBusName: &w.Name, Source: &w.Source, DetailType: &detailType, Detail: new(string(detail))}
	if event.Time.Unix() > 0 {
		built.Time = &event.Time
	}
	return built, size, nil
}

func isObject(text []byte) bool {
	return utf8.Valid(text) && json.Valid(text) && bytes.TrimSpace(text)[0] == '{'
}

func (w *writer) send(ctx context.Context, request []entry) ([]error, error) {
	reply, err := w.client.PutEvents(ctx, &eventbridge.PutEventsInput{Entries: request})
	if err != nil {
		return nil, err
	}
	w.confirmation.puts.Add(1)
	each := make([]error, len(reply.Entries))
	for i, result := range reply.Entries {
		if code := aws.ToString(result.ErrorCode); code != "" {
			each[i] = awsx.EntryError(code, aws.ToString(result.ErrorMessage), entryOutcome(code))
		} else if aws.ToString(result.EventId) == "" {
			each[i] = awsx.ErrUnmentioned
		}
	}
	return each, nil
}

func entryOutcome(code string) relay.Outcome {
	switch code {
	case "MalformedDetail", "InvalidArgument", "RedactionFailure":
		return relay.Rejected
	case "InvalidAccountIdException", "ResourceNotFoundException":
		return relay.Misconfigured
	}
	return relay.Retry
}

// Features implements relay.Sink.
func (*Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{}
}

// Features implements relay.Writer.
func (w *writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Confirm: w.Confirm}
}
