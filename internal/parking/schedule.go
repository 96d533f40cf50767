package parking

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

const (
	// mostReady bounds the aggregates that wait for a load, so that no large group keeps the others waiting.
	mostReady = 2000
	// mostPerWakeForTarget is lower, because a dead-letter target is often slow.
	mostPerWakeForTarget = 200
	// mostTrials bounds the probes that are out, and separately the retries of aggregates that have a time of their own.
	mostTrials            = 100
	mostWakesBeforeProbes = 10
	// probeEvery is the least time between two probes of one group.
	probeEvery = time.Second
)

// Wait says when a deferred aggregate is tried again: at RetryAt if that is set, and otherwise when its lane or the target works.
type Wait struct {
	state.Wait
	RetryAt time.Time
}

// Availability is what the caller knows of a lane or of the dead-letter target.
type Availability uint8

// For an Unknown one, the index retries one event at a time.
const (
	Unavailable Availability = iota
	Unknown
	Available
)

// schedule has the queues whose turn is to come. A queue is in one of its lists at most.
type schedule struct {
	// asked has the aggregates that are to be retried, whatever is known of their lanes.
	asked []*queue
	// groups and timers have the deferred ones. groupOrder lists the groups, and timers is in order of time.
	groups     map[state.Wait]*group
	groupOrder []*group
	timers     []timer
	// Of the active queues, the ready ones wait for a load, and the blocked ones for their aggregate to leave the window.
	// Those in awaitingRoom are ready once other events that may fail have left it.
	ready, blocked, awaitingRoom []*queue

	active, activeParked int
	probes, timedTrials  int
	// rotation is the share of each list that goes to its back.
	rotation float64
	// wakesBeforeProbes lets other retries go first in some terms.
	wakesBeforeProbes int
}

// turn is a queue's part in the schedule.
type turn struct {
	// A queue is active from when its turn comes until it is empty or a retry fails.
	active bool
	// waits is set while the queue is in a group or has a timer.
	waits bool
	// hasWaited is set once a parked aggregate has been in a group.
	hasWaited bool
	// retryAsked is set for a parked aggregate from RetryParked until its first event is loaded.
	retryAsked bool
	// trial is set until the first retry of a turn has ended, if that is likely to fail.
	trial *trial
	// nextWait is set once a retry has been deferred, until the rest of its events have left the window.
	nextWait *Wait
}

// trial is a probe of a group, or else the retry of an aggregate whose time has come.
type trial struct{ group *group }

// group has the aggregates that wait for the same lane, or for the dead-letter target.
type group struct {
	waitsFor state.Wait
	queues   []*queue
	// open is set from a probe that succeeds until another aggregate is deferred.
	open bool
	// probe is the queue whose first event is out to test the lane, or nil. The next may start at probeAt.
	probe   *queue
	probeAt time.Time
}

type timer struct {
	due   time.Time
	queue *queue
}

// RetryParked gives every parked aggregate another try, the oldest first.
func (x *Index) RetryParked() {
	var added []*queue
	for _, q := range x.queues {
		if q.hold.Deferred || q.retryAsked || q.waits {
			continue
		}
		q.retryAsked = true
		if !q.active {
			added = append(added, q)
		}
	}
	slices.SortFunc(added, byAge)
	x.asked = append(x.asked, rotated(added, x.rotation)...)
}

// Rotate makes the retries begin at another place for each number of attempts. Otherwise
// an event whose failure ends the term would be the first, and so the only one, in every term.
func (x *Index) Rotate(attempts int) {
	if attempts == 0 {
		return
	}
	random := rand.New(rand.NewPCG(uint64(attempts), 0))
	x.rotation = random.Float64()
	x.wakesBeforeProbes = random.IntN(mostWakesBeforeProbes)
	x.groupOrder = rotated(x.groupOrder, random.Float64())
	for _, g := range x.groupOrder {
		g.queues = rotated(g.queues, x.rotation)
	}
}

func rotated[T any](list []T, share float64) []T {
	at := int(share * float64(len(list)))
	return slices.Concat(list[at:], list[:at])
}

// RetryDeferred gives every deferred aggregate its turn now.
func (x *Index) RetryDeferred() {
	for _, g := range x.groupOrder {
		x.asked = append(x.asked, g.queues...)
		g.queues = nil
	}
	for i := range x.timers {
		x.timers[i].due = time.Time{}
	}
}

// Retrying reports whether the retry of any parked aggregate is due or under way.
func (x *Index) Retrying() bool {
	return len(x.asked) > 0 || x.activeParked > 0 || x.mayHaveSkips || x.load != nil && x.load.Recount != nil
}

// ParkedAwaitLane reports whether the retry of any parked aggregate waits for its lane. It looks at every aggregate.
func (x *Index) ParkedAwaitLane() bool {
	for _, q := range x.queues {
		if q.waits && !q.hold.Deferred {
			return true
		}
	}
	return false
}

// WaitsForTarget reports whether any aggregate is deferred until the dead-letter target works.
func (x *Index) WaitsForTarget() bool { return x.groups[state.Wait{Target: true}] != nil }

// AwaitedLanes returns those for which stored events wait.
func (x *Index) AwaitedLanes() (lanes []relay.Lane) {
	for _, g := range x.groupOrder {
		if !g.waitsFor.Target {
			lanes = append(lanes, g.waitsFor.Lane())
		}
	}
	return lanes
}

// startWait returns the group that the queue has joined, or nil if it has a timer.
func (x *Index) startWait(q *queue, wait Wait) *group {
	q.waits = true
	x.deferralReason = cmp.Or(state.Abridge(wait.Reason), x.deferralReason)
	if !wait.RetryAt.IsZero() {
		at, _ := slices.BinarySearchFunc(x.timers, wait.RetryAt, func(t timer, due time.Time) int { return cmp.Or(t.due.Compare(due), -1) })
		x.timers = slices.Insert(x.timers, at, timer{wait.RetryAt, q})
		return nil
	}
	key := wait.Wait
	key.Reason = ""
	g := x.groups[key]
	if g == nil {
		g = &group{waitsFor: key}
		x.groups[key] = g
		x.groupOrder = append(x.groupOrder, g)
	}
	g.queues = append(g.queues, q)
	g.open = false
	return g
}

// Wake starts the turns that may start now. The caller calls it a few times a second, and after each load.
func (x *Index) Wake(now time.Time, availability func(state.Wait) Availability) {
	x.scan.now = now
	x.ready = append(x.ready, x.blocked...)
	x.blocked = nil
	for len(x.timers) > 0 && !x.timers[0].due.After(now) && x.timedTrials < mostTrials {
		if x.activate(x.timers[0].queue, &trial{}) {
			x.timedTrials++
		}
		x.timers = x.timers[1:]
	}
	// A group that has had a probe goes to the back, so that each gets its turn.
	var open, probed, others []*group
	for _, g := range x.groupOrder {
		if len(g.queues) == 0 && g.probe == nil {
			delete(x.groups, g.waitsFor)
			continue
		}
		switch known := availability(g.waitsFor); {
		case known == Available, known == Unknown && g.open:
			open = append(open, g)
		case known == Unknown && g.probe == nil && !now.Before(g.probeAt) && x.probes < mostTrials && x.wakesBeforeProbes == 0:
			x.probe(g, now)
			probed = append(probed, g)
			continue
		}
		others = append(others, g)
	}
	x.groupOrder = slices.Concat(others, probed)
	x.wakesBeforeProbes = max(0, x.wakesBeforeProbes-1)

	room := mostReady - len(x.ready)
	if room <= 0 {
		return
	}
	share := max(1, room/(len(open)+1))
	x.asked = x.activateFirst(x.asked, min(share, max(0, mostReady-len(x.awaitingRoom))))
	for _, g := range open {
		if g.waitsFor.Target {
			g.queues = x.activateFirst(g.queues, min(share, mostPerWakeForTarget))
		} else {
			g.queues = x.activateFirst(g.queues, share)
		}
	}
}

func (x *Index) probe(g *group, now time.Time) {
	for g.probe == nil && len(g.queues) > 0 {
		if x.activate(g.queues[0], &trial{group: g}) {
			g.probe = g.queues[0]
		}
		g.queues = g.queues[1:]
	}
	if g.probe != nil {
		g.probeAt = now.Add(probeEvery)
		x.probes++
	}
}

// activateFirst returns the rest of the list.
func (x *Index) activateFirst(list []*queue, most int) []*queue {
	taken := list[:min(most, len(list))]
	for _, q := range taken {
		x.activate(q, nil)
	}
	clear(taken)
	return list[len(taken):]
}

// activate reports false for a queue that has been deleted.
func (x *Index) activate(q *queue, first *trial) bool {
	if q.events == 0 {
		return false
	}
	q.active = true
	q.waits = false
	q.trial = first
	x.active++
	if !q.hold.Deferred {
		x.activeParked++
	}
	x.ready = append(x.ready, q)
	return true
}

func (x *Index) deactivate(q *queue) {
	if !q.active {
		return
	}
	q.active = false
	x.active--
	if !q.hold.Deferred {
		x.activeParked--
	}
	delete(x.scan.covered, q)
	if len(q.listed) > listedAtRest {
		x.setListed(q, slices.Clone(q.listed[:listedAtRest]))
		q.listedTo = q.listed[listedAtRest-1].ordinal
		q.missedScan = x.scan.number
	}
}

// endTrial takes whether the trial's event has left the store.
func (x *Index) endTrial(q *queue, passed bool) {
	switch ended := q.trial; {
	case ended == nil:
	case ended.group == nil:
		x.timedTrials--
	default:
		x.probes--
		ended.group.probe = nil
		ended.group.open = passed
	}
	q.trial = nil
}

// continueTurn follows each change that may have left an active queue with no event in the window.
func (x *Index) continueTurn(q *queue) {
	if q.inWindow > 0 || q.events == 0 {
		return
	}
	wait := q.nextWait
	q.nextWait = nil
	if q.trial != nil && q.trial.group != nil && wait == nil {
		q.trial.group.probeAt = time.Time{} // An event that is rejected says nothing of its lane.
	}
	x.endTrial(q, !q.hold.Retried)
	switch {
	case wait != nil:
		q.retryAsked = false
		x.deactivate(q)
		// A parked aggregate joins its group anew in each term, and at the back it might never be the probe.
		if g := x.startWait(q, *wait); g != nil && !q.hold.Deferred && !q.hasWaited {
			q.hasWaited = true
			last := len(g.queues) - 1
			g.queues[0], g.queues[last] = g.queues[last], g.queues[0]
		}
	case !q.hold.Retried, q.retryAsked:
		x.ready = append(x.ready, q)
	default:
		x.deactivate(q)
	}
}
