package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// carryOutActions must follow each change of the window. It reports whether there were any actions.
func (l *loop) carryOutActions() (found bool) {
	for {
		action, more := l.window.NextAction()
		if !more {
			return found
		}
		found = true
		l.carryOut(action)
	}
}

// carryOut drops, dead-letters, defers or parks an event that will not be sent, or else halts the route at it.
func (l *loop) carryOut(action ordering.Action) {
	config := &l.route.config
	event := action.Item.Event
	reason := action.Reason
	if action.Kind == ordering.Expire {
		reason = fmt.Errorf("expired at %s", format.AppendTime(nil, action.Deadline))
	}
	isForTarget := action.Kind == ordering.Expire || action.Kind == ordering.Reject && config.OnReject == DeadLetter
	switch _, targetFailure := l.deadLetters.Failure(); {
	case action.Kind == ordering.Defer:
		l.deferEvent(action, state.WaitFor(action.Item.Lane), reason)
	case action.Kind == ordering.Reject && l.parked.IsFiltered(event):
		l.route.stats.Update(func(s *routestats.Stats) { s.Counts.Filtered++ })
		l.parked.Release(event)
		l.window.Resolve(action)
	// A stub that only points at its event would make a dead letter with nothing in it.
	case !isForTarget || !event.Forwardable() || event.Barrier:
		l.parkOrHalt(action, reason)
	case config.Filter.Undecided(event):
		const why = "it was kept from the dead-letter target, since the filter cannot tell whether it is this sink's"
		l.parkOrHalt(action, fmt.Errorf("%w; %s", reason, why))
	// One event from the store at a time finds out when the target is back.
	case targetFailure != nil && l.parked.WaitsForTarget() && !l.parked.IsRetry(event) && !action.Follows:
		l.deferLetter(action, targetFailure)
	default:
		l.deadLetters.Add(time.Now(), action, reason)
	}
}

// parkOrHalt ends an action. The reason is nil for an event that is not at fault.
func (l *loop) parkOrHalt(action ordering.Action, reason error) {
	// The event stays deferred, so that it halts the next session too.
	if event := action.Item.Event; reason != nil && l.route.config.OnReject == Halt && l.parked.IsDeferred(event) {
		l.stop(endedBy(relay.Rejected.Wrap(rejection(event, reason, "remove the cause, or skip it with `relay parked skip --deferred`"))))
		action.RetryAt = time.Now()
		l.deferEvent(action, state.WaitFor(action.Item.Lane), reason)
		return
	}
	if err := l.park(action.Item, reason); err != nil {
		l.finish(endedBy(relay.Rejected.Wrap(err)))
		l.window.Refuse(action)
		return
	}
	l.window.Resolve(action)
}

// park returns why the route has to halt instead, if it does.
func (l *loop) park(item ordering.Item, reason error) error {
	r := l.route
	event := item.Event
	var text string
	if reason != nil {
		text = reason.Error()
	}
	switch {
	case l.parked.IsRetry(event):
		l.parked.KeepParked(event, text, time.Now())
		return nil
	case event.Barrier && reason == nil:
		return fmt.Errorf("a %s of %.100q has to wait for its parked events; %s", event.Type, event.AggregateType, l.releaseHint())
	case event.Barrier:
		return rejection(event, reason, "remove the cause")
	case reason != nil && r.config.OnReject == Halt:
		return rejection(event, reason, "remove the cause, or set on_reject to park, which lets you skip it")
	case !event.Parkable():
		return rejection(event, event.Err(), "there is no copy of it to park, so raise the limit or leave the event out")
	}
	limits := parking.Size{Events: l.tuning.Parked.Events, Bytes: l.tuning.Parked.Bytes, Aggregates: l.tuning.Parked.Aggregates}
	if !l.parked.Park(item, text, limits, time.Now()) {
		size := l.parked.Parked()
		raise := "parked.max_events and parked.max_bytes"
		if size.Aggregates >= limits.Aggregates {
			raise = "parked.max_aggregates"
		}
		fix := fmt.Sprintf("there is no room to park it beside %d events of %d bytes, so raise %s, or %s", size.Events, size.Bytes, raise, l.releaseHint())
		return rejection(event, cmp.Or(reason, errors.New("its aggregate is parked")), fix)
	}
	if reason != nil && r.status.due("parked", time.Second) {
		r.log.Error("parked an event, and its aggregate behind it; see `relay parked list`",
			"id", state.Abridge(event.ID), "aggregate_type", state.Abridge(event.AggregateType),
			"aggregate_id", state.Abridge(format.Text(event.AggregateID)), "reason", reason)
	}
	return nil
}

func (l *loop) releaseHint() string {
	return fmt.Sprintf("release them with `relay parked retry %[1]s` or `relay parked skip %[1]s ID`", l.route.config.Name)
}

// rejection names an event that cannot be delivered.
func rejection(event *relay.Event, cause error, fix string) error {
	return fmt.Errorf("event %.100q of %.100q %.100q was rejected: %w; %s",
		event.ID, event.AggregateType, format.Text(event.AggregateID), cause, fix)
}

// deadLetterTarget returns the zero value for a route that has none, and so makes no dead letters.
func (s *session) deadLetterTarget() delivery.Target {
	r := s.route
	target := s.config.DeadLetter
	if target == nil {
		return delivery.Target{}
	}
	scope := "dead letter " + s.stored.Scope
	warn := func(kind, message string) { r.status.warn(kind, "dead-letter target "+target.Name+": "+message) }
	return delivery.Target{
		Route: s.config.Name, Name: target.Name, Settings: target.deliverySettings(), GivesUp: s.draining, Log: r.log, Tracer: r.host.Tracer,
		Connect: func(ctx context.Context) (relay.Writer, error) {
			return Connect(ctx, s.config.Name, target.Sink, &target.Tuning, scope, warn)
		},
	}
}

// takeAnsweredLetters ends the actions of the dead letters for which the target has answered.
func (l *loop) takeAnsweredLetters() {
	for _, letter := range l.deadLetters.TakeAnswered() {
		target := l.route.config.DeadLetter.Name
		switch letter.Result.Outcome {
		case relay.Accepted:
			l.showDeadLetter(letter, target)
			l.session.recordLetter(letter)
			l.progress.delivered = true
			l.route.history.Forget(letter.Action.Item.Event)
			l.parked.Release(letter.Action.Item.Event)
			l.window.Resolve(letter.Action)
		case relay.Rejected:
			l.parkOrHalt(letter.Action, fmt.Errorf("%w; and by the target %s: %w", letter.Reason, target, letter.Result.Err))
		case relay.Misconfigured:
			l.finish(endedBy(relay.Misconfigured.Wrap(fmt.Errorf("target %s: %w", target, letter.Result.Err))))
			if l.parked.IsRetry(letter.Action.Item.Event) {
				l.deferLetter(letter.Action, letter.Result.Err)
			} else {
				l.window.Refuse(letter.Action)
			}
		default:
			l.deferLetter(letter.Action, letter.Result.Err)
		}
		l.carryOutActions()
	}
}

func (l *loop) showDeadLetter(letter *delivery.Letter, target string) {
	r := l.route
	r.addRecentLetter(letter, target)
	r.stats.Update(func(s *routestats.Stats) {
		s.Counts.DeadLetters++
		if letter.Action.Kind == ordering.Expire {
			s.Counts.Expired++
		}
	})
	if r.status.due("dead letter", time.Second) {
		id := state.Abridge(letter.Action.Item.Event.ID)
		r.log.Error("sent an event to the dead-letter target", "target", target, "id", id, "reason", letter.Reason)
	}
}
