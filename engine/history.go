package engine

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/audit"
)

// Some methods take a point in a route's history. It is relay.Earliest, relay.Latest, relay.AtCheckpoint, the
// result of At, or a savepoint's Name or Position. docs/reference/history.md says which points each source has.

// At is the point at which the events of a time were written.
func At(written time.Time) relay.Point { return relay.Point(written.UTC().Format(time.RFC3339Nano)) }

// Checkpoints are a route's position, savepoints and unfinished replays. Each list has the oldest first.
type Checkpoints struct {
	Route string
	// Position is empty if the route has not run.
	Position relay.Point
	Saved    []Savepoint
	Replays  []ReplayJob
}

// Savepoint is a named checkpoint. The source keeps the events that follow it, for a replay or a reset.
type Savepoint struct {
	Name             string
	Position         relay.Point
	Created, Expires time.Time
	// WALBytes and Rows are what the source keeps for the savepoint, where they apply.
	WALBytes, Rows *int64
	// Lost says why the savepoint can no longer be used.
	Lost string
}

func newSavepoint(s admin.Savepoint) Savepoint {
	return Savepoint{
		Name: s.Name, Position: relay.Point(s.Position), Created: s.Created, Expires: s.Expires,
		WALBytes: s.WALBytes, Rows: s.Rows, Lost: s.Lost,
	}
}

// ReplayJob is a replay that is running or was interrupted.
type ReplayJob struct {
	Name             string
	Created, Expires time.Time
	// Runner is the process that is running the replay, if one is.
	Runner string
}

// ListCheckpoints describes the named routes, or all routes.
func (e *Engine) ListCheckpoints(ctx context.Context, routes ...string) ([]Checkpoints, error) {
	lists, err := e.client.ListCheckpoints(ctx, routes...)
	newJob := func(j admin.ReplayJob) ReplayJob {
		return ReplayJob{Name: j.Name, Created: j.Created, Expires: j.Expires, Runner: j.Runner}
	}
	return convertAll(lists, func(c admin.Checkpoints) Checkpoints {
		return Checkpoints{
			Route: c.Route, Position: relay.Point(c.Position), Saved: convertAll(c.Saved, newSavepoint), Replays: convertAll(c.Replays, newJob),
		}
	}), err
}

// SaveCheckpoint names a route's checkpoint. A running instance drops the savepoint after its lifetime.
func (e *Engine) SaveCheckpoint(ctx context.Context, route, name string, lifetime time.Duration) (Savepoint, error) {
	if lifetime <= 0 {
		return Savepoint{}, fmt.Errorf("the savepoint %s needs a lifetime above zero", name)
	}
	saved, err := e.client.SaveCheckpoint(ctx, route, name, lifetime)
	return newSavepoint(saved), err
}

// DropCheckpoint forgets a savepoint or an interrupted replay, and frees what the source keeps for it.
func (e *Engine) DropCheckpoint(ctx context.Context, route, name string) error {
	return e.client.DropCheckpoint(ctx, route, name)
}

// ResetPlan is a checked move of a route's checkpoint that has not been made yet.
type ResetPlan struct {
	// Gap is the gap that the move accepts, or nil.
	Gap error
	// Skips counts the events that would never be sent, and Repeats those that would be sent again.
	Skips, Repeats int64
	// Exact is false if either count may be too low.
	Exact bool
	plan  *admin.ResetPlan
}

// PlanReset checks a move of a route's checkpoint to a point, and changes nothing.
func (e *Engine) PlanReset(ctx context.Context, route string, to relay.Point) (*ResetPlan, error) {
	plan, err := e.client.PlanReset(ctx, route, string(to))
	if err != nil {
		return nil, err
	}
	if plan.Refusal != nil {
		return nil, plan.Refusal
	}
	exact := plan.Skips.Complete && plan.Repeats.Complete
	return &ResetPlan{Gap: plan.Gap, Skips: plan.Skips.Events, Repeats: plan.Repeats.Events, Exact: exact, plan: plan}, nil
}

// Apply moves the checkpoint. A running leader carries on from there.
func (p *ResetPlan) Apply(ctx context.Context) error {
	_, err := p.plan.Apply(ctx)
	return err
}

// ReplayRequest asks for a route's history to be sent again.
type ReplayRequest struct {
	// Route and From are required. To defaults to relay.AtCheckpoint.
	Route    string
	From, To relay.Point
	// AggregateIDs and EventTypes choose the events. An empty list allows any value.
	AggregateIDs, EventTypes []string
	// Into names another sink or a target of the route's pipeline to send to.
	Into string
	// Rate is in events a second, and InFlight in calls. Zero means a quarter of a sink's limit, or all of a target's.
	Rate, InFlight int
}

func (r ReplayRequest) forClient() admin.ReplayRequest {
	return admin.ReplayRequest{
		Route: r.Route, From: string(r.From), To: string(cmp.Or(r.To, relay.AtCheckpoint)), Into: r.Into, Rate: r.Rate, InFlight: r.InFlight,
		Only: admin.Selection{AggregateIDs: r.AggregateIDs, EventTypes: r.EventTypes},
	}
}

// ReplayResult is what one call of Replay did.
type ReplayResult struct {
	// Name is in each replayed event's Replay field. The methods for parked events take "ROUTE@NAME" for those of a replay.
	Name   string
	Events int64
	Parked int
	// Resumed is set if an earlier call had begun the replay. Events does not count what that call sent.
	Resumed bool
	// Approximate is set if the events were read from another place than the route reads.
	Approximate bool
}

// Replay sends history again, beside the live route, and returns when all is sent.
// After an error, the same request carries on from where it was.
func (e *Engine) Replay(ctx context.Context, request ReplayRequest) (ReplayResult, error) {
	r, err := e.client.Replay(ctx, request.forClient())
	return ReplayResult{Name: r.Name, Events: r.Events, Parked: r.Parked, Resumed: r.Resumed, Approximate: r.Approximate}, err
}

// CountReplay counts the events that Replay would send. It sends nothing and stores nothing.
func (e *Engine) CountReplay(ctx context.Context, request ReplayRequest) (int64, error) {
	preview, err := e.client.PreviewReplay(ctx, request.forClient())
	return preview.Events, err
}

// Audit compares what a sink holds with what its route should have sent.
type Audit struct {
	// Passed is set if no event is missing, extra or out of order. Delivery is at least once, so a repeat is no failure.
	Passed bool
	// Expected counts the source's events, and Parked those of them that are parked.
	Expected, Parked int64
	// Like Parked, these count events that the sink lacks for a known reason, and that are not Missing.
	Deferred, Skipped, DeadLettered, Expired int64
	Missing, Extra, Repeated, OutOfOrder     AuditCount
	// Caveats say what could not be checked, and why.
	Caveats []string
}

// AuditCount is a number of events, with the ids of the first few.
type AuditCount struct {
	Count     int64
	SampleIDs []string
}

// Verify reads a route's sink back, and compares it with the source's history from a point up to the checkpoint.
// The empty point is as far back as history reaches. An error means that there could be no audit, as with a SinkFunc.
func (e *Engine) Verify(ctx context.Context, route string, from relay.Point) (Audit, error) {
	a, err := e.client.Verify(ctx, route, string(from), nil)
	if err != nil {
		return Audit{}, err
	}
	count := func(count int64, samples []audit.Sample) AuditCount {
		return AuditCount{Count: count, SampleIDs: convertAll(samples, func(sample audit.Sample) string { return sample.ID })}
	}
	return Audit{
		Passed:       a.Passed(),
		Expected:     a.Expected,
		Parked:       a.Parked,
		Deferred:     a.Deferred,
		Skipped:      a.Skipped,
		DeadLettered: a.DeadLettered,
		Expired:      a.Expired,
		Missing:      count(a.Missing, a.Samples.Missing),
		Extra:        count(a.Extra, a.Samples.Extra),
		Repeated:     count(a.Repeated, a.Samples.Repeated),
		OutOfOrder:   count(a.OutOfOrder, a.Samples.OutOfOrder),
		Caveats:      a.Caveats,
	}, nil
}
