package route

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// behindAfter is the lag at which a route asks its replays to make way.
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
	_ = json.Unmarshal([]byte(notes[state.Report]), &report)
	return report
}

// Notes are as this instance last saw them, whether it leads or not. Any goroutine may call it.
func (r *Route) Notes() relay.Notes {
	if notes := r.notes.Load(); notes != nil {
		return *notes
	}
	return nil
}

// renewed is called by the keeper after each renewal.
func (s *session) renewed() {
	s.notes.Store(s.keeper.notes.Load())
	s.restoreIdentity()
	s.showConflict(ConflictIn(s.Notes(), s.host.Holder))
	s.postLoad()
	if status := s.Status(); status.State == routestats.Running || status.State == routestats.Halted {
		next := s.report(status.State, status.Reason)
		next.Behind = s.metrics.oldestAge() > behindAfter.Seconds()
		last := ReportIn(s.Notes())
		// A reason is often new in its details alone, which are not worth a write each.
		if next.Reason != "" && last.Reason != "" && !s.due("report", 10*time.Second) {
			last.Reason = next.Reason
		}
		if last.At = (time.Time{}); last != next {
			s.post(next)
		}
	}
}

// reportEnd says why a session is over, unless nothing was wrong.
func (s *session) reportEnd(ctx context.Context, cause error) {
	_, deposed := errors.AsType[deposedError](cause)
	var report Report
	switch {
	case isHalt(cause):
		report = s.report(routestats.Halted, WithHint(s.config, cause).Error())
	case cause == nil, errors.Is(cause, errPaused), errors.Is(cause, errResumed), errors.Is(cause, errYielded):
		if last := ReportIn(*s.keeper.notes.Load()).State; last != routestats.Halted && last != routestats.Reconnecting {
			return
		}
		report = s.report(routestats.Stopped, "")
	case deposed, ctx.Err() != nil:
		return
	default:
		report = s.report(routestats.Reconnecting, cause.Error())
	}
	report.At = time.Now().UTC()
	s.post(report)
}

func (s *session) report(now routestats.State, reason string) Report {
	return Report{Holder: s.host.Holder, State: now, Reason: state.Abridge(reason), Breaker: s.metrics.breaker()}
}

func (s *session) post(report Report) {
	text, _ := json.Marshal(report) // It has no type that can fail.
	s.note(state.Report, string(text))
}

// note gives up quietly: if the store is failing, the next renewal will show that.
func (s *session) note(topic relay.NoteKey, value string) {
	_ = s.keeper.withStore(context.Background(), func(ctx context.Context, store relay.Store) error {
		ctx, cancel := context.WithTimeout(ctx, s.config.LeaseTTL/2)
		defer cancel()
		return store.Note(ctx, topic, value)
	})
}
