package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/term"
)

// largeSavepoint is the size of the WAL from which a savepoint is worth a warning.
const largeSavepoint = 1 << 30

// Doctor checks the config and every source, route and sink, each within the timeout. It changes nothing and sends no event.
// It returns an error only if the context ends; a failed check is part of the result.
func (c *Client) Doctor(ctx context.Context, timeout time.Duration) (doctor.Result, error) {
	ctx = access.AcceptReadOnly(ctx)
	var report relay.Report
	report.Pass("syntax", "the config is valid")
	for _, warning := range c.capacityWarnings() {
		report.Warn("readers", "%s", warning)
	}
	checkRoute := func(ctx context.Context, report *relay.Report, pipeline spec.Pipeline, settings route.Config) {
		r := c.newRoute(pipeline, settings)
		report.Failed(relay.CheckState, r.withConfig(func(settings route.Config) error { return r.check(ctx, report, settings) }))
	}
	subjects := []*doctor.Subject{{Kind: "config", Findings: report.Findings()}}
	subjects = append(subjects, doctor.Check(ctx, c.matchAll(ctx), timeout, checkRoute)...)
	return doctor.Summarize(subjects), context.Cause(ctx)
}

// check takes the route's config with an open store. It returns an error only if the route's record cannot be read.
func (r *storedRoute) check(ctx context.Context, report *relay.Report, settings route.Config) error {
	record, err := settings.Store.Load(ctx)
	if err != nil {
		return err
	}
	checkProblems(ctx, report, settings, record)
	at := record.Checkpoint
	if at.Position == "" {
		// The checks of the source report a table that cannot be read.
		at.Position, _ = route.GapBeforeFirstRun(ctx, settings, record.Notes[state.Earliest])
	}
	if at.Position != "" {
		checkHistory(ctx, report, settings, at)
	}
	if check := settings.Source.Features().CheckRoute; check != nil {
		check(ctx, report, settings.Key, record.Position)
	}
	if len(PinsIn(settings.Key, record.Notes)) > 0 && !report.Failed("saved", r.load(ctx)) {
		for _, pin := range r.pins {
			r.checkPin(ctx, report, pin)
		}
	}
	return nil
}

// checkIDs has the kinds of problem whose check has another name.
var checkIDs = map[string]string{
	health.Gap: "leader", health.Halted: "leader", health.Reconnecting: "leader", health.Stopped: "leader", health.Starting: "leader",
	health.Conflict: "identity",
}

// checkProblems reports what `relay status` would list, without asking the source.
func checkProblems(ctx context.Context, report *relay.Report, settings route.Config, record relay.RouteRecord) {
	stored, countErr := countStored(ctx, settings, settings.Store, record)
	status := statusIn(settings, record)
	problems := health.Find(statsOf(settings, record, status, stored), time.Now())
	for _, advice := range identity.RenameAdvice(settings.Name, settings.Beside, "") {
		report.Warn("identity", "%s", advice)
	}
	switch {
	case record.Holder == "" && record.Position == "" && !health.Has(problems, health.Gap, health.Halted, health.Reconnecting):
		problems = health.Without(problems, health.Stopped)
		report.Pass("leader", "it has not run yet")
	case record.Holder != "" && !health.Has(problems, health.Gap, health.Halted, health.Reconnecting, health.Starting):
		report.Pass("leader", "led by %s", record.Holder)
	}
	for _, p := range problems {
		check, line := cmp.Or(checkIDs[p.Kind], p.Kind), health.Line(settings.Name, p)
		switch {
		case p.Kind == health.Parked && (p.Count >= settings.Parked.Events || stored.parkedBytes >= settings.Parked.Bytes):
			problem, fix, _ := strings.Cut(health.Line(settings.Name, health.Problem{Kind: p.Kind, Count: p.Count}), "; ")
			report.Fail(check, "%s, which is the limit, so one more halts the route; %s", problem, fix)
		// doctor is also run before a start and during one.
		case p.Severity != health.Critical, p.Kind == health.Stopped, p.Kind == health.Starting && p.Since.IsZero():
			report.Warn(check, "%s", line)
		default:
			report.Fail(check, "%s", line)
		}
	}
	if !report.Failed("parked", cmp.Or(countErr, stored.damage)) && stored.parked.Events == 0 {
		report.Pass("parked", "nothing is parked")
	}
}

func checkHistory(ctx context.Context, report *relay.Report, settings route.Config, stored relay.Checkpoint) {
	err := stored.StoredGap()
	if err == nil {
		err = route.TryOpen(ctx, settings, stored)
	}
	if errors.Is(err, relay.ErrGap) {
		// A leader that has moved on meanwhile has let the source drop what it passed.
		now, loadErr := settings.Store.Load(ctx)
		if loadErr == nil && now.Position != "" && now.Position != stored.Position && now.Gap == "" {
			err = nil
		}
	}
	if errors.Is(err, relay.ErrGap) {
		report.Gap(settings.Name, settings.Source.Features(), err)
	} else if !report.Failed(relay.CheckHistory, err) {
		report.Pass(relay.CheckHistory, "the source has all that follows the checkpoint")
	}
}

func (r *storedRoute) checkPin(ctx context.Context, report *relay.Report, pin Pin) {
	const check = "saved"
	cost, err := r.pinCost(ctx, pin)
	if report.Failed(check, err) {
		return
	}
	holds := newSavepoint(pin, cost).Holds()
	left := time.Until(pin.Expires)
	drop := fmt.Sprintf("run `relay checkpoint drop %s %s`", r.config.Name, pin.Name)
	switch {
	case pin.runner != "":
		report.Pass(check, "%s is being run by %s", pin.Name, pin.runner)
	case pin.isReplay():
		report.Warn(check, "a replay was interrupted, and holds back any retention; resume it with `%s`, or %s", pin.Command, drop)
	case cost.Lost != "":
		report.Warn(check, "checkpoint %s is lost (%s); %s", pin.Name, cost.Lost, drop)
	case left <= 0:
		report.Warn(check, "checkpoint %s has expired, but holds %s until an instance drops it; %s", pin.Name, holds, drop)
	case cost.WALBytes != nil && *cost.WALBytes >= largeSavepoint:
		report.Warn(check, "checkpoint %s holds %s, and will hold more for %s; unless you need it, %s", pin.Name, holds, term.Span(left), drop)
	default:
		report.Pass(check, "checkpoint %s holds %s, and expires in %s", pin.Name, holds, term.Span(left))
	}
}
