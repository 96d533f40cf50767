package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/state"
)

// The named points.
var (
	earliest     = relay.Bound{Named: relay.Earliest}
	latest       = relay.Bound{Named: relay.Latest}
	atCheckpoint = relay.Bound{Named: relay.AtCheckpoint}
)

// parsePoint reads a point as an operator writes it: earliest, latest, checkpoint, a savepoint's name,
// an RFC 3339 time, a duration ago, or a position's token. An error begins with the flag. The route must be loaded.
func (r *storedRoute) parsePoint(flag, text string) (relay.Bound, error) {
	if point, found := fixedPoint(text); found {
		return point, nil
	}
	position, err := archive.ParseToken(text)
	if err != nil {
		return relay.Bound{}, Usagef("%s: %w", flag, err)
	}
	if position != "" {
		return relay.Bound{Position: position}, nil
	}
	pin, found := r.findPin(text)
	if !found || pin.isReplay() {
		return relay.Bound{}, Usagef("%s: %s has no point %.100q; give earliest, latest, checkpoint, a time like 2026-03-01T10:00:00Z, "+
			"a duration ago like 2h, or a name or position from `relay checkpoint list`", flag, r.config.Name, text)
	}
	if pin.position == "" {
		return relay.Bound{}, fmt.Errorf("the saving of %s did not finish; drop it with `relay checkpoint drop %s %[1]s`", text, r.config.Name)
	}
	return relay.Bound{Position: pin.position}, nil
}

// fixedPoint reads the points that mean the same on every route.
func fixedPoint(text string) (relay.Bound, bool) {
	if named := relay.Point(text); named == relay.Earliest || named == relay.Latest || named == relay.AtCheckpoint {
		return relay.Bound{Named: named}, true
	}
	if written, err := time.Parse(time.RFC3339Nano, text); err == nil && written.Year() > 1 && written.UTC().Year() <= 9999 {
		return relay.Bound{Time: written.UTC()}, true
	}
	ago, err := spec.ParseDuration(text)
	return relay.Bound{Time: time.Now().Add(-ago).UTC()}, err == nil
}

func (r *storedRoute) rangeRequest(from, to relay.Bound) relay.RangeRequest {
	request := relay.RangeRequest{
		Route: r.config.Key, Live: r.record.Position, Start: r.config.Start, From: from, To: to, Reset: r.rangesForReset,
	}
	for _, pin := range r.pins {
		if pin.position != "" && !pin.isReplay() {
			request.Pins = append(request.Pins, pin.savepoint())
		}
	}
	return request
}

// planRange finds the events between two points, or from one point on if the second is zero.
func (r *storedRoute) planRange(ctx context.Context, from, to relay.Bound) (relay.Range, error) {
	history, err := r.history()
	if err != nil {
		return relay.Range{}, err
	}
	request := r.rangeRequest(from, to)
	// On the WAL, asking for the first checkpoint would create a replication slot, and Plan needs none.
	if request.Live == "" && !r.config.Source.Features().SlotPerRoute && (from == atCheckpoint || to == atCheckpoint) {
		if request.Live, err = route.FirstCheckpoint(ctx, r.config, r.record.Notes[state.Earliest]); err != nil {
			return relay.Range{}, err
		}
	}
	span, err := history.Plan(ctx, request)
	var before time.Time
	span.Generation, before = r.describeStart(from)
	if before.After(span.Before) {
		span.Before = before
	}
	return span, err
}

// describeStart returns the generation of the events after a point, and a time that no event before the point is newer than.
// Where the generation is not known it returns the first, so that no event can pass for newer than it is.
func (r *storedRoute) describeStart(from relay.Bound) (generation uint32, before time.Time) {
	switch {
	case from == earliest:
		return 1, time.Time{}
	case from == atCheckpoint, from == latest:
		return max(1, r.record.Generation), time.Now()
	case !from.Time.IsZero():
		return 1, from.Time
	}
	generation, before = 1, time.Now()
	for _, pin := range r.pins {
		if from.Position != "" && pin.position == from.Position {
			generation = max(1, pin.generation)
			before = pin.Created
		}
	}
	return generation, before
}
