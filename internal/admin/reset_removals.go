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

// planAcceptingRemovals completes a reset to the route's own checkpoint, which can accept only the removal of unread rows.
func (p *ResetPlan) planAcceptingRemovals(ctx context.Context) error {
	r := p.route
	features := r.config.Source.Features()
	if p.Gap == nil {
		return Usagef("--to: the route is there already")
	}
	if !features.CanAccept(p.Gap) {
		return Usagef("--to: the route cannot carry on from its checkpoint: %v", route.WithHint(r.config, p.Gap))
	}
	if r.record.Pending != nil {
		p.Repeats = EventCount{Doubt: "the sink may have committed the route's last transaction"}
	}
	position := cmp.Or(r.record.Position, relay.Position(r.record.Notes[state.Earliest]))
	p.accepted, p.Refusal = features.Removals.AcceptRemovals(ctx, position, r.record.Settled)
	if p.Refusal != nil {
		return nil //nolint:nilerr // The plan carries the refusal.
	}
	// The list is made second, so that it has every removal that the position accepts.
	removals, err := features.Removals.ListRemovals(ctx, position, r.record.Settled)
	p.Gap = joinRemovals(p.Gap, removals)
	return err
}

// removalNumbers matches the end of a removal's text, whose numbers may have grown since the route halted.
var removalNumbers = regexp.MustCompile(`(, and |, at | \(rows: ).*`)

// joinRemovals returns one gap that names the removal at which the route halted, and all that the source shows now.
// A checkpoint stores a gap only as text, so the text is what keeps a removal from being named twice. It decides nothing else.
func joinRemovals(halted error, removals []error) error {
	var reasons []string
	for _, removal := range removals {
		reasons = append(reasons, relay.GapOf(removal).Reason.Error())
	}
	haltedReason := relay.GapOf(halted).Reason.Error()
	beginning := removalNumbers.ReplaceAllString(haltedReason, "")
	if !slices.ContainsFunc(reasons, func(reason string) bool { return strings.HasPrefix(reason, beginning) }) {
		reasons = slices.Insert(reasons, 0, haltedReason)
	}
	return relay.RowsRemovedf("%s", strings.Join(reasons, "; also, "))
}

// acceptRemovals keeps the generation, the scope and the settled events, so that no event is repeated or gets another sequence.
func (p *ResetPlan) acceptRemovals(ctx context.Context, now relay.RouteRecord) (err error) {
	r := p.route
	if now.Position == "" {
		// The route has not run, and will make its first checkpoint as usual.
		return r.setNote(ctx, state.Earliest, string(p.accepted))
	}
	checkpoint := now.Checkpoint
	checkpoint.Gap = ""
	checkpoint.Position = p.accepted
	// A running route can store its last position while the reset is being planned.
	if now.Position != r.record.Position {
		if checkpoint.Position, err = r.config.Source.Features().Removals.AcceptRemovals(ctx, now.Position, now.Settled); err != nil {
			return err
		}
	}
	return r.setCheckpoint(ctx, r.config.Key, checkpoint)
}
