// Package positions reads and writes what the positions of all Postgres readers share: a kind and a version.
package positions

import (
	"encoding/json"
	"fmt"

	"github.com/relay/relay"
)

// The kinds of position. They are part of the stored format.
const (
	// Cursor is made by polling with `progress: cursor`.
	Cursor = "postgres-poll"
	// Queue is made by polling with `progress: delete` or `mark`.
	Queue = "postgres-pending"
	// WAL is made by logical replication.
	WAL = "postgres-wal"
	// Rows is made by reading a range of an outbox's rows again.
	Rows = "postgres-rows"
)

// Version is the format that this release reads and writes, for every kind.
const Version = 1

// madeBy completes the gap that a reader reports for a position of another kind.
var madeBy = map[string]string{
	Cursor: "by polling a Postgres table",
	Queue:  "with `progress: delete` or `progress: mark`, so rows that are still in the table may have been sent",
	WAL:    "by reading the Postgres WAL",
	Rows:   "by reading a range of rows",
}

// Header is the part that every position has.
type Header struct {
	Kind    string `json:"kind"`
	Version int    `json:"version"`
}

// New returns the header of a new position.
func New(kind string) Header { return Header{Kind: kind, Version: Version} }

// Encode returns the stored form of a struct that has a Header's fields.
func Encode[T any](position T) relay.Position {
	text, _ := json.Marshal(position) // Positions have only strings, numbers and valid times, which always encode.
	return relay.Position(text)
}

// KindOf returns a position's kind, or "" if it names none. It also knows a position that Decode would refuse.
func KindOf(text relay.Position) string {
	var header struct{ Kind string }
	if json.Unmarshal([]byte(text), &header) != nil {
		return ""
	}
	return header.Kind
}

// Decode reads a position of a kind. It returns a gap for a position that is damaged or of another kind.
func Decode[T any](text relay.Position, kind string) (T, error) {
	var header Header
	var position, none T
	if err := json.Unmarshal([]byte(text), &header); err != nil || header.Kind != kind {
		return none, relay.Gapf("the checkpoint was not made %s", madeBy[kind])
	}
	if header.Version != Version {
		err := fmt.Errorf("the checkpoint has format %d, which this release cannot read; upgrade relay", header.Version)
		return none, relay.Misconfigured.Wrap(err)
	}
	if err := json.Unmarshal([]byte(text), &position); err != nil {
		return none, Damaged(err)
	}
	return position, nil
}

// Damaged is the gap of a position that has the right kind and cannot be used.
func Damaged(cause error) error { return relay.Gapf("the checkpoint is damaged: %w", cause) }
