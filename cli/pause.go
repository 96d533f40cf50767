package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
)

// orderCommand leaves a note for whichever instance leads the route, now or later.
func (a *app) orderCommand(use, short, outcome string, order func(context.Context, route.Config) error) *cobra.Command {
	return &cobra.Command{
		Use:   use + " ROUTE",
		Short: short,
		Args:  cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			settings, err := a.loadRoute(command, arguments[0])
			if err != nil {
				return err
			}
			defer settings.Store.Close()
			if err := order(command.Context(), settings); err != nil {
				return err
			}
			return report(a, routesReport{[]string{settings.Name}}, settings.Name+" "+outcome)
		},
	}
}

// onStore adapts an order that needs only the route's store.
func onStore(order func(context.Context, relay.Store) error) func(context.Context, route.Config) error {
	return func(ctx context.Context, settings route.Config) error { return order(ctx, settings.Store) }
}

func (a *app) pauseCommand() *cobra.Command {
	return a.orderCommand("pause", "Stop calling a route's sink, on every instance and across restarts",
		"is paused. Its source keeps its events until `relay resume`.", onStore(admin.RequestPause))
}

func (a *app) resumeCommand() *cobra.Command {
	return a.orderCommand("resume", "End a pause, and close the route's breaker at once", "is resumed.", func(ctx context.Context, settings route.Config) error {
		if err := admin.CheckResume(ctx, settings); err != nil {
			return err
		}
		return admin.RequestResume(ctx, settings.Store)
	})
}
