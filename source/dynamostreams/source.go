package dynamostreams

import (
	"context"
	"errors"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state/dynamostore"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/service"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// source joins a table's stream to the state table.
type source struct {
	reading shards.Config
	stream  *shards.Source
	table   *service.Table
	state   dynamostore.Table
}

var (
	_ relay.Source      = (*source)(nil)
	_ relay.Provisioner = (*source)(nil)
)

func (s *source) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	return s.stream.PositionAt(ctx, at)
}

func (s *source) End(ctx context.Context) (relay.Position, error) {
	return s.stream.PositionAt(ctx, relay.Latest)
}

func (s *source) Reached(at, end relay.Position) bool { return s.stream.Reached(at, end) }

func (s *source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	return s.stream.Open(ctx, options)
}

func (s *source) Store(route string) relay.Store { return s.state.Store(route) }

func (s *source) Features() relay.SourceFeatures {
	return relay.SourceFeatures{
		Provisioner: s,
		Check:       s.check,
		CheckRoute:  s.stream.CheckRoute,
		Capacity:    s.capacity(),
		IdleWait:    s.reading.IdleWait(),
		History:     s.stream,
		Passed:      s.stream.Passed,
		Redact:      s.redact,
		Shape:       s.shape(),
	}
}

func (s *source) check(ctx context.Context, report *relay.Report, usage relay.Usage) {
	s.table.Check(ctx, report, len(usage.Routes), s.reading.Segments > 0)
	switch {
	case s.table.Mode == capture.Outbox:
		report.Warn("order", "each event is an item of its own, and DynamoDB keeps no order between items; "+
			"use capture: attribute if consumers need an aggregate's order")
	case s.table.ViaKinesis:
		report.Warn("order", "Kinesis can reorder an item's changes, which relay repairs only within reorder_window (%s); "+
			"alert on relay_stream_late_changes_total, or use type: dynamodb-streams", s.reading.Window)
	default:
		report.Pass("order", "the stream keeps each item's changes in order")
	}
	s.state.Check(ctx, report)
}

func (s *source) capacity() relay.Capacity {
	resource := "table " + s.table.Name
	if region := s.table.AWS.Region; region != "" {
		resource += " in " + region
	}
	if s.table.ViaKinesis {
		return relay.Capacity{
			Resource: "the Kinesis stream of " + resource, Routes: 5,
			Advice: "a shard serves five reads a second in all, so each further sink adds a quarter of a second to every event's delay; " +
				"use fewer sinks",
		}
	}
	return relay.Capacity{
		Resource: "the stream of " + resource, Routes: 2,
		Advice: "a shard takes only two readers, and more are throttled; use type: dynamodb-kinesis, or fewer sinks",
	}
}

func (s *source) redact(_ context.Context, events []*relay.Event) ([]*relay.Event, error) {
	redacted := make([]*relay.Event, len(events))
	for i, event := range events {
		redacted[i] = s.reading.Capture.Redact(event)
	}
	return redacted, nil
}

func (s *source) shape() relay.Shape {
	if s.table.Mode != capture.Changes {
		return relay.Shape{}
	}
	shape := relay.Shape{
		Cause: "`capture: changes`", Operations: true, Headers: map[string][]string{"ttl": {"true"}},
		AggregateTypes: []string{s.table.Name}, EventTypes: []string{"insert", "update", "delete"},
	}
	if s.reading.Segments > 0 {
		shape.EventTypes = append(shape.EventTypes, "snapshot")
	}
	return shape
}

// CheckSetup can only read: AWS cannot be asked whether it would allow a table to be created.
func (s *source) CheckSetup(ctx context.Context, _ []string, _ *relay.Survey) error {
	err := s.table.CheckSetup(ctx)
	if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
		return err // The service does not answer, so the state table would fail in the same way.
	}
	return errors.Join(err, s.state.CheckCreate(ctx))
}

// Setup turns the stream on and creates the state table.
func (s *source) Setup(ctx context.Context, _ []string) ([]string, error) {
	advice, err := s.table.Setup(ctx)
	if err != nil {
		return nil, err
	}
	return advice, s.state.Create(ctx)
}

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

// PlanTeardown lists no object, since only the state table has anything to drop.
func (s *source) PlanTeardown(ctx context.Context, names []string) (relay.TeardownPlan, error) {
	return relay.TeardownPlan{
		Store:   strings.Join([]string{s.state.Endpoint, s.state.AWS.Region, s.state.AWS.RoleARN, s.state.Name, s.state.Owner}, " "),
		Refusal: s.state.CheckDrop(ctx, names[0]),
	}, nil
}

// Teardown has nothing to do: a stream keeps nothing for a route, and may have other readers.
func (*source) Teardown(context.Context, string) (bool, error) { return false, nil }
