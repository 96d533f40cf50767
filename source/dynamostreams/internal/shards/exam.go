package shards

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/term"
)

// ExamineRoute is part of the adapter's features. It is silent on what keeps a reader from opening.
func (s *Source) ExamineRoute(ctx context.Context, report *relay.Report, _ string, at relay.Position) {
	stored, err := parsePosition(at, s.Kind)
	if err != nil {
		return
	}
	if stored.Ignored > 0 {
		report.Warn("no_events", "%s", s.noEventFound(stored.Ignored))
	}
	service, err := s.Connect(ctx)
	if err != nil {
		return
	}
	stream, err := service.Describe(ctx)
	if err != nil || stream.ID != stored.Stream {
		return
	}
	switch left := max(0, stream.Retention-service.Now().Sub(stored.oldestOwed().time())); {
	case left < stream.Retention/2:
		report.Warn("time_left", "records after the checkpoint may age out of the stream in %s, which would be a gap; get the route delivering before then", term.Span(left))
	default:
		report.Pass("time_left", "records after the checkpoint stay in the stream for another %s", term.Span(left))
	}
}
