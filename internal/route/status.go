package route

import (
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// Status may be called from any goroutine.
func (r *Route) Status() routestats.Status {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	status := r.status
	status.Hot = r.hot.report.Load()
	return status
}

// setStatus reports whether anything changed.
func (r *Route) setStatus(state routestats.State, reason string) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	before := r.status
	r.status.State, r.status.Reason = state, reason
	r.host.running.Add(int64(gaugeOf(state == routestats.Running) - gaugeOf(before.State == routestats.Running)))
	r.metrics.halted.Set(gaugeOf(state == routestats.Halted))
	r.metrics.reconnecting.Set(gaugeOf(state == routestats.Reconnecting))
	return before != r.status
}

// due limits a recurring message to one in each period.
func (r *Route) due(kind string, period time.Duration) bool {
	const mostKinds = 1000
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if last, seen := r.logged[kind]; seen && time.Since(last) < period {
		return false
	}
	if len(r.logged) >= mostKinds {
		clear(r.logged)
	}
	r.logged[kind] = time.Now()
	return true
}

func (r *Route) becomeStandby(held *relay.LeaseHeldError) {
	r.hot.report.Store(nil)
	r.governor.breaker.Close()
	r.metrics.showPaused(held.Notes[state.Breaker] == state.Paused)
	r.metrics.parkedEvents.Set(0)
	r.metrics.parkedBytes.Set(0)
	r.metrics.parked.Store(nil)
	r.metrics.setOldest(nil)
	r.metrics.source.forgetGauges()
	r.leader.Store(&held.Holder)
	if r.setStatus(routestats.Standby, held.Error()) {
		r.log.Info("standing by", "leader", held.Holder)
	}
}

func (r *Route) becomeRunning() {
	if r.Status().State != routestats.Running {
		r.log.Info("relaying")
	}
	r.probeBegan = time.Time{}
	r.setStatus(routestats.Running, "")
}

func (r *Route) becomePaused() {
	r.governor.breaker.Close()
	if r.metrics.showPaused(true); r.setStatus(routestats.Paused, errPaused.Error()) {
		r.metrics.transitions.WithLabelValues(string(routestats.Paused)).Inc()
		r.log.Warn("paused until `relay resume " + r.config.Name + "`")
	}
}

func (r *Route) endPause() {
	if r.metrics.showPaused(false); r.Status().State == routestats.Paused {
		r.metrics.transitions.WithLabelValues(string(resilience.Closed)).Inc()
		r.log.Info("resumed")
	}
	r.metrics.breakerOpen.Set(gaugeOf(r.governor.breaker.State() != resilience.Closed))
}

func (r *Route) halt(err error) {
	if !r.probeBegan.IsZero() {
		r.probeBegan, r.probeCost = time.Time{}, time.Since(r.probeBegan)
	}
	r.haltedBy.Store(&err)
	reason := err.Error()
	wasHalted := r.Status().State == routestats.Halted
	r.setStatus(routestats.Halted, reason)
	if r.due(reason, time.Minute) || !wasHalted {
		r.log.Error("halted until the cause is cleared", "reason", reason)
	}
}

func (r *Route) reconnecting(err error, pause time.Duration) {
	r.metrics.restarts.Inc()
	if r.setStatus(routestats.Reconnecting, err.Error()) || r.due("reconnecting", 10*time.Second) {
		r.log.Warn("retrying from the checkpoint", "in", pause.Round(time.Millisecond), "reason", err)
	}
}

// warn is the sink's relay.WriteOptions.Warn.
func (r *Route) warn(kind, message string) {
	r.metrics.warnings.WithLabelValues(kind).Inc()
	if r.due(message, 10*time.Minute) {
		r.log.Warn(message)
	}
}

// WithHint adds to a gap or a pause the command that ends it.
func WithHint(config Config, err error) error {
	if errors.Is(err, errPaused) {
		return fmt.Errorf("%w; run `relay resume %s`", err, config.Name)
	}
	if !errors.Is(err, relay.ErrGap) {
		return err
	}
	return fmt.Errorf("%w. To accept it, run %s", err, config.Source.Features().GapResets(config.Name, err))
}

// rejection names an event that cannot be delivered.
func rejection(event *relay.Event, cause error, cure string) error {
	return relay.Rejected.Wrap(fmt.Errorf("event %.100q of %.100q %.100q was rejected: %w; %s",
		event.ID, event.AggregateType, format.Text(event.AggregateID), cause, cure))
}
