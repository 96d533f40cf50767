package cli

import (
	"strings"

	"github.com/spf13/cobra"
)

// routesReport only names routes. The key "routes" is for lists that describe them.
type routesReport struct {
	Names []string `json:"route_names"`
}

func (a *app) checkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check",
		Short: "Validate the config without connecting to anything, and list the routes",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			configuration, err := a.parse(command)
			if err != nil {
				return err
			}
			a.warnOfCrowding(configuration)
			routes := routeNames(configuration)
			return report(a, routesReport{routes}, "The config is valid. Routes: "+strings.Join(routes, ", "))
		},
	}
}
