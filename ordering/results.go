package ordering

import (
	"fmt"
	"slices"

	"github.com/relay/relay"
)

const (
	// An event whose whole call has failed so often is sent alone.
	failuresToIsolate = 3
	// A parked event whose retry has failed so often is parked again.
	failuresToParkAgain = 5
	// failuresWhenStalled caps Backoff.Failures while everything else waits for the events in question.
	failuresWhenStalled = 3
)

// Backoff is the part of a call that failed. Its events, and the later ones of
// their aggregates, stay unsent until the caller passes it to Resume.
type Backoff struct {
	// Failures is the most times that any of its events has failed.
	Failures int
	// Blamed is set if each of its events has failed while others succeeded, so the sink may be healthy.
	Blamed bool

	lane      *lane
	indexes   []uint64
	keepsSlot bool
}

// Settle takes a call's results, one for each event, and returns what has to be tried again, or nil.
// A Rejected event becomes an Action. A Misconfigured one closes the window, as Refuse does.
func (w *Window) Settle(call *Call, results []relay.Result) *Backoff {
	l := call.lane
	*l.destinationCalls--
	w.calls--
	if call.Failing {
		w.failingCalls--
	}
	serial := w.limits.Call.Serial
	backoff := &Backoff{Blamed: !serial, lane: l}
	w.applyResults(call, results, backoff)
	w.admit()

	l.failed = serial && len(backoff.indexes) > 0
	if len(backoff.indexes) == 0 {
		l.busy = false
		w.schedule(l)
		return nil
	}
	if backoff.Blamed && w.stalled() {
		backoff.Failures = min(backoff.Failures, failuresWhenStalled)
	}
	// A call that delivered nothing keeps its slot, or an outage would be met
	// with the whole buffer at full speed. A serial lane stays busy instead.
	backoff.keepsSlot = !serial && !backoff.Blamed && len(backoff.indexes) == len(call.indexes)
	if backoff.keepsSlot {
		w.slotsInBackoff++
	}
	return backoff
}

// applyResults settles or rejects each event of a call, or adds it to the backoff.
func (w *Window) applyResults(call *Call, results []relay.Result, backoff *Backoff) {
	l := call.lane
	serial := w.limits.Call.Serial
	delivered := slices.ContainsFunc(results, func(result relay.Result) bool { return result.Outcome == relay.Accepted })
	if delivered {
		l.successes++
	}
	for i, index := range call.indexes {
		e := w.entries.at(index)
		e.inDoubt = false
		result := results[i]
		if result.Outcome == relay.Retry && !serial {
			result = w.judge(index, result, delivered, len(results))
		}
		switch result.Outcome {
		case relay.Accepted:
			w.settle(index)
			continue
		case relay.Rejected:
			w.reject(index, result.Err)
		default:
			if result.Outcome == relay.Misconfigured {
				w.cutoff = min(w.cutoff, index)
			}
			e.inDoubt = serial && result.Outcome != relay.Misconfigured
			e.failures++
			backoff.Failures = max(backoff.Failures, int(e.failures))
			backoff.Blamed = backoff.Blamed && e.ownFailures > 0
			backoff.indexes = append(backoff.indexes, index)
		}
		if serial {
			w.failRest(call.indexes[i+1:], e.inDoubt, backoff)
			return
		}
	}
}

// failRest takes the events of a serial call that follow the first one that was not accepted. They are in doubt if that one is.
func (w *Window) failRest(rest []uint64, inDoubt bool, backoff *Backoff) {
	l := backoff.lane
	for _, index := range rest {
		w.entries.at(index).inDoubt = inDoubt
	}
	// A short retry may have left events in doubt in the queue. They cannot have arrived if an event ahead of them has not.
	for i := 0; !inDoubt && i < len(l.queue) && w.entries.at(l.queue[i]).inDoubt; i++ {
		w.entries.at(l.queue[i]).inDoubt = false
	}
	if len(backoff.indexes) > 0 {
		backoff.indexes = append(backoff.indexes, rest...)
	} else {
		l.queue = slices.Insert(l.queue, 0, rest...) // They follow a rejected event and did nothing wrong, so they need no backoff.
	}
}

// judge takes the failure of an event in a call that is not serial. It returns
// a rejection if it is clear by now that the event is at fault and the sink is not.
func (w *Window) judge(index uint64, result relay.Result, othersDelivered bool, callSize int) relay.Result {
	e := w.entries.at(index)
	sinkWorks := othersDelivered || e.lane.successes != e.laneSuccessesSeen
	e.laneSuccessesSeen = e.lane.successes
	// Once an event has stalled its route, no other event can succeed. So earlier
	// successes count, even those that only an earlier run's checkpoint records.
	if (othersDelivered || callSize == 1) && (sinkWorks || w.stalled() && (e.ownFailures > 0 || w.overtaken(index))) {
		e.ownFailures++
	}
	failures := e.failures + 1
	if !othersDelivered && failures >= failuresToIsolate {
		e.alone = true
	}
	switch {
	case w.limits.Attempts > 0 && int(e.ownFailures) >= w.limits.Attempts:
		return relay.Result{Outcome: relay.Rejected, Err: fmt.Errorf("it failed %d times while others succeeded: %w", e.ownFailures, result.Err)}
	case e.fromParked && failures >= failuresToParkAgain:
		return relay.Result{Outcome: relay.Rejected}
	}
	return result
}

// stalled reports that nothing can be read, and that nothing can be sent but events that are blamed for failing.
func (w *Window) stalled() bool {
	return w.full && w.calls == 0 && w.slotsInBackoff == 0 && len(w.healthyLanes) == 0
}

// overtaken reports that the settled set is full beyond an event, and not only of skipped ones, which say nothing of the sink.
func (w *Window) overtaken(index uint64) bool {
	if w.settled < w.limits.Settled || w.entries.end-index <= uint64(w.limits.Settled) {
		return false
	}
	for later := index + 1; later < w.entries.end; later++ {
		if e := w.entries.at(later); e.event == nil && !e.skipped {
			return true
		}
	}
	return false
}

// Resume puts the events of a backoff at the front of their lane. An event that is sent
// alone goes to the back, or with a single slot no other event would get a turn.
func (w *Window) Resume(backoff *Backoff) {
	if backoff.keepsSlot {
		w.slotsInBackoff--
	}
	l := backoff.lane
	if w.entries.at(backoff.indexes[0]).alone {
		l.queue = append(l.queue, backoff.indexes...)
	} else {
		l.queue = slices.Insert(l.queue, 0, backoff.indexes...)
	}
	l.busy = false
	w.schedule(l)
}
