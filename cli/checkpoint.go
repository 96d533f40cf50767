package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/term"
)

const pointHelp = `A POINT is earliest, latest, checkpoint (where the route is), a saved name, an RFC 3339
time, a duration ago like 2h, or a position that relay printed.`

func (a *app) checkpointCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "checkpoint",
		Short: "Name and move a route's position",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usagef("checkpoint needs a subcommand; see `relay checkpoint --help`")
		},
	}
	command.AddCommand(a.checkpointListCommand(), a.saveCommand(), a.dropCommand(), a.resetCommand())
	return command
}

// keptReport is a saved checkpoint or an unfinished replay.
type keptReport struct {
	Name     string    `json:"name"`
	Created  time.Time `json:"created"`
	By       string    `json:"by"`
	Expires  time.Time `json:"expires"`
	Position string    `json:"position"`
	WALBytes *int64    `json:"wal_bytes,omitempty"`
	Rows     *int64    `json:"rows,omitempty"`
	Lost     string    `json:"lost,omitempty"`
	Command  string    `json:"command,omitempty"`
	Runner   string    `json:"runner,omitempty"`
}

func describeKept(ctx context.Context, line admin.Timeline, kept admin.Kept) (keptReport, error) {
	cost, err := line.Cost(ctx, kept)
	if !cost.Expires.IsZero() && cost.Expires.Before(kept.Expires) {
		kept.Expires = cost.Expires.UTC()
	}
	described := keptReport{
		Name: kept.Name, Created: kept.Created, By: kept.By, Expires: kept.Expires,
		WALBytes: cost.WALBytes, Rows: cost.Rows, Lost: cost.Lost, Command: kept.Command, Runner: kept.Runner,
	}
	if !kept.IsReplay() {
		described.Position = archive.Token(kept.Position)
	}
	return described, err
}

func (k keptReport) holds() term.Cell {
	switch {
	case k.Lost != "":
		return term.Cell{Text: "lost: " + k.Lost, Style: term.Bad}
	case k.Runner != "":
		return term.Cell{Text: "running: " + k.Command}
	case k.Command != "":
		return term.Cell{Text: "interrupted: " + k.Command, Style: term.Warning}
	case k.WALBytes != nil:
		return term.Cell{Text: term.Size(*k.WALBytes) + " of WAL"}
	case k.Rows != nil:
		return term.Cell{Text: fmt.Sprintf("about %d rows", *k.Rows)}
	}
	return term.Cell{Text: "nothing"}
}

type checkpointsReport struct {
	Route string `json:"route"`
	// Position is empty if the route has not run.
	Position string        `json:"position"`
	Saved    []keptReport  `json:"saved"`
	Replays  []keptReport  `json:"replays"`
	Resets   []admin.Reset `json:"resets"`
}

func listCheckpoints(ctx context.Context, line admin.Timeline) (checkpointsReport, error) {
	view, err := line.View(ctx)
	listed := checkpointsReport{Route: line.Name, Position: archive.Token(view.Record.Position), Saved: []keptReport{}, Replays: []keptReport{}}
	if err != nil {
		return listed, err
	}
	for _, kept := range view.Kept {
		described, err := describeKept(ctx, line, kept)
		switch {
		case err != nil:
			return listed, err
		case kept.IsReplay():
			listed.Replays = append(listed.Replays, described)
		default:
			listed.Saved = append(listed.Saved, described)
		}
	}
	listed.Resets, err = line.Resets(ctx)
	return listed, err
}

func (a *app) checkpointListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list [ROUTE]",
		Short: "List positions, saved checkpoints with their cost, unfinished replays and past resets",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			lines, err := a.loadTimelines(command, arguments)
			if err != nil {
				return err
			}
			routes, texts := make([]checkpointsReport, len(lines)), make([]string, len(lines))
			for i, line := range lines {
				if routes[i], err = listCheckpoints(command.Context(), line); err != nil {
					return fmt.Errorf("%s: %w", line.Name, err)
				}
				texts[i] = routes[i].text(term.Of(os.Stdout))
			}
			return report(a, struct {
				Routes []checkpointsReport `json:"routes"`
			}{routes}, strings.Join(texts, "\n\n"))
		},
	}
}

// shortPosition keeps a stream's thousands of shards off the screen.
func shortPosition(token string) string {
	if len(token) > 500 {
		return "a position that only --json has room for"
	}
	return token
}

func (c checkpointsReport) text(screen term.Screen) string {
	place := "is at " + screen.Paint(term.Faint, shortPosition(c.Position))
	if c.Position == "" {
		place = "has not run yet"
	}
	parts := []string{screen.Paint(term.Heading, c.Route) + " " + place}
	rows := [][]term.Cell{term.Cells(term.Heading, "", "NAME", "SAVED", "BY", "EXPIRES", "HOLDS")}
	for _, kept := range append(c.Saved, c.Replays...) {
		rows = append(rows, append(term.Cells(term.Plain, "", kept.Name, kept.Created.Format(time.RFC3339), kept.By, "in "+term.Span(time.Until(kept.Expires))), kept.holds()))
	}
	if len(rows) > 1 {
		parts = append(parts, screen.Table(rows))
	}
	rows = [][]term.Cell{term.Cells(term.Heading, "", "RESET", "BY", "TO", "OUTCOME")}
	for _, reset := range c.Resets {
		outcome := term.Cell{Text: "done"}
		if !reset.Finished {
			outcome = term.Cell{Text: "not finished", Style: term.Bad}
		} else if reset.AcceptedGap != "" {
			outcome = term.Cell{Text: "accepted a " + reset.AcceptedGap, Style: term.Warning}
		}
		rows = append(rows, append(term.Cells(term.Plain, "", reset.At.Format(time.RFC3339), reset.By, fmt.Sprintf("%.40s", reset.To)), outcome))
	}
	if len(rows) > 1 {
		parts = append(parts, screen.Table(rows))
	}
	return strings.Join(parts, "\n")
}

func (a *app) saveCommand() *cobra.Command {
	var expires string
	command := &cobra.Command{
		Use:   "save ROUTE NAME",
		Short: "Name a route's checkpoint, and keep what follows it for a replay or a reset",
		Long: `Name a route's checkpoint, and keep what follows it for a replay or a reset.

On the WAL that takes a copy of the route's slot, which holds WAL on the server's disk.
On a polled table it holds back retention. A DynamoDB stream keeps its records for a fixed time.`,
		Args: cobra.ExactArgs(2),
	}
	command.Flags().StringVar(&expires, "expires", "24h", "have a running relay drop it after this `DURATION`")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		life, err := config.ParseDuration(expires)
		if err != nil {
			return usagef("--expires: give a duration like 90m, 24h or 7d")
		}
		view, err := a.loadView(command, arguments[0])
		if err != nil {
			return err
		}
		kept, err := view.Save(command.Context(), arguments[1], life)
		if err != nil {
			return err
		}
		saved, _ := describeKept(command.Context(), view.Timeline, kept) // It is saved, whether or not its cost can be told.
		text := fmt.Sprintf("Saved the checkpoint of %s as %s, until %s.", view.Name, kept.Name, saved.Expires.Format(time.RFC3339))
		if saved.WALBytes != nil {
			text += fmt.Sprintf("\nIt holds all the WAL that the server writes until then, unless you run `relay checkpoint drop %s %s`.", view.Name, kept.Name)
		}
		return report(a, struct {
			Route string `json:"route"`
			keptReport
		}{view.Name, saved}, text)
	}
	return command
}

func (a *app) dropCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "drop ROUTE NAME",
		Short: "Forget a saved checkpoint or an interrupted replay, and free what it holds",
		Args:  cobra.ExactArgs(2),
		RunE: func(command *cobra.Command, arguments []string) error {
			view, err := a.loadView(command, arguments[0])
			if err == nil {
				err = view.Drop(access.OverrideReadOnly(command.Context()), arguments[1])
			}
			if err != nil {
				return err
			}
			return report(a, struct {
				Route string `json:"route"`
				Name  string `json:"name"`
			}{view.Name, arguments[1]}, fmt.Sprintf("Nothing is kept for %s any longer.", arguments[1]))
		},
	}
}
