package statuspage

import (
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay/internal/routestats"
)

// Ten minutes of history take under 5 KiB for each route.
const (
	SampleEvery = 2 * time.Second
	SamplesKept = 300
)

// measure is a number of four significant digits. It is NaN, or null in JSON, if there is none.
type measure float32

var unknown = measure(math.NaN())

func (m measure) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(m)) {
		return []byte("null"), nil
	}
	return strconv.AppendFloat(nil, float64(m), 'g', 4, 32), nil
}

type sample struct{ rate, lag, median, p99 measure }

var noSample = sample{unknown, unknown, unknown, unknown}

// history keeps sample number n at index n%SamplesKept, for all routes alike.
type history struct {
	mutex  sync.Mutex
	next   uint64
	times  [SamplesKept]time.Time
	tracks map[string]*track
}

// track is the history of one route.
type track struct {
	samples []sample
	// delivered and latency are the counts at the last sample.
	delivered float64
	latency   []routestats.Bucket
}

// timeline is a run of samples. Each series has a value for each of the Times, in Unix milliseconds.
type timeline struct {
	Next    uint64            `json:"next"`
	Times   []int64           `json:"times"`
	ByRoute map[string]series `json:"by_route"`
}

type series struct {
	Rate   []measure `json:"rate"`
	Lag    []measure `json:"lag_seconds"`
	Median []measure `json:"latency_p50_seconds"`
	P99    []measure `json:"latency_p99_seconds"`
}

// record takes a sample, and forgets the routes that are gone.
func (h *history) record(now time.Time, routes []routestats.Stats) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	elapsed := now.Sub(h.times[(h.next+SamplesKept-1)%SamplesKept])
	tracks := make(map[string]*track, len(routes))
	for _, stats := range routes {
		t := h.tracks[stats.Route]
		taken := noSample
		if t == nil {
			t = &track{samples: slices.Repeat([]sample{noSample}, SamplesKept)}
		} else if stats.State != routestats.Standby {
			taken = t.measure(stats, elapsed)
		}
		t.samples[h.next%SamplesKept] = taken
		t.delivered = stats.Delivered
		t.latency = stats.Latency
		tracks[stats.Route] = t
	}
	h.times[h.next%SamplesKept] = now
	h.tracks = tracks
	h.next++
}

func (t *track) measure(stats routestats.Stats, elapsed time.Duration) sample {
	taken := noSample
	taken.lag = lagOf(stats)
	// A reload that replaces a route starts its counts again.
	if stats.Delivered < t.delivered {
		return taken
	}
	taken.rate = measure((stats.Delivered - t.delivered) / elapsed.Seconds())
	taken.median = quantile(0.5, t.latency, stats.Latency)
	taken.p99 = quantile(0.99, t.latency, stats.Latency)
	return taken
}

// lagOf is unknown for a route that is not reading, whose lag of zero would suggest that it has caught up.
func lagOf(stats routestats.Stats) measure {
	if stats.Lag == 0 && stats.State != routestats.Running && stats.State != routestats.Paused {
		return unknown
	}
	return measure(stats.Lag)
}

// quantile estimates the latency of the events between two counts, as Prometheus's histogram_quantile does.
func quantile(q float64, before, after []routestats.Bucket) measure {
	last := len(after) - 1
	if last < 0 || after[last].Count <= before[last].Count {
		return unknown
	}
	rank := q * float64(after[last].Count-before[last].Count)
	var lower, below float64
	for i, bucket := range after {
		count := float64(bucket.Count) - float64(before[i].Count)
		if count >= rank {
			return measure(lower + (bucket.Within-lower)*(rank-below)/(count-below))
		}
		lower = bucket.Within
		below = count
	}
	return unknown
}

// rate returns a route's events per second at the last sample.
func (h *history) rate(name string) measure {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if t := h.tracks[name]; t != nil {
		return t.samples[(h.next-1)%SamplesKept].rate
	}
	return unknown
}

// since returns the samples that are still kept, from a number on.
func (h *history) since(first uint64) *timeline {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	first = max(min(first, h.next), max(h.next, SamplesKept)-SamplesKept)
	count := h.next - first
	line := &timeline{Next: h.next, Times: make([]int64, count), ByRoute: make(map[string]series, len(h.tracks))}
	for i := range count {
		line.Times[i] = h.times[(first+i)%SamplesKept].UnixMilli()
	}
	for name, t := range h.tracks {
		s := series{Rate: make([]measure, count), Lag: make([]measure, count), Median: make([]measure, count), P99: make([]measure, count)}
		for i := range count {
			taken := t.samples[(first+i)%SamplesKept]
			s.Rate[i] = taken.rate
			s.Lag[i] = taken.lag
			s.Median[i] = taken.median
			s.P99[i] = taken.p99
		}
		line.ByRoute[name] = s
	}
	return line
}
