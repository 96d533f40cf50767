// Package delivery makes a route's calls to a sink. A [Sender] takes calls from an ordering.Window as an [Admission]
// allows, and retries those that fail. The route has one for its sink, and [DeadLetters] has another for the dead-letter
// target. [Transaction] and [Confirmation] are for sinks that have a say in when a checkpoint is stored.
//
// Unless a comment says otherwise, only the route's loop may use these types. Each call runs on a goroutine of its own,
// and its [Answer] comes back to the loop through a channel.
package delivery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/tracing"
	"github.com/relay/relay/ordering"
)

// Sender sends the events of one window through one writer. The caller sets the exported fields.
type Sender struct {
	Writer    relay.Writer
	Window    *ordering.Window
	Admission *Admission
	// Answers gets the answer to each call. The caller must pass it to Settle.
	Answers chan<- Answer
	Log     *slog.Logger
	// Tracer may be nil. Route and Target name the calls in its spans.
	Tracer        *tracing.Tracer
	Route, Target string
	// DownLaneTimeout, unless it is zero, shortens the calls to a lane that is down.
	DownLaneTimeout time.Duration

	// sending counts the events in open calls.
	sending int
}

// Answer is the end of a call.
type Answer struct {
	Events  []*relay.Event
	Results []relay.Result
	// HasHeaders is set if any of the events has a header. The call's goroutine finds that out, to spare the loop.
	HasHeaders bool

	call     *ordering.Call
	permit   permit
	took     time.Duration
	timedOut bool
}

// Settlement is what a Sender made of an Answer.
type Settlement struct {
	ordering.Verdict
	Call *ordering.Call
	// Took is the length of the call.
	Took time.Duration
	// Failed counts the events that were neither accepted nor rejected. Failure is the result of the first.
	Failed  int
	Failure relay.Result
	// BreakerClosed is set if this call has shown the sink to be healthy again.
	BreakerClosed bool
}

// Dispatch starts the calls that may start now, and reports whether there were any. The context bounds those calls.
// If time alone will let more start, it says when. It stops early if the window has actions for the caller.
// With background set, other routes go first for the calls that all routes share.
func (s *Sender) Dispatch(ctx context.Context, now time.Time, background bool) (started bool, wakeAt time.Time) {
	s.Admission.tick(now)
	wakeAt = s.Window.EndRetryAfter(now)
	wakeAt = Earliest(wakeAt, s.resumeRetries(now))
	for s.Window.Waiting() {
		granted, allowed, at := s.Admission.admit(now, s.Window, background)
		if !allowed {
			return started, Earliest(wakeAt, at)
		}
		if !s.startCall(ctx, now, granted) {
			break
		}
		started = true
	}
	s.Admission.withdraw()
	return started, wakeAt
}

// Suspend takes the place of Dispatch while no call may start.
func (s *Sender) Suspend(now time.Time) {
	s.Admission.tick(now)
	s.Admission.withdraw()
}

// Abandon is for when the caller will settle no more answers.
func (s *Sender) Abandon(now time.Time) {
	s.Admission.withdraw()
	s.Admission.breaker.Abandon(now)
}

// Earliest returns the earlier of two times, of which zero means never.
func Earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// startCall gives the permit back unless a call starts. That holds after a panic too, since all routes share the pool.
func (s *Sender) startCall(ctx context.Context, now time.Time, granted permit) (started bool) {
	defer func() {
		if !started {
			s.Admission.release(granted)
		}
	}()
	next := s.Window.Next
	if granted.probe {
		next = s.Window.NextFresh
	}
	call := next(now, granted.events)
	if call == nil {
		return false
	}
	s.Admission.begin(now, &granted, len(call.Events), s.Window.Calls())
	s.Admission.stats.CallStarted(call.Events, s.Window.Calls())
	if granted.probe {
		s.prepareNextProbe()
	}
	s.sending += len(call.Events)
	timeout := s.Admission.settings.Timeout
	if call.LaneWasDown && s.DownLaneTimeout > 0 {
		timeout = min(timeout, s.DownLaneTimeout)
	}
	go s.call(ctx, call, granted, timeout)
	return true
}

// call runs on a goroutine of its own.
func (s *Sender) call(ctx context.Context, call *ordering.Call, granted permit, timeout time.Duration) {
	publishing, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	began := time.Now()
	results := publish(publishing, s.Writer, call)
	s.Admission.release(granted)
	panics.Log(s.Log, "recording a call", func() {
		s.Admission.stats.CallEnded(call.Events, results, began, time.Now())
		s.Tracer.Record(tracing.Call{Route: s.Route, Target: s.Target, Began: began, Events: call.Events, Results: results})
	})
	answer := Answer{
		Events:     call.Events,
		Results:    results,
		HasHeaders: slices.ContainsFunc(call.Events, func(event *relay.Event) bool { return len(event.Headers) > 0 }),
		call:       call,
		permit:     granted,
		took:       time.Since(began),
		timedOut:   errors.Is(publishing.Err(), context.DeadlineExceeded),
	}
	select {
	case s.Answers <- answer:
	case <-ctx.Done():
	}
}

// publish gives a result for each event, whatever the writer does.
func publish(ctx context.Context, writer relay.Writer, call *ordering.Call) (results []relay.Result) {
	err := panics.Catch(func() error {
		results = writer.Publish(ctx, call.Lane, call.Events)
		if len(results) != len(call.Events) {
			return relay.Broken.Wrap(fmt.Errorf("the sink gave %d results for %d events", len(results), len(call.Events)))
		}
		return nil
	})
	if err != nil {
		results = make([]relay.Result, len(call.Events))
		results[0] = relay.ResultOf(err)
	}
	return results
}

// Settle passes an answer to the window. The caller must then carry out the window's
// actions. It must itself act on a Broken result, and on Misconfigured ones that nothing explains.
func (s *Sender) Settle(now time.Time, answer Answer) Settlement {
	s.sending -= len(answer.Results)
	settled := Settlement{Call: answer.call, Took: answer.took}
	for _, result := range answer.Results {
		if result.Outcome == relay.Rejected && settled.Failed == 0 && s.Writer.Limits().Serial {
			break // The rest were not sent, and go in the next call.
		}
		if result.Outcome == relay.Accepted || result.Outcome == relay.Rejected {
			continue
		}
		if settled.Failed == 0 {
			settled.Failure = result
		}
		settled.Failed++
	}
	var random float64
	if settled.Failed > 0 {
		random = jitter()
	}
	wasClosed := s.Admission.BreakerClosed()
	settled.Verdict = s.Window.Settle(now, answer.call, answer.Results, random)
	s.Admission.end(now, answer, settled.Verdict, s.Window.SeveralDestinations())
	if !wasClosed && s.Admission.BreakerClosed() {
		settled.BreakerClosed = true
		s.Window.RetryNow()
	}
	return settled
}

// FillStats writes the use of the sender's limits.
func (s *Sender) FillStats(stats *routestats.Stats) {
	a := s.Admission
	open := s.Window.Calls()
	limit := a.limiter.Calls(a.settings.InFlight)
	stats.Bulkhead.InFlight = open
	stats.Bulkhead.InFlightLimit = limit
	stats.Bulkhead.WaitingEvents = s.Window.Unsettled() - s.sending
	stats.Bulkhead.BufferBytes = s.Window.Bytes()
	stats.FreeCalls = max(0, limit-open)
	stats.Pace = a.limiter.Pace()
	stats.RetryBudget = a.budget.Left()
}
