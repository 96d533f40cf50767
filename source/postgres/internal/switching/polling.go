package switching

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// Polling is the source "postgres-poll" with progress cursor.
type Polling struct {
	shared
	pollMethods
}

// pollMethods is one level deeper than shared, whose methods therefore take precedence.
type pollMethods struct{ *poll.Source }

// NewPolling returns the source whose config is types.Poll.
func NewPolling(types Types) *Polling {
	return &Polling{shared{types, poll.Kind}, pollMethods{types.Poll}}
}

// Begin is part of the adapter's features. A route that `relay init` set up for the WAL begins where its slot was made.
func (p *Polling) Begin(ctx context.Context, route string, point relay.Point) (relay.Position, error) {
	located, err := p.Locate(ctx, point)
	if err != nil {
		return "", err
	}
	inSlot, cut, err := p.types.WAL.SlotOrigin(ctx, route, point)
	switch {
	case err != nil || inSlot != "":
		return inSlot, err
	case point == relay.Latest && (cut.Old != "" || cut.New != ""):
		return p.PositionAt(ctx, cut)
	}
	return located, nil
}

// Open implements relay.Source.
func (p *Polling) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	switch kindOf(options.From) {
	case wal.Kind:
		return p.openWAL(ctx, options)
	case tablequeue.Kind:
		table, err := p.openTable(ctx, options)
		if err != nil {
			return nil, err
		}
		return &toCursor{table, p.Source}, nil
	}
	reader, err := p.Source.Open(ctx, options)
	if err != nil {
		return nil, err
	}
	return dropRetiredSlot(ctx, p.types.WAL, reader, options), nil
}

func (p *Polling) openWAL(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Until = ""
	if options.Route == "" {
		return p.types.WAL.Open(ctx, options)
	}
	// A table that cannot be polled halts the route now, while a return to the WAL is only an edit of the config.
	if _, err := p.Locate(ctx, relay.Latest); err != nil {
		return nil, err
	}
	// If the WAL has a gap, the slot is to be dropped after the reset.
	if err := p.types.WAL.Retire(ctx, options.Route); err != nil {
		return nil, err
	}
	final, err := p.types.WAL.OpenFinal(ctx, options)
	if err != nil {
		return nil, explain("the WAL", err)
	}
	options.Log.Info("switching from the WAL to polling; the route reads its slot until it has caught up")
	return &fromWAL{final, p.types, options.Route}, nil
}

// ExamineRoute is part of the adapter's features.
func (p *Polling) ExamineRoute(ctx context.Context, report *relay.Report, route string, at relay.Position) {
	if kindOf(at) == wal.Kind {
		report.Warn("switch", "its checkpoint is in the WAL; `relay run` with this config switches it to polling, and then drops its slot")
		return
	}
	p.Source.ExamineRoute(ctx, report, route, at)
}

// Leftovers describes the slots that polling routes do not read.
func (p *Polling) Leftovers(ctx context.Context, polling []string) ([]string, error) {
	return slot.Leftovers(ctx, p.Slots, polling)
}

// Reload is part of the adapter's features. An event that was parked on the WAL is read from there if the table does not have it.
func (p *Polling) Reload(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	event, err := p.Source.Reload(ctx, stub)
	if err != nil || !p.types.WAL.KnowsSlotOf(stub) {
		return event, err
	}
	if event.Fault == nil {
		return event, nil
	}
	return p.types.WAL.Reload(ctx, stub)
}

// fromWAL reads the WAL for a route that is about to poll.
type fromWAL struct {
	*wal.FinalReader
	types Types
	route string
}

// Next implements relay.Reader.
func (r *fromWAL) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.FinalReader.Next(ctx)
	return batch, explain("the WAL", err)
}

// Switch implements relay.Switcher.
func (r *fromWAL) Switch(ctx context.Context) (relay.Position, error) {
	sent, err := r.Sent(ctx)
	if err != nil {
		return "", err
	}
	return r.types.Poll.PositionAt(ctx, sent)
}

// Features implements relay.Reader.
func (r *fromWAL) Features() relay.ReaderFeatures { return relay.ReaderFeatures{Switcher: r} }

// toCursor reads with progress delete or mark for a route that is about to use a cursor.
type toCursor struct {
	*tableReader
	poll *poll.Source
}

// CanSwitch implements relay.Switcher.
func (r *toCursor) CanSwitch() bool { return r.sent.Old != "" }

// Switch implements relay.Switcher.
func (r *toCursor) Switch(ctx context.Context) (relay.Position, error) {
	return r.poll.PositionAt(ctx, r.sent)
}

// Features implements relay.Reader.
func (r *toCursor) Features() relay.ReaderFeatures { return r.featuresWith(r) }
