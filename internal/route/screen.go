package route

import (
	"cmp"
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/wire"
)

// screenBytes bounds the parked events that a listing has in memory at once.
const screenBytes = 8 << 20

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

// screensSummaries reports whether Screen can change what a listing shows. If not, a listing reads no bodies.
func (c Config) screensSummaries() bool {
	return c.Selects != nil || !c.Filter.keepsAll() || c.Source.Features().HidesColumns
}

// mappingChanged returns a test for a parked event that may have been made from columns that are not mapped now.
func (c Config) mappingChanged() func(state.Summary) bool {
	today := c.Source.Features().MappingID
	return func(summary state.Summary) bool { return today != "" && summary.Mapping != today }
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
	summary.AggregateType, summary.AggregateID = state.Abridge(screened.AggregateType), state.Abridge(wire.Text(screened.AggregateID))
	switch {
	case screened.Fault != nil:
		summary.Reason = state.Abridge(screened.Err().Error())
	case summary.Reason != "":
		summary.Reason = "the reason may quote a column that is now excluded, so it is not shown until the next retry"
	}
	return summary
}

// ListParked visits the parked events in the route's store, in order, as today's config lets them be seen.
func (c Config) ListParked(ctx context.Context, visit func(Shown)) error {
	var pages [][]uint64
	screens, remapped, bytes := c.screensSummaries(), c.mappingChanged(), 0
	list := func(after uint64) ([]relay.ParkedEvent, error) { return c.Store.ListParked(ctx, after) }
	err := EachParked(list, func(parked relay.ParkedEvent, summary state.Summary) {
		// Once one event has to be read, so do all after it, which keeps them in order.
		if screens = screens || remapped(summary); !screens {
			visit(Shown{Ordinal: parked.Ordinal, Summary: summary})
			return
		}
		if bytes += summary.Size; len(pages) == 0 || len(pages[len(pages)-1]) == eventsPerLoad || bytes > screenBytes {
			pages, bytes = append(pages, nil), summary.Size
		}
		pages[len(pages)-1] = append(pages[len(pages)-1], parked.Ordinal)
	})
	if err != nil {
		return err
	}
	for _, ordinals := range pages {
		parked, err := c.Store.ReadParked(ctx, ordinals)
		if err != nil {
			return err
		}
		slices.SortFunc(parked, func(a, b relay.ParkedEvent) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
		shown, err := c.Show(ctx, parked)
		if err != nil {
			return err
		}
		for _, each := range shown {
			visit(each)
		}
	}
	return nil
}

// screenListed screens the parked events that the status page lists, since their first retry may be far off.
func (s *session) screenListed(ctx context.Context, listed []*bay) error {
	screens, remapped := s.config.screensSummaries(), s.config.mappingChanged()
	for _, b := range listed {
		if !screens && !remapped(b.first) {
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
