package route

import (
	"context"
	"io"
	"slices"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/ordering"
)

// fetchedBatch is a batch that is ready for the window.
type fetchedBatch struct {
	items         []ordering.Item
	position      relay.Position
	caughtUp, old bool
	filtered      int
	times         readTimes
	// end is set if nothing more can be read. There is then no position, and items has the events before any that failed.
	end         ending
	failedEvent *relay.Event
}

// prefetcher reads the source and finds each event's lane, off the loop's goroutine. It reads one batch for each request.
type prefetcher struct {
	reader relay.Reader
	placer *delivery.Placer
	filter Filter
	stats  *routestats.Recorder
	// inherited are the events that an earlier session settled, in ascending order. They need no lane.
	inherited []relay.Mark
	// items is the memory of every batch. The loop is done with one batch before it requests the next.
	items []ordering.Item

	requests chan struct{}
	batches  chan fetchedBatch
	running  sync.WaitGroup
}

func (s *session) newPrefetcher() *prefetcher {
	return &prefetcher{
		reader: s.reader, placer: delivery.NewPlacer(s.writer), filter: s.config.Filter, stats: s.route.stats, inherited: s.stored.Settled,
	}
}

// start runs the prefetcher until ctx ends.
func (p *prefetcher) start(ctx context.Context) {
	p.requests = make(chan struct{}, 1)
	p.batches = make(chan fetchedBatch, 1)
	p.running.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-p.requests:
			}
			var next fetchedBatch
			if err := panics.Catch(func() error { return p.read(ctx, &next) }); err != nil {
				next.end = endedBy(err)
			}
			p.batches <- next
		}
	})
}

func (p *prefetcher) read(ctx context.Context, into *fetchedBatch) error {
	batch, times, err := readBatch(ctx, p.reader, p.stats)
	into.times = times
	if err == io.EOF { //nolint:errorlint // A wrapped EOF is a broken connection.
		into.end = ending{reason: drained}
		return nil
	}
	if err != nil {
		return err
	}
	p.items = slices.Grow(p.items[:0], len(batch.Events))
	into.items = p.items
	for _, event := range batch.Events {
		item := ordering.Item{Event: event, Skip: !p.filter.Keeps(event)}
		switch _, settled := slices.BinarySearchFunc(p.inherited, event.Mark, relay.Mark.Compare); {
		case settled:
		case item.Skip:
			into.filtered++
		default:
			if item, err = p.placer.Place(ctx, event); err != nil {
				into.failedEvent = event
				return err
			}
		}
		into.items = append(into.items, item)
	}
	if batch.CaughtUp {
		p.inherited = nil
	}
	into.position = batch.Position
	into.caughtUp = batch.CaughtUp
	into.old = batch.Old
	return nil
}
