package route

import (
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// Filter chooses a route's events. An event must meet every condition that is
// set, by having one of its values. The zero Filter keeps all.
type Filter struct {
	AggregateTypes, EventTypes []string
	Headers                    []HeaderCondition
}

// HeaderCondition is met by an event that has the header, with one of the values.
type HeaderCondition struct {
	Name   string
	Values []string
}

func (f Filter) keepsAll() bool {
	return len(f.AggregateTypes) == 0 && len(f.EventTypes) == 0 && len(f.Headers) == 0
}

// Keeps reports whether the event may be for the route's sink. A stub is judged only
// by what could be read of it, so that a fault is never hidden by mistake.
func (f Filter) Keeps(event *relay.Event) bool {
	kept, _ := f.judge(event)
	return kept
}

// Undecided reports a stub that is kept only because a part that the filter asks about could not be read.
// Its contents must not be sent anywhere, since they may be of an event that the filter leaves out.
func (f Filter) Undecided(event *relay.Event) bool {
	kept, unsure := f.judge(event)
	return kept && unsure
}

func (f Filter) judge(event *relay.Event) (kept, unsure bool) {
	stub := event.Fault != nil
	meets := func(values []string, value string) bool {
		if len(values) > 0 && stub && value == "" {
			unsure = true
			return true
		}
		return len(values) == 0 || slices.Contains(values, value)
	}
	if !meets(f.AggregateTypes, event.AggregateType) || !meets(f.EventTypes, event.Type) {
		return false, false
	}
	for _, condition := range f.Headers {
		switch value, found := format.Header(event, condition.Name); {
		case !found && stub && !event.Fault.AllHeaders:
			unsure = true
		case !found || !slices.Contains(condition.Values, value):
			return false, false
		}
	}
	return true, unsure
}
