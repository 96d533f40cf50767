package ordering

import (
	"math/bits"

	"github.com/relay/relay"
)

// entry is what the window knows of one event.
type entry struct {
	event     *relay.Event // nil once settled
	lane      *lane
	mark      relay.Mark
	aggregate uint64
	next      uint64 // the aggregate's next waiting event
	// size and footprint are copied from the event, which has left the processor's cache by the time they are needed.
	size, footprint int

	failures int32
	// ownFailures counts the failures during which other events succeeded.
	ownFailures int32
	// laneSuccessesSeen is lane.successes as of the event's last failure, or else its first call.
	laneSuccessesSeen int32
	// alone keeps the event from sharing a call, to show whether it is what fails its calls.
	alone bool
	// inDoubt is set after a serial call that may have arrived. The lane's retry must begin with the very same events.
	inDoubt bool

	// These say whether the event's Item had a Refusal, ParkedUnder or Skip.
	refused, fromParked, skipped bool
}

// ring holds the entries from start up to end, addressed by arrival index.
type ring struct {
	slots      []entry // a power of two long
	start, end uint64
}

// at returns a pointer that is valid until the next push or shrink.
func (r *ring) at(index uint64) *entry {
	return &r.slots[index&uint64(len(r.slots)-1)]
}

func (r *ring) push(e entry) {
	if r.end-r.start == uint64(len(r.slots)) {
		r.resize(max(64, 2*len(r.slots)))
	}
	*r.at(r.end) = e
	r.end++
}

// shrink gives back the room that a backlog left.
func (r *ring) shrink() {
	if size := max(1024, 4<<bits.Len64(r.end-r.start)); size < len(r.slots) {
		r.resize(size)
	}
}

func (r *ring) resize(size int) {
	old := *r
	r.slots = make([]entry, size)
	for index := r.start; index < r.end; index++ {
		*r.at(index) = *old.at(index)
	}
}
