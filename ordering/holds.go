package ordering

import (
	"crypto/sha256"
	"encoding/hex"

	"github.com/relay/relay"
)

// typeKeyLength is the length of the part of an AggregateKey that stands for the aggregate's type.
const typeKeyLength = 16

// keyLength is the length of an AggregateKey.
const keyLength = typeKeyLength + 32

// AggregateKey names an event's aggregate in a fixed size. Parked events are stored with it, so its form must not change.
func AggregateKey(event *relay.Event) string {
	return string(appendID([]byte(typeKey(event.AggregateType)), event.AggregateID))
}

func typeKey(aggregateType string) string {
	sum := sha256.Sum256([]byte(aggregateType))
	return hex.EncodeToString(sum[:typeKeyLength/2])
}

func appendID(key []byte, aggregateID string) []byte {
	var space [64]byte // It spares most ids an allocation.
	sum := sha256.Sum256(append(space[:0], aggregateID...))
	return hex.AppendEncode(key, sum[:(keyLength-typeKeyLength)/2])
}

// Hold says which events of an aggregate have to be parked behind those that are parked already.
type Hold struct {
	// Live applies to events from the source.
	Live bool
	// Retried applies to parked events that were added to the window again.
	Retried bool
	// Deferred is set if the aggregate's events come back by themselves.
	Deferred bool
}

// blocksBarrier reports that the aggregate may stay in the store until an operator acts.
func (h Hold) blocksBarrier() bool { return h.Live && !h.Deferred }

// Holds is a table of the aggregates that have events in the store, by AggregateKey. The caller
// writes it between its calls to a Window, and the Window only reads it. The zero value is an empty table.
type Holds struct {
	aggregates map[string]Hold
	types      map[string]typeCounts
	// version changes whenever an event that was not blocked may have become so.
	version uint32
	// lastTypeKey is the typeKey of lastType. Most routes have long runs of one type.
	lastType, lastTypeKey string
}

// typeCounts counts the listed aggregates of one type, and those of them that block a barrier.
type typeCounts struct{ listed, blocking int }

// Set lists an aggregate, or changes its Hold.
func (h *Holds) Set(key string, hold Hold) {
	if h.aggregates == nil {
		h.aggregates = map[string]Hold{}
		h.types = map[string]typeCounts{}
	}
	if old, listed := h.aggregates[key]; listed && old == hold {
		return
	}
	h.Delete(key)
	h.aggregates[key] = hold
	h.count(key, hold, 1)
	h.version++
}

// Delete removes an aggregate that has no parked events left.
func (h *Holds) Delete(key string) {
	if hold, listed := h.aggregates[key]; listed {
		delete(h.aggregates, key)
		h.count(key, hold, -1)
	}
}

func (h *Holds) count(key string, hold Hold, change int) {
	ofType := key[:min(len(key), typeKeyLength)]
	counts := h.types[ofType]
	counts.listed += change
	if hold.blocksBarrier() {
		counts.blocking += change
	}
	h.types[ofType] = counts
	if counts.listed == 0 {
		delete(h.types, ofType)
	}
}

// Blocks reports whether an event has to be parked. The second argument is that of the event's Item.
// A barrier is blocked while any aggregate of its type is listed.
func (h *Holds) Blocks(event *relay.Event, parkedUnder string) bool {
	switch {
	case len(h.aggregates) == 0:
		return false
	case parkedUnder != "":
		return h.aggregates[parkedUnder].Retried
	case event.Barrier:
		return h.types[h.typeKeyOf(event)].listed > 0
	}
	var space [keyLength]byte
	key := appendID(append(space[:0], h.typeKeyOf(event)...), event.AggregateID)
	return h.aggregates[string(key)].Live
}

// delays reports that a barrier should wait, because all stored events of its type will leave the store by themselves.
func (h *Holds) delays(barrier *relay.Event) bool {
	counts := h.types[h.typeKeyOf(barrier)]
	return counts.listed > 0 && counts.blocking == 0
}

func (h *Holds) typeKeyOf(event *relay.Event) string {
	if h.lastTypeKey == "" || event.AggregateType != h.lastType {
		h.lastType = event.AggregateType
		h.lastTypeKey = typeKey(event.AggregateType)
	}
	return h.lastTypeKey
}
