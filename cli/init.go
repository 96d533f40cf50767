package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/daemon"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/term"
)

// initReport is what `relay init` has done.
type initReport struct {
	routesReport
	Created []createdObject `json:"created,omitempty"`
	// Error is set if the command failed after it had created something.
	Error string `json:"error,omitempty"`
}

type createdObject struct {
	relay.Object
	Pipeline string `json:"pipeline"`
}

func (r *initReport) add(pipeline string, recorder *relay.Recorder) {
	for _, object := range recorder.Objects() {
		r.Created = append(r.Created, createdObject{object, pipeline})
	}
}

// lines names the pipeline only where there is more than one.
func (r *initReport) lines(pipelines int) (lines []string) {
	for _, created := range r.Created {
		line := "Created " + created.String()
		if pipelines > 1 {
			line += " for pipeline " + created.Pipeline
		}
		lines = append(lines, term.Printable(line))
	}
	return lines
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
			if err := unmatched(configuration); err != nil {
				a.log.Warn("cannot read which routes were renamed, so the script takes each for a route of its own", "reason", err)
			}
			return a.printSetup(configuration)
		}
		return a.setUp(command.Context(), configuration)
	}
	return command
}

func (a *app) printSetup(configuration config.Config) error {
	var scripts []string
	for _, pipeline := range configuration.Pipelines {
		if source := pipeline.Source.Features().Provisioner; source != nil {
			scripts = append(scripts, fmt.Sprintf("-- Pipeline %s\n%s", pipeline.Name, source.SetupSQL(pipeline.RouteKeys())))
		}
	}
	script := strings.Join(scripts, "\n")
	return report(a, struct {
		SQL string `json:"sql"`
	}{script}, strings.TrimSpace(script))
}

// setUp names what it has created even if it fails.
func (a *app) setUp(ctx context.Context, configuration config.Config) error {
	var survey relay.Survey
	if err := checkSources(ctx, configuration, &survey); err != nil {
		return errors.Join(err, checkSinks(ctx, configuration), errors.New("nothing was created"))
	}
	result := &initReport{routesReport: routesReport{routeNames(configuration)}}
	err := a.create(ctx, configuration, survey.Advice, result)
	lines := result.lines(len(configuration.Pipelines))
	if err == nil {
		lines = append(lines, "Ready: "+strings.Join(result.Names, ", "), "Start relaying with the same command, with `run` in place of `init`.")
		return report(a, result, strings.Join(lines, "\n"))
	}
	if len(lines) > 0 {
		result.Error = err.Error()
		_ = report(a, result, strings.Join(lines, "\n")) // The failure matters more.
	}
	return err
}

// checkSources returns the faults of every pipeline's source, and what the pipelines need more of than there is.
func checkSources(ctx context.Context, configuration config.Config, survey *relay.Survey) error {
	var failures []error
	for _, pipeline := range configuration.Pipelines {
		if source := pipeline.Source.Features().Provisioner; source != nil {
			if err := cmp.Or(source.CheckSetup(ctx, pipeline.RouteKeys(), survey), pipeline.Unmatched); err != nil {
				failures = append(failures, namedError{pipeline.Name, err})
			}
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return joinFaults(append(failures, survey.Shortages())...)
}

// checkSinks returns the faults of the sinks and targets. Unlike trySinks, it creates nothing.
func checkSinks(ctx context.Context, configuration config.Config) error {
	if ctx.Err() != nil {
		return nil //nolint:nilerr // An interruption is no fault of a sink.
	}
	attempts := sinksOf(configuration)
	failures := make([]error, len(attempts))
	var checking sync.WaitGroup
	for i, sink := range attempts {
		checking.Go(func() {
			if faults := doctor.SinkFaults(ctx, sink.Name, sink.Sink, sink.Tuning); faults != nil {
				failures[i] = namedError{sink.Name, errors.New(strings.Join(faults, "\n"))}
			}
		})
	}
	checking.Wait()
	return joinFaults(failures...)
}

// create goes on past a sink that is only down, so that the source keeps events for it from now on.
func (a *app) create(ctx context.Context, configuration config.Config, warnings []string, result *initReport) error {
	sinkFailures := a.trySinks(ctx, configuration, result)
	needsOutbox := func(err error) bool { return errors.Is(err, format.ErrNeedsColumns) }
	if slices.ContainsFunc(sinkFailures, func(err error) bool { return relay.ResultOf(err).Outcome == relay.Misconfigured && !needsOutbox(err) }) {
		return joinFaults(append(sinkFailures, errors.New("nothing was created in the database"))...)
	}
	for _, pipeline := range configuration.Pipelines {
		source := pipeline.Source.Features().Provisioner
		if source == nil {
			continue
		}
		recording, recorder := relay.WithRecorder(ctx)
		advice, err := source.Setup(recording, pipeline.RouteKeys())
		result.add(pipeline.Name, recorder)
		for _, settings := range pipeline.Routes {
			if err == nil {
				err = route.Register(ctx, settings)
			}
		}
		if err != nil {
			return fmt.Errorf("%s: %w\nRun the same command again to finish", pipeline.Name, err)
		}
		for _, line := range advice {
			a.log.Warn(line, "pipeline", pipeline.Name)
		}
	}
	for _, warning := range warnings {
		a.log.Warn(warning)
	}
	daemon.ReportOrphans(ctx, configuration, "", a.log)
	if slices.ContainsFunc(sinkFailures, needsOutbox) {
		sinkFailures = a.trySinks(ctx, configuration, result)
	}
	if len(sinkFailures) > 0 {
		return fmt.Errorf("the database is ready, but not every sink is:\n%w", joinFaults(sinkFailures...))
	}
	return nil
}

// attempt is a sink or a target, and what came of connecting to it.
type attempt struct {
	route.Target
	pipeline string
	recorder *relay.Recorder
	err      error
}

func sinksOf(configuration config.Config) (attempts []*attempt) {
	for _, pipeline := range configuration.Pipelines {
		for _, settings := range pipeline.Routes {
			attempts = append(attempts, &attempt{Target: route.Target{Name: settings.Name, Sink: settings.Sink, Tuning: settings.Tuning}, pipeline: pipeline.Name})
		}
		for _, target := range pipeline.Targets {
			attempts = append(attempts, &attempt{Target: route.Target{Name: pipeline.Name + "/" + target.Name, Sink: target.Sink, Tuning: target.Tuning}, pipeline: pipeline.Name})
		}
	}
	return attempts
}

// trySinks connects to every sink and target, which may create a topic.
func (a *app) trySinks(ctx context.Context, configuration config.Config, result *initReport) []error {
	attempts := sinksOf(configuration)
	var trying sync.WaitGroup
	for _, sink := range attempts {
		trying.Go(func() {
			recording, recorder := relay.WithRecorder(ctx)
			// No route has the empty scope, so this fences no running writer.
			writer, err := route.Connect(recording, sink.Name, sink.Sink, &sink.Tuning, "", func(_, message string) { a.log.Warn(message, "route", sink.Name) })
			sink.recorder, sink.err = recorder, err
			if err == nil {
				writer.Close()
			}
		})
	}
	trying.Wait()
	var failures []error
	for _, sink := range attempts {
		result.add(sink.pipeline, sink.recorder)
		if sink.err != nil {
			failures = append(failures, namedError{sink.Name, sink.err})
		}
	}
	return failures
}
