package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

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
	var patience time.Duration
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
	command.Flags().DurationVar(&patience, "timeout", 10*time.Second, "give up on a route's lag after this long")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		if patience <= 0 {
			return usagef("--timeout: give a duration above zero")
		}
		lines, err := a.loadTimelines(command, arguments)
		if err != nil {
			return err
		}
		for ctx, screen := command.Context(), term.Of(os.Stdout); ; {
			result := survey(ctx, lines, patience)
			text := result.text(screen)
			switch {
			case !watch:
				return cmp.Or(report(a, result, text), result.failure())
			case ctx.Err() != nil:
				return nil //nolint:nilerr // A signal is how watching ends.
			case screen.Live:
				text = "\x1b[H\x1b[2J" + screen.Paint(term.Faint, result.Time.Format(time.RFC3339)) + "\n" + text
			default:
				text = result.Time.Format(time.RFC3339) + "\n" + text + "\n"
			}
			// A source that is slow to answer is asked less often.
			if err := report(a, result, text); err != nil || !backoff.Sleep(ctx, max(2*time.Second, time.Since(result.Time))) {
				return err
			}
		}
	}
	return command
}

func survey(ctx context.Context, lines []admin.Timeline, patience time.Duration) statusReport {
	result := statusReport{Time: time.Now().UTC(), Routes: make([]admin.Status, len(lines))}
	var looking errgroup.Group
	looking.SetLimit(4) // Each look at the WAL takes a slot.
	for i, line := range lines {
		looking.Go(func() error {
			result.Routes[i] = line.Status(ctx, patience)
			return nil
		})
	}
	_ = looking.Wait() // A failure is part of the status.
	return result
}

func (r statusReport) failure() error {
	if slices.ContainsFunc(r.Routes, func(status admin.Status) bool { return status.State == admin.Unknown }) {
		return errors.New("not every route's state could be read; `relay doctor` tests the connections")
	}
	return nil
}

var stateStyles = map[routestats.State]term.Style{
	routestats.Running: term.Good, routestats.Starting: term.Warning, routestats.Paused: term.Warning, routestats.Stopped: term.Warning,
	routestats.Reconnecting: term.Bad, routestats.Halted: term.Bad, admin.Unknown: term.Bad,
}

func (r statusReport) text(screen term.Screen) string {
	rows := [][]term.Cell{term.Cells(term.Heading, "ROUTE", "STATE", "LAG", "BREAKER", "PARKED", "LEADER")}
	var notes []string
	for _, status := range r.Routes {
		note := func(applies bool, text string) {
			if applies {
				notes = append(notes, screen.Paint(term.Heading, status.Route)+": "+term.Printable(text))
			}
		}
		lag, breaker, parked := term.Cell{Text: "unknown", Style: term.Bad}, term.Cell{Text: string(status.Breaker)}, term.Cell{Text: strconv.Itoa(status.Parked)}
		if seconds := status.LagSeconds; seconds != nil {
			if lag = (term.Cell{Text: term.Span(time.Duration(*seconds * float64(time.Second)))}); *seconds >= 30 {
				lag.Style = term.Warning
			}
		}
		if status.Breaker != resilience.Closed {
			breaker.Style = term.Bad
		}
		if status.Parked > 0 {
			parked.Style = term.Warning
		}
		if status.State == admin.Unknown {
			breaker.Text, parked.Text = "-", "-"
		}
		rows = append(rows, []term.Cell{
			{Text: status.Route}, {Text: string(status.State), Style: stateStyles[status.State]}, lag, breaker, parked, {Text: cmp.Or(status.Leader, "-"), Style: term.Faint},
		})
		note(status.Reason != "", status.Reason)
		note(status.Conflict != "", status.Conflict)
		note(status.State == routestats.Stopped, "no instance is running it; start one with `relay run`")
		note(status.LagError != "" && status.State != routestats.Halted, "its lag is unknown: "+status.LagError)
		note(status.Parked > 0, fmt.Sprintf("see `relay parked list %s`", status.Route))
	}
	if len(notes) == 0 {
		return screen.Table(rows)
	}
	return screen.Table(rows) + "\n\n" + strings.Join(notes, "\n")
}
