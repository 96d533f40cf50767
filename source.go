package relay

import (
	"context"
	"log/slog"
	"time"
)

// Position is a place between two events of a source: a JSON object that only that source interprets.
// A store may reorder its keys and change its spacing. The empty string is no position.
type Position string

// Point names a place that a source can turn into a Position.
type Point string

// The points at which a route can start.
const (
	// Earliest lies before the oldest event that the source still has.
	Earliest Point = "earliest"
	// Latest lies after every event committed so far. For a source with SlotPerRoute,
	// a new route's Latest is where its slot was created, which may be in Provisioner.Setup.
	Latest Point = "latest"
)

// Source is an ordered history of events. Its methods may be called
// concurrently, and each must bound its own wait.
type Source interface {
	// Start returns the first position of a route that has no checkpoint. It must be safe to repeat.
	Start(ctx context.Context, route string, at Point) (Position, error)
	// End returns the position after every event committed so far. It changes nothing that a reader returns.
	// Only a source with no History must be able to open a reader there, for `relay tail`.
	End(ctx context.Context) (Position, error)
	// Reached reports whether every event before end also lies before at. It is false if at is empty or from another source.
	Reached(at, end Position) bool
	// Open starts a reader. It returns a *GapError if events after options.From are no longer available,
	// or if the position is damaged or from another source.
	Open(ctx context.Context, options ReadOptions) (Reader, error)
	// Store returns the store of one route's checkpoint, lease and parked events. It does not connect.
	// The engine uses no other store, so a source may rely on where this one keeps its data.
	Store(route string) Store
	// Features lists what else the source can do. It must not connect.
	Features() SourceFeatures
}

// ReadOptions say where a reader starts and stops.
type ReadOptions struct {
	// Route names the reader. The source keeps the events that this route's
	// checkpoint has not passed. A reader with no route must change nothing.
	// If the source has a History, relay opens such a reader only to check From, and never calls its Next.
	Route string
	From  Position
	// Settled lists, in ascending order, the events after From that were already delivered or parked.
	// The reader may return them again. The route does not send them.
	Settled []Mark
	// Parked lists the parked stubs as of From, as in Committed. It is empty for a reader with no route.
	Parked []ParkedStub
	// Start is the route's first point, for any part of the source that is new to the route.
	Start Point
	// Until, if set, ends the reader once it has Reached that position.
	Until Position
	// Generation is the leading part of every event's Sequence; see AppendSequence.
	Generation uint32
	// Changes is ignored by a source without the feature FetchChange.
	Changes ChangeOptions
	// BatchBytes bounds a batch's total Footprint. A larger event comes in a batch of its own,
	// as do events that no position can separate, such as those of one DynamoDB record.
	BatchBytes int
	// Lease is how soon a frozen reader must lose whatever it holds exclusively, such as a replication slot.
	Lease time.Duration
	Log   *slog.Logger
	// Report sets a gauge or adds to a counter. Any goroutine may call it. It is never nil.
	Report func(metric Metric, value float64)
	// Fail ends the reader even while nobody is calling Next. Any goroutine may call it. It is never nil.
	Fail func(error)
}

// Metric is a number that a source reports for each of its routes. It is a counter
// if its name ends in "_total", and otherwise a gauge.
type Metric struct{ Name, Help string }

// Reader is an open source. It holds no lock, transaction or query between
// calls, so the route may pause for as long as it likes.
type Reader interface {
	// Next returns the next batch, which is empty when the source is idle, or io.EOF past
	// ReadOptions.Until. It is never called concurrently. After any error the route closes
	// the reader, and opens another at its stored checkpoint.
	Next(ctx context.Context) (Batch, error)
	// Commit reports a checkpoint that is durably stored, so the source may discard what lies
	// before it. Any goroutine may call Commit, even after Close. It must not block.
	Commit(Committed)
	// Features lists what else the reader can do.
	Features() ReaderFeatures
	Close()
}

// Batch is a run of events in delivery order. An empty batch only moves the position.
type Batch struct {
	Events []*Event
	// Position follows the last event: a reader opened there returns none of
	// this batch's events or earlier ones, apart from those in AwaitingRemoval, and all of the later ones.
	Position Position
	// CaughtUp reports that the reader has by now returned every event that
	// was committed before it was opened.
	CaughtUp bool
	// Old is set during a snapshot or a backfill. The route then lets other routes' calls go first.
	Old bool
	// Blocked marks an empty batch for which the reader could not look for events. The route counts it as no answer.
	Blocked bool
	// NotBefore is a time, by this host's clock, before which none of the batch's events was committed. It is zero if the
	// source cannot tell. With it, the route's lag stays true when the application writes a wrong time into an event.
	NotBefore time.Time
}

// Committed is a checkpoint that the route has durably stored.
type Committed struct {
	// Position has only delivered or parked events before it.
	Position Position
	// Settled lists, in ascending order, the delivered or parked events that a new reader may return again.
	Settled []Mark
	// Parked lists, by ascending Ordinal, every stub with a Ref that is parked as of this checkpoint. The source must
	// keep their events. A stub that an operator has skipped stays listed for a moment; the route then commits the
	// same checkpoint again without it, even if the route is idle or paused. The reader may keep the slice, and must not change it.
	Parked []ParkedStub
}

// ParkedStub is a parked event whose contents only the source has.
type ParkedStub struct {
	// Ordinal is that of the ParkedEvent.
	Ordinal uint64
	// Ref is the Ref of the stub's Fault, and is never empty.
	Ref string
	// ID is the event's id, cut short so that it can be logged.
	ID string
	// Event is the stub as it is stored, without its Payload. It has only its Fault if the stored form cannot be decoded.
	// A reader is given the same pointer until a retry rewrites the stub.
	Event *Event
}

// ReaderFeatures are the optional parts of a Reader. A nil field means that the reader lacks the feature.
type ReaderFeatures struct {
	// AwaitingRemoval is for a source that tracks progress by removing events, so that a new reader
	// returns all that are left. It lists the events before a position that are not removed yet. The route
	// stores them as settled, so that it sends none again. Any goroutine may call it, even after Close.
	AwaitingRemoval func(before Position) []Mark
	// Switcher is set if the reader was opened at a checkpoint of another source type.
	Switcher Switcher
}

// Switcher moves a route from one source type to another, such as from polling to the WAL. Its
// reader reads as the old type did, with the same positions, marks and sequences, until the route switches.
type Switcher interface {
	// CanSwitch reports whether the new type can carry on after the last batch.
	// If so, no earlier reader has returned an event that follows that batch.
	CanSwitch() bool
	// Switch returns the new type's position after the last batch. The route calls it once all events are settled.
	Switch(ctx context.Context) (Position, error)
}
