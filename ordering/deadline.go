package ordering

import (
	"slices"
	"time"

	"github.com/relay/relay"
)

// ExpiresAtHeader is the header in which an event may have a deadline of its own.
const ExpiresAtHeader = "expires_at"

// deadlineLayouts include a timestamptz as Postgres prints it, which is how a column becomes a header.
var deadlineLayouts = [...]string{time.RFC3339, "2006-01-02 15:04:05Z07", "2006-01-02 15:04:05Z07:00"}

// Deadline returns the earlier of the event's own deadline and the end of the ttl, or zero if there is neither.
// It also reports a header that it could not read. A replayed event has no deadline, because it is late
// on purpose. Nor has a barrier, because it cannot be left out.
func Deadline(event *relay.Event, ttl time.Duration) (at time.Time, unreadable bool) {
	if event.Replay != "" || event.Barrier {
		return time.Time{}, false
	}
	if ttl > 0 && !event.Time.IsZero() {
		at = event.Time.Add(ttl)
	}
	header := slices.IndexFunc(event.Headers, func(h relay.Header) bool { return h.Name == ExpiresAtHeader })
	if header < 0 {
		return at, false
	}
	for _, layout := range deadlineLayouts {
		own, err := time.Parse(layout, event.Headers[header].Value)
		if err != nil {
			continue
		}
		if !own.IsZero() && (at.IsZero() || own.Before(at)) {
			return own, false
		}
		return at, false
	}
	return at, true
}

// passedDeadline returns the deadline of an event that is to expire instead of being sent, and otherwise zero.
func (w *Window) passedDeadline(e *entry, now time.Time) time.Time {
	if !w.limits.Expire {
		return time.Time{}
	}
	if at, _ := Deadline(e.event, w.limits.TTL); now.After(at) {
		return at
	}
	return time.Time{}
}
