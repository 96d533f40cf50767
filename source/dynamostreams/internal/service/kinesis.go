package service

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	dbtypes "github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// kinesisStream is the Kinesis stream that a table feeds. Its ID is the ARN and
// the time of creation, since a stream that is made again has the same ARN.
type kinesisStream struct {
	*connection
	client *kinesis.Client
	// fed is set once the table has been seen to feed the stream.
	fed atomic.Bool
}

// nameOf takes a stream's name, ARN or ID.
func nameOf(stream string) *string {
	name, _, _ := strings.Cut(stream[strings.LastIndexByte(stream, '/')+1:], "@")
	return &name
}

// destination returns the table's entry for the configured stream, or if none
// is configured for the one that it feeds or has failed to feed. That is nil if there is none.
func (k *kinesisStream) destination(ctx context.Context) (*dbtypes.KinesisDataStreamDestination, error) {
	input := &dynamodb.DescribeKinesisStreamingDestinationInput{TableName: &k.table.Name}
	reply, err := call(ctx, k.table, k.db.DescribeKinesisStreamingDestination, input)
	if errors.Is(err, shards.ErrGone) {
		return nil, k.noTable()
	}
	if err != nil {
		return nil, err
	}
	var found *dbtypes.KinesisDataStreamDestination
	for _, entry := range reply.KinesisDataStreamDestinations {
		named := k.table.KinesisStream != "" && *nameOf(aws.ToString(entry.StreamArn)) == *nameOf(k.table.KinesisStream)
		failed := k.table.KinesisStream == "" && entry.DestinationStatus == dbtypes.DestinationStatusEnableFailed
		if (named || failed) && found == nil || (named || k.table.KinesisStream == "") && feeds(&entry) {
			found = &entry
		}
	}
	return found, nil
}

func feeds(entry *dbtypes.KinesisDataStreamDestination) bool {
	status := entry.DestinationStatus
	return status == dbtypes.DestinationStatusActive || status == dbtypes.DestinationStatusEnabling || status == dbtypes.DestinationStatusUpdating
}

// Describe implements shards.Service. A stream that the table does not feed would look idle for ever, so it is refused.
// Only with an emulator that cannot tell is the configured stream accepted unchecked.
func (k *kinesisStream) Describe(ctx context.Context) (shards.Stream, error) {
	name := k.table.KinesisStream
	switch entry, err := k.destination(ctx); {
	case entry != nil && entry.DestinationStatus == dbtypes.DestinationStatusEnabling:
		// DynamoDB chooses the time at which streaming starts, and a route that began earlier would miss changes.
		return shards.Stream{}, missingf(shards.ErrUnfed, "streaming from table %s to Kinesis is still ENABLING; wait until it is ACTIVE",
			k.table.Name)
	case entry != nil && feeds(entry):
		name = aws.ToString(entry.StreamArn)
		k.fed.Store(true)
	case entry != nil:
		status := strings.TrimSuffix(string(entry.DestinationStatus)+": "+aws.ToString(entry.DestinationStatusDescription), ": ")
		return shards.Stream{}, missingf(shards.ErrUnfed, "streaming from table %s to Kinesis is %.300s; "+
			"run `relay init`, with the key stream set to %s", k.table.Name, status, *nameOf(aws.ToString(entry.StreamArn)))
	case err == nil && name == "":
		return shards.Stream{}, k.noStream()
	case err == nil:
		return shards.Stream{}, missingf(shards.ErrUnfed, "table %s does not feed the Kinesis stream %s, so no change would arrive; "+
			"run `relay init`", k.table.Name, *nameOf(name))
	case !isUnsupported(err) || k.fed.Load():
		return shards.Stream{}, err
	case name == "":
		return shards.Stream{}, fmt.Errorf("%w; if this is an emulator, name the Kinesis stream in the key stream", err)
	}
	summary, err := k.summary(ctx, name)
	if err != nil {
		return shards.Stream{}, err
	}
	return shards.Stream{
		ID:        fmt.Sprintf("%s@%d", aws.ToString(summary.StreamARN), aws.ToTime(summary.StreamCreationTimestamp).Unix()),
		Retention: max(time.Duration(aws.ToInt32(summary.RetentionPeriodHours))*time.Hour, streamsRetention),
	}, nil
}

func (k *kinesisStream) noStream() error {
	return missingf(shards.ErrUnfed, "table %s feeds no Kinesis stream; create one, name it in the key stream, and run `relay init`", k.table.Name)
}

// isUnsupported recognises an emulator that lacks a call. It says so, or fails with none of AWS's error codes.
func isUnsupported(err error) bool {
	response, answered := errors.AsType[*smithyhttp.ResponseError](err)
	uncoded := awsx.Code(err) == "" || awsx.Code(err) == "UnknownError"
	if !answered || !uncoded {
		return strings.Contains(awsx.Code(err), "UnknownOperation")
	}
	return (response.HTTPStatusCode() == http.StatusInternalServerError || response.HTTPStatusCode() == http.StatusNotImplemented)
}

func (k *kinesisStream) summary(ctx context.Context, stream string) (*types.StreamDescriptionSummary, error) {
	name := nameOf(stream)
	reply, err := call(ctx, k.table, k.client.DescribeStreamSummary, &kinesis.DescribeStreamSummaryInput{StreamName: name})
	switch {
	case errors.Is(err, shards.ErrGone):
		return nil, missingf(shards.ErrGone, "there is no Kinesis stream %[1]s in %[2]s; run `%[3]s`, then `relay init`",
			*name, k.client.Options().Region, createStreamCommand(*name))
	case err != nil:
		return nil, err
	case reply.StreamDescriptionSummary == nil:
		return nil, fmt.Errorf("stream %s: the reply to DescribeStreamSummary is empty; check stream_endpoint", *name)
	}
	return reply.StreamDescriptionSummary, nil
}

// List implements shards.Service.
func (k *kinesisStream) List(ctx context.Context, stream, token string) (listed []shards.Shard, next string, err error) {
	input := &kinesis.ListShardsInput{StreamName: nameOf(stream)}
	if token != "" {
		input = &kinesis.ListShardsInput{NextToken: &token}
	}
	reply, err := call(ctx, k.table, k.client.ListShards, input)
	if err != nil {
		return nil, "", err
	}
	for _, shard := range reply.Shards {
		closed := shard.SequenceNumberRange != nil && shard.SequenceNumberRange.EndingSequenceNumber != nil
		listed = append(listed, newShard(shard.ShardId, closed, shard.ParentShardId, shard.AdjacentParentShardId))
	}
	return listed, aws.ToString(reply.NextToken), nil
}

// Iterator implements shards.Service.
func (k *kinesisStream) Iterator(ctx context.Context, stream, shard, after string, since time.Time) (string, error) {
	input := &kinesis.GetShardIteratorInput{StreamName: nameOf(stream), ShardId: &shard, ShardIteratorType: types.ShardIteratorTypeTrimHorizon}
	switch {
	case after != "":
		input.ShardIteratorType = types.ShardIteratorTypeAfterSequenceNumber
		input.StartingSequenceNumber = &after
	case !since.IsZero():
		input.ShardIteratorType = types.ShardIteratorTypeAtTimestamp
		input.Timestamp = &since
	}
	reply, err := call(ctx, k.table, k.client.GetShardIterator, input)
	if err != nil {
		return "", err
	}
	return aws.ToString(reply.ShardIterator), nil
}

// Read implements shards.Service.
func (k *kinesisStream) Read(ctx context.Context, iterator string, limit int) (shards.Page, error) {
	reply, err := call(ctx, k.table, k.client.GetRecords, &kinesis.GetRecordsInput{ShardIterator: &iterator, Limit: new(int32(limit))})
	if err != nil {
		return shards.Page{}, err
	}
	page := shards.Page{Next: aws.ToString(reply.NextShardIterator)}
	page.Behind = time.Duration(aws.ToInt64(reply.MillisBehindLatest)) * time.Millisecond
	if reply.Records == nil && reply.MillisBehindLatest == nil && page.Next == "" {
		return page, fmt.Errorf("table %s: the reply to GetRecords is empty; check stream_endpoint", k.table.Name)
	}
	for _, record := range reply.Records {
		if aws.ToString(record.SequenceNumber) == "" || record.ApproximateArrivalTimestamp == nil {
			return shards.Page{}, fmt.Errorf("table %s: the reply to GetRecords is damaged: a record has no sequence number or time", k.table.Name)
		}
		page.Records = append(page.Records, capture.KinesisRecord(*record.SequenceNumber, *record.ApproximateArrivalTimestamp, record.Data))
	}
	return page, nil
}
