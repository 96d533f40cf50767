package relay

import (
	"context"
	"errors"
	"time"
)

// Sink is a destination for events.
type Sink interface {
	// Connect returns once the destination has answered. The context covers
	// only the connecting, not the writer's life.
	Connect(ctx context.Context, options WriteOptions) (Writer, error)
}

// WriteOptions are what a route tells its sink.
type WriteOptions struct {
	// Route is the route's name.
	Route string
	// Scope goes into transport deduplication ids. It is the same across
	// retries and restarts, and differs between sources and after a reset.
	Scope string
	// Calls is the most Publish calls that will be open at once.
	Calls int
	// Timeout is how long the route waits for one call.
	Timeout time.Duration
	// Warn reports a risk that fails no event. The kind is a metric label, so
	// it comes from a small fixed set. Warn may be called from any goroutine.
	Warn func(kind, message string)
	// Leading reports whether the route still holds its lease. A writer that asks just before
	// it writes to the network sends less after a freeze. It is nil where no lease applies.
	Leading func() bool
	// Notes is nil unless the writer is a running route's.
	Notes Notes
}

// Notes are a few short values that a sink stores with its route's checkpoint. They last
// through restarts, takeovers and resets. The methods must not be called concurrently.
type Notes interface {
	// Get returns "" for a key that has no value.
	Get(key string) string
	// Set returns once the value is stored, or ErrNotesFull if there is no room for a new key.
	Set(ctx context.Context, key, value string) error
}

// ErrNotesFull means that a route stores no more notes for its sink.
var ErrNotesFull = errors.New("the route stores no more notes for its sink")

// Writer is a connected sink.
type Writer interface {
	Limits() CallLimits
	// Lane says where an event goes. It is never called concurrently. An error
	// rejects the event or stops the route before it; see ResultOf.
	Lane(ctx context.Context, event *Event) (Lane, error)
	// Publish makes one attempt and returns a Result for each event, in input
	// order, no later than the context's deadline. Calls run concurrently.
	Publish(ctx context.Context, lane Lane, events []*Event) []Result
	// Close abandons whatever is unsettled.
	Close()
}

// Confirmer is a Writer whose destination can accept an event and still not keep it.
// The route stores a checkpoint only after a Confirm that began once its events were accepted.
// It never calls Confirm on a Transactor, whose Prepare must make the same check.
type Confirmer interface {
	// Confirm returns nil if the destination has every event accepted before the call. After
	// Retry or Throttled the route asks again. After any other error it connects a new
	// writer, and sends all that follows the last stored checkpoint. Calls may run concurrently.
	Confirm(ctx context.Context) error
}

// Transactor is a Writer whose accepted events stay invisible until it commits.
// Connecting one ends the transaction of any earlier writer with the same Route
// and Scope, and fences that writer. A call begins a transaction if none is open.
// After any result but Accepted or Rejected, the route commits no more.
type Transactor interface {
	// Prepare is called with no call open. Its token is for Committed.
	Prepare(ctx context.Context) (token string, err error)
	// Commit follows Prepare. After an error, only Committed can tell what happened.
	Commit(ctx context.Context) error
	// Committed tells the fate of the last transaction that an earlier writer prepared.
	Committed(ctx context.Context, token string) (bool, error)
}

// Lane is a destination and partition. All events of one call share a lane.
type Lane struct {
	Destination string
	Partition   int32
}

// CallLimits say what a writer can take in one call.
type CallLimits struct {
	Events int
	// Bytes bounds the events' total Size. A larger event is sent alone.
	Bytes int
	// Serial promises that a failed event fails all later ones in its call.
	// Such a writer gets one call per lane at a time, which may hold many
	// events of one aggregate, and a retry begins with the events that failed.
	// Any other writer gets at most one unsettled event of each aggregate.
	Serial bool
	// GroupByID makes aggregates of different types that share an id count as one.
	GroupByID bool
}
