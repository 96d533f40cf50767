package cli

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/term"
)

func (a *app) doctorCommand() *cobra.Command {
	var timeout time.Duration
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Test every connection, right and risky setting, and give the cure for each finding",
		Long: `Test every connection, right and risky setting, and give the cure for each finding.

It changes nothing and sends no event, so it is safe beside a running daemon. Run it
with the daemon's credentials. It exits 1 on a failure, and 0 on warnings alone.`,
		Args: cobra.NoArgs,
	}
	command.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "give up on a source, route or sink after this long")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if timeout <= 0 {
			return usagef("--timeout needs a duration above zero")
		}
		configuration, err := a.load(command)
		if err != nil {
			return err
		}
		var offline relay.Report
		offline.Pass("syntax", "the config is valid")
		for _, advice := range crowding(configuration) {
			offline.Warn("readers", "%s", advice)
		}
		subjects := doctor.Examine(command.Context(), configuration, timeout)
		if err := context.Cause(command.Context()); err != nil {
			return err
		}
		result := doctor.Sum(slices.Insert(subjects, 0, &doctor.Subject{Kind: "config", Findings: offline.Findings()}))
		if err := report(a, result, result.Text(term.Of(os.Stdout))); err != nil || result.Failures == 0 {
			return err
		}
		return errors.New("not every check passed")
	}
	return command
}
