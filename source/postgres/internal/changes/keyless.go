package changes

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgtype"
)

// locationKey stands in for the key of a table that has none. Rows are ordered by the first two
// columns, and xmin tells a row from a later one that Postgres has put in the same place.
var locationKey = []string{"ctid", "tableoid", "xmin"}

// A chunk of such a table covers a range of blocks, which is widened while it has too few rows.
const minBlocks, maxBlocks = 8, 1024

// ByLocation returns the table with a Key of system columns, so that it is read in the order of its rows on disk.
func (t Table) ByLocation() Table {
	t.Columns = append(slices.Clone(t.Columns),
		TableColumn{Name: "ctid", Number: -1, Type: pgtype.TIDOID},
		TableColumn{Name: "tableoid", Number: -6, Type: pgtype.OIDOID},
		TableColumn{Name: "xmin", Number: -2, Type: pgtype.XIDOID})
	t.SetKey(locationKey)
	return t
}

// IsByLocation reports whether the table is a result of ByLocation. No other column can have those names.
func (t Table) IsByLocation() bool { return slices.Equal(t.Key, locationKey) }

// blockOf returns the block of a location's ctid, or 0 for the start of the table.
func blockOf(location []string) (block int64) {
	if len(location) > 0 {
		_, _ = fmt.Sscanf(location[0], "(%d,", &block) // Postgres or startOfBlock wrote it.
	}
	return block
}

// startOfBlock is a location before all of the block's rows.
func startOfBlock(block int64) []string {
	return []string{"(" + strconv.FormatInt(block, 10) + ",0)", "0", "0"}
}

// blockAfter returns the first block that the next chunk does not cover.
func (s *Scanner) blockAfter(selected Range) int64 {
	return blockOf(selected.After) + max(s.blocks, minBlocks)
}

// writtenBeforeSQL selects the rows that were written by the transactions that a snapshot sees. It selects every row where
// xmin may mislead: a rewrite gives old rows a new xmin, and after a wraparound a frozen row's can equal a recent one.
const writtenBeforeSQL = `(pg_visible_in_snapshot(t.xmin::text::xid8, %[1]s)
	OR (SELECT pg_snapshot_xmax(pg_current_snapshot()) > '4294967295')
	OR t.tableoid IN (SELECT c.oid FROM %[2]s WHERE c.relfilenode <> c.oid AND NOT pg_visible_in_snapshot(c.xmin::text::xid8, %[1]s)))`

// byLocation is byKey for a table that ByLocation has returned. Its last location lies behind the table's blocks.
func (s *Scanner) byLocation(table Table, selected Range) (p paging) {
	p.order = "t.ctid, t.tableoid"
	p.lastSQL = "SELECT format('(%s,0)', coalesce(max(pg_relation_size(part.oid)), 0) / current_setting('block_size')::int), 0, 0" +
		" FROM " + partsOf(table)
	if len(selected.Keys) > 0 {
		at := selected.Keys[0]
		p.conditions = []string{"t.ctid = " + p.bind(at[0]), "t.tableoid = " + p.bind(at[1]), "t.xmin = " + p.bind(at[2])}
		return p
	}
	after := selected.After
	if after == nil {
		after = startOfBlock(0)
	}
	first := p.bind(after[0])
	p.conditions = []string{
		"t.ctid >= " + first, "t.ctid < " + p.bind(startOfBlock(s.blockAfter(selected))[0]),
		"(t.ctid, t.tableoid) > (" + first + ", " + p.bind(after[1]) + ")",
	}
	if selected.WrittenBefore != "" {
		p.conditions = append(p.conditions, fmt.Sprintf(writtenBeforeSQL, p.bind(selected.WrittenBefore), partsOf(table)))
	}
	return p
}

// passBlocks completes a chunk that was read by location, and fits the next one's range of blocks to it.
func (s *Scanner) passBlocks(chunk *Chunk, selected Range) {
	if chunk.More {
		s.blocks = blockOf(chunk.Reached) - blockOf(selected.After) + 1
		return
	}
	next := s.blockAfter(selected)
	chunk.Reached = startOfBlock(next)
	chunk.More = next < blockOf(chunk.Last)
	s.blocks = min(2*max(s.blocks, minBlocks), maxBlocks)
}
