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

// Selection narrows an excerpt. Its zero value keeps every event.
type Selection struct {
	Aggregates []string
	Filters    []route.Filter
}

func (s Selection) apply(events []*relay.Event) []*relay.Event {
	return slices.DeleteFunc(events, func(event *relay.Event) bool { return !s.keeps(event) })
}

func (s Selection) keeps(event *relay.Event) bool {
	return (len(s.Aggregates) == 0 || slices.Contains(s.Aggregates, format.Text(event.AggregateID))) &&
		!slices.ContainsFunc(s.Filters, func(filter route.Filter) bool { return !filter.Keeps(event) })
}

// within narrows a selection to what the route's filter keeps.
func (v View) within(only Selection) Selection {
	only.Filters = append(slices.Clone(only.Filters), v.Filter)
	return only
}

// ErrEnough is for a visitor that wants no more. The reading then ends without an error.
var ErrEnough = errors.New("enough")

type opener func(context.Context, relay.ReadOptions) (relay.Reader, error)

// Read visits an excerpt's batches, with the events that the route's filter keeps. It stores nothing.
func (v View) Read(ctx context.Context, excerpt relay.Range, only Selection, visit func(relay.Batch) error) error {
	past, err := v.archive()
	if err != nil {
		return err
	}
	return v.read(ctx, past.Read, excerpt, only, visit)
}

// Follow is Read with no end. A source with no history has only what is pending, from the checkpoint or the latest point.
func (v View) Follow(ctx context.Context, from relay.Bound, only Selection, visit func(relay.Batch) error) error {
	excerpt, err := v.Plan(ctx, from, relay.Bound{})
	if err == nil {
		return v.Read(ctx, excerpt, only, visit)
	}
	if !errors.Is(err, ErrNoHistory) || from.Named != relay.AtCheckpoint && from.Named != relay.Latest {
		return err
	}
	position := v.Record.Position
	if from.Named == relay.Latest {
		position, err = v.Source.End(ctx)
	} else if err = nil; position == "" {
		position, err = route.FirstPosition(ctx, v.Config)
	}
	if err != nil {
		return err
	}
	return v.read(ctx, v.Source.Open, relay.Range{Position: position, Generation: max(1, v.Record.Generation)}, only, visit)
}

func (v View) read(ctx context.Context, open opener, excerpt relay.Range, only Selection, visit func(relay.Batch) error) error {
	only = v.within(only)
	// A row that the route has settled may have been deleted, which is no gap.
	withSettled := func(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
		if options.From == v.Record.Position {
			options.Settled = v.Record.Settled
		}
		return open(ctx, options)
	}
	return readBatches(ctx, withSettled, excerpt, func(batch relay.Batch) error {
		batch.Events = only.apply(batch.Events)
		for i, event := range batch.Events {
			batch.Events[i] = format.Render(event)
			if event.Fault != nil && v.Filter.Undecided(event) {
				batch.Events[i] = new(*event)
				batch.Events[i].Payload, batch.Events[i].Headers = nil, nil
			}
		}
		return visit(batch)
	})
}

func readBatches(ctx context.Context, open opener, excerpt relay.Range, visit func(relay.Batch) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	reader, err := open(ctx, relay.ReadOptions{
		From: excerpt.Position, Generation: excerpt.Generation, BatchBytes: 2 << 20, Lease: 10 * time.Second,
		Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: fail,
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
		case err == io.EOF, errors.Is(err, ErrEnough): //nolint:errorlint // A wrapped EOF is a broken connection.
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			return err
		}
	}
}

// Tally sums events up.
type Tally struct {
	Events int64 `json:"events"`
	Bytes  int64 `json:"bytes"`
	// First and Last are the times of the oldest and the newest.
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`
}

func (t *Tally) add(events []*relay.Event) {
	for _, event := range events {
		t.Events, t.Bytes = t.Events+1, t.Bytes+int64(event.Size())
		if written := event.Time.UTC(); event.Fault == nil {
			if t.First.IsZero() || written.Before(t.First) {
				t.First = written
			}
			if written.After(t.Last) {
				t.Last = written
			}
		}
	}
}

// unsettled leaves out the events that the checkpoint has settled beyond its position.
func (v View) unsettled(events []*relay.Event) []*relay.Event {
	return withoutSettled(events, v.Record.Settled)
}

func withoutSettled(events []*relay.Event, marks []relay.Mark) []*relay.Event {
	return slices.DeleteFunc(events, func(event *relay.Event) bool {
		_, settled := slices.BinarySearchFunc(marks, event.Mark, relay.Mark.Compare)
		return settled
	})
}

// OldestPending asks the source itself for the time of the oldest event that is
// neither delivered nor parked. It is zero if there is none.
func (v View) OldestPending(ctx context.Context) (time.Time, error) {
	var pending Tally
	passed := v.Source.Features().Passed
	err := v.Follow(ctx, relay.Bound{Named: relay.AtCheckpoint}, Selection{}, func(batch relay.Batch) error {
		for _, event := range v.unsettled(batch.Events) {
			if written := event.Time; !written.IsZero() && (pending.First.IsZero() || written.Before(pending.First)) {
				pending.First = written
			}
		}
		if batch.CaughtUp || !pending.First.IsZero() && (passed == nil || passed(batch.Position, pending.First)) {
			return ErrEnough
		}
		return nil
	})
	if !pending.First.IsZero() && ctx.Err() != nil {
		err = nil // Other shards may have an older one, but this is not far off.
	}
	return pending.First, err
}
