package route

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"slices"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/ordering"
)

var errReachedEnd = errors.New("the reader has reached its end")

// reading is a batch made ready for the window. With an error, items holds the
// events before the one at fault, and there is no position.
type reading struct {
	items         []ordering.Item
	position      relay.Position
	caughtUp, old bool
	filtered      int
	err           error
	// culprit is the event at fault, if one is.
	culprit *relay.Event
}

// feed reads the source and finds each event's lane, off the pump's goroutine.
type feed struct {
	reader    relay.Reader
	writer    relay.Writer
	laneMutex sync.Mutex
	filter    Filter
	groupByID bool
	seed      maphash.Seed
	// inherited are the events that an earlier session settled, in ascending order.
	inherited []relay.Mark
}

// run makes one reading for each request, until ctx ends.
func (f *feed) run(ctx context.Context, requests <-chan struct{}, readings chan<- reading) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-requests:
		}
		var next reading
		next.err = panics.Catch(func() error { return f.read(ctx, &next) })
		readings <- next
	}
}

func (f *feed) read(ctx context.Context, into *reading) error {
	batch, err := f.reader.Next(ctx)
	if err == io.EOF { //nolint:errorlint // A wrapped EOF is a broken connection.
		return errReachedEnd
	}
	if err != nil {
		return err
	}
	into.items = make([]ordering.Item, 0, len(batch.Events))
	for _, event := range batch.Events {
		item := ordering.Item{Event: event, Skip: !f.filter.Keeps(event)}
		if _, settled := slices.BinarySearchFunc(f.inherited, event.Mark, relay.Mark.Compare); !settled && item.Skip {
			into.filtered++
		} else if !settled {
			if item, err = f.item(ctx, event); err != nil {
				into.culprit = event
				return err
			}
		}
		into.items = append(into.items, item)
	}
	if batch.CaughtUp {
		f.inherited = nil
	}
	into.position, into.caughtUp, into.old = batch.Position, batch.CaughtUp, batch.Old
	return nil
}

// item finds an event's place. An event that has none is given a Refusal.
func (f *feed) item(ctx context.Context, event *relay.Event) (ordering.Item, error) {
	refused := ordering.Item{Event: event, Refusal: event.Err()}
	if refused.Refusal == nil {
		refused.Refusal = event.CheckKeys()
	}
	if refused.Refusal == nil {
		return f.place(ctx, event)
	}
	refused.Aggregate = f.aggregate(event)
	return refused, nil
}

// place asks only the writer, so a dead-letter target may take what relay's own limits refuse.
func (f *feed) place(ctx context.Context, event *relay.Event) (item ordering.Item, err error) {
	item = ordering.Item{Event: event, Aggregate: f.aggregate(event)}
	f.laneMutex.Lock()
	defer f.laneMutex.Unlock()
	if item.Lane, err = f.writer.Lane(ctx, event); err != nil && relay.ResultOf(err).Outcome == relay.Rejected {
		item.Refusal, err = err, nil
	}
	return item, err
}

func (f *feed) aggregate(event *relay.Event) uint64 {
	key := [2]string{event.AggregateType, event.AggregateID}
	if f.groupByID {
		key[0] = ""
	}
	return maphash.Comparable(f.seed, key)
}
