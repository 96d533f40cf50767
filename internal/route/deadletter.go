package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/tracing"
	"github.com/relay/relay/ordering"
)

// The headers that a dead letter gains.
const reasonHeader, routeHeader = "dead_letter_reason", "dead_letter_route"

// lettersPerRound bounds what is sent before any of it is settled.
const lettersPerRound = 2000

// deadLetter is a rejected or expired event that stays unsettled until the target has it.
type deadLetter struct {
	ordering.Item
	reason  error
	receipt ordering.Receipt
}

// forwardDeadLetters sends them in batches, since a whole backlog may expire at once.
func (p *pump) forwardDeadLetters() {
	l := p.lot
	if len(l.deadLetters) == 0 || l.forwarding || p.stopping || !p.keeper.maySend() {
		return
	}
	letters := slices.Clone(l.deadLetters[:min(len(l.deadLetters), lettersPerRound)])
	l.forwarding = true
	p.spawn(func() func() {
		results := p.forward(letters)
		return func() {
			l.forwarding = false
			var unsent []deadLetter
			for i, letter := range letters {
				if !p.settleLetter(letter, results[i]) {
					unsent = append(unsent, letter)
				}
			}
			l.deadLetters = slices.Replace(l.deadLetters, 0, len(letters), unsent...)
		}
	})
}

// settleLetter reports false if the term ended before the target had answered.
func (p *pump) settleLetter(letter deadLetter, result relay.Result) bool {
	target, fate := p.config.DeadLetter.Name, ordering.Kept
	switch result.Outcome {
	case relay.Accepted:
		if p.metrics.deadLetters.Inc(); errors.Is(letter.reason, errExpired) {
			p.metrics.expired.Inc()
		}
		p.lot.release(letter.Event)
		if p.delivered = true; p.due("dead letter", time.Second) {
			p.log.Error("sent an event to the dead-letter target", "target", target, "id", state.Abridge(letter.Event.ID), "reason", letter.reason)
		}
	case relay.Rejected:
		fate = p.park(letter.Item, fmt.Errorf("%w; and by the target %s: %w", letter.reason, target, result.Err))
	case relay.Misconfigured:
		fate = ordering.Refused
		p.end(relay.Misconfigured.Wrap(fmt.Errorf("target %s: %w", target, result.Err)))
	default:
		return false
	}
	p.window.Resolve(letter.receipt, fate)
	return true
}

// answers are the target's last words on events. As an ordering.Siding, it takes the rejections.
type answers map[*relay.Event]relay.Result

func (answers) Holds(*relay.Event) bool    { return false }
func (answers) Diverts(*relay.Event) error { return nil }

func (a answers) Take(item ordering.Item, reason error, _ ordering.Receipt) ordering.Fate {
	a[item.Event] = relay.Result{Outcome: relay.Rejected, Err: reason}
	return ordering.Kept
}

// forward runs on a goroutine of its own, and retries until the term ends.
func (p *pump) forward(letters []deadLetter) []relay.Result {
	target, events, answered := p.config.DeadLetter, make([]*relay.Event, len(letters)), answers{}
	for i, letter := range letters {
		events[i] = letter.stamped(p.config.Name)
	}
	var last relay.Result
	for failures := 1; ; failures++ {
		before := len(answered)
		asked, err := p.sendToTarget(events, answered)
		if last = relay.ResultOf(err); len(answered) > before {
			failures = 1
		}
		// A serial writer would expect the events that failed, and the next attempt may begin with others.
		if last.Outcome == relay.Broken || err != nil && p.targetWriter != nil && p.targetWriter.Limits().Serial {
			p.closeDeadLetters()
		}
		if last.Outcome != relay.Retry && last.Outcome != relay.Throttled && last.Outcome != relay.Broken {
			break
		}
		if p.term.Err() == nil && p.due("target", 5*time.Second) {
			p.log.Warn("the dead-letter target failed; retrying", "target", target.Name, "reason", last.Err)
		}
		if !backoff.Sleep(p.term, max(target.Backoff.Delay(failures), asked)) || !p.keeper.maySend() {
			break
		}
	}
	results := make([]relay.Result, len(events))
	for i, event := range events {
		if result, found := answered[event]; found {
			results[i] = result
		} else if last.Outcome != relay.Accepted {
			results[i] = last
		}
	}
	return results
}

// stamped is the event as the target gets it.
func (d deadLetter) stamped(route string) *relay.Event {
	event := *d.Event
	own := []relay.Header{{Name: reasonHeader, Value: state.Abridge(d.reason.Error())}, {Name: routeHeader, Value: route}}
	event.Fault, event.Headers = nil, slices.Concat(own, slices.DeleteFunc(slices.Clone(event.Headers), func(header relay.Header) bool {
		return header.Name == reasonHeader || header.Name == routeHeader
	}))
	return &event
}

// sendToTarget sends the events that have no answer yet, in order per aggregate, until a call fails.
// It also returns how long the target asked to be left alone.
func (p *pump) sendToTarget(events []*relay.Event, answered answers) (asked time.Duration, _ error) {
	window, err := p.targetWindow(events, answered)
	for err == nil && !window.Idle() {
		if p.term.Err() != nil || !p.keeper.maySend() {
			return 0, errors.New("the route is no longer sending")
		}
		var calls []*ordering.Call
		for call := window.Next(lettersPerRound); call != nil; call = window.Next(lettersPerRound) {
			calls = append(calls, call)
		}
		for i, results := range p.callTarget(calls) {
			for at, result := range results {
				if asked = max(asked, askedWait(result)); result.Outcome == relay.Accepted {
					answered[calls[i].Events[at]] = result
				}
			}
			if window.Settle(calls[i], results) != nil {
				err = cmp.Or(err, worstFailure(results))
			}
		}
	}
	return asked, err
}

func (p *pump) targetWindow(events []*relay.Event, answered answers) (_ *ordering.Window, err error) {
	target := p.config.DeadLetter
	if p.targetWriter == nil {
		warn := func(kind, message string) { p.warn(kind, "dead-letter target "+target.Name+": "+message) }
		if p.targetWriter, err = Connect(p.term, p.config.Name, target.Sink, &target.Tuning, "dead letter "+p.stored.Scope, warn); err != nil {
			return nil, err
		}
		p.targetWriter = confirmEachCall(p.targetWriter)
	}
	ctx, cancel := context.WithTimeout(p.calls, target.Timeout)
	defer cancel()
	limits := p.targetWriter.Limits()
	window := ordering.New(ordering.Limits{Call: limits, Calls: target.InFlight}, ordering.Checkpoint{}, answered)
	places := feed{writer: p.targetWriter, groupByID: limits.GroupByID, seed: maphash.MakeSeed()}
	for _, event := range events {
		if _, found := answered[event]; !found {
			item, err := places.place(ctx, event)
			if err != nil {
				return nil, err
			}
			window.Add(item)
		}
	}
	return window, nil
}

func (p *pump) callTarget(calls []*ordering.Call) [][]relay.Result {
	ctx, cancel := context.WithTimeout(p.calls, p.config.DeadLetter.Timeout)
	defer cancel()
	results := make([][]relay.Result, len(calls))
	var open sync.WaitGroup
	for i, call := range calls {
		open.Go(func() {
			began := time.Now()
			results[i] = publish(ctx, p.targetWriter, call.Lane, call.Events)
			panics.Log(p.log, "recording a call", func() {
				p.host.Tracer.Record(tracing.Call{Route: p.config.Name, Target: p.config.DeadLetter.Name, Began: began, Events: call.Events, Results: results[i]})
			})
		})
	}
	open.Wait()
	return results
}

// worstFailure prefers a failure that a plain retry would not cure.
func worstFailure(results []relay.Result) error {
	var worst relay.Result
	for _, result := range results {
		if result.Outcome != relay.Accepted && result.Outcome != relay.Rejected && (worst.Err == nil || result.Outcome > worst.Outcome) {
			worst = result
		}
	}
	return worst.Outcome.Wrap(cmp.Or(worst.Err, errors.New("it gave no reason")))
}

func (p *pump) closeDeadLetters() {
	if p.targetWriter != nil {
		p.targetWriter.Close()
		p.targetWriter = nil
	}
}
