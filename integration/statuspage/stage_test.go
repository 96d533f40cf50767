package statuspage_test

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/statuspage"
)

// stage serves the page for routes whose figures and samples the test makes.
type stage struct {
	*statuspage.Page
	mux *http.ServeMux
	now time.Time

	mutex sync.Mutex
	seen  statuspage.Observation
}

func healthy(name string) routestats.Stats {
	return routestats.Stats{
		Status: routestats.Status{Route: name, State: routestats.Running}, Breaker: resilience.Closed,
		Bulkhead: routestats.Bulkhead{InFlight: 3, InFlightLimit: 16, InFlightCeiling: 16, BufferBytes: 1 << 20, BufferLimitBytes: 32 << 20},
		Parked:   routestats.ParkedReport{MaxEvents: 100_000, Oldest: []routestats.ParkedAggregate{}},
		Latency:  latencies(0, 0),
	}
}

// latencies counts events that took up to 100 ms, and up to a second.
func latencies(quick, slow uint64) []routestats.Bucket {
	return []routestats.Bucket{{Within: 0.1, Count: quick}, {Within: 1, Count: quick + slow}, {Within: 1, Count: quick + slow}}
}

// newStage has the routes p0/s0, p0/s1 and so on.
func newStage(pipelines, sinks int) *stage {
	s := &stage{mux: http.NewServeMux(), now: time.Now(), seen: statuspage.Observation{Instance: "host:1:abc", Version: "v1", ConfigPath: "relay.yaml", Pool: resilience.Usage{Size: 256}}}
	for p := range pipelines {
		pipeline := spec.Pipeline{Name: fmt.Sprint("p", p), From: spec.Label{Type: "postgres-wal", Name: "outbox"}}
		for sink := range sinks {
			pipeline.To = append(pipeline.To, spec.Label{Type: "kafka", Name: "events"})
			s.seen.Routes = append(s.seen.Routes, healthy(fmt.Sprintf("p%d/s%d", p, sink)))
		}
		s.seen.Pipelines = append(s.seen.Pipelines, pipeline)
	}
	s.Page = statuspage.New(s.mux, func() statuspage.Observation {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		seen := s.seen
		seen.Routes = slices.Clone(seen.Routes)
		return seen
	})
	return s
}

func (s *stage) change(index int, edit func(*routestats.Stats)) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	edit(&s.seen.Routes[index])
}

// deliver takes samples, before each of which every route has delivered so many events.
func (s *stage) deliver(samples int, events uint64) {
	for range samples {
		for i := range s.seen.Routes {
			s.change(i, func(f *routestats.Stats) {
				f.Delivered += float64(events)
				f.Latency = latencies(uint64(f.Delivered), 0)
			})
		}
		s.now = s.now.Add(statuspage.SampleEvery)
		s.Sample(s.now)
	}
}

func openBreaker(f *routestats.Stats) { f.Breaker, f.Reason = resilience.Open, "no broker" }

func failCalls(f *routestats.Stats) { f.Reason = "throttled" }

func park(f *routestats.Stats) {
	f.Parked.Events, f.Parked.Aggregates = 2, 1
	f.Parked.Oldest = []routestats.ParkedAggregate{{AggregateType: "flight", AggregateID: "7", ID: "e1", Reason: "too large", Events: 2, ParkedAt: time.Now()}}
}
