package doctor

import (
	"context"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
)

// SinkFaults lists the failures of a sink that `relay init` would not fix, each as "problem; fix". It changes nothing.
func SinkFaults(ctx context.Context, name string, sink relay.Sink, tuning route.Tuning) (faults []string) {
	var subject Subject
	subject.examine(ctx, tuning.Timeout, func(ctx context.Context, report *relay.Report) { examineSink(ctx, report, name, sink, tuning) })
	for _, finding := range subject.Findings {
		text := finding.Message + "; " + finding.Fix
		if finding.Level != relay.LevelFailure || slices.ContainsFunc([]string{"`relay init`", format.ErrNeedsColumns.Error()}, func(part string) bool { return strings.Contains(text, part) }) {
			continue
		}
		if finding.Check != "deadline" {
			faults = append(faults, text)
		} else if faults == nil {
			faults = append(faults, "no answer within "+tuning.Timeout.String()+"; check that it is running, and its address")
		}
	}
	return faults
}
