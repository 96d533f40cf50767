package cli

import (
	"context"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
)

// app holds the adapters, and the flags that all commands share.
type app struct {
	adapters   config.Adapters
	configFile string
	source     string
	sinks      []string
	json       bool
	logLevel   string
	log        *slog.Logger
	// started tells a command's failure from cobra's refusal of the command line.
	started bool
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "relay",
		Short: "Carry events from a database's outbox to message brokers: none lost, none invented, in order",
		Long: `Carry events from a database's outbox to message brokers: none lost, none invented, in order.

A ROUTE is "pipeline/sink". No command needs a running daemon. Logs and errors go to stderr.
Exit status: 0 done, 1 failed, 2 bad usage or config, 3 a gap.`,
		Example:           a.shorthandExamples() + "  relay run  -c relay.yaml",
		Version:           buildVersion().Version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: a.start,
	}
	flags := root.PersistentFlags()
	flags.StringVarP(&a.configFile, "config", "c", "relay.yaml", "read the configuration from `FILE`")
	flags.BoolVar(&a.json, "json", false, "write reports and logs as JSON")
	flags.StringVar(&a.logLevel, "log-level", "info", "log from `LEVEL` up: debug, info, warn or error")
	a.addShorthandFlags(flags)
	root.AddCommand(
		a.initCommand(), a.runCommand(), a.checkCommand(), a.doctorCommand(), a.statusCommand(), a.tailCommand(),
		a.explainCommand(), a.replayCommand(), a.verifyCommand(),
		a.pauseCommand(), a.resumeCommand(), a.teardownCommand(), a.schemaCommand(), a.versionCommand(),
		group("checkpoint", "Name and move a route's position",
			a.checkpointListCommand(), a.saveCommand(), a.dropCommand(), a.resetCommand()),
		group("parked", "Handle rejected events, and the events that wait behind them",
			a.parkedListCommand(), a.parkedShowCommand(), a.parkedSkipCommand(), a.parkedRetryCommand()),
		group("route", "Manage a route's stored state", a.renameCommand()),
	)
	a.addCompletion(root)
	return root
}

// group returns a command that only has subcommands.
func group(name, short string, subcommands ...*cobra.Command) *cobra.Command {
	command := &cobra.Command{
		Use:   name,
		Short: short,
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return admin.Usagef("%s needs a subcommand; see `relay %[1]s --help`", name)
		},
	}
	command.AddCommand(subcommands...)
	return command
}

// start runs before every command, once cobra has accepted the command line.
func (a *app) start(command *cobra.Command, _ []string) error {
	var level slog.Level
	if level.UnmarshalText([]byte(a.logLevel)) != nil {
		return admin.Usagef("--log-level: unknown level %q; use debug, info, warn or error", a.logLevel)
	}
	writesConfig, _ := command.Flags().GetBool(writeConfigFlag) // Only init has this flag.
	if command.Flags().Changed("config") && a.usesShorthand(command) && !writesConfig {
		return admin.Usagef("give either --config, or --source and --sink, not both")
	}
	options := &slog.HandlerOptions{Level: level}
	if a.json {
		a.log = slog.New(slog.NewJSONHandler(jsonOutput{os.Stderr}, options))
	} else {
		a.log = slog.New(slog.NewTextHandler(os.Stderr, options))
	}
	slog.SetDefault(a.log)
	a.started = true
	return nil
}

// parse reads the config, and connects to nothing.
func (a *app) parse(command *cobra.Command) (config.File, error) {
	if a.usesShorthand(command) {
		return config.Shorthand(a.source, a.sinks, a.adapters)
	}
	return config.Load(a.configFile, a.adapters, a.missingConfigFix())
}

// clientFunc is the body of a command that acts on the config's routes.
type clientFunc func(ctx context.Context, client *admin.Client, arguments []string) error

// withClient makes a cobra RunE that reads the config first.
func (a *app) withClient(run clientFunc) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, arguments []string) error {
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		return run(command.Context(), admin.NewClient(configuration.Config, a.log), arguments)
	}
}

// require makes a cobra PreRunE that refuses a command's flags, before the config is read, unless valid accepts them.
func require(valid func() bool, problem string) func(*cobra.Command, []string) error {
	return func(*cobra.Command, []string) error {
		if !valid() {
			return admin.Usagef("%s", problem)
		}
		return nil
	}
}
