package statuspage

import (
	"maps"
	"math"
	"time"

	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/spec"
)

// Observation is a process at one moment.
type Observation struct {
	Instance, Version string
	Pool              resilience.Usage
	// Of Pipelines, only the names and labels are shown. Routes has the statistics of all their routes, in order.
	Pipelines []spec.Pipeline
	Routes    []routestats.Stats
	// ConfigPath is empty without a file that can be read again.
	ConfigPath    string
	ConfigRefused bool
	OrphanedSlots int
	// Shorthand is set if --source and --sink stand for the config.
	Shorthand bool
}

// report is the body of /api/status, which docs/reference/status-page.md describes.
type report struct {
	Instance      string    `json:"instance"`
	Version       string    `json:"version"`
	StartedAt     time.Time `json:"started_at"`
	Time          time.Time `json:"time"`
	InFlight      int       `json:"in_flight"`
	InFlightLimit int       `json:"in_flight_limit"`
	// Program begins every command.
	Program string `json:"program"`
	// Placeholders are the words in Program that the reader has to replace.
	Placeholders []health.Placeholder `json:"placeholders,omitempty"`
	// Problems are those of no single route.
	Problems  []health.Advice  `json:"problems"`
	Pipelines []pipelineReport `json:"pipelines"`
	Routes    []routeReport    `json:"routes"`
	History   *timeline        `json:"history,omitempty"`
}

type pipelineReport struct {
	Name   string     `json:"name"`
	Source spec.Label `json:"source"`
}

type routeReport struct {
	routestats.Status
	Pipeline      string                  `json:"pipeline"`
	Sink          spec.Label              `json:"sink"`
	Leader        string                  `json:"leader,omitempty"`
	Delivered     float64                 `json:"delivered"`
	Rate          measure                 `json:"rate"`
	Lag           measure                 `json:"lag_seconds"`
	Breaker       resilience.BreakerState `json:"breaker"`
	Bulkhead      routestats.Bulkhead     `json:"bulkhead"`
	Parked        int                     `json:"parked"`
	Parking       routestats.ParkedReport `json:"parking"`
	Deferred      int                     `json:"deferred"`
	DeferredBytes int                     `json:"deferred_bytes"`
	Source        map[string]float64      `json:"source_metrics,omitempty"`
	Pins          map[string]float64      `json:"pin_retained_bytes,omitempty"`
	Problems      []health.Advice         `json:"problems"`
}

// report includes the history from sample number since on, unless since is nil.
func (p *Page) report(since *uint64) report {
	seen := p.observe()
	adviser := health.AdviserForFile(seen.ConfigPath)
	if seen.Shorthand {
		adviser = health.AdviserForFlags(len(seen.Routes))
	}
	all := report{
		Instance: seen.Instance, Version: seen.Version, StartedAt: p.started, Time: time.Now().UTC(),
		InFlight: seen.Pool.Used, InFlightLimit: seen.Pool.Size, Problems: adviser.OnInstance(seen.ConfigRefused, seen.OrphanedSlots),
		Program: adviser.Program, Placeholders: adviser.Placeholders,
	}
	for _, pipeline := range seen.Pipelines {
		all.Pipelines = append(all.Pipelines, pipelineReport{Name: pipeline.Name, Source: pipeline.From})
		for _, sink := range pipeline.To {
			stats := seen.Routes[len(all.Routes)]
			all.Routes = append(all.Routes, routeReport{
				Status: stats.Status, Pipeline: pipeline.Name, Sink: sink, Leader: stats.Leader,
				Delivered: stats.Delivered, Rate: p.history.rate(stats.Route), Lag: lagOf(stats),
				Breaker: stats.Breaker, Bulkhead: stats.Bulkhead, Parked: stats.Parked.Events, Parking: stats.Parked,
				Deferred: stats.Deferred.Events, DeferredBytes: stats.Deferred.Bytes, Source: finite(stats.Gauges), Pins: stats.Pins,
				Problems: adviser.DescribeAll(stats.Route, health.Find(stats, all.Time)),
			})
		}
	}
	if since != nil {
		all.History = p.history.since(*since)
	}
	return all
}

// finite leaves out the gauges that JSON cannot hold, such as the infinite headroom of a slot with no limit.
func finite(gauges map[string]float64) map[string]float64 {
	gauges = maps.Clone(gauges)
	maps.DeleteFunc(gauges, func(_ string, value float64) bool { return math.IsInf(value, 0) || math.IsNaN(value) })
	return gauges
}
