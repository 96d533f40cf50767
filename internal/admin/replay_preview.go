package admin

import (
	"cmp"
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/route"
)

// ReplayPreview is what a replay would send.
type ReplayPreview struct {
	// Approximate is set if the events are read from another place than the route reads.
	Approximate bool `json:"approximate"`
	Tally
	// Resumed is set if an earlier run has begun the replay. The Tally then has only what is left.
	Resumed bool `json:"resumed,omitempty"`
}

// PreviewReplay counts the events that Replay would send. It sends nothing and stores nothing.
func (c *Client) PreviewReplay(ctx context.Context, request ReplayRequest) (ReplayPreview, error) {
	ctx = access.AcceptReadOnly(ctx)
	p, err := c.prepareReplay(ctx, request)
	if err != nil {
		return ReplayPreview{}, err
	}
	preview := ReplayPreview{Approximate: p.span.Approximate || p.pin.Approximate, Resumed: p.resumed}
	err = p.visitEvents(ctx, func(batch relay.Batch) error {
		for i, event := range batch.Events {
			batch.Events[i] = format.Render(event) // A row change has its size only once it has a payload.
		}
		preview.add(batch.Events)
		if batch.Position != "" {
			request.Progress.report(Progress{Fraction: p.source.history.Progress(batch.Position), Events: preview.Events})
		}
		return nil
	})
	return preview, err
}

// visitEvents visits the events that the replay has still to send. Its parked events come first, in batches with no Position.
func (p *replay) visitEvents(ctx context.Context, visit func(relay.Batch) error) error {
	span := p.span
	var settled []relay.Mark
	if p.resumed {
		record, err := p.route.loadRecord(ctx, p.pin.key)
		if err != nil {
			return err
		}
		span = relay.Range{Position: record.Position, Generation: record.Generation}
		settled = record.Settled
		err = p.visitParked(ctx, visit)
		if errors.Is(err, errStopReading) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	err := readBatches(ctx, p.source.Open, span, nil, func(batch relay.Batch) error {
		batch.Events = withoutSettled(batch.Events, settled)
		return visit(batch)
	})
	if gap := p.source.gap.Load(); err != nil && gap != nil {
		return *gap
	}
	return err
}

func (p *replay) visitParked(ctx context.Context, visit func(relay.Batch) error) error {
	var visitErr error
	err := p.route.withStore(p.pin.key, func(store relay.Store) error {
		return VisitParked(ctx, route.Config{Source: p.source, Selects: p.source.keeps, Store: store}, func(parked route.Shown) {
			if visitErr == nil && !parked.Filtered {
				visitErr = visit(relay.Batch{Events: []*relay.Event{parked.Event}})
			}
		})
	})
	return cmp.Or(err, visitErr)
}
