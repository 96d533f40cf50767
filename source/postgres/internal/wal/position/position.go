// Package position defines what the WAL source stores: a route's position, and the Ref of a parked stub.
// The JSON keys are a released format. The package does no I/O.
package position

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/wal/config"
)

// Kind is the field "kind" of a WAL position.
const Kind = positions.WAL

const version = positions.Version

// LSN is an offset in the WAL. Its text is as Postgres writes it.
type LSN uint64

func (l LSN) String() string { return pglogrepl.LSN(l).String() }

// MarshalText implements encoding.TextMarshaler.
func (l LSN) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *LSN) UnmarshalText(text []byte) error {
	parsed, err := pglogrepl.ParseLSN(string(text))
	*l = LSN(parsed)
	return err
}

// Position is the decoded form of a relay.Position.
type Position struct {
	Progress
	Plan
}

// Progress is the part of a position that moves with every batch. Before it lie the transactions whose
// commit records start below LSN, and the first Skip changes of the one whose commit record starts there.
type Progress struct {
	LSN  LSN    `json:"lsn"`
	Skip uint32 `json:"skip,omitempty"`
	// Old is a snapshot that sees only transactions before the position. Retention prunes by it.
	Old      string    `json:"old,omitempty"`
	Backfill *Backfill `json:"backfill,omitempty"`
	Scan     *Scan     `json:"scan,omitempty"`
	// Polled is set after a switch from polling, until the stream has passed all that polling sent.
	Polled *Polled `json:"polled,omitempty"`
}

// Plan is the part of a position that says what is being read.
type Plan struct {
	Kind    string         `json:"kind"`
	Version int            `json:"version"`
	Capture config.Capture `json:"capture,omitempty"`
	// Database is the cluster's system identifier and the database's OID.
	Database    string `json:"database"`
	Timeline    uint32 `json:"timeline,omitempty"`
	Slot        string `json:"slot,omitempty"`
	Publication uint32 `json:"publication,omitempty"`
	Tables      Tables `json:"tables,omitempty"`
	// PublicationRow is missing from a checkpoint of the first release.
	PublicationRow PublicationRow `json:"publication_row,omitzero"`
	// Origin and Floor are the outbox's; see catalog.Table and rowset.Selection.
	Origin string `json:"origin,omitempty"`
	Floor  *int64 `json:"floor,omitempty"`
	// Range is set if the position belongs to a relay.Range, and not to a route.
	Range *Range `json:"stretch,omitempty"`
}

// PublicationRow identifies a version of a publication's row in pg_publication. Each ALTER PUBLICATION that sets an option,
// the name or the owner gives the row a new xmin. VACUUM FREEZE, VACUUM FULL and a failover keep it.
type PublicationRow struct {
	Xmin  uint32 `json:"xmin"`
	Owner uint32 `json:"owner"`
}

// AlteredSince reports whether the row was changed, and a new owner does not explain that.
func (p PublicationRow) AlteredSince(before PublicationRow) bool {
	return p.Owner == before.Owner && p.Xmin != before.Xmin
}

// Range is a part of the WAL to read again. Its reader streams from a temporary copy of a slot.
type Range struct {
	// Base is the slot to copy.
	Base string `json:"base"`
	// Loose allows Base to have moved past the position, unless the reader is a replay's.
	Loose bool `json:"loose,omitempty"`
	First LSN  `json:"first"`
	// End and EndSkip are like Progress's LSN and Skip. A range whose End is 0 has no end.
	End     LSN    `json:"end"`
	EndSkip uint32 `json:"end_skip,omitempty"`
	// EndTime, if set, ends the range before the first commit from that time on.
	EndTime time.Time `json:"end_time,omitzero"`
}

// Excludes reports whether a change lies past the range's end. A nil range excludes nothing.
func (r *Range) Excludes(at Place) bool {
	if r == nil {
		return false
	}
	pastEnd := r.End != 0 && (at.Commit > r.End || at.Commit == r.End && at.Index >= r.EndSkip)
	return pastEnd || !r.EndTime.IsZero() && !at.Time.Before(r.EndTime)
}

// Backfill is how far the outbox rows that are older than the slot have been sent.
type Backfill struct {
	// With a Snapshot, the backfill sends the rows that it sees, by seq up to High.
	Snapshot string `json:"snapshot,omitempty"`
	High     int64  `json:"high,omitempty"`
	After    *int64 `json:"after,omitempty"`
	// Without a Snapshot, the backfill sends all rows, by primary key.
	KeyRange
	Rows int64 `json:"rows"`
	// Merge is set if the rows are sent among the slot's events instead of before them.
	Merge *Merge `json:"merge,omitempty"`
}

// KeyRange is the part of a table that is still to be read.
type KeyRange struct {
	AfterKey []string `json:"after_key,omitempty"`
	LastKey  []string `json:"last_key,omitempty"`
}

// Merge is the state of a backfill that follows a gap in the publication; see package backfill.
type Merge struct {
	// Spans has the rows that the slot lacks and that have not been sent, in ascending order.
	Spans []rowset.Span `json:"spans"`
	// Before is where the merge ends. Every unpublished row was committed before it.
	Before LSN `json:"before"`
	// Renumbered is set if the outbox replaced a table and has none of its rows. That table's events then go first, whatever their seq.
	Renumbered bool `json:"renumbered,omitempty"`
	// Changes counts the slot's changes that were read. It orders the events that seq does not.
	Changes uint32 `json:"changes,omitempty"`
}

// Scan is how far the snapshot of the pending tables has got.
type Scan struct {
	// Began makes this scan's event ids differ from an earlier scan's.
	Began LSN `json:"began"`
	// NotBefore is a transaction id. All lower ones must have ended before a chunk is read.
	NotBefore uint64 `json:"not_before,omitempty"`
	// Unseen lists the transactions that were streamed and may not be visible to queries yet.
	Unseen []uint64 `json:"unseen,omitempty"`
	Rows   int64    `json:"rows"`

	// The remaining fields belong to one table, read by one key.
	Table uint32   `json:"table,omitempty"`
	Key   []string `json:"key,omitempty"`
	// Order stands for the key's types and collations. It may end in HiddenOrder.
	Order string `json:"order,omitempty"`
	// Files is the changes.Chunk's, for a table without a key.
	Files string `json:"files,omitempty"`
	KeyRange
	// Passed is set once the KeyRange has been read.
	Passed bool `json:"passed,omitempty"`
	// Again lists keys to read again, because rows moved to them without all their values.
	Again [][]string `json:"again,omitempty"`
}

// HiddenOrder ends the Order of a table that can be paged through only by a key with a hidden column.
const HiddenOrder = "hidden"

// MarshalJSON leaves out the values of a hidden key, since positions are printed. After a restart that table is read from its start.
func (s Scan) MarshalJSON() ([]byte, error) {
	if strings.HasSuffix(s.Order, HiddenOrder) {
		s.Key = nil
		s.KeyRange = KeyRange{}
		s.Passed = false
		s.Again = nil
	}
	type plain Scan
	return json.Marshal(plain(s))
}

// Polled names the transactions that the slot has and that polling has already sent.
type Polled struct {
	// Snapshot sees those transactions, and their commit records all start below Before.
	Snapshot string `json:"snapshot"`
	Before   LSN    `json:"before"`
}

// New returns a position with only its kind and version set.
func New() Position { return Position{Plan: Plan{Kind: Kind, Version: version}} }

// Parse returns a gap for a position that is damaged, or that another source made.
func Parse(text relay.Position) (Position, error) {
	return positions.Decode[Position](text, Kind)
}

// Encode returns the stored form.
func (p *Position) Encode() relay.Position { return p.EncodeWith(p.JSON()) }

// EncodeWith takes the result of Plan.JSON, so that a plan with many tables need not be encoded for each batch.
func (p *Position) EncodeWith(plan string) relay.Position {
	text, _ := json.Marshal(&p.Progress) // Strings and numbers always encode.
	return relay.Position(string(text[:len(text)-1]) + "," + plan[1:])
}

// JSON encodes the plan alone.
func (p *Plan) JSON() string {
	text, _ := json.Marshal(p) // Strings and numbers always encode.
	return string(text)
}

// Advance moves the position forward to the start of a transaction or to a point between two. It never moves it back.
func (p *Progress) Advance(to LSN) {
	if to > p.LSN {
		p.LSN = to
		p.Skip = 0
	}
}

// Passed reports whether a change lies before the position.
func (p *Progress) Passed(at Place) bool {
	return at.Commit < p.LSN || at.Commit == p.LSN && at.Index < p.Skip
}

// Reached reports whether every event before an LSN lies before the position, including those of a backfill or a snapshot.
func (p *Progress) Reached(end LSN) bool { return p.LSN >= end && p.Backfill == nil && p.Scan == nil }

// Merging reports whether a backfill is being merged with the stream.
func (p *Progress) Merging() bool { return p.Backfill != nil && p.Backfill.Merge != nil }

// RangeFrom returns a range with no end that starts at the position, and is read through a copy of the base slot.
// The range leaves out an unfinished snapshot, whose rows are not in the WAL.
func (p *Position) RangeFrom(base string) Position {
	at := *p
	at.Scan = nil
	at.Range = &Range{Base: base, First: at.LSN}
	at.Tables = slices.Clone(at.Tables)
	for i := range at.Tables {
		at.Tables[i].Pending = false
	}
	return at
}

// SeqFloor returns Floor, or rowset.NoSeq if there is none.
func (p *Plan) SeqFloor() int64 {
	if p.Floor == nil {
		return rowset.NoSeq
	}
	return *p.Floor
}
