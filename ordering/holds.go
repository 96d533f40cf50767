package ordering

import (
	"crypto/sha256"
	"encoding/hex"

	"github.com/relay/relay"
)

// typeKeyLength is the length of the part of an AggregateKey that stands for the aggregate's type.
const typeKeyLength = 16

// AggregateKey names an event's aggregate in a fixed size. Parked events are stored with it, so its form must not change.
func AggregateKey(event *relay.Event) string {
	sum := sha256.Sum256([]byte(event.AggregateID))
	return typeKey(event.AggregateType) + hex.EncodeToString(sum[:16])
}

func typeKey(aggregateType string) string {
	sum := sha256.Sum256([]byte(aggregateType))
	return hex.EncodeToString(sum[:typeKeyLength/2])
}

// Hold says which events of an aggregate have to be parked behind those that are parked already.
type Hold struct {
	// Live applies to events from the source.
	Live bool
	// Retried applies to parked events that were added to the window again.
	Retried bool
}

// Holds is a table of the aggregates that have parked events, by AggregateKey. The caller writes it
// between its calls to a Window, and the Window only reads it. The zero value is an empty table.
type Holds struct {
	aggregates map[string]Hold
	// types counts the aggregates of each type.
	types map[string]int
}

// Set lists an aggregate, or changes its Hold. A barrier is held while any aggregate of its type is listed.
func (h *Holds) Set(key string, hold Hold) {
	if h.aggregates == nil {
		h.aggregates = map[string]Hold{}
		h.types = map[string]int{}
	}
	if _, listed := h.aggregates[key]; !listed {
		h.types[typeOf(key)]++
	}
	h.aggregates[key] = hold
}

// Delete removes an aggregate that has no parked events left.
func (h *Holds) Delete(key string) {
	if _, listed := h.aggregates[key]; listed {
		delete(h.aggregates, key)
		h.types[typeOf(key)]--
	}
}

func typeOf(key string) string { return key[:min(len(key), typeKeyLength)] }

// Blocks reports whether an event has to be parked. The second argument is that of the event's Item.
func (h *Holds) Blocks(event *relay.Event, parkedUnder string) bool {
	switch {
	case len(h.aggregates) == 0:
		return false
	case parkedUnder != "":
		return h.aggregates[parkedUnder].Retried
	case event.Barrier:
		return h.types[typeKey(event.AggregateType)] > 0
	}
	return h.aggregates[AggregateKey(event)].Live
}
