package route_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// fault is named as the summary counts it.
type fault string

const (
	// These strike one step, request or event.
	crash        fault = "crashes"
	freeze       fault = "freezes"
	refusal      fault = "requests refused"
	lostRequest  fault = "requests lost"
	lostReply    fault = "replies lost"
	slowRequest  fault = "requests slowed"
	lateRequest  fault = "requests landed after their error"
	tornWrite    fault = "state writes torn"
	failedEvent  fault = "events failed within a call"
	brokenWriter fault = "writers broken or misconfigured"
	// These are in the script.
	poison          fault = "events poisoned"
	stubbornEvent   fault = "events that kept failing"
	deadLane        fault = "lanes that kept failing"
	deadTarget      fault = "targets that kept failing"
	outage          fault = "outages"
	databaseRestart fault = "database restarts"
	cleanStop       fault = "clean stops"
	pause           fault = "pauses"
	skip            fault = "parked events skipped"
	reload          fault = "reloads"
)

var (
	// mildFaults leave no outcome unknown, so they are no excuse for a repeat.
	mildFaults = []fault{failedEvent, poison, stubbornEvent, deadLane, deadTarget, cleanStop, pause, skip, reload}
	allFaults  = append([]fault{crash, freeze, refusal, lostRequest, lostReply, slowRequest, lateRequest, tornWrite, brokenWriter, outage, databaseRestart}, mildFaults...)
)

func names(faults []fault) (all []string) {
	for _, f := range faults {
		all = append(all, string(f))
	}
	return all
}

const (
	scriptSteps = 40
	// patience is how long a route may take to get well once it is let.
	patience = 5 * time.Minute
)

// sim is one seed's run: two instances of a route, and a script of commits and faults.
type sim struct {
	*world
	seed  uint64
	began time.Time
	// script is drawn from by one goroutine, and in the same way whatever the instances do.
	script *rand.Rand
	// target takes the dead letters.
	target *world
	// removing is set if the source keeps track by removing events.
	removing, barriers, mild bool
	// scattered spreads each aggregate over a serial sink's lanes, as a topic named after the event's type does.
	scattered                bool
	aggregates, destinations int
	// probes is set if a sink with transactions can tell that a lane is down.
	probes     bool
	background sync.WaitGroup

	// turn guards the rest, and makes a request to a model and its checks one step. Nothing sleeps with it.
	turn sync.Mutex
	// odds has each fault that is on. It strikes one time in so many.
	odds      map[fault]int
	processes [2]*process
	outages   []blockage
	// eventFaults are what the sink answers for an event, every time.
	eventFaults map[string]error
	// laneFault, unless it is nil, is the answer for all events of deadLane, and targetFault for all dead letters.
	deadLane               relay.Lane
	laneFault, targetFault error
	over                   bool
	ledger
	trace  []line
	counts map[string]int
	// verdict is the first thing that was wrong.
	verdict string
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// upTo is exact to the nanosecond, so that two things seldom fall due together.
func upTo(random *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(most)))
}

func newSim(w *world, seed uint64) *sim {
	random := rand.New(rand.NewPCG(seed, 0))
	s := &sim{
		world: w, seed: seed, began: time.Now(), script: random, target: newWorld(w.t, "target"), ledger: newLedger(),
		odds: map[fault]int{}, eventFaults: map[string]error{}, counts: map[string]int{},
		removing: random.IntN(4) == 0, barriers: random.IntN(6) == 0, mild: random.IntN(6) == 0, aggregates: oneOf(random, 1, 3, 6, 12),
		scattered: random.IntN(3) == 0, destinations: oneOf(random, 1, 1, 3), probes: random.IntN(2) == 0,
	}
	s.handledAt = s.began
	s.configure()
	// With every fault on at once, a route would seldom get far enough for the rare ones to matter.
	for _, f := range allFaults {
		if odds := oneOf(random, 6, 20, 60); random.IntN(2) == 0 && (!s.mild || slices.Contains(mildFaults, f)) {
			s.odds[f] = odds
		}
	}
	s.odds[tornWrite] = min(s.odds[tornWrite], 3)                                               // Few writes have parts.
	s.odds[deadLane], s.odds[deadTarget] = min(s.odds[deadLane], 3), min(s.odds[deadTarget], 2) // These strike once at most.
	s.note("", "%+v, transactions %t, removing %t, on_reject %s, lease %s, %+v", s.limits, s.transactions != nil, s.removing, s.config.OnReject, s.config.LeaseTTL, s.config.Tuning)
	s.note("", "odds: %v", maps.Clone(s.odds))
	s.breakDestinations()
	return s
}

func (s *sim) configure() {
	random, c := s.script, &s.config
	for _, sink := range []*world{s.world, s.target} {
		sink.limits.Events, sink.limits.Serial, sink.onEvent = oneOf(random, 1, 3, 10), random.IntN(2) == 0, s.answerOf(sink)
	}
	if random.IntN(3) == 0 {
		s.transactions = &modelTransactions{}
	}
	c.LeaseTTL, c.OnReject = oneOf(random, time.Second, 3*time.Second, 10*time.Second), oneOf(random, route.Park, route.Park, route.Park, route.Halt, route.DeadLetter)
	c.InFlight, c.Buffer, c.Rate = oneOf(random, 1, 2, 8), oneOf(random, 2000, 8000, 1<<20), oneOf(random, 0, 0, 0, 50)
	c.Timeout, c.MaxAttempts = oneOf(random, time.Second, 5*time.Second, 30*time.Second), oneOf(random, 2, 20)
	c.Backoff = backoff.Policy{Base: 50 * time.Millisecond, Max: 2 * time.Second}
	c.Breaker = resilience.BreakerSettings{MinCalls: oneOf(random, 2, 10), FailurePercent: oneOf(random, 50, 90), OpenFor: time.Second}
	c.Parked.Events, c.Parked.RetryEvery = oneOf(random, 4, 1000, 1000, 1000), oneOf(random, time.Second, 5*time.Second)
	c.Parked.DeferredBytes = oneOf(random, 1000, 1<<30, 1<<30, 1<<30)
	if c.OnReject == route.DeadLetter {
		c.TTL = oneOf(random, 0, 3*time.Second)
	}
}

// run lets the faults loose, and then takes them away in two steps: all but those of events, lanes and the target, and those.
func (s *sim) run() {
	for slot := range s.processes {
		s.background.Go(func() { s.keepRunning(slot) })
	}
	pace := oneOf(s.script, 50*time.Millisecond, 300*time.Millisecond, time.Second)
	for range scriptSteps {
		time.Sleep(upTo(s.script, pace))
		s.locked(s.act)
	}
	s.locked(func() {
		s.note("", "the faults stop")
		clear(s.odds)
		s.handledAt = time.Now()
		// A resume closes the breaker, which otherwise has to close by itself.
		if s.outages = nil; s.notes[state.Breaker] == state.Paused {
			s.notes[state.Breaker] = "resumed at last"
		}
	})
	if s.mustContain() {
		s.await("a failure holds up other aggregates", livenessPatience, s.heldUp)
	}
	if s.script.IntN(8) == 0 {
		s.watchTruth()
	}
	s.locked(func() {
		s.note("", "every event is repaired")
		clear(s.eventFaults)
		s.laneFault, s.targetFault = nil, nil
	})
	s.await("it does not converge", patience, s.unfinished)
	s.locked(func() {
		s.over = true
		for _, p := range s.processes {
			p.stop()
		}
		s.counts["simulated seconds"] = int(time.Since(s.began).Seconds())
	})
	s.background.Wait()
	pass(time.Minute) // A call may have been abandoned while it was frozen.
	s.judgeHistory()
}

func (s *sim) locked(work func()) {
	s.turn.Lock()
	defer s.turn.Unlock()
	work()
}

// await takes a function that says what is still missing.
func (s *sim) await(complaint string, patience time.Duration, missing func() string) {
	for waiting, deadline := true, time.Now().Add(patience); waiting; {
		time.Sleep(time.Second)
		s.locked(func() {
			s.checkMemory()
			s.checkTruth()
			what := missing()
			if what != "" && time.Now().After(deadline) {
				s.fail("%s: %s after %s", complaint, what, patience)
			}
			waiting = what != "" && s.verdict == ""
		})
	}
}

// act is one step of the script.
func (s *sim) act() {
	random := rand.New(rand.NewPCG(s.script.Uint64(), 0))
	for range oneOf(random, 0, 1, 1, 2, 5) {
		s.commitOne(random)
	}
	victim, length := oneOf(random, s.processes[:]...), upTo(random, oneOf(random, time.Second, 3*s.config.LeaseTTL))
	if s.strikes(random, outage) {
		b := blockage{peer: oneOf(random, sourcePeer, sinkPeer, sinkPeer, storePeer), slot: random.IntN(3) - 1, silent: random.IntN(2) == 0, until: time.Now().Add(length)}
		s.outages = append(s.outages, b)
		s.note("", "the %s is out for %s (silent %t, slot %d)", b.peer, length, b.silent, b.slot)
	}
	if s.strikes(random, databaseRestart) {
		s.lease.Epoch++
		s.note("", "the database restarts, which ends the term")
	}
	if s.strikes(random, cleanStop) && victim != nil {
		s.note(victim.name, "is told to stop")
		victim.stop()
	}
	if victim != nil && victim.route != nil && s.strikes(random, reload) {
		tuning := s.config.Tuning
		tuning.TTL, tuning.Rate = oneOf(random, 0, tuning.TTL), oneOf(random, 0, 10, 20)
		s.note(victim.name, "reloads with rate %d and ttl %s", tuning.Rate, tuning.TTL)
		victim.route.Tune(tuning)
	}
	s.operate(random)
	s.checkMemory()
}

func (s *sim) commitOne(random *rand.Rand) {
	number := len(s.events)
	id := string(rune('a'+random.IntN(s.aggregates))) + strconv.Itoa(number)
	s.commit(id)
	event := s.events[number]
	// Marks need not be in the order of delivery.
	event.Mark.Major, event.Sequence, event.Payload = random.Uint64N(2), fmt.Sprintf("%08d", number), []byte(id)
	event.Barrier = s.barriers && random.IntN(20) == 0
	if s.strikes(random, poison) {
		s.eventFaults[id] = oneOf(random, errPoison, errPoison, errNoLane, errTooLarge)
		s.poisoned[id] = true
	} else if s.strikes(random, stubbornEvent) {
		s.eventFaults[id] = lastingFault(random)
	}
	s.note("", "commit %s, barrier %t, fault %v", id, event.Barrier, s.eventFaults[id])
}

// operate does what an operator might.
func (s *sim) operate(random *rand.Rand) {
	fresh := strconv.Itoa(random.Int())
	if resume := random.IntN(4) == 0; resume && s.notes[state.Breaker] == state.Paused {
		s.notes[state.Breaker] = fresh
		s.note("", "resume")
	} else if s.strikes(random, pause) {
		s.notes[state.Breaker] = state.Paused
		s.note("", "pause")
	}
	if random.IntN(8) == 0 && len(s.eventFaults) > 0 {
		repaired := oneOf(random, slices.Sorted(maps.Keys(s.eventFaults))...)
		delete(s.eventFaults, repaired)
		if s.note("", "%s is repaired", repaired); random.IntN(2) == 0 {
			s.notes[state.Retry] = fresh
		}
	}
	if ordinals := s.parkedOrdinals(); len(ordinals) > 0 && s.strikes(random, skip) {
		ordinal := oneOf(random, ordinals[0], oneOf(random, ordinals...))
		delete(s.parked, ordinal)
		s.excused[s.parkedID[ordinal]], s.notes[state.Retry] = true, fresh
		s.note("", "skip %s", s.parkedID[ordinal])
	}
}

func (s *sim) strikes(random *rand.Rand, f fault) bool {
	odds := s.odds[f]
	if odds == 0 || random.IntN(odds) != 0 {
		return false
	}
	s.counts[string(f)]++
	return true
}
