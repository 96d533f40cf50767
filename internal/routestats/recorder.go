package routestats

import (
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
)

// Recorder holds a route's Stats. Any goroutine may call its methods.
type Recorder struct {
	mutex sync.Mutex
	stats Stats
	hot   hotSketches
}

// NewRecorder returns the recorder of a route that is starting.
func NewRecorder(route string) *Recorder {
	return &Recorder{stats: Stats{
		Status:  Status{Route: route, State: Starting},
		Breaker: resilience.Closed,
		// An alert sees the first of these only as a rise from zero.
		Counts: Counts{
			Warnings:           map[string]int{"data_loss": 0},
			LimitHits:          map[string]int{},
			BreakerTransitions: map[string]int{string(resilience.Open): 0},
		},
		Histograms: Histograms{
			Latency:     newHistogram(latencyBounds[:]),
			Concurrency: newHistogram(concurrencyBounds),
			CallTime:    map[relay.Outcome]*Histogram{},
		},
		Gauges:         map[string]float64{},
		SourceCounters: map[string]float64{},
		SourceHelp:     map[string]string{},
	}}
}

// Update changes the stats in one step. The function must be brief. It may replace Hot and Parked.Oldest, but not change what they point to.
func (r *Recorder) Update(change func(*Stats)) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	change(&r.stats)
}

// Status is a cheap way to get that part of Stats.
func (r *Recorder) Status() Status {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.stats.Status
}

// Stats returns a copy, with the fields that follow from others filled in.
func (r *Recorder) Stats() Stats {
	s := r.clone()
	s.Latency = s.Histograms.Latency.buckets()
	s.Lag = s.lag(time.Now())
	if s.Paused && s.Breaker == resilience.Closed {
		s.Breaker = resilience.Open
	}
	if s.State != Halted {
		s.Halt = nil
	}
	if s.State != Standby {
		s.Leader = ""
	}
	if s.Parked.Events == 0 || s.Parked.Oldest == nil {
		s.Parked.Aggregates = 0
		s.Parked.Oldest = []ParkedAggregate{}
	}
	return s
}

func (r *Recorder) clone() Stats {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	s := r.stats
	s.Counts.Warnings = maps.Clone(s.Counts.Warnings)
	s.Counts.LimitHits = maps.Clone(s.Counts.LimitHits)
	s.Counts.BreakerTransitions = maps.Clone(s.Counts.BreakerTransitions)
	s.Gauges = maps.Clone(s.Gauges)
	s.SourceCounters = maps.Clone(s.SourceCounters)
	s.SourceHelp = maps.Clone(s.SourceHelp)
	s.Histograms = Histograms{
		Latency:     s.Histograms.Latency.clone(),
		Concurrency: s.Histograms.Concurrency.clone(),
		CallTime:    map[relay.Outcome]*Histogram{},
	}
	for outcome, times := range r.stats.Histograms.CallTime {
		s.Histograms.CallTime[outcome] = new(times.clone())
	}
	return s
}

// CallStarted takes a call's events, and the number of calls that are open with it.
func (r *Recorder) CallStarted(events []*relay.Event, concurrency int) {
	r.Update(func(s *Stats) {
		s.Histograms.Concurrency.observe(float64(concurrency))
		r.hot.addCall(events)
	})
}

// CallEnded counts a call under the outcome of its first event that failed.
func (r *Recorder) CallEnded(events []*relay.Event, results []relay.Result, began, now time.Time) {
	// The work for each event is done before the lock is taken. The counts are an array so that a call allocates nothing.
	var counts [len(latencyBounds) + 1]uint64
	latency := Histogram{bounds: latencyBounds[:], counts: counts[:]}
	outcome := relay.Accepted
	for i, result := range results {
		if result.Outcome == relay.Accepted {
			latency.observe(max(0, now.Sub(events[i].Time).Seconds()))
		} else if outcome == relay.Accepted {
			outcome = result.Outcome
		}
	}
	r.Update(func(s *Stats) {
		s.Histograms.Latency.merge(latency)
		if s.Histograms.CallTime[outcome] == nil {
			s.Histograms.CallTime[outcome] = new(newHistogram(callTimeBounds))
		}
		s.Histograms.CallTime[outcome].observe(now.Sub(began).Seconds())
	})
}

// CallRetried takes a call of which so many events are to be sent again.
func (r *Recorder) CallRetried(events []*relay.Event, results []relay.Result, retried int) {
	r.Update(func(s *Stats) {
		s.Counts.Retries += retried
		r.hot.addRetries(events, results)
	})
}

// ReportSource is the source's relay.ReadOptions.Report.
func (r *Recorder) ReportSource(metric relay.Metric, value float64) {
	r.Update(func(s *Stats) {
		s.SourceHelp[metric.Name] = metric.Help
		if strings.HasSuffix(metric.Name, "_total") {
			s.SourceCounters[metric.Name] += value
		} else {
			s.Gauges[metric.Name] = value
		}
	})
}
