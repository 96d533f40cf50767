package poll

import (
	"encoding/json"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	cursorKind    = "postgres-poll"
	cursorVersion = 1
)

// cursor is the stored form of a position. Before it lie the rows visible in
// Old, and those up to After that are visible in New.
type cursor struct {
	Kind    string `json:"kind"`
	Version int    `json:"version"`
	// Origin is the outbox.Table.Origin that the snapshots belong to.
	Origin string `json:"origin"`
	// Old is empty until the rows that were there at the start have been read.
	Old string `json:"old,omitempty"`
	// New is empty between two windows.
	New   string `json:"new,omitempty"`
	After *int64 `json:"after,omitempty"`
	// Floor is the highest seq that came from another cluster; see outbox.Selection.
	Floor *int64 `json:"floor,omitempty"`
	// Accepted is a snapshot whose removals a reset has accepted. It is empty once Old has caught up with it.
	Accepted string `json:"accepted,omitempty"`
	// High is the highest seq known to have been committed.
	High int64 `json:"high"`
	// Partitions and Numbers show whether rows were removed unread, and whether the sequence went back. A reader adds them to a cursor that lacks them.
	Partitions []outbox.Partition `json:"partitions,omitempty"`
	Numbers    *outbox.Numbers    `json:"numbers,omitempty"`
	// Inherits shows whether a partition was created and dropped since. It is nil unless the table is partitioned.
	Inherits *outbox.Inherits `json:"inherits,omitempty"`
}

func (c cursor) position() relay.Position {
	text, _ := json.Marshal(c) // Strings and numbers always encode.
	return relay.Position(text)
}

func parseCursor(position relay.Position) (cursor, error) {
	var c cursor
	if err := json.Unmarshal([]byte(position), &c); err != nil || c.Kind != cursorKind {
		return cursor{}, relay.Gapf("the checkpoint was not made by polling a Postgres table")
	}
	if c.Version != cursorVersion {
		return cursor{}, relay.Misconfigured.Wrap(fmt.Errorf("the checkpoint has format %d, which this release cannot read; upgrade relay", c.Version))
	}
	if _, err := c.newest(); err != nil {
		return cursor{}, relay.Gapf("the checkpoint is damaged: %w", err)
	}
	return c, nil
}

// newest returns the later of the cursor's snapshots.
func (c cursor) newest() (outbox.Snapshot, error) {
	if c.New != "" {
		return outbox.ParseSnapshot(c.New)
	}
	return outbox.ParseSnapshot(c.Old)
}

// reached reports whether every row before end is also before c.
func (c cursor) reached(end cursor) bool {
	done, err := outbox.ParseSnapshot(c.Old)
	wanted, endErr := end.newest()
	return err == nil && endErr == nil && c.Origin == end.Origin && done.Covers(wanted)
}

func seqOrNone(seq *int64) int64 {
	if seq == nil {
		return outbox.NoSeq
	}
	return *seq
}
