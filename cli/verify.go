package cli

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/audit"
	"github.com/relay/relay/internal/term"
)

func (a *app) verifyCommand() *cobra.Command {
	var point string
	command := &cobra.Command{
		Use:   "verify ROUTE",
		Short: "Read the sink back, and audit it against the source's history",
		Long: `Read the sink back, and audit it against the source's history up to the route's checkpoint.
It consumes nothing, and is safe beside a running route.

Exit 1 if an event is missing, extra or out of order, or if there can be no audit.
Repeats are counted, but are no fault.

` + pointHelp,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().StringVar(&point, "from", "", "audit only from this `POINT` on (default: as far back as history reaches)")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		view, err := a.loadView(command, arguments[0])
		var from relay.Bound
		if err == nil && point != "" {
			from, err = view.Point("--from", point)
		}
		if err != nil {
			return err
		}
		bar := &term.Bar{Screen: term.Of(os.Stderr), Output: os.Stderr}
		result, err := view.Verify(command.Context(), from, func(stage string, progress admin.Progress) {
			if progress.Events > 0 {
				stage += ": " + countOf(progress.Events, "event")
			}
			if !a.json {
				bar.Show(progress.Fraction, stage)
			}
		})
		if bar.Clear(); err != nil {
			// Not wrapped: a history that does not reach back is no gap in the route.
			return fmt.Errorf("cannot audit %s: %v", view.Name, err) //nolint:errorlint // See above.
		}
		err = report(a, struct {
			Route string `json:"route"`
			admin.Audit
		}{view.Name, result}, auditText(term.Of(os.Stdout), view.Name, result))
		if err == nil && !result.Sound() {
			err = fmt.Errorf("%s has %d missing, %d extra and %d out of order", view.Name, result.Missing, result.Extra, result.OutOfOrder)
		}
		return err
	}
	return command
}

func auditText(screen term.Screen, name string, result admin.Audit) string {
	var counts, samples [][]term.Cell
	for _, fault := range []struct {
		name    string
		count   int64
		style   term.Style
		samples []audit.Sample
	}{
		{"missing", result.Missing, term.Bad, result.Samples.Missing}, {"extra", result.Extra, term.Bad, result.Samples.Extra},
		{"out of order", result.OutOfOrder, term.Bad, result.Samples.OutOfOrder}, {"repeated", result.Repeated, term.Warning, result.Samples.Repeated},
		{"parked", result.Parked, term.Warning, nil}, {"replayed", result.Replayed, term.Plain, nil},
	} {
		if fault.count == 0 {
			fault.style = term.Good
		}
		counts = append(counts, []term.Cell{{}, {Text: fault.name}, {Text: strconv.FormatInt(fault.count, 10), Style: fault.style}})
		for _, sample := range fault.samples {
			samples = append(samples, term.Cells(term.Plain, fault.name, sample.ID, strings.TrimSpace(sample.AggregateType+" "+sample.AggregateID), sample.Place))
		}
	}
	parts := []string{fmt.Sprintf("%s: %s in the source, %s in the sink\n%s",
		screen.Paint(term.Heading, name), countOf(result.Expected, "event"), countOf(result.Messages, "message"), screen.Table(counts))}
	if len(samples) > 0 {
		parts = append(parts, screen.Table(append([][]term.Cell{term.Cells(term.Heading, "SAMPLE", "ID", "AGGREGATE", "PLACE")}, samples...)))
	}
	var notes []string
	for _, caveat := range result.Caveats {
		notes = append(notes, screen.Paint(term.Warning, caveat))
	}
	if result.Missing > 0 {
		notes = append(notes, fmt.Sprintf("To send an aggregate's events again, run `relay replay %s --from earliest --aggregate ID`.", name))
	}
	if len(notes) > 0 {
		parts = append(parts, strings.Join(notes, "\n"))
	}
	return strings.Join(parts, "\n\n")
}
