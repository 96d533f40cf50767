package cli

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/term"
)

const (
	approximateNote = "approximate: the route reads the WAL, but these are the outbox's rows as they are now, in the order of their seq; " +
		"a saved name reads the WAL itself"
	resumedNote = ", after those of the earlier run"
)

func addSelectionFlags(command *cobra.Command, only *admin.Selection) {
	command.Flags().StringArrayVar(&only.AggregateIDs, "aggregate", nil, "only the events of the aggregate with this `ID`; may be repeated")
	command.Flags().StringArrayVar(&only.EventTypes, "event-type", nil, "only the events of this `TYPE`; may be repeated")
}

func (a *app) replayCommand() *cobra.Command {
	var request admin.ReplayRequest
	var dryRun bool
	command := &cobra.Command{
		Use:   "replay ROUTE --from POINT",
		Short: "Send past events again, while the live route keeps running",
		Long: `Send past events again, while the live route keeps running. The route's checkpoint does not move.
Each event keeps its id, and gains the header "replay".

If a replay is interrupted, the same command goes on from where it was.

` + pointHelp,
		Example: `  relay replay flights/events --from before-release
  relay replay flights/events --from 2h --aggregate RL101 --dry-run
  relay replay flights/events --from earliest --into search`,
		Args: cobra.ExactArgs(1),
	}
	flags := command.Flags()
	flags.StringVar(&request.From, "from", "", "the `POINT` to begin at")
	flags.StringVar(&request.To, "to", string(relay.AtCheckpoint), "the `POINT` to end at")
	flags.StringVar(&request.Into, "into", "", "send to the pipeline's sink or target of this `NAME` instead")
	flags.IntVar(&request.Rate, "rate", 0, "send at most `N` events a second (default: a quarter of a sink's limits.rate, or a target's)")
	flags.IntVar(&request.InFlight, "in-flight", 0, "keep at most `N` calls open (default: a quarter of a sink's limits.in_flight, or a target's)")
	flags.BoolVar(&dryRun, "dry-run", false, "count the events, and send none")
	addSelectionFlags(command, &request.Only)
	command.RunE = func(command *cobra.Command, arguments []string) error {
		request.Route = arguments[0]
		if err := request.Validate(); err != nil {
			return err
		}
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		ctx := command.Context()
		return a.againAfterRotation(ctx, configuration, func(configuration config.File) error {
			client := admin.NewClient(configuration.Config, a.log)
			if dryRun {
				return a.previewReplay(ctx, client, request)
			}
			return a.replay(ctx, client, request)
		})
	}
	return command
}

func replayProgressText(progress admin.Progress) string {
	if progress.Yielding {
		return countOf(progress.Events, "event") + ", slowed while the live route is behind"
	}
	return countOf(progress.Events, "event")
}

func (a *app) replay(ctx context.Context, client *admin.Client, request admin.ReplayRequest) error {
	show, erase := a.progressBar(replayProgressText)
	request.Progress = show
	result, err := client.Replay(ctx, request)
	erase()
	if err != nil {
		return err
	}
	summary := fmt.Sprintf("Replayed %s of %s", countOf(result.Events, "event"), request.Route)
	if request.Into != "" {
		summary += " into " + request.Into
	}
	if result.Resumed {
		summary += resumedNote
	}
	lines := []string{summary + "."}
	if result.Approximate {
		lines = append(lines, "The replay was "+approximateNote+".")
	}
	if result.Events == 0 && !result.RouteHasRun && request.To == string(relay.AtCheckpoint) {
		lines = append(lines, "The route has not run yet, so its checkpoint is at the start; add --to latest to go beyond it.")
	}
	if result.UsedStdout {
		return reportTo(os.Stderr, a, result, lines...)
	}
	return report(a, result, lines...)
}

func (a *app) previewReplay(ctx context.Context, client *admin.Client, request admin.ReplayRequest) error {
	show, erase := a.progressBar(replayProgressText)
	request.Progress = show
	preview, err := client.PreviewReplay(ctx, request)
	erase()
	if err != nil {
		return err
	}
	summary := "Would replay " + countOf(preview.Events, "event")
	if !preview.First.IsZero() {
		summary += " (" + term.Size(preview.Bytes) + "), " + writtenText(preview.Tally)
	}
	if preview.Resumed {
		summary += resumedNote
	}
	lines := []string{summary + ". Nothing was sent."}
	if preview.Approximate {
		lines = append(lines, "The replay would be "+approximateNote+".")
	}
	return report(a, struct {
		Route  string `json:"route"`
		DryRun bool   `json:"dry_run"`
		admin.ReplayPreview
	}{request.Route, true, preview}, lines...)
}

func writtenText(tally admin.Tally) string {
	return "written from " + tally.First.Format(time.RFC3339) + " to " + tally.Last.Format(time.RFC3339)
}
