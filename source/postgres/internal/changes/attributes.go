package changes

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Attribute is a row of pg_attribute. A column keeps its Number when it is renamed, and no later column gets that number.
type Attribute struct {
	Number int16
	// Name and Type mean nothing for a column that was Dropped.
	Name               string
	Type               uint32
	Dropped, Generated bool
}

// Definition has what it takes to compare a table as it is today with the table that a change was written to.
type Definition struct {
	// Attributes has every column that the table ever had. The one at index i has the number i+1.
	Attributes []Attribute
	// Primary has the numbers of the primary key's columns, in the order of its index.
	Primary []int16
	// PrimaryXID is the transaction that added the primary key, or 0 if that is unknown.
	PrimaryXID uint64
	// NextXID is higher than the id of any transaction that had ended when the catalog was read.
	NextXID uint64
}

// The transaction comes from pg_depend, because renaming or reindexing the key gives pg_constraint and pg_index a new xmin.
const definitionsSQL = `
	SELECT c.oid,
		(SELECT coalesce(jsonb_agg(jsonb_build_object('Number', attnum, 'Name', attname, 'Type', atttypid::bigint,
			'Dropped', attisdropped, 'Generated', attgenerated <> '') ORDER BY attnum), '[]')
			FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
		coalesce(k.conkey, '{}'),
		coalesce((SELECT min(d.xmin::text::bigint) FROM pg_depend d
			WHERE classid = 'pg_constraint'::regclass AND objid = k.oid AND refobjid = c.oid), 0),
		pg_snapshot_xmax(pg_current_snapshot())::text::bigint
	FROM pg_class c LEFT JOIN pg_constraint k ON conrelid = c.oid AND contype = 'p' AND NOT condeferrable
	WHERE c.oid = ANY ($1::oid[])`

// Definitions returns the definitions of the tables with these OIDs. The result lacks those that have been dropped.
func (c *Catalog) Definitions(ctx context.Context, tables []uint32) (map[uint32]Definition, error) {
	found := map[uint32]Definition{}
	err := c.DB.Do(ctx, c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, definitionsSQL, tables) // rows.Err returns the error.
		defer rows.Close()
		for rows.Next() {
			var table, added uint32
			var d Definition
			if err := rows.Scan(&table, &d.Attributes, &d.Primary, &added, &d.NextXID); err != nil {
				return err
			}
			// The xmin of a frozen row can be so old that it seems to lie in the future.
			if age := int32(uint32(d.NextXID) - added); added != 0 && age > 0 && uint64(age) < d.NextXID {
				d.PrimaryXID = d.NextXID - uint64(age)
			}
			found[table] = d
		}
		return rows.Err()
	})
	return found, err
}

// Number returns the number of the column that has the name today, or 0.
func (d Definition) Number(name string) int16 {
	return int16(slices.IndexFunc(d.Attributes, func(a Attribute) bool { return !a.Dropped && a.Name == name }) + 1)
}

// Name returns a column's name today, or "" if the table has no such column.
func (d Definition) Name(number int16) string {
	if number < 1 || int(number) > len(d.Attributes) || d.Attributes[number-1].Dropped {
		return ""
	}
	return d.Attributes[number-1].Name
}

// KnownColumn is a name that a column had at some time.
type KnownColumn struct {
	Number int16  `json:"number"`
	Name   string `json:"name"`
}

// Match returns the number of each column of a Relation message, which has only their names and types.
//
// Postgres never reorders columns, and adds them only at the end. So the message has the table's first columns, except
// for some of those that are dropped today. Match decides which by choosing the assignment under which most names and types agree.
func (d Definition) Match(columns []pgoutput.Column, known []KnownColumn) []int16 {
	const sameName, sameType, impossible = 4, 1, -1 << 20
	// The catalog lacks the columns of a commit that is in the WAL and not visible yet.
	attributes := slices.Clone(d.Attributes)
	for len(attributes) < len(columns) {
		attributes = append(attributes, Attribute{Number: int16(len(attributes) + 1)})
	}
	agreement := func(column pgoutput.Column, a Attribute) (score int) {
		if !a.Dropped && a.Name == column.Name || slices.Contains(known, KnownColumn{a.Number, column.Name}) {
			score += sameName
		}
		if !a.Dropped && a.Type == column.Type {
			score += sameType
		}
		return score
	}
	// best[i][skipped] is the highest score for the columns from i on, if so many attributes were left out before column i.
	spare := len(attributes) - len(columns)
	best := make([][]int, len(columns)+1)
	best[len(columns)] = make([]int, spare+1)
	take := func(i, skipped int) int { return agreement(columns[i], attributes[i+skipped]) + best[i+1][skipped] }
	for i := len(columns) - 1; i >= 0; i-- {
		best[i] = make([]int, spare+1)
		for skipped := spare; skipped >= 0; skipped-- {
			skip := impossible
			if a := attributes[i+skipped]; skipped < spare && (a.Dropped || a.Generated) {
				skip = best[i][skipped+1]
			}
			best[i][skipped] = max(take(i, skipped), skip)
		}
	}
	numbers := make([]int16, len(columns))
	skipped := 0
	for i := range columns {
		for take(i, skipped) < best[i][skipped] {
			skipped++
		}
		numbers[i] = attributes[i+skipped].Number
	}
	return numbers
}
