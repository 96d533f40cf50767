package changes

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Range selects rows by their keys, each given as the texts of Table.Key.
type Range struct {
	// After is nil for the start. Last is included, and is nil until a Chunk has told it.
	After, Last []string
	// Keys, if there are any, are read instead.
	Keys [][]string
	// WrittenBefore is an optional snapshot, for a table that is read by location. Rows that it does not see are left out.
	WrittenBefore string
}

// Chunk is some of a table's rows, in key order, as one snapshot saw them.
type Chunk struct {
	Snapshot outbox.Snapshot
	Layout   *rowchange.Layout
	Rows     []relay.Row
	// Last is the Range's, or else the table's highest key. Rows added beyond it are left to the WAL.
	Last []string
	// More is set if the range may have further rows.
	More bool
	// Reached is the After of the next chunk's Range.
	Reached []string
	// Files changes when the table or one of its partitions is rewritten.
	Files string
}

// Scanner reads a table in chunks, each in one round trip.
type Scanner struct {
	Catalog *Catalog
	Limits  outbox.Limits
	// Bytes roughly bounds the Footprint of a chunk's events.
	Bytes int
	// Naming are columns that are loaded up to relay.MaxKeySize, even from a row that is too large.
	Naming []string

	rows   int   // the next chunk's LIMIT, fitted to the rows seen so far
	blocks int64 // the next chunk's width, if the table is read by location

	transcoder *outbox.Transcoder
}

// Read leaves out the columns that are hidden, unless they are in the key. It needs SELECT on no others.
func (s *Scanner) Read(ctx context.Context, table Table, hidden func(column string) bool, selected Range) (Chunk, error) {
	for {
		// A table looks empty to a snapshot that is older than its rewrite.
		if chunk, rewritten, err := s.readAsUTF8(ctx, table, hidden, selected); err != nil || !rewritten {
			return chunk, err
		}
	}
}

// readOnce reports whether the table was rewritten between the query's snapshot and its lock.
// With raw, the values outside the key stay in the database's encoding.
func (s *Scanner) readOnce(ctx context.Context, table Table, hidden func(column string) bool, selected Range, raw bool) (_ Chunk, rewritten bool, _ error) {
	const firstRows, perRow = 64, 512
	columns := slices.DeleteFunc(slices.Clone(table.Columns), func(column TableColumn) bool {
		return hidden(column.Name) && !slices.Contains(table.Key, column.Name)
	})
	layout, err := s.layout(ctx, table, columns)
	if err != nil {
		return Chunk{}, false, err
	}
	if s.rows == 0 {
		s.rows = min(firstRows, s.Limits.Rows)
	}
	chunk, bytes := Chunk{Layout: layout, Last: selected.Last, Reached: selected.After}, 0
	visit := func(statement int, values [][]byte) (err error) {
		switch {
		case statement == 0:
			chunk.Snapshot, err = outbox.ParseSnapshot(string(values[0]))
			rewritten, chunk.Files = string(values[1]) != "0", string(values[2])
		case statement == 1 && selected.Last == nil:
			for _, value := range values {
				chunk.Last = append(chunk.Last, string(value))
			}
		case statement == 2 && !chunk.More:
			if raw {
				if values, err = decodeRaw(values, layout); err != nil {
					return err
				}
			}
			row, size := s.copyRow(values, layout)
			if chunk.More = len(chunk.Rows) > 0 && bytes+size+perRow > s.Bytes; !chunk.More {
				chunk.Rows, bytes = append(chunk.Rows, row), bytes+size+perRow
			}
		}
		return err
	}
	if err := s.Catalog.DB.Read(ctx, s.Limits.Timeout, s.statements(table, columns, selected, raw, visit)); err != nil {
		return Chunk{}, false, err
	}
	if chunk.More = chunk.More || len(chunk.Rows) == s.rows; chunk.More {
		s.rows = max(1, min(len(chunk.Rows)*s.Bytes/bytes*7/8, 8*s.rows, s.Limits.Rows))
	}
	if len(chunk.Rows) > 0 {
		chunk.Reached = layout.Values(chunk.Rows[len(chunk.Rows)-1], table.Key)
	}
	if table.IsByLocation() && len(selected.Keys) == 0 {
		s.passBlocks(&chunk, selected)
	}
	return chunk, rewritten, nil
}

func (s *Scanner) layout(ctx context.Context, table Table, columns []TableColumn) (*rowchange.Layout, error) {
	oids := make([]uint32, len(columns))
	for i, column := range columns {
		oids[i] = column.Type
	}
	if _, err := s.Catalog.Types(ctx, oids); err != nil {
		return nil, err
	}
	layout := &rowchange.Layout{KeyOrder: table.Key}
	for _, column := range columns {
		layout.Columns = append(layout.Columns, rowchange.Column{
			Name:    column.Name,
			Type:    s.Catalog.ColumnType(column.Type, column.Modifier),
			NotNull: column.NotNull,
			Key:     slices.Contains(table.Key, column.Name),
		})
	}
	return layout, nil
}

// copyRow takes the columns, and after them the size of all that can be large.
func (s *Scanner) copyRow(values [][]byte, layout *rowchange.Layout) (row relay.Row, size int) {
	total, _ := strconv.Atoi(string(values[len(values)-1])) // NULL if none can be large.
	row = make(relay.Row, len(layout.Columns))
	omitted := total
	for i := range row {
		omitted -= len(values[i])
	}
	omitted = max(omitted, 1)
	for i := range row {
		switch size += len(layout.Columns[i].Name) + len(values[i]) + 8; {
		case values[i] != nil:
			row[i] = pgoutput.Value{State: pgoutput.Text, Text: append([]byte{}, values[i]...)}
		case total > s.Limits.EventSize:
			// Any NULL may stand for a large value, and the first is given the size of them all.
			row[i], omitted = pgoutput.Value{State: pgoutput.Omitted, Size: omitted}, 0
		default:
			row[i].State = pgoutput.Null
		}
	}
	return row, size
}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

// partsOf is a FROM item of the tables that store the table's rows. part has them as they are now, and c as the query's snapshot sees them.
func partsOf(table Table) string {
	parts := fmt.Sprintf("SELECT %d::oid", table.OID)
	if table.Partitioned {
		parts = fmt.Sprintf("SELECT relid::oid FROM pg_partition_tree(%d::oid) WHERE isleaf", table.OID)
	}
	return "(" + parts + ") part (oid) LEFT JOIN pg_class c ON c.oid = part.oid"
}

// filesSQL returns the snapshot, the number of tables that were rewritten after it, and Chunk.Files.
const filesSQL = `
	SELECT pg_current_snapshot(), count(*) FILTER (WHERE c.relfilenode <> pg_relation_filenode(part.oid)),
		coalesce(sum(c.relfilenode::bigint) FILTER (WHERE c.relfilenode <> c.oid), 0)
	FROM `

// paging is the part of a chunk's statements that depends on the order in which the table is read.
type paging struct {
	conditions []string
	parameters []any
	order      string
	// lastSQL selects Range.Last.
	lastSQL string
}

// bind returns the placeholder of a new parameter.
func (p *paging) bind(value string) string {
	p.parameters = append(p.parameters, value)
	return "$" + strconv.Itoa(len(p.parameters))
}

func byKey(table Table, from string, selected Range) (p paging) {
	var keys []string
	for _, name := range table.Key {
		keys = append(keys, "t."+quote(name))
	}
	key := strings.Join(keys, ", ")
	p.order, p.lastSQL = key, fmt.Sprintf("SELECT %s FROM %s t ORDER BY %s DESC LIMIT 1", key, from, strings.Join(keys, " DESC, "))
	tuple := func(values []string) string {
		places := make([]string, len(values))
		for i, value := range values {
			places[i] = p.bind(value)
		}
		return "(" + strings.Join(places, ", ") + ")"
	}
	if len(selected.Keys) > 0 {
		var tuples []string
		for _, values := range selected.Keys {
			tuples = append(tuples, tuple(values))
		}
		p.conditions = []string{"(" + key + ") IN (" + strings.Join(tuples, ", ") + ")"}
		return p
	}
	p.conditions = []string{"true"}
	if selected.After != nil {
		p.conditions = append(p.conditions, "("+key+") > "+tuple(selected.After))
	}
	if selected.Last != nil {
		p.conditions = append(p.conditions, "("+key+") <= "+tuple(selected.Last))
	}
	return p
}

// statements pass each row to visit, with the number of its statement among those that select.
func (s *Scanner) statements(table Table, columns []TableColumn, selected Range, raw bool, visit func(statement int, values [][]byte) error) pgdb.Read {
	from := "ONLY " + table.Name
	if table.Partitioned {
		from = table.Name
	}
	var page paging
	if table.IsByLocation() {
		page = s.byLocation(table, selected)
	} else {
		page = byKey(table, from, selected)
	}
	list, sizes := "", "NULL::int"
	for _, column := range columns {
		value := "t." + quote(column.Name)
		if column.Varying && !slices.Contains(table.Key, column.Name) {
			sizes += fmt.Sprintf(", octet_length(%s::text)", value)
			kept := pgoutput.Small
			if slices.Contains(s.Naming, column.Name) {
				kept = relay.MaxKeySize
			}
			value = fmt.Sprintf("CASE WHEN measured.size <= %[2]d OR octet_length(%[1]s::text) <= %[3]d THEN %[1]s END", value, s.Limits.EventSize, kept)
		}
		if raw && !slices.Contains(table.Key, column.Name) {
			value = rawSQL(value)
		}
		list += value + ", "
	}
	visitOne := func(statement int) func(pgx.Rows) error {
		return func(rows pgx.Rows) error {
			if rows.Next() {
				return visit(statement, rows.RawValues())
			}
			return rows.Err()
		}
	}
	// The limit is on the sum, since a row may be large by having many columns.
	measured := "LATERAL (SELECT sum(size) AS size FROM unnest(ARRAY[" + sizes + "]) size) measured"
	return pgdb.Read{
		Prologue: func(batch *pgx.Batch) {
			batch.Queue("SET LOCAL row_security = off")
			batch.Queue("SET LOCAL enable_sort = off")
			batch.Queue("SET LOCAL jit = off")
			// This locks the table. LOCK TABLE would do so before the snapshot is taken, but it accepts no column privileges.
			batch.Queue("SELECT FROM " + from + " LIMIT 0")
			batch.Queue(filesSQL + partsOf(table)).Query(visitOne(0))
			batch.Queue(page.lastSQL).Query(visitOne(1))
		},
		Query: fmt.Sprintf("SELECT %s measured.size FROM %s t, %s WHERE %s ORDER BY %s LIMIT %d",
			list, from, measured, strings.Join(page.conditions, " AND "), page.order, s.rows),
		Arguments: page.parameters,
		Visit:     func(row pgx.Rows) error { return visit(2, row.RawValues()) },
	}
}
