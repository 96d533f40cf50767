// Package exam is how an adapter takes part in `relay doctor`.
//
// An examination changes nothing, sends no event and fences no writer. It goes
// on past a failure wherever the later checks still mean something.
package exam

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/custody"
)

// Source is a relay.Source that can examine itself and the state kept beside it.
type Source interface {
	Examine(ctx context.Context, report *Report, usage Usage)
	// ExamineRoute looks at what is kept for one route, whose position is empty if it has not run.
	ExamineRoute(ctx context.Context, report *Report, route string, at relay.Position)
}

// Sink is a relay.Sink that knows more than connecting tells, or whose Connect changes something.
type Sink interface {
	// Examine takes the place of Connect. The options' Warn adds to the report.
	Examine(ctx context.Context, report *Report, options relay.WriteOptions)
}

// Usage is what the config asks of a source.
type Usage struct {
	// Routes are the pipeline's, and Known those of all pipelines.
	Routes, Known []string
	// Anchored are those of Known whose source is a custody.Anchor.
	Anchored []string
	// Inherited names the replication slots that any pipeline is to take over from.
	Inherited []string
}

// Heir is a Source that may be set to take over from another program's replication slot.
type Heir interface {
	// Predecessor names that slot, or is empty.
	Predecessor() string
}

// A source that fails one of these checks has its routes skipped, since they would only fail alike.
const (
	Connection = "connection"
	State      = "state"
)

// History is the check that finds a gap.
const History = "history"

// Gap adds a failure for an error that wraps relay.ErrGap.
func (r *Report) Gap(route string, source relay.Source, gap error) {
	r.add(Finding{History, Failure, gap.Error(), "find the cause, then accept the gap with " + custody.GapResets(route, source, gap)})
}
