package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/term"
)

const writeConfigFlag = "write-config"

// initReport is what `relay init` has done.
type initReport struct {
	routesReport
	Created []admin.CreatedObject `json:"created,omitempty"`
	// Error is set if the command failed after it had created something.
	Error string `json:"error,omitempty"`
}

func (a *app) initCommand() *cobra.Command {
	var printOnly, writeConfig bool
	command := &cobra.Command{
		Use:   "init",
		Short: "Create the outbox and relay's own tables, and check that the sinks answer",
		Long: `Check the whole config, then create the outbox, relay's state and any publications and slots,
and name each. If a check fails, nothing is created in any database. A sink that is only
unreachable does not stop that work, but the command then exits 1.

It is safe to repeat, never alters an outbox that it did not create, and creates no schema for one.
Run it again after upgrading relay or adding a sink.`,
		Args: cobra.NoArgs,
	}
	command.Flags().BoolVar(&printOnly, "print", false, "print the SQL instead of running it")
	if a.hasStarter() {
		command.Flags().BoolVar(&writeConfig, writeConfigFlag, false, "write a starter config, and connect to nothing")
		command.Long += `

With --write-config it only writes a commented starter config, to relay.yaml or the file
named by -c, and never over an existing one. It takes in --source and --sink, without
any password, and keeps their routes' names and so their checkpoints.`
	}
	command.PreRunE = require(func() bool { return !writeConfig || !printOnly }, "give either --print or --write-config, not both")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if writeConfig {
			return a.writeStarter()
		}
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		client := admin.NewClient(configuration.Config, a.log)
		if !printOnly {
			return a.initialize(command.Context(), client, len(configuration.Pipelines) > 1)
		}
		script := client.InitSQL(command.Context())
		return report(a, struct {
			SQL string `json:"sql"`
		}{script}, strings.TrimSpace(script))
	}
	return command
}

// initialize names what was created even if the rest failed.
func (a *app) initialize(ctx context.Context, client *admin.Client, namePipelines bool) error {
	created, err := client.Init(ctx)
	result := initReport{routesReport: routesReport{client.RouteNames()}, Created: created, Error: errorText(err)}
	var lines []string
	for _, object := range created {
		line := "Created " + object.String()
		if namePipelines {
			line += " for pipeline " + object.Pipeline
		}
		lines = append(lines, term.Printable(line))
	}
	if err != nil {
		if len(created) > 0 {
			_ = report(a, result, lines...) // The failure matters more.
		}
		return err
	}
	lines = append(lines, "Ready: "+strings.Join(result.Names, ", "), "Start relaying with the same command, with `run` in place of `init`.")
	return report(a, result, lines...)
}

func (a *app) writeStarter() error {
	starter, err := config.Starter(a.source, a.sinks, a.adapters)
	if err != nil {
		return err
	}
	//nolint:gosec // The file holds no secret, and the daemon may be another user.
	file, err := os.OpenFile(a.configFile, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists already, and was left as it is; name another file with -c", a.configFile)
	}
	if err != nil {
		return err
	}
	_, err = file.WriteString(starter)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(a.configFile))
	}
	next := "relay init"
	if a.configFile != "relay.yaml" {
		next += " -c " + a.configFile
	}
	return report(a, struct {
		File string `json:"file"`
	}{a.configFile},
		printablef("Wrote %s. It has no password, so put any in PGPASSWORD or ~/.pgpass.", a.configFile),
		printablef("Edit it, then run `%s`.", next))
}
