package ordering

import (
	"fmt"

	"github.com/relay/relay"
)

// Siding takes the events that cannot be delivered, so that the others go on.
// It is given each aggregate's events in order, and must not call the Window.
type Siding interface {
	// Holds reports whether an event has to wait behind one that was taken.
	Holds(event *relay.Event) bool
	// Diverts is asked just before an event is sent. With a reason, it goes to Take instead.
	// It is not asked about an event that a serial lane has to send again.
	Diverts(event *relay.Event) error
	// Take is given no reason for an event that it Holds, or for a Returned one that may not be at fault.
	Take(item Item, reason error, receipt Receipt) Fate
}

// Fate is what a Siding does with an event.
type Fate uint8

const (
	// Refused closes the window at the event.
	Refused Fate = iota
	// Kept settles the event. The siding must store it along with any checkpoint that is taken from now on.
	Kept
	// Forwarded leaves the event unsettled until its Receipt is passed to Resolve.
	// Since it may yet be sent, no later event of its aggregate is sent until then.
	Forwarded
)

// Receipt stands for an event that is Forwarded.
type Receipt uint64

func (w *Window) holds(event *relay.Event) bool { return w.siding != nil && w.siding.Holds(event) }

func (w *Window) diverts(e *entry) error {
	if w.siding == nil || e.inDoubt {
		return nil
	}
	return w.siding.Diverts(e.event)
}

// setAside reports whether the event is settled.
func (w *Window) setAside(index uint64, reason error) bool {
	fate := Refused
	if w.siding != nil && index < w.cutoff {
		e := w.entries.at(index)
		fate = w.siding.Take(Item{Event: e.event, Aggregate: e.aggregate, Lane: e.lane.key, Refusal: w.refusals[index], Returned: e.returned}, reason, Receipt(index))
	}
	switch fate {
	case Refused:
		w.cutoff = min(w.cutoff, index)
	case Forwarded:
		w.forwarded[w.entries.at(index).aggregate]++
	case Kept:
	}
	return fate == Kept
}

// Resolve gives a forwarded event its last fate: Kept, or Refused.
func (w *Window) Resolve(receipt Receipt, fate Fate) {
	key := w.entries.at(uint64(receipt)).aggregate
	if w.forwarded[key]--; w.forwarded[key] == 0 {
		delete(w.forwarded, key)
	}
	if fate == Kept {
		w.settle(uint64(receipt))
		w.admit()
	} else {
		w.cutoff = min(w.cutoff, uint64(receipt))
	}
}

const (
	// An event whose whole call has failed so often is sent alone.
	failuresToIsolate = 3
	// An event that is back from the siding returns there after so many failures.
	failuresToReturn = 5
)

// stalled reports that nothing can be read, and nothing sent but what has been blamed for failing.
func (w *Window) stalled() bool {
	return w.starved && w.calls == 0 && w.resting == 0 && len(w.fresh) == 0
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

// judge turns the failure of an event in a call that is not serial into a
// rejection, if it is clear by now that the event is at fault and the sink is not.
func (w *Window) judge(index uint64, result relay.Result, othersDelivered bool, callSize int) relay.Result {
	e := w.entries.at(index)
	witnessed := othersDelivered || e.lane.successes != e.witnessed
	// An event that has brought its route to a stop can have no more witnesses, so
	// earlier ones count, even those that only an earlier run's checkpoint remembers.
	if e.witnessed = e.lane.successes; (othersDelivered || callSize == 1) && (witnessed || w.stalled() && (e.strikes > 0 || w.overtaken(index))) {
		e.strikes++
	}
	e.alone = e.alone || !othersDelivered && e.failures+1 >= failuresToIsolate
	switch {
	case w.limits.Attempts > 0 && int(e.strikes) >= w.limits.Attempts:
		return relay.Result{Outcome: relay.Rejected, Err: fmt.Errorf("it failed %d times while others succeeded: %w", e.strikes, result.Err)}
	case e.returned && e.failures+1 >= failuresToReturn:
		return relay.Result{Outcome: relay.Rejected}
	}
	return result
}
