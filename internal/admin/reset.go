package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

const (
	// resetsSuffix names the record whose notes are a route's resets. No saved name begins with a dot.
	resetsSuffix = "@.resets"
	mostResets   = 20
	// countingTime keeps a large backlog from delaying the cure of an outage.
	countingTime = 10 * time.Second
	// longestToken is the most of a position that a reset's record keeps.
	longestToken = 4000
)

// Share is the events that a reset would skip, or repeat.
type Share struct {
	Tally
	// Complete is false if there may be more, and Doubt then says why.
	Complete bool   `json:"complete"`
	Doubt    string `json:"doubt,omitempty"`
}

// ResetPlan is a checked move of the checkpoint that has not been made yet.
type ResetPlan struct {
	// Gap is the gap that the move accepts, or nil.
	Gap            error
	Skips, Repeats Share
	// Refusal is why Apply would do nothing, or nil.
	Refusal error

	view  View
	text  string
	point relay.Bound
	move  route.GapCheck
	// accepter is set if the route stays at its checkpoint, and accepts that rows were removed.
	accepter relay.Removals
	// accepted is the checkpoint's position with the removals that Gap names accepted.
	accepted relay.Position
}

// PlanReset changes nothing.
func (t Timeline) PlanReset(ctx context.Context, flag, text string) (plan ResetPlan, err error) {
	// A reset is the cure for a checkpoint that cannot be read.
	plan.view, err = t.View(ctx)
	unreadable := route.HasUnreadablePosition(plan.view.Record, err)
	if err != nil && plan.view.Record.Position == "" && !unreadable {
		return plan, err
	}
	if plan.point, err = plan.view.Point(flag, text); err != nil {
		return plan, err
	}
	staying := plan.point.Named == relay.AtCheckpoint
	if plan.move, err = route.CheckForGap(ctx, t.Config); err != nil {
		return plan, err
	}
	plan.Gap, plan.text = plan.move.Gap, text
	if staying && plan.view.Record.Gap != unfinishedReset {
		return plan.planStaying(ctx, flag)
	}
	if check := t.Source.Features().CheckReset; check != nil && !staying {
		stored := plan.view.Record
		plan.Refusal = check(ctx, relay.Reset{Route: t.Key, From: stored.Position, Settled: stored.Settled, To: plan.point.Named, Gap: plan.Gap})
	}
	live := relay.Bound{Named: relay.AtCheckpoint}
	if plan.point.Named == "" {
		// Unlike the two ends, any other point may be out of reach.
		excerpt, err := plan.view.Plan(ctx, plan.point, relay.Bound{Named: relay.Earliest})
		if err == nil && excerpt.Approximate && plan.point.Position != "" {
			err = relay.Gapf("no slot keeps the WAL from that point, though the outbox has rows; reset to a time instead")
		}
		if err != nil {
			return plan, err
		}
	}
	if unreadable {
		unknown := Share{Doubt: "the stored checkpoint is damaged"}
		plan.Skips, plan.Repeats = unknown, unknown
		plan.Skips.Complete, plan.Repeats.Complete = plan.point.Named == relay.Earliest, plan.point.Named == relay.Latest
		return plan, nil
	}
	if plan.Skips.Complete = true; plan.point.Named != relay.Earliest && !staying {
		plan.Skips = plan.view.share(ctx, live, plan.point, true)
	}
	if plan.Repeats.Complete = true; plan.point.Named != relay.Latest && !staying {
		plan.Repeats = plan.view.share(ctx, plan.point, live, false)
	}
	return plan, context.Cause(ctx)
}

func (v View) share(ctx context.Context, from, to relay.Bound, pending bool) (share Share) {
	ctx, cancel := context.WithTimeoutCause(ctx, countingTime, fmt.Errorf("counting was given up after %s", countingTime))
	defer cancel()
	if from.Named == relay.Earliest {
		v.Kept, v.resetting = nil, true // Such a reset does not use them.
	}
	visit := func(batch relay.Batch) error {
		if pending {
			batch.Events = v.unsettled(batch.Events)
		}
		if share.add(batch.Events); batch.CaughtUp && to.Named == relay.Latest {
			return ErrEnough
		}
		return nil
	}
	excerpt, err := v.Plan(ctx, from, to)
	switch {
	case errors.Is(err, ErrNoHistory) && pending:
		err = v.Follow(ctx, from, Selection{}, visit)
	case err == nil && excerpt.Overlong:
		err = errors.New("the WAL cannot tell how far the route has got")
	case err == nil:
		err = v.Read(ctx, excerpt, Selection{}, visit)
	}
	if err == nil && v.resetting {
		err = v.countSettled(ctx, &share.Tally)
	}
	if share.Complete = err == nil; ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if !share.Complete {
		share.Doubt = err.Error()
	}
	return share
}

// countSettled adds the events that the route has settled beyond its position. A reset to the earliest point sends those again too.
func (v View) countSettled(ctx context.Context, tally *Tally) error {
	left := len(v.Record.Settled)
	if left == 0 {
		return nil
	}
	return v.Follow(ctx, relay.Bound{Named: relay.AtCheckpoint}, Selection{}, func(batch relay.Batch) error {
		settled := slices.DeleteFunc(batch.Events, func(event *relay.Event) bool {
			_, found := slices.BinarySearchFunc(v.Record.Settled, event.Mark, relay.Mark.Compare)
			return !found
		})
		tally.add(settled)
		if left -= len(settled); left == 0 || batch.CaughtUp {
			return ErrEnough
		}
		return nil
	})
}

// Reset is the record of one. Its JSON is its note.
type Reset struct {
	At time.Time `json:"at"`
	By string    `json:"by"`
	// To is the point as it was given, and From the position that was left, as a point.
	To   string `json:"to"`
	From string `json:"from,omitempty"`
	// AcceptedGap is the text of the gap, if there was one.
	AcceptedGap string `json:"accepted_gap,omitempty"`
	// Finished is false if the reset failed or was cut short.
	Finished bool `json:"finished"`
}

// Apply writes the record first, so that no reset goes without one.
func (p ResetPlan) Apply(ctx context.Context) (Reset, error) {
	if p.Refusal != nil {
		return Reset{}, p.Refusal
	}
	v := p.view
	// A running route has moved on while the events were counted.
	if now, _ := v.load(ctx, v.Key); now.Position != "" {
		v.Record = now
	}
	record := Reset{At: time.Now().UTC(), By: operator(), To: fmt.Sprintf("%.200s", p.text)}
	if token := archive.Token(v.Record.Position); len(token) <= longestToken {
		record.From = token
	}
	if p.Gap != nil {
		record.AcceptedGap = state.Abridge(p.Gap.Error())
	}
	if err := v.record(ctx, record); err != nil {
		return record, err
	}
	var err error
	switch {
	case p.accepter != nil:
		err = p.acceptRemovals(ctx, v.Record)
	case p.point.Named == relay.Earliest || p.point.Named == relay.Latest:
		err = ResetCheckpoint(ctx, v.Config, p.move, p.point.Named)
	default:
		past, _ := v.archive() // Planning has checked it.
		err = moveCheckpoint(ctx, v.Config, p.move, func(stop func() error) (relay.Position, error) {
			return past.Move(ctx, v.request(p.point, relay.Bound{}), stop)
		})
	}
	if record.Finished = err == nil; !record.Finished {
		return record, err
	}
	if err := errors.Join(v.record(ctx, record), p.dropStaleNotes(ctx)); err != nil {
		v.Log.Warn("the reset was made, but `relay checkpoint list` and `relay status` may not show that", "reason", err)
	}
	return record, nil
}

func (p ResetPlan) dropStaleNotes(ctx context.Context) error {
	began, _ := time.Parse(time.RFC3339Nano, p.view.Record.Notes[state.Began])
	return p.view.withStore(p.view.Key, func(store relay.Store) error {
		err := store.Note(ctx, state.Report, "")
		if p.point.Named == relay.Earliest || !p.point.Time.IsZero() && p.point.Time.Before(began) {
			err = errors.Join(err, store.Note(ctx, state.Began, ""))
		}
		if p.point.Named == relay.Earliest {
			err = errors.Join(err, p.view.Stores.ForgetChange(ctx, p.view.Key))
		}
		return err
	})
}

func (t Timeline) record(ctx context.Context, reset Reset) error {
	return t.withStore(t.Key+resetsSuffix, func(store relay.Store) error {
		earlier, err := store.Load(ctx)
		topics := slices.Sorted(maps.Keys(earlier.Notes))
		for ; err == nil && len(topics) >= mostResets && !reset.Finished; topics = topics[1:] {
			err = store.Note(ctx, topics[0], "")
		}
		if err != nil {
			return err
		}
		note, _ := json.Marshal(reset) // It has no type that can fail.
		return store.Note(ctx, relay.NoteKey(fmt.Sprintf("%020d", reset.At.UnixNano())), string(note))
	})
}

// Resets returns the route's latest, the oldest first.
func (t Timeline) Resets(ctx context.Context) ([]Reset, error) {
	record, err := t.load(ctx, t.Key+resetsSuffix)
	resets := []Reset{}
	for _, topic := range slices.Sorted(maps.Keys(record.Notes)) {
		var reset Reset
		if json.Unmarshal([]byte(record.Notes[topic]), &reset) == nil {
			resets = append(resets, reset)
		}
	}
	return resets, err
}
