package statuspage

import (
	"maps"
	"math"
	"time"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

// Observation is a process at one moment.
type Observation struct {
	Instance, Version string
	Pool              resilience.Usage
	// Of Pipelines, only the names and labels are shown. Routes has the figures of all their routes, in order.
	Pipelines []config.Pipeline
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

// report is the body of /api/status, which docs/status-page.md describes.
type report struct {
	Instance      string    `json:"instance"`
	Version       string    `json:"version"`
	StartedAt     time.Time `json:"started_at"`
	Time          time.Time `json:"time"`
	InFlight      int       `json:"in_flight"`
	InFlightLimit int       `json:"in_flight_limit"`
	// Program begins every command.
	Program string `json:"program"`
	// Problems are those of no single route.
	Problems  []problem        `json:"problems"`
	Pipelines []pipelineReport `json:"pipelines"`
	Routes    []routeReport    `json:"routes"`
	History   *timeline        `json:"history,omitempty"`
}

type pipelineReport struct {
	Name   string       `json:"name"`
	Source config.Label `json:"source"`
}

type routeReport struct {
	routestats.Status
	Pipeline  string                  `json:"pipeline"`
	Sink      config.Label            `json:"sink"`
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

// report has the history from a sample on, unless since is nil.
func (s *server) report(since *uint64) report {
	seen := s.observe()
	advice := adviserFor(seen)
	all := report{
		Instance: seen.Instance, Version: seen.Version, StartedAt: s.started, Time: time.Now().UTC(),
		InFlight: seen.Pool.Used, InFlightLimit: seen.Pool.Size, Program: advice.program, Problems: advice.onInstance(seen),
	}
	for _, pipeline := range seen.Pipelines {
		all.Pipelines = append(all.Pipelines, pipelineReport{pipeline.Name, pipeline.From})
		for _, sink := range pipeline.To {
			f := seen.Routes[len(all.Routes)]
			// JSON has no infinity, which is what a headroom with no cap is.
			finite := maps.Clone(f.Gauges)
			maps.DeleteFunc(finite, func(_ string, value float64) bool { return math.IsInf(value, 0) || math.IsNaN(value) })
			all.Routes = append(all.Routes, routeReport{
				Status: f.Status, Pipeline: pipeline.Name, Sink: sink, Leader: f.Leader, Delivered: f.Delivered, Rate: s.history.rate(f.Route), Lag: lagOf(f),
				Breaker: f.Breaker, Bulkhead: f.Bulkhead, Parked: f.Parked.Events, Parking: f.Parked, Source: finite, Pins: seen.Pins[f.Route],
				Problems: append(advice.onRoute(f), advice.onPins(f.Route, seen.Pins[f.Route])...),
			})
		}
	}
	if since != nil {
		all.History = s.history.since(*since)
	}
	return all
}
