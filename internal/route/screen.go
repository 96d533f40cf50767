package route

import (
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/state"
)

// Screen applies the present config to parked events, which may have been stored under another. For each it returns
// the same pointer, a copy without the columns that may not be sent, or nil if the filter leaves the event out.
func (c Config) Screen(ctx context.Context, events []*relay.Event) (screened []*relay.Event, err error) {
	if redact := c.Source.Features().Redact; redact == nil || len(events) == 0 {
		screened = slices.Clone(events)
	} else if screened, err = redact(ctx, events); err != nil {
		return nil, err
	}
	for i, event := range events {
		if !c.Filter.Keeps(event) || c.Selects != nil && !c.Selects(event) {
			screened[i] = nil
		}
	}
	return screened, nil
}

// MayScreen returns a test for a parked event whose summary Screen may change. A listing reads the bodies only of those.
func (c Config) MayScreen() func(state.Summary) bool {
	features := c.Source.Features()
	all := c.Selects != nil || !c.Filter.keepsAll() || features.HidesColumns
	return func(summary state.Summary) bool {
		return all || features.MappingID != "" && summary.Mapping != features.MappingID
	}
}

// NeedsBody is MayScreen, less the events whose summaries show that the filter keeps them.
func (c Config) NeedsBody() func(state.Summary) bool {
	unfiltered := c
	unfiltered.Filter = Filter{Headers: c.Filter.Headers}
	mayScreen := unfiltered.MayScreen()
	return func(summary state.Summary) bool {
		return mayScreen(summary) || !c.Filter.Keeps(&relay.Event{AggregateType: summary.AggregateType, Type: summary.EventType})
	}
}

// Shown is a parked event as the present config lets it be seen.
type Shown struct {
	Ordinal uint64
	state.Summary
	// Event is nil if the filter leaves the event out, or if a listing had no need to read it.
	Event *relay.Event
	// Filtered is set if the filter leaves the event out. The Summary then says nothing about it.
	Filtered bool
}

// Show screens parked events that have their bodies.
func (c Config) Show(ctx context.Context, parked []relay.ParkedEvent) (_ []Shown, err error) {
	shown := make([]Shown, len(parked))
	events := make([]*relay.Event, len(parked))
	for i, each := range parked {
		shown[i].Ordinal = each.Ordinal
		if shown[i].Summary, err = state.Describe(each); err != nil {
			return nil, err
		}
		if events[i], err = state.Event(each); err != nil {
			return nil, err
		}
	}
	screened, err := c.Screen(ctx, events)
	for i, event := range screened {
		shown[i].Event = event
		shown[i].Filtered = event == nil
		if event != events[i] {
			shown[i].Summary = parking.ScreenSummary(shown[i].Summary, event)
			shown[i].Deferred = screenWait(shown[i].Deferred)
		}
	}
	return shown, err
}

// screenWait returns what may be shown of the Wait of an event that the present config redacts.
func screenWait(wait *state.Wait) *state.Wait {
	if wait == nil || wait.Reason == "" {
		return wait
	}
	return &state.Wait{Target: wait.Target, Reason: "the reason may quote a column that is now excluded, so it is not shown"}
}

// EachParked visits a route's parked events in order, without their bodies. The list function is that of a relay.Store.
func EachParked(list func(after uint64) ([]relay.ParkedEvent, error), visit func(relay.ParkedEvent, state.Summary)) error {
	for after := uint64(0); ; {
		page, err := list(after)
		if err != nil || len(page) == 0 {
			return err
		}
		for _, parked := range page {
			summary, err := state.Describe(parked)
			if err != nil {
				return err
			}
			visit(parked, summary)
		}
		after = page[len(page)-1].Ordinal
	}
}
