package routestats

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay/internal/resilience"
)

// Register serves a route's Stats as metrics, each with the label "route". The registerer may be nil.
func (r *Recorder) Register(registerer prometheus.Registerer) {
	prometheus.WrapRegistererWith(prometheus.Labels{"route": r.Status().Route}, registerer).MustRegister(collector{r})
}

// collector makes the metrics anew from Stats at each scrape.
type collector struct{ recorder *Recorder }

// Describe describes nothing, because a source's metrics are not known until the source reports them.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	s := c.recorder.Stats()
	out := scrape(metrics)
	collectState(out, s)
	collectEvents(out, s)
	collectLimits(out, s)
	collectCalls(out, s)
	for name, value := range s.Gauges {
		out.send(prometheus.NewConstMetric(prometheus.NewDesc(name, s.SourceHelp[name], nil, nil), prometheus.GaugeValue, value))
	}
	for name, value := range s.SourceCounters {
		out.send(prometheus.NewConstMetric(prometheus.NewDesc(name, s.SourceHelp[name], nil, nil), prometheus.CounterValue, value))
	}
}

// scrape takes the metrics of one scrape. docs/reference/metrics.md is generated from the options that are built below.
type scrape chan<- prometheus.Metric

func collectState(out scrape, s Stats) {
	flagGauge(out, "relay_leader", "1 while this instance holds the route's lease.", s.Leading)
	flagGauge(out, "relay_halted", "1 while the route needs an operator.", s.State == Halted)
	flagGauge(out, "relay_paused", "1 while an operator has paused the route.", s.Paused)
	flagGauge(out, "relay_reconnecting", "1 while the route cannot reach its source, its state or its sink, and keeps trying.",
		s.State == Reconnecting)
	flagGauge(out, "relay_route_conflict",
		"1 while another instance has a route of this name with another source, destination, filter or format.", s.Conflict != "")
	flagGauge(out, "relay_breaker_open", "1 while the breaker is open, half open or forced open.", s.Breaker != resilience.Closed)
	counterBy(out, "to", "relay_breaker_transitions_total", "Times that the breaker moved to open, half_open, closed or paused.",
		s.Counts.BreakerTransitions)
	counter(out, "relay_restarts_total", "Times the route went back to its checkpoint after a failure.", s.Counts.Restarts)
	counterBy(out, "kind", "relay_sink_warnings_total", "Risks that the sink reported, such as data_loss, partitions_changed, "+
		"hanging_transaction, low_min_insync_replicas, unordered_queue or unknown_size_limit. The log has the details.", s.Counts.Warnings)
}

func collectEvents(out scrape, s Stats) {
	counter(out, "relay_events_delivered_total", "Events that the sink accepted; with exactly_once, committed.", int(s.Delivered))
	counter(out, "relay_events_filtered_total", "Events that the sink's filter left out.", s.Counts.Filtered)
	counter(out, "relay_events_expired_total", "Events past their ttl or expires_at that went to the dead-letter target instead of the sink.",
		s.Counts.Expired)
	counter(out, "relay_events_late_total",
		"Expired events that the sink got, because there is no dead-letter target or they expired during a call.", s.Counts.Late)
	counter(out, "relay_dead_letters_total", "Rejected or expired events that the dead-letter target accepted.", s.Counts.DeadLetters)
	counter(out, "relay_retries_total", "Events queued to be sent again after a failed call.", s.Counts.Retries)
	gauge(out, "relay_parked_events", "Events that are parked. Only the leader counts them.", float64(s.Parked.Events))
	gauge(out, "relay_parked_bytes", "Size of the parked events.", float64(s.ParkedBytes))
	gauge(out, "relay_deferred_events", "Events that wait in the state store for a retry, a destination or the dead-letter target. "+
		"Only the leader counts them.", float64(s.Deferred.Events))
	gauge(out, "relay_deferred_bytes", "Size of the deferred events.", float64(s.Deferred.Bytes))
	gauge(out, "relay_oldest_pending_age_seconds", "How long the oldest event that is neither delivered nor parked has waited, or 0. "+
		"Deferred events count. It is NaN while relay cannot tell, and otherwise 0 on a standby.", s.Lag)
	if s.Hot == nil {
		return
	}
	shares := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "relay_hot_aggregate_share", Help: "The part of the calls, retries or buffer that the heaviest aggregate takes.",
	}, []string{"by"})
	for by, hot := range map[string][]HotAggregate{"calls": s.Hot.Calls, "retries": s.Hot.Retries, "buffer": s.Hot.Buffer} {
		share := shares.WithLabelValues(by)
		if len(hot) > 0 {
			share.Set(hot[0].Share)
		}
	}
	shares.Collect(out)
}

func collectLimits(out scrape, s Stats) {
	used := s.Bulkhead
	gauge(out, "relay_in_flight", "Calls to the sink that are open.", float64(used.InFlight))
	gauge(out, "relay_in_flight_free", "Calls that could start under the route's own limit.", float64(s.FreeCalls))
	gauge(out, "relay_in_flight_limit", "The limit on calls now, which adapts below the ceiling.", float64(used.InFlightLimit))
	gauge(out, "relay_in_flight_ceiling", "The sink's limits.in_flight.", float64(used.InFlightCeiling))
	gauge(out, "relay_buffer_bytes", "Memory taken by events that were read and not yet delivered.", float64(used.BufferBytes))
	gauge(out, "relay_buffer_limit_bytes", "The sink's limits.buffer.", float64(used.BufferLimitBytes))
	gauge(out, "relay_waiting_events", "Events that were read and are waiting for a call.", float64(used.WaitingEvents))
	gauge(out, "relay_pace_calls_per_second", "The rate to which relay limits its calls after the sink has throttled them, or 0 for no limit.", s.Pace)
	gauge(out, "relay_retry_budget", "Retries that may be made before they slow to one a second.", float64(s.RetryBudget))
	counterBy(out, "limit", "relay_limit_hits_total", "Times that a limit held something back, or would have if it were not only observed: "+
		"in_flight, adaptive, global, rate, buffer or retry_budget.", s.Counts.LimitHits)
}

func collectCalls(out scrape, s Stats) {
	out.histogram(prometheus.HistogramOpts{
		Name: "relay_delivery_latency_seconds", Help: "Time from an event being written to the sink accepting it, by two machines' clocks.",
	}, &s.Histograms.Latency)
	out.histogram(prometheus.HistogramOpts{
		Name: "relay_call_concurrency", Help: "Calls that were open once each call had started.",
	}, &s.Histograms.Concurrency)
	calls := map[string]int{}
	for outcome, times := range s.Histograms.CallTime {
		calls[outcome.String()] = int(times.count())
		out.histogramVec(prometheus.HistogramOpts{
			Name: "relay_call_duration_seconds", Help: "Time that each call took, by outcome.",
		}, []string{"outcome"}, times, outcome.String())
	}
	counterBy(out, "outcome", "relay_calls_total", "Calls to the sink, by the outcome of the first event that failed: "+
		"retry, throttled, rejected, misconfigured or broken, or else accepted.", calls)
}

func gauge(out scrape, name, help string, value float64) {
	out <- prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return value })
}

func flagGauge(out scrape, name, help string, set bool) {
	gauge := prometheus.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	if set {
		gauge.Set(1)
	}
	out <- gauge
}

func counter(out scrape, name, help string, count int) {
	out <- prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(count) })
}

func counterBy(out scrape, label, name, help string, counts map[string]int) {
	out.counterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label}, counts)
}

func (out scrape) counterVec(options prometheus.CounterOpts, labels []string, counts map[string]int) {
	description := prometheus.NewDesc(options.Name, options.Help, labels, nil)
	for value, count := range counts {
		out.send(prometheus.NewConstMetric(description, prometheus.CounterValue, float64(count), value))
	}
}

func (out scrape) histogram(options prometheus.HistogramOpts, h *Histogram) {
	out.histogramVec(options, nil, h)
}

func (out scrape) histogramVec(options prometheus.HistogramOpts, labels []string, h *Histogram, labelValues ...string) {
	buckets := map[float64]uint64{}
	for _, bucket := range h.buckets()[:len(h.bounds)] {
		buckets[bucket.Within] = bucket.Count
	}
	description := prometheus.NewDesc(options.Name, options.Help, labels, nil)
	out.send(prometheus.NewConstHistogram(description, h.count(), h.sum, buckets, labelValues...))
}

// send leaves out a metric to which an adapter gave an invalid name or label, so that the others are still served.
func (out scrape) send(metric prometheus.Metric, err error) {
	if err == nil {
		out <- metric
	}
}
