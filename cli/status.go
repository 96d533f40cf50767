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
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/term"
)

type statusReport struct {
	Time   time.Time      `json:"time"`
	Routes []admin.Status `json:"routes"`
}

func (a *app) statusCommand() *cobra.Command {
	var watch bool
	var timeout time.Duration
	command := &cobra.Command{
		Use:   "status [ROUTE]",
		Short: "Show each route's leader, state, lag, breaker and parked count",
		Long: `Show each route's leader, state, lag, breaker and parked count.

Lag is the age of the oldest event that is neither delivered nor parked. It is read from the
source itself, so it is true whether or not any instance is running.

Exit 1 only if a route's state cannot be read.`,
		Args: cobra.MaximumNArgs(1),
	}
	command.Flags().BoolVarP(&watch, "watch", "w", false, "look again every two seconds, until interrupted")
	command.Flags().DurationVar(&timeout, "timeout", 10*time.Second, "give up on a route's lag after this long")
	command.PreRunE = require(func() bool { return timeout > 0 }, "--timeout: give a duration above zero")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		read := func() (result statusReport, err error) {
			result.Time = time.Now().UTC()
			result.Routes, err = client.Status(ctx, timeout, arguments...)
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
		if slices.ContainsFunc(result.Routes, func(status admin.Status) bool { return status.State == admin.Unknown }) {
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

func statusText(screen term.Screen, statuses []admin.Status) string {
	rows := [][]term.Cell{term.Cells(term.Heading, "ROUTE", "STATE", "LAG", "BREAKER", "PARKED", "LEADER")}
	var notes []string
	for _, status := range statuses {
		rows = append(rows, statusRow(status))
		addIf := func(applies bool, text string) {
			if applies {
				notes = append(notes, screen.Paint(term.Heading, status.Route)+": "+term.Printable(text))
			}
		}
		addIf(status.Reason != "", status.Reason)
		addIf(status.Conflict != "", status.Conflict)
		addIf(status.State == routestats.Stopped, "no instance is running it; start one with `relay run`")
		addIf(status.LagError != "" && status.State != routestats.Halted, "its lag is unknown: "+status.LagError)
		addIf(status.Parked > 0, "see `relay parked list "+status.Route+"`")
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
	leader := term.Cell{Text: cmp.Or(status.Leader, "-"), Style: term.Faint}
	return []term.Cell{{Text: status.Route}, state, lag, breaker, parked, leader}
}
