package admin

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// planStaying completes a reset to the route's own checkpoint, which can accept only the removal of unread rows.
func (p ResetPlan) planStaying(ctx context.Context, flag string) (ResetPlan, error) {
	v := p.view
	features := v.Source.Features()
	accepter := features.Removals
	switch {
	case p.Gap == nil:
		return p, mistakef("%s: the route is there already", flag)
	case !features.CanAccept(p.Gap):
		return p, mistakef("%s: the route cannot carry on from its checkpoint: %v", flag, route.WithHint(v.Config, p.Gap))
	}
	p.accepter, p.Skips.Complete = accepter, true
	if p.Repeats.Complete = v.Record.Pending == nil; !p.Repeats.Complete {
		p.Repeats.Doubt = "the sink may have committed the route's last transaction"
	}
	position := cmp.Or(v.Record.Position, relay.Position(v.Record.Notes[state.Earliest]))
	if p.accepted, p.Refusal = accepter.AcceptRemovals(ctx, position, v.Record.Settled); p.Refusal != nil {
		return p, nil //nolint:nilerr // The plan carries the refusal.
	}
	// The list is made second, so that it has every removal that the position accepts.
	removals, err := accepter.ListRemovals(ctx, position, v.Record.Settled)
	p.Gap = joinRemovals(p.Gap, removals)
	return p, err
}

// removalNumbers matches the end of a removal's text, whose numbers may have grown since the route halted. The part before it says what happened.
var removalNumbers = regexp.MustCompile(`(, and |, at | \(rows: ).*`)

// joinRemovals returns one gap that names the removal at which the route halted, and all that the source shows now.
func joinRemovals(halted error, removals []error) error {
	detail := func(gap error) string { return relay.GapOf(gap).Reason.Error() }
	var details []string
	for _, removal := range removals {
		details = append(details, detail(removal))
	}
	what := removalNumbers.ReplaceAllString(detail(halted), "")
	if !slices.ContainsFunc(details, func(text string) bool { return strings.HasPrefix(text, what) }) {
		details = slices.Insert(details, 0, detail(halted))
	}
	return relay.RowsRemovedf("%s", strings.Join(details, "; also, "))
}

// acceptRemovals keeps the generation, the scope and the settled events, so that no event is repeated or gets another sequence.
func (p ResetPlan) acceptRemovals(ctx context.Context, now relay.RouteRecord) (err error) {
	v, checkpoint := p.view, now.Checkpoint
	if now.Position == "" {
		// The route has not run, and will make its first checkpoint as usual.
		return v.withStore(v.Key, func(store relay.Store) error { return store.Note(ctx, state.Earliest, string(p.accepted)) })
	}
	checkpoint.Gap, checkpoint.Position = "", p.accepted
	// A running route can store its last position while the reset is being planned.
	if now.Position != v.Record.Position {
		if checkpoint.Position, err = p.accepter.AcceptRemovals(ctx, now.Position, now.Settled); err != nil {
			return err
		}
	}
	return v.withStore(v.Key, func(store relay.Store) error { return store.Reset(ctx, checkpoint) })
}
