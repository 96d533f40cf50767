package health

import "github.com/prometheus/client_golang/prometheus"

// Collector serves a route's problems as a metric. It calls the function at each scrape.
type Collector func() []Problem

// Describe describes nothing, so that the collectors of several routes can share a registry.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect gives a sample for every kind, so that an alert sees a problem end at once.
func (c Collector) Collect(metrics chan<- prometheus.Metric) {
	listed := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "relay_problem", Help: "1 while the route has a problem of this kind. A standby also gives those that the leader has reported.",
	}, []string{"kind", "severity"})
	for _, kind := range Kinds {
		listed.WithLabelValues(kind, SeverityOf(kind))
	}
	for _, p := range c() {
		if gauge, err := listed.GetMetricWithLabelValues(p.Kind, p.Severity); err == nil {
			gauge.Set(1)
		}
	}
	listed.Collect(metrics)
}
