package route

import (
	"cmp"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

// parkedListed is how many of a route's parked aggregates Stats has.
const parkedListed = 10

// Stats may be called from any goroutine.
func (r *Route) Stats() routestats.Stats {
	m, tuning := r.metrics, r.tuned.Load()
	level := func(gauge prometheus.Gauge) int { return int(read(gauge).GetGauge().GetValue()) }
	f := routestats.Stats{
		Status: r.Status(), Delivered: read(m.delivered).GetCounter().GetValue(), Lag: m.oldestAge(), Latency: buckets(m.latency),
		Bulkhead: routestats.Bulkhead{
			InFlight: level(m.inFlight), InFlightLimit: level(m.inFlightLimit), InFlightCeiling: tuning.InFlight,
			BufferBytes: level(m.bufferBytes), BufferLimitBytes: tuning.Buffer, WaitingEvents: level(m.waiting), RateLimit: tuning.Rate,
		},
		Breaker: m.breaker(),
		Parked:  routestats.ParkedReport{Events: level(m.parkedEvents), MaxEvents: tuning.Parked.Events, Oldest: []routestats.ParkedAggregate{}},
		Gauges:  m.source.levels(),
	}
	f.Consumes = r.config.Source.Features().ConsumedBy != ""
	if listed := m.parked.Load(); listed != nil && f.Parked.Events > 0 {
		f.Parked.Aggregates, f.Parked.Oldest = listed.Aggregates, listed.Oldest
	}
	if cause := r.haltedBy.Load(); cause != nil && f.State == routestats.Halted {
		f.Halt = *cause
	}
	if leader := r.leader.Load(); leader != nil && f.State == routestats.Standby && f.Reason != errYielded.Error() {
		f.Leader = *leader
	}
	return f
}

func (m *routeMetrics) breaker() resilience.BreakerState {
	switch {
	case m.halfOpen.Load():
		return resilience.HalfOpen
	case read(m.breakerOpen).GetGauge().GetValue() == 1:
		return resilience.Open
	}
	return resilience.Closed
}

func read(metric prometheus.Metric) *dto.Metric {
	var value dto.Metric
	_ = metric.Write(&value) // Only a metric of an unknown type fails.
	return &value
}

func buckets(histogram prometheus.Histogram) []routestats.Bucket {
	counted := read(histogram).GetHistogram()
	all := make([]routestats.Bucket, 0, len(counted.GetBucket())+1)
	for _, bucket := range counted.GetBucket() {
		all = append(all, routestats.Bucket{bucket.GetUpperBound(), bucket.GetCumulativeCount()})
	}
	// As in Prometheus, what is beyond the last bound counts as being at it.
	return append(all, routestats.Bucket{all[len(all)-1].Within, counted.GetSampleCount()})
}

func (m *sourceMetrics) levels() map[string]float64 {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	levels := make(map[string]float64, len(m.gauges))
	for name, gauge := range m.gauges {
		levels[name] = read(gauge).GetGauge().GetValue()
	}
	return levels
}

// list renews what Stats says of the parked aggregates, if they have changed.
func (l *lot) list(m *routeMetrics) {
	if l.listed {
		return
	}
	l.listed = true
	oldest := l.oldest()
	listed := make([]routestats.ParkedAggregate, len(oldest))
	for i, b := range oldest {
		first := b.first
		listed[i] = routestats.ParkedAggregate{first.AggregateType, first.AggregateID, len(b.spots), first.ID, first.EventType, first.ParkedAt, first.Reason}
	}
	m.parked.Store(&routestats.ParkedReport{Aggregates: len(l.bays), Oldest: listed})
}

// oldest returns the parked aggregates that Stats lists.
func (l *lot) oldest() []*bay {
	byAge := func(a, b *bay) int { return cmp.Compare(a.spots[0].ordinal, b.spots[0].ordinal) }
	oldest := make([]*bay, 0, parkedListed+1)
	for _, b := range l.bays {
		if len(oldest) < parkedListed || byAge(b, oldest[parkedListed-1]) < 0 {
			at, _ := slices.BinarySearchFunc(oldest, b, byAge)
			oldest = slices.Insert(oldest, at, b)[:min(len(oldest)+1, parkedListed)]
		}
	}
	return oldest
}
