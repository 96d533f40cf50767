package route

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// operations are the event types of all sources of changes. One filter may serve several, so it may list any of them.
var operations = []string{"insert", "update", "delete", "truncate", "snapshot", "tombstone"}

// Unmatched returns the key, under "filter", of a condition that no event of the shape can meet, and says why.
// It returns "" if there is none.
func (f Filter) Unmatched(shape relay.Shape) (key, problem string) {
	disjoint := func(wanted, possible []string) bool {
		isPossible := func(value string) bool { return slices.Contains(possible, value) }
		return len(wanted) > 0 && possible != nil && !slices.ContainsFunc(wanted, isPossible)
	}
	never := func(what string, possible []string) string {
		return fmt.Sprintf("matches no event: with %s, %s is one of: %.300s; correct the values, or remove the key",
			shape.Cause, what, strings.Join(possible, ", "))
	}
	if disjoint(f.AggregateTypes, shape.AggregateTypes) {
		return "aggregate_type", never("the aggregate type", shape.AggregateTypes)
	}
	if disjoint(f.EventTypes, shape.EventTypes) {
		return "event_type", never("the event type", shape.EventTypes)
	}
	for _, value := range f.EventTypes {
		if shape.Operations && !slices.Contains(operations, value) {
			return "event_type", fmt.Sprintf("%q ", value) + never("the event type", shape.EventTypes)
		}
	}
	for _, condition := range f.Headers {
		if reason := format.MissingHeader(shape, condition.Name); reason != "" {
			return "header", "matches no event: " + reason + "; filter by aggregate_type or event_type instead, or remove the key"
		}
		if values := shape.Headers[condition.Name]; disjoint(condition.Values, values) {
			return "header", never("the header "+condition.Name, values)
		}
	}
	return "", ""
}

// checkFilter halts a route that would otherwise leave out every event, because the table lacks what the filter asks about.
func (c Config) checkFilter(ctx context.Context) error {
	tableShape := c.Source.Features().TableShape
	if tableShape == nil || c.Filter.keepsAll() {
		return nil
	}
	shape, err := tableShape(ctx)
	if err != nil {
		return err
	}
	if key, problem := c.Filter.Unmatched(shape); key != "" {
		return relay.Misconfigured.Wrap(fmt.Errorf("filter.%s %s", key, problem))
	}
	return nil
}
