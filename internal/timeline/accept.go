package timeline

import (
	"context"

	"github.com/relay/relay/internal/custody"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// planStaying completes a reset to the route's own checkpoint, which can accept only the removal of unread rows.
func (p ResetPlan) planStaying(ctx context.Context, flag string) (ResetPlan, error) {
	v := p.view
	accepter, accepts := custody.AccepterOf(v.Source, p.Gap)
	switch {
	case p.Gap == nil:
		return p, mistakef("%s: the route is there already", flag)
	case !accepts:
		return p, mistakef("%s: the route cannot carry on from its checkpoint: %v", flag, route.WithCure(v.Config, p.Gap))
	}
	p.accepter, p.Skips.Complete = accepter, true
	if p.Repeats.Complete = v.Record.Pending == nil; !p.Repeats.Complete {
		p.Repeats.Doubt = "the sink may have committed the route's last transaction"
	}
	_, p.Refusal = accepter.AcceptRemovals(ctx, v.Record.Position, v.Record.Settled)
	return p, nil
}

// acceptRemovals keeps the generation, the scope and the settled events, so that no event is repeated or gets another sequence.
func (v View) acceptRemovals(ctx context.Context, accepter custody.RemovalAccepter) (err error) {
	checkpoint := v.Record.Checkpoint
	checkpoint.Gap = ""
	if checkpoint.Position, err = accepter.AcceptRemovals(ctx, checkpoint.Position, checkpoint.Settled); err != nil {
		return err
	}
	return v.withStore(v.Key, func(store state.Store) error { return store.Reset(ctx, checkpoint) })
}
