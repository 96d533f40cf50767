package route

import (
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/ordering"
)

const (
	hotShown = 5
	// Sampling keeps the sketches' cost from growing with the rate.
	samplesPerCall, samplesOfBuffer = 10, 1000
	surveyEvery, halfLife           = time.Second, time.Minute
)

type aggregateName [2]string

type sketch = resilience.TopK[aggregateName]

// hotSpots is used by one pump at a time, and its report by anyone.
type hotSpots struct {
	calls, retries  sketch
	surveyed, faded time.Time
	report          atomic.Pointer[routestats.HotAggregates]
}

func weigh(into *sketch, event *relay.Event, weight int) {
	const longest = 200
	key := format.Text(event.AggregateID)
	name := aggregateName{event.AggregateType[:min(len(event.AggregateType), longest)], key[:min(len(key), longest)]}
	// An event's texts share their memory with its payload.
	into.Add(name, float64(weight), func(name aggregateName) aggregateName {
		return aggregateName{strings.Clone(name[0]), strings.Clone(name[1])}
	})
}

func (h *hotSpots) sent(events []*relay.Event) {
	stride := (len(events) + samplesPerCall - 1) / samplesPerCall
	for i := 0; i < len(events); i += stride {
		weigh(&h.calls, events[min(i+rand.IntN(stride), len(events)-1)], stride)
	}
}

func (h *hotSpots) retried(events []*relay.Event, results []relay.Result) {
	for i, result := range results {
		if result.Outcome != relay.Accepted {
			weigh(&h.retries, events[i], 1)
		}
	}
}

// survey renews the report if that is due, and says whether it was.
func (h *hotSpots) survey(now time.Time, window *ordering.Window, metrics *routeMetrics) bool {
	if now.Sub(h.surveyed) < surveyEvery {
		return false
	}
	if h.surveyed = now; now.Sub(h.faded) > halfLife {
		h.faded = now
		h.calls.Fade()
		h.retries.Fade()
	}
	var buffer sketch
	window.Sample(samplesOfBuffer, func(event *relay.Event) { weigh(&buffer, event, event.Footprint()) })
	top := func(by string, from *sketch) []routestats.HotAggregate {
		hot, greatest := []routestats.HotAggregate{}, 0.0
		for _, heavy := range from.Top(hotShown) {
			hot, greatest = append(hot, routestats.HotAggregate{heavy.Key[0], heavy.Key[1], heavy.Share}), max(greatest, heavy.Share)
		}
		metrics.hotShare.WithLabelValues(by).Set(greatest)
		return hot
	}
	h.report.Store(&routestats.HotAggregates{top("calls", &h.calls), top("retries", &h.retries), top("buffer", &buffer)})
	return true
}
