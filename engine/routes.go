package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/health"
)

// The time limits that the commands have by default. A context can set shorter ones.
const (
	lagTimeout   = 10 * time.Second
	checkTimeout = 30 * time.Second
)

// Routes lists the routes' names.
func (e *Engine) Routes() []string { return e.client.RouteNames() }

// Init creates what the sources and the sinks need, such as the outbox and the state tables. It is
// safe to repeat. It returns what it has created, even with an error.
func (e *Engine) Init(ctx context.Context) ([]relay.Object, error) {
	created, err := e.client.Init(ctx)
	return convertAll(created, func(each admin.CreatedObject) relay.Object { return each.Object }), err
}

// InitSQL returns the SQL that Init would run, for a program that applies its own migrations.
func (e *Engine) InitSQL(ctx context.Context) string { return e.client.InitSQL(ctx) }

// Status is a route as its store and its source show it.
type Status struct {
	Route string
	// Leader is empty if no instance is at work on the route.
	Leader string
	// State is a word that `relay status` prints, such as "running", "paused", "halted" or "stopped". Reason explains it.
	State, Reason string
	// Lag is the age of the oldest event that waits. LagError is set instead if the source could not be asked.
	Lag      time.Duration
	LagError string
	// Breaker is "closed", "open" or "half_open".
	Breaker string
	// Parked counts the parked events.
	Parked int
	// Conflict is set while the leader's config disagrees with a standby's, or with this engine's.
	Conflict string
	// Deferred counts the events that wait in the store for a retry, a destination or the dead-letter target.
	Deferred int
	// Problems is empty only if the route is healthy.
	Problems []Problem
}

// Problem is one thing that is wrong with a route.
type Problem struct {
	// Kind is one of those in docs/reference/problems.md, and Severity is "critical" or "warning".
	Kind, Severity string
	// Count is the number of events or tables that the problem concerns, or zero.
	Count int
	// Message is the line that `relay status` prints, with the reason and the next step.
	Message string
}

// Status describes the named routes, or all routes. A route whose store cannot be read has the State "unknown".
func (e *Engine) Status(ctx context.Context, routes ...string) ([]Status, error) {
	statuses, err := e.client.Status(ctx, lagTimeout, routes...)
	return convertAll(statuses, func(s admin.Status) Status {
		status := Status{
			Route: s.Route, Leader: s.Leader, State: string(s.State), Reason: s.Reason,
			LagError: s.LagError, Breaker: string(s.Breaker), Parked: s.Parked, Conflict: s.Conflict, Deferred: s.Deferred,
			Problems: convertAll(s.Problems, func(p health.Problem) Problem {
				return Problem{Kind: p.Kind, Severity: p.Severity, Count: p.Count, Message: health.Line(s.Route, p)}
			}),
		}
		if s.LagSeconds != nil {
			status.Lag = time.Duration(*s.LagSeconds * float64(time.Second))
		}
		return status
	}), err
}

// Pause stops the calls to a route's sink, on every instance and across restarts. It returns once the leader has seen that.
func (e *Engine) Pause(ctx context.Context, route string) error { return e.client.Pause(ctx, route) }

// Resume ends a pause, and closes the route's breaker.
func (e *Engine) Resume(ctx context.Context, route string) error { return e.client.Resume(ctx, route) }

// Finding is the result of one of Doctor's checks.
type Finding struct {
	// Kind is "config", "source", "route", "sink" or "target", and Name says which one was checked.
	Kind, Name string
	relay.Finding
}

// Doctor checks every source, route and sink. It changes nothing and sends no event.
// A check that fails is a Finding with relay.LevelFailure. Doctor returns an error only if ctx ends.
func (e *Engine) Doctor(ctx context.Context) ([]Finding, error) {
	result, err := e.client.Doctor(ctx, checkTimeout)
	return convertAll(result.Findings, func(entry doctor.Entry) Finding { return Finding(entry) }), err
}

// Inventory lists what the store and the source keep for a route.
type Inventory struct {
	Checkpoint bool
	// Parked and Deferred count the events in the route's store, of which relay may have the only copy.
	Parked   int
	Deferred int
	// Saved and Replays have the names of the savepoints and the unfinished replays.
	Saved   []string
	Replays []string
	// ReplayParked counts the events that those replays have parked.
	ReplayParked int
	// Objects are replication slots and the like, and WALBytes is the WAL that they keep.
	Objects  []relay.Object
	WALBytes int64
}

// DropPlan is a checked teardown or rename that has not been made yet.
type DropPlan struct {
	// Drops is what Apply would remove for good.
	Drops Inventory
	apply func(context.Context) error
}

// Apply makes the change. After an error, a new plan finishes the work.
func (p *DropPlan) Apply(ctx context.Context) error { return p.apply(ctx) }

// PlanTeardown checks the removal of a route's state, and changes nothing. The route may be gone from
// the config, as long as its pipeline's source is still there. No instance may be running the route.
func (e *Engine) PlanTeardown(ctx context.Context, route string) (*DropPlan, error) {
	plan := e.client.PlanTeardown(ctx, route)
	if err := cmp.Or(plan.Refusal, plan.CheckKnown()); err != nil {
		return nil, err
	}
	return &DropPlan{Drops: Inventory(plan.Drops), apply: plan.Apply}, nil
}

// PlanRename checks a move of a route's state to another name, and changes nothing. The plan drops whatever
// is stored under the new name. No instance may be running the route under either name.
func (e *Engine) PlanRename(ctx context.Context, from, to string) (*DropPlan, error) {
	plan, err := e.client.PlanRename(ctx, from, to)
	if err != nil {
		return nil, err
	}
	return &DropPlan{Drops: Inventory(plan.Drops), apply: plan.Apply}, nil
}

func convertAll[From, To any](values []From, convert func(From) To) (converted []To) {
	for _, value := range values {
		converted = append(converted, convert(value))
	}
	return converted
}
