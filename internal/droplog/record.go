// Package droplog keeps a record of each event that a route has not sent to its sink: the skipped, the dead-lettered and the expired.
//
// It needs nothing beyond relay.Store. A route has two logs, each stored like a route of its own under the key "ROUTE@.NAME",
// with a chunk of records in the place of each parked event. A release that knows no logs never reads those keys.
package droplog

import (
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
)

// Kind says why an event was not sent.
type Kind string

// An expired event goes to the dead-letter target too.
const (
	Skipped      Kind = "skipped"
	DeadLettered Kind = "dead_lettered"
	Expired      Kind = "expired"
)

// Record is stored as JSON. It has no payload and no header, and its texts may be cut short.
type Record struct {
	Kind          Kind   `json:"kind"`
	ID            string `json:"id"`
	AggregateType string `json:"aggregate_type,omitempty"`
	AggregateID   string `json:"aggregate_id,omitempty"`
	EventType     string `json:"event_type,omitempty"`
	// By is the operator for a skip, and otherwise the instance that led the route.
	By string    `json:"by"`
	At time.Time `json:"at"`
	// Reason is the route's, and Comment the operator's.
	Reason  string `json:"reason,omitempty"`
	Comment string `json:"comment,omitempty"`
	Target  string `json:"target,omitempty"`
	// Config identifies the settings that chose the event's columns. Under others, the texts may show an excluded column.
	Config string `json:"config,omitempty"`
	// Ordinal is that of a skipped event. Unconfirmed is set until the event is known to have left the store through this skip.
	Ordinal     uint64 `json:"ordinal,omitempty"`
	Unconfirmed bool   `json:"unconfirmed,omitempty"`
}

// Of returns a record that names an event.
func Of(kind Kind, event *relay.Event) Record {
	return Record{
		Kind: kind, ID: Abridge(event.ID), EventType: Abridge(event.Type),
		AggregateType: Abridge(event.AggregateType), AggregateID: Abridge(format.Text(event.AggregateID)),
	}
}

// Abridge is state.Abridge, but copies the text, so that a record keeps no event in memory.
func Abridge(text string) string { return strings.Clone(state.Abridge(text)) }
