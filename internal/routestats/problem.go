package routestats

import "time"

// Problem is one thing that is wrong with a route. Package health finds problems, and describes them.
// A leader stores its problems in its report, so the JSON is a stored format.
type Problem struct {
	Kind     string `json:"kind"`
	Severity string `json:"severity"`
	// Count is the number of events or tables that the problem concerns, or zero.
	Count int `json:"count,omitempty"`
	// Reason is an error's text, which may quote an event or a sink's answer.
	Reason string `json:"reason,omitempty"`
	// Subject names the target, the destinations, the saved checkpoint or the first parked event.
	Subject string `json:"subject,omitempty"`
	// Cause picks the advice, for a kind that has several.
	Cause string `json:"cause,omitempty"`
	// Since is when the problem began. Until is when it ends if nothing more happens. Either may be zero.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// Expiring is set if the route's waiting events may expire, and then go to the dead-letter target.
	Expiring bool `json:"expiring,omitempty"`
}

// RecentFor is how long an event stays in a Recent after the last one was added.
const RecentFor = 5 * time.Minute

// Recent counts the events to which something has happened, since the last pause of RecentFor.
type Recent struct {
	Events int
	// Reason and Target are those of the last event.
	Reason, Target string
	First, Last    time.Time
}

// Add counts one event.
func (r *Recent) Add(now time.Time, target, reason string) {
	if !r.Current(now) {
		*r = Recent{First: now}
	}
	r.Events++
	r.Reason, r.Target, r.Last = reason, target, now
}

// Current reports whether the last event is less than RecentFor ago.
func (r *Recent) Current(now time.Time) bool { return r.Events > 0 && now.Sub(r.Last) < RecentFor }

// Waits has the times at which the route began to wait for something. Each is zero while the route does not.
// They outlast a session, so that a route that keeps restarting does not hide a long wait.
type Waits struct {
	// Start is for the first attempt, a takeover or a resume to get as far as relaying.
	Start time.Time
	// Read is for the source to return a batch, which may be empty.
	Read time.Time
	// Delivery is for any pending event to be delivered, dead-lettered, parked or deferred.
	Delivery time.Time
	// Store is for the store to answer: with a renewal for a leader, and with the leader's name for a standby.
	Store time.Time
	// Report is for the leader to report to this standby.
	Report time.Time
}
