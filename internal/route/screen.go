package route

import (
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
)

// Screen applies today's config to parked events, which may have been stored under another. For each it returns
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

// Shown is a parked event as today's config lets it be seen.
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
	shown, events := make([]Shown, len(parked)), make([]*relay.Event, len(parked))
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
		shown[i].Event, shown[i].Filtered = event, event == nil
		if event != events[i] {
			shown[i].Summary = screenSummary(shown[i].Summary, event)
		}
	}
	return shown, err
}

// screenSummary takes an event that Screen has changed or left out.
func screenSummary(summary state.Summary, screened *relay.Event) state.Summary {
	if screened == nil {
		return state.Summary{Aggregate: summary.Aggregate, Size: summary.Size, ParkedAt: summary.ParkedAt, Reason: "the filter now leaves it out, so its next retry drops it"}
	}
	summary.ID, summary.EventType = state.Abridge(screened.ID), state.Abridge(screened.Type)
	summary.AggregateType, summary.AggregateID = state.Abridge(screened.AggregateType), state.Abridge(format.Text(screened.AggregateID))
	switch {
	case screened.Fault != nil:
		summary.Reason = state.Abridge(screened.Err().Error())
	case summary.Reason != "":
		summary.Reason = "the reason may quote a column that is now excluded, so it is not shown until the next retry"
	}
	return summary
}

// screenListed screens the parked events that the status page lists, since their first retry may be far off.
func (s *session) screenListed(ctx context.Context, listed []*bay) error {
	mayScreen := s.config.MayScreen()
	for _, b := range listed {
		if !mayScreen(b.first) {
			continue
		}
		var parked []relay.ParkedEvent
		err := s.keeper.withStoreAtLength(ctx, func(ctx context.Context, store relay.Store) (err error) {
			parked, err = store.ReadParked(ctx, []uint64{b.spots[0].ordinal})
			return err
		})
		if err != nil {
			return err
		}
		shown, err := s.config.Show(ctx, parked)
		if err != nil {
			return err
		}
		if len(shown) > 0 {
			b.first = shown[0].Summary
		}
	}
	return nil
}
