package route

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/tracing"
	"github.com/relay/relay/ordering"
)

type answer struct {
	call     *ordering.Call
	permit   permit
	results  []relay.Result
	timedOut bool
	// perishable is set if any event may have a deadline.
	perishable bool
}

// rest is a failed call that waits for its time.
type rest struct {
	backoff   *ordering.Backoff
	until     time.Time
	throttled bool
}

// dispatch starts the calls that may start.
func (p *pump) dispatch(now time.Time) {
	g := p.governor
	g.limiter.Tick(now, p.tuning.InFlight)
	if p.stopping || p.transaction.closing(now) || !p.keeper.maySend() {
		g.withdraw()
		return
	}
	for p.resumeRested(now); p.window.Waiting(); {
		granted, allowed, at := g.admit(now, p.tuning, p.window, p.old)
		if !allowed {
			p.wakeBy(at)
			return
		}
		if !p.startCall(now, granted) {
			break
		}
	}
	g.withdraw()
}

// startCall gives the permit back unless a call starts. That holds after a panic too, since all routes share the pool.
func (p *pump) startCall(now time.Time, granted permit) (started bool) {
	defer func() {
		if !started {
			p.governor.forgo(granted)
		}
	}()
	next := p.window.Next
	if granted.probe {
		next = p.window.Probe
	}
	call := next(granted.events)
	if call == nil {
		return false
	}
	p.governor.begin(now, p.tuning, &granted, call, p.window.Calls())
	p.transaction.join(now)
	p.hot.sent(call.Events)
	p.sending += len(call.Events)
	go p.publish(call, granted, p.tuning)
	return true
}

// resumeRested hands failed calls back to the window. While the breaker is open it sets the pace instead.
func (p *pump) resumeRested(now time.Time) {
	g := p.governor
	if g.breaker.State() != resilience.Closed {
		allowed, at := g.breaker.Allows(now)
		if !allowed {
			p.wakeBy(at)
		} else if len(p.rests) > 0 && !p.window.Waiting() {
			p.resumeFirst()
		}
		return
	}
	for len(p.rests) > 0 {
		if now.Before(p.rests[0].until) {
			p.wakeBy(p.rests[0].until)
			return
		}
		// A pace that was set for throttling already bounds these retries, and the budget would hide the sink's true rate.
		if !p.rests[0].throttled || g.limiter.Pace() == 0 || p.tuning.Observe {
			if allowed, at := g.budget.Spend(now); g.block(limitRetries, !allowed) {
				p.wakeBy(at)
				return
			}
		}
		p.resumeFirst()
	}
}

func (p *pump) resumeFirst() {
	p.window.Resume(p.rests[0].backoff)
	p.rests = p.rests[1:]
}

// endRests is for when there is reason to think that the sink is well again.
func (p *pump) endRests() {
	for i := range p.rests {
		p.rests[i].until = time.Time{}
	}
}

// publish runs on a goroutine of its own.
func (p *pump) publish(call *ordering.Call, granted permit, tuning *Tuning) {
	ctx, cancel := context.WithTimeout(p.calls, tuning.Timeout)
	defer cancel()
	began := time.Now()
	results := publish(ctx, p.writer, call.Lane, call.Events)
	p.governor.forgo(granted)
	panics.Log(p.log, "recording a call", func() {
		p.metrics.observeCall(call.Events, results, began)
		p.host.Tracer.Record(tracing.Call{Route: p.config.Name, Began: began, Events: call.Events, Results: results})
	})
	perishable := tuning.TTL > 0 || slices.ContainsFunc(call.Events, func(event *relay.Event) bool { return len(event.Headers) > 0 })
	select {
	case p.answers <- answer{call, granted, results, errors.Is(ctx.Err(), context.DeadlineExceeded), perishable}:
	case <-p.calls.Done():
	}
}

// publish gives a result for each event, whatever the writer does.
func publish(ctx context.Context, writer relay.Writer, lane relay.Lane, events []*relay.Event) (results []relay.Result) {
	err := panics.Catch(func() error {
		if results = writer.Publish(ctx, lane, events); len(results) != len(events) {
			return relay.Broken.Wrap(fmt.Errorf("the sink gave %d results for %d events", len(results), len(events)))
		}
		return nil
	})
	if err != nil {
		results = make([]relay.Result, len(events))
		results[0] = relay.ResultOf(err)
	}
	return results
}

func (p *pump) settle(next answer) {
	now, accepted, failed := time.Now(), 0, 0
	var failure error
	var throttled bool
	p.sending -= len(next.results)
	for i, result := range next.results {
		switch result.Outcome {
		case relay.Accepted:
			if accepted++; next.perishable {
				p.noteLateness(next.call.Events[i], now)
			}
			p.lot.release(next.call.Events[i])
		case relay.Misconfigured:
			p.end(relay.Misconfigured.Wrap(result.Err))
		case relay.Broken:
			p.transaction.spoil()
			p.stop(result.Err)
		case relay.Retry, relay.Throttled:
			if failed++; failure == nil {
				failure, throttled = result.Err, result.Outcome == relay.Throttled
			}
		case relay.Rejected:
		}
	}
	p.count(accepted)
	wasClosed := p.governor.breaker.State() == resilience.Closed
	backoff := p.window.Settle(next.call, next.results)
	if p.governor.end(now, next, backoff); !wasClosed && p.governor.breaker.State() == resilience.Closed {
		p.endRests()
		p.retryParked()
	}
	if p.transaction.writer != nil && backoff != nil {
		p.transaction.spoil()
		p.stop(fmt.Errorf("abandoning the transaction: %w", failure))
	}
	if backoff == nil {
		if p.troubled && p.ending == nil && len(p.rests) == 0 {
			p.troubled = false
			p.becomeRunning()
		}
		return
	}
	delay := max(p.tuning.Backoff.Delay(backoff.Failures), p.governor.quietUntil.Sub(now))
	at, _ := slices.BinarySearchFunc(p.rests, now.Add(delay), func(r rest, until time.Time) int { return r.until.Compare(until) })
	if p.rests = slices.Insert(p.rests, at, rest{backoff, now.Add(delay), throttled}); failed == 0 || p.stopping || isHalt(p.ending) {
		return
	}
	p.metrics.retries.Add(float64(failed))
	p.hot.retried(next.call.Events, next.results)
	if !p.doubted {
		p.troubled = true
		p.setStatus(routestats.Running, fmt.Sprint(failure))
	}
	if p.due("retry", 5*time.Second) {
		p.log.Warn("the sink failed; retrying", "events", failed, "attempt", backoff.Failures, "in", delay.Round(time.Millisecond), "reason", failure)
	}
}
