package cli

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/term"
)

type statusReport struct {
	Time   time.Time     `json:"time"`
	Routes []routeStatus `json:"routes"`
}

type routeStatus struct {
	admin.Status
	Advice []health.Advice `json:"problems"`
}

// adviser gives commands that select the same config as this one, as the status page's do.
func (a *app) adviser(command *cobra.Command) health.Adviser {
	if a.usesShorthand(command) {
		return health.AdviserForFlags(len(a.sinks))
	}
	if info, err := os.Stat(a.configFile); err != nil || !info.Mode().IsRegular() {
		return health.AdviserForFile("")
	}
	return health.AdviserForFile(a.configFile)
}

func (a *app) statusCommand() *cobra.Command {
	var watch bool
	var timeout time.Duration
	command := &cobra.Command{
		Use:   "status [ROUTE]",
		Short: "Show each route's leader, state, lag and problems",
		Long: `Show each route's leader, state, lag, breaker and parked count, and then its problems.

The problems are those that the route's leader reports, whichever instance that is. A route
with none is healthy. docs/reference/problems.md describes each kind.

Lag is how long the oldest event that is neither delivered nor parked has waited. It is read from
the source itself, so it needs no running instance. It is "unknown" if relay cannot tell.

Exit 1 only if a route's state cannot be read.`,
		Args: cobra.MaximumNArgs(1),
	}
	command.Flags().BoolVarP(&watch, "watch", "w", false, "look again every two seconds, until interrupted")
	command.Flags().DurationVar(&timeout, "timeout", 10*time.Second, "give up on a route's lag after this long")
	command.PreRunE = require(func() bool { return timeout > 0 }, "--timeout: give a duration above zero")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		read := func() (result statusReport, err error) {
			result.Time = time.Now().UTC()
			statuses, err := client.Status(ctx, timeout, arguments...)
			for _, status := range statuses {
				result.Routes = append(result.Routes, routeStatus{status, a.adviser(command).DescribeAll(status.Route, status.Problems)})
			}
			return result, err
		}
		if watch {
			return a.watchStatus(ctx, read)
		}
		result, err := read()
		if err != nil {
			return err
		}
		if err := report(a, result, statusText(term.Of(os.Stdout), result.Routes)); err != nil {
			return err
		}
		if slices.ContainsFunc(result.Routes, func(status routeStatus) bool { return status.State == admin.Unknown }) {
			return errors.New("not every route's state could be read; `relay doctor` tests the connections")
		}
		return nil
	})
	return command
}

// watchStatus returns nil when the context ends. It redraws a terminal, and appends to a pipe.
func (a *app) watchStatus(ctx context.Context, read func() (statusReport, error)) error {
	const clearScreen = "\x1b[H\x1b[2J"
	screen := term.Of(os.Stdout)
	for {
		result, err := read()
		if err != nil || ctx.Err() != nil {
			return err
		}
		heading := screen.Paint(term.Faint, result.Time.Format(time.RFC3339))
		table := statusText(screen, result.Routes)
		if screen.Live {
			err = report(a, result, clearScreen+heading, table)
		} else {
			err = report(a, result, heading, table, "")
		}
		// A source that is slow to answer is asked less often.
		if err != nil || !backoff.Sleep(ctx, max(2*time.Second, time.Since(result.Time))) {
			return err
		}
	}
}

func statusText(screen term.Screen, statuses []routeStatus) string {
	rows := [][]term.Cell{term.Cells(term.Heading, "ROUTE", "STATE", "LAG", "BREAKER", "PARKED", "LEADER")}
	var notes []string
	for _, status := range statuses {
		rows = append(rows, statusRow(status.Status))
		addNote := func(text string) {
			notes = append(notes, screen.Paint(term.Heading, status.Route)+": "+term.Printable(text))
		}
		for _, problem := range status.Problems {
			addNote(health.Line(status.Route, problem))
		}
		if status.LagError != "" && status.State != routestats.Halted {
			addNote("its lag is unknown: " + status.LagError)
		}
	}
	if len(notes) == 0 {
		return screen.Table(rows)
	}
	return screen.Table(rows) + "\n\n" + strings.Join(notes, "\n")
}

var stateStyles = map[routestats.State]term.Style{
	routestats.Running: term.Good, routestats.Starting: term.Warning, routestats.Paused: term.Warning, routestats.Stopped: term.Warning,
	routestats.Reconnecting: term.Bad, routestats.Halted: term.Bad, admin.Unknown: term.Bad,
}

func statusRow(status admin.Status) []term.Cell {
	lag := term.Cell{Text: "unknown", Style: term.Bad}
	if seconds := status.LagSeconds; seconds != nil {
		lag = term.Cell{Text: term.Span(time.Duration(*seconds * float64(time.Second)))}
		if *seconds >= 30 {
			lag.Style = term.Warning
		}
	}
	breaker := term.Cell{Text: string(status.Breaker)}
	if status.Breaker != resilience.Closed {
		breaker.Style = term.Bad
	}
	parked := term.Cell{Text: strconv.Itoa(status.Parked)}
	if status.Parked > 0 {
		parked.Style = term.Warning
	}
	if status.State == admin.Unknown {
		breaker.Text = "-"
		parked.Text = "-"
	}
	state := term.Cell{Text: string(status.State), Style: stateStyles[status.State]}
	if status.State == routestats.Running && len(status.Problems) > 0 {
		state.Style = term.Warning
		if status.Problems[0].Severity == health.Critical {
			state.Style = term.Bad
		}
	}
	leader := term.Cell{Text: cmp.Or(status.Leader, "-"), Style: term.Faint}
	return []term.Cell{{Text: status.Route}, state, lag, breaker, parked, leader}
}
