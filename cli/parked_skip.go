package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) parkedSkipCommand() *cobra.Command {
	var flags parkedFlags
	var confirmed bool
	command := &cobra.Command{
		Use:   "skip ROUTE [ID...]",
		Short: "Drop parked events for good, and let their aggregates' later events go on",
		Long: `Drop parked events for good, and let their aggregates' later events go on.

With one ID, the command drops that event at once. With several IDs, --aggregate, --event-type
or --all, it needs --yes. Without --yes, it lists the events, changes nothing and exits 2.
Those three flags also select events that only wait behind a rejected event.`,
		Example: "  relay parked skip flights/events --aggregate RL101 --yes",
		Args:    cobra.MinimumNArgs(1),
		PreRunE: flags.check,
	}
	flags.addTo(command)
	command.Flags().BoolVar(&confirmed, "yes", false, "drop all the selected events")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		switch {
		case len(arguments) == 1 && !flags.all && !flags.narrows():
			return admin.Usagef("name the events to skip: give their ids, --aggregate, --event-type or --all")
		case len(arguments) == 2 && !flags.narrows():
			skipped, err := client.SkipParked(ctx, route, arguments[1])
			if err != nil {
				return err
			}
			return report(a, skipped, printablef("%s will never send event %s.", skipped.Route, skipped.ID))
		}
		events, err := client.SelectParked(ctx, route, flags.selection(arguments))
		if err != nil {
			return err
		}
		result := skipReport{Entries: events}
		if len(events) == 0 {
			return report(a, result, "No parked event matches, so nothing was skipped.")
		}
		if !confirmed {
			return reportPreview(a, result, nil, skipPreview(route, events)...)
		}
		if err := admin.SkipSelected(ctx, events); err != nil {
			return err
		}
		result.Applied = true
		return report(a, result, printablef("%s will never send %s.", route, countOf(len(events), "event")))
	})
	return command
}

type skipReport struct {
	Entries []admin.ParkedEvent `json:"entries"`
	Applied bool                `json:"applied"`
}

func skipPreview(route string, events []admin.ParkedEvent) []string {
	waiting := 0
	for _, event := range events {
		if event.Reason == "" {
			waiting++
		}
	}
	return []string{
		printablef("%s would never send %s:", route, countOf(len(events), "event")),
		parkedTable(term.Screen{}, events),
		fmt.Sprintf("Rejected: %d. Only waiting behind a rejected event: %d.", len(events)-waiting, waiting),
	}
}
