package routestats

import (
	"iter"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/resilience"
)

const (
	hotShown = 5
	// Sampling keeps the cost of the sketches from growing with the rate of events.
	samplesPerCall = 10
	// hotHalfLife is the time after which past calls and retries count half.
	hotHalfLife = time.Minute
	// longestHotName bounds the type and the id of an aggregate in a sketch.
	longestHotName = 200
)

// HotAggregate is an aggregate that takes a large part of the calls, the retries or the buffer.
type HotAggregate struct {
	AggregateType string `json:"aggregate_type"`
	AggregateID   string `json:"aggregate_id"`
	// Share is an estimate between 0 and 1.
	Share float64 `json:"share"`
}

// HotAggregates lists the heaviest first. Calls and retries are those of the last few minutes.
type HotAggregates struct {
	Calls   []HotAggregate `json:"calls"`
	Retries []HotAggregate `json:"retries"`
	Buffer  []HotAggregate `json:"buffer"`
}

type aggregateName struct{ kind, id string }

type sketch = resilience.TopK[aggregateName]

type hotSketches struct {
	calls, retries sketch
	faded          time.Time
}

func weigh(into *sketch, event *relay.Event, weight int) {
	id := format.Text(event.AggregateID)
	name := aggregateName{event.AggregateType[:min(len(event.AggregateType), longestHotName)], id[:min(len(id), longestHotName)]}
	// The sketch keeps copies, because an event's texts share their memory with its payload.
	into.Add(name, float64(weight), func(name aggregateName) aggregateName {
		return aggregateName{strings.Clone(name.kind), strings.Clone(name.id)}
	})
}

func (h *hotSketches) addCall(events []*relay.Event) {
	stride := (len(events) + samplesPerCall - 1) / samplesPerCall
	for i := 0; i < len(events); i += stride {
		weigh(&h.calls, events[min(i+rand.IntN(stride), len(events)-1)], stride)
	}
}

func (h *hotSketches) addRetries(events []*relay.Event, results []relay.Result) {
	for i, result := range results {
		if result.Outcome != relay.Accepted {
			weigh(&h.retries, events[i], 1)
		}
	}
}

// UpdateHot renews Status.Hot. It takes a sample of the events in the route's buffer.
func (r *Recorder) UpdateHot(now time.Time, buffered iter.Seq[*relay.Event]) {
	var buffer sketch
	for event := range buffered {
		weigh(&buffer, event, event.Footprint())
	}
	r.Update(func(s *Stats) {
		if now.Sub(r.hot.faded) > hotHalfLife {
			r.hot.faded = now
			r.hot.calls.Fade()
			r.hot.retries.Fade()
		}
		s.Hot = &HotAggregates{Calls: heaviest(&r.hot.calls), Retries: heaviest(&r.hot.retries), Buffer: heaviest(&buffer)}
	})
}

func heaviest(from *sketch) []HotAggregate {
	hot := []HotAggregate{}
	for _, heavy := range from.Top(hotShown) {
		hot = append(hot, HotAggregate{AggregateType: heavy.Key.kind, AggregateID: heavy.Key.id, Share: heavy.Share})
	}
	return hot
}
