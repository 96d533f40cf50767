package route

import (
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// destinationsListed is how many failing destinations a route's stats name.
const destinationsListed = 5

// showWaiting puts into the stats what waits for a retry, a destination or the dead-letter target.
func (l *loop) showWaiting(now time.Time) {
	failing := l.failing()
	var target routestats.TargetWait
	letters, _ := l.deadLetters.Waiting(now)
	if since, failure := l.deadLetters.Failure(); failure != nil && (letters > 0 || l.parked.WaitsForTarget()) {
		target = routestats.TargetWait{
			Name: l.route.config.DeadLetter.Name, Events: letters + l.awaiting.Target,
			Reason: state.Abridge(failure.Error()), Since: since,
		}
	}
	l.route.stats.Update(func(s *routestats.Stats) {
		s.Failing = failing
		s.Target = target
		s.Deferred.Full = l.deferredAreFull()
	})
}

func (l *loop) failing() routestats.Failing {
	trouble := l.window.Trouble(l.parked.Deferred().Events > 0, l.parked.AwaitedLanes())
	if trouble.Since.IsZero() {
		return routestats.Failing{}
	}
	failing := routestats.Failing{
		Blame: routestats.BlameEvents, Events: trouble.Events + l.awaiting.Lanes,
		Reason:    state.Abridge(fmt.Sprint(trouble.Last.Err)),
		Throttled: trouble.Last.Outcome == relay.Throttled, Since: trouble.Since, Until: l.route.history.LastRetryAfter(),
	}
	switch {
	case trouble.SinkBlamed:
		failing.Blame = routestats.BlameSink
		failing.SinkSince = trouble.SinkSince
		failing.Reason += l.loneSuspectHint()
	case len(trouble.Lanes) > 0:
		failing.Blame = routestats.BlameDestinations
	}
	for _, lane := range trouble.Lanes[:min(len(trouble.Lanes), destinationsListed)] {
		name := lane.Destination
		if name == "" {
			continue
		}
		if l.session.writer.Limits().Serial {
			name = fmt.Sprintf("%s partition %d", name, lane.Partition)
		}
		failing.Destinations = append(failing.Destinations, name)
	}
	return failing
}

// loneSuspectHint returns a clause to follow an error of the sink, or the empty text.
func (l *loop) loneSuspectHint() string {
	id := l.route.history.LoneSuspect()
	if id == "" || l.route.history.LastRetryAfter().After(time.Now()) {
		return ""
	}
	return fmt.Sprintf(" (or event %.100q is the cause, since there was hardly another to try; "+
		"after %s, `relay parked skip --deferred` can drop it)", id, l.tuning.loneWait())
}
