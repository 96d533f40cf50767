package route

import (
	"context"
	"time"

	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// A report is written again at most this often for a change in its kinds of problem, and for a change in its details.
const (
	kindsEvery   = 500 * time.Millisecond
	detailsEvery = 5 * time.Second
)

// afterRenewal runs on the lease writer's goroutine, and keeps the leader's notes true.
func (s *session) afterRenewal() {
	r := s.route
	r.stats.Update(func(stats *routestats.Stats) { stats.Waits.Store = time.Now() })
	notes := s.lease.Notes()
	r.notes.Store(&notes)
	s.restoreIdentity()
	r.status.showConflict(lease.ConflictIn(notes, r.host.Holder))

	var load string
	if !s.draining {
		load = r.host.load.Note()
	}
	if notes[state.Load] != load {
		s.lease.TrySetNote(state.Load, load)
	}

	last := ReportIn(notes)
	next := s.currentReport(last)
	switch waited := time.Since(s.reportedAt); {
	case next.encode() == notes[state.Report]:
	case !next.sameHeadline(last), !next.sameKinds(last) && waited >= kindsEvery, waited >= detailsEvery:
		s.reportedAt = time.Now()
		s.lease.TrySetNote(state.Report, next.encode())
	}
}

// reportFailedRenewals is for the start of a session. If renewals keep failing, afterRenewal never runs, and the last report would stand.
func (s *session) reportFailedRenewals() {
	if r := s.route; health.Has(r.Problems(), health.StateUnstored) {
		s.lease.TrySetNote(state.Report, newReport(r.host.Holder, r.Stats()).encode())
	}
}

// currentReport keeps the last report's state until the session relays or halts. An earlier failure is the best that is known until then.
func (s *session) currentReport(last Report) Report {
	holder, stats := s.route.host.Holder, s.route.Stats()
	if stats.State == routestats.Running || stats.State == routestats.Halted {
		report := newReport(holder, stats)
		if last.sameHeadline(report) {
			report.At = last.At
		}
		return report
	}
	report := last
	if last.Holder != holder {
		report = Report{Holder: holder, State: routestats.Starting, Breaker: stats.Breaker}
	}
	report.setHealth(stats)
	return report
}

// reportEnd says why a session is over, unless nothing was wrong.
func (s *session) reportEnd(ctx context.Context, end ending) {
	r := s.route
	// A session that could not renew its lease leaves that wait to the next one.
	if !isDeposed(end.err) {
		r.stats.Update(func(stats *routestats.Stats) { stats.Waits.Store = time.Time{} })
	}
	stats := r.Stats()
	stats.Halt = nil
	switch {
	case end.reason == halted:
		stats.Halt = WithHint(*s.config, end.err)
		stats.State, stats.Reason = routestats.Halted, stats.Halt.Error()
	case end.reason == failed && isDeposed(end.err):
		return
	case end.reason == failed && ctx.Err() == nil:
		stats.State, stats.Reason = routestats.Reconnecting, end.err.Error()
	default:
		// An earlier report of trouble must not outlast a session that ended well, and the last dead letters must be in the report.
		last := ReportIn(s.lease.Notes()).State
		recovered := end.reason != failed && (last == routestats.Halted || last == routestats.Reconnecting)
		hasRecent := last != routestats.Halted && ctx.Err() != nil && health.Has(r.Problems(), health.DeadLetters, health.Expired, health.Late)
		if !recovered && !hasRecent {
			return
		}
		stats.State, stats.Reason = routestats.Stopped, ""
	}
	report := newReport(r.host.Holder, stats)
	report.Behind = false
	report.At = time.Now().UTC()
	s.lease.TrySetNote(state.Report, report.encode())
}
