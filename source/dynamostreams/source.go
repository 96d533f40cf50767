package dynamostreams

import (
	"context"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state/dynamostore"
	"github.com/relay/relay/source/dynamostreams/internal/service"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// source is the reader, with what the command asks of a source besides reading.
type source struct {
	*shards.Source
	table *service.Table
	state dynamostore.Table
}

// Store returns a route's store.
func (s *source) Store(route string) relay.Store { return s.state.Store(route) }

// SetupSQL gives AWS CLI commands as comments, so that a script for several pipelines is still SQL.
func (s *source) SetupSQL([]string) string {
	var flags string
	if region := s.table.AWS.Region; region != "" {
		flags = " --region " + region
	}
	script := "-- DynamoDB takes no SQL. Run those of these commands whose work is not done yet:\n"
	for _, command := range append(s.table.Commands(), s.state.CreateCommand()) {
		script += "--   " + strings.ReplaceAll(command, " --query", flags+" --query") + flags + "\n"
	}
	return script
}

// Setup turns the stream on and creates the state table. It returns advice for the operator.
func (s *source) Setup(ctx context.Context, _ []string) (advice []string, err error) {
	if advice, err = s.table.Setup(ctx); err != nil {
		return nil, err
	}
	return advice, s.state.Create(ctx)
}

// Teardown has nothing to do: a stream keeps nothing for a route, and may have other readers.
func (s *source) Teardown(context.Context, string) (bool, error) { return false, nil }

// Start implements relay.Source.
func (s *source) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	return s.Locate(ctx, at)
}

// End implements relay.Source.
func (s *source) End(ctx context.Context) (relay.Position, error) { return s.Locate(ctx, relay.Latest) }

// Features implements relay.Source.
func (s *source) Features() relay.SourceFeatures {
	return relay.SourceFeatures{
		Provisioner:  s,
		Check:        s.Examine,
		CheckRoute:   s.ExamineRoute,
		Capacity:     s.capacity(),
		History:      s.Source,
		Passed:       s.Passed,
		Redact:       s.Redact,
		HidesColumns: s.HidesColumns(),
		Shape:        s.EventShape(),
	}
}

func (s *source) capacity() relay.Capacity {
	resource := "table " + s.table.Name
	if region := s.table.AWS.Region; region != "" {
		resource += " in " + region
	}
	if s.table.ViaKinesis {
		return relay.Capacity{
			Resource: "the Kinesis stream of " + resource, Routes: 5,
			Advice: "a shard serves five reads a second in all, so each further sink adds a quarter of a second to every event's delay; use fewer sinks",
		}
	}
	return relay.Capacity{
		Resource: "the stream of " + resource, Routes: 2,
		Advice: "a shard takes only two readers, and more are throttled; use type: dynamodb-kinesis, or fewer sinks",
	}
}
