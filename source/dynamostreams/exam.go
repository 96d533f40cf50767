package dynamostreams

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// Examine is part of the adapter's features.
func (s *source) Examine(ctx context.Context, report *relay.Report, usage relay.Usage) {
	s.table.Examine(ctx, report, len(usage.Routes), s.Segments > 0)
	switch {
	case s.table.Mode == capture.Outbox:
		report.Warn("order", "each event is an item of its own, and DynamoDB keeps no order between items; use capture: attribute if consumers need an aggregate's order")
	case s.table.ViaKinesis:
		report.Warn("order", "Kinesis can reorder an item's changes, which relay repairs only within reorder_window (%s); "+
			"alert on relay_stream_late_changes_total, or use type: dynamodb-streams", s.Window)
	default:
		report.Pass("order", "the stream keeps each item's changes in order")
	}
	s.state.Examine(ctx, report)
}
