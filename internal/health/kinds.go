// Package health decides what is wrong with a route. Find lists the problems that a route's stats show, and an Adviser
// says what to do about each. The log, the metrics, the status page, `relay status` and `relay doctor` all show that list.
package health

import (
	"slices"
	"time"

	"github.com/relay/relay/internal/routestats"
)

// Problem is declared beside the stats, which hold the problems that a leader has reported.
type Problem = routestats.Problem

// With a critical problem, events are not reaching the sink or one of its destinations,
// history is about to be lost, or the application's writes fail.
const (
	Critical = "critical"
	Warning  = "warning"
)

// The kinds of a route's problems. docs/reference/problems.md describes each.
const (
	Gap                = "gap"
	Halted             = "halted"
	Stopped            = "stopped"
	Starting           = "starting"
	Reconnecting       = "reconnecting"
	StateUnreadable    = "state_unreadable"
	Throttled          = "throttled"
	BreakerOpen        = "breaker_open"
	DestinationFailing = "destination_failing"
	TargetFailing      = "target_failing"
	DeferredFull       = "deferred_full"
	Stalled            = "stalled"
	SourceSilent       = "source_silent"
	WALHeadroom        = "wal_headroom"
	WritesBlocked      = "writes_blocked"
	StreamExpiring     = "stream_expiring"

	Paused        = "paused"
	Retrying      = "retrying"
	Lagging       = "lagging"
	StateUnstored = "state_unstored"
	Conflict      = "conflict"
	Parked        = "parked"
	Deferred      = "deferred"
	DeadLetters   = "dead_letters"
	Expired       = "expired"
	Late          = "late"
	WALRetained   = "wal_retained"
	NoEvents      = "no_events"
	PinRetained   = "pin_retained"
)

var (
	criticalKinds = []string{
		Gap, Halted, Stopped, Starting, Reconnecting, StateUnreadable, Throttled, BreakerOpen, DestinationFailing, TargetFailing,
		DeferredFull, Stalled, SourceSilent, WALHeadroom, WritesBlocked, StreamExpiring,
	}
	// Kinds has every kind, in the order in which problems are listed.
	Kinds = slices.Concat(criticalKinds, []string{
		Paused, Retrying, Lagging, StateUnstored, Conflict, Parked, Deferred, DeadLetters, Expired, Late, WALRetained, NoEvents, PinRetained,
	})
)

// SeverityOf is the same for every problem of a kind.
func SeverityOf(kind string) string {
	if slices.Contains(criticalKinds, kind) {
		return Critical
	}
	return Warning
}

// Has reports whether any of the problems is of one of the kinds.
func Has(problems []Problem, kinds ...string) bool {
	return slices.ContainsFunc(problems, func(p Problem) bool { return slices.Contains(kinds, p.Kind) })
}

// HasRetryAfter reports whether the route waits at that time because its sink has answered with Retry-After.
func HasRetryAfter(problems []Problem, now time.Time) bool {
	return slices.ContainsFunc(problems, func(p Problem) bool { return p.Cause == causeRetryAfter && p.Until.After(now) })
}

// Without returns a copy that leaves out the problems of these kinds.
func Without(problems []Problem, kinds ...string) []Problem {
	return slices.DeleteFunc(slices.Clone(problems), func(p Problem) bool { return slices.Contains(kinds, p.Kind) })
}

// The values of a Problem's Cause.
const (
	causeRejected   = "rejected"
	causeConsumes   = "consumes"
	causeRetryAfter = "retry_after"
	causeSlowed     = "slowed"
	causeCalls      = "calls"
	causeRate       = "rate"
)
