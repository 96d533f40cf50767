package parking

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// retry is a parked event that is in the window.
type retry struct {
	queue   *queue
	ordinal uint64
	loaded  Loaded
}

// IsRetry reports whether an event in the window is a parked one.
func (x *Index) IsRetry(event *relay.Event) bool { return x.retries[event] != nil }

// IsFiltered reports whether an event in the window is a parked one that the filter now leaves out.
func (x *Index) IsFiltered(event *relay.Event) bool {
	retried := x.retries[event]
	return retried != nil && retried.loaded.Filtered
}

// Release unparks an event that has been delivered or dropped. It does nothing for a live event.
func (x *Index) Release(event *relay.Event) {
	if len(x.retries) == 0 {
		return
	}
	if retried := x.retries[event]; retried != nil {
		delete(x.retries, event)
		retried.queue.inWindow--
		x.remove(retried.queue, retried.ordinal)
		x.unpark = append(x.unpark, retried.ordinal)
	}
}

// KeepParked ends the retry of an event that has failed. The reason is empty if it was only behind one that failed.
func (x *Index) KeepParked(event *relay.Event, reason string, now time.Time) {
	retried := x.retries[event]
	delete(x.retries, event)
	q := retried.queue
	q.inWindow--
	q.hold = ordering.Hold{Live: true, Retried: true}
	x.publishHold(q)
	if reason == "" {
		return
	}
	if retried.loaded.Redacted && (event.Fault != nil || ordering.AggregateKey(event) != q.key) {
		// The store keeps the whole event, in its aggregate, for a config that lets it be sent.
		q.first = ScreenSummary(q.first, event)
		x.listChanged = true
		return
	}
	// A reason is often new in its details alone, such as a request's id. That is not worth a write.
	outdated := q.first.Reason == "" || retried.loaded.Redacted
	if stub := retried.loaded.Stub; stub != nil {
		// An event that the sink refuses stays a stub, so that it can be repaired further in the source.
		if event.Fault == nil {
			event = stub
		}
		outdated = state.Abridge(reason) != q.first.Reason || event.Ref() != stub.Ref()
	}
	if outdated {
		parked := state.NewParked(retried.ordinal, event, reason, now)
		parked.Amends = true
		x.park = append(x.park, parked)
		q.first, _ = state.Describe(parked) // It has just been encoded.
		x.listChanged = true
	}
}

// ScreenSummary returns what may be shown of a parked event that the present config redacts. If the filter leaves the event out, pass nil.
func ScreenSummary(summary state.Summary, screened *relay.Event) state.Summary {
	if screened == nil {
		const reason = "the filter now leaves it out, so its next retry drops it"
		return state.Summary{Aggregate: summary.Aggregate, Size: summary.Size, ParkedAt: summary.ParkedAt, Reason: reason}
	}
	summary.ID = state.Abridge(screened.ID)
	summary.EventType = state.Abridge(screened.Type)
	summary.AggregateType = state.Abridge(screened.AggregateType)
	summary.AggregateID = state.Abridge(format.Text(screened.AggregateID))
	switch {
	case screened.Fault != nil:
		summary.Reason = state.Abridge(screened.Err().Error())
	case summary.Reason != "":
		summary.Reason = "the reason may quote a column that is now excluded, so it is not shown until the next retry"
	}
	return summary
}
