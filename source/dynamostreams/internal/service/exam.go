package service

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// Examine makes each call that a reader makes, for one record at most.
func (t *Table) Examine(ctx context.Context, report *relay.Report, routes int, scans bool) {
	c, changes, err := t.connect(ctx)
	if report.Failed(relay.CheckConnection, err) {
		return
	}
	table, err := c.describeTable(ctx)
	if report.Failed("table", withRight(err, "dynamodb:DescribeTable")) {
		return
	}
	report.Pass("table", "%s is in %s", t.Name, c.db.Options().Region)
	if scans {
		if _, err := c.Scan(ctx, 0, 1, "", 1); !report.Failed("scan", withRight(err, "dynamodb:Scan")) {
			report.Pass("scan", "the credentials may scan the table")
		}
	}
	found, err := changes.Describe(ctx)
	if report.Failed("stream", withRight(err, "dynamodb:DescribeKinesisStreamingDestination, kinesis:DescribeStream and kinesis:DescribeStreamSummary")) {
		return
	}
	report.Pass("stream", "%s keeps records for %s", found.ID, term.Span(found.Retention))
	if !report.Failed("rights", t.tryReading(ctx, changes, found.ID)) {
		report.Pass("rights", "the credentials may list and read its shards")
	}
	if k, viaKinesis := changes.(*kinesisStream); viaKinesis {
		k.examineFeed(ctx, report)
	} else if len(table.Replicas) > 0 && routes > 1 {
		report.Warn("readers", globalTableAdvice, t.Name)
	}
}

func (t *Table) tryReading(ctx context.Context, changes shards.Service, stream string) error {
	prefix, list := "dynamodb:", "DescribeStream"
	if t.ViaKinesis {
		prefix, list = "kinesis:", "ListShards"
	}
	listed, _, err := changes.List(ctx, stream, "")
	if err != nil || len(listed) == 0 {
		return withRight(err, prefix+list)
	}
	// The first shards may be ageing out.
	iterator, err := changes.Iterator(ctx, stream, listed[len(listed)-1].ID, "", time.Time{})
	if err != nil || iterator == "" {
		return withRight(err, prefix+"GetShardIterator")
	}
	if _, err = changes.Read(ctx, iterator, 1); relay.ResultOf(err).Outcome == relay.Throttled {
		return nil // The routes may be using all that the shard allows.
	}
	return withRight(err, prefix+"GetRecords")
}

func withRight(err error, action string) error {
	if awsx.Denied(err) && !awsx.BlamesKMS(err) {
		return fmt.Errorf("%w; allow %s", err, action)
	}
	return err
}

func (k *kinesisStream) examineFeed(ctx context.Context, report *relay.Report) {
	switch entry, err := k.destination(ctx); {
	case err != nil:
		report.Skip("feed", "DynamoDB does not say whether the table feeds the stream: %v", err)
	case entry == nil:
		report.Fail("feed", "table %s does not feed the Kinesis stream, so no change will arrive; run `relay init`", k.Name)
	default:
		report.Advise("feed", k.precisionAdvice(entry), "the table feeds the stream, with changes timed in microseconds")
	}
}
