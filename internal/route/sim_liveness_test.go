package route_test

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

// livenessPatience is how long the healthy aggregates may take. If the first buffers hold only events
// that fail, the sink seems to be down, and the route reads one more buffer every two minutes at worst.
const livenessPatience = 45 * time.Minute

// errHangs is the fault of an event or a lane for which the sink never answers.
var errHangs = errors.New("it hangs")

// lastingFault draws a way to fail for good that is no rejection.
func lastingFault(random *rand.Rand) error {
	return oneOf(random, errDown, errDown, errHangs, relay.Throttled.Wrap(errDown), relay.Throttled.Wrap(comeBackIn(time.Second)),
		relay.Misconfigured.Wrap(errDown), relay.Broken.Wrap(errDown))
}

// breakDestinations picks what fails from the start until every event is repaired.
func (s *sim) breakDestinations() {
	if s.strikes(s.script, deadLane) {
		s.deadLane = s.laneOf(&relay.Event{AggregateID: "a"})
		s.laneFault = lastingFault(s.script)
		s.note("", "lane %v fails with %v", s.deadLane, s.laneFault)
	}
	if s.config.OnReject == route.DeadLetter && s.strikes(s.script, deadTarget) {
		s.targetFault = lastingFault(s.script)
		s.note("", "the target fails with %v", s.targetFault)
	}
}

// laneOf is the lane in the sink.
func (s *sim) laneOf(event *relay.Event) (lane relay.Lane) {
	if s.destinations > 1 {
		lane.Destination = "d" + strconv.Itoa(int(event.AggregateID[0])%s.destinations)
	}
	switch {
	case s.limits.Serial && s.scattered:
		lane.Partition = int32(event.Mark.Major)
	case s.limits.Serial:
		lane.Partition = int32(event.AggregateID[0] % 2)
	}
	return lane
}

// faultOf is what a sink or the target answers for an event every time, or nil.
func (s *sim) faultOf(sink *world, event *relay.Event) error {
	original := s.original(event.ID)
	switch {
	case sink == s.target && s.targetFault != nil:
		return s.targetFault
	case sink == s.world && s.laneFault != nil && s.laneOf(original) == s.deadLane:
		return s.laneFault
	case sink == s.world || original.Mark.Minor%2 == 0: // The target fails half of what the sink does.
		return s.eventFaults[event.ID]
	}
	return nil
}

// mustContain reports whether the seed's settings promise that a failure holds up only its own aggregates.
func (s *sim) mustContain() bool {
	return s.config.OnReject != route.Halt && s.config.Parked.Events > len(s.events) && s.config.Parked.DeferredBytes > 1<<20 && !s.barriers
}

// heldUp names an event that is not delivered, though no failing one is before it in its aggregate.
func (s *sim) heldUp() string {
	s.takeArrivals()
	blocked, parked := map[string]bool{}, s.parkedNow()
	for _, event := range s.events {
		// A dead letter whose transaction was aborted is read again, and may then wait for its lane.
		pendingAgain := s.faultOf(s.world, event) != nil && (!s.passed[event.Mark.Minor] || parked[event.ID])
		if s.arrived[event.ID] || s.excused[event.ID] && !pendingAgain {
			continue
		}
		// An event that has expired has to go to the target.
		waitsForTarget := s.config.TTL > 0 && s.faultOf(s.target, event) != nil
		// An event that was rejected before it was repaired may still be on its way there.
		waitsForTarget = waitsForTarget || s.failed[event.ID] && s.targetFault != nil
		if s.faultOf(s.world, event) != nil || waitsForTarget {
			blocked[event.AggregateID] = true
		}
		if !blocked[event.AggregateID] {
			return event.ID + " is not delivered"
		}
	}
	return ""
}

// checkMemory bounds the events that each process holds. Besides the buffer, it has events on their way back from the store.
func (s *sim) checkMemory() {
	for _, p := range s.processes {
		if p == nil || p.route == nil {
			continue
		}
		if held := p.route.Stats().Bulkhead.BufferBytes; held > 3*s.config.Buffer {
			s.fail("%s holds %d bytes of events, with a buffer of %d", p.name, held, s.config.Buffer)
		}
	}
}

// checkDeadLetter makes sure that an event is no dead letter for the fault of its lane.
func (s *sim) checkDeadLetter(event *relay.Event) {
	expired := s.config.TTL > 0 && time.Since(event.Time) > s.config.TTL
	switch {
	case expired:
	case !s.failed[event.ID]:
		s.fail("%s is a dead letter, but has neither failed nor expired", event.ID)
	case s.laneFault != nil && s.laneOf(s.original(event.ID)) == s.deadLane && !s.poisoned[event.ID]:
		s.fail("%s is a dead letter, although its whole lane is failing", event.ID)
	}
}
