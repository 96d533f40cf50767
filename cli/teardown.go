package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

// teardownReport is what a teardown drops, or would drop.
type teardownReport struct {
	routesReport
	Applied bool `json:"applied"`
	admin.Inventory
	// Refusal is why a teardown with --yes would fail. Only a preview has it.
	Refusal string `json:"refusal,omitempty"`
}

func (a *app) teardownCommand() *cobra.Command {
	var confirmed bool
	command := &cobra.Command{
		Use:   "teardown ROUTE --yes",
		Short: "Delete a route's stored state, so that no rows or WAL are kept for it",
		Long: `Forget a route that no instance is running, and drop its parked and deferred events, records, saved checkpoints,
replication slot and publication. The outbox stays.

Without --yes, list and count what would be dropped, change nothing, and exit 2.
With it, a teardown that is refused changes nothing, and one that is cut short can be run again.

The route may already be gone from the config, as long as its database is still there.
An instance that still has it in its config would start it afresh, as a new route.`,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().BoolVar(&confirmed, "yes", false, "make the change")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		plan := client.PlanTeardown(ctx, route)
		result := teardownReport{routesReport: routesReport{arguments}, Applied: confirmed, Inventory: plan.Drops, Refusal: errorText(plan.Refusal)}
		if !confirmed {
			if err := plan.CheckKnown(); err != nil {
				return err
			}
			return reportPreview(a, result, plan.Refusal, teardownPreview(route, plan)...)
		}
		if err := plan.Apply(ctx); err != nil {
			return err
		}
		lines := inventoryLines(plan.Drops, "Dropped ", ".")
		lines = append(lines, printablef("Nothing is kept for %s any longer.", route))
		return report(a, result, lines...)
	})
	return command
}

func teardownPreview(route string, plan *admin.TeardownPlan) []string {
	switch {
	case !plan.Drops.IsEmpty():
		lines := []string{fmt.Sprintf("A teardown of %q would drop:", route)}
		lines = append(lines, inventoryLines(plan.Drops, "  ", "")...)
		return append(lines, "The events that it has not delivered would no longer be kept for it.")
	case plan.Refusal == nil:
		return []string{fmt.Sprintf("Route %q has no checkpoint, parked event or replication slot.", route)}
	}
	return nil
}

// inventoryLines has a line for each thing that is kept, between a prefix and a suffix.
func inventoryLines(kept admin.Inventory, prefix, suffix string) []string {
	var lines []string
	addIf := func(applies bool, phrase string) {
		if applies {
			lines = append(lines, term.Printable(prefix+phrase+suffix))
		}
	}
	addIf(kept.Checkpoint, "the checkpoint")
	addIf(kept.Parked > 0, countOf(kept.Parked, "parked event")+", of which relay may keep the only copy")
	addIf(kept.Deferred > 0, countOf(kept.Deferred, "deferred event")+", of which relay may keep the only copy")
	addIf(len(kept.Saved) > 0, countOf(len(kept.Saved), "saved checkpoint")+": "+strings.Join(kept.Saved, ", "))
	addIf(len(kept.Replays) > 0, countOf(len(kept.Replays), "unfinished replay")+": "+strings.Join(kept.Replays, ", "))
	addIf(kept.ReplayParked > 0, countOf(kept.ReplayParked, "event")+" that a replay has parked or deferred")
	for _, object := range kept.Objects {
		addIf(true, object.String())
	}
	addIf(kept.WALBytes > 0, "the route's claim on "+term.Size(kept.WALBytes)+" of WAL")
	return lines
}
