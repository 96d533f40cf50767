package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/daemon"
	"github.com/relay/relay/internal/route"
)

// provisioner is a source that keeps something in the user's database.
type provisioner interface {
	// SetupSQL is what Setup runs, for those who apply their own migrations.
	SetupSQL(routes []string) string
	// Setup is safe to repeat. Its advice is for the operator.
	Setup(ctx context.Context, routes []string) (advice []string, err error)
	// Teardown removes what the source keeps for a route, and reports whether there was any.
	Teardown(ctx context.Context, route string) (bool, error)
}

func (a *app) initCommand() *cobra.Command {
	var printOnly, writeConfig bool
	command := &cobra.Command{
		Use:   "init",
		Short: "Create the outbox and relay's own tables, and check that the sinks answer",
		Long: `Create the outbox, relay's state and any publications and slots, then check that the sinks answer.

It is safe to repeat, and never alters an outbox that already exists.
Run it again after upgrading relay or adding a sink.

With --write-config it only writes a commented starter config, to relay.yaml or the file
named by -c, and never over an existing one. It takes in --source and --sink, without
any password, and keeps their routes' names and so their checkpoints.`,
		Args: cobra.NoArgs,
	}
	command.Flags().BoolVar(&printOnly, "print", false, "print the SQL instead of running it")
	command.Flags().BoolVar(&writeConfig, writeConfigFlag, false, "write a starter config, and connect to nothing")
	command.RunE = func(command *cobra.Command, _ []string) error {
		switch {
		case writeConfig && printOnly:
			return usagef("give either --print or --write-config, not both")
		case writeConfig:
			return a.writeStarter()
		}
		configuration, err := a.load(command)
		if err != nil {
			return err
		}
		a.warnOfCrowding(configuration)
		if printOnly {
			return a.printSetup(configuration)
		}
		if err := a.setUpSources(command.Context(), configuration); err != nil {
			return err
		}
		daemon.ReportOrphans(command.Context(), configuration, a.log)
		if err := a.trySinks(command.Context(), configuration); err != nil {
			return fmt.Errorf("the database is ready, but not every sink is:\n%w", err)
		}
		routes := routeNames(configuration)
		return report(a, routesReport{routes}, "Ready: "+strings.Join(routes, ", ")+"\nStart relaying with the same command, with `run` in place of `init`.")
	}
	return command
}

func (a *app) printSetup(configuration config.Config) error {
	var scripts []string
	for _, pipeline := range configuration.Pipelines {
		if source, provisions := pipeline.Source.Source.(provisioner); provisions {
			scripts = append(scripts, fmt.Sprintf("-- Pipeline %s\n%s", pipeline.Name, source.SetupSQL(pipeline.RouteKeys())))
		}
	}
	script := strings.Join(scripts, "\n")
	return report(a, struct {
		SQL string `json:"sql"`
	}{script}, strings.TrimSpace(script))
}

func (a *app) setUpSources(ctx context.Context, configuration config.Config) error {
	for _, pipeline := range configuration.Pipelines {
		source, provisions := pipeline.Source.Source.(provisioner)
		if !provisions {
			continue
		}
		advice, err := source.Setup(ctx, pipeline.RouteKeys())
		if err != nil {
			return fmt.Errorf("%s: %w", pipeline.Name, err)
		}
		for _, line := range advice {
			a.log.Warn(line, "pipeline", pipeline.Name)
		}
	}
	return nil
}

func (a *app) trySinks(ctx context.Context, configuration config.Config) error {
	var sinks []route.Target
	for _, pipeline := range configuration.Pipelines {
		for _, settings := range pipeline.Routes {
			sinks = append(sinks, route.Target{Name: settings.Name, Sink: settings.Sink, Tuning: settings.Tuning})
		}
		for _, target := range pipeline.Targets {
			sinks = append(sinks, route.Target{Name: pipeline.Name + "/" + target.Name, Sink: target.Sink, Tuning: target.Tuning})
		}
	}
	failures := make([]error, len(sinks))
	var trying sync.WaitGroup
	for i, sink := range sinks {
		trying.Go(func() {
			// No route has the empty scope, so this fences no running writer.
			writer, err := route.Connect(ctx, sink.Name, sink.Sink, &sink.Tuning, "", func(_, message string) { a.log.Warn(message, "route", sink.Name) })
			if err != nil {
				failures[i] = fmt.Errorf("%s: %w", sink.Name, err)
				return
			}
			writer.Close()
		})
	}
	trying.Wait()
	return errors.Join(failures...)
}
