package parking

import (
	"cmp"
	"slices"
	"time"

	"github.com/relay/relay/internal/state"
)

// Aggregate describes an aggregate that has parked events.
type Aggregate struct {
	Events int
	// Ordinal is that of the first event, if that is known. First has no ID, EventType or
	// Reason from when the first event is released until the next is rejected.
	Ordinal uint64
	First   state.Summary
}

// Oldest returns up to so many of the aggregates that have been parked the longest.
func (x *Index) Oldest(most int) (oldest []Aggregate) {
	queues := make([]*queue, 0, most+1)
	for _, q := range x.queues {
		if !q.hold.Deferred && (len(queues) < most || byAge(q, queues[most-1]) < 0) {
			at, _ := slices.BinarySearchFunc(queues, q, byAge)
			queues = slices.Insert(queues, at, q)
			queues = queues[:min(len(queues), most)]
		}
	}
	for _, q := range queues {
		oldest = append(oldest, Aggregate{Events: q.events, Ordinal: q.firstOrdinal(), First: *q.first})
	}
	return oldest
}

// firstOrdinal is at most that of the queue's first event.
func (q *queue) firstOrdinal() uint64 {
	if len(q.listed) == 0 {
		return q.listedTo + 1
	}
	return q.listed[0].ordinal
}

func byAge(a, b *queue) int {
	return cmp.Or(cmp.Compare(a.firstOrdinal(), b.firstOrdinal()), cmp.Compare(a.key, b.key))
}

// TakeListChanged reports whether the result of Oldest may have changed since the last call of this method.
func (x *Index) TakeListChanged() bool {
	changed := x.listChanged
	x.listChanged = false
	return changed
}

// ReplaceFirst replaces the First of an aggregate that Oldest has just returned.
func (x *Index) ReplaceFirst(summary state.Summary) {
	x.queues[summary.Aggregate].first = &summary
	x.listChanged = true
}

// DeferredSince returns when the oldest deferred event was stored, or zero. It looks at every aggregate.
func (x *Index) DeferredSince() time.Time {
	if x.deferred.Aggregates == 0 {
		return time.Time{}
	}
	var oldest *queue
	for _, q := range x.queues {
		if q.hold.Deferred && (oldest == nil || q.since < oldest.since) {
			oldest = q
		}
	}
	return time.Unix(oldest.since, 0)
}

// DeferralReason is the last error for which an aggregate was deferred.
func (x *Index) DeferralReason() string { return x.deferralReason }

// Awaiting counts the stored events that wait for a lane, and those that wait for the dead-letter target.
type Awaiting struct{ Lanes, Target int }

// Awaiting looks at every aggregate that waits.
func (x *Index) Awaiting() (counts Awaiting) {
	for _, g := range x.groupOrder {
		events := 0
		if g.probe != nil {
			events = g.probe.events
		}
		for _, q := range g.queues {
			events += q.events
		}
		if g.waitsFor.Target {
			counts.Target += events
		} else {
			counts.Lanes += events
		}
	}
	return counts
}
