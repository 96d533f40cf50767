// Package stream implements the Kinesis sink.
package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/awssink"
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
	Stream    awssink.Destination
	ShortName string
	// ARN is nil unless the config gave one.
	ARN *string
}

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.Stream.Format.NeedsTypedChanges()}
}

// Connect proves that the stream exists and uses partition keys, and reads its size limit.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	config, encoder, err := s.Stream.Load(ctx, options)
	if err != nil {
		return nil, err
	}
	client := kinesis.NewFromConfig(config, func(client *kinesis.Options) { awsx.SetEndpoint(&client.BaseEndpoint, s.Stream.Endpoint) })
	api := &stream{destination: s.Stream, name: s.ShortName, arn: s.ARN, client: client, options: options}
	api.maxRecordSize.Store(defaultRecordKiB << 10)
	if err := api.readSettings(ctx); err != nil {
		return nil, err
	}
	s.Stream.WarnIfNoEventID(options, "Kinesis")
	return &awssink.Writer[entry]{
		API: api, Destination: s.Stream, Encoder: encoder, Settings: awssink.NewRecheck(api.readSettings),
		Optional: relay.WriterFeatures{Reread: api.reread, Destination: s.ShortName},
	}, nil
}

type entry = types.PutRecordsRequestEntry

// stream implements awssink.API.
type stream struct {
	destination   awssink.Destination
	name          string
	arn           *string
	client        *kinesis.Client
	options       relay.WriteOptions
	maxRecordSize atomic.Int64
}

func (s *stream) describe(ctx context.Context) (*kinesis.DescribeStreamSummaryOutput, error) {
	reply, err := s.client.DescribeStreamSummary(ctx, &kinesis.DescribeStreamSummaryInput{StreamName: &s.name, StreamARN: s.arn})
	if err == nil && reply.StreamDescriptionSummary == nil {
		return nil, errors.New("the reply to DescribeStreamSummary is empty; check endpoint")
	}
	return reply, err
}

func (s *stream) readSettings(ctx context.Context) error {
	reply, err := s.describe(ctx)
	if awsx.Denied(err) {
		s.options.Warn("unknown_stream_settings", "may not describe the stream, so assuming that it shards by partition key and takes 1 MiB; "+
			"allow kinesis:DescribeStreamSummary")
		return nil
	}
	if err != nil {
		return s.destination.Explain(awsx.Outcome(err), err)
	}
	summary := reply.StreamDescriptionSummary
	if summary.RecordDistributionStrategy == types.RecordDistributionStrategyAuto {
		return relay.Misconfigured.Wrap(fmt.Errorf("stream %s ignores partition keys, so it keeps no aggregate's order; "+
			"set its RecordDistributionStrategy to USER_PARTITION_KEY", s.destination.Name))
	}
	s.maxRecordSize.Store(int64(cmp.Or(aws.ToInt32(summary.MaxRecordSizeInKiB), defaultRecordKiB)) << 10)
	return nil
}

// Limits are not Serial: PutRecords keeps no order within a request, even if all of it succeeds.
func (s *stream) Limits() relay.CallLimits {
	return relay.CallLimits{Events: maxRecords, Bytes: requestSize, GroupByID: true}
}

func (s *stream) NewEntry(event *relay.Event, encoded format.Message) (entry, int, error) {
	key := awssink.Label(event.AggregateID, maxPartitionKey)
	data := encoded.Body
	if data == nil {
		data = []byte{}
	}
	size := len(key) + len(data)
	if limit := int(s.maxRecordSize.Load()); size > limit {
		return entry{}, 0, fmt.Errorf("it takes %d bytes with its partition key, and the stream's MaxRecordSizeInKiB allows %d", size, limit)
	}
	return entry{PartitionKey: &key, Data: data}, size, nil
}

func (s *stream) Send(ctx context.Context, entries []entry) ([]error, error) {
	reply, err := s.client.PutRecords(ctx, &kinesis.PutRecordsInput{StreamName: &s.name, StreamARN: s.arn, Records: entries})
	if err != nil {
		return nil, err
	}
	errs := make([]error, len(reply.Records))
	for i, result := range reply.Records {
		errs[i] = awssink.PositionalError(result.SequenceNumber, result.ErrorCode, result.ErrorMessage, relay.Retry)
	}
	return errs, nil
}

// BlamesEntry reads the error's text too, since Kinesis has the same codes for a bad stream.
func (s *stream) BlamesEntry(err error) bool {
	code, text := awsx.Code(err), strings.ToLower(err.Error())
	return (code == "ValidationException" || code == "InvalidArgumentException") &&
		!strings.Contains(text, "streamarn") && !strings.Contains(text, "streamname")
}
