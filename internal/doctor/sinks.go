package doctor

import (
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// Sink is a route's sink or a target.
type Sink struct {
	// Name is "pipeline/name".
	Pipeline, Name string
	Sink           relay.Sink
	Tuning         route.Tuning
}

// SinksOf lists the sinks of a pipeline's routes, in the routes' order, and then its targets.
func SinksOf(pipeline spec.Pipeline) []Sink {
	var sinks []Sink
	for _, settings := range pipeline.Routes {
		sinks = append(sinks, Sink{Pipeline: pipeline.Name, Name: settings.Name, Sink: settings.Sink, Tuning: settings.Tuning})
	}
	for _, target := range pipeline.Targets {
		sinks = append(sinks, Sink{Pipeline: pipeline.Name, Name: pipeline.Name + "/" + target.Name, Sink: target.Sink, Tuning: target.Tuning})
	}
	return sinks
}

func (s Sink) check(ctx context.Context, report *relay.Report) {
	warn := func(kind, message string) { report.Warn(kind, "%s", message) }
	if check := s.Sink.Features().Check; check != nil {
		check(ctx, report, relay.WriteOptions{Route: s.Name, Calls: s.Tuning.InFlight, Timeout: s.Tuning.Timeout, Warn: warn})
		return
	}
	// No route has the empty scope, so this fences no running writer.
	writer, err := route.Connect(ctx, s.Name, s.Sink, &s.Tuning, "", warn)
	if report.Failed(relay.CheckConnection, err) {
		return
	}
	writer.Close()
	report.Pass(relay.CheckConnection, "connected without sending anything")
}

// CheckSinkBeforeInit returns the failures of a sink that `relay init` would not fix, each on a line as "problem; fix". It changes nothing.
func CheckSinkBeforeInit(ctx context.Context, sink Sink) error {
	var failures []error
	report := run(ctx, sink.Tuning.Timeout, sink.check)
	for _, finding := range report.Findings() {
		switch {
		case finding.Level != relay.LevelFailure:
		case errors.Is(report.Cause(finding), format.ErrNeedsColumns): // Init creates the outbox.
		case finding.Check != deadlineCheck:
			failures = append(failures, errors.New(finding.Message+"; "+finding.Fix))
		case len(failures) == 0:
			failures = append(failures, errors.New("no answer within "+sink.Tuning.Timeout.String()+"; check that it is running, and its address"))
		}
	}
	return errors.Join(failures...)
}
