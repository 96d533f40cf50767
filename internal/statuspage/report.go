package statuspage

import (
	"maps"
	"math"
	"time"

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
	// Pins has the bytes of WAL that each saved checkpoint holds, by route and name.
	Pins map[string]map[string]float64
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
	Placeholders []placeholder `json:"placeholders,omitempty"`
	// Problems are those of no single route.
	Problems  []problem        `json:"problems"`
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
	Pipeline  string                  `json:"pipeline"`
	Sink      spec.Label              `json:"sink"`
	Leader    string                  `json:"leader,omitempty"`
	Delivered float64                 `json:"delivered"`
	Rate      measure                 `json:"rate"`
	Lag       measure                 `json:"lag_seconds"`
	Breaker   resilience.BreakerState `json:"breaker"`
	Bulkhead  routestats.Bulkhead     `json:"bulkhead"`
	Parked    int                     `json:"parked"`
	Parking   routestats.ParkedReport `json:"parking"`
	Source    map[string]float64      `json:"source_metrics,omitempty"`
	Pins      map[string]float64      `json:"pin_retained_bytes,omitempty"`
	Problems  []problem               `json:"problems"`
}

// report includes the history from sample number since on, unless since is nil.
func (p *Page) report(since *uint64) report {
	seen := p.observe()
	advice := adviserFor(seen)
	all := report{
		Instance: seen.Instance, Version: seen.Version, StartedAt: p.started, Time: time.Now().UTC(),
		InFlight: seen.Pool.Used, InFlightLimit: seen.Pool.Size, Problems: advice.onInstance(seen),
		Program: advice.program, Placeholders: advice.placeholders,
	}
	for _, pipeline := range seen.Pipelines {
		all.Pipelines = append(all.Pipelines, pipelineReport{Name: pipeline.Name, Source: pipeline.From})
		for _, sink := range pipeline.To {
			stats := seen.Routes[len(all.Routes)]
			pins := seen.Pins[stats.Route]
			all.Routes = append(all.Routes, routeReport{
				Status: stats.Status, Pipeline: pipeline.Name, Sink: sink, Leader: stats.Leader,
				Delivered: stats.Delivered, Rate: p.history.rate(stats.Route), Lag: lagOf(stats),
				Breaker: stats.Breaker, Bulkhead: stats.Bulkhead, Parked: stats.Parked.Events, Parking: stats.Parked,
				Source: finite(stats.Gauges), Pins: pins, Problems: append(advice.onRoute(stats), advice.onPins(stats.Route, pins)...),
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
