package daemon

import (
	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/statuspage"
)

// observe reads only this process's memory.
func (d *Daemon) observe() statuspage.Observation {
	d.mutex.Lock()
	pipelines, routes := d.config.Pipelines, d.routes
	d.mutex.Unlock()
	seen := statuspage.Observation{
		Instance: d.host.Holder, Version: d.Version, Pool: d.host.Pool.Usage(), Pipelines: pipelines, Pins: d.pins.held(),
		ConfigPath: d.ConfigPath, Shorthand: d.Shorthand, ConfigRefused: d.refused.Load(), OrphanedSlots: int(d.orphans.Load()),
	}
	for _, r := range routes {
		seen.Routes = append(seen.Routes, r.Stats())
	}
	return seen
}

// held reads the gauges, by route and name, since the mutex is kept while the database is asked.
func (p *pins) held() map[string]map[string]float64 {
	gauges, held := make(chan prometheus.Metric), map[string]map[string]float64{}
	go func() {
		defer close(gauges)
		p.bytes.Collect(gauges)
	}()
	for gauge := range gauges {
		var value dto.Metric
		_ = gauge.Write(&value) // Only a metric of an unknown type fails.
		labels := map[string]string{}
		for _, label := range value.GetLabel() {
			labels[label.GetName()] = label.GetValue()
		}
		if held[labels["route"]] == nil {
			held[labels["route"]] = map[string]float64{}
		}
		held[labels["route"]][labels["name"]] = value.GetGauge().GetValue()
	}
	return held
}
