package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/internal/timeline"
)

func (a *app) teardownCommand() *cobra.Command {
	var confirmed bool
	command := &cobra.Command{
		Use:   "teardown ROUTE --yes",
		Short: "Forget a route, so that nothing is kept for it any longer",
		Long: `Forget a route that no instance is running, and drop its parked events, saved checkpoints,
replication slot and publication. The outbox stays.

The route may already be gone from the config, as long as its database is still there.
An instance that still has it in its config would start it afresh, as a new route
whose sequences may be lower than those it has sent.`,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().BoolVar(&confirmed, "yes", false, "make the change")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		configuration, err := a.load(command)
		if err != nil {
			return err
		}
		name := arguments[0]
		if !confirmed {
			return usagef("%q would lose its checkpoint, and the events it has not delivered would no longer be kept for it\n"+
				"Its parked events would be dropped, and if it ran again its sequences could be lower than those it has sent.\n"+
				"Nothing was changed. Add --yes to go ahead.", name)
		}
		found := false
		for _, pipeline := range possibleOwners(configuration, name) {
			removed, err := tearDown(command.Context(), pipeline, name)
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			found = found || removed
		}
		if routes := routeNames(configuration); !found && !slices.Contains(routes, name) {
			return usagef("nothing is stored for a route %q; the config's routes are %s", name, strings.Join(routes, ", "))
		}
		return report(a, routesReport{[]string{name}}, term.Printable("Nothing is kept for "+name+" any longer."))
	}
	return command
}

// possibleOwners is the route's pipeline, or all of them if that is gone from the config too.
func possibleOwners(configuration config.Config, route string) []config.Pipeline {
	for _, pipeline := range configuration.Pipelines {
		if strings.HasPrefix(route, pipeline.Name+"/") {
			return []config.Pipeline{pipeline}
		}
	}
	return configuration.Pipelines
}

func tearDown(ctx context.Context, pipeline config.Pipeline, name string) (bool, error) {
	store := pipeline.Source.Store(name)
	defer store.Close()
	// What the route's notes list goes first, since nothing would lead to it afterwards.
	line := timeline.Timeline{Config: route.Config{Name: name, Key: name, Source: pipeline.Source.Source}, Stores: pipeline.Source.Store}
	if err := line.Forget(ctx, min(pipeline.Routes[0].LeaseTTL, 10*time.Second)); err != nil {
		if _, running := errors.AsType[*state.HeldError](err); running {
			err = fmt.Errorf("%w; stop that instance, or remove the route from its config, first", err)
		}
		return false, err
	}
	dropped, err := store.Drop(ctx)
	owner, provisions := pipeline.Source.Source.(provisioner)
	if err != nil || !provisions {
		return dropped, err
	}
	released, err := owner.Teardown(ctx, name)
	return dropped || released, err
}
