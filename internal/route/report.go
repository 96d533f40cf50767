package route

import (
	"context"
	"encoding/json"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// behindAfter is the lag at which a route asks its replays to slow down.
const behindAfter = 2 * time.Second

// Report is what a route's last leader has said of it, for those who see only the store.
type Report struct {
	Holder  string                  `json:"holder"`
	State   routestats.State        `json:"state"`
	Reason  string                  `json:"reason,omitempty"`
	Breaker resilience.BreakerState `json:"breaker"`
	Behind  bool                    `json:"behind,omitempty"`
	// At is set only for a session that failed. The lease says whether any other report is current.
	At time.Time `json:"at,omitzero"`
}

// ReportIn returns the zero Report if the notes have none.
func ReportIn(notes relay.Notes) (report Report) {
	_ = json.Unmarshal([]byte(notes[state.Report]), &report) // A missing note is an empty text, which fails.
	return report
}

// afterRenewal runs on the lease writer's goroutine, and keeps the leader's notes true.
func (s *session) afterRenewal() {
	r := s.route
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

	stats := r.stats.Stats()
	if stats.State != routestats.Running && stats.State != routestats.Halted {
		return
	}
	next := s.newReport(stats.State, stats.Reason, stats.Breaker)
	next.Behind = stats.Lag > behindAfter.Seconds()
	last := ReportIn(notes)
	last.At = time.Time{}
	// A reason is often new in its details alone, which are not worth a write each.
	if next.Reason != "" && last.Reason != "" && !r.status.due("report", 10*time.Second) {
		last.Reason = next.Reason
	}
	if last != next {
		s.postReport(next)
	}
}

// reportEnd says why a session is over, unless nothing was wrong.
func (s *session) reportEnd(ctx context.Context, end ending) {
	breaker := s.route.stats.Stats().Breaker
	var report Report
	switch end.reason {
	case halted:
		report = s.newReport(routestats.Halted, WithHint(*s.config, end.err).Error(), breaker)
	case failed:
		if isDeposed(end.err) || ctx.Err() != nil {
			return
		}
		report = s.newReport(routestats.Reconnecting, end.err.Error(), breaker)
	default:
		// An earlier report of trouble must not outlast a session that ended well.
		if last := ReportIn(s.lease.Notes()).State; last != routestats.Halted && last != routestats.Reconnecting {
			return
		}
		report = s.newReport(routestats.Stopped, "", breaker)
	}
	report.At = time.Now().UTC()
	s.postReport(report)
}

func (s *session) newReport(now routestats.State, reason string, breaker resilience.BreakerState) Report {
	return Report{Holder: s.route.host.Holder, State: now, Reason: state.Abridge(reason), Breaker: breaker}
}

func (s *session) postReport(report Report) {
	text, _ := json.Marshal(report) // It has no type that can fail.
	s.lease.TrySetNote(state.Report, string(text))
}
