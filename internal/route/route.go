// Package route carries events from one reader of a source to one sink.
//
// A route is a series of sessions. Each takes the lease, opens the source at the stored checkpoint, connects the sink,
// and runs a loop until something ends it. Whatever that was, the supervisor starts a new session after a pause.
//
// The loop joins parts that do not know of it: ordering decides what may be sent, delivery makes the calls, parking
// keeps track of rejected events, lease writes to the store, and routestats holds what the route shows of itself.
//
// A route that leads has these goroutines:
//   - The supervisor's, which runs each session and its loop. It alone uses the window, the parked index and the senders.
//   - The lease writer's, which renews the lease, stores checkpoints, calls the reader's Commit and posts the route's report.
//   - The prefetcher's, which calls the reader's Next and finds each event's lane.
//   - One that logs the route's problems. A standby has it too.
//   - One for each open call, and one for each other slow task of the loop, such as a commit or a read of parked events.
package route

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/ordering"
)

// Route is a Config at work. It has what outlasts a session.
type Route struct {
	// The config's Tuning is only the first one. The present one is in tuning.
	config Config
	tuning atomic.Pointer[Tuning]
	host   *Host
	log    *slog.Logger
	stats  *routestats.Recorder
	status *statusLog
	// notes are the store's, as this instance last saw them.
	notes atomic.Pointer[relay.Notes]
	// pool is the route's part in the calls that all routes share.
	pool *resilience.Member

	// Only the supervisor's goroutine uses the rest.
	candidate *lease.Candidate
	admission *delivery.Admission
	// history, readAhead and costlyFailures keep a new session from repeating what has made the last ones fail.
	history        *ordering.History
	readAhead      readAhead
	costlyFailures costlyFailures
	// loops counts those that have begun.
	loops int
	// appliedResume is the lease.Control.Breaker under which the history was last used.
	appliedResume string
	// haltedForSink is set from a halt for the sink's Misconfigured results until the route runs again.
	haltedForSink bool
	// parkedRetriedAt is when the parked events were last retried. It is zero if the next session is to retry them at once.
	parkedRetriedAt time.Time
	// appliedRetry is the lease.Control.Retry that was in force then.
	appliedRetry string
}

// New returns a route that has not started. The registerer may be nil.
func New(config Config, host *Host, log *slog.Logger, registerer prometheus.Registerer) *Route {
	r := &Route{
		config: config,
		host:   host,
		log:    log.With("route", config.Name),
		stats:  routestats.NewRecorder(config.Name),
		pool:   host.Pool.Join(),
		candidate: &lease.Candidate{
			Store: config.Store, Key: config.Key, Name: config.Name, Identity: config.Identity,
			Holder: host.Holder, TTL: config.LeaseTTL, Load: &host.load,
		},
	}
	r.status = &statusLog{stats: r.stats, log: r.log, load: &host.load}
	r.admission = delivery.NewAdmission(r.pool, r.stats, r.log)
	r.forgetFailures()
	r.Tune(config.Tuning)
	features := config.Source.Features()
	r.stats.Update(func(s *routestats.Stats) {
		s.Consumes = features.ConsumedBy != ""
		s.IdleWait = features.IdleWait
		s.Waits.Start = time.Now()
	})
	r.stats.Register(registerer)
	prometheus.WrapRegistererWith(prometheus.Labels{"route": config.Name}, registerer).MustRegister(health.Collector(r.Problems))
	return r
}

// forgetFailures must not be called while a loop runs.
func (r *Route) forgetFailures() {
	r.history = &ordering.History{}
	r.readAhead = readAhead{}
	r.costlyFailures = costlyFailures{}
}

// Tune takes effect within a moment, and interrupts nothing. Any goroutine may call it.
func (r *Route) Tune(tuning Tuning) {
	r.tuning.Store(&tuning)
	r.pool.Reserve(tuning.Reserved)
	r.stats.Update(func(s *routestats.Stats) {
		s.Bulkhead.InFlightCeiling = tuning.InFlight
		s.Bulkhead.InFlightLimit = tuning.InFlight
		s.Bulkhead.BufferLimitBytes = tuning.Buffer
		s.Bulkhead.RateLimit = tuning.Rate
		s.Parked.MaxEvents = tuning.Parked.Events
		s.Expires = tuning.TTL > 0 && r.config.DeadLetter != nil
	})
}

// Run relays until ctx ends, then finishes the calls in flight and checkpoints.
func (r *Route) Run(ctx context.Context) {
	panics.Restart(ctx, r.log, "route", func() {
		r.Tune(*r.tuning.Load()) // After a panic, this reserves the route's calls again.
		s := supervisor{route: r}
		_ = s.run(ctx) // Without draining, only ctx ends it.
	})
}

// Drain relays all that has been committed so far, or waits for the leader to.
// It returns nil once that is checkpointed, and gives up if the route halts.
func (r *Route) Drain(ctx context.Context) error {
	s := supervisor{route: r, draining: true}
	return panics.Catch(func() error { return s.run(ctx) })
}

// Status may be called from any goroutine.
func (r *Route) Status() routestats.Status { return r.stats.Status() }

// Stats may be called from any goroutine.
func (r *Route) Stats() routestats.Stats { return r.stats.Stats() }

// Notes are as this instance last saw them, whether it leads or not. Any goroutine may call it.
func (r *Route) Notes() relay.Notes {
	if notes := r.notes.Load(); notes != nil {
		return *notes
	}
	return nil
}
