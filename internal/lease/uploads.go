package lease

import (
	"crypto/sha256"
	"maps"
	"slices"

	"github.com/relay/relay"
)

// smallestUpload is the size from which a body is worth remembering.
const smallestUpload = 16 << 10

// uploads remembers the large parked events that the store has and that no checkpoint counts yet.
//
// A sink's transaction can time out while such an event is on its way to the store. The next session
// then parks the event again. If it had to send the body again too, every session would end the same way.
type uploads struct {
	// lease and scope are those of the latest term.
	lease  relay.Lease
	scope  string
	stored map[uint64]upload
}

type upload struct {
	ref    string
	digest [sha256.Size]byte
}

func uploadOf(parked relay.ParkedEvent) upload { return upload{parked.Ref, sha256.Sum256(parked.Body)} }

// begin forgets everything unless this term directly follows the last, since another leader may have replaced the events.
func (u *uploads) begin(lease relay.Lease, checkpoint relay.Checkpoint) {
	if u.stored == nil || lease.Epoch != u.lease.Epoch+1 || lease.Boot != u.lease.Boot || checkpoint.Scope != u.scope {
		u.stored = map[uint64]upload{}
	}
	u.lease = lease
	u.passed(checkpoint)
}

// passed forgets the events that a stored checkpoint counts.
func (u *uploads) passed(checkpoint relay.Checkpoint) {
	u.scope = checkpoint.Scope
	maps.DeleteFunc(u.stored, func(ordinal uint64, _ upload) bool { return ordinal <= checkpoint.LastParked })
}

// remaining returns a write without the events that the store has already, and forgets those that the write may change.
func (u *uploads) remaining(write relay.StoreWrite) relay.StoreWrite {
	if len(u.stored) == 0 {
		return write
	}
	write.Park = slices.DeleteFunc(write.Parking(), func(parked relay.ParkedEvent) bool {
		if known, found := u.stored[parked.Ordinal]; found && !parked.Amends && known == uploadOf(parked) {
			return true
		}
		delete(u.stored, parked.Ordinal)
		return false
	})
	for _, ordinal := range write.Unpark {
		delete(u.stored, ordinal)
	}
	return write
}

// record takes a write that has succeeded.
func (u *uploads) record(write relay.StoreWrite) {
	for _, parked := range write.Parking() {
		if !parked.Amends && len(parked.Body) >= smallestUpload && !slices.Contains(write.Unpark, parked.Ordinal) {
			u.stored[parked.Ordinal] = uploadOf(parked)
		}
	}
	if write.Checkpoint != nil {
		u.passed(*write.Checkpoint)
	}
}
