package admin

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
)

// Selection chooses events. An empty list allows any value.
type Selection struct {
	AggregateIDs, EventTypes []string
}

func (s Selection) keeps(event *relay.Event) bool {
	if len(s.AggregateIDs) > 0 && !slices.Contains(s.AggregateIDs, format.Text(event.AggregateID)) {
		return false
	}
	return route.Filter{EventTypes: s.EventTypes}.Keeps(event)
}

// Progress is how far a replay, a count or an audit has got.
type Progress struct {
	// Stage is set only by an audit.
	Stage string
	// Fraction is from 0 to 1, and is 0 if it is not known.
	Fraction float64
	Events   int64
	// Yielding is set while a replay is slowed because the live route is behind.
	Yielding bool
}

// ProgressFunc is called many times a second, and never concurrently. It may be nil.
type ProgressFunc func(Progress)

func (f ProgressFunc) report(progress Progress) {
	if f != nil {
		f(progress)
	}
}

// Tally sums events up.
type Tally struct {
	Events int64 `json:"events"`
	Bytes  int64 `json:"bytes"`
	// First and Last are the times of the oldest and the newest event.
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`
}

func (t *Tally) add(events []*relay.Event) {
	for _, event := range events {
		t.Events++
		t.Bytes += int64(event.Size())
		if event.Fault != nil {
			continue
		}
		written := event.Time.UTC()
		if t.First.IsZero() || written.Before(t.First) {
			t.First = written
		}
		if written.After(t.Last) {
			t.Last = written
		}
	}
}

// errStopReading is for a visitor that wants no more batches. The reading then ends without an error.
var errStopReading = errors.New("stop reading")

// openFunc is Source.Open or History.Read.
type openFunc func(context.Context, relay.ReadOptions) (relay.Reader, error)

// readRange visits a range's batches, with the events that the route's filter keeps. It stores nothing.
func (r *storedRoute) readRange(ctx context.Context, span relay.Range, visit func(relay.Batch) error) error {
	history, err := r.history()
	if err != nil {
		return err
	}
	return r.readFiltered(ctx, history.Read, span, visit)
}

// follow is readRange with no end. A source with no history can be followed only from the checkpoint or the latest point.
func (r *storedRoute) follow(ctx context.Context, from relay.Bound, visit func(relay.Batch) error) error {
	span, err := r.planRange(ctx, from, relay.Bound{})
	if err == nil {
		return r.readRange(ctx, span, visit)
	}
	if !errors.Is(err, ErrNoHistory) {
		return err
	}
	span = relay.Range{Generation: max(1, r.record.Generation)}
	switch {
	case from == latest:
		span.Position, err = r.config.Source.End(ctx)
	case from == atCheckpoint && r.record.Position == "":
		span.Position, err = route.FirstPosition(ctx, r.config)
	case from == atCheckpoint:
		span.Position = r.record.Position
		err = nil
	}
	if err != nil {
		return err
	}
	return r.readFiltered(ctx, r.config.Source.Open, span, visit)
}

func (r *storedRoute) readFiltered(ctx context.Context, open openFunc, span relay.Range, visit func(relay.Batch) error) error {
	// A row that the route has settled may have been deleted, which is no gap.
	var settled []relay.Mark
	if span.Position == r.record.Position {
		settled = r.record.Settled
	}
	filter := r.config.Filter
	return readBatches(ctx, open, span, settled, func(batch relay.Batch) error {
		batch.Events = keepEvents(batch.Events, filter.Keeps)
		for i, event := range batch.Events {
			batch.Events[i] = format.Render(event)
			// A stub that the filter cannot judge may not be the route's to show.
			if event.Fault != nil && filter.Undecided(event) {
				blank := *event
				blank.Payload = nil
				blank.Headers = nil
				batch.Events[i] = &blank
			}
		}
		return visit(batch)
	})
}

// readBatches reads with no route's name, so the source keeps nothing for the reader.
func readBatches(ctx context.Context, open openFunc, span relay.Range, settled []relay.Mark, visit func(relay.Batch) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	reader, err := open(ctx, relay.ReadOptions{
		From:       span.Position,
		Settled:    settled,
		Generation: span.Generation,
		BatchBytes: 2 << 20,
		Lease:      10 * time.Second,
		Log:        slog.New(slog.DiscardHandler),
		Report:     func(relay.Metric, float64) {},
		Fail:       fail,
	})
	if err != nil {
		return err
	}
	defer reader.Close()
	for {
		batch, err := reader.Next(ctx)
		if err == nil {
			err = visit(batch)
		}
		switch {
		case err == io.EOF, errors.Is(err, errStopReading): //nolint:errorlint // A wrapped EOF is a broken connection.
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			return err
		}
	}
}

// keepEvents filters the slice in place.
func keepEvents(events []*relay.Event, keeps func(*relay.Event) bool) []*relay.Event {
	return slices.DeleteFunc(events, func(event *relay.Event) bool { return !keeps(event) })
}

// isSettled takes marks in ascending order.
func isSettled(event *relay.Event, settled []relay.Mark) bool {
	_, found := slices.BinarySearchFunc(settled, event.Mark, relay.Mark.Compare)
	return found
}

func withoutSettled(events []*relay.Event, settled []relay.Mark) []*relay.Event {
	return slices.DeleteFunc(events, func(event *relay.Event) bool { return isSettled(event, settled) })
}
