package routestats

import "slices"

var (
	latencyBounds     = [...]float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 60, 180, 600}
	callTimeBounds    = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10}
	concurrencyBounds = []float64{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096}
)

// Bucket counts the values that were at most Within. The last of a list counts them all.
type Bucket struct {
	Within float64
	Count  uint64
}

// Histogram counts values by the lowest bound that they do not exceed.
type Histogram struct {
	bounds []float64
	// counts has one more element than bounds, for the values beyond the last.
	counts []uint64
	sum    float64
}

func newHistogram(bounds []float64) Histogram {
	return Histogram{bounds: bounds, counts: make([]uint64, len(bounds)+1)}
}

func (h *Histogram) observe(value float64) {
	at, _ := slices.BinarySearch(h.bounds, value)
	h.counts[at]++
	h.sum += value
}

// merge adds the values of a histogram with the same bounds.
func (h *Histogram) merge(other Histogram) {
	for i, count := range other.counts {
		h.counts[i] += count
	}
	h.sum += other.sum
}

func (h *Histogram) clone() Histogram {
	return Histogram{bounds: h.bounds, counts: slices.Clone(h.counts), sum: h.sum}
}

// buckets is cumulative. As in Prometheus, a value beyond the last bound counts as being at it.
func (h *Histogram) buckets() []Bucket {
	buckets := make([]Bucket, len(h.counts))
	var total uint64
	for i, count := range h.counts {
		total += count
		buckets[i] = Bucket{Within: h.bounds[min(i, len(h.bounds)-1)], Count: total}
	}
	return buckets
}

func (h *Histogram) count() (total uint64) {
	for _, count := range h.counts {
		total += count
	}
	return total
}
