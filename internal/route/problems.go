package route

import (
	"context"
	"sync"
	"time"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/routestats"
)

// Problems lists what is wrong with the route, the critical problems first. It is empty only while the route is healthy.
// A standby lists what the leader has reported too. Any goroutine may call it.
func (r *Route) Problems() []health.Problem { return health.Find(r.Stats(), time.Now()) }

// ShowPins takes the bytes of WAL that each saved checkpoint keeps. The caller must not change the map afterwards.
func (r *Route) ShowPins(walBytes map[string]float64) {
	r.stats.Update(func(s *routestats.Stats) { s.Pins = walBytes })
}

// logProblems logs on a goroutine of its own, since the supervisor's may be waiting for what does not answer.
func (r *Route) logProblems(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var logging sync.WaitGroup
	logging.Go(func() {
		log := health.Log{Route: r.config.Name, Logger: r.log}
		for backoff.Sleep(ctx, time.Second) {
			panics.Log(r.log, "logging the route's problems", func() { log.Update(time.Now(), r.Problems()) })
		}
	})
	return func() {
		cancel()
		logging.Wait()
	}
}

// dropInheritedProblems ends the last session's problems once this loop has shown whether events arrive.
// Otherwise a route that fails on every instance would look healthy after each takeover or new connection.
func (l *loop) dropInheritedProblems(s *routestats.Stats) {
	if s.Reported == nil {
		return
	}
	idle := l.lag.caughtUp && s.Waits.Delivery.IsZero()
	if l.lag.moved || idle || s.Failing.Blame != "" || time.Since(l.began) > health.StalledAfter+time.Second {
		s.Reported = nil
	}
}
