// Package custody has what a source may add to relay.Source and relay.Reader, to
// agree with its route on which history it keeps and when it lets that go.
package custody

import (
	"context"
	"fmt"
	"strings"

	"github.com/relay/relay"
)

// ErrFadingGap is a relay.ErrGap whose evidence will not last, as when a counter that
// fell back catches up again. The route stores it, so that only a reset clears it.
var ErrFadingGap = fmt.Errorf("%w", relay.ErrGap)

// ErrRemovedRows is an ErrFadingGap that casts no doubt on the checkpoint, nor on the rows that are left.
var ErrRemovedRows = fmt.Errorf("%w: %s", ErrFadingGap, RemovedRows)

// RemovedRows begins the stored form of an ErrRemovedRows. A stored gap is only text, so this text must not change.
const RemovedRows = "rows left the outbox"

// RemovalAccepter is a Source that can carry on from its checkpoint after an ErrRemovedRows.
type RemovalAccepter interface {
	// AcceptRemovals returns the same place as a position for which no removal up to now is a gap. It stores nothing.
	AcceptRemovals(ctx context.Context, at relay.Position, settled []relay.Mark) (relay.Position, error)
	// ListRemovals returns an ErrRemovedRows for each removal that AcceptRemovals would accept. A reader reports only the first.
	ListRemovals(ctx context.Context, at relay.Position, settled []relay.Mark) ([]error, error)
}

// AccepterOf returns the source as a RemovalAccepter, if it is one and can accept this gap.
func AccepterOf(source relay.Source, gap error) (RemovalAccepter, bool) {
	accepter, accepts := source.(RemovalAccepter)
	return accepter, accepts && gap != nil && strings.HasPrefix(gap.Error(), ErrRemovedRows.Error())
}

// Beginner is a Source whose first position depends on the route.
type Beginner interface {
	// Begin is for a route with no checkpoint. It is safe to repeat.
	Begin(ctx context.Context, route string, point relay.Point) (relay.Position, error)
}

// Anchor is a Source that keeps history for each route separately, as a
// replication slot does. A route takes its first position from these, not from Locate.
type Anchor interface {
	Beginner
	// Restart is for a reset. It may discard the route's history, so once its
	// checks have passed it calls stop, and waits until the route has let go.
	Restart(ctx context.Context, route string, point relay.Point, stop func() error) (relay.Position, error)
}

// Consumer is a Source that uses an event up once a sink has it. It refuses a reset to latest.
type Consumer interface {
	// ConsumedBy names the setting that makes it so.
	ConsumedBy() string
}

// Reloader is a Source that keeps the event behind a stub for as long as the stub is parked.
type Reloader interface {
	// Reload reads the event again, which gives another stub unless it was repaired.
	Reload(ctx context.Context, stub *relay.Event) (*relay.Event, error)
}

// Confirmer is a Reader whose source may drop history once it is told to.
type Confirmer interface {
	// Confirm says that a position is durably checkpointed. Any goroutine may
	// call it, even after Close, and it does not block.
	Confirm(relay.Position)
}

// Remover is a Reader whose source keeps track by removing events, so that a new
// reader returns all that are left, wherever it starts. Any goroutine may call
// its methods, even after Close, and they do not block.
type Remover interface {
	// Lingering lists the events before a position that have not been removed
	// yet. The route stores them as settled, so that none is sent again.
	Lingering(before relay.Position) []relay.Mark
	// Remove says that these events, in ascending order, are durably stored as settled.
	Remove(settled []relay.Mark)
}

// GapResets offers the resets that accept this gap.
func GapResets(route string, source relay.Source, gap error) string {
	if _, accepts := AccepterOf(source, gap); accepts {
		return "`relay checkpoint reset " + route + " --to checkpoint --yes` to carry on with the rows that are left"
	}
	resets := "`relay checkpoint reset " + route + " --to earliest --yes` to send all that the source still has"
	if _, consumes := source.(Consumer); consumes {
		return resets
	}
	return resets + ", or `--to latest` to skip that"
}

// Redactor is a Source whose config can keep some of its data from being sent.
type Redactor interface {
	// Redact takes events that were stored, perhaps under another config. For each it returns the
	// same pointer, or a copy without what may not be sent now. A copy that cannot be sent is a stub.
	Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error)
	// HidesColumns reports whether Redact may change more than the copy of a row that a stub has.
	HidesColumns() bool
}

// Mapper is a Redactor whose config says which columns make an event.
type Mapper interface {
	// MappingID is the relay.Origin.Mapping of the events that it reads now. Redact may change any part of an event that has another.
	MappingID() string
}
