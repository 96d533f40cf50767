package statuspage

import (
	"math"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay/internal/routestats"
)

// Ten minutes of history take under 5 KiB for each route.
const (
	sampleEvery = 2 * time.Second
	samplesKept = 300
)

// measure is a figure of four significant digits. It is NaN, or null in JSON, if there is none.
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

// history keeps sample number n at index n%samplesKept, for all routes alike.
type history struct {
	mutex  sync.Mutex
	next   uint64
	times  [samplesKept]time.Time
	tracks map[string]*track
}

type track struct {
	samples [samplesKept]sample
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
	elapsed := now.Sub(h.times[(h.next+samplesKept-1)%samplesKept])
	tracks := make(map[string]*track, len(routes))
	for _, f := range routes {
		t, taken := h.tracks[f.Route], noSample
		if t == nil {
			t = &track{}
			for i := range t.samples {
				t.samples[i] = noSample
			}
		} else if f.State != routestats.Standby {
			taken = t.measure(f, elapsed)
		}
		t.samples[h.next%samplesKept], t.delivered, t.latency = taken, f.Delivered, f.Latency
		tracks[f.Route] = t
	}
	h.times[h.next%samplesKept], h.tracks = now, tracks
	h.next++
}

func (t *track) measure(f routestats.Stats, elapsed time.Duration) sample {
	taken := sample{unknown, lagOf(f), unknown, unknown}
	// A reload that replaces a route starts its counts again.
	if f.Delivered < t.delivered {
		return taken
	}
	taken.rate = measure((f.Delivered - t.delivered) / elapsed.Seconds())
	taken.median, taken.p99 = quantile(0.5, t.latency, f.Latency), quantile(0.99, t.latency, f.Latency)
	return taken
}

// lagOf does not pass off a route that is not reading as one that has nothing to read.
func lagOf(f routestats.Stats) measure {
	if f.Lag == 0 && f.State != routestats.Running && f.State != routestats.Paused {
		return unknown
	}
	return measure(f.Lag)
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
		lower, below = bucket.Within, count
	}
	return unknown
}

// rate is the route's at the last sample.
func (h *history) rate(name string) measure {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if t := h.tracks[name]; t != nil {
		return t.samples[(h.next-1)%samplesKept].rate
	}
	return unknown
}

// since returns the samples that are still kept, from a number on.
func (h *history) since(first uint64) *timeline {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	first = max(min(first, h.next), max(h.next, samplesKept)-samplesKept)
	count := h.next - first
	line := &timeline{Next: h.next, Times: make([]int64, count), ByRoute: make(map[string]series, len(h.tracks))}
	for i := range count {
		line.Times[i] = h.times[(first+i)%samplesKept].UnixMilli()
	}
	for name, t := range h.tracks {
		s := series{make([]measure, count), make([]measure, count), make([]measure, count), make([]measure, count)}
		for i := range count {
			taken := t.samples[(first+i)%samplesKept]
			s.Rate[i], s.Lag[i], s.Median[i], s.P99[i] = taken.rate, taken.lag, taken.median, taken.p99
		}
		line.ByRoute[name] = s
	}
	return line
}
