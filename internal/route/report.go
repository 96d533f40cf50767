package route

import (
	"encoding/json"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

const (
	// behindAfter is the lag at which a route asks its replays to slow down.
	behindAfter = 2 * time.Second
	// longestReportedText bounds each text of a reported problem, since the report comes back with every renewal.
	longestReportedText = 300
	// sameReason stands in a stored problem for the report's own Reason.
	sameReason = "="
)

// Report is what a route's last leader has said of it, for those who see only the store.
type Report struct {
	Holder  string                  `json:"holder"`
	State   routestats.State        `json:"state"`
	Reason  string                  `json:"reason,omitempty"`
	Breaker resilience.BreakerState `json:"breaker"`
	Behind  bool                    `json:"behind,omitempty"`
	// At is set only for a session that failed. The lease says whether any other report is current.
	At time.Time `json:"at,omitzero"`
	// Health is nil in a report of the first release, which also ignores it.
	Health *ReportedHealth `json:"health,omitempty"`
}

// ReportedHealth is the leader's list of problems, and its lag.
type ReportedHealth struct {
	Problems []health.Problem `json:"problems,omitempty"`
	// PendingSince is when the oldest pending event began to wait. It is zero unless the lag is over behindAfter.
	PendingSince time.Time `json:"pending_since,omitzero"`
	LagUnknown   bool      `json:"lag_unknown,omitempty"`
}

// ReportIn returns the zero Report if the notes have none.
func ReportIn(notes relay.Notes) (report Report) {
	_ = json.Unmarshal([]byte(notes[state.Report]), &report) // A missing note is an empty text, which fails.
	return report
}

// Problems returns the leader's list. For a report of the first release, it returns what the other fields show.
func (r Report) Problems() []health.Problem {
	if r.Health == nil {
		status := routestats.Status{State: r.State, Reason: r.Reason}
		return health.Find(routestats.Stats{Status: status, Breaker: r.Breaker}, time.Now())
	}
	problems := slices.Clone(r.Health.Problems)
	for i := range problems {
		if problems[i].Reason == sameReason {
			problems[i].Reason = r.Reason
		}
	}
	return problems
}

// newReport describes the stats as they are now.
func newReport(holder string, stats routestats.Stats) Report {
	report := Report{Holder: holder, State: stats.State, Reason: state.Abridge(stats.Reason), Breaker: stats.Breaker}
	report.Behind = stats.Lag > behindAfter.Seconds()
	report.setHealth(stats)
	return report
}

// setHealth needs the report's Reason to be set.
func (r *Report) setHealth(stats routestats.Stats) {
	// A pause, a conflict and a stop are in the route's record, where they are never out of date.
	problems := health.Without(health.Find(stats, time.Now()), health.Paused, health.Conflict, health.Stopped)
	for i := range problems {
		p := &problems[i]
		if p.Reason != "" && state.Abridge(p.Reason) == r.Reason {
			p.Reason = sameReason
		}
		p.Reason = shorten(p.Reason)
		if p.Kind == health.Parked && len(p.Subject) > longestReportedText {
			p.Subject = "" // A part of an id would make a wrong command.
		}
		p.Subject = shorten(p.Subject)
		p.Since = p.Since.Truncate(time.Second).UTC()
		p.Until = p.Until.Truncate(time.Second).UTC()
	}
	r.Health = &ReportedHealth{Problems: problems, LagUnknown: math.IsNaN(stats.Lag)}
	if stats.Lag > behindAfter.Seconds() {
		r.Health.PendingSince = stats.PendingSince().Truncate(time.Millisecond).UTC()
	}
}

func shorten(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), longestReportedText)], "")
}

func (r Report) encode() string {
	text, _ := json.Marshal(r) // It has no type that can fail.
	return string(text)
}

// sameHeadline reports whether two reports agree in the fields of the first release, apart from the words of the reason.
func (r Report) sameHeadline(other Report) bool {
	return r.Holder == other.Holder && r.State == other.State && r.Breaker == other.Breaker && r.Behind == other.Behind &&
		(r.Reason == "") == (other.Reason == "")
}

// sameKinds reports whether two reports differ at most in their counts, times and reasons.
func (r Report) sameKinds(other Report) bool {
	return r.Health != nil && other.Health != nil && r.Health.LagUnknown == other.Health.LagUnknown &&
		r.Health.PendingSince.IsZero() == other.Health.PendingSince.IsZero() &&
		slices.EqualFunc(r.Health.Problems, other.Health.Problems, func(a, b health.Problem) bool { return a.Kind == b.Kind })
}
