package admin

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/state"
)

// judge decides an event's fate, and adds as notes whatever did not decide it.
func (r *routeSearch) judge(t *trace) RouteFate {
	fate, decisive := r.decide(t)
	fate.Route = r.config.Name
	for i, record := range t.records {
		// An event that is sent again after a crash can leave the same record twice.
		if i != decisive && !record.Unconfirmed && (decisive < 0 || record.Kind != t.records[decisive].Kind) {
			fate.Notes = append(fate.Notes, fmt.Sprintf("it was %s at %s by %s: %s", record.Kind, moment(record.At), record.By, record.Reason))
		}
	}
	for _, message := range t.messages {
		if message.replayed && message.place != fate.Place {
			fate.Notes = append(fate.Notes, "a replay sent it to "+message.place.String())
		}
	}
	if t.found.Event != nil {
		if rows := r.search.known[state.Abridge(t.found.Event.ID)]; rows > 1 {
			fate.Notes = append(fate.Notes, fmt.Sprintf("%d events have this id, and relay cannot tell their records and messages apart", rows))
		}
	}
	return fate
}

// decide also returns the index of the record that gives the fate, or -1.
func (r *routeSearch) decide(t *trace) (_ RouteFate, record int) {
	var leftOut string
	if event := t.found.Event; event != nil {
		leftOut = r.config.Filter.WhyNot(event)
	}
	live := slices.IndexFunc(t.messages, func(m message) bool { return !m.replayed })
	switch {
	case t.stored != nil:
		return storedFate(*t.stored), -1
	case live >= 0:
		return RouteFate{Fate: FateDelivered, Place: t.messages[live].place}, -1
	case r.failure != nil:
		return RouteFate{Fate: FateUnknown, Reason: "cannot read the route: " + r.failure.Error()}, -1
	case t.side == relay.After && leftOut != "":
		return RouteFate{Fate: FateFiltered, Reason: leftOut}, -1
	case t.side == relay.After:
		return r.pendingFate(), -1
	case r.record.Position == "":
		return RouteFate{Fate: FateUnknown, Reason: "the route has not run yet, and the event is not among those that it will read"}, -1
	}
	resent, doubt := r.lastReading(t)
	if last := len(t.records) - 1; last >= 0 && !t.records[last].At.Before(resent) {
		return recordedFate(t, t.records[last]), last
	}
	doubt = cmp.Or(r.doubtOfPlace(t), doubt, r.doubtOfChange(t, resent))
	if leftOut != "" && r.doubtOfChange(t, resent) == "" {
		return RouteFate{Fate: FateFiltered, Reason: leftOut}, -1
	}
	doubt = cmp.Or(doubt, r.doubtOfRecords(t, resent))
	switch {
	case doubt != "" && len(t.messages) > 0:
		return RouteFate{Fate: FateDelivered, Reason: "a replay sent it", Place: t.messages[0].place}, -1
	case doubt != "" && t.absent:
		return RouteFate{Fate: FateUnknown, Reason: doubt + "; the sink does not have it"}, -1
	case doubt != "":
		return RouteFate{Fate: FateUnknown, Reason: doubt}, -1
	case t.absent:
		return RouteFate{Fate: FateUnknown, Reason: "the checkpoint has passed it, but the sink does not have it; run `relay verify " + r.config.Name + "`"}, -1
	}
	return RouteFate{Fate: FateDelivered}, -1
}

func (r *routeSearch) pendingFate() RouteFate {
	fate := RouteFate{Fate: FatePending}
	status := statusIn(r.config, r.record)
	problems := health.Find(statsOf(r.config, r.record, status, storedEvents{}), time.Now())
	delays := health.Delays(r.config.Name, health.Without(problems, health.Stopped, health.Paused))
	switch {
	case r.record.Position == "" && r.config.Start == relay.Latest && !r.config.Source.Features().SlotPerRoute:
		return RouteFate{Fate: FateUnknown, Reason: "the route has not run yet, and with `start: latest` it will leave out all earlier events"}
	case r.record.Position == "" && delays == "":
		fate.Reason = "the route has not run yet"
	case r.record.Gap != "":
		fate.Reason = "the route is halted at a gap; see `relay status`"
	case isPaused(r.record):
		fate.Reason = "the route is paused"
	case delays != "":
		fate.Reason = delays
	case r.record.Holder == "":
		fate.Reason = "no instance is running the route"
	}
	return fate
}

func recordedFate(t *trace, record droplog.Record) RouteFate {
	// The event has left the store, so either the skip removed it or the route sent it.
	if record.Unconfirmed && !t.absent {
		return RouteFate{Fate: FateUnknown, Reason: fmt.Sprintf("%s began to skip it at %s, and that command did not finish; "+
			"either it was skipped, or the route sent it afterwards", record.By, moment(record.At))}
	}
	return RouteFate{Fate: Fate(record.Kind), Reason: record.Reason, At: record.At, By: record.By, Comment: record.Comment, Target: record.Target}
}

// follows reports whether the event is sure to lie after a position at which the route was at a time. Either may be zero.
func (r *routeSearch) follows(t *trace, position relay.Position, settled []relay.Mark, at time.Time) bool {
	side := r.sideOf(t, position, settled)
	return side == relay.After || side == relay.SideUnknown && !at.IsZero() && t.settledAfter().After(at)
}

// sideOf is for a position of the route's past.
func (r *routeSearch) sideOf(t *trace, position relay.Position, settled []relay.Mark) relay.Side {
	if t.found.SideOf == nil || position == "" || r.config.Source.Features().ConsumedBy != "" {
		return relay.SideUnknown
	}
	return t.found.SideOf(position, settled)
}

// lastReading takes an event that the checkpoint has passed. It returns the time of the last
// reset after which the route read the event, or zero. Or it says why the route may never have read it.
func (r *routeSearch) lastReading(t *trace) (resent time.Time, doubt string) {
	features := r.config.Source.Features()
	resets := r.resets
	// A reset moves no row of such a source, and an event that the source has lost was not read again.
	if features.ConsumedBy != "" || t.found.Event == nil {
		resets = nil
	}
	for _, reset := range slices.Backward(resets) {
		from, _ := archive.ParseToken(reset.From) // A damaged token gives no position.
		reached, _ := archive.ParseToken(reset.Reached)
		unplaced := r.sideOf(t, reached, nil) == relay.SideUnknown
		switch {
		case reset.To == string(relay.AtCheckpoint):
		case reset.Finished && r.follows(t, reached, nil, reset.At),
			reset.Finished && unplaced && reset.To == string(relay.Earliest) && !features.SlotPerRoute && !t.mayPredate:
			return reset.At, ""
		case r.sideOf(t, from, nil) == relay.Before, !reset.Finished && t.settledAfter().After(reset.At):
		default:
			return time.Time{}, fmt.Sprintf("%s reset the route to %s at %s, which may have passed over it", reset.By, reset.To, moment(reset.At))
		}
	}
	if len(resets) >= maxLoggedResets && !t.settledAfter().After(resets[0].At) {
		return time.Time{}, "the log of the route's resets reaches back only to " + moment(resets[0].At)
	}
	return time.Time{}, r.doubtOfStart(t)
}

// doubtOfStart says why the event may lie before the route's first position.
func (r *routeSearch) doubtOfStart(t *trace) string {
	features := r.config.Source.Features()
	coverage := r.records.coverage
	if began := r.began(); !began.IsZero() && !r.follows(t, coverage.Start, nil, began) {
		if r.sideOf(t, coverage.Start, nil) == relay.Before {
			return "it lies before the route's start: the route began at the latest event at " + moment(began)
		}
		return "it may lie before the route's start: the route began at the latest event at " + moment(began)
	}
	// A row that is still pending, but settled, can only have been settled by this route.
	marked := features.ConsumedBy != "" && t.found.SideOf != nil && t.found.SideOf(r.record.Position, nil) == relay.Before
	first := cmp.Or(coverage.First, coverage.Since)
	switch {
	case !first.IsZero() && t.settledAfter().After(first):
	case marked:
		return "its row is marked as sent, but another program may have marked it before the route first ran"
	case t.mayPredate, features.TakeoverSlot != "":
		return "it may lie before the route's start, since it is older than the route's first run"
	}
	return ""
}

func (r *routeSearch) doubtOfPlace(t *trace) string {
	switch {
	case t.found.Event == nil:
		return "the source no longer has it, and the route has no record of it"
	case t.side == relay.SideUnknown:
		return "the source cannot tell whether the route's checkpoint has passed it"
	}
	return ""
}

func (r *routeSearch) doubtOfChange(t *trace, resent time.Time) string {
	change := r.change
	if change.Position == "" || resent.After(change.At) || r.follows(t, change.Position, change.Settled, change.At) {
		return ""
	}
	return "the route's destination, filter or format changed at " + moment(change.At) + ", and it may have passed the event before that"
}

func (r *routeSearch) doubtOfRecords(t *trace, resent time.Time) string {
	for _, limit := range r.records.limits() {
		if !r.follows(t, limit.position, nil, limit.until) && (limit.until.IsZero() || !resent.After(limit.until)) {
			return "the checkpoint has passed it, but it may have been skipped, dead-lettered or expired, since " + limit.text
		}
	}
	return ""
}

// describe adds to an event what the route may show of it.
func (r *routeSearch) describe(t *trace, into *ExplainedEvent) {
	add := func(aggregateType, aggregateID, eventType string) {
		into.AggregateType = cmp.Or(into.AggregateType, state.Abridge(aggregateType))
		into.AggregateID = cmp.Or(into.AggregateID, state.Abridge(aggregateID))
		into.EventType = cmp.Or(into.EventType, state.Abridge(eventType))
	}
	if event := t.found.Event; event != nil && r.config.Filter.Keeps(event) && !r.config.Filter.Undecided(event) {
		add(event.AggregateType, format.Text(event.AggregateID), event.Type)
		if year := event.Time.UTC().Year(); year >= 0 && year <= 9999 && !t.found.Undated {
			into.Time = event.Time.UTC()
		}
	}
	if t.stored != nil {
		add(t.stored.AggregateType, t.stored.AggregateID, t.stored.EventType)
	}
	for _, record := range t.records {
		add(record.AggregateType, record.AggregateID, record.EventType)
	}
}

func moment(at time.Time) string { return at.UTC().Format(time.RFC3339) }
