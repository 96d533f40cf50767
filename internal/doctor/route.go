package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/term"
)

// examineRoute follows the source's examination, and does not repeat its failures.
func (s *Subject) examineRoute(ctx context.Context, timeout time.Duration, line admin.Timeline, source *Subject) {
	const blocked = "not checked until the source's failures are cured"
	if source.has(func(f relay.Finding) bool {
		return f.Level == relay.LevelFailure && (f.Check == relay.CheckConnection || f.Check == relay.CheckState)
	}) {
		s.Findings = []relay.Finding{{Check: relay.CheckState, Level: relay.LevelSkipped, Message: blocked}}
		return
	}
	s.examine(ctx, timeout, func(ctx context.Context, report *relay.Report) { examineState(ctx, report, line) })
	var own Subject
	for _, finding := range s.Findings {
		if finding.Level == relay.LevelFailure && source.has(func(f relay.Finding) bool {
			return f.Level == relay.LevelFailure && strings.HasSuffix(finding.Message, f.Message)
		}) {
			finding = relay.Finding{Check: finding.Check, Level: relay.LevelSkipped, Message: blocked}
		}
		if !own.has(func(f relay.Finding) bool { return f == finding }) {
			own.Findings = append(own.Findings, finding)
		}
	}
	s.Findings = own.Findings
}

func examineState(ctx context.Context, report *relay.Report, line admin.Timeline) {
	settings := line.Config
	defer settings.Store.Close()
	if report.Failed(relay.CheckState, line.Unmatched) {
		return
	}
	record, err := settings.Store.Load(ctx)
	if report.Failed(relay.CheckState, err) {
		return
	}
	status := line.StatusIn(record)
	if status.Conflict != "" {
		report.Warn("identity", "%s", status.Conflict)
	}
	for _, advice := range identity.RenameAdvice(settings.Name, settings.Beside, "") {
		report.Warn("identity", "%s", advice)
	}
	switch {
	case status.State == routestats.Halted:
		report.Fail("leader", "halted when an instance last tried it: %s", status.Reason)
	case status.State == routestats.Reconnecting:
		report.Warn("leader", "%s is reconnecting: %s", status.Leader, status.Reason)
	case record.Holder != "":
		report.Pass("leader", "led by %s", record.Holder)
	case record.Position == "":
		report.Pass("leader", "it has not run yet")
	default:
		report.Warn("leader", "no instance is running it; start `relay run`")
	}
	if record.Notes[state.Breaker] == state.Paused {
		report.Warn("paused", "paused by an operator, so its events pile up in the source; run `relay resume %s`", settings.Name)
	}
	at := record.Checkpoint
	if at.Position == "" {
		// The checks of the source report a table that cannot be read.
		at.Position, _ = route.GapBeforeFirstRun(ctx, settings, record.Notes[state.Earliest])
	}
	if at.Position != "" {
		examineHistory(ctx, report, settings, at)
	}
	if check := settings.Source.Features().CheckRoute; check != nil {
		check(ctx, report, settings.Key, record.Position)
	}
	examineParked(ctx, report, settings)
	if admin.KeptIn(line.Key, record.Notes) != nil {
		examinePins(ctx, report, line)
	}
}

func examineHistory(ctx context.Context, report *relay.Report, settings route.Config, stored relay.Checkpoint) {
	err := stored.StoredGap()
	if stored.Gap == "" {
		err = route.TryOpen(ctx, settings, stored)
	}
	if errors.Is(err, relay.ErrGap) {
		// A leader that has moved on meanwhile has let the source drop what it passed.
		if now, loadErr := settings.Store.Load(ctx); loadErr == nil && now.Position != "" && now.Position != stored.Position && now.Gap == "" {
			err = nil
		}
	}
	if errors.Is(err, relay.ErrGap) {
		report.Gap(settings.Name, settings.Source.Features(), err)
	} else if !report.Failed(relay.CheckHistory, err) {
		report.Pass(relay.CheckHistory, "the source has all that follows the checkpoint")
	}
}

func examineParked(ctx context.Context, report *relay.Report, settings route.Config) {
	var events, bytes int
	var reason string
	list := func(after uint64) ([]relay.ParkedEvent, error) { return settings.Store.ListParked(ctx, after) }
	err := route.EachParked(list, func(_ relay.ParkedEvent, summary state.Summary) {
		if events, bytes = events+1, bytes+summary.Size; reason == "" {
			reason = summary.Reason
		}
	})
	cure := fmt.Sprintf("see `relay parked list %[1]s`, then cure the cause and run `relay parked retry %[1]s`, or skip the event", settings.Name)
	switch limits := settings.Parked; {
	case report.Failed("parked", err):
	case events == 0:
		report.Pass("parked", "nothing is parked")
	case events >= limits.Events || bytes >= limits.Bytes:
		report.Fail("parked", "parked events: %d (%s), which is the limit, so one more halts the route; %s", events, term.Size(int64(bytes)), cure)
	default:
		report.Warn("parked", "parked events: %d, the first for the reason %.200q; %s", events, reason, cure)
	}
}
