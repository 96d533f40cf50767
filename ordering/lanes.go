package ordering

import (
	"cmp"
	"slices"

	"github.com/relay/relay"
)

// newCallsPerRetry is how many calls of new events go between two failing ones if only one call may be open.
const newCallsPerRetry = 100

// class divides the calls in two. Failing calls get at most half the slots, since each may hang until it times out.
type class uint8

const (
	// A fresh call has events that have not failed, for a lane that is not down.
	fresh class = iota
	failing
)

// lane exists while it has unsettled events.
type lane struct {
	key relay.Lane
	*laneHistory
	// queue has the released events that are in no call. retries has those whose backoff is over, one for each aggregate.
	queue, retries   []uint64
	destinationCalls *int
	unsettled        int
	// inLine says whether the lane is in Window.lines, by class.
	inLine [2]bool
	// serialCall is the open call of a serial lane, and downCall is set while a call is open that began while the lane was down.
	serialCall *Call
	downCall   bool
	// paused is set while the lane is in Window.pausedLanes.
	paused bool
}

func (w *Window) lane(key relay.Lane) *lane {
	found := w.lanes[key]
	if found == nil {
		if w.destinations[key.Destination] == nil {
			w.destinations[key.Destination] = new(int)
		}
		found = &lane{key: key, laneHistory: w.history.lane(key), destinationCalls: w.destinations[key.Destination]}
		w.lanes[key] = found
		if found.down {
			w.pause(found)
		}
	}
	return found
}

// sortedLanes keeps the order of a map from deciding anything.
func (w *Window) sortedLanes(keep func(*lane) bool) (lanes []*lane) {
	for _, l := range w.lanes {
		if keep(l) {
			lanes = append(lanes, l)
		}
	}
	slices.SortFunc(lanes, func(a, b *lane) int { return compareLanes(a.key, b.key) })
	return lanes
}

func compareLanes(a, b relay.Lane) int {
	return cmp.Or(cmp.Compare(a.Destination, b.Destination), cmp.Compare(a.Partition, b.Partition))
}

// unavailable reports that a lane's events wait for their destination.
func (w *Window) unavailable(l *lane) bool { return l.down || w.history.askedToWait(l.key.Destination) }

// canStart reports whether a lane has a call of a class to make, given a slot.
func (w *Window) canStart(l *lane, kind class) bool {
	switch {
	case l.serialCall != nil || w.history.askedToWait(l.key.Destination):
		return false
	case l.down:
		return kind == failing && !l.paused && !l.downCall && len(l.queue)+len(l.retries) > 0
	case kind == failing:
		return len(l.retries) > 0 || l.newestFirst && len(l.queue) > 0
	}
	return len(l.queue) > 0
}

// schedule puts a lane in line for each call that it can start. It must follow each change that may let it start one.
func (w *Window) schedule(l *lane) {
	for _, kind := range [...]class{fresh, failing} {
		if l.inLine[kind] || !w.canStart(l, kind) {
			continue
		}
		l.inLine[kind] = true
		at := len(w.lines[kind])
		// A failing call may end the window. The next window must not begin with the same lane.
		for kind == failing && at > 0 && w.lines[kind][at-1].retriedAt.After(l.retriedAt) {
			at--
		}
		w.lines[kind] = slices.Insert(w.lines[kind], at, l)
	}
}

// Calls is the number of open calls.
func (w *Window) Calls() int { return w.calls }

// FailingCalls is the number of open calls that are Failing.
func (w *Window) FailingCalls() int { return w.failingCalls }

// SeveralDestinations reports whether events have gone to more than one destination.
func (w *Window) SeveralDestinations() bool {
	return len(w.destinations) > 2 || len(w.destinations) == 2 && w.destinations[""] == nil
}

// Waiting reports whether there is a call to make, given a slot.
func (w *Window) Waiting() bool {
	_, _, found := w.pick(true)
	return found
}

// HoldRetries keeps Failing calls from starting while it is set.
func (w *Window) HoldRetries(hold bool) { w.retriesHeld = hold }

// RetriesHeld returns what HoldRetries has set.
func (w *Window) RetriesHeld() bool { return w.retriesHeld }

// BlockLanes keeps the lanes in a set from starting Failing calls, in place of any earlier set.
func (w *Window) BlockLanes(lanes map[relay.Lane]bool) { w.blockedLanes = lanes }

// IsBlocked reports whether a lane is in that set.
func (w *Window) IsBlocked(lane relay.Lane) bool { return w.blockedLanes[lane] }

// pick finds the lane whose turn it is. The two classes take turns, unless fresh calls are preferred.
func (w *Window) pick(preferFresh bool) (kind class, at int, found bool) {
	if len(w.actions) > 0 {
		return 0, 0, false
	}
	order := [...]class{fresh, failing}
	if !preferFresh && w.freshCallsInRow > 0 && (w.limits.Calls > 1 || w.freshCallsInRow >= newCallsPerRetry) {
		order = [...]class{failing, fresh}
	}
	half := max(1, w.limits.Calls/2)
	// A destination that is one of several gets at most half the slots too, since all its lanes may be about to fail.
	several := w.SeveralDestinations()
	for _, kind := range order {
		if kind == failing && (w.retriesHeld || w.failingCalls >= half || w.failingCalls > 0 && w.limits.OneFailingCall) {
			continue
		}
		for at := 0; at < len(w.lines[kind]); {
			switch l := w.lines[kind][at]; {
			case !w.canStart(l, kind):
				w.leaveLine(kind, at)
			case several && *l.destinationCalls >= half, kind == failing && w.blockedLanes[l.key]:
				at++
			default:
				return kind, at, true
			}
		}
	}
	return 0, 0, false
}

func (w *Window) leaveLine(kind class, at int) *lane {
	line := w.lines[kind]
	l := line[at]
	// The lane is nearly always the first, so the ones before it are the ones to move.
	copy(line[1:], line[:at])
	w.lines[kind] = line[1:]
	l.inLine[kind] = false
	return l
}

// HasFailures reports whether any event in the window has failed, or waits for a lane that is down.
func (w *Window) HasFailures() bool {
	return len(w.failures) > 0 || len(w.pausedLanes) > 0 || w.failingCalls > 0
}

// NamesDestinations reports whether any event has had a lane with a Destination.
func (w *Window) NamesDestinations() bool {
	return len(w.destinations) > 1 || w.destinations[""] == nil
}

// HasUntried reports whether any event that has not failed yet is ready for a call, or is in one.
func (w *Window) HasUntried() bool {
	if w.untriedCalls > 0 {
		return true
	}
	for _, l := range w.lanes {
		if len(l.queue) > 0 {
			return true
		}
	}
	return false
}
