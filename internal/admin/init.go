package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// CreatedObject is something that Init has created in a database or a broker.
type CreatedObject struct {
	relay.Object
	Pipeline string `json:"pipeline"`
}

// InitSQL returns the SQL that Init would run, for those who apply their own migrations.
func (c *Client) InitSQL(ctx context.Context) string {
	matched := c.matchAll(access.AcceptReadOnly(ctx))
	c.LogCapacityWarnings()
	if err := unmatchedError(matched); err != nil {
		c.log.Warn("cannot read which routes were renamed, so the script takes each for a route of its own", "reason", err)
	}
	var scripts []string
	for _, pipeline := range matched.Pipelines {
		if provisioner := pipeline.Source.Features().Provisioner; provisioner != nil {
			scripts = append(scripts, fmt.Sprintf("-- Pipeline %s\n%s", pipeline.Name, provisioner.SetupSQL(pipeline.RouteKeys())))
		}
	}
	return strings.Join(scripts, "\n")
}

// Init creates what the sources and the sinks need, and is safe to repeat. It returns what it has created even if it fails.
//
// It creates nothing unless every source passes its checks, and nothing in a database if a sink is misconfigured.
// It goes on past a sink that is only down, so that the source keeps events for that sink from now on, and then fails.
func (c *Client) Init(ctx context.Context) ([]CreatedObject, error) {
	ctx = access.AcceptReadOnly(ctx)
	s := &setup{client: c, config: c.matchAll(ctx)}
	c.LogCapacityWarnings()
	if err := s.checkSources(ctx); err != nil {
		return nil, errors.Join(err, s.checkSinks(ctx), errors.New("nothing was created"))
	}
	err := s.create(ctx)
	return s.created, err
}

// setup is one call of Init.
type setup struct {
	client *Client
	// config is matched.
	config  spec.Config
	survey  relay.Survey
	created []CreatedObject
}

// checkSources returns the problems of every source, and what the pipelines together need more of than there is.
func (s *setup) checkSources(ctx context.Context) error {
	var failures failureList
	for _, pipeline := range s.config.Pipelines {
		if provisioner := pipeline.Source.Features().Provisioner; provisioner != nil {
			failures.add(pipeline.Name, cmp.Or(provisioner.CheckSetup(ctx, pipeline.RouteKeys(), &s.survey), pipeline.Unmatched))
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	failures.add("", s.survey.Shortages())
	return failures.err()
}

// checkSinks returns the problems of the sinks and targets. Unlike connectSinks, it creates nothing.
func (s *setup) checkSinks(ctx context.Context) error {
	if ctx.Err() != nil {
		return nil //nolint:nilerr // An interruption is no problem of a sink.
	}
	return s.eachSink(ctx, doctor.CheckSinkBeforeInit).err()
}

func (s *setup) create(ctx context.Context) error {
	sinks := s.connectSinks(ctx)
	if slices.ContainsFunc(sinks.causes, isMisconfigured) {
		sinks.add("", errors.New("nothing was created in the database"))
		return sinks
	}
	for _, pipeline := range s.config.Pipelines {
		if err := s.createSource(ctx, pipeline); err != nil {
			return fmt.Errorf("%s: %w\nRun the same command again to finish", pipeline.Name, err)
		}
	}
	for _, advice := range s.survey.Advice {
		s.client.log.Warn(advice)
	}
	ReportOrphans(ctx, s.config, "", s.client.log)
	// A sink whose format needs the outbox's columns can connect only now.
	if errors.Is(sinks, format.ErrNeedsColumns) {
		sinks = s.connectSinks(ctx)
	}
	if err := sinks.err(); err != nil {
		return fmt.Errorf("the database is ready, but not every sink is:\n%w", err)
	}
	return nil
}

func isMisconfigured(sinkErr error) bool {
	return relay.ResultOf(sinkErr).Outcome == relay.Misconfigured && !errors.Is(sinkErr, format.ErrNeedsColumns)
}

func (s *setup) createSource(ctx context.Context, pipeline spec.Pipeline) error {
	provisioner := pipeline.Source.Features().Provisioner
	if provisioner == nil {
		return nil
	}
	recording, recorder := relay.WithRecorder(ctx)
	advice, err := provisioner.Setup(recording, pipeline.RouteKeys())
	s.addCreated(pipeline.Name, recorder)
	if err != nil {
		return err
	}
	for _, settings := range pipeline.Routes {
		if err := route.Register(ctx, settings); err != nil {
			return err
		}
	}
	for _, line := range advice {
		s.client.log.Warn(line, "pipeline", pipeline.Name)
	}
	return nil
}

func (s *setup) addCreated(pipeline string, recorder *relay.Recorder) {
	for _, object := range recorder.Objects() {
		s.created = append(s.created, CreatedObject{Object: object, Pipeline: pipeline})
	}
}

// connectSinks connects to every sink and target, which may create a topic.
func (s *setup) connectSinks(ctx context.Context) *failureList {
	return s.eachSink(ctx, func(ctx context.Context, sink doctor.Sink) error {
		warn := func(_, message string) { s.client.log.Warn(message, "route", sink.Name) }
		// No route has the empty scope, so this fences no running writer.
		writer, err := route.Connect(ctx, sink.Name, sink.Sink, &sink.Tuning, "", warn)
		if err == nil {
			writer.Close()
		}
		return err
	})
}

// eachSink runs work for all sinks and targets at once. It notes what they create, and returns their failures, in the config's order.
func (s *setup) eachSink(ctx context.Context, work func(context.Context, doctor.Sink) error) *failureList {
	var sinks []doctor.Sink
	for _, pipeline := range s.config.Pipelines {
		sinks = append(sinks, doctor.SinksOf(pipeline)...)
	}
	recorders := make([]*relay.Recorder, len(sinks))
	errs := make([]error, len(sinks))
	var working sync.WaitGroup
	for i, sink := range sinks {
		recording, recorder := relay.WithRecorder(ctx)
		recorders[i] = recorder
		working.Go(func() { errs[i] = work(recording, sink) })
	}
	working.Wait()
	failures := &failureList{}
	for i, sink := range sinks {
		s.addCreated(sink.Pipeline, recorders[i])
		failures.add(sink.Name, errs[i])
	}
	return failures
}
