package service

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	dbtypes "github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/aws-sdk-go-v2/service/dynamodbstreams"
	"github.com/aws/aws-sdk-go-v2/service/dynamodbstreams/types"

	"github.com/relay/relay"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

const streamsRetention = 24 * time.Hour

// byTime is the prefix of an iterator that was requested by time, until its first use.
const byTime = "by time:"

// tableStream is DynamoDB Streams.
type tableStream struct {
	*connection
	client *dynamodbstreams.Client
	// disabled is the ARN of a stream that DescribeStream has reported as disabled.
	disabled atomic.Pointer[string]
	// noIteratorsByTime is set once an iterator by time has failed. Emulators lack them,
	// and they only save reading what the reader would leave out anyway.
	noIteratorsByTime atomic.Bool
	// present is the ARN that Describe last found.
	present atomic.Pointer[string]
}

func streamIsOn(table *dbtypes.TableDescription) bool {
	return table.StreamSpecification != nil && aws.ToBool(table.StreamSpecification.StreamEnabled) && aws.ToString(table.LatestStreamArn) != ""
}

// Describe implements shards.Service.
func (s *tableStream) Describe(ctx context.Context) (shards.Stream, error) {
	table, err := s.describeTable(ctx)
	if err != nil {
		return shards.Stream{}, err
	}
	if !streamIsOn(table) || *table.LatestStreamArn == aws.ToString(s.disabled.Load()) {
		return shards.Stream{}, missingf(shards.ErrGone, "table %s has no stream; run `relay init`, or `%s`", s.table.Name, s.table.enableCommand())
	}
	s.present.Store(table.LatestStreamArn)
	return shards.Stream{ID: *table.LatestStreamArn, Retention: streamsRetention}, s.checkView(table.StreamSpecification.StreamViewType)
}

func (s *tableStream) checkView(view dbtypes.StreamViewType) error {
	if view == dbtypes.StreamViewTypeNewAndOldImages || view == dbtypes.StreamViewTypeNewImage && s.table.Mode == capture.Outbox {
		return nil
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("the stream of table %[1]s has the view type %.40[2]s, "+
		"and capture: %[3]s needs NEW_AND_OLD_IMAGES; a view type cannot be changed, "+
		"so once the stream's other readers can spare it, run "+
		"`aws dynamodb update-table --table-name %[1]s --stream-specification StreamEnabled=false`, then `relay init`", s.table.Name, view, s.table.Mode))
}

// List implements shards.Service.
func (s *tableStream) List(ctx context.Context, stream, token string) (listed []shards.Shard, next string, err error) {
	input := &dynamodbstreams.DescribeStreamInput{StreamArn: &stream}
	if token != "" {
		input.ExclusiveStartShardId = &token
	}
	reply, err := call(ctx, s.table, s.client.DescribeStream, input)
	if err != nil {
		return nil, "", err
	}
	if reply.StreamDescription == nil {
		return nil, "", fmt.Errorf("table %s: the reply to DescribeStream is empty; check the endpoint", s.table.Name)
	}
	// An emulator answers for the table's present stream, whichever is asked for.
	label := aws.ToString(reply.StreamDescription.StreamLabel)
	present := aws.ToString(s.present.Load())
	if !strings.HasSuffix(stream, label) && strings.HasSuffix(present, label) {
		return nil, "", missingf(shards.ErrGone, "table %s: asked for the stream %s, got %.40q", s.table.Name, stream, label)
	}
	if reply.StreamDescription.StreamStatus == types.StreamStatusDisabled {
		s.disabled.Store(&stream)
	}
	for _, shard := range reply.StreamDescription.Shards {
		closed := shard.SequenceNumberRange != nil && shard.SequenceNumberRange.EndingSequenceNumber != nil
		listed = append(listed, newShard(shard.ShardId, closed, shard.ParentShardId))
	}
	return listed, aws.ToString(reply.StreamDescription.LastEvaluatedShardId), nil
}

func newShard(id *string, closed bool, parents ...*string) shards.Shard {
	shard := shards.Shard{ID: aws.ToString(id), Closed: closed}
	for _, parent := range parents {
		if aws.ToString(parent) != "" {
			shard.Parents = append(shard.Parents, *parent)
		}
	}
	return shard
}

// Iterator implements shards.Service.
func (s *tableStream) Iterator(ctx context.Context, stream, shard, after string, since time.Time) (string, error) {
	input := &dynamodbstreams.GetShardIteratorInput{StreamArn: &stream, ShardId: &shard, ShardIteratorType: types.ShardIteratorTypeTrimHorizon}
	prefix := ""
	switch {
	case after != "":
		input.ShardIteratorType = types.ShardIteratorTypeAfterSequenceNumber
		input.SequenceNumber = &after
	case !since.IsZero() && !s.noIteratorsByTime.Load():
		input.ShardIteratorType = types.ShardIteratorTypeAtTimestamp
		input.Timestamp = &since
		prefix = byTime
	}
	reply, err := call(ctx, s.table, s.client.GetShardIterator, input)
	switch {
	case prefix != "" && failedUnthrottled(err):
		s.noIteratorsByTime.Store(true)
		return s.Iterator(ctx, stream, shard, after, since)
	case err != nil:
		return "", err
	}
	return prefix + aws.ToString(reply.ShardIterator), nil
}

func failedUnthrottled(err error) bool {
	return err != nil && relay.ResultOf(err).Outcome != relay.Throttled
}

// Read implements shards.Service.
func (s *tableStream) Read(ctx context.Context, iterator string, limit int) (page shards.Page, err error) {
	iterator, wasByTime := strings.CutPrefix(iterator, byTime)
	var reply rawReply
	_, err = call(ctx, s.table, s.client.GetRecords,
		&dynamodbstreams.GetRecordsInput{ShardIterator: &iterator, Limit: new(int32(limit))}, dynamodbstreams.WithAPIOptions(reply.install))
	switch {
	case wasByTime && failedUnthrottled(err):
		s.noIteratorsByTime.Store(true)
		return page, fmt.Errorf("%w: %w", shards.ErrExpired, relay.Retry.Wrap(err))
	case err != nil:
		return page, err
	}
	hasRecords := false
	for name, value := range reply.body.Members() {
		switch string(name.Bytes()) {
		case "NextShardIterator":
			page.Next = value.Text()
		case "Records":
			hasRecords = true
			for envelope := range value.Elements() {
				record, err := capture.StreamsRecord(envelope)
				if err != nil {
					return shards.Page{}, fmt.Errorf("table %s: the reply to GetRecords is damaged: %w", s.table.Name, err)
				}
				page.Records = append(page.Records, record)
			}
		}
	}
	// Some other server's "{}" must not pass for the end of a shard.
	if !hasRecords && page.Next == "" {
		return page, fmt.Errorf("table %s: the reply to GetRecords is empty; check the endpoint", s.table.Name)
	}
	return page, nil
}
