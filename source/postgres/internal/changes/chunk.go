package changes

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/pgquery"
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
	Snapshot mvcc.Snapshot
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

	// bytes estimates the Footprint of the rows' events.
	bytes int
	// rewritten is set if the table was rewritten between the query's snapshot and its lock.
	rewritten bool
}

// Scanner reads a table in chunks, each in one round trip.
type Scanner struct {
	Catalog *Catalog
	Limits  outboxrow.Limits
	// Bytes roughly bounds the Footprint of a chunk's events.
	Bytes int
	// Naming are columns that are loaded up to relay.MaxKeySize, even from a row that is too large.
	Naming []string

	rows   int   // the next chunk's LIMIT, fitted to the rows seen so far
	blocks int64 // the next chunk's width, if the table is read by location

	transcoder *pgquery.Transcoder
}

// query is one read of a chunk.
type query struct {
	table Table
	// columns are those of the table that are read.
	columns  []TableColumn
	selected Range
	// raw leaves the values outside the key in the database's encoding.
	raw bool
}

// Read leaves out the columns that are hidden, unless they are in the key. It needs the SELECT privilege only on those that it reads.
func (s *Scanner) Read(ctx context.Context, table Table, hidden func(column string) bool, selected Range) (Chunk, error) {
	q := query{table: table, selected: selected}
	for _, column := range table.Columns {
		if !hidden(column.Name) || slices.Contains(table.Key, column.Name) {
			q.columns = append(q.columns, column)
		}
	}
	for {
		// A table looks empty to a snapshot that is older than its rewrite, so such a read is repeated.
		if chunk, err := s.readAsUTF8(ctx, q); err != nil || !chunk.rewritten {
			return chunk, err
		}
	}
}

// rowOverhead estimates what a row's event adds to the Footprint beyond the row's own text.
const rowOverhead = 512

func (s *Scanner) readOnce(ctx context.Context, q query) (Chunk, error) {
	const firstRows = 64
	layout, err := s.layout(ctx, q.table, q.columns)
	if err != nil {
		return Chunk{}, err
	}
	if s.rows == 0 {
		s.rows = min(firstRows, s.Limits.Rows)
	}
	chunk := Chunk{Layout: layout, Last: q.selected.Last, Reached: q.selected.After}
	if err := s.Catalog.DB.Read(ctx, s.Limits.Timeout, s.statements(q, &chunk)); err != nil {
		return Chunk{}, err
	}
	chunk.More = chunk.More || len(chunk.Rows) == s.rows
	if chunk.More {
		// Aim the next chunk at seven eighths of the byte limit, and grow it at most eightfold.
		s.rows = max(1, min(len(chunk.Rows)*s.Bytes/chunk.bytes*7/8, 8*s.rows, s.Limits.Rows))
	}
	if len(chunk.Rows) > 0 {
		chunk.Reached = layout.Values(chunk.Rows[len(chunk.Rows)-1], q.table.Key)
	}
	if q.table.IsByLocation() && len(q.selected.Keys) == 0 {
		s.passBlocks(&chunk, q.selected)
	}
	return chunk, nil
}

// addRow adds a row of the query's result to the chunk, unless the chunk is full.
func (s *Scanner) addRow(chunk *Chunk, values [][]byte, raw bool) (err error) {
	if chunk.More {
		return nil
	}
	if raw {
		if values, err = decodeRaw(values, chunk.Layout); err != nil {
			return err
		}
	}
	row, size := s.copyRow(values, chunk.Layout)
	if len(chunk.Rows) > 0 && chunk.bytes+size+rowOverhead > s.Bytes {
		chunk.More = true
		return nil
	}
	chunk.Rows = append(chunk.Rows, row)
	chunk.bytes += size + rowOverhead
	return nil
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

// copyRow copies a row of the result, whose last value is measured.size; see selectList.
func (s *Scanner) copyRow(values [][]byte, layout *rowchange.Layout) (row relay.Row, size int) {
	total, _ := strconv.Atoi(string(values[len(values)-1])) // NULL if none can be large.
	row = make(relay.Row, len(layout.Columns))
	omitted := total
	for i := range row {
		omitted -= len(values[i])
	}
	omitted = max(omitted, 1)
	for i := range row {
		size += len(layout.Columns[i].Name) + len(values[i]) + 8
		switch {
		case values[i] != nil:
			row[i] = relay.Value{State: relay.ValueText, Text: append([]byte{}, values[i]...)}
		case total > s.Limits.EventSize:
			// Any NULL may stand for a large value, and the first is given the size of them all.
			row[i] = relay.Value{State: relay.ValueOmitted, Size: omitted}
			omitted = 0
		default:
			row[i].State = relay.ValueNull
		}
	}
	return row, size
}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

// partsOf returns a FROM item of the tables that store the table's rows.
// Its alias part has them as they are now, and c as the query's snapshot sees them.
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
	p.order = key
	p.lastSQL = fmt.Sprintf("SELECT %s FROM %s t ORDER BY %s DESC LIMIT 1", key, from, strings.Join(keys, " DESC, "))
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

// selectList returns the expressions for the query's columns, and a FROM item "measured" with the size of all that can be large.
// A large value is selected as NULL if that size is over the limit. The limit is on the sum, since many columns can make a row large.
func (s *Scanner) selectList(q query) (list, measured string) {
	sizes := "NULL::int"
	for _, column := range q.columns {
		value := "t." + quote(column.Name)
		inKey := slices.Contains(q.table.Key, column.Name)
		if column.Varying && !inKey {
			sizes += fmt.Sprintf(", octet_length(%s::text)", value)
			alwaysLoaded := pgoutput.Small
			if slices.Contains(s.Naming, column.Name) {
				alwaysLoaded = relay.MaxKeySize
			}
			value = fmt.Sprintf("CASE WHEN measured.size <= %[2]d OR octet_length(%[1]s::text) <= %[3]d THEN %[1]s END",
				value, s.Limits.EventSize, alwaysLoaded)
		}
		if q.raw && !inKey {
			value = rawSQL(value)
		}
		list += value + ", "
	}
	return list, "LATERAL (SELECT sum(size) AS size FROM unnest(ARRAY[" + sizes + "]) size) measured"
}

// statements returns the round trip that fills the chunk.
func (s *Scanner) statements(q query, chunk *Chunk) pgdb.Read {
	from := "ONLY " + q.table.Name
	if q.table.Partitioned {
		from = q.table.Name
	}
	var page paging
	if q.table.IsByLocation() {
		page = s.byLocation(q.table, q.selected)
	} else {
		page = byKey(q.table, from, q.selected)
	}
	readFiles := func(rows pgx.Rows) (err error) {
		if !rows.Next() {
			return rows.Err()
		}
		values := rows.RawValues()
		chunk.rewritten = string(values[1]) != "0"
		chunk.Files = string(values[2])
		chunk.Snapshot, err = mvcc.ParseSnapshot(string(values[0]))
		return err
	}
	readLast := func(rows pgx.Rows) error {
		if rows.Next() && q.selected.Last == nil {
			for _, value := range rows.RawValues() {
				chunk.Last = append(chunk.Last, string(value))
			}
		}
		return rows.Err()
	}
	list, measured := s.selectList(q)
	return pgdb.Read{
		Prologue: func(batch *pgx.Batch) {
			batch.Queue("SET LOCAL row_security = off")
			batch.Queue("SET LOCAL enable_sort = off")
			batch.Queue("SET LOCAL jit = off")
			// This locks the table. LOCK TABLE would do so before the snapshot is taken, but it accepts no column privileges.
			batch.Queue("SELECT FROM " + from + " LIMIT 0")
			batch.Queue(filesSQL + partsOf(q.table)).Query(readFiles)
			batch.Queue(page.lastSQL).Query(readLast)
		},
		Query: fmt.Sprintf("SELECT %s measured.size FROM %s t, %s WHERE %s ORDER BY %s LIMIT %d",
			list, from, measured, strings.Join(page.conditions, " AND "), page.order, s.rows),
		Arguments: page.parameters,
		Visit:     func(row pgx.Rows) error { return s.addRow(chunk, row.RawValues(), q.raw) },
	}
}
