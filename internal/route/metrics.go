package route

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

type routeMetrics struct {
	delivered, retries, restarts, deadLetters              prometheus.Counter
	filtered, expired, late                                prometheus.Counter
	inFlight, inFlightFree, inFlightLimit, inFlightCeiling prometheus.Gauge
	waiting, bufferBytes, bufferLimit, pace, retryBudget   prometheus.Gauge
	leader, halted, paused, breakerOpen                    prometheus.Gauge
	parkedEvents, parkedBytes                              prometheus.Gauge
	calls, warnings, hits, transitions                     *prometheus.CounterVec
	hotShare                                               *prometheus.GaugeVec
	latency, concurrency                                   prometheus.Histogram
	callTime                                               *prometheus.HistogramVec
	// oldest is the Unix time in microseconds of the oldest pending event, or 0.
	oldest atomic.Int64
	source sourceMetrics
	// reconnecting and conflict are for alerts, and the rest only for Stats.
	reconnecting, conflict prometheus.Gauge
	halfOpen               atomic.Bool
	parked                 atomic.Pointer[routestats.ParkedReport]
}

func newMetrics(route string, registerer prometheus.Registerer) *routeMetrics {
	registerer = prometheus.WrapRegistererWith(prometheus.Labels{"route": route}, registerer)
	factory := promauto.With(registerer)
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	counterBy := func(label, name, help string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
	}
	gauge := func(name, help string) prometheus.Gauge {
		return factory.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	metrics := &routeMetrics{
		delivered:       counter("relay_events_delivered_total", "Events that the sink accepted; with exactly_once, committed."),
		filtered:        counter("relay_events_filtered_total", "Events that the sink's filter left out."),
		expired:         counter("relay_events_expired_total", "Events past their ttl or expires_at that went to the dead-letter target instead of the sink."),
		late:            counter("relay_events_late_total", "Events that the sink accepted after they had expired, for want of a dead-letter target or during a call."),
		retries:         counter("relay_retries_total", "Events queued to be sent again after a failed call."),
		restarts:        counter("relay_restarts_total", "Times the route went back to its checkpoint after a failure."),
		calls:           counterBy("outcome", "relay_calls_total", "Calls to the sink, by the outcome of the first event that failed: retry, throttled, rejected, misconfigured or broken, or else accepted."),
		warnings:        counterBy("kind", "relay_sink_warnings_total", "Risks that the sink reported, such as data_loss, partitions_changed, low_min_insync_replicas, unordered_queue or unknown_size_limit. The log has the details."),
		inFlight:        gauge("relay_in_flight", "Calls to the sink that are open."),
		bufferBytes:     gauge("relay_buffer_bytes", "Memory taken by events that were read and not yet delivered."),
		leader:          gauge("relay_leader", "1 while this instance holds the route's lease."),
		halted:          gauge("relay_halted", "1 while the route needs an operator."),
		deadLetters:     counter("relay_dead_letters_total", "Rejected or expired events that the dead-letter target accepted."),
		hits:            counterBy("limit", "relay_limit_hits_total", "Times that a limit held something back, or would have if it were not only observed: in_flight, adaptive, global, rate, buffer or retry_budget."),
		transitions:     counterBy("to", "relay_breaker_transitions_total", "Times that the breaker moved to open, half_open, closed or paused."),
		inFlightFree:    gauge("relay_in_flight_free", "Calls that could start under the route's own limit."),
		inFlightLimit:   gauge("relay_in_flight_limit", "The limit on calls now, which adapts below the ceiling."),
		inFlightCeiling: gauge("relay_in_flight_ceiling", "The sink's limits.in_flight."),
		bufferLimit:     gauge("relay_buffer_limit_bytes", "The sink's limits.buffer."),
		waiting:         gauge("relay_waiting_events", "Events that were read and are waiting for a call."),
		pace:            gauge("relay_pace_calls_per_second", "The pace kept for a sink that has throttled, or 0 for none."),
		retryBudget:     gauge("relay_retry_budget", "Retries that may be made before they slow to one a second."),
		paused:          gauge("relay_paused", "1 while an operator has paused the route."),
		breakerOpen:     gauge("relay_breaker_open", "1 while the breaker is open, half open or forced open."),
		parkedEvents:    gauge("relay_parked_events", "Events that are parked. Only the leader counts them."),
		parkedBytes:     gauge("relay_parked_bytes", "Size of the parked events."),
		hotShare: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "relay_hot_aggregate_share", Help: "The part of the calls, retries or buffer that the heaviest aggregate takes.",
		}, []string{"by"}),
		concurrency: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "relay_call_concurrency", Help: "Calls that were open once each call had started.", Buckets: prometheus.ExponentialBuckets(1, 2, 13),
		}),
		callTime: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "relay_call_duration_seconds", Help: "Time that each call took, by outcome.", Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10},
		}, []string{"outcome"}),
		latency: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "relay_delivery_latency_seconds",
			Help:    "Time from an event being written to the sink accepting it, by two machines' clocks.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 60, 180, 600},
		}),
	}
	metrics.reconnecting = gauge("relay_reconnecting", "1 while the route cannot reach its source, its state or its sink, and keeps trying.")
	metrics.conflict = gauge("relay_route_conflict", "1 while another instance has a route of this name with another source, destination, filter or format.")
	metrics.source.registerer = registerer
	for _, which := range []limit{limitInFlight, limitAdaptive, limitGlobal, limitRate, limitBuffer, limitRetries} {
		metrics.hits.WithLabelValues(string(which))
	}
	metrics.transitions.WithLabelValues(string(resilience.Open))
	metrics.warnings.WithLabelValues("data_loss") // An alert sees the first only as a rise from zero.
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "relay_oldest_pending_age_seconds",
		Help: "Age of the oldest event that was read and is neither delivered nor parked, or 0.",
	}, metrics.oldestAge)
	return metrics
}

func (m *routeMetrics) showTuning(tuning Tuning) {
	m.inFlightCeiling.Set(float64(tuning.InFlight))
	m.inFlightLimit.Set(float64(tuning.InFlight))
	m.bufferLimit.Set(float64(tuning.Buffer))
}

func (m *routeMetrics) showIdle() {
	for _, gauge := range []prometheus.Gauge{m.inFlight, m.waiting, m.bufferBytes} {
		gauge.Set(0)
	}
}

func (m *routeMetrics) showPaused(paused bool) {
	m.paused.Set(gaugeOf(paused))
	m.breakerOpen.Set(gaugeOf(paused))
}

func (m *routeMetrics) setOldest(event *relay.Event) {
	if event == nil || event.Time.IsZero() {
		m.oldest.Store(0)
		return
	}
	m.oldest.Store(event.Time.UnixMicro())
}

func (m *routeMetrics) oldestAge() float64 {
	if written := m.oldest.Load(); written != 0 {
		return max(0, time.Since(time.UnixMicro(written)).Seconds())
	}
	return 0
}

func (m *routeMetrics) observeCall(events []*relay.Event, results []relay.Result, began time.Time) {
	now, outcome := time.Now(), relay.Accepted
	for i, result := range results {
		if result.Outcome == relay.Accepted {
			m.latency.Observe(max(0, now.Sub(events[i].Time).Seconds()))
		} else if outcome == relay.Accepted {
			outcome = result.Outcome
		}
	}
	m.callTime.WithLabelValues(outcome.String()).Observe(now.Sub(began).Seconds())
	m.calls.WithLabelValues(outcome.String()).Inc()
}

func gaugeOf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// sourceMetrics are registered when the source first reports them.
type sourceMetrics struct {
	registerer prometheus.Registerer

	mutex    sync.Mutex
	gauges   map[string]prometheus.Gauge
	counters map[string]prometheus.Counter
}

// report is the source's relay.ReadOptions.Report.
func (m *sourceMetrics) report(metric relay.Metric, value float64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.gauges == nil {
		m.gauges, m.counters = map[string]prometheus.Gauge{}, map[string]prometheus.Counter{}
	}
	if strings.HasSuffix(metric.Name, "_total") {
		if m.counters[metric.Name] == nil {
			m.counters[metric.Name] = promauto.With(m.registerer).NewCounter(prometheus.CounterOpts{Name: metric.Name, Help: metric.Help})
		}
		m.counters[metric.Name].Add(value)
		return
	}
	if m.gauges[metric.Name] == nil {
		m.gauges[metric.Name] = promauto.With(m.registerer).NewGauge(prometheus.GaugeOpts{Name: metric.Name, Help: metric.Help})
	}
	m.gauges[metric.Name].Set(value)
}

// forgetGauges keeps a standby from serving figures that only the leader updates.
func (m *sourceMetrics) forgetGauges() {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, gauge := range m.gauges {
		m.registerer.Unregister(gauge)
	}
	clear(m.gauges)
}
