package wal

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/jackc/pglogrepl"

	"github.com/relay/relay"
)

const (
	positionKind    = "postgres-wal"
	positionVersion = 1
)

// lsn is a place in the WAL, written as Postgres writes it.
type lsn uint64

func (l lsn) String() string { return pglogrepl.LSN(l).String() }

func (l lsn) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

func (l *lsn) UnmarshalText(text []byte) error {
	parsed, err := pglogrepl.ParseLSN(string(text))
	*l = lsn(parsed)
	return err
}

// position is the stored form of a relay.Position.
type position struct {
	progress
	plan
}

// progress is the part of a position that moves with every batch. Before it lie
// the transactions whose commits start below LSN, and the first Skip changes of
// the one that starts there.
type progress struct {
	LSN  lsn    `json:"lsn"`
	Skip uint32 `json:"skip,omitempty"`
	// Old is a snapshot that sees only transactions before the position; see outbox.Retention.
	Old      string    `json:"old,omitempty"`
	Backfill *backfill `json:"backfill,omitempty"`
	Scan     *scan     `json:"scan,omitempty"`
	// Polled is set after a switch from polling, until the stream has passed all that polling sent.
	Polled *polled `json:"polled,omitempty"`
}

// plan is the part of a position that says what is being read.
type plan struct {
	Kind    string  `json:"kind"`
	Version int     `json:"version"`
	Capture Capture `json:"capture,omitempty"`
	// Database is the cluster's identifier and the database's OID.
	Database    string        `json:"database"`
	Timeline    uint32        `json:"timeline,omitempty"`
	Slot        string        `json:"slot,omitempty"`
	Publication uint32        `json:"publication,omitempty"`
	Tables      []storedTable `json:"tables,omitempty"`
	// PublicationRow is missing from a checkpoint of the first release.
	PublicationRow publicationRow `json:"publication_row,omitzero"`
	// Origin and Floor are the outbox's; see outbox.Table and outbox.Selection.
	Origin string `json:"origin,omitempty"`
	Floor  *int64 `json:"floor,omitempty"`
	// Stretch is set in an excerpt's position.
	Stretch *stretch `json:"stretch,omitempty"`
}

type storedTable struct {
	Name string `json:"name"`
	OID  uint32 `json:"oid"`
	// Relation is the schema and name that the config's name stands for today.
	Relation [2]string `json:"-"`
	// Member is the OID of the table's row in pg_publication_rel, which changes if it ever left.
	Member uint32 `json:"member"`
	// Key and Excluded outlast a column's renaming, which the WAL meets later than the catalog.
	Key      []string           `json:"key,omitempty"`
	Excluded map[string][]int16 `json:"excluded,omitempty"`
	// KeyNumbers are the numbers of the Key's columns, if the table has include_columns.
	KeyNumbers []int16 `json:"key_numbers,omitempty"`
	// Pending is set until the table's rows have been sent.
	Pending bool `json:"pending,omitempty"`
	tableHistory
	// StreamedAfter is for a pending table without a key. It is a snapshot, and the stream has every transaction that it does not see.
	// Truncated is set once one of those has truncated the table.
	StreamedAfter string `json:"streamed_after,omitempty"`
	Truncated     bool   `json:"truncated,omitempty"`
}

// backfill is how far the outbox rows that are older than the slot have been sent.
type backfill struct {
	// With a Snapshot, they are the rows that it sees, by seq up to High.
	Snapshot string `json:"snapshot,omitempty"`
	High     int64  `json:"high,omitempty"`
	After    *int64 `json:"after,omitempty"`
	// Without one, they are all the rows, by primary key.
	keyRange
	Rows int64 `json:"rows"`
	// Merge is set if the rows are sent among the slot's events instead of before them.
	Merge *merge `json:"merge,omitempty"`
}

type keyRange struct {
	AfterKey []string `json:"after_key,omitempty"`
	LastKey  []string `json:"last_key,omitempty"`
}

// scan is how far the snapshot of the pending tables has got.
type scan struct {
	// Began sets this scan's events apart from an earlier one's.
	Began lsn `json:"began"`
	// NotBefore is a transaction id below which all must have ended before a chunk is read.
	NotBefore uint64 `json:"not_before,omitempty"`
	// Unseen lists the transactions that were streamed and may not be visible yet.
	Unseen []uint64 `json:"unseen,omitempty"`
	Rows   int64    `json:"rows"`

	// The rest belongs to one table, read by one key.
	Table uint32   `json:"table,omitempty"`
	Key   []string `json:"key,omitempty"`
	// Order stands for the key's types and collations.
	Order string `json:"order,omitempty"`
	// Files is the changes.Chunk's, for a table without a key.
	Files string `json:"files,omitempty"`
	keyRange
	Passed bool `json:"passed,omitempty"`
	// Again lists the keys that rows moved to without all their values.
	Again [][]string `json:"again,omitempty"`
}

func parsePosition(text relay.Position) (position, error) {
	var head struct {
		Kind    string
		Version int
	}
	if err := json.Unmarshal([]byte(text), &head); err != nil || head.Kind != positionKind {
		return position{}, relay.Gapf("the checkpoint was not made by reading the Postgres WAL")
	}
	if head.Version != positionVersion {
		return position{}, relay.Misconfigured.Wrap(fmt.Errorf("the checkpoint has format %d, which this release cannot read; upgrade relay", head.Version))
	}
	var at position
	if err := json.Unmarshal([]byte(text), &at); err != nil {
		return position{}, relay.Gapf("the checkpoint is damaged: %w", err)
	}
	return at, nil
}

func (p *position) encode() relay.Position { return p.encodeWith(p.encodePlan()) }

func (p *plan) encodePlan() string {
	text, _ := json.Marshal(p) // Strings and numbers always encode.
	return string(text)
}

// encodeWith spares each batch the encoding of a plan with many tables.
func (p *position) encodeWith(plan string) relay.Position {
	text, _ := json.Marshal(&p.progress) // As above.
	return relay.Position(string(text[:len(text)-1]) + "," + plan[1:])
}

func (p *position) reached(end lsn) bool { return p.LSN >= end && p.Backfill == nil && p.Scan == nil }

// forReload returns the plan for reading a parked event again, which a later change to the publication's row does not affect.
func (p *plan) forReload() plan {
	copied := *p
	copied.PublicationRow = publicationRow{}
	return copied
}

func (p *plan) firstPending() int {
	return slices.IndexFunc(p.Tables, func(table storedTable) bool { return table.Pending })
}
