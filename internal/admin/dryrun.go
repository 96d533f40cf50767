package admin

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

// Preview is what a replay would do.
type Preview struct {
	Approximate bool `json:"approximate"`
	Tally
	// Resumed is set if the same request was begun earlier. The Tally then has only what is left.
	Resumed bool `json:"resumed,omitempty"`
}

// DryRun counts the events that Replay would take. It reads them through the same source, and stores nothing.
func (v View) DryRun(ctx context.Context, request Replay) (preview Preview, err error) {
	request.Find = sync.OnceValues(request.Find)
	if _, err := v.checkCompaction(ctx, request); err != nil {
		return preview, err
	}
	return v.readReplay(ctx, request, func([]*relay.Event) error { return nil })
}

// readReplay counts and visits the events that Replay would take.
func (v View) readReplay(ctx context.Context, request Replay, visit func([]*relay.Event) error) (preview Preview, err error) {
	source, err := v.newRerun(request)
	if err != nil {
		return preview, err
	}
	var excerpt relay.Range
	var record relay.RouteRecord
	var visitErr error
	kept, resumed := v.unfinished(request)
	if preview.Resumed = resumed; !resumed {
		excerpt, err = request.Find()
	} else if record, err = v.load(ctx, kept.Holder); err == nil {
		excerpt = relay.Range{Position: record.Position, Generation: record.Generation, Approximate: kept.Approximate}
		err = v.withStore(kept.Holder, func(store relay.Store) error {
			return VisitParked(ctx, route.Config{Source: source, Store: store}, func(parked route.Shown) {
				if !parked.Filtered {
					events := []*relay.Event{parked.Event}
					preview.add(events)
					visitErr = cmp.Or(visitErr, visit(events))
				}
			})
		})
	}
	if errors.Is(visitErr, ErrEnough) {
		return preview, err
	}
	err = cmp.Or(err, visitErr)
	if preview.Approximate = excerpt.Approximate; err != nil {
		return preview, err
	}
	err = readBatches(ctx, source.Open, excerpt, func(batch relay.Batch) error {
		events := withoutSettled(batch.Events, record.Settled)
		preview.add(events)
		request.Show(Progress{Fraction: source.Progress(batch.Position), Events: preview.Events})
		return visit(events)
	})
	if gap := source.gap.Load(); err != nil && gap != nil {
		err = *gap
	}
	return preview, err
}
