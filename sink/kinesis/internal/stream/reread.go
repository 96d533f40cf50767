package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/backoff"
)

const (
	// readPause leaves the stream's consumers most of a shard's five reads a second.
	readPause = 500 * time.Millisecond
	// clockSlack covers a Date header's whole seconds, and arrival times that are only approximate.
	clockSlack = 2 * time.Second
	// A full reply throttles a shard for five seconds, which these attempts outlast.
	readAttempts = 12
)

var readBackoff = backoff.Policy{Base: 200 * time.Millisecond, Max: 5 * time.Second}

// reread visits a shard only after its parents. Each shard is a log.
func (s *stream) reread(ctx context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	if !s.destination.Format.SelfContained() {
		return relay.Coverage{}, errors.New("in this format a Kinesis record has no event id, so it cannot be audited; " +
			"use envelope or cloudevents")
	}
	asked := time.Now()
	reply, err := read(ctx, s, s.describe)
	if err != nil {
		return relay.Coverage{}, err
	}
	// Arrival times are by the service's clock.
	began, known := awsmiddleware.GetServerTime(reply.ResultMetadata)
	if !known {
		began = time.Now()
	}
	shards, err := s.listShards(ctx)
	if err != nil {
		return relay.Coverage{}, err
	}
	for _, shard := range parentsFirst(shards) {
		if err := s.rereadShard(ctx, shard, began.Add(clockSlack), visit); err != nil {
			return relay.Coverage{}, err
		}
	}
	// Records went on expiring while they were read.
	summary := reply.StreamDescriptionSummary
	horizon := began.Add(time.Since(asked) + clockSlack - time.Duration(aws.ToInt32(summary.RetentionPeriodHours))*time.Hour)
	if aws.ToTime(summary.StreamCreationTimestamp).After(horizon) {
		return relay.Coverage{}, nil
	}
	return relay.Coverage{Since: map[relay.Lane]time.Time{{Destination: s.name}: horizon}}, nil
}

// read repeats a call that was throttled or failed, since an audit has no route to do that.
func read[Reply any](ctx context.Context, s *stream, call func(context.Context) (Reply, error)) (Reply, error) {
	for attempt := 1; ; attempt++ {
		calling, cancel := context.WithTimeout(ctx, s.options.Timeout)
		reply, err := call(calling)
		cancel()
		if err == nil {
			return reply, nil
		}
		outcome := awsx.Outcome(err)
		temporary := outcome == relay.Throttled || outcome == relay.Retry
		if !temporary || attempt == readAttempts || !backoff.Sleep(ctx, readBackoff.Delay(attempt)) {
			reading := s.destination
			reading.Actions = "kinesis:DescribeStreamSummary, ListShards, GetShardIterator and GetRecords"
			return reply, reading.Explain(outcome, err)
		}
	}
}

func (s *stream) listShards(ctx context.Context) (shards []types.Shard, _ error) {
	input := &kinesis.ListShardsInput{StreamName: &s.name, StreamARN: s.arn}
	for {
		reply, err := read(ctx, s, func(ctx context.Context) (*kinesis.ListShardsOutput, error) { return s.client.ListShards(ctx, input) })
		if err != nil {
			return nil, err
		}
		shards = append(shards, reply.Shards...)
		if aws.ToString(reply.NextToken) == "" {
			return shards, nil
		}
		input = &kinesis.ListShardsInput{NextToken: reply.NextToken, StreamARN: s.arn}
	}
}

// parentsFirst orders the shards' ids. A parent that is not listed has expired.
func parentsFirst(shards []types.Shard) (ordered []string) {
	waiting := make(map[string]types.Shard, len(shards))
	for _, shard := range shards {
		waiting[aws.ToString(shard.ShardId)] = shard
	}
	var place func(id *string)
	place = func(id *string) {
		if shard, found := waiting[aws.ToString(id)]; found && id != nil {
			delete(waiting, *id)
			place(shard.ParentShardId)
			place(shard.AdjacentParentShardId)
			ordered = append(ordered, *id)
		}
	}
	for _, shard := range shards {
		place(shard.ShardId)
	}
	return ordered
}

// rereadShard stops at the shard's end, at its newest record, or at a record that arrived after until.
func (s *stream) rereadShard(ctx context.Context, shard string, until time.Time, visit func(relay.Receipt) error) error {
	var last *string
	iterator, err := s.iterator(ctx, shard, last)
	for err == nil {
		var page *kinesis.GetRecordsOutput
		if page, err = s.nextPage(ctx, shard, iterator, last); err != nil {
			break
		}
		for _, record := range page.Records {
			if aws.ToTime(record.ApproximateArrivalTimestamp).After(until) {
				return nil
			}
			last = record.SequenceNumber
			if err := visit(format.Identify(nil, record.Data).Receipt(shard, aws.ToString(last))); err != nil {
				return err
			}
		}
		iterator = page.NextShardIterator
		// An empty page may have records after it.
		if iterator == nil || len(page.Records) == 0 && aws.ToInt64(page.MillisBehindLatest) == 0 {
			return nil
		}
		if !backoff.Sleep(ctx, readPause) {
			err = ctx.Err()
		}
	}
	return fmt.Errorf("reading %s: %w", shard, err)
}

// nextPage replaces an expired iterator, once, with one that starts after the last record.
func (s *stream) nextPage(ctx context.Context, shard string, iterator, last *string) (*kinesis.GetRecordsOutput, error) {
	getRecords := func(ctx context.Context) (*kinesis.GetRecordsOutput, error) {
		return s.client.GetRecords(ctx, &kinesis.GetRecordsInput{ShardIterator: iterator, StreamARN: s.arn})
	}
	page, err := read(ctx, s, getRecords)
	if awsx.Code(err) != "ExpiredIteratorException" {
		return page, err
	}
	if iterator, err = s.iterator(ctx, shard, last); err != nil {
		return nil, err
	}
	return read(ctx, s, getRecords)
}

// iterator starts after a sequence number, or at the oldest record if that is nil.
func (s *stream) iterator(ctx context.Context, shard string, after *string) (*string, error) {
	input := &kinesis.GetShardIteratorInput{StreamName: &s.name, StreamARN: s.arn, ShardId: &shard}
	input.ShardIteratorType = types.ShardIteratorTypeTrimHorizon
	if after != nil {
		input.ShardIteratorType = types.ShardIteratorTypeAfterSequenceNumber
		input.StartingSequenceNumber = after
	}
	reply, err := read(ctx, s, func(ctx context.Context) (*kinesis.GetShardIteratorOutput, error) {
		return s.client.GetShardIterator(ctx, input)
	})
	if err != nil {
		return nil, err
	}
	return reply.ShardIterator, nil
}
