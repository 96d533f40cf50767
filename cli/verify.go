package cli

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/audit"
	"github.com/relay/relay/internal/term"
)

func (a *app) verifyCommand() *cobra.Command {
	var from string
	command := &cobra.Command{
		Use:   "verify ROUTE",
		Short: "Read the sink's messages, and compare them with the source's history",
		Long: `Read the sink's messages, and compare them with the source's history up to the route's checkpoint.
It consumes nothing, and is safe beside a running route.

Exit 1 if an event is missing, extra or out of order, or if there can be no audit.
Duplicates are counted, and are not an error. Nor are the events that are
parked or deferred, or that were skipped, dead-lettered or expired.

` + pointHelp,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().StringVar(&from, "from", "", "audit only from this `POINT` on (default: as far back as history reaches)")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		show, erase := a.progressBar(auditProgressText)
		result, err := client.Verify(ctx, arguments[0], from, show)
		erase()
		if err != nil {
			return err
		}
		if err := report(a, result, auditText(term.Of(os.Stdout), result)); err != nil {
			return err
		}
		if !result.Passed() {
			return fmt.Errorf("%s has %d missing, %d extra and %d out of order", result.Route, result.Missing, result.Extra, result.OutOfOrder)
		}
		return nil
	})
	return command
}

func auditProgressText(progress admin.Progress) string {
	if progress.Events == 0 {
		return progress.Stage
	}
	return progress.Stage + ": " + countOf(progress.Events, "event")
}

func auditText(screen term.Screen, result admin.Audit) string {
	var counts [][]term.Cell
	samples := [][]term.Cell{term.Cells(term.Heading, "SAMPLE", "ID", "AGGREGATE", "PLACE")}
	add := func(name string, count int64, style term.Style, examples []audit.Sample) {
		if count == 0 {
			style = term.Good
		}
		counts = append(counts, []term.Cell{{}, {Text: name}, {Text: strconv.FormatInt(count, 10), Style: style}})
		for _, sample := range examples {
			aggregate := strings.TrimSpace(sample.AggregateType + " " + sample.AggregateID)
			samples = append(samples, term.Cells(term.Plain, name, sample.ID, aggregate, sample.Place))
		}
	}
	add("missing", result.Missing, term.Bad, result.Samples.Missing)
	add("extra", result.Extra, term.Bad, result.Samples.Extra)
	add("out of order", result.OutOfOrder, term.Bad, result.Samples.OutOfOrder)
	add("repeated", result.Repeated, term.Warning, result.Samples.Repeated)
	add("parked", result.Parked, term.Warning, nil)
	add("deferred", result.Deferred, term.Warning, nil)
	add("skipped", result.Skipped, term.Warning, nil)
	add("dead-lettered", result.DeadLettered, term.Warning, nil)
	add("expired", result.Expired, term.Warning, nil)
	add("replayed", result.Replayed, term.Plain, nil)

	parts := []string{fmt.Sprintf("%s: %s in the source, %s in the sink\n%s",
		screen.Paint(term.Heading, result.Route), countOf(result.Expected, "event"), countOf(result.Messages, "message"), screen.Table(counts))}
	if len(samples) > 1 {
		parts = append(parts, screen.Table(samples))
	}
	var notes []string
	for _, caveat := range result.Caveats {
		notes = append(notes, screen.Paint(term.Warning, caveat))
	}
	if result.Missing > 0 {
		notes = append(notes, "To send an aggregate's events again, run `relay replay "+result.Route+" --from earliest --aggregate ID`.")
	}
	if len(notes) > 0 {
		parts = append(parts, strings.Join(notes, "\n"))
	}
	return strings.Join(parts, "\n\n")
}
