package route

import (
	"fmt"

	"github.com/relay/relay"
)

// WhyNot names the condition that leaves an event out, and is empty if the filter keeps it. It quotes only the config, never the event.
func (f Filter) WhyNot(event *relay.Event) string {
	switch {
	case !(Filter{AggregateTypes: f.AggregateTypes}).Keeps(event):
		return fmt.Sprintf("the filter keeps only the aggregate types %q", f.AggregateTypes)
	case !(Filter{EventTypes: f.EventTypes}).Keeps(event):
		return fmt.Sprintf("the filter keeps only the event types %q", f.EventTypes)
	}
	for _, condition := range f.Headers {
		if !(Filter{Headers: []HeaderCondition{condition}}).Keeps(event) {
			return fmt.Sprintf("the filter keeps only events whose header %s is one of %q", condition.Name, condition.Values)
		}
	}
	return ""
}

// KeepsTypes reports whether the filter keeps some event of these types.
func (f Filter) KeepsTypes(aggregateType, eventType string) bool {
	return Filter{AggregateTypes: f.AggregateTypes, EventTypes: f.EventTypes}.Keeps(&relay.Event{AggregateType: aggregateType, Type: eventType})
}
