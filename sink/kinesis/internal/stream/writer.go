// Package stream is the machinery of the Kinesis sink.
package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
)

const (
	maxRecords       = 500
	maxPartitionKey  = 256
	defaultRecordKiB = 1024
	// requestSize is well under the service's 10 MiB, which emulators do not all allow.
	requestSize = 4 << 20
)

// Sink implements relay.Sink.
type Sink struct {
	awsx.Destination
	ShortName string
	// ARN is nil unless the config gave one.
	ARN          *string
	Format       format.Format
	RecheckEvery time.Duration
}

type writer struct {
	*Sink
	encoder       format.Encoder
	client        *kinesis.Client
	options       relay.WriteOptions
	maxRecordSize atomic.Int64
	recheck       *awsx.Recheck
}

// Connect proves that the stream exists and heeds partition keys, and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, err := s.Load(ctx, options.Calls)
	if err != nil {
		return nil, err
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{Sink: s, encoder: encoder, options: options, client: kinesis.NewFromConfig(config, func(client *kinesis.Options) { s.Override(&client.BaseEndpoint) })}
	w.maxRecordSize.Store(defaultRecordKiB << 10)
	if err := w.inspect(ctx); err != nil {
		return nil, err
	}
	w.recheck = awsx.NewRecheck(s.RecheckEvery, w.inspect)
	if !s.Format.SelfContained() {
		options.Warn("no_event_id", "Kinesis has no headers, so in this format consumers get no id by which to drop a repeat; use envelope or cloudevents")
	}
	return w, nil
}

func (w *writer) describe(ctx context.Context) (*kinesis.DescribeStreamSummaryOutput, error) {
	reply, err := w.client.DescribeStreamSummary(ctx, &kinesis.DescribeStreamSummaryInput{StreamName: &w.ShortName, StreamARN: w.ARN})
	if err == nil && reply.StreamDescriptionSummary == nil {
		return nil, errors.New("the reply to DescribeStreamSummary is empty; check endpoint")
	}
	return reply, err
}

func (w *writer) inspect(ctx context.Context) error {
	reply, err := w.describe(ctx)
	if awsx.Denied(err) {
		w.options.Warn("unknown_stream_settings", "may not describe the stream, so assuming that it heeds partition keys and takes 1 MiB; allow kinesis:DescribeStreamSummary")
		return nil
	} else if err != nil {
		return w.Explain(awsx.Outcome(err), err)
	}
	summary := reply.StreamDescriptionSummary
	if summary.RecordDistributionStrategy == types.RecordDistributionStrategyAuto {
		return relay.Misconfigured.Wrap(fmt.Errorf(
			"stream %s ignores partition keys, so it keeps no aggregate's order; set its RecordDistributionStrategy to USER_PARTITION_KEY", w.Name))
	}
	w.maxRecordSize.Store(int64(cmp.Or(aws.ToInt32(summary.MaxRecordSizeInKiB), defaultRecordKiB)) << 10)
	return nil
}

// Limits are not Serial: PutRecords keeps no order within a request, even if all of it succeeds.
func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxRecords, Bytes: requestSize, GroupByID: true}
}

func (w *writer) lane() relay.Lane { return relay.Lane{Destination: w.ShortName} }

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return w.lane(), nil }

func (w *writer) Close() {}

type entry = types.PutRecordsRequestEntry

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	if err := w.recheck.Fault(ctx); err != nil {
		return awsx.FailAll(events, err)
	}
	return awsx.Batcher[entry]{RequestBytes: requestSize, Encoder: w.encoder, NewEntry: w.newEntry, Send: w.send, BlamesAnEntry: blamesAnEntry, Explain: w.Explain}.Publish(ctx, events)
}

func (w *writer) newEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	key, data := awsx.Label(event.AggregateID, maxPartitionKey), encoded.Body
	if data == nil {
		data = []byte{}
	}
	size := len(key) + len(data)
	if limit := int(w.maxRecordSize.Load()); size > limit {
		return entry{}, 0, fmt.Errorf("it takes %d bytes with its partition key, and the stream's MaxRecordSizeInKiB allows %d", size, limit)
	}
	return entry{PartitionKey: &key, Data: data}, size, nil
}

func (w *writer) send(ctx context.Context, request []entry) ([]error, error) {
	reply, err := w.client.PutRecords(ctx, &kinesis.PutRecordsInput{StreamName: &w.ShortName, StreamARN: w.ARN, Records: request})
	if err != nil {
		return nil, err
	}
	each := make([]error, len(reply.Records))
	for i, result := range reply.Records {
		if code := aws.ToString(result.ErrorCode); code != "" {
			each[i] = awsx.EntryError(code, aws.ToString(result.ErrorMessage), relay.Retry)
		} else if aws.ToString(result.SequenceNumber) == "" {
			each[i] = awsx.ErrUnmentioned
		}
	}
	return each, nil
}

// blamesAnEntry reads the message too, since Kinesis has the same codes for a bad stream.
func blamesAnEntry(err error) bool {
	code, text := awsx.Code(err), strings.ToLower(err.Error())
	return (code == "ValidationException" || code == "InvalidArgumentException") &&
		!strings.Contains(text, "streamarn") && !strings.Contains(text, "streamname")
}

// Features implements relay.Sink.
func (*Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{}
}

// Features implements relay.Writer.
func (w *writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Reread: w.Reread, Destination: w.Destination()}
}
