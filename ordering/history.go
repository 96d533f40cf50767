package ordering

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
)

const (
	// A lane that is not serial is down once so many calls in a row have failed with events that had not failed before.
	callsToMarkDown = 3
	// The sink is down once so many aggregates have failed since its last success, with nothing smaller to blame.
	aggregatesToBlameSink = 3
	// mostRemembered bounds the failed events in a History. The failures of any others count only while they are in a window.
	mostRemembered = 100_000
	// rememberFor is how long a History keeps an event or a lane that has had no call.
	rememberFor = 2 * time.Hour
	// trustIdleFor is how long the lane of the last success is taken to work, while it has no call.
	trustIdleFor = 10 * time.Minute
)

// History is what calls have shown about a sink's lanes and about the events that failed. It outlasts a window,
// so that a route that reconnects tries other events first. One window at a time uses it. The zero value is empty.
type History struct {
	// calls counts the calls that have started, and gives each its number.
	calls uint64
	// succeeded is the highest number of a call that has delivered something.
	succeeded uint64
	// lastWorking is the lane of the last success, or nil if that was long ago.
	lastWorking *laneHistory
	// failed has a few of the aggregates that have failed since then. suspects leaves out those whose event or lane is known to be at fault.
	failed, suspects fewAggregates
	// firstSuspect is the ID of the event with which suspects began.
	firstSuspect string

	lanes  map[relay.Lane]*laneHistory
	events map[string]*failure // by the event's ID
	// retryAfter has the end of each wait that a destination has asked for. The first of them ends at firstRetryAfter or later.
	retryAfter      map[string]time.Time
	firstRetryAfter time.Time
}

type laneHistory struct {
	// succeeded is the highest number of a call that has delivered something.
	succeeded uint64
	// failingFrom is History.calls as of the first failure since the last success that had no event to blame, or zero.
	failingFrom  uint64
	failingSince time.Time
	lastFailure  relay.Result
	// newFailures counts such failures, if the call had an event that had not failed before, or if another lane had succeeded meanwhile.
	newFailures int
	// usedAt is when the last call began, and retriedAt when the last Failing one did.
	usedAt, retriedAt time.Time

	// A lane that is down gets one call at a time, and none before pausedUntil. probes counts those calls.
	down        bool
	probes      int
	pausedUntil time.Time
	// quickPauses counts the pauses that did not grow, and quick is set if the present one is among them.
	quickPauses int
	quick       bool
	// deferring is set once a lane that is down has had its aggregates deferred. Its new events are then deferred at once.
	deferring bool
	// newestFirst is set if the lane's newest event has succeeded while its oldest ones keep failing.
	newestFirst bool
	// turn is the place in turns of the lane's next failing call.
	turn int
}

// failure is the record of an event that has failed.
type failure struct {
	// aggregateID and sequence tell the event from another one that has its ID.
	aggregateID, sequence string

	count int
	// own counts the failures that the event's lane does not explain.
	own int
	// evidenceFrom is a call's number. The success of a later call in the lane shows that the next failure is the event's own.
	evidenceFrom uint64
	// blamedFor has a bit for each relay.Outcome with which that has happened. An event that was
	// throttled beside others is not to blame when the sink later fails it in another way.
	blamedFor uint8
	// rejected is set once the event has used up Limits.Attempts.
	rejected bool

	first, due time.Time
	last       relay.Result
}

// blamed reports that the event has failed as it last did while others in its lane succeeded.
func (f *failure) blamed() bool { return f.blamedFor&(1<<f.last.Outcome) != 0 }

// fewAggregates is a set of aggregates that stops growing at aggregatesToBlameSink.
type fewAggregates [][2]string

func (few *fewAggregates) add(aggregateType, id string) {
	if key := [2]string{aggregateType, id}; len(*few) < aggregatesToBlameSink && !slices.Contains(*few, key) {
		*few = append(*few, key)
	}
}

func (h *History) lane(key relay.Lane) *laneHistory {
	if h.lanes[key] == nil {
		if h.lanes == nil {
			h.lanes = map[relay.Lane]*laneHistory{}
		}
		h.lanes[key] = &laneHistory{}
	}
	return h.lanes[key]
}

// failureOf returns nil for an event that has not failed.
func (h *History) failureOf(event *relay.Event) *failure {
	if f := h.events[event.ID]; f != nil && f.aggregateID == event.AggregateID && f.sequence == event.Sequence {
		return f
	}
	return nil
}

// newFailure copies the event's texts, which may share their memory with a whole batch.
func (h *History) newFailure(now time.Time, event *relay.Event, call uint64) *failure {
	f := &failure{aggregateID: strings.Clone(event.AggregateID), sequence: strings.Clone(event.Sequence), evidenceFrom: call, first: now}
	if h.events == nil {
		h.events = map[string]*failure{}
	}
	if len(h.events) < mostRemembered {
		h.events[strings.Clone(event.ID)] = f
	}
	return f
}

// Forget drops the failures of an event that will not be sent again.
func (h *History) Forget(event *relay.Event) {
	if h.failureOf(event) != nil {
		delete(h.events, event.ID)
	}
}

func (h *History) recordSuccess(lane *laneHistory, call uint64) {
	h.succeeded = max(h.succeeded, call)
	h.lastWorking = lane
	h.failed = nil
	h.suspects = nil
	h.firstSuspect = ""
	*lane = laneHistory{
		succeeded: max(lane.succeeded, call), usedAt: lane.usedAt, retriedAt: lane.retriedAt, newestFirst: lane.newestFirst, turn: lane.turn,
	}
}

// LastSuccess changes with each success of a later call.
func (h *History) LastSuccess() uint64 { return h.succeeded }

// SinkIsDown reports that the sink as a whole has asked for a wait, or that several aggregates
// have failed and nothing has succeeded since. It is false if one or two aggregates are all that could be tried.
func (h *History) SinkIsDown() bool {
	return len(h.suspects) >= aggregatesToBlameSink && !h.trustsAnotherLane() || h.askedToWait("")
}

// Unexplained reports that something has failed since the last success, with no event or lane to blame.
func (h *History) Unexplained() bool { return len(h.suspects) > 0 && !h.trustsAnotherLane() }

// LoneSuspect returns the ID of an event that may be all that is failing, because there was hardly any other to try. It is otherwise empty.
func (h *History) LoneSuspect() string {
	if !h.Unexplained() || h.SinkIsDown() {
		return ""
	}
	return h.firstSuspect
}

// trustsAnotherLane reports that the lane of the last success has not failed since. It may only have had nothing to send.
func (h *History) trustsAnotherLane() bool {
	return h.lastWorking != nil && h.lastWorking.failingFrom == 0
}

// DoubtIdleLanes stops taking the lane of the last success to work, until there is another success.
func (h *History) DoubtIdleLanes() { h.lastWorking = nil }

// HasIdleLane reports that some lane has not failed since its last success.
func (h *History) HasIdleLane() bool {
	for _, lane := range h.lanes {
		if lane.succeeded != 0 && lane.failingFrom == 0 {
			return true
		}
	}
	return false
}

// laneIsBlamed reports that a lane is failing and the rest of the sink is not known to be.
func (h *History) laneIsBlamed(key relay.Lane, lane *laneHistory) bool {
	asksAlone := key.Destination != "" && h.askedToWait(key.Destination) && !h.SinkIsDown()
	return asksAlone || h.outlived(lane) || lane.failingFrom != 0 && h.trustsAnotherLane()
}

// outlived reports that a call has succeeded which began after a lane had started to fail.
func (h *History) outlived(lane *laneHistory) bool {
	return lane.failingFrom != 0 && h.succeeded > lane.failingFrom
}

// LaneWorks reports that a lane has delivered something, and has not gone down since.
func (h *History) LaneWorks(key relay.Lane) bool {
	lane := h.lanes[key]
	return lane != nil && lane.succeeded != 0 && !lane.down && !h.askedToWait(key.Destination)
}

// DownLanes returns the lanes that are down, in no order.
func (h *History) DownLanes() (lanes []relay.Lane) {
	for key, lane := range h.lanes {
		if lane.down {
			lanes = append(lanes, key)
		}
	}
	return lanes
}

// RetryAfter returns the end of the wait that a destination has asked for, or zero.
func (h *History) RetryAfter(destination string) time.Time { return h.retryAfter[destination] }

// LastRetryAfter returns when the last of all those waits ends, or zero.
func (h *History) LastRetryAfter() (last time.Time) {
	for _, until := range h.retryAfter {
		if until.After(last) {
			last = until
		}
	}
	return last
}

func (h *History) askedToWait(destination string) bool { return !h.retryAfter[destination].IsZero() }

func (h *History) askToWait(destination string, until time.Time) {
	if h.retryAfter == nil {
		h.retryAfter = map[string]time.Time{}
	}
	if until.After(h.retryAfter[destination]) {
		h.retryAfter[destination] = until
	}
	if h.firstRetryAfter.IsZero() || until.Before(h.firstRetryAfter) {
		h.firstRetryAfter = until
	}
}

// endWaits ends those that are over by a time.
func (h *History) endWaits(now time.Time) {
	waits := h.retryAfter
	h.retryAfter = nil
	h.firstRetryAfter = time.Time{}
	for destination, until := range waits {
		if until.After(now) {
			h.askToWait(destination, until)
		}
	}
}

// forgetOld keeps the lanes that a window has.
func (h *History) forgetOld(now time.Time, inUse map[relay.Lane]*lane) {
	if h.lastWorking != nil && now.Sub(h.lastWorking.usedAt) > trustIdleFor {
		h.lastWorking = nil
	}
	maps.DeleteFunc(h.events, func(_ string, f *failure) bool { return now.Sub(f.due) > rememberFor })
	maps.DeleteFunc(h.lanes, func(key relay.Lane, lane *laneHistory) bool {
		return inUse[key] == nil && now.Sub(lane.usedAt) > rememberFor
	})
}
