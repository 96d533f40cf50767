package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/route"
)

// app holds the flags that all commands share.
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
		Example: `  relay init --source postgres://localhost/app --sink stdout
  relay run  --source postgres://localhost/app --sink kafka://localhost:9092/events
  relay run  -c relay.yaml`,
		Version:           buildVersion().Version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: a.start,
	}
	flags := root.PersistentFlags()
	flags.StringVarP(&a.configFile, "config", "c", "relay.yaml", "read the configuration from `FILE`")
	flags.StringVar(&a.source, "source", "", "instead of a config, poll the outbox at this Postgres `URL`")
	flags.StringArrayVar(&a.sinks, "sink", nil, "with --source, send to `URL`: stdout, kafka://host:port/topic or an SQS queue's; may be repeated")
	flags.BoolVar(&a.json, "json", false, "write reports and logs as JSON")
	flags.StringVar(&a.logLevel, "log-level", "info", "log from `LEVEL` up: debug, info, warn or error")
	root.AddCommand(a.initCommand(), a.runCommand(), a.checkCommand(), a.checkpointCommand(), a.parkedCommand(),
		a.statusCommand(), a.tailCommand(), a.replayCommand(), a.verifyCommand(),
		a.pauseCommand(), a.resumeCommand(), a.routeCommand(), a.teardownCommand(), a.versionCommand())
	root.AddCommand(a.doctorCommand())
	a.addCompletion(root)
	return root
}

func (a *app) start(command *cobra.Command, _ []string) error {
	var level slog.Level
	if level.UnmarshalText([]byte(a.logLevel)) != nil {
		return usagef("--log-level: unknown level %q; use debug, info, warn or error", a.logLevel)
	}
	writesConfig, _ := command.Flags().GetBool(writeConfigFlag) // Only init has it.
	if command.Flags().Changed("config") && a.usesShorthand(command) && !writesConfig {
		return usagef("give either --config, or --source and --sink, not both")
	}
	options := &slog.HandlerOptions{Level: level}
	a.log = slog.New(slog.NewTextHandler(os.Stderr, options))
	if a.json {
		a.log = slog.New(slog.NewJSONHandler(jsonOutput{os.Stderr}, options))
	}
	slog.SetDefault(a.log)
	if command.Name() != "run" {
		command.SetContext(access.AcceptReadOnly(command.Context()))
	}
	a.started = true
	return nil
}

func (a *app) usesShorthand(command *cobra.Command) bool {
	return command.Flags().Changed("source") || command.Flags().Changed("sink")
}

// parse reads the config and connects to nothing, so a renamed route does not have its key yet.
func (a *app) parse(command *cobra.Command) (config.Config, error) {
	if a.usesShorthand(command) {
		return config.Shorthand(a.source, a.sinks, a.adapters)
	}
	return config.Load(a.configFile, a.adapters)
}

// load reads the config, and matches its routes with their stored state. Given the name of a route or
// a pipeline, it returns only that pipeline, so that another's database cannot hold the command up.
func (a *app) load(command *cobra.Command, names ...string) (config.Config, error) {
	configuration, err := a.parse(command)
	if err != nil {
		return configuration, err
	}
	return match(command, configuration, names...), nil
}

// match is load for a config that has been parsed.
func match(command *cobra.Command, configuration config.Config, names ...string) config.Config {
	matcher := matching.New(configuration)
	for _, pipeline := range configuration.Pipelines {
		if len(names) == 0 {
			break
		}
		if name, _, _ := strings.Cut(names[0], "@"); name == pipeline.Name || slices.Contains(pipeline.RouteNames(), name) {
			configuration.Pipelines = []config.Pipeline{matcher.Pipeline(command.Context(), pipeline)}
			return configuration
		}
	}
	return matcher.Config(command.Context())
}

// unmatched returns the errors of the pipelines whose stored state could not be read.
func unmatched(configuration config.Config) (err error) {
	for _, pipeline := range configuration.Pipelines {
		if pipeline.Unmatched != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", pipeline.Name, pipeline.Unmatched))
		}
	}
	return err
}

// loadRoute finds the route that a command names.
func (a *app) loadRoute(command *cobra.Command, name string) (route.Config, error) {
	configuration, err := a.load(command, name)
	if err != nil {
		return route.Config{}, err
	}
	// A replay is stored like a route, and can be paused and have parked events like one.
	owner, replay, isReplay := strings.Cut(name, "@")
	line, err := a.findTimeline(configuration, owner)
	if err != nil || !isReplay {
		return line.Config, cmp.Or(err, line.Unmatched)
	}
	view, err := line.View(command.Context())
	if err == nil && !slices.ContainsFunc(view.Kept, func(kept admin.Kept) bool { return kept.IsReplay() && kept.Name == replay }) {
		err = usagef("%s has no unfinished replay %q; see `relay checkpoint list`", owner, replay)
	}
	line.Name, line.Key = name, line.Key+"@"+replay
	line.Store = line.Stores(line.Key)
	return line.Config, err
}

func (a *app) findTimeline(configuration config.Config, name string) (admin.Timeline, error) {
	for _, candidate := range admin.All(configuration, a.log) {
		if candidate.Name == name {
			return candidate, nil
		}
	}
	return admin.Timeline{}, usagef("no route %q; the routes are %s", name, strings.Join(routeNames(configuration), ", "))
}

// loadTimelines takes at most one route's name. With none, it returns every route's.
func (a *app) loadTimelines(command *cobra.Command, names []string) ([]admin.Timeline, error) {
	configuration, err := a.load(command, names...)
	if err != nil || len(names) == 0 {
		return admin.All(configuration, a.log), err
	}
	line, err := a.findTimeline(configuration, names[0])
	return []admin.Timeline{line}, err
}

func (a *app) loadView(command *cobra.Command, name string) (admin.View, error) {
	lines, err := a.loadTimelines(command, []string{name})
	if err != nil {
		return admin.View{}, err
	}
	return lines[0].View(command.Context())
}

func routeNames(configuration config.Config) []string {
	var names []string
	for _, pipeline := range configuration.Pipelines {
		names = append(names, pipeline.RouteNames()...)
	}
	return names
}

// report prints a command's result: the value with --json, and otherwise the text.
func report[Value any](a *app, value Value, text string) error {
	return reportTo(os.Stdout, a, value, text)
}

func reportTo[Value any](output *os.File, a *app, value Value, text string) error {
	if a.json {
		return json.NewEncoder(jsonOutput{output}).Encode(value)
	}
	_, err := fmt.Fprintln(output, text)
	return err
}

// jsonOutput keeps a terminal from obeying the text in JSON. Each write must be of whole values.
type jsonOutput struct{ file *os.File }

func (o jsonOutput) Write(text []byte) (int, error) {
	if _, err := o.file.Write(format.EscapeJSON(text)); err != nil {
		return 0, err
	}
	return len(text), nil
}
