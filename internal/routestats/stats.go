// Package routestats has what a process knows of a route: one Stats value. The parts of the route write it through
// a Recorder. Prometheus, the route's reports and the status page read it, and nothing reads a metric back.
package routestats

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
)

// State is what a route is doing, in one word.
type State string

// A route is ready when it is Running, Standby or Paused.
const (
	Starting     State = "starting"
	Standby      State = "standby"
	Running      State = "running"
	Reconnecting State = "reconnecting"
	Halted       State = "halted"
	Paused       State = "paused"
	Stopped      State = "stopped"
	// Unknown is for a command that cannot read the route's store.
	Unknown State = "unknown"
)

// Status is a route's state and what, if anything, is holding it up.
type Status struct {
	Route  string `json:"route"`
	State  State  `json:"state"`
	Reason string `json:"reason,omitempty"`
	// Conflict is set while another instance's config gives the route's name another meaning.
	Conflict string `json:"conflict,omitempty"`
	// Hot is nil unless this instance has been relaying the route.
	Hot *HotAggregates `json:"hot_aggregates,omitempty"`
}

// Ready reports whether the route is delivering, could take over, or is meant to do neither.
func (s Status) Ready() bool { return s.State == Running || s.State == Standby || s.State == Paused }

// Stats is what this process knows of a route at one moment. Taking it asks nothing of the source, the store or the sink.
type Stats struct {
	Status
	// Halt is set while the route is halted, and Leader may be while it stands by.
	Halt   error
	Leader string
	// Consumes is set if the source removes each event once the sink has it.
	Consumes bool
	// IdleWait is that of the source's features.
	IdleWait time.Duration
	// Expires is set if the route has a ttl, and a target for the events that outlive it.
	Expires bool

	// Leading is set while this instance holds the lease, and Paused while an operator has paused the route.
	Leading, Paused bool

	Delivered  float64
	Counts     Counts
	Histograms Histograms
	// OldestPending is when the oldest event in memory began to wait, or zero. HasRead is set once that is known.
	OldestPending time.Time
	HasRead       bool
	oldestID      string
	DeferredWait  DeferredWait
	// Lag is the age of PendingSince in seconds, or NaN if it is unknown. Latency has the buckets of Histograms.Latency.
	// Recorder.Stats computes both.
	Lag     float64
	Latency []Bucket

	Bulkhead Bulkhead
	// FreeCalls could start under the route's own limit. Pace is in calls a second, and is zero unless the sink has throttled.
	FreeCalls   int
	Pace        float64
	RetryBudget int
	// Breaker reads as open while the route is Paused.
	Breaker resilience.BreakerState

	Parked      ParkedReport
	ParkedBytes int
	// The leader renews these three a few times a second. Each is zero if nothing waits for that reason.
	Failing  Failing
	Deferred Deferred
	Target   TargetWait

	Waits Waits
	// These count the rejected and the expired events that went to the dead-letter target, and the expired ones that the sink got.
	RecentRejected, RecentExpired, RecentLate Recent
	// Pins has the bytes of WAL that each saved checkpoint keeps, by name.
	Pins map[string]float64
	// Reported has the leader's problems while this instance stands by, and LeaderKnowsLag is from the same report.
	Reported       []Problem
	LeaderKnowsLag bool

	// Gauges and SourceCounters are the source's, by metric name. SourceHelp has the descriptions of both.
	Gauges, SourceCounters map[string]float64
	SourceHelp             map[string]string
}

// Counts only ever rise. Each is described by its metric; see Register.
type Counts struct {
	Filtered, Expired, Late, DeadLetters, Retries, Restarts int
	// These are by the value of the metric's label.
	Warnings, LimitHits, BreakerTransitions map[string]int
}

// Histograms describe the calls to the sink. Times are in seconds.
type Histograms struct {
	Latency, Concurrency Histogram
	CallTime             map[relay.Outcome]*Histogram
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
