package admin

import (
	"cmp"
	"context"
	"slices"

	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/route"
)

// maxRecordsPerEvent bounds the records that are shown of one event.
const maxRecordsPerEvent = 10

// readStore reads the parked and deferred events of the route and its replays, and then the records.
func (r *routeSearch) readStore(ctx context.Context) error {
	err := r.eachStored(ctx, r.storedRoute, func(t *trace, event ParkedEvent) {
		if t.stored == nil {
			t.stored = &event
		}
	})
	if err != nil {
		return err
	}
	for _, pin := range r.pins {
		if !pin.isReplay() {
			continue
		}
		err := r.eachStored(ctx, r.withName(r.config.Name+"@"+pin.Name, pin.key), func(t *trace, event ParkedEvent) {
			if len(t.inReplays) < maxRecordsPerEvent {
				t.inReplays = append(t.inReplays, storedFate(event))
			}
		})
		if err != nil {
			return err
		}
	}
	r.records, err = r.readRecords(ctx, func(record droplog.Record) error {
		shown := r.screenRecord(record)
		if r.search.admit(shown.ID, shown.AggregateID) {
			t := r.trace(shown.ID)
			t.records = append(t.records, shown)
			slices.SortStableFunc(t.records, func(a, b droplog.Record) int { return a.At.Compare(b.At) })
			t.records = t.records[max(0, len(t.records)-maxRecordsPerEvent):]
		}
		return nil
	})
	return err
}

// eachStored leaves out an event that the filter leaves out, since the route will drop it.
func (r *routeSearch) eachStored(ctx context.Context, owner *storedRoute, visit func(*trace, ParkedEvent)) error {
	return owner.withConfig(func(settings route.Config) error {
		return scanParked(ctx, settings, func(event storedEvent) error {
			if event.Filtered || !r.search.admit(event.ID, event.AggregateID) {
				return nil
			}
			visit(r.trace(event.ID), owner.describeParked(event))
			if r.search.request.ID != "" {
				return errStopReading
			}
			return nil
		})
	})
}

// screenRecord removes the texts that come from an event, if the config may now hide what they show.
func (r *routeSearch) screenRecord(record droplog.Record) droplog.Record {
	var why string
	switch columns := r.config.ColumnsID(); {
	case columns != "" && columns != record.Config:
		why = "the reason may quote a column that is now excluded, so it is not shown"
	case !r.config.Filter.KeepsTypes(record.AggregateType, record.EventType),
		len(r.config.Filter.Headers) > 0 && !record.At.After(r.change.At):
		why = "the filter may now leave the event out, so the reason is not shown"
	default:
		return record
	}
	record.AggregateType, record.AggregateID, record.EventType, record.Reason = "", "", "", why
	return record
}

func storedFate(event ParkedEvent) RouteFate {
	fate := RouteFate{Route: event.Route, Fate: FateParked, Reason: cmp.Or(event.Reason, waitsForEarlier), At: event.ParkedAt}
	if event.Deferred {
		fate.Fate = FateDeferred
	}
	return fate
}
