// Package doctor examines all that a config depends on, and changes none of it.
package doctor

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
)

// These keep a large config from flooding a database or a broker with connections.
const pipelinesAtOnce, routesAtOnce, sinksAtOnce = 8, 3, 32

// grace lets an examination that has met its deadline say what it was waiting for.
const grace = time.Second

// Subject is one thing that was examined.
type Subject struct {
	// Kind is config, source, route, sink or target.
	Kind string
	// Name is a pipeline's, or "pipeline/name".
	Name     string
	Findings []relay.Finding
}

// Examine returns the subjects in the config's order. The timeout is for each.
func Examine(ctx context.Context, configuration config.Config, timeout time.Duration) []*Subject {
	ctx = access.ReadOnly(ctx)
	var subjects []*Subject
	add := func(kind, name string) *Subject {
		subjects = append(subjects, &Subject{Kind: kind, Name: name})
		return subjects[len(subjects)-1]
	}
	var sources, sinks []func()
	addSink := func(kind, name string, sink relay.Sink, tuning route.Tuning) {
		subject := add(kind, name)
		sinks = append(sinks, func() {
			subject.examine(ctx, timeout, func(ctx context.Context, report *relay.Report) { examineSink(ctx, report, name, sink, tuning) })
		})
	}
	for _, pipeline := range configuration.Pipelines {
		source := add("source", pipeline.Name)
		var routes []func()
		for _, settings := range pipeline.Routes {
			subject := add("route", settings.Name)
			line := admin.Of(pipeline, settings, nil)
			routes = append(routes, func() { subject.examineRoute(ctx, timeout, line, source) })
			addSink("sink", settings.Name, settings.Sink, settings.Tuning)
		}
		for _, target := range pipeline.Targets {
			addSink("target", pipeline.Name+"/"+target.Name, target.Sink, target.Tuning)
		}
		sources = append(sources, func() {
			source.examine(ctx, timeout, func(ctx context.Context, report *relay.Report) { examineSource(ctx, report, configuration, pipeline) })
			runAll(routes, routesAtOnce)
		})
	}
	var running sync.WaitGroup
	running.Go(func() { runAll(sources, pipelinesAtOnce) })
	running.Go(func() { runAll(sinks, sinksAtOnce) })
	running.Wait()
	return subjects
}

func runAll(tasks []func(), atOnce int) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, task := range tasks {
		group.Go(func() error { task(); return nil })
	}
	_ = group.Wait() // No task has an error.
}

// examine keeps what was found even if the work panics or never returns.
func (s *Subject) examine(ctx context.Context, timeout time.Duration, work func(context.Context, *relay.Report)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	report, done := &relay.Report{}, make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if cause := recover(); cause != nil {
				report.Fail("panic", "the examination broke off: %v; report this as a bug in relay", cause)
			}
		}()
		work(ctx, report)
	}()
	select {
	case <-done:
	case <-ctx.Done():
		select {
		case <-done:
		case <-time.After(grace):
		}
	}
	if deadline, _ := ctx.Deadline(); !time.Now().Before(deadline) {
		report.Fail("deadline", "not all was checked within %s; find what is not answering, or raise --timeout", timeout)
	}
	s.Findings = report.Findings()
}

func examineSource(ctx context.Context, report *relay.Report, configuration config.Config, pipeline config.Pipeline) {
	check := pipeline.Source.Features().Check
	if check == nil {
		report.Skip(relay.CheckConnection, "this type of source is checked only through its routes")
		return
	}
	usage := relay.Usage{Routes: pipeline.RouteKeys(), WithSlots: configuration.AnchoredRoutes()}
	for _, each := range configuration.Routes() {
		usage.Known = append(usage.Known, each.Key)
	}
	for _, each := range configuration.Pipelines {
		if slot := each.Source.Features().TakeoverSlot; slot != "" {
			usage.TakeoverSlots = append(usage.TakeoverSlots, slot)
		}
	}
	check(ctx, report, usage)
}

func examineSink(ctx context.Context, report *relay.Report, name string, sink relay.Sink, tuning route.Tuning) {
	warn := func(kind, message string) { report.Warn(kind, "%s", message) }
	if check := sink.Features().Check; check != nil {
		check(ctx, report, relay.WriteOptions{Route: name, Calls: tuning.InFlight, Timeout: tuning.Timeout, Warn: warn})
		return
	}
	// No route has the empty scope, so this fences no running writer.
	if writer, err := route.Connect(ctx, name, sink, &tuning, "", warn); !report.Failed(relay.CheckConnection, err) {
		writer.Close()
		report.Pass(relay.CheckConnection, "connected without sending anything")
	}
}

func (s *Subject) has(matches func(relay.Finding) bool) bool {
	return slices.ContainsFunc(s.Findings, matches)
}
