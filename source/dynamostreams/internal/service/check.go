package service

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// Check makes each call that a reader makes, for one record at most. It serves `relay doctor`.
func (t *Table) Check(ctx context.Context, report *relay.Report, routes int, scans bool) {
	c, changes, err := t.connect(ctx)
	if report.Failed(relay.CheckConnection, err) {
		return
	}
	table, err := c.describeTable(ctx)
	if report.Failed("table", withPrivilege(err, "dynamodb:DescribeTable")) {
		return
	}
	report.Pass("table", "%s is in %s", t.Name, c.db.Options().Region)
	if scans {
		_, err := c.Scan(ctx, 0, 1, "", 1)
		if !report.Failed("scan", withPrivilege(err, "dynamodb:Scan")) {
			report.Pass("scan", "the credentials may scan the table")
		}
	}
	found, err := changes.Describe(ctx)
	const describing = "dynamodb:DescribeKinesisStreamingDestination, kinesis:DescribeStream and kinesis:DescribeStreamSummary"
	if report.Failed("stream", withPrivilege(err, describing)) {
		return
	}
	report.Pass("stream", "%s keeps records for %s", found.ID, term.Span(found.Retention))
	if !report.Failed("rights", t.tryReading(ctx, changes, found.ID)) {
		report.Pass("rights", "the credentials may list and read its shards")
	}
	changes.checkFeed(ctx, report, table, routes)
}

func (t *Table) tryReading(ctx context.Context, changes shards.Service, stream string) error {
	listing := "dynamodb:DescribeStream"
	if t.ViaKinesis {
		listing = "kinesis:ListShards"
	}
	service, _, _ := strings.Cut(listing, ":")
	listed, _, err := changes.List(ctx, stream, "")
	if err != nil || len(listed) == 0 {
		return withPrivilege(err, listing)
	}
	// The first shards may be ageing out.
	iterator, err := changes.Iterator(ctx, stream, listed[len(listed)-1].ID, "", time.Time{})
	if err != nil || iterator == "" {
		return withPrivilege(err, service+":GetShardIterator")
	}
	if _, err = changes.Read(ctx, iterator, 1); relay.ResultOf(err).Outcome == relay.Throttled {
		return nil // The routes may be using all that the shard allows.
	}
	return withPrivilege(err, service+":GetRecords")
}

// withPrivilege names the action that a denied call needs.
func withPrivilege(err error, action string) error {
	if awsx.Denied(err) && !awsx.BlamesKMS(err) {
		return fmt.Errorf("%w; allow %s", err, action)
	}
	return err
}

func (s *tableStream) checkFeed(_ context.Context, report *relay.Report, table *types.TableDescription, routes int) {
	if len(table.Replicas) > 0 && routes > 1 {
		report.Warn("readers", globalTableAdvice, s.table.Name)
	}
}

func (k *kinesisStream) checkFeed(ctx context.Context, report *relay.Report, _ *types.TableDescription, _ int) {
	switch entry, err := k.destination(ctx); {
	case err != nil:
		report.Skip("feed", "DynamoDB does not say whether the table feeds the stream: %v", err)
	case entry == nil:
		report.Fail("feed", "table %s does not feed the Kinesis stream, so no change will arrive; run `relay init`", k.table.Name)
	default:
		report.Advise("feed", k.precisionAdvice(entry), "the table feeds the stream, with changes timed in microseconds")
	}
}
