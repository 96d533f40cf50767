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

	// notHeldAt is Holds.version plus one, as of when the event was last found not to be held.
	notHeldAt uint32
	// failed is set if Window.failures has the event.
	failed bool
	// These say whether the event's Item had a Refusal or was a Probe.
	refused, probe bool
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

// parkedBit marks the index of an event from the store. Such an event has no place in the source's order.
const parkedBit = 1 << 63

func isParked(index uint64) bool { return index&parkedBit != 0 }

// slab holds the entries of the events from the store, which are settled in any order.
type slab struct {
	slots []entry
	free  []uint64
}

// put returns the entry's index. It may move the other entries.
func (s *slab) put(e entry) uint64 {
	if len(s.free) == 0 {
		s.slots = append(s.slots, e)
		return uint64(len(s.slots)-1) | parkedBit
	}
	index := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	*s.at(index) = e
	return index
}

func (s *slab) at(index uint64) *entry { return &s.slots[index&^parkedBit] }

func (s *slab) size() int { return len(s.slots) - len(s.free) }

func (w *Window) at(index uint64) *entry {
	if isParked(index) {
		return w.fromParked.at(index)
	}
	return w.entries.at(index)
}
