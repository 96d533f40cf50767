package admin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// maxLoggedToken is the longest position that the log of resets keeps.
const maxLoggedToken = 4000

// ResetPlan is a checked move of a route's checkpoint that has not been made yet.
type ResetPlan struct {
	// Gap is the gap that the move accepts, or nil.
	Gap error
	// Skips are the events that would never be sent, and Repeats those that would be sent again.
	Skips, Repeats EventCount
	// Refusal is why Apply would do nothing, or nil.
	Refusal error

	route *storedRoute
	check route.GapCheck
	// to is the point to move to, and toText is how it was given.
	to     relay.Bound
	toText string
	// accepted is set if the route stays at its checkpoint. It is the same position with the removals in Gap accepted.
	accepted relay.Position
}

// PlanReset checks a move of the route's checkpoint to a point, and counts its effect. It changes nothing.
func (c *Client) PlanReset(ctx context.Context, routeName, to string) (*ResetPlan, error) {
	ctx = access.AcceptReadOnly(ctx)
	r, _, err := c.findRoute(ctx, routeName)
	if err != nil {
		return nil, err
	}
	// A reset is the fix for a damaged record, so it goes on with what the store could decode.
	err = r.load(ctx)
	unreadable := route.HasUnreadablePosition(r.record, err)
	if err != nil && r.record.Position == "" && !unreadable {
		return nil, err
	}
	plan := &ResetPlan{route: r, toText: to}
	if plan.to, err = r.parsePoint("--to", to); err != nil {
		return nil, err
	}
	err = r.withConfig(func(settings route.Config) (err error) {
		plan.check, err = route.CheckForGap(ctx, settings)
		return err
	})
	if err != nil {
		return nil, err
	}
	plan.Gap = plan.check.Gap
	plan.Skips.Complete = true
	plan.Repeats.Complete = true
	switch {
	case plan.to != atCheckpoint:
		err = plan.planMove(ctx, unreadable)
	case r.record.Gap != unfinishedReset:
		err = plan.planAcceptingRemovals(ctx)
	}
	if err != nil {
		return nil, err
	}
	return plan, nil
}

// planMove completes the plan of a reset to any point but the route's own checkpoint.
func (p *ResetPlan) planMove(ctx context.Context, unreadable bool) error {
	r := p.route
	if check := r.config.Source.Features().CheckReset; check != nil {
		p.Refusal = check(ctx, relay.Reset{Route: r.config.Key, From: r.record.Position, Settled: r.record.Settled, To: p.to.Named, Gap: p.Gap})
	}
	// Unlike the two ends, any other point may be out of reach.
	if p.to.Named == "" {
		span, err := r.planRange(ctx, p.to, earliest)
		if err != nil {
			return err
		}
		if span.Approximate && p.to.Position != "" {
			return relay.Gapf("no slot keeps the WAL from that point, though the outbox has rows; reset to a time instead")
		}
	}
	if unreadable {
		const doubt = "the stored checkpoint is damaged"
		p.Skips = EventCount{Complete: p.to == earliest, Doubt: doubt}
		p.Repeats = EventCount{Complete: p.to == latest, Doubt: doubt}
		return nil
	}
	if p.to != earliest {
		p.Skips = countWithin(ctx, p.to, r.countSkipped)
	}
	if p.to != latest {
		p.Repeats = countWithin(ctx, p.to, r.countRepeated)
	}
	return context.Cause(ctx)
}

// Apply moves the checkpoint. It logs the reset first, so that no reset goes unlogged.
func (p *ResetPlan) Apply(ctx context.Context) (Reset, error) {
	if p.Refusal != nil {
		return Reset{}, p.Refusal
	}
	ctx = access.AcceptReadOnly(ctx)
	r := *p.route
	// A running route has moved on while the events were counted.
	if now, _ := r.loadRecord(ctx, r.config.Key); now.Position != "" {
		r.record = now
	}
	reset := Reset{At: time.Now().UTC(), By: operator(), To: fmt.Sprintf("%.200s", p.toText)}
	if token := archive.Token(r.record.Position); len(token) <= maxLoggedToken {
		reset.From = token
	}
	if p.Gap != nil {
		reset.AcceptedGap = state.Abridge(p.Gap.Error())
	}
	if err := r.logReset(ctx, reset); err != nil {
		return reset, err
	}
	reached, err := p.move(ctx, &r)
	if err != nil {
		return reset, err
	}
	if token := archive.Token(reached); len(token) <= maxLoggedToken {
		reset.Reached = token
	}
	reset.Finished = true
	if err := errors.Join(r.logReset(ctx, reset), p.dropStaleNotes(ctx)); err != nil {
		r.log.Warn("the reset was made, but `relay checkpoint list` and `relay status` may not show that", "reason", err)
	}
	return reset, nil
}

// move takes the route with its present record, and returns the position that it has stored.
func (p *ResetPlan) move(ctx context.Context, r *storedRoute) (reached relay.Position, err error) {
	if p.accepted != "" {
		return p.accepted, p.acceptRemovals(ctx, r.record)
	}
	err = r.withConfig(func(settings route.Config) error {
		find := findEnd(ctx, settings, p.to.Named)
		if p.to != earliest && p.to != latest {
			history, err := r.history()
			if err != nil {
				return err
			}
			find = func(stop func() error) (relay.Position, error) {
				return history.Move(ctx, r.rangeRequest(p.to, relay.Bound{}), stop)
			}
		}
		return moveCheckpoint(ctx, settings, p.check, func(stop func() error) (_ relay.Position, err error) {
			reached, err = find(stop)
			return reached, err
		})
	})
	return reached, err
}

// dropStaleNotes removes the leader's last report, and the limits of an audit that the reset has moved back past.
func (p *ResetPlan) dropStaleNotes(ctx context.Context) error {
	r := p.route
	err := r.setNote(ctx, state.Report, "")
	if p.to == earliest || !p.to.Time.IsZero() && p.to.Time.Before(r.began()) {
		err = errors.Join(err, r.setNote(ctx, state.Began, ""))
	}
	if p.to == earliest {
		err = errors.Join(err, r.stores().ForgetChange(ctx, r.config.Key))
	}
	return err
}

// began is when the route started at the latest point. It is zero if the route did not.
func (r *storedRoute) began() time.Time {
	began, _ := time.Parse(time.RFC3339Nano, r.record.Notes[state.Began])
	return began
}
