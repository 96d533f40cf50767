package route

import (
	"cmp"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/resilience"
)

// parkedListed is how many of a route's parked aggregates Figures has.
const parkedListed = 10

// Figures are what this process knows of a route at one moment. Taking them asks nothing of the source, the store or the sink.
type Figures struct {
	Status
	// Halt is set while the route is halted, and Leader may be while it stands by.
	Halt   error
	Leader string
	// Consumes is set if the source removes each event once the sink has it.
	Consumes bool

	Delivered float64
	// Lag is the age in seconds of the oldest event that was read and not delivered.
	Lag     float64
	Latency []Bucket

	Bulkhead Bulkhead
	Breaker  resilience.BreakerState
	Parked   ParkedReport
	// Gauges are the source's, by metric name.
	Gauges map[string]float64
}

// Bucket counts the events that were ever delivered within so many seconds. The last of a list counts them all.
type Bucket struct {
	Within float64
	Count  uint64
}

// Bulkhead is how much of its limits a route is using.
type Bulkhead struct {
	InFlight int `json:"in_flight"`
	// InFlightLimit adapts below InFlightCeiling.
	InFlightLimit    int `json:"in_flight_limit"`
	InFlightCeiling  int `json:"in_flight_ceiling"`
	BufferBytes      int `json:"buffer_bytes"`
	BufferLimitBytes int `json:"buffer_limit_bytes"`
	WaitingEvents    int `json:"waiting_events"`
	RateLimit        int `json:"rate_limit,omitempty"`
}

// ParkedReport counts a route's parked events, and lists the aggregates that have been parked the longest.
type ParkedReport struct {
	Events    int `json:"events"`
	MaxEvents int `json:"max_events"`
	// Aggregates and Oldest may be a second behind Events.
	Aggregates int               `json:"aggregates"`
	Oldest     []ParkedAggregate `json:"oldest"`
}

// ParkedAggregate is an aggregate and its first parked event. ID, EventType
// and Reason are empty from when that one is released until the next is rejected.
type ParkedAggregate struct {
	AggregateType string    `json:"aggregate_type"`
	AggregateID   string    `json:"aggregate_id"`
	Events        int       `json:"events"`
	ID            string    `json:"id"`
	EventType     string    `json:"event_type"`
	ParkedAt      time.Time `json:"parked_at"`
	Reason        string    `json:"reason"`
}

// Figures may be called from any goroutine.
func (r *Route) Figures() Figures {
	m, tuning := r.metrics, r.tuned.Load()
	level := func(gauge prometheus.Gauge) int { return int(read(gauge).GetGauge().GetValue()) }
	f := Figures{
		Status: r.Status(), Delivered: read(m.delivered).GetCounter().GetValue(), Lag: m.oldestAge(), Latency: buckets(m.latency),
		Bulkhead: Bulkhead{
			InFlight: level(m.inFlight), InFlightLimit: level(m.inFlightLimit), InFlightCeiling: tuning.InFlight,
			BufferBytes: level(m.bufferBytes), BufferLimitBytes: tuning.Buffer, WaitingEvents: level(m.waiting), RateLimit: tuning.Rate,
		},
		Breaker: m.breaker(),
		Parked:  ParkedReport{Events: level(m.parkedEvents), MaxEvents: tuning.Parked.Events, Oldest: []ParkedAggregate{}},
		Gauges:  m.source.levels(),
	}
	f.Consumes = r.config.Source.Features().ConsumedBy != ""
	if listed := m.parked.Load(); listed != nil && f.Parked.Events > 0 {
		f.Parked.Aggregates, f.Parked.Oldest = listed.Aggregates, listed.Oldest
	}
	if cause := r.haltedBy.Load(); cause != nil && f.State == Halted {
		f.Halt = *cause
	}
	if leader := r.leader.Load(); leader != nil && f.State == Standby && f.Reason != errYielded.Error() {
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

func buckets(histogram prometheus.Histogram) []Bucket {
	counted := read(histogram).GetHistogram()
	all := make([]Bucket, 0, len(counted.GetBucket())+1)
	for _, bucket := range counted.GetBucket() {
		all = append(all, Bucket{bucket.GetUpperBound(), bucket.GetCumulativeCount()})
	}
	// As in Prometheus, what is beyond the last bound counts as being at it.
	return append(all, Bucket{all[len(all)-1].Within, counted.GetSampleCount()})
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

// list renews what Figures says of the parked aggregates, if they have changed.
func (l *lot) list(m *routeMetrics) {
	if l.listed {
		return
	}
	l.listed = true
	oldest := l.oldest()
	listed := make([]ParkedAggregate, len(oldest))
	for i, b := range oldest {
		first := b.first
		listed[i] = ParkedAggregate{first.AggregateType, first.AggregateID, len(b.spots), first.ID, first.EventType, first.ParkedAt, first.Reason}
	}
	m.parked.Store(&ParkedReport{Aggregates: len(l.bays), Oldest: listed})
}

// oldest returns the parked aggregates that Figures lists.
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
