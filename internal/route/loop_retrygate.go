package route

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/panics"
)

const (
	// leastFailureCost leaves the other events time for a transaction, however quickly a call fails.
	leastFailureCost = 250 * time.Millisecond
	// The wait before the next retry is up to so many times what the last one cost.
	mostCostFactor = 8
	// laneProbeEvery is the period of the writer's Probe.
	laneProbeEvery = time.Second
	// A transaction waits only shortTimeout for a lane that is down. Every few times it waits longer, in case the lane is only slow.
	shortTimeout     = 2 * time.Second
	fullTimeoutEvery = 4
)

// costlyFailures counts the sessions in a row that a failed call has ended, by aborting a transaction or breaking the writer.
// Such a call holds up all other events, so the next session sends those first, and retries less often than backoff would.
type costlyFailures struct {
	count int
	// lastBegan is when the last of those calls began.
	lastBegan time.Time
}

// retryGate says when a loop may retry the events and lanes that have failed.
type retryGate struct {
	opensAt time.Time
	// probeFailed has the lanes whose last Probe has failed. probeAt is when the next may start.
	probeFailed map[relay.Lane]bool
	probeAt     time.Time
	probing     bool
}

// closeRetryGate is for the start of a loop.
func (l *loop) closeRetryGate() {
	r := l.route
	if failures := r.costlyFailures; failures.count > 0 {
		cost := max(leastFailureCost, l.began.Sub(failures.lastBegan))
		factor := time.Duration(min(1<<min(failures.count, mostCostFactor), mostCostFactor))
		l.gate.opensAt = l.began.Add(min(factor*cost, max(l.tuning.longWait(), 2*leastFailureCost)))
	}
	if l.transaction.Sink != nil && r.costlyFailures.count%fullTimeoutEvery != 0 {
		l.sender.DownLaneTimeout = shortTimeout
	}
	if l.laneProbe() != nil {
		unprobed := map[relay.Lane]bool{}
		for _, lane := range r.history.DownLanes() {
			unprobed[lane] = true
		}
		l.window.BlockLanes(unprobed)
		l.probeLanes(l.began)
	}
}

// applyRetryGate must precede each dispatch. A retry joins no open transaction, since it may abort what that has sent.
func (l *loop) applyRetryGate(now time.Time) {
	closed := now.Before(l.gate.opensAt)
	l.window.HoldRetries(closed || l.transaction.Open())
	// If the whole sink may be failing and nothing else is to be sent, a retry costs nothing.
	if closed && !l.transaction.Open() && l.route.history.Unexplained() && l.hasNothingElseToSend() {
		l.window.HoldRetries(false)
	}
}

func (l *loop) hasNothingElseToSend() bool {
	return (l.read.caughtUp || l.read.full || l.phase != running) && l.window.Calls() == 0 && !l.window.Waiting()
}

// endForFailure takes a failed call after which the writer is of no further use.
func (l *loop) endForFailure(now time.Time, settled delivery.Settlement, broken error) {
	r := l.route
	l.transaction.Abort()
	if l.phase != stopping {
		r.costlyFailures = costlyFailures{count: r.costlyFailures.count + 1, lastBegan: now.Add(-settled.Took)}
	}
	var end ending
	switch failure := settled.Failure; {
	case broken != nil:
		end = endedBy(broken)
	case failure.Outcome == relay.Misconfigured && settled.Call.Failing && (!settled.Explained() || l.session.draining && !settled.EventsBlamed):
		l.haltForSink(now, relay.Misconfigured.Wrap(failure.Err))
		return
	default:
		end = ending{reason: failed, err: relay.Retry.Wrap(fmt.Errorf("abandoning the transaction: %w", failure.Err))}
	}
	end.othersWork = settled.Explained()
	l.stop(end)
}

// laneProbe returns nil unless the writer has both transactions and a Probe.
func (l *loop) laneProbe() func(context.Context, relay.Lane) error {
	if l.transaction.Sink == nil {
		return nil
	}
	return l.session.writer.Features().Probe
}

// probeLanes asks the writer which of the lanes that are down are still so, which spares the transactions a call that would fail.
func (l *loop) probeLanes(now time.Time) {
	probe := l.laneProbe()
	if probe == nil || l.gate.probing || now.Before(l.gate.probeAt) {
		return
	}
	lanes := l.route.history.DownLanes()
	if len(lanes) == 0 {
		return
	}
	l.gate.probing = true
	failures := make([]error, len(lanes))
	timeout := l.tuning.Timeout
	l.tasks.Go(func() error {
		ctx, cancel := context.WithTimeout(l.work, timeout)
		defer cancel()
		var probes sync.WaitGroup
		for i, lane := range lanes {
			probes.Go(func() { failures[i] = panics.Catch(func() error { return probe(ctx, lane) }) })
		}
		probes.Wait()
		return nil
	}, func(error) { l.takeLaneProbes(time.Now(), lanes, failures) })
}

func (l *loop) takeLaneProbes(now time.Time, lanes []relay.Lane, failures []error) {
	g := &l.gate
	g.probing = false
	g.probeAt = now.Add(laneProbeEvery)
	failed := map[relay.Lane]bool{}
	for i, lane := range lanes {
		if failures[i] != nil {
			failed[lane] = true
		} else if g.probeFailed[lane] {
			g.opensAt = now // The lane has come back.
		}
	}
	g.probeFailed = failed
	l.window.BlockLanes(failed)
}
