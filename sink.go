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
	// Features lists what else the sink can do. It must not connect.
	Features() SinkFeatures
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
	Notes SinkNotes
	// OutboxColumns looks up the types of the outbox's columns, for a format that shows them. It is nil if the source has no outbox table.
	OutboxColumns func(ctx context.Context) (OutboxColumns, error)
}

// SinkNotes are a few short values that a sink stores with its route's checkpoint. They last
// through restarts, takeovers and resets. The methods must not be called concurrently.
type SinkNotes interface {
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
	// Each Result but an accepted one has an Err.
	Publish(ctx context.Context, lane Lane, events []*Event) []Result
	// Features lists what else the writer can do.
	Features() WriterFeatures
	// Close abandons whatever is unsettled, and does not wait for a destination that is down.
	// A call that is still open, or that comes later, must return as usual and must not panic.
	Close()
}

// Lane is a destination and partition. All events of one call share a lane.
type Lane struct {
	Destination string
	Partition   int32
}

// CallLimits say what a writer can take in one call. Events and Bytes are at least 1.
type CallLimits struct {
	Events int
	// Bytes bounds the events' total Size. A larger event is sent alone.
	Bytes int
	// Serial promises that a failed event fails all later ones in its call.
	// Such a writer gets one call per lane at a time, which may hold many
	// events of one aggregate. A retry usually begins with the events that failed, but the
	// route may try other aggregates first, and may send a new copy of an event that failed.
	// Any other writer gets at most one unsettled event of each aggregate.
	Serial bool
	// GroupByID makes aggregates of different types that share an id count as one.
	GroupByID bool
}
