package spec

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

const (
	defaultLease    = 3 * time.Second
	shortestLease   = 500 * time.Millisecond
	defaultInFlight = 256
)

// section is a part of a Draft that is being checked. All sections of a Draft add to the same list of faults.
type section struct {
	path   []string
	faults *[]Fault
}

func (s section) child(names ...string) section {
	return section{path: slices.Concat(s.path, names), faults: s.faults}
}

func (s section) refuse(key, problem string, arguments ...any) {
	*s.faults = append(*s.faults, Fault{Section: s.path, Key: key, Problem: fmt.Sprintf(problem, arguments...)})
}

// Build applies the defaults, and returns every fault that it finds. The config is usable only if there is none.
func Build(draft Draft) (Config, []Fault) {
	var faults []Fault
	root := section{faults: &faults}
	lease := cmp.Or(draft.Lease, defaultLease)
	if lease < shortestLease {
		root.refuse("lease", "too short; use at least 500ms")
	}
	config := Config{InFlight: cmp.Or(draft.InFlight, defaultInFlight)}
	for _, pipeline := range draft.Pipelines {
		config.Pipelines = append(config.Pipelines, buildPipeline(root.child("pipelines", pipeline.Name), pipeline, lease))
	}
	reserved := 0
	for _, each := range config.Routes() {
		reserved += min(each.Reserved, each.InFlight) // Any more is reported as the sink's fault.
	}
	if reserved > config.InFlight {
		root.refuse("limits.in_flight", "%d is less than the %d calls that the sinks have reserved; "+
			"raise it, or lower their limits.reserved, which is 1 by default", config.InFlight, reserved)
	}
	return config, faults
}

func buildPipeline(at section, draft PipelineDraft, lease time.Duration) Pipeline {
	draft.Start = startPoint(at.child("source"), draft.Start, relay.Earliest)
	checkConsumingSource(at, draft)
	pipeline := Pipeline{Name: draft.Name, Source: draft.Source, From: draft.Label, StoreID: draft.StoreID, SourceUnknown: draft.SourceUnknown}
	for _, target := range draft.Targets {
		targetAt := at.child("targets", target.Name)
		draft.checkTypedChanges(targetAt, target)
		pipeline.Targets = append(pipeline.Targets, &route.Target{
			Name:     target.Name,
			Sink:     withOutboxColumns(target.Sink, draft.Source),
			Source:   draft.sourceFor(target),
			NoReplay: target.NoReplay,
			Tuning:   buildTuning(targetAt, target),
		})
		draft.checkTemplates(targetAt, target, draft.targetShape(target))
	}
	for _, sink := range draft.Sinks {
		sinkAt := at.child("sinks", sink.Name)
		draft.checkTypedChanges(sinkAt, sink)
		config := buildRoute(sinkAt, draft, sink, lease)
		if i := draft.findDeadLetterTarget(sinkAt, sink); i >= 0 {
			config.DeadLetter = pipeline.Targets[i]
			config.Fingerprint += fmt.Sprint(" ", draft.Targets[i].Digest, config.DeadLetter.Tuning)
		}
		draft.checkTemplates(sinkAt, sink, draft.shapeFor(sink))
		pipeline.Routes = append(pipeline.Routes, config)
		pipeline.To = append(pipeline.To, sink.Label)
	}
	return pipeline
}

func buildRoute(at section, pipeline PipelineDraft, sink SinkDraft, lease time.Duration) route.Config {
	name := pipeline.Name + "/" + sink.Name
	config := route.Config{
		Name:     name,
		Key:      name,
		Source:   pipeline.sourceFor(sink),
		Sink:     withOutboxColumns(sink.Sink, pipeline.Source),
		Identity: sink.Identity,
		Tuning:   buildTuning(at, sink),
		Filter:   pipeline.checkFilter(at, sink),
		Start:    startPoint(at, sink.Start, pipeline.Start),
		LeaseTTL: lease,
		OnReject: cmp.Or(sink.OnReject, route.Park),
		NoReplay: sink.NoReplay,
	}
	if !slices.Contains([]route.Policy{route.Park, route.Halt, route.DeadLetter}, config.OnReject) {
		at.refuse("on_reject", "unknown action %q; use park, halt or dead_letter", sink.OnReject)
	}
	if pipeline.Source != nil {
		config.Store = pipeline.Source.Store(config.Key)
		config.Stores = pipeline.Source.Store
	}
	config.Fingerprint = fmt.Sprintf("%s %s %s %q %s %s", pipeline.Digest, sink.Digest, config.OnReject, config.Filter, config.Start, lease)
	return config
}

// startPoint checks the key "start" of a source or a sink.
func startPoint(at section, given, fallback relay.Point) relay.Point {
	start := cmp.Or(given, fallback)
	if start != relay.Earliest && start != relay.Latest {
		at.refuse("start", "unknown point %q; use earliest or latest", start)
		return fallback
	}
	return start
}

// findDeadLetterTarget returns the index of the sink's dead-letter target, or -1 if the sink has none.
func (p PipelineDraft) findDeadLetterTarget(at section, sink SinkDraft) int {
	if sink.DeadLetter == "" && sink.Tuning.TTL > 0 {
		at.refuse("ttl", "needs a place for expired events; add one under the pipeline's `targets`, and name it in dead_letter")
		return -1
	}
	if sink.DeadLetter == "" && sink.OnReject != route.DeadLetter {
		return -1
	}
	index := slices.IndexFunc(p.Targets, func(target SinkDraft) bool { return target.Name == sink.DeadLetter })
	if index < 0 {
		at.refuse("dead_letter", "must name one of the pipeline's targets; %s", p.targetAdvice())
	} else if p.wantsTypedChanges(p.Targets[index]) && !p.wantsTypedChanges(sink) {
		at.refuse("dead_letter", "that target has format debezium, which takes changes only from a sink that has it too; "+
			"change one of the formats")
	}
	return index
}

func (p PipelineDraft) targetAdvice() string {
	if len(p.Targets) == 0 {
		return "add one under `targets`, written like a sink"
	}
	var names []string
	for _, target := range p.Targets {
		names = append(names, target.Name)
	}
	return "use " + strings.Join(names, " or ")
}

// checkConsumingSource applies to a source that removes each event once a sink has it.
// It refuses any setting with which such a source would remove an event that some sink has not had.
func checkConsumingSource(at section, pipeline PipelineDraft) {
	setting := featuresOf(pipeline.Source).ConsumedBy
	if setting == "" || len(pipeline.Sinks) == 0 {
		return
	}
	first := pipeline.Sinks[0]
	if len(pipeline.Sinks) > 1 {
		at.child("sinks", pipeline.Sinks[1].Name).refuse("", "a source with `%s` serves one sink, since a row that %s has had is "+
			"no longer there for another; remove this sink, or use `progress: cursor` or type postgres-wal", setting, first.Name)
	}
	startAt := at.child("source")
	if first.Start != "" {
		startAt = at.child("sinks", first.Name)
	}
	if cmp.Or(first.Start, pipeline.Start) == relay.Latest {
		startAt.refuse("start", "with `%s` every pending row is sent; remove the key, "+
			"and first delete or mark any rows that are to be skipped", setting)
	}
}
