package route_test

import "time"

const (
	// truthDelay is how long an event may fail to arrive before every instance has to list a problem. A request
	// that lands late may still depose a leader, whose calls then have their grace, before the next leader starts to count.
	truthDelay = 35 * time.Second
	// activeFor is how long a route counts as sending after the sink has accepted an event, which may be a repeat or not yet committed.
	activeFor = 1200 * time.Millisecond
	// truthWatch is how long some seeds leave a lasting fault in place, to see that the problem stays listed.
	truthWatch = truthDelay + 15*time.Second
)

// checkTruth makes sure that no instance shows the route as healthy while an event is overdue.
// It leaves out an instance that has only just started or thawed, and a route that is working off a backlog.
func (s *sim) checkTruth() {
	s.takeArrivals()
	now := time.Now()
	if handled := len(s.arrived) + len(s.excused); handled != s.handled {
		s.handled, s.handledAt = handled, now
	}
	overdue := s.overdue(now)
	if overdue == "" || now.Sub(s.handledAt) < truthDelay || now.Sub(s.acceptedAt) < activeFor {
		return
	}
	for _, p := range s.processes {
		if p == nil || p.route == nil || p.dead || now.Sub(p.started) < truthDelay || now.Sub(p.thaws) < truthDelay {
			continue
		}
		if s.counts["problem lists checked"]++; len(p.route.Problems()) == 0 {
			s.fail("%s lists no problem, although %s has not arrived and nothing has for %s", p.name, overdue, now.Sub(s.handledAt))
		}
	}
}

// overdue names an event that was committed a while ago, and has neither arrived nor been dropped.
func (s *sim) overdue(now time.Time) string {
	for _, event := range s.events {
		if !s.arrived[event.ID] && !s.excused[event.ID] && now.Sub(event.Time) >= truthDelay {
			return event.ID
		}
	}
	return ""
}

// watchTruth lets the faults that are left go on for a while, or else makes a whole peer fail for as long.
func (s *sim) watchTruth() {
	until := time.Now().Add(truthWatch)
	s.locked(func() {
		if s.script.IntN(2) == 0 && !s.mild {
			b := blockage{peer: oneOf(s.script, sourcePeer, sinkPeer, storePeer), slot: -1, silent: s.script.IntN(2) == 0, until: until}
			s.outages = append(s.outages, b)
			s.note("", "the %s is out for %s (silent %t)", b.peer, truthWatch, b.silent)
			s.commitOne(s.script)
			s.handledAt = time.Now()
		}
	})
	s.await("", truthWatch+time.Second, func() string {
		if time.Now().Before(until) {
			return "the watch is not over"
		}
		return ""
	})
}
