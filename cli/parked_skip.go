package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) parkedSkipCommand() *cobra.Command {
	var flags parkedFlags
	var confirmed bool
	var reason string
	command := &cobra.Command{
		Use:   "skip ROUTE [ID...]",
		Short: "Drop parked events for good, and let their aggregates' later events go on",
		Long: `Drop parked events for good, and let their aggregates' later events go on.

With one ID, the command drops that event at once. With several IDs, --aggregate, --event-type
or --all, it needs --yes. Without --yes, it lists the events, changes nothing and exits 2.
Those three flags also select events that only wait behind a rejected event.
Deferred events are selected only with --deferred.

Each skipped event leaves a record of who skipped it, when and why, which ` + "`relay explain`" + ` shows.`,
		Example: `  relay parked skip flights/events --aggregate RL101 --yes --reason "test data"`,
		Args:    cobra.MinimumNArgs(1),
		PreRunE: flags.check,
	}
	flags.addTo(command)
	command.Flags().BoolVar(&confirmed, "yes", false, "drop all the selected events")
	command.Flags().StringVar(&reason, "reason", "", "keep this `TEXT` in the record of each skipped event")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		if len(arguments) == 1 && !flags.all && !flags.narrows() {
			if name, _, _ := strings.Cut(route, "@"); !slices.Contains(client.RouteNames(), name) {
				return admin.Usagef("%.100q is not a route; give the route first, as in `relay parked skip ROUTE ID`. The routes are %s",
					route, strings.Join(client.RouteNames(), ", "))
			}
			return admin.Usagef("name the events to skip: give their ids, --aggregate, --event-type or --all")
		}
		plan, err := client.SelectParked(ctx, route, flags.selection(arguments))
		if err != nil {
			return err
		}
		result := skipReport{Entries: plan.Entries, Events: plan.Events, Deferred: plan.Unlisted.Deferred}
		single := len(arguments) == 2 && !flags.narrows()
		switch {
		case plan.Events == 0:
			return report(a, result, withDeferredNote(plan, "No parked event matches, so nothing was skipped.")...)
		case !confirmed && !single:
			return reportPreview(a, result, nil, skipPreview(route, plan)...)
		}
		if result.Events, err = plan.Apply(ctx, reason); err != nil {
			return err
		}
		if single && result.Events == 0 {
			return fmt.Errorf("event %.100q has just been released, so it was not skipped; see `relay explain`", arguments[1])
		}
		if single {
			return report(a, plan.Entries[0], printablef("%s will never send event %s.", route, plan.Entries[0].ID))
		}
		result.Applied = true
		lines := []string{printablef("%s will never send %s.", route, countOf(result.Events, "event"))}
		if gone := plan.Events - result.Events; gone > 0 {
			lines = append(lines, "Not skipped: "+countOf(gone, "event")+" that had just been released.")
		}
		return report(a, result, withDeferredNote(plan, lines...)...)
	})
	return command
}

type skipReport struct {
	// Entries may have only the first of the Events.
	Entries []admin.ParkedEvent `json:"entries"`
	Events  int                 `json:"events"`
	// Deferred counts the events that only --deferred would select.
	Deferred int  `json:"deferred,omitempty"`
	Applied  bool `json:"applied"`
}

// previewedAggregates bounds the rows of a preview.
const previewedAggregates = 20

func skipPreview(route string, plan *admin.SkipPlan) []string {
	counts := fmt.Sprintf("Rejected: %d. Only waiting behind a rejected event: %d.", plan.Events-plan.Waiting-plan.Deferred, plan.Waiting)
	if plan.Deferred > 0 {
		counts += fmt.Sprintf(" Deferred: %d.", plan.Deferred)
	}
	shown := plan.ParkedTotals
	shown.Aggregates = shown.Aggregates[:min(len(shown.Aggregates), previewedAggregates)]
	lines := []string{printablef("%s would never send %s:", route, countOf(plan.Events, "event"))}
	for row := range strings.Lines(parkedTable(term.Screen{}, shown)) {
		lines = append(lines, "  "+strings.TrimRight(row, "\n"))
	}
	if more := len(plan.Aggregates) - len(shown.Aggregates); more > 0 {
		lines = append(lines, "Not shown: "+countOf(more, "more aggregate")+". To see all, run `relay parked list` with the same selection.")
	}
	return withDeferredNote(plan, append(lines, counts)...)
}

func withDeferredNote(plan *admin.SkipPlan, lines ...string) []string {
	if plan.Unlisted.Deferred == 0 {
		return lines
	}
	return append(lines, "Left alone: "+countOf(plan.Unlisted.Deferred, "deferred event")+". Add --deferred to select them too.")
}
