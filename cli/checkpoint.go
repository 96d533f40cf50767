package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/term"
)

const pointHelp = `A POINT is earliest, latest, checkpoint (where the route is), a saved name, an RFC 3339
time, a duration ago like 2h, or a position that relay printed.`

func (a *app) checkpointListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list [ROUTE]",
		Short: "List positions, saved checkpoints with their cost, unfinished replays and past resets",
		Args:  cobra.MaximumNArgs(1),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			routes, err := client.ListCheckpoints(ctx, arguments...)
			if err != nil {
				return err
			}
			var texts []string
			for _, checkpoints := range routes {
				texts = append(texts, checkpointsText(term.Of(os.Stdout), checkpoints))
			}
			return report(a, struct {
				Routes []admin.Checkpoints `json:"routes"`
			}{routes}, strings.Join(texts, "\n\n"))
		}),
	}
}

// shortPosition keeps a stream's thousands of shards off the screen.
func shortPosition(token string) string {
	if len(token) > 500 {
		return "a position that only --json has room for"
	}
	return token
}

func checkpointsText(screen term.Screen, list admin.Checkpoints) string {
	place := "is at " + screen.Paint(term.Faint, shortPosition(list.Position))
	if list.Position == "" {
		place = "has not run yet"
	}
	parts := []string{screen.Paint(term.Heading, list.Route) + " " + place}
	if len(list.Saved)+len(list.Replays) > 0 {
		parts = append(parts, screen.Table(savedRows(list)))
	}
	if len(list.Resets) > 0 {
		parts = append(parts, screen.Table(resetRows(list.Resets)))
	}
	return strings.Join(parts, "\n")
}

func savedRows(list admin.Checkpoints) [][]term.Cell {
	rows := [][]term.Cell{term.Cells(term.Heading, "", "NAME", "SAVED", "BY", "EXPIRES", "HOLDS")}
	add := func(name, by string, created, expires time.Time, holds term.Cell) {
		row := term.Cells(term.Plain, "", name, created.Format(time.RFC3339), by, "in "+term.Span(time.Until(expires)))
		rows = append(rows, append(row, holds))
	}
	for _, saved := range list.Saved {
		holds := term.Cell{Text: saved.Holds()}
		if saved.Lost != "" {
			holds = term.Cell{Text: "lost: " + saved.Lost, Style: term.Bad}
		}
		add(saved.Name, saved.By, saved.Created, saved.Expires, holds)
	}
	for _, job := range list.Replays {
		state := term.Cell{Text: "running: " + job.Command}
		if job.Runner == "" {
			state = term.Cell{Text: "interrupted: " + job.Command, Style: term.Warning}
		}
		add(job.Name, job.By, job.Created, job.Expires, state)
	}
	return rows
}

func resetRows(resets []admin.Reset) [][]term.Cell {
	rows := [][]term.Cell{term.Cells(term.Heading, "", "RESET", "BY", "TO", "OUTCOME")}
	for _, reset := range resets {
		outcome := term.Cell{Text: "done"}
		if !reset.Finished {
			outcome = term.Cell{Text: "not finished", Style: term.Bad}
		} else if reset.AcceptedGap != "" {
			outcome = term.Cell{Text: "accepted a " + reset.AcceptedGap, Style: term.Warning}
		}
		row := term.Cells(term.Plain, "", reset.At.Format(time.RFC3339), reset.By, fmt.Sprintf("%.40s", reset.To))
		rows = append(rows, append(row, outcome))
	}
	return rows
}

func (a *app) saveCommand() *cobra.Command {
	var expires string
	var lifetime time.Duration
	command := &cobra.Command{
		Use:   "save ROUTE NAME",
		Short: "Save a route's checkpoint under a name, and keep the later events for a replay or a reset",
		Long: `Save a route's checkpoint under a name, and keep the later events for a replay or a reset.

On the WAL that takes a copy of the route's slot, which holds WAL on the server's disk.
On a polled table it holds back retention. A DynamoDB stream keeps its records for a fixed time.`,
		Args: cobra.ExactArgs(2),
	}
	command.Flags().StringVar(&expires, "expires", "24h", "have a running relay drop it after this `DURATION`")
	command.PreRunE = func(*cobra.Command, []string) (err error) {
		if lifetime, err = spec.ParseDuration(expires); err != nil {
			return admin.Usagef("--expires: give a duration like 90m, 24h or 7d")
		}
		return nil
	}
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		saved, err := client.SaveCheckpoint(ctx, route, arguments[1], lifetime)
		if err != nil {
			return err
		}
		lines := []string{fmt.Sprintf("Saved the checkpoint of %s as %s, until %s.", route, saved.Name, saved.Expires.Format(time.RFC3339))}
		if saved.WALBytes != nil {
			lines = append(lines, fmt.Sprintf(
				"It holds all the WAL that the server writes until then, unless you run `relay checkpoint drop %s %s`.", route, saved.Name))
		}
		return report(a, struct {
			Route string `json:"route"`
			admin.Savepoint
		}{route, saved}, lines...)
	})
	return command
}

func (a *app) dropCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "drop ROUTE NAME",
		Short: "Delete a saved checkpoint or an interrupted replay, and free the rows or WAL that it keeps",
		Args:  cobra.ExactArgs(2),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			route, name := arguments[0], arguments[1]
			if err := client.DropCheckpoint(ctx, route, name); err != nil {
				return err
			}
			return report(a, struct {
				Route string `json:"route"`
				Name  string `json:"name"`
			}{route, name}, fmt.Sprintf("Nothing is kept for %s any longer.", name))
		}),
	}
}
