package delivery

import (
	"context"
	"hash/maphash"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/ordering"
)

// Placer finds the aggregate and the lane of events. Any goroutine may use it, apart from the loop: a writer may ask its broker.
type Placer struct {
	groupByID bool
	seed      maphash.Seed

	// mutex keeps the writer's Lane from being called concurrently.
	mutex  sync.Mutex
	writer relay.Writer
}

// NewPlacer returns the placer for one writer.
func NewPlacer(writer relay.Writer) *Placer {
	return &Placer{writer: writer, groupByID: writer.Limits().GroupByID, seed: maphash.MakeSeed()}
}

// Aggregate returns the event's ordering.Item.Aggregate.
func (p *Placer) Aggregate(event *relay.Event) uint64 {
	key := [2]string{event.AggregateType, event.AggregateID}
	if p.groupByID {
		key[0] = ""
	}
	return maphash.Comparable(p.seed, key)
}

// Place returns an event's item. The item has a Refusal if the event is a stub, exceeds relay's own limits, or has no lane.
func (p *Placer) Place(ctx context.Context, event *relay.Event) (ordering.Item, error) {
	refusal := event.Err()
	if refusal == nil {
		refusal = event.CheckKeys()
	}
	if refusal != nil {
		return ordering.Item{Event: event, Aggregate: p.Aggregate(event), Refusal: refusal}, nil //nolint:nilerr // The item carries the refusal.
	}
	return p.placeUnchecked(ctx, event)
}

// placeUnchecked asks only the writer, so that a dead-letter target may take what relay's own limits refuse.
func (p *Placer) placeUnchecked(ctx context.Context, event *relay.Event) (ordering.Item, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	lane, err := p.writer.Lane(ctx, event)
	item := ordering.Item{Event: event, Aggregate: p.Aggregate(event), Lane: lane}
	if err != nil && relay.ResultOf(err).Outcome == relay.Rejected {
		item.Refusal = err
		return item, nil
	}
	return item, err
}
