package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/term"
)

func (a *app) doctorCommand() *cobra.Command {
	var timeout time.Duration
	var verbose bool
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Test every connection, privilege and risky setting, and give the fix for each finding",
		Long: `Test every connection, privilege and risky setting, and give the fix for each finding.

It changes nothing and sends no event, so it is safe beside a running daemon. Run it
with the daemon's credentials. It exits 1 on a failure, and 0 on warnings alone.

For a config with more than 10 routes, it only counts the checks that pass, and prints
each kind of problem once with the routes that have it. --verbose prints every check.`,
		Args: cobra.NoArgs,
	}
	command.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "give up on a source, route or sink after this long")
	command.Flags().BoolVar(&verbose, "verbose", false, "print every check, however many routes there are")
	command.PreRunE = require(func() bool { return timeout > 0 }, "--timeout needs a duration above zero")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, _ []string) error {
		result, err := client.Doctor(ctx, timeout)
		if err != nil {
			return err
		}
		text := doctorText
		if len(client.RouteNames()) > mostRoutesInFull && !verbose {
			text = doctorSummary
		}
		if err := report(a, result, text(term.Of(os.Stdout), result)); err != nil {
			return err
		}
		if result.Failures > 0 {
			return errors.New("not every check passed")
		}
		return nil
	})
	return command
}

var levelCells = map[relay.Level]term.Cell{
	relay.LevelOK:      {Text: "ok", Style: term.Good},
	relay.LevelSkipped: {Text: "skip", Style: term.Faint},
	relay.LevelWarning: {Text: "WARN", Style: term.Warning},
	relay.LevelFailure: {Text: "FAIL", Style: term.Bad},
}

// doctorText has a heading for each subject, and a line for each finding and each fix.
// A problem that several subjects share is spelled out once.
func doctorText(screen term.Screen, result doctor.Result) string {
	var rows [][]term.Cell
	var heading string
	firstWith := map[relay.Finding]string{}
	for _, entry := range result.Findings {
		if next := strings.TrimSpace(entry.Kind + " " + entry.Name); next != heading {
			heading = next
			rows = append(rows, nil, term.Cells(term.Heading, heading))
		}
		if first, repeated := firstWith[entry.Finding]; repeated {
			entry.Message = "the same as for " + first
			entry.Fix = ""
		} else if entry.Fix != "" {
			firstWith[entry.Finding] = heading
		}
		rows = append(rows, findingRows(entry)...)
	}
	rows = append(rows, nil, doctorTotal(result))
	return screen.Table(rows[1:]) // The first row is empty.
}

func findingRows(entry doctor.Entry) [][]term.Cell {
	rows := [][]term.Cell{{{}, levelCells[entry.Level], {Text: entry.Check}, {Text: entry.Message}}}
	if entry.Fix != "" {
		rows = append(rows, []term.Cell{{}, {}, {}, {Text: "fix: " + entry.Fix, Style: term.Heading}})
	}
	return rows
}

func doctorTotal(result doctor.Result) []term.Cell {
	style := term.Good
	if result.Failures > 0 {
		style = term.Bad
	} else if result.Warnings > 0 {
		style = term.Warning
	}
	total := fmt.Sprintf("%d passed, %d skipped, %s, %s",
		result.Passed, result.Skipped, countOf(result.Warnings, "warning"), countOf(result.Failures, "failure"))
	return term.Cells(style, total)
}
