package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/term"
)

type renameReport struct {
	From    string `json:"from"`
	To      string `json:"to"`
	Applied bool   `json:"applied"`
}

func (a *app) routeCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "route",
		Short: "Manage a route's stored state",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usagef("route needs a subcommand; see `relay route --help`")
		},
	}
	command.AddCommand(a.routeRenameCommand())
	return command
}

func (a *app) routeRenameCommand() *cobra.Command {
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
	command.Flags().BoolVar(&confirmed, "yes", false, "drop the state that NEW has of its own")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		ctx, result := command.Context(), renameReport{From: arguments[0], To: arguments[1]}
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		plan, err := a.planRename(ctx, configuration, result.From, result.To)
		if err != nil {
			return err
		}
		var lines []string
		if plan != nil {
			replaced := describeTeardown(result.To, []admin.TeardownPlan{plan.Replaced})
			if hasRun := replaced.Checkpoint || len(plan.Replaced.Kept) > 0; hasRun && !confirmed {
				return usagef("%s has already run as a new route. To continue from where %s stopped, the rename would drop what %[1]s has of its own:\n  %[3]s\n%[4]s",
					result.To, result.From, strings.Join(replaced.items(), "\n  "), endOfPreview(nil))
			}
			if err := plan.Apply(ctx); err != nil {
				return fmt.Errorf("%w\nRun the same command again to finish the rename", err)
			}
			for _, item := range replaced.items() {
				lines = append(lines, term.Printable("Dropped from "+result.To+": "+item+"."))
			}
		}
		result.Applied = true
		lines = append(lines, term.Printable(fmt.Sprintf("%s is now %s, and carries on from its checkpoint.", result.From, result.To)))
		return report(a, result, strings.Join(lines, "\n"))
	}
	return command
}

// planRename returns no plan if the rename has already been made.
func (a *app) planRename(ctx context.Context, configuration config.Config, from, to string) (*admin.RenamePlan, error) {
	names := routeNames(configuration)
	switch {
	case !config.IsRouteName(to):
		return nil, usagef("%.200q is not a usable name; write it as pipeline/sink, each of up to 100 letters, digits, _ . and -", to)
	case from == to:
		return nil, usagef("the two names are the same")
	case slices.Contains(names, from) && slices.Contains(names, to):
		return nil, usagef("the config has both routes, so %s would start afresh; remove it from the config first", from)
	}
	owners := possibleOwners(configuration, from)
	if slices.Contains(names, to) {
		owners = possibleOwners(configuration, to)
	}
	for _, pipeline := range owners {
		listing, err := matching.Read(ctx, configuration, pipeline, from, to)
		if err != nil {
			return nil, fmt.Errorf("pipeline %s: %w", pipeline.Name, err)
		}
		old, found := identity.Find(listing.Stored, from)
		switch {
		case !found:
			continue
		case old.Name == to:
			return nil, nil
		case old.Name != from && old.Key != from:
			return nil, usagef("%s has been renamed to %s; give that name", from, old.Name)
		}
		plan, err := a.storedTimeline(pipeline, old.Name, old.Key).PlanRename(ctx, to, ownKey(listing.Stored, to))
		return &plan, err
	}
	return nil, nothingStored(configuration, from)
}

// ownKey is the key under which a name may have state, or is empty if a renamed route has that key.
func ownKey(stored []identity.Stored, name string) string {
	found, exists := identity.Find(stored, name)
	switch {
	case exists && found.Name == name:
		return found.Key
	case exists && found.Key == name:
		return ""
	}
	return name
}

// storedTimeline is for a route that need not be in the config.
func (a *app) storedTimeline(pipeline config.Pipeline, name, key string) admin.Timeline {
	return admin.Of(pipeline, route.Config{Name: name, Key: key, Source: pipeline.Source, LeaseTTL: pipeline.Routes[0].LeaseTTL}, a.log)
}
