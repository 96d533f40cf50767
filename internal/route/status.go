package route

import (
	"log/slog"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

const (
	pausedReason  = "paused by an operator"
	yieldedReason = "handed over to an instance with fewer routes"
)

// statusLog writes each change of a route's state to its stats and its log.
// Any goroutine may call due, warn and showConflict. The other methods are for the supervisor's.
type statusLog struct {
	stats *routestats.Recorder
	log   *slog.Logger
	load  *lease.Load

	// probeBegan is set while an attempt tests whether the cause of a halt is gone.
	// timeToHaltAgain is how long the attempt took to find that it is not.
	probeBegan      time.Time
	timeToHaltAgain time.Duration

	mutex    sync.Mutex
	loggedAt map[string]time.Time // by kind of message
}

// due limits a recurring message to one in each period. A kind may be a message's whole text, so there can be any number.
func (l *statusLog) due(kind string, period time.Duration) bool {
	const mostKinds = 1000
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if last, seen := l.loggedAt[kind]; seen && time.Since(last) < period {
		return false
	}
	if l.loggedAt == nil || len(l.loggedAt) >= mostKinds {
		l.loggedAt = map[string]time.Time{}
	}
	l.loggedAt[kind] = time.Now()
	return true
}

func (l *statusLog) state() routestats.State { return l.stats.Status().State }

// set reports whether anything changed.
func (l *statusLog) set(state routestats.State, reason string) (changed bool) {
	l.stats.Update(func(s *routestats.Stats) {
		changed = s.State != state || s.Reason != reason
		switch {
		case state == routestats.Running && s.State != routestats.Running:
			l.load.Add(1)
		case state != routestats.Running && s.State == routestats.Running:
			l.load.Add(-1)
		}
		if state != routestats.Starting {
			s.Waits.Start = time.Time{}
		}
		if state != routestats.Standby && state != routestats.Starting && state != routestats.Running {
			s.Reported = nil
		}
		s.State = state
		s.Reason = reason
	})
	return changed
}

func (l *statusLog) beginAttempt(now time.Time) {
	l.timeToHaltAgain = 0
	l.probeBegan = time.Time{}
	if l.state() == routestats.Halted {
		l.probeBegan = now
	}
}

// showLeading takes the last leader's report, which may be this instance's own.
// A standby that takes over keeps that leader's problems until it has its own; see dropInheritedProblems.
func (l *statusLog) showLeading(last Report) {
	now := time.Now()
	l.stats.Update(func(s *routestats.Stats) {
		if s.State == routestats.Standby {
			s.Waits = routestats.Waits{Start: now}
			s.Reported = health.Without(last.Problems(), health.Stopped)
		}
		if s.Waits.Store.IsZero() {
			s.Waits.Store = now
		}
		s.Leading = true
		health.Inherit(s, last.Problems())
	})
}

func (l *statusLog) showRunning() {
	if l.state() != routestats.Running {
		l.log.Info("relaying")
	}
	// A new connection does not show that events arrive; see dropInheritedProblems.
	if stats := l.stats.Stats(); stats.State == routestats.Reconnecting {
		reconnecting := []health.Problem{{Kind: health.Reconnecting, Severity: health.SeverityOf(health.Reconnecting), Reason: stats.Reason}}
		l.stats.Update(func(s *routestats.Stats) { s.Reported = reconnecting })
	}
	l.probeBegan = time.Time{}
	l.set(routestats.Running, "")
}

// dropLeaderFigures forgets what only the leader keeps up to date.
func dropLeaderFigures(s *routestats.Stats) {
	s.Hot = nil
	s.Parked = routestats.ParkedReport{MaxEvents: s.Parked.MaxEvents}
	s.ParkedBytes = 0
	s.Failing, s.Deferred, s.Target = routestats.Failing{}, routestats.Deferred{}, routestats.TargetWait{}
	s.RecentRejected, s.RecentExpired, s.RecentLate = routestats.Recent{}, routestats.Recent{}, routestats.Recent{}
	s.OldestPending, s.HasRead = time.Time{}, false
	s.Waits = routestats.Waits{Store: time.Now(), Report: s.Waits.Report}
	clear(s.Gauges)
}

// showStandby shows what the leader has reported, in place of this instance's own figures.
func (l *statusLog) showStandby(held *relay.LeaseHeldError, isPaused bool) {
	report := ReportIn(held.Notes)
	current := report.Holder == held.Holder && report.State != routestats.Stopped
	problems := report.Problems()
	l.stats.Update(func(s *routestats.Stats) {
		dropLeaderFigures(s)
		s.Leader = held.Holder
		s.Paused = isPaused
		s.LeaderKnowsLag = current && (report.Health == nil || !report.Health.LagUnknown)
		// Until a new leader has reported, the last one's problems are the best that is known.
		s.Reported = health.Without(problems, health.Stopped)
		if current {
			s.Waits.Report = time.Time{}
		} else if s.Waits.Report.IsZero() {
			s.Waits.Report = time.Now()
		}
	})
	if l.set(routestats.Standby, held.Error()) {
		l.log.Info("standing by", "leader", held.Holder)
	}
}

func (l *statusLog) showYielded() {
	l.log.Info(yieldedReason)
	l.stats.Update(func(s *routestats.Stats) {
		s.Leader = ""
		s.Waits = routestats.Waits{Store: time.Now()}
	})
	l.set(routestats.Standby, yieldedReason)
}

func (l *statusLog) showPaused(route string) {
	l.stats.Update(func(s *routestats.Stats) {
		s.Paused = true
		s.Waits.Delivery = time.Time{}
	})
	if l.set(routestats.Paused, pausedReason) {
		l.stats.Update(func(s *routestats.Stats) { s.Counts.BreakerTransitions[string(routestats.Paused)]++ })
		l.log.Warn("paused until `relay resume " + route + "`")
	}
}

func (l *statusLog) showNotPaused() {
	l.stats.Update(func(s *routestats.Stats) { s.Paused = false })
	if l.state() == routestats.Paused {
		l.stats.Update(func(s *routestats.Stats) {
			s.Counts.BreakerTransitions[string(resilience.Closed)]++
			s.Waits.Start = time.Now()
		})
		l.log.Info("resumed")
	}
}

func (l *statusLog) showHalted(err error) {
	if !l.probeBegan.IsZero() {
		l.timeToHaltAgain = time.Since(l.probeBegan)
		l.probeBegan = time.Time{}
	}
	reason := err.Error()
	wasHalted := l.state() == routestats.Halted
	l.stats.Update(func(s *routestats.Stats) { s.Halt = err })
	l.set(routestats.Halted, reason)
	if l.due(reason, time.Minute) || !wasHalted {
		l.log.Error("halted until the cause is cleared", "reason", reason)
	}
}

func (l *statusLog) showReconnecting(err error, pause time.Duration) {
	l.stats.Update(func(s *routestats.Stats) { s.Counts.Restarts++ })
	if l.set(routestats.Reconnecting, err.Error()) || l.due("reconnecting", 10*time.Second) {
		l.log.Warn("retrying from the checkpoint", "in", pause.Round(time.Millisecond), "reason", err)
	}
}

// showConflict takes the empty text for none.
func (l *statusLog) showConflict(conflict string) {
	var changed bool
	l.stats.Update(func(s *routestats.Stats) {
		changed = s.Conflict != conflict
		s.Conflict = conflict
	})
	if conflict != "" && (l.due("conflict", time.Minute) || changed) {
		l.log.Warn(conflict)
	}
}

// warn is the sink's relay.WriteOptions.Warn.
func (l *statusLog) warn(kind, message string) {
	l.stats.Update(func(s *routestats.Stats) { s.Counts.Warnings[kind]++ })
	if l.due(message, 10*time.Minute) {
		l.log.Warn(message)
	}
}
