package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
)

type renameReport struct {
	From    string `json:"from"`
	To      string `json:"to"`
	Applied bool   `json:"applied"`
}

func (a *app) renameCommand() *cobra.Command {
	var confirmed bool
	command := &cobra.Command{
		Use:   "rename OLD NEW",
		Short: "Move a route's state to another name",
		Long: `Move a route's checkpoint, parked events, saved checkpoints and replication slot to another name.

A route that only gets a new name in the config carries on by itself. This command is for a
stdout sink, and for a route whose destination, filter or format changes along with its name.
No instance may be running the route under either name.

If NEW has already run as a new route, the rename drops NEW's own checkpoint and parked
events. It then lists them, changes nothing and exits 2, unless you add --yes.`,
		Example: "  relay route rename orders/kafka orders/events",
		Args:    cobra.ExactArgs(2),
	}
	command.Flags().BoolVar(&confirmed, "yes", false, "drop the state that NEW already has")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		from, to := arguments[0], arguments[1]
		plan, err := client.PlanRename(ctx, from, to)
		if err != nil {
			return err
		}
		if plan.NewNameHasRun() && !confirmed {
			heading := fmt.Sprintf("%s has already run as a new route. "+
				"To continue from where %s stopped, the rename would drop what %[1]s has of its own:", to, from)
			return needsConfirmation(nil, append([]string{heading}, inventoryLines(plan.Drops, "  ", "")...)...)
		}
		if err := plan.Apply(ctx); err != nil {
			return err
		}
		lines := inventoryLines(plan.Drops, "Dropped from "+to+": ", ".")
		lines = append(lines, printablef("%s is now %s, and carries on from its checkpoint.", from, to))
		if !slices.Contains(client.RouteNames(), to) {
			lines = append(lines, printablef("The config has no route %s. Add that name to the config, "+
				"or if it is misspelled, rename the route again.", to))
		}
		return report(a, renameReport{From: from, To: to, Applied: true}, lines...)
	})
	return command
}
