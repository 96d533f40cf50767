// Package doctor runs the checks of a config's sources, routes and sinks. It runs
// them side by side, and keeps a check that hangs or panics from hiding the others.
package doctor

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// These keep a large config from flooding a database or a broker with connections.
const (
	pipelinesAtOnce = 8
	routesAtOnce    = 3
	sinksAtOnce     = 32
)

// grace lets a check that has met its deadline say what it was waiting for.
const grace = time.Second

// deadlineCheck is the Check of the finding that a timeout adds.
const deadlineCheck = "deadline"

// RouteCheck checks what is stored for one route.
type RouteCheck func(ctx context.Context, report *relay.Report, pipeline spec.Pipeline, settings route.Config)

// Check changes nothing, and returns the subjects in the config's order. The timeout is for each subject.
func Check(ctx context.Context, matched spec.Config, timeout time.Duration, checkRoute RouteCheck) []*Subject {
	ctx = access.ReadOnly(ctx)
	var subjects []*Subject
	var pipelineTasks, sinkTasks []func()
	for _, pipeline := range matched.Pipelines {
		source := &Subject{Kind: "source", Name: pipeline.Name}
		subjects = append(subjects, source)
		var routeTasks []func()
		for i, sink := range SinksOf(pipeline) {
			kind := "target"
			if i < len(pipeline.Routes) {
				kind = "sink"
				subject := &Subject{Kind: "route", Name: sink.Name}
				subjects = append(subjects, subject)
				check := func(ctx context.Context, report *relay.Report) { checkRoute(ctx, report, pipeline, pipeline.Routes[i]) }
				routeTasks = append(routeTasks, func() { subject.Findings = runAfterSource(ctx, timeout, source, check) })
			}
			subject := &Subject{Kind: kind, Name: sink.Name}
			subjects = append(subjects, subject)
			sinkTasks = append(sinkTasks, func() { subject.Findings = run(ctx, timeout, sink.check).Findings() })
		}
		pipelineTasks = append(pipelineTasks, func() {
			source.Findings = run(ctx, timeout, sourceCheck(matched, pipeline)).Findings()
			runAll(routeTasks, routesAtOnce)
		})
	}
	var running sync.WaitGroup
	running.Go(func() { runAll(pipelineTasks, pipelinesAtOnce) })
	running.Go(func() { runAll(sinkTasks, sinksAtOnce) })
	running.Wait()
	return subjects
}

func runAll(tasks []func(), atOnce int) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, task := range tasks {
		group.Go(func() error {
			task()
			return nil
		})
	}
	_ = group.Wait() // No task has an error.
}

type checkFunc func(context.Context, *relay.Report)

// run returns what the check has found, even if the check panics or never returns.
func run(ctx context.Context, timeout time.Duration, check checkFunc) *relay.Report {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	report := &relay.Report{}
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if cause := recover(); cause != nil {
				report.Fail("panic", "the examination broke off: %v; report this as a bug in relay", cause)
			}
		}()
		check(ctx, report)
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
		report.Fail(deadlineCheck, "not all was checked within %s; find what is not answering, or raise --timeout", timeout)
	}
	return report
}

func sourceCheck(matched spec.Config, pipeline spec.Pipeline) checkFunc {
	return func(ctx context.Context, report *relay.Report) {
		check := pipeline.Source.Features().Check
		if check == nil {
			report.Skip(relay.CheckConnection, "this type of source is checked only through its routes")
			return
		}
		usage := relay.Usage{Routes: pipeline.RouteKeys(), WithSlots: matched.AnchoredRoutes()}
		for _, each := range matched.Pipelines {
			usage.Known = append(usage.Known, each.RouteKeys()...)
			if slot := each.Source.Features().TakeoverSlot; slot != "" {
				usage.TakeoverSlots = append(usage.TakeoverSlots, slot)
			}
		}
		check(ctx, report, usage)
	}
}

// runAfterSource runs a route's check, and does not show again a failure that its source's check has shown.
func runAfterSource(ctx context.Context, timeout time.Duration, source *Subject, check checkFunc) []relay.Finding {
	const blocked = "not checked until the source's failures are fixed"
	var shown []string
	for _, finding := range source.Findings {
		if finding.Level != relay.LevelFailure {
			continue
		}
		if finding.Check == relay.CheckConnection || finding.Check == relay.CheckState || finding.Check == relay.CheckTableLock {
			return []relay.Finding{{Check: relay.CheckState, Level: relay.LevelSkipped, Message: blocked}}
		}
		shown = append(shown, finding.Message)
	}
	var findings []relay.Finding
	for _, finding := range run(ctx, timeout, check).Findings() {
		repeats := slices.ContainsFunc(shown, func(message string) bool { return strings.HasSuffix(finding.Message, message) })
		if finding.Level == relay.LevelFailure && repeats {
			finding = relay.Finding{Check: finding.Check, Level: relay.LevelSkipped, Message: blocked}
		}
		if !slices.Contains(findings, finding) {
			findings = append(findings, finding)
		}
	}
	return findings
}
