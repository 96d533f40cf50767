package route

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

const (
	// deferEvery bounds how often failed calls make the loop look for aggregates to defer. It also looks at each tick.
	deferEvery = 50 * time.Millisecond
	// letterPatience is how long a dead letter may wait before it is deferred to make room.
	letterPatience = 2 * time.Second
	// mostLettersAhead is how many dead letters may wait before no more are brought back from the store.
	mostLettersAhead = 100
	// readAheadDoublings is how many times the wait between two steps of a readAhead doubles. The first wait is backoff.max.
	readAheadDoublings = 6
)

var errTargetIsBehind = errors.New("it takes dead letters more slowly than they come")

// readAhead paces a route whose sink seems to be down as a whole. The source keeps the events meanwhile. But the events in
// the buffer may be all that is failing, so now and then the route defers them and reads one more buffer.
type readAhead struct {
	// next is when the next step may be taken. It is zero until the sink is down.
	next  time.Time
	steps int
	// deferredBytes is the size of the deferred events at the last step, or else at the sink's last success, which is lastSuccess.
	deferredBytes int
	lastSuccess   uint64
	// begun is set once those two have been filled in.
	begun bool
}

// longWait is how long an aggregate may wait in memory. Until it is deferred, the source has to keep all later events.
func (t *Tuning) longWait() time.Duration { return 2 * t.Backoff.Max }

// loneWait is longWait for an event that fails with nothing else to try. That is usually a short outage, which needs no deferring.
func (t *Tuning) loneWait() time.Duration { return max(t.longWait(), time.Minute) }

// deferWaiting moves aggregates that wait to the store, if they would otherwise hold up the others.
func (l *loop) deferWaiting(now time.Time) {
	r := l.route
	l.deferredAt = now
	scope := ordering.ParkedRetries
	letters, waited := l.deadLetters.Waiting(now)
	withdraw := l.phase == running && waited >= l.tuning.longWait()
	if success := r.history.LastSuccess(); success != r.readAhead.lastSuccess || !r.readAhead.begun {
		r.readAhead = readAhead{deferredBytes: l.parked.Deferred().Bytes, lastSuccess: success, begun: true}
	} else if l.deferredSinceLastStep() > l.tuning.Buffer {
		r.history.DoubtIdleLanes()
	}
	switch {
	case l.phase != running:
	case !r.history.SinkIsDown():
		scope = ordering.LongWaits
		if l.window.Crowded(now) {
			scope = ordering.AllWaiting
			_, failure := l.deadLetters.Failure()
			// A letter from the store may be the one that tests the target, and deferring it would make no room.
			withdraw = withdraw || (waited >= letterPatience || failure != nil) && l.deadLetters.HasLive()
		}
	case r.readAhead.next.IsZero():
		r.readAhead.next = now.Add(l.tuning.Backoff.Max)
	case l.readAheadIsDue(now):
		scope = ordering.AllWaiting
		withdraw = true
		r.readAhead.steps++
		r.readAhead.next = now.Add(l.tuning.Backoff.Max << min(r.readAhead.steps, readAheadDoublings))
		defer func() { r.readAhead.deferredBytes = l.parked.Deferred().Bytes }()
	}
	l.window.Defer(now, scope)
	l.carryOutActions()
	if withdraw && letters > 0 {
		l.deadLetters.Withdraw(now)
		l.takeAnsweredLetters()
	}
}

func (l *loop) readAheadIsDue(now time.Time) bool {
	r := l.route
	if !l.read.full || r.readAhead.next.IsZero() || now.Before(r.readAhead.next) || !r.history.RetryAfter("").IsZero() {
		return false
	}
	mayFindOtherDestinations := l.window.NamesDestinations() && l.session.writer.Features().Destination == ""
	return mayFindOtherDestinations || r.history.HasIdleLane() || !l.window.HasUntried()
}

// deferredAreFull reports that the deferred events have reached a limit. Those that are in memory may still be deferred.
func (l *loop) deferredAreFull() bool {
	deferred := l.parked.Deferred()
	return deferred.Bytes >= l.tuning.Parked.DeferredBytes || deferred.Aggregates >= l.tuning.Parked.Aggregates
}

// hasReadAhead reports that the sink is down, and that a whole buffer has been deferred since the last step. Reading then
// waits. Otherwise every new event of an aggregate that is already deferred would go to the store.
func (l *loop) hasReadAhead() bool {
	r := l.route
	return !r.readAhead.next.IsZero() && r.history.SinkIsDown() && l.deferredSinceLastStep() > l.tuning.Buffer
}

func (l *loop) deferredSinceLastStep() int {
	return l.parked.Deferred().Bytes - l.route.readAhead.deferredBytes
}

// deferEvent moves an action's event to the store, or leaves it there if it was being retried.
func (l *loop) deferEvent(action ordering.Action, waitsFor state.Wait, reason error) {
	r := l.route
	now := time.Now()
	wait := parking.Wait{Wait: waitsFor, RetryAt: action.RetryAt}
	if reason != nil {
		wait.Reason = reason.Error()
	}
	if event := action.Item.Event; l.parked.IsRetry(event) {
		l.parked.KeepDeferred(event, wait, now)
	} else {
		l.parked.Defer(action.Item, wait, now)
		if r.status.due("deferred", time.Minute) {
			r.log.Warn("moving events that wait to the state store, so that others can go on; they come back by themselves", "reason", wait.Reason)
		}
	}
	l.window.Resolve(action)
}

// deferLetter ends the action of an event that has to wait for the dead-letter target.
func (l *loop) deferLetter(action ordering.Action, failure error) {
	name := l.route.config.DeadLetter.Name
	reason := fmt.Errorf("dead-letter target %s: %w", name, cmp.Or(failure, errTargetIsBehind))
	l.deferEvent(action, state.Wait{Target: true}, reason)
}

// wakeStored lets the stored aggregates whose turn has come be loaded.
func (l *loop) wakeStored(now time.Time) {
	l.parked.Wake(now, func(wait state.Wait) parking.Availability {
		if wait.Target {
			return l.targetAvailability(now)
		}
		return l.laneAvailability(now, wait.Lane())
	})
}

func (l *loop) laneAvailability(now time.Time, lane relay.Lane) parking.Availability {
	switch history := l.route.history; {
	case history.LaneWorks(lane):
		return parking.Available
	case history.RetryAfter(lane.Destination).After(now.Add(l.tuning.longWait())), l.window.IsBlocked(lane):
		return parking.Unavailable
	}
	return parking.Unknown
}

func (l *loop) targetAvailability(now time.Time) parking.Availability {
	letters, _ := l.deadLetters.Waiting(now)
	switch _, failure := l.deadLetters.Failure(); {
	case failure == nil && letters < mostLettersAhead:
		return parking.Available
	case letters == 0:
		return parking.Unknown
	}
	return parking.Unavailable
}
