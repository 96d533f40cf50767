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

// Destination is the stream, whatever the event.
func (w *writer) Destination() string { return w.ShortName }

// Reread visits a shard only after its parents. Each shard is a log.
func (w *writer) Reread(ctx context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	if !w.Format.SelfContained() {
		return relay.Coverage{}, errors.New("in this format a Kinesis record has no event id, so it cannot be audited; use envelope or cloudevents")
	}
	asked := time.Now()
	reply, err := read(ctx, w, w.describe)
	if err != nil {
		return relay.Coverage{}, err
	}
	// Arrival times are by the service's clock.
	began, known := awsmiddleware.GetServerTime(reply.ResultMetadata)
	if !known {
		began = time.Now()
	}
	shards, err := w.listShards(ctx)
	if err != nil {
		return relay.Coverage{}, err
	}
	for _, shard := range parentsFirst(shards) {
		if err := w.rereadShard(ctx, shard, began.Add(clockSlack), visit); err != nil {
			return relay.Coverage{}, err
		}
	}
	// Records went on expiring while they were read.
	summary := reply.StreamDescriptionSummary
	horizon := began.Add(time.Since(asked) + clockSlack - time.Duration(aws.ToInt32(summary.RetentionPeriodHours))*time.Hour)
	if aws.ToTime(summary.StreamCreationTimestamp).After(horizon) {
		return relay.Coverage{}, nil
	}
	return relay.Coverage{Since: map[relay.Lane]time.Time{w.lane(): horizon}}, nil
}

// read repeats a call that was throttled or failed, since an audit has no route to do that.
func read[Reply any](ctx context.Context, w *writer, call func(context.Context) (Reply, error)) (Reply, error) {
	for attempt := 1; ; attempt++ {
		calling, cancel := context.WithTimeout(ctx, w.options.Timeout)
		reply, err := call(calling)
		cancel()
		if err == nil {
			return reply, nil
		}
		outcome := awsx.Outcome(err)
		if outcome != relay.Throttled && outcome != relay.Retry || attempt == readAttempts || !backoff.Sleep(ctx, readBackoff.Delay(attempt)) {
			reading := w.Sink.Destination
			reading.Rights = "kinesis:DescribeStreamSummary, ListShards, GetShardIterator and GetRecords"
			return reply, reading.Explain(outcome, err)
		}
	}
}

func (w *writer) listShards(ctx context.Context) (shards []types.Shard, _ error) {
	for input := (kinesis.ListShardsInput{StreamName: &w.ShortName, StreamARN: w.ARN}); ; {
		reply, err := read(ctx, w, func(ctx context.Context) (*kinesis.ListShardsOutput, error) { return w.client.ListShards(ctx, &input) })
		if err != nil {
			return nil, err
		}
		if shards = append(shards, reply.Shards...); aws.ToString(reply.NextToken) == "" {
			return shards, nil
		}
		input = kinesis.ListShardsInput{NextToken: reply.NextToken, StreamARN: w.ARN}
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

// rereadShard stops at the shard's end, at its tip, or once records are newer than until.
func (w *writer) rereadShard(ctx context.Context, shard string, until time.Time, visit func(relay.Receipt) error) error {
	var last *string
	iterator, err := w.iterator(ctx, shard, last)
	for renewed := false; err == nil; {
		var page *kinesis.GetRecordsOutput
		page, err = read(ctx, w, func(ctx context.Context) (*kinesis.GetRecordsOutput, error) {
			return w.client.GetRecords(ctx, &kinesis.GetRecordsInput{ShardIterator: iterator, StreamARN: w.ARN})
		})
		if renewed = !renewed && awsx.Code(err) == "ExpiredIteratorException"; renewed {
			iterator, err = w.iterator(ctx, shard, last)
			continue
		} else if err != nil {
			break
		}
		for _, record := range page.Records {
			if last = record.SequenceNumber; aws.ToTime(record.ApproximateArrivalTimestamp).After(until) {
				return nil
			}
			identity := format.Identify(nil, record.Data)
			if err := visit(relay.Receipt{ID: identity.ID, Replayed: identity.Replay != "", Written: identity.Time, Log: shard, Offset: aws.ToString(last)}); err != nil {
				return err
			}
		}
		// An empty page may have records after it.
		if iterator = page.NextShardIterator; iterator == nil || len(page.Records) == 0 && aws.ToInt64(page.MillisBehindLatest) == 0 {
			return nil
		}
		if !backoff.Sleep(ctx, readPause) {
			err = ctx.Err()
		}
	}
	return fmt.Errorf("reading %s: %w", shard, err)
}

// iterator starts after a sequence number, or at the oldest record if that is nil.
func (w *writer) iterator(ctx context.Context, shard string, after *string) (*string, error) {
	input := &kinesis.GetShardIteratorInput{StreamName: &w.ShortName, StreamARN: w.ARN, ShardId: &shard, ShardIteratorType: types.ShardIteratorTypeTrimHorizon}
	if after != nil {
		input.ShardIteratorType, input.StartingSequenceNumber = types.ShardIteratorTypeAfterSequenceNumber, after
	}
	reply, err := read(ctx, w, func(ctx context.Context) (*kinesis.GetShardIteratorOutput, error) {
		return w.client.GetShardIterator(ctx, input)
	})
	if err != nil {
		return nil, err
	}
	return reply.ShardIterator, nil
}
