package changes

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/wire"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Range selects rows by their keys, each given as the texts of Table.Key.
type Range struct {
	// After is nil for the start. Last is included, and is nil until a Chunk has told it.
	After, Last []string
	// Keys, if there are any, are read instead.
	Keys [][]string
}

// Chunk is some of a table's rows, in key order, as one snapshot saw them.
type Chunk struct {
	Snapshot outbox.Snapshot
	Layout   *Layout
	Rows     []Row
	// Last is the Range's, or else the table's highest key. Rows added beyond it are left to the WAL.
	Last []string
	// More is set if the range may have further rows.
	More bool
}

// Scanner reads a table in chunks, each in one round trip.
type Scanner struct {
	Catalog *Catalog
	Limits  outbox.Limits
	// Bytes roughly bounds the Footprint of a chunk's events.
	Bytes int
	// Naming are columns that are loaded up to wire.LongestKey, even from a row that is too large.
	Naming []string

	rows int // the next chunk's LIMIT, fitted to the rows seen so far
}

// Read leaves out the columns that are hidden, unless they are in the key.
func (s *Scanner) Read(ctx context.Context, table Table, hidden func(column string) bool, selected Range) (Chunk, error) {
	const firstRows, perRow = 64, 512
	columns := slices.DeleteFunc(slices.Clone(table.Columns), func(column TableColumn) bool {
		return hidden(column.Name) && !slices.Contains(table.Key, column.Name)
	})
	layout, err := s.layout(ctx, table, columns)
	if err != nil {
		return Chunk{}, err
	}
	if s.rows == 0 {
		s.rows = min(firstRows, s.Limits.Rows)
	}
	chunk, bytes := Chunk{Layout: layout, Last: selected.Last}, 0
	visit := func(statement int, values [][]byte) (err error) {
		switch {
		case statement == 0:
			chunk.Snapshot, err = outbox.ParseSnapshot(string(values[0]))
		case statement == 1 && selected.Last == nil:
			for _, value := range values {
				chunk.Last = append(chunk.Last, string(value))
			}
		case statement == 2 && !chunk.More:
			row, size := s.copyRow(values, layout)
			if chunk.More = len(chunk.Rows) > 0 && bytes+size+perRow > s.Bytes; !chunk.More {
				chunk.Rows, bytes = append(chunk.Rows, row), bytes+size+perRow
			}
		}
		return err
	}
	if err := s.Catalog.DB.Read(ctx, s.Limits.Timeout, s.statements(table, columns, selected, visit)); err != nil {
		return Chunk{}, err
	}
	if chunk.More = chunk.More || len(chunk.Rows) == s.rows; chunk.More {
		s.rows = max(1, min(len(chunk.Rows)*s.Bytes/bytes*7/8, 8*s.rows, s.Limits.Rows))
	}
	return chunk, nil
}

func (s *Scanner) layout(ctx context.Context, table Table, columns []TableColumn) (*Layout, error) {
	oids := make([]uint32, len(columns))
	for i, column := range columns {
		oids[i] = column.Type
	}
	types, err := s.Catalog.Types(ctx, oids)
	if err != nil {
		return nil, err
	}
	layout := &Layout{KeyOrder: table.Key}
	for i, column := range columns {
		layout.Columns = append(layout.Columns, Column{
			Name: column.Name, Type: types[i], Key: slices.Contains(table.Key, column.Name), Detail: s.Catalog.Detail(column.Type, column.Modifier, column.NotNull),
		})
	}
	return layout, nil
}

// copyRow takes the columns, and after them the size of all that can be large.
func (s *Scanner) copyRow(values [][]byte, layout *Layout) (row Row, size int) {
	total, _ := strconv.Atoi(string(values[len(values)-1])) // NULL if none can be large.
	row = make(Row, len(layout.Columns))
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

// statements pass each row to visit, with the number of its statement among those that select.
func (s *Scanner) statements(table Table, columns []TableColumn, selected Range, visit func(statement int, values [][]byte) error) pgdb.Read {
	from := "ONLY " + table.Name
	if table.Partitioned {
		from = table.Name
	}
	var keys []string
	var parameters []any
	for _, name := range table.Key {
		keys = append(keys, "t."+quote(name))
	}
	key := strings.Join(keys, ", ")
	tuple := func(values []string) string {
		places := make([]string, len(values))
		for i, value := range values {
			parameters = append(parameters, value)
			places[i] = "$" + strconv.Itoa(len(parameters))
		}
		return "(" + strings.Join(places, ", ") + ")"
	}
	conditions := []string{"true"}
	if selected.After != nil && len(selected.Keys) == 0 {
		conditions = append(conditions, "("+key+") > "+tuple(selected.After))
	}
	if selected.Last != nil && len(selected.Keys) == 0 {
		conditions = append(conditions, "("+key+") <= "+tuple(selected.Last))
	}
	if len(selected.Keys) > 0 {
		var tuples []string
		for _, values := range selected.Keys {
			tuples = append(tuples, tuple(values))
		}
		conditions = []string{"(" + key + ") IN (" + strings.Join(tuples, ", ") + ")"}
	}
	list, sizes := "", "NULL::int"
	for _, column := range columns {
		value := "t." + quote(column.Name)
		if column.Varying && !slices.Contains(table.Key, column.Name) {
			sizes += fmt.Sprintf(", octet_length(%s::text)", value)
			kept := pgoutput.Small
			if slices.Contains(s.Naming, column.Name) {
				kept = wire.LongestKey
			}
			value = fmt.Sprintf("CASE WHEN measured.size <= %[2]d OR octet_length(%[1]s::text) <= %[3]d THEN %[1]s END", value, s.Limits.EventSize, kept)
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
			// Locked before the snapshot, to which a table that was rewritten meanwhile would look empty.
			batch.Queue("LOCK TABLE " + from + " IN ACCESS SHARE MODE")
			batch.Queue("SELECT pg_current_snapshot()").Query(visitOne(0))
			batch.Queue(fmt.Sprintf("SELECT %s FROM %s t ORDER BY %s DESC LIMIT 1", key, from, strings.Join(keys, " DESC, "))).Query(visitOne(1))
		},
		Query: fmt.Sprintf("SELECT %s measured.size FROM %s t, %s WHERE %s ORDER BY %s LIMIT %d",
			list, from, measured, strings.Join(conditions, " AND "), key, s.rows),
		Arguments: parameters,
		Visit:     func(row pgx.Rows) error { return visit(2, row.RawValues()) },
	}
}
