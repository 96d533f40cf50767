package route

import (
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
)

// refusal is a Misconfigured result that no event and no destination explains yet. A wrong password gives
// the same result as one payload that a firewall blocks, so the route tries other events before it halts.
type refusal struct {
	// err is nil if there has been none since the last success.
	err error
	// confirmed is set once a lane that was down has refused a further event.
	confirmed bool
}

// takeRefusal takes a call that has ended in Misconfigured.
func (l *loop) takeRefusal(settled delivery.Settlement) {
	// A drain does not wait for an operator to repair one destination.
	if settled.EventsBlamed || settled.LaneBlamed && !l.session.draining {
		return
	}
	l.refusal.err = relay.Misconfigured.Wrap(settled.Failure.Err)
	call := settled.Call
	l.refusal.confirmed = l.refusal.confirmed || call.LaneWasDown && (call.Untried || l.session.writer.Limits().Serial)
}

// haltIfRefused halts the route once other events have been refused too, or there are none to try.
func (l *loop) haltIfRefused(now time.Time) {
	if l.refusal.err == nil || l.phase == stopping {
		return
	}
	down := l.route.history.SinkIsDown()
	if down && l.readAheadIsDue(now) {
		return
	}
	nothingToRead := l.phase != running || l.read.caughtUp || l.read.full && (down || l.deferredAreFull())
	if l.refusal.confirmed && down || nothingToRead && !l.window.HasUntried() {
		l.deferWaiting(now) // The session is too short for a tick.
		l.haltForSink(now, fmt.Errorf("%w%s", l.refusal.err, l.loneSuspectHint()))
	}
}

func (l *loop) haltForSink(now time.Time, err error) {
	r := l.route
	first := l.end.reason == notEnded
	l.stop(endedBy(err))
	r.haltedForSink = r.haltedForSink || first
	// The time that it took to try other events is no reason to test the sink less often.
	r.status.timeToHaltAgain = max(0, r.status.timeToHaltAgain-now.Sub(l.began))
}
