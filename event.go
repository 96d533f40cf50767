package relay

import (
	"cmp"
	"time"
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
	Mark    Mark
	// Replay names the replay that is sending the event again, and is otherwise empty.
	Replay string
	// Barrier makes the event wait for all before it, and all after it wait for it.
	Barrier bool
	// AllHeaders says that a stub has every header of its event, so that a filter can judge it by one that is absent.
	AllHeaders bool
	// Defect is set on a stub: an event that was too large to load or could
	// not be parsed. It says where the event is. A stub never reaches a sink.
	// It halts its route unless there is a copy to park: a Ref, or a Payload
	// with all that the source had.
	Defect error
	// Ref is set on a stub whose event the source still has, and can read again.
	Ref string
	// RefOrigin is stored with Ref. It lets the source tell the event from another one that has the same Ref.
	RefOrigin string
	// Origin, if the source sets it, is stored with a parked event. Many events may share one.
	Origin *Origin
}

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

// Size is the number of bytes of text and payload that the event carries.
func (e *Event) Size() int {
	size := len(e.ID) + len(e.AggregateType) + len(e.AggregateID) + len(e.Type) + len(e.Sequence) + len(e.Replay) + len(e.Payload)
	for _, header := range e.Headers {
		size += len(header.Name) + len(header.Value)
	}
	return size
}

// Footprint estimates the memory that the event takes while a route holds it.
// Buffer limits count in this unit, so that tiny events cannot outgrow them.
func (e *Event) Footprint() int {
	const perEvent, perHeader = 320, 48
	return e.Size() + perEvent + perHeader*len(e.Headers)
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
