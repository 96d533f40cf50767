package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
)

type checkReport struct {
	routesReport
	Unchecked []uncheckedKey `json:"unchecked,omitempty"`
}

type uncheckedKey struct {
	Key    string `json:"key"`
	Line   int    `json:"line"`
	Reason string `json:"reason"`
}

func (a *app) checkCommand() *cobra.Command {
	var withoutSecrets bool
	command := &cobra.Command{
		Use:   "check",
		Short: "Validate the config without connecting to anything, and list the routes",
		Long: `Validate the config without connecting to anything, and list the routes.

Use --without-secrets in CI. A key whose variable is unset or empty, or whose file does not
exist, is then listed as not checked. Any other error still makes the command exit 2.`,
		Args: cobra.NoArgs,
	}
	command.Flags().BoolVar(&withoutSecrets, "without-secrets", false, "skip the keys whose variables or files are missing, and check the rest")
	checkAll := a.withClient(func(_ context.Context, client *admin.Client, _ []string) error {
		client.LogCapacityWarnings()
		routes := client.RouteNames()
		return report(a, checkReport{routesReport: routesReport{routes}}, "The config is valid. Routes: "+strings.Join(routes, ", "))
	})
	command.RunE = func(command *cobra.Command, arguments []string) error {
		if withoutSecrets && !a.usesShorthand(command) {
			return a.checkWithoutSecrets()
		}
		return checkAll(command, arguments)
	}
	return command
}

func (a *app) checkWithoutSecrets() error {
	checked, err := config.CheckWithoutSecrets(a.configFile, a.adapters, a.missingConfigFix())
	if err != nil {
		return err
	}
	result := checkReport{routesReport: routesReport{checked.Routes}}
	var lines []string
	for _, each := range checked.Unchecked {
		result.Unchecked = append(result.Unchecked, uncheckedKey{Key: each.Key, Line: each.Line, Reason: each.Problem})
		lines = append(lines, printablef("Not checked: %v", each))
	}
	verdict := "The config is valid."
	if len(lines) > 0 {
		verdict = "The rest of the config is valid."
	}
	return report(a, result, append(lines, verdict+" Routes: "+strings.Join(checked.Routes, ", "))...)
}
