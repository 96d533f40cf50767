package poll

import (
	"cmp"
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
)

// Kind is the field "kind" of a cursor.
const Kind = positions.Cursor

// cursor is the stored form of a position. Before it lie the rows visible in
// Old, and those up to After that are visible in New.
type cursor struct {
	positions.Header
	// Origin is the catalog.Table.Origin that the snapshots belong to.
	Origin string `json:"origin"`
	// Old is empty until the rows that were there at the start have been read.
	Old string `json:"old,omitempty"`
	// New is empty between two windows.
	New   string `json:"new,omitempty"`
	After *int64 `json:"after,omitempty"`
	// Floor is the highest seq that came from another cluster; see rowset.Selection.
	Floor *int64 `json:"floor,omitempty"`
	// Accepted is a snapshot whose removals a reset has accepted. It is empty once Old has caught up with it.
	Accepted string `json:"accepted,omitempty"`
	// High is the highest seq known to have been committed.
	High int64 `json:"high"`
	// Partitions and Numbers show whether rows were removed unread, and whether the sequence went back.
	// A reader adds them to a cursor that lacks them.
	Partitions []removals.Partition `json:"partitions,omitempty"`
	Numbers    *serial.Numbers      `json:"numbers,omitempty"`
	// Inherits shows whether a partition was created and dropped since. It is nil unless the table is partitioned.
	Inherits *removals.Inherits `json:"inherits,omitempty"`
}

func (c cursor) position() relay.Position { return positions.Encode(c) }

func parseCursor(position relay.Position) (cursor, error) {
	c, err := positions.Decode[cursor](position, Kind)
	if err != nil {
		return cursor{}, err
	}
	if _, err := c.newest(); err != nil {
		return cursor{}, positions.Damaged(err)
	}
	return c, nil
}

func parseCursors(a, b relay.Position) (first, second cursor, valid bool) {
	first, err := parseCursor(a)
	second, secondErr := parseCursor(b)
	return first, second, err == nil && secondErr == nil
}

// complete adds to a new cursor what it needs to know of the table. The cursor's snapshot must be later than the table's description.
func (c *cursor) complete(ctx context.Context, table catalog.Table) error {
	storage, err := removals.Describe(ctx, table)
	if err != nil {
		return err
	}
	if err := c.setPartitions(ctx, storage); err != nil {
		return err
	}
	if c.Inherits, _, err = storage.LookAtInherits(ctx, nil); err != nil || !table.Seq().Countable() {
		return err
	}
	if c.Numbers, err = serial.NumbersAt(ctx, table, c.since(), c.High); err != nil {
		return err
	}
	if c.High == 0 {
		// The table is empty, but before a reset the route may have sent any number that the sequence has given out.
		c.High = c.Numbers.Final
		c.Numbers.Top = c.Numbers.Final
	}
	return nil
}

func (c *cursor) setPartitions(ctx context.Context, storage removals.Storage) (err error) {
	if c.Old != "" {
		c.Partitions = storage.Partitions(nil)
		return nil
	}
	c.Partitions, err = storage.PartitionsToRead(ctx, c.High)
	return err
}

// newest returns the later of the cursor's snapshots.
func (c cursor) newest() (mvcc.Snapshot, error) { return mvcc.ParseSnapshot(cmp.Or(c.New, c.Old)) }

// reached reports whether every row before end is also before c.
func (c cursor) reached(end cursor) bool {
	return c.Origin == end.Origin && mvcc.Covers(c.Old, cmp.Or(end.New, end.Old))
}

func (c cursor) boundary() rowset.Boundary {
	return rowset.Boundary{Old: c.Old, New: c.New, After: c.After, High: c.High, Origin: c.Origin, Floor: c.Floor}
}

// since is the snapshot that sees the removals which the cursor has checked, or which came before it was made.
func (c cursor) since() string { return cmp.Or(c.Old, c.New) }

// removalsSince is since, or the later snapshot whose removals a reset has accepted.
func (c cursor) removalsSince() string { return cmp.Or(c.Accepted, c.since()) }

func (c cursor) unread(read []int64) removals.Unread {
	old := c.Old
	if c.Accepted != "" {
		old = ""
	}
	return removals.Unread{
		Old: old, Initial: c.Old == "", Where: c.boundary().AfterSQL(), Read: read,
		Since: c.removalsSince(), Newest: cmp.Or(c.Accepted, c.New, c.Old), Partitions: c.Partitions,
		Floor: rowset.OrNoSeq(c.Floor), After: rowset.OrNoSeq(c.After), Numbers: c.Numbers,
	}
}
