package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
)

func (a *app) pauseCommand() *cobra.Command {
	return a.requestCommand("pause", "Stop calling a route's sink, on every instance and across restarts",
		(*admin.Client).Pause, "is paused. Its source keeps its events until `relay resume`.")
}

func (a *app) resumeCommand() *cobra.Command {
	return a.requestCommand("resume", "End a pause, and close the route's breaker at once", (*admin.Client).Resume, "is resumed.")
}

// requestCommand builds a command that makes a request of one route, and prints the route's name and the outcome.
func (a *app) requestCommand(name, short string, request func(*admin.Client, context.Context, string) error, outcome string) *cobra.Command {
	return &cobra.Command{
		Use:   name + " ROUTE",
		Short: short,
		Args:  cobra.ExactArgs(1),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			if err := request(client, ctx, arguments[0]); err != nil {
				return err
			}
			return report(a, routesReport{arguments}, arguments[0]+" "+outcome)
		}),
	}
}
