package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// Config describes an engine. A zero field means the default, here and in the types below.
// The settings, their defaults and their limits are those of the config file; see docs/reference/config.md.
type Config struct {
	// Pipelines is required.
	Pipelines []Pipeline
	// Lease is how long a dead leader keeps its routes.
	Lease time.Duration
	// InFlight is the most calls open at once, over all routes.
	InFlight int
	// Log defaults to slog.Default().
	Log *slog.Logger
	// Tracing exports spans if the OTEL_ environment variables ask for that; see docs/reference/tracing.md.
	Tracing bool
	// Version is shown on the status page.
	Version string
}

// Pipeline is a source and the sinks that get its events.
type Pipeline struct {
	// Name, Source and Sinks are required.
	Name   string
	Source relay.Source
	// Start is where a route begins while it has no checkpoint: relay.Earliest, the default, or relay.Latest.
	Start relay.Point
	Sinks []Sink
	// Targets get no live events: only dead letters, and what a replay sends into them.
	Targets []Target
}

// Sink is one destination of a pipeline. It makes the route "pipeline/sink", whose checkpoint is stored under that name.
type Sink struct {
	// Name and Sink are required. SinkFunc makes a sink of a function.
	Name string
	Sink relay.Sink
	// Start replaces the pipeline's.
	Start  relay.Point
	Filter Filter

	Limits Limits
	// Timeout is how long connecting may take, and each call.
	Timeout time.Duration
	Backoff Backoff
	Breaker Breaker

	// MaxAttempts is the number of failures of its own after which an event is rejected.
	MaxAttempts int
	OnReject    RejectAction
	Parked      ParkedLimits
	// DeadLetter names the target for expired events, and for rejected ones if OnReject is SendToDeadLetter.
	DeadLetter string
	// TTL is how long after it was written an event is still worth sending. It needs a DeadLetter.
	TTL time.Duration

	// NoReplay makes Replay refuse to send here.
	NoReplay bool
}

// Target is a sink that gets no live events. Its fields are as in Sink.
type Target struct {
	Name     string
	Sink     relay.Sink
	Limits   Limits
	Timeout  time.Duration
	Backoff  Backoff
	NoReplay bool
}

// Filter sends only the events that have one of the listed values in each field that is not empty.
type Filter struct {
	AggregateTypes, EventTypes []string
	// Headers has the values by the header's name.
	Headers map[string][]string
}

// Limits bound what one sink takes of the process.
type Limits struct {
	// InFlight is the most calls open at once. Reserved is the part of Config.InFlight that is this sink's alone.
	InFlight, Reserved int
	// Buffer is the bytes of memory for events that are read and not yet delivered.
	Buffer int
	// Rate is the most events per second.
	Rate int
	// Observe counts what InFlight and Rate would hold back, and lets it through.
	Observe bool
}

// Backoff bounds the pause before a retry, which grows from Base to Max.
type Backoff struct{ Base, Max time.Duration }

// Breaker stops the calls to a sink for OpenFor, once FailurePercent of at least MinCalls have failed.
type Breaker struct {
	MinCalls, FailurePercent int
	OpenFor                  time.Duration
}

// ParkedLimits bound a route's parked and deferred events, and say how often it tries the parked ones again.
type ParkedLimits struct {
	MaxEvents, MaxBytes, MaxAggregates, MaxDeferredBytes int
	RetryEvery                                           time.Duration
}

// RejectAction says what becomes of a rejected event.
type RejectAction string

const (
	// Park stores the event, and its aggregate's later events, while other aggregates go on. It is the default.
	Park RejectAction = "park"
	// Halt stops the route.
	Halt RejectAction = "halt"
	// SendToDeadLetter sends the event to the sink's DeadLetter target, and lets its aggregate go on.
	SendToDeadLetter RejectAction = "dead_letter"
)

// adapterType is the type of every source and sink, on the status page and in stored fingerprints.
const adapterType = "embedded"

func (c Config) build() (spec.Config, error) {
	draft := spec.Draft{Lease: c.Lease, InFlight: c.InFlight}
	for _, pipeline := range c.Pipelines {
		draft.Pipelines = append(draft.Pipelines, pipeline.draft())
	}
	if err := checkRequired(draft); err != nil {
		return spec.Config{}, err
	}
	built, faults := spec.Build(draft)
	var errs []error
	for _, fault := range faults {
		key := strings.Trim(strings.Join(fault.Section, ".")+"."+fault.Key, ".")
		errs = append(errs, &relay.ConfigError{Key: key, Problem: fault.Problem})
	}
	return built, errors.Join(errs...)
}

func (p Pipeline) draft() spec.PipelineDraft {
	draft := spec.PipelineDraft{
		Name: p.Name, Source: p.Source, Start: p.Start, Label: spec.Label{Type: adapterType}, StoreID: p.Name, SourceUnknown: true,
	}
	for _, sink := range p.Sinks {
		draft.Sinks = append(draft.Sinks, sink.draft(p.Name))
	}
	for _, t := range p.Targets {
		sink := Sink{Name: t.Name, Sink: t.Sink, Limits: t.Limits, Timeout: t.Timeout, Backoff: t.Backoff, NoReplay: t.NoReplay}
		draft.Targets = append(draft.Targets, sink.draft(p.Name))
	}
	return draft
}

func (s Sink) draft(pipeline string) spec.SinkDraft {
	return spec.SinkDraft{
		Name:       s.Name,
		Sink:       s.Sink,
		Start:      s.Start,
		Filter:     spec.NewFilter(s.Filter.AggregateTypes, s.Filter.EventTypes, s.Filter.Headers),
		OnReject:   route.Policy(s.OnReject),
		DeadLetter: s.DeadLetter,
		NoReplay:   s.NoReplay,
		Label:      spec.Label{Type: adapterType},
		// The engine cannot see where a sink sends, so the route's name stands for that.
		// No route is then ever taken for a renamed one, which could skip events.
		Identity: identity.Fingerprint{
			Source: adapterType, Sink: adapterType, Reads: identity.Hash(pipeline), Destination: identity.Hash(pipeline, s.Name),
		},
		Tuning: route.Tuning{
			InFlight:    s.Limits.InFlight,
			Reserved:    s.Limits.Reserved,
			Buffer:      s.Limits.Buffer,
			Rate:        s.Limits.Rate,
			Observe:     s.Limits.Observe,
			Timeout:     s.Timeout,
			Backoff:     backoff.Policy(s.Backoff),
			Breaker:     resilience.BreakerSettings(s.Breaker),
			MaxAttempts: s.MaxAttempts,
			Parked: route.ParkedLimits{
				Events: s.Parked.MaxEvents, Bytes: s.Parked.MaxBytes, Aggregates: s.Parked.MaxAggregates,
				DeferredBytes: s.Parked.MaxDeferredBytes, RetryEvery: s.Parked.RetryEvery,
			},
			TTL: s.TTL,
		},
	}
}

// checkRequired checks the names, and that nothing is missing. For a config file, the YAML decoder does that.
func checkRequired(draft spec.Draft) error {
	var errs []error
	require := func(present bool, key string) {
		if !present {
			errs = append(errs, &relay.ConfigError{Key: key, Problem: "required"})
		}
	}
	var seen [][2]string
	checkName := func(list, name string) {
		if err := spec.CheckName(name); err != nil {
			errs = append(errs, &relay.ConfigError{Key: list, Problem: err.Error()})
		} else if slices.Contains(seen, [2]string{list, name}) {
			errs = append(errs, &relay.ConfigError{Key: list, Problem: fmt.Sprintf("the name %q is used twice; change one", name)})
		}
		seen = append(seen, [2]string{list, name})
	}
	checkSinks := func(list string, sinks []spec.SinkDraft) {
		for _, sink := range sinks {
			checkName(list, sink.Name)
			require(sink.Sink != nil, list+"."+sink.Name+".sink")
		}
	}
	require(len(draft.Pipelines) > 0, "pipelines")
	for _, pipeline := range draft.Pipelines {
		key := "pipelines." + pipeline.Name
		checkName("pipelines", pipeline.Name)
		require(pipeline.Source != nil, key+".source")
		require(len(pipeline.Sinks) > 0, key+".sinks")
		checkSinks(key+".sinks", pipeline.Sinks)
		checkSinks(key+".targets", pipeline.Targets)
	}
	return errors.Join(errs...)
}
