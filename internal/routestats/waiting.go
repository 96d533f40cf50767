package routestats

import "time"

// Blame is the smallest thing that explains the failures of a route's calls.
type Blame string

// An event is blamed if its destination takes other events, and a destination if the sink's other destinations do.
// If there was nothing else to try, the sink is blamed.
const (
	BlameEvents       Blame = "events"
	BlameDestinations Blame = "destinations"
	BlameSink         Blame = "sink"
)

// Failing describes the events that wait because a call has failed.
type Failing struct {
	// Blame is empty if there are none.
	Blame Blame
	// Events counts those that have failed and those that wait for a failing destination.
	Events int
	// Destinations names up to five of the failing topics, partitions or URLs.
	Destinations []string
	// Reason is the last failure's error, and Throttled is set if that asked for less traffic.
	Reason    string
	Throttled bool
	// Since is when the event or destination that has been failing the longest first failed.
	Since time.Time
	// SinkSince is set if the sink is blamed. No failing lane of it has had a success since.
	SinkSince time.Time
	// Until is when the last of the waits that the sink has asked for with Retry-After ends, or zero.
	Until time.Time
}

// Deferred describes the events that wait in the store for a retry, a destination or the dead-letter target.
type Deferred struct {
	Events, Bytes, Aggregates int
	// Since is when the oldest of them was deferred, and Reason is the last error for which an aggregate was.
	Since  time.Time
	Reason string
	// Full is set while the route does not read, because the deferred events have reached a limit.
	Full bool
}

// TargetWait describes a dead-letter target that is failing.
type TargetWait struct {
	Name string
	// Events counts the dead letters, and the deferred events that wait for the target.
	Events int
	// Reason is the target's last error. Since is when it began to fail.
	Reason string
	Since  time.Time
}
