package route_test

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// ledger is what the checks remember. Numbers are places in the source, and strings are ids.
type ledger struct {
	// passed events have been settled by a stored checkpoint, and removed ones are gone from the source.
	passed, removed map[uint64]bool
	// arrived has the first so many of what the sink has.
	arrived                  map[string]bool
	arrivals, targetArrivals int
	// excused events were skipped or became dead letters, so their aggregates may go on without them.
	excused  map[string]bool
	failed   map[string]bool
	poisoned map[string]bool
	parkedID map[uint64]string // by ordinal
	// handled counts the events that had arrived or were excused at handledAt. That is also set when the faults change.
	handled   int
	handledAt time.Time
	// acceptedAt is when a call last had an event accepted.
	acceptedAt time.Time
	// listedStubs is what the leader last told its reader, and listedEpoch its term.
	listedStubs []relay.ParkedStub
	listedEpoch int64
}

func newLedger() ledger {
	return ledger{
		passed: map[uint64]bool{}, removed: map[uint64]bool{}, arrived: map[string]bool{},
		excused: map[string]bool{}, failed: map[string]bool{}, poisoned: map[string]bool{}, parkedID: map[uint64]string{},
	}
}

func (s *sim) fail(format string, arguments ...any) {
	if s.verdict == "" {
		s.verdict = fmt.Sprintf(format, arguments...)
	}
}

// original returns the event that was committed with an id.
func (s *sim) original(id string) *relay.Event {
	number, _ := strconv.Atoi(id[1:])
	return s.events[number]
}

// checkCall judges a call as it starts, and counts it as open.
func (s *sim) checkCall(w *simWriter, events []*relay.Event) {
	p := w.sink.p
	if w.calls++; p.dead {
		return
	}
	if s.lease.Holder != p.name || !time.Now().Before(s.expires) {
		s.fail("%s starts a call without the lease", p.name)
	}
	if w.calls > s.config.InFlight || len(events) > w.Limits().Events {
		s.fail("%s is over its limits, with %d calls and %d events in one", p.name, w.calls, len(events))
	}
	for _, event := range events {
		if w.busy[event.AggregateID] {
			s.fail("%s sends %s while an event of its aggregate could be overtaken", p.name, event.ID)
		}
		if was := s.original(event.ID); event.AggregateID != was.AggregateID || event.Sequence != was.Sequence || !bytes.Equal(event.Payload, was.Payload) {
			s.fail("%s has changed on its way, to %+v", event.ID, event)
		}
		if w.sink.world == s.target {
			s.checkDeadLetter(event)
		}
		w.busy[event.AggregateID] = !w.Limits().Serial
	}
	for _, event := range events {
		w.busy[event.AggregateID] = true
	}
}

// checkWrite judges the store after each write that it has taken.
func (s *sim) checkWrite(p *process, write relay.StoreWrite) {
	for _, parked := range write.Park {
		summary, err := state.Describe(parked)
		if err != nil {
			s.fail("%v", err)
		}
		s.parkedID[parked.Ordinal] = summary.ID
		s.counts["events parked"]++
		if summary.Deferred != nil {
			s.counts["events deferred"]++
		}
		s.note(p.name, "parks %s as number %d", summary.ID, parked.Ordinal)
	}
	for _, ordinal := range write.Unpark {
		s.counts["events unparked"]++
		s.note(p.name, "unparks %s", s.parkedID[ordinal])
	}
	if c := write.Checkpoint; c != nil {
		s.note(p.name, storedLine, c.Position, c.Settled, c.LastParked, c.Pending != nil)
		if !slices.IsSortedFunc(c.Settled, relay.Mark.Compare) {
			s.fail("the settled events are not in ascending order")
		}
	}
	if write.Checkpoint != nil || len(write.Park)+len(write.Unpark) > 0 {
		s.checkCheckpoint()
	}
}

// checkCheckpoint makes sure that a crash at this moment would lose nothing and undo nothing.
func (s *sim) checkCheckpoint() {
	s.takeArrivals()
	parked, passed := s.parkedNow(), make([]bool, len(s.events))
	for _, mark := range s.stored.Settled {
		passed[mark.Minor] = true
	}
	position := index(s.stored.Position)
	for i, event := range s.events {
		switch number := uint64(i); {
		case passed[i] || s.removing && s.removed[number] || !s.removing && i < position:
			if s.passed[number] = true; !s.arrived[event.ID] && !s.excused[event.ID] && !parked[event.ID] {
				s.fail("the checkpoint has passed %s, which is neither delivered nor parked", event.ID)
			}
		case s.passed[number]:
			s.fail("the checkpoint has gone back before %s", event.ID)
		}
	}
}

// checkParkedStubs makes sure that the leader tells its reader of every stub that is stored and counts.
func (s *sim) checkParkedStubs(p *process, listed []relay.ParkedStub) {
	if p.dead || s.lease.Holder != p.name || s.lease.Epoch != p.epoch {
		return
	}
	s.listedStubs = listed
	s.listedEpoch = p.epoch
	s.counts["stubs listed to a reader"] += len(listed)
	for _, ordinal := range s.parkedOrdinals() {
		ref := s.parked[ordinal].Ref
		isListed := slices.ContainsFunc(listed, func(stub relay.ParkedStub) bool {
			return stub.Ordinal == ordinal && stub.Ref == ref && stub.ID == s.parkedID[ordinal] && stub.Event.Ref() == ref
		})
		if ref != "" && !isListed {
			s.fail("%s does not tell its reader of the parked stub %s", p.name, s.parkedID[ordinal])
		}
	}
}

func (s *sim) takeArrivals() {
	for ; s.arrivals < len(s.sent); s.arrivals++ {
		s.arrived[s.sent[s.arrivals]] = true
	}
	for ; s.targetArrivals < len(s.target.sent); s.targetArrivals++ {
		s.excused[s.target.sent[s.targetArrivals]] = true
		s.counts["dead letters"]++
	}
}

// parkedOrdinals lists those that count.
func (s *sim) parkedOrdinals() []uint64 {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.parked)), func(ordinal uint64) bool { return ordinal > s.stored.LastParked })
}

func (s *sim) parkedNow() map[string]bool {
	ids := make(map[string]bool, len(s.parked))
	for ordinal := range s.parked {
		if ordinal <= s.stored.LastParked {
			ids[s.parkedID[ordinal]] = true
		}
	}
	return ids
}

// unfinished says what keeps the stored state from being that of a route with nothing left to do.
func (s *sim) unfinished() string {
	switch parked := s.parkedOrdinals(); {
	case len(s.passed) < len(s.events):
		return fmt.Sprintf("%d of %d events are checkpointed", len(s.passed), len(s.events))
	case len(parked) > 0:
		return s.parkedID[parked[0]] + " is parked"
	case s.stored.Pending != nil || len(s.stored.Settled) > 0:
		return "the checkpoint is not at the end"
	case s.listedEpoch == s.lease.Epoch && len(s.listedStubs) > 0:
		return "the reader has not been told that the stub " + s.listedStubs[0].ID + " is gone"
	}
	return ""
}

func (s *sim) judgeHistory() {
	s.takeArrivals()
	report := s.history(s.excused)
	if err := report.Err(); err != nil && (report.Committed > 0 || len(s.excused) == 0) {
		s.fail("history: %v", err)
	}
	if report.Repeated > 0 && s.transactions != nil {
		s.fail("a repeat in spite of transactions: %s", report)
	}
	if report.Repeated > 0 && s.mild {
		s.fail("a repeat though every stop was clean: %s", report)
	}
	s.checkBarriers()
	s.counts["events"], s.counts["repeats"] = len(s.events), report.Repeated
}

// checkBarriers makes sure that no first delivery crosses a barrier.
func (s *sim) checkBarriers() {
	seen := map[string]bool{}
	var latest, barrier *relay.Event
	for _, id := range s.sent {
		if seen[id] || s.excused[id] {
			continue
		}
		seen[id] = true
		event := s.original(id)
		if barrier != nil && event.Sequence < barrier.Sequence {
			s.fail("%s arrived after the barrier %s", id, barrier.ID)
		}
		if latest == nil || latest.Sequence < event.Sequence {
			latest = event
		}
		if event.Barrier {
			if barrier = event; latest != event {
				s.fail("%s arrived before the barrier %s", latest.ID, id)
			}
		}
	}
}
