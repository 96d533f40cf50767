package relay

import (
	"cmp"
	"fmt"
	"time"
)

// The limits that hold whatever the source and the sink; docs/reference/input-limits.md lists them.
const (
	// MaxKeySize bounds each of an event's id, aggregate type, aggregate id and type, in bytes.
	MaxKeySize = 64 << 10
	// MaxHeaders bounds the number of an event's headers. A source makes a stub of an event that has more.
	MaxHeaders = 1000
)

// Event is one committed fact on its way to a sink. Nobody changes an event
// once its source has returned it.
type Event struct {
	// ID is the same on every attempt to deliver the event.
	ID            string
	AggregateType string
	AggregateID   string
	Type          string
	// Time is when the event was written.
	Time time.Time
	// Sequence has a fixed width and sorts bytewise in the aggregate's order.
	Sequence string
	// Headers are the writer's own.
	Headers []Header
	// Payload is nil for a NULL payload, which differs from an empty one.
	Payload []byte
	// Change is a row change that is still typed; see ChangeOptions. The encoder makes the body from it, so Payload may be nil.
	Change *Change
	Mark   Mark
	// Replay names the replay that is sending the event again, and is otherwise empty.
	Replay string
	// Barrier makes the event wait for all before it, and all after it wait for it.
	Barrier bool
	// Fault is set if the event was too large to load or could not be parsed. Such an event is called a stub.
	Fault *Fault
	// Origin, if the source sets it, is stored with a parked event. Many events may share one.
	Origin *Origin
}

// Fault says why an event could not be loaded. A stub never reaches a sink. It halts its route
// unless there is a copy to park: a Ref, or a Payload with all that the source had.
// Copies of an event share their Fault, so replace it rather than change it.
type Fault struct {
	// Err says what is wrong, and where the event is. It is never nil.
	Err error
	// Ref is set if the source still has the event; see SourceFeatures.Fetch.
	Ref string
	// RefOrigin is stored with Ref. It lets the source tell the event from another one that has the same Ref.
	RefOrigin string
	// AllHeaders says that the stub has every header of its event, so that a filter can judge it by one that is absent.
	AllHeaders bool
}

// Err returns the error of the event's Fault, or nil if it has none.
func (e *Event) Err() error {
	if e.Fault == nil {
		return nil
	}
	return e.Fault.Err
}

// Ref returns the Ref of the event's Fault, or "" if it has none.
func (e *Event) Ref() string {
	if e.Fault == nil {
		return ""
	}
	return e.Fault.Ref
}

// SetFault makes the event a stub with this error, and keeps any Ref that it has. A nil error changes nothing.
func (e *Event) SetFault(err error) {
	if err == nil {
		return
	}
	var fault Fault
	if e.Fault != nil {
		fault = *e.Fault
	}
	fault.Err = err
	e.Fault = &fault
}

// CheckKeys returns an error if the event has a key past MaxKeySize.
func (e *Event) CheckKeys() error {
	longest := max(len(e.ID), len(e.AggregateType), len(e.AggregateID), len(e.Type))
	if longest > MaxKeySize {
		return fmt.Errorf("its id, aggregate_type, aggregate_id or event_type has %d bytes, and the limit is %d; "+
			"put long text in the payload", longest, MaxKeySize)
	}
	return nil
}

// Parkable reports whether parking the event would lose nothing.
func (e *Event) Parkable() bool { return e.Fault == nil || e.Fault.Ref != "" || e.Payload != nil }

// Forwardable reports whether the event holds all that the source had, so that a dead-letter target can take it.
func (e *Event) Forwardable() bool { return e.Fault == nil || e.Fault.Ref == "" && e.Payload != nil }

// Origin says which columns an event was made from, so that its source can apply a later config to it.
type Origin struct {
	// Mapping is a short id of the config that chose the columns.
	Mapping string `json:"mapping"`
	// Columns has a form of the source's own.
	Columns string `json:"columns"`
}

// Header is a name and value that the writer attached to an event.
type Header struct {
	Name  string
	Value string
}

// Size is the number of bytes of text and payload that the event carries. For a typed change it is an estimate.
func (e *Event) Size() int {
	size := len(e.ID) + len(e.AggregateType) + len(e.AggregateID) + len(e.Type) + len(e.Sequence) + len(e.Replay) + len(e.Payload)
	for _, header := range e.Headers {
		size += len(header.Name) + len(header.Value)
	}
	if e.Change != nil && e.Payload == nil && e.Type != ChangeTombstone {
		size += e.Change.size()
	}
	return size
}

// Footprint estimates the memory that the event takes while a route holds it.
// Buffer limits count in this unit, so that tiny events cannot outgrow them.
func (e *Event) Footprint() int {
	const perEvent, perHeader = 320, 48
	footprint := e.Size() + perEvent + perHeader*len(e.Headers)
	if e.Change != nil {
		footprint += e.Change.overhead()
	}
	return footprint
}

// Mark identifies an event within its source by something that a restart cannot
// change. Marks that share a Major and have consecutive Minors are stored as a run.
type Mark struct {
	Major uint64
	Minor uint64
}

// Compare orders marks by Major, then Minor. This need not be delivery order.
func (m Mark) Compare(other Mark) int {
	return cmp.Or(cmp.Compare(m.Major, other.Major), cmp.Compare(m.Minor, other.Minor))
}
