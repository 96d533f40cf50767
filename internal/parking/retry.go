package parking

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// retry is a stored event that is in the window.
type retry struct {
	queue     *queue
	ordinal   uint64
	loaded    Loaded
	footprint int
	isTrial   bool
}

func (x *Index) bytesOf(retried *retry) *int {
	if retried.isTrial {
		return &x.trialBytes
	}
	return &x.retryBytes
}

// IsRetry reports whether an event in the window is a stored one.
func (x *Index) IsRetry(event *relay.Event) bool { return x.retries[event] != nil }

// IsDeferred reports whether an event in the window is a stored one of a deferred aggregate.
func (x *Index) IsDeferred(event *relay.Event) bool {
	retried := x.retries[event]
	return retried != nil && retried.queue.hold.Deferred
}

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
	if x.retries[event] != nil {
		retried := x.endRetry(event)
		x.remove(retried.queue, retried.ordinal)
		x.unpark = append(x.unpark, retried.ordinal)
		x.continueTurn(retried.queue)
	}
}

func (x *Index) endRetry(event *relay.Event) *retry {
	retried := x.retries[event]
	delete(x.retries, event)
	*x.bytesOf(retried) -= retried.footprint
	retried.queue.inWindow--
	return retried
}

// failRetry holds the rest of an event's aggregate. The caller must then call continueTurn.
func (x *Index) failRetry(event *relay.Event) *retry {
	retried := x.endRetry(event)
	q := retried.queue
	q.hold.Live = true
	q.hold.Retried = true
	x.publishHold(q)
	return retried
}

// KeepParked ends the retry of an event that was rejected. The reason is empty if it was only behind one that failed.
func (x *Index) KeepParked(event *relay.Event, reason string, now time.Time) {
	retried := x.failRetry(event)
	q := retried.queue
	defer x.continueTurn(q)
	if reason == "" {
		// A deferred aggregate must have a turn to come, whatever has ended this one.
		if q.hold.Deferred && q.nextWait == nil {
			q.nextWait = &Wait{RetryAt: now}
		}
		return
	}
	q.nextWait = nil
	known := state.Summary{Aggregate: q.key, ParkedAt: now}
	if q.first != nil {
		known = *q.first
	}
	stored := retried.storable(event)
	if stored == nil {
		x.setFirst(q, new(ScreenSummary(known, event)))
		return
	}
	// A reason is often new in its details alone, such as a request's id. That is not worth a write.
	outdated := known.Reason == "" || retried.loaded.Redacted
	if stub := retried.loaded.Stub; stub != nil {
		outdated = state.Abridge(reason) != known.Reason || stored.Ref() != stub.Ref()
	}
	if outdated {
		parked := state.NewParked(retried.ordinal, stored, reason, now)
		x.amend(parked)
		first, _ := state.Describe(parked) // It has just been encoded.
		x.setFirst(q, &first)
	}
}

// KeepDeferred ends the retry of an event that has to wait. An event that was rejected
// before stays parked. It may wait for its lane as a deferred one does, but has no time of its own.
func (x *Index) KeepDeferred(event *relay.Event, wait Wait, now time.Time) {
	behindFailure := x.retries[event].queue.hold.Retried
	retried := x.failRetry(event)
	q := retried.queue
	defer x.continueTurn(q)
	if behindFailure {
		return
	}
	wasRejected := q.first != nil && q.first.Reason != ""
	if !wasRejected || wait.RetryAt.IsZero() {
		q.nextWait = &wait
	}
	if wasRejected {
		return
	}
	if !q.hold.Deferred {
		q.since = now.Unix()
		x.setFirst(q, nil)
	}
	if stored := retried.storable(event); stored != nil && !retried.loaded.Deferred {
		x.amend(state.NewDeferred(retried.ordinal, stored, wait.Wait, time.Unix(q.since, 0)))
	}
}

// storable returns what may replace the stored copy of the event, or nil if that has to stay as it is.
func (r *retry) storable(event *relay.Event) *relay.Event {
	switch {
	case r.loaded.Redacted && (event.Fault != nil || ordering.AggregateKey(event) != r.queue.key):
		return nil // The store keeps the whole event, in its aggregate, for a config that lets it be sent.
	case r.loaded.Stub != nil && event.Fault == nil:
		return r.loaded.Stub // An event that the sink refuses stays a stub, so that it can be repaired further in the source.
	}
	return event
}

func (x *Index) amend(parked relay.ParkedEvent) {
	parked.Amends = true
	x.park = append(x.park, parked)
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
