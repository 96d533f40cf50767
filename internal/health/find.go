package health

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
)

// StalledAfter is how long pending events may go with no delivery and no failure. It leaves room for a sink that is only slow.
const StalledAfter = 10 * time.Second

// A shorter Retry-After is over before anyone could act on it.
const shortestShownWait = 2 * time.Second

// These match the alerts in configs/prometheus/alerts.yml.
const (
	maxLag            = 60       // seconds
	minWALHeadroom    = 1 << 30  // bytes
	maxWALRetained    = 10 << 30 // bytes
	minStreamTimeLeft = 6 * 3600 // seconds
)

// Find lists a route's problems, the critical ones first. The list is empty only if the route is healthy.
// It includes those that the leader has reported, which replace any of the same kind that the stats show.
func Find(stats routestats.Stats, now time.Time) []Problem {
	f := finder{Stats: stats, now: now}
	f.onState()
	if stats.State == routestats.Running {
		f.onDelivery()
	}
	f.onEvents()
	f.onSource()

	problems := slices.Clone(stats.Reported)
	for _, p := range f.found {
		if !Has(stats.Reported, p.Kind) {
			p.Severity = SeverityOf(p.Kind)
			p.Expiring = stats.Expires || stats.RecentExpired.Current(now)
			problems = append(problems, p)
		}
	}
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(rank(a), rank(b)) })
	return problems
}

// rank puts a kind that only a later release knows after the known ones of its severity.
func rank(p Problem) int {
	if at := slices.Index(Kinds, p.Kind); at >= 0 {
		return 2 * at
	}
	if p.Severity == Critical {
		return 2*len(criticalKinds) - 1
	}
	return 2 * len(Kinds)
}

type finder struct {
	routestats.Stats
	now   time.Time
	found []Problem
}

func (f *finder) add(p Problem) { f.found = append(f.found, p) }

// waited reports whether a wait that began at a time, unless that is zero, has lasted so long.
func (f *finder) waited(since time.Time, limit time.Duration) bool {
	return !since.IsZero() && f.now.Sub(since) >= limit
}

func (f *finder) onState() {
	standby := f.State == routestats.Standby && !f.Leading
	switch {
	case errors.Is(f.Halt, relay.ErrGap):
		f.add(Problem{Kind: Gap, Reason: f.Reason, Cause: pick(f.Consumes, causeConsumes, "")})
	case f.State == routestats.Halted:
		f.add(Problem{Kind: Halted, Reason: f.Reason, Cause: pick(relay.ResultOf(f.Halt).Outcome == relay.Rejected, causeRejected, "")})
	case f.State == routestats.Reconnecting:
		f.add(Problem{Kind: Reconnecting, Reason: f.Reason})
	case f.State == routestats.Stopped:
		f.add(Problem{Kind: Stopped})
	case f.State == routestats.Unknown:
		f.add(Problem{Kind: StateUnreadable, Reason: f.Reason})
	case standby && f.waited(f.Waits.Store, routestats.Patience):
		f.add(Problem{Kind: StateUnreadable, Since: f.Waits.Store})
	case f.waited(f.Waits.Start, routestats.Patience):
		f.add(Problem{Kind: Starting, Since: f.Waits.Start})
	case f.State == routestats.Paused, standby && f.Breaker != resilience.Closed:
		f.add(Problem{Kind: Paused})
	case standby && f.waited(f.Waits.Report, routestats.Patience):
		f.add(Problem{Kind: Starting, Since: f.Waits.Report})
	}
	if f.Leading && f.waited(f.Waits.Store, routestats.Patience) {
		f.add(Problem{Kind: StateUnstored, Since: f.Waits.Store})
	}
	if f.Conflict != "" {
		f.add(Problem{Kind: Conflict, Reason: f.Conflict})
	}
}

// onDelivery is for a running route. It names a cause where it knows one, and lists a route that delivers nothing in any case.
func (f *finder) onDelivery() {
	before := len(f.found)
	failing := f.Failing
	failure := Problem{
		Count: failing.Events, Reason: cmp.Or(failing.Reason, f.Reason), Since: failing.Since, Subject: strings.Join(failing.Destinations, ", "),
	}
	if failing.Until.After(f.now) && failing.Until.Sub(cmp.Or(failing.Since, f.now)) >= shortestShownWait {
		failure.Until = failing.Until
		failure.Cause = causeRetryAfter
	}
	addFailure := func(kind string) {
		failure.Kind = kind
		f.add(failure)
	}
	// Events that have been deferred no longer count as a wait for a delivery.
	noDelivery := f.waited(f.Waits.Delivery, routestats.Patience) || f.Deferred.Events > 0 && f.waited(failing.SinkSince, routestats.Patience)
	if failing.Blame == routestats.BlameSink && (!failure.Until.IsZero() || failing.Throttled && noDelivery) {
		addFailure(Throttled)
	}
	if f.Breaker != resilience.Closed {
		addFailure(BreakerOpen)
	}
	if failing.Blame == routestats.BlameDestinations && (!failure.Until.IsZero() || f.waited(failing.Since, routestats.Patience)) {
		addFailure(DestinationFailing)
	}
	sinkExplained := len(f.found) > before
	if target := f.Target; target.Reason != "" && f.waited(target.Since, shortestShownWait) {
		f.add(Problem{Kind: TargetFailing, Count: target.Events, Reason: target.Reason, Subject: target.Name, Since: target.Since})
	}
	if f.Deferred.Full {
		f.add(Problem{Kind: DeferredFull, Count: f.Deferred.Events, Reason: f.Deferred.Reason})
	}
	// Where only some events are to blame, the sink takes the others, and none of those is pending.
	stalled := failing.Blame != routestats.BlameEvents &&
		(noDelivery && failure.Reason != "" || f.waited(f.Waits.Delivery, StalledAfter))
	switch {
	case stalled && len(f.found) == before:
		pending := f.Bulkhead.WaitingEvents + f.Bulkhead.InFlight
		f.add(Problem{Kind: Stalled, Count: pending, Reason: failure.Reason, Since: f.Waits.Delivery})
	case !sinkExplained && (failure.Reason != "" || failing.Blame != ""):
		addFailure(Retrying)
	case len(f.found) == before && f.Lag > maxLag && f.Deferred.Events == 0: // The lag includes the deferred events.
		f.add(Problem{Kind: Lagging, Cause: f.bottleneck()})
	}
}

func (f *finder) bottleneck() string {
	switch b := f.Bulkhead; {
	case b.InFlightLimit < b.InFlightCeiling:
		return causeSlowed
	case b.InFlight >= b.InFlightCeiling && b.InFlight > 0:
		return causeCalls
	case b.RateLimit > 0:
		return causeRate
	}
	return ""
}

// onEvents lists the events that have left the route's memory without reaching the sink in time.
func (f *finder) onEvents() {
	if f.Parked.Events > 0 {
		p := Problem{Kind: Parked, Count: f.Parked.Events}
		if len(f.Parked.Oldest) > 0 {
			first := f.Parked.Oldest[0]
			p.Subject, p.Reason, p.Since = first.ID, first.Reason, first.ParkedAt
		}
		f.add(p)
	}
	if f.Deferred.Events > 0 {
		f.add(Problem{Kind: Deferred, Count: f.Deferred.Events, Reason: f.Deferred.Reason, Since: f.Deferred.Since})
	}
	for kind, recent := range recentOf(&f.Stats) {
		if recent.Current(f.now) {
			f.add(Problem{
				Kind: kind, Count: recent.Events, Reason: recent.Reason, Subject: recent.Target,
				Since: recent.First, Until: recent.Last.Add(routestats.RecentFor), Cause: pick(f.Consumes, causeConsumes, ""),
			})
		}
	}
}

func recentOf(stats *routestats.Stats) map[string]*routestats.Recent {
	return map[string]*routestats.Recent{DeadLetters: &stats.RecentRejected, Expired: &stats.RecentExpired, Late: &stats.RecentLate}
}

// Inherit takes the recent dead letters, expired events and late events from an earlier leader's problems.
func Inherit(stats *routestats.Stats, reported []Problem) {
	recents := recentOf(stats)
	for _, p := range reported {
		last := p.Until.Add(-routestats.RecentFor)
		if recent := recents[p.Kind]; recent != nil && last.After(recent.Last) {
			*recent = routestats.Recent{Events: p.Count, Reason: p.Reason, Target: p.Subject, First: p.Since, Last: last}
		}
	}
}

func (f *finder) onSource() {
	if (f.State == routestats.Running || f.State == routestats.Paused) && f.SourceSilent(f.now) {
		f.add(Problem{Kind: SourceSilent, Since: f.Waits.Read})
	}
	below := func(name string, limit float64) bool {
		value, reported := f.Gauges[name]
		return reported && value < limit
	}
	retained := f.Gauges["relay_wal_retained_bytes"]
	// A small cap is no problem while the slot uses little of it.
	if below("relay_wal_headroom_bytes", min(minWALHeadroom, retained)) {
		f.add(Problem{Kind: WALHeadroom})
	} else if retained > maxWALRetained {
		f.add(Problem{Kind: WALRetained})
	}
	if tables := int(f.Gauges["relay_wal_blocked_tables"]); tables > 0 {
		f.add(Problem{Kind: WritesBlocked, Count: tables})
	}
	if below("relay_stream_time_left_seconds", minStreamTimeLeft) {
		f.add(Problem{Kind: StreamExpiring})
	}
	if f.Gauges["relay_stream_no_event_found"] > 0 {
		f.add(Problem{Kind: NoEvents})
	}
	for _, name := range slices.Sorted(maps.Keys(f.Pins)) {
		if f.Pins[name] > maxWALRetained {
			f.add(Problem{Kind: PinRetained, Subject: name})
		}
	}
}

func pick(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}
